"""How integer weights lie in 32-bit words: four bytes or eight nibbles, along the axis that a product sums."""

from typing import TypeVar

from ocannlc.formats.ir.functions import PARTS_OF_WORDS
from ocannlc.formats.ir.indexing.index import Index

BYTES_PER_WORD = 4
GROUP = 32
"""How many codes usually share a scale."""

Term = TypeVar("Term", int, Index)


def terms_per_word(part: str) -> int:
    return 8 * BYTES_PER_WORD // PARTS_OF_WORDS[part]


def place_in_word(part: str, term: Term) -> Term:
    """Which part of its word holds a term. Low nibbles come first, so that one mask gives four terms in a row."""
    return term % BYTES_PER_WORD * (terms_per_word(part) // BYTES_PER_WORD) + term // BYTES_PER_WORD
