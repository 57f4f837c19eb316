"""The ways to cut a nest into tasks. A task's tile is also the nest's cache tile."""

from collections.abc import Iterator
from math import gcd, prod

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.layout import Layout
from ocannlc.formats.ir.legality import MAX_TASKS
from ocannlc.formats.ir.program import Shape
from ocannlc.passes.schedule.cpu.orientation import Orientation
from ocannlc.passes.schedule.search.accesses import Bound


def granules_of(stage: Stage, orientation: Orientation, layout: Layout) -> Shape:
    """For each axis, what a tile must be a multiple of to keep vectors and panels whole, or 0 to stay whole."""
    shape = stage.shape
    granules = [int(axis > 0 or not stage.scatters) for axis in range(len(shape))]
    across = [name.number for name in orientation.across if name.is_result]
    down, height = (
        [name.number for name in orientation.down],
        orientation.lanes if orientation.transposes else orientation.height,
    )
    for run, width in ((across, orientation.width or orientation.lanes), (layout.across, layout.width), (down, height)):
        if run is down and orientation.unrolls_cases:
            granules[run[0]] = 0
        elif run and width:
            step = width // gcd(width, prod(shape[axis] for axis in run[1:]))
            granules[run[0]] *= step // gcd(step, granules[run[0]])
            for axis in run[1:]:
                granules[axis] = 0
    return tuple(granules)


def _sizes(extent: int, granule: int, threads: int) -> list[int]:
    counts = {threads << shift for shift in range(7)} | {2, 4, extent}
    found = {-(-extent // (count * granule)) * granule for count in counts} if granule else set()
    return sorted((size for size in found if size < extent), reverse=True)


def _cuts(shape: Shape, orientation: Orientation, granules: Shape, threads: int) -> Iterator[dict[int, int]]:
    """Tiles by axis: one axis, or leading axes taken singly; for a product, also by panels."""
    across = [name.number for name in orientation.across if name.is_result]
    columns = [{axis: size} for axis in across[:1] for size in _sizes(shape[axis], granules[axis], threads)]
    yield from columns
    leading: dict[int, int] = {}
    for axis in (axis for axis in range(len(shape)) if axis not in across and shape[axis] > 1 and granules[axis]):
        for size in _sizes(shape[axis], granules[axis], threads):
            yield leading | {axis: size}
            if leading and shape[axis] >= threads * size:
                yield {axis: size}
            if orientation.inner_loop.loads.per_vector and orientation.down and (size == 1 or size >= 32):
                yield from (column | leading | {axis: size} for column in columns)
        if granules[axis] == 1:
            leading[axis] = 1


def grids_of(stage: Stage, orientation: Orientation, granules: Shape, threads: int) -> dict[Bound, list[Shape]]:
    """For each choice of axes, the sizes of a task along them. With no axes there is one task."""
    found: dict[Bound, list[Shape]] = {(): [()]}
    for cut in _cuts(stage.shape, orientation, granules, threads) if stage.type.cells else ():
        if prod([-(-stage.shape[axis] // size) for axis, size in cut.items()]) <= MAX_TASKS:
            found.setdefault(tuple(cut), []).append(tuple(cut.values()))
    return found
