"""The ways to cut a nest into tasks. A task's tile is also the nest's cache tile."""

from collections.abc import Iterator
from typing import NamedTuple

from ocannlc.formats.ir.program import Shape
from ocannlc.formats.memo import remembered
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.nests import Grids, grids_by_axes


class Cuts(NamedTuple):
    """All that a nest's grids depend on, which many of a stage's forms have in common."""

    shape: Shape
    granules: Shape
    # The axes of the result that run across the lanes.
    across: tuple[int, ...]
    threads: int
    # Whether the lanes run along a reduction; whether a tile's rows share vectors; whether it is a large transpose.
    horizontal: bool
    shares_vectors: bool
    turns: bool

    def sizes(self, axis: int) -> list[int]:
        """A task's sizes along an axis, the largest first."""
        extent, granule = self.shape[axis], self.granules[axis]
        counts = {self.threads << shift for shift in range(7)} | {2, 4, extent}
        found = {-(-extent // (count * granule)) * granule for count in counts} if granule else set()
        # A few rows at a time stay in the first-level cache from one pass over them to the next.
        found |= {4} if self.horizontal and granule == 1 else set()
        return sorted((size for size in found if size < extent), reverse=True)

    def tiles(self) -> Iterator[dict[int, int]]:
        """Tiles by axis: one axis, or leading axes taken singly; for a product or large transpose, also by columns."""
        shape = self.shape
        columns = [{axis: size} for axis in self.across[:1] for size in self.sizes(axis)]
        yield from columns
        leading: dict[int, int] = {}
        for axis in (axis for axis in range(len(shape)) if axis not in self.across and shape[axis] > 1):
            for size in self.sizes(axis):
                yield leading | {axis: size}
                if leading and shape[axis] >= self.threads * size:
                    yield {axis: size}
                if self.shares_vectors and (size == 1 or size >= 32):
                    yield from (column | leading | {axis: size} for column in columns)
                if self.turns:
                    yield from (leading | {axis: size} | column for column in columns)
            if self.granules[axis] == 1:
                leading[axis] = 1


@remembered
def grids_of(cuts: Cuts) -> dict[Bound, Grids]:
    return grids_by_axes(cuts.shape, [{}, *(cuts.tiles() if all(cuts.shape) else ())])
