"""Cuts a product's reduced axes into groups that share their scales, and those into words."""

from collections.abc import Mapping
from math import gcd

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import (
    Body,
    Load,
    dependencies,
    indices,
)
from ocannlc.formats.ir.indexing.axes import REDUCED, AxisName
from ocannlc.formats.ir.indexing.index import Index, Quotient, axes, axis, flatten
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.program import Shape
from ocannlc.passes.schedule.rewrites.integers.codes import Coded, moved

_MOST_PADDING = 1.5


def dimension_of(load: Load, along: AxisName) -> int | None:
    """The one dimension that an axis runs along, if it takes it cell by cell."""
    used = [n for n, index in enumerate(load.index) if along in index.names()]
    return used[0] if len(used) == 1 and load.index[used[0]].stride(along) == 1 else None


def _parameters(*sides: Coded) -> list[Body]:
    return [body for side in sides for body in (side.zero, side.scale) if body]


def is_grouped_by(*sides: Coded) -> bool:
    """Whether a scale or a zero point changes along the sum."""
    return any(name.is_reduced for body in _parameters(*sides) for name in dependencies(body)[-1])


def blocks_along(along: AxisName, extent: int, *sides: Coded) -> list[int]:
    """What the axis is divided by to find a scale or a zero point."""
    subscripts = (index for body in _parameters(*sides) for step in body for index in indices(step))
    atoms = (atom for index in subscripts for atom in index.atoms())
    return [atom.by for atom in atoms if isinstance(atom, Quotient) and atom.of == axis(along, extent)]


def _group_size(along: AxisName, extent: int, *sides: Coded) -> int | None:
    """How many terms in a row share all their scales and zero points."""
    if is_free(*(divisors := blocks_along(along, extent, *sides))):
        return None
    size, member = gcd(extent, *divisors), REDUCED.axis(99)
    at = {along: axis(along, extent // size) * size + axis(member, size)}
    return None if any(member in dependencies(moved(body, at))[-1] for body in _parameters(*sides)) else size


@frozen
class Loops:
    """A product's new reduced axes: its other ones, and then the groups, the words, and the parts of a word.

    `reduced` are the old ones, with the one that is cut `along` at their end.
    """

    reduced: Mapping[AxisName, int]
    along: AxisName
    group_size: int
    terms_per_word: int

    def extents(self, within: Shape) -> Shape:
        *others, extent = self.reduced.values()
        return (*others, extent // self.group_size, *within)

    def at(self, within: Shape, along: Index | None = None) -> dict[AxisName, Index]:
        """The old axes in terms of new ones. Unless it is given, `along` counts the groups and all within them."""
        new, others = axes(REDUCED, extents := self.extents(within)), len(self.reduced) - 1
        along = flatten(new[others:], extents[others:]) if along is None else along
        return dict(zip(self.reduced, (*new[:others], along), strict=True))

    @property
    def words(self) -> int:
        """In each group."""
        return -(-self.group_size // self.terms_per_word)

    @property
    def first_of_group(self) -> dict[AxisName, Index]:
        return self.at((), self.at(())[self.along] * self.group_size)


def best_loops(a: Load, b: Load, reduced: Mapping[AxisName, int], terms: int, *sides: Coded) -> Loops | None:
    """For words of so many terms, along the axis that needs the least padding. A sum in groups can have none."""
    found = []
    for along, extent in reduced.items():
        if (dimension := dimension_of(a, along)) is None or axis(along, extent) not in b.index:
            continue
        size, padding = _group_size(along, extent, *sides), -(-extent // terms) * terms / extent
        if size and (size % terms == 0 or (padding <= _MOST_PADDING and not is_grouped_by(*sides))):
            ordered = {name: count for name, count in reduced.items() if name != along} | {along: extent}
            found.append((padding, -extent, -dimension, Loops(ordered, along, size, terms)))
    return min(found, key=lambda each: each[:3])[-1] if found else None
