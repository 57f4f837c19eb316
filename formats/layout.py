"""How a tensor's cells are arranged in memory."""

from collections.abc import Sequence
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.index import Index, flatten
from ocannlc.formats.program import Shape


@frozen
class Layout:
    """The tensor's axes from outermost to innermost, perhaps cut into panels.

    With a `width`, the axes `across` are taken as one and cut into panels of that many cells, the
    last one padded. Memory then runs over `order`, the panels, the axes `down`, and a panel's width.
    """

    order: tuple[int, ...]
    down: tuple[int, ...] = ()
    across: tuple[int, ...] = ()
    width: int = 0

    @property
    def axes(self) -> tuple[int, ...]:
        return self.order + self.down + self.across

    def fits(self, shape: Shape) -> bool:
        panelled = 0 < self.width <= 1024 if self.across else not self.width and not self.down
        return panelled and sorted(self.axes) == list(range(len(shape)))

    def physical_shape(self, shape: Shape) -> Shape:
        outer = tuple(shape[axis] for axis in self.order)
        if not self.width:
            return outer
        panels = -(-prod(shape[axis] for axis in self.across) // self.width)
        return (*outer, panels, *(shape[axis] for axis in self.down), self.width)

    def cells(self, shape: Shape) -> int:
        return prod(self.physical_shape(shape))

    def address(self, index: Sequence[Index], shape: Shape) -> Index:
        physical = [index[axis] for axis in self.order]
        if self.width:
            column = flatten([index[axis] for axis in self.across], [shape[axis] for axis in self.across])
            physical += [column // self.width, *(index[axis] for axis in self.down), column % self.width]
        return flatten(physical, self.physical_shape(shape))


def row_major(rank: int) -> Layout:
    return Layout(tuple(range(rank)))
