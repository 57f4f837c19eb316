"""How integer weights lie in 32-bit words: four bytes or eight nibbles, along the axis that a product sums."""

from typing import Literal, TypeVar

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.functions import PARTS_OF_WORDS
from ocannlc.formats.ir.indexing.index import Index

BYTES_PER_WORD = 4
GROUP = 32
"""How many codes usually share a scale."""
FEWEST_DECODED = 1 << 12
"""A weight with fewer cells is not worth decoding again and again."""

Part = Literal["nibble", "byte"]
Term = TypeVar("Term", int, Index)


def terms_per_word(part: str) -> int:
    return 8 * BYTES_PER_WORD // PARTS_OF_WORDS[part]


def place_in_word(part: str, term: Term) -> Term:
    """Which part of its word holds a term. Low nibbles come first, so that one mask gives four terms in a row."""
    return term % BYTES_PER_WORD * (terms_per_word(part) // BYTES_PER_WORD) + term // BYTES_PER_WORD


@frozen
class Grouping:
    """Unsigned codes, of which so many in a row along an axis share a scale. A value is `(code - zero) * scale`."""

    part: Part
    axis: int
    size: int

    @property
    def bits(self) -> int:
        return PARTS_OF_WORDS[self.part]

    @property
    def zero(self) -> int:
        return 1 << self.bits - 1

    def divided(self, shape: tuple[int, ...], by: int) -> tuple[int, ...]:
        return tuple(size // by if axis == self.axis else size for axis, size in enumerate(shape))
