"""How a tensor's cells are arranged in memory."""

from collections.abc import Sequence
from math import prod

from ocannlc.formats.frozen import interned
from ocannlc.formats.ir.indexing.index import Index, flatten
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.program import Shape

Margins = tuple[tuple[int, int], ...]
"""For each axis, how many zeros lie before its cells and after them."""

MOST_BORDERED_AXES = 3


@interned
class Layout:
    """The tensor's axes from outermost to innermost, perhaps cut into panels.

    With a `width`, the axes `across` are taken as one and cut into panels of that many cells, the
    last one padded. Memory then runs over `order`, the panels, the axes `down`, and a panel's width.
    Without panels, a stage on a CPU may have `margins`, and its innermost axis may be padded to a `multiple`.
    """

    order: tuple[int, ...]
    down: tuple[int, ...] = ()
    across: tuple[int, ...] = ()
    width: int = 0
    margins: Margins = ()
    multiple: int = 1

    @property
    def axes(self) -> tuple[int, ...]:
        return self.order + self.down + self.across

    @property
    def is_padded(self) -> bool:
        return bool(self.margins) or self.multiple > 1

    def fits(self, shape: Shape) -> bool:
        panelled = 0 < self.width <= 1024 if self.across else not self.width and not self.down
        bordered = len(self.margins) == len(shape) and not self.width and min(map(min, self.margins), default=0) >= 0
        if self.margins and not (bordered and sum(map(any, self.margins)) <= MOST_BORDERED_AXES):
            return False
        if not 1 <= self.multiple <= (1 if self.width else 1024):
            return False
        return panelled and sorted(self.axes) == list(range(len(shape))) and typical(self.cells(shape)) < 1 << 62

    def margin(self, axis: int) -> tuple[int, int]:
        return self.margins[axis] if self.margins else (0, 0)

    def escapes(self, index: Sequence[Index], shape: Shape) -> list[int]:
        """The subscripts that may leave both the tensor and its margins."""
        margins = enumerate(map(self.margin, range(len(shape))))
        return [n for n, (before, after) in margins if not (index[n] + before).is_within(before + shape[n] + after)]

    def physical_shape(self, shape: Shape) -> Shape:
        outer = tuple(shape[axis] + sum(self.margin(axis)) for axis in self.order)
        if not self.width:
            return (*outer[:-1], *(size + -size % self.multiple for size in outer[-1:]))
        panels = -(-prod(shape[axis] for axis in self.across) // self.width)
        return (*outer, panels, *(shape[axis] for axis in self.down), self.width)

    def cells(self, shape: Shape) -> int:
        return prod(self.physical_shape(shape))

    def address(self, index: Sequence[Index], shape: Shape) -> Index:
        physical = [index[axis] + self.margin(axis)[0] for axis in self.order]
        if self.width:
            column = flatten([index[axis] for axis in self.across], [shape[axis] for axis in self.across])
            physical += [column // self.width, *(index[axis] for axis in self.down), column % self.width]
        return flatten(physical, self.physical_shape(shape))


def row_major(rank: int) -> Layout:
    return Layout(tuple(range(rank)))
