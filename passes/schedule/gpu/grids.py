"""The ways to cut a nest into tasks, for a kernel whose blocks run several nests each."""

from collections.abc import Iterator
from math import prod

from ocannlc.formats.ir.axes import RESULT
from ocannlc.formats.ir.legality import MAX_TASKS
from ocannlc.formats.ir.program import Shape
from ocannlc.passes.schedule.gpu.pricing import NestCost
from ocannlc.passes.schedule.search.accesses import Bound

# A task should have work for a block's threads, and intermediates that its shared memory can hold.
_FEWEST_POINTS, _MOST_CELLS = 128, 16384
_MOST_POINTS_ALONE = 1 << 16
_MOST_SIZES = 4
_MOST_CHUNKS, _TILES = 8, ((128, 64), (64, 64), (32, 32))


def _tiles_of_chunks(cost: NestCost) -> Iterator[dict[int, int]]:
    """A product's tiles, each with the whole of a short first axis. Chunks of a long sum then meet in shared memory."""
    shape, form = cost.stage.shape, cost.form
    if cost.staged.families and RESULT.axis(0) not in form.across + form.down and 1 < shape[0] <= _MOST_CHUNKS:
        for rows, columns in _TILES:
            sizes = {form.down[-1]: rows, form.across[-1]: columns}
            cut = {n: step for n in range(1, len(shape)) if (step := sizes.get(RESULT.axis(n), 1)) < shape[n]}
            yield from [cut] if cut and prod(-(-shape[n] // step) for n, step in cut.items()) <= MAX_TASKS else []


def grids_of(cost: NestCost) -> dict[Bound, list[Shape]]:
    """Some inner axes stay whole. A task has one step of each other axis, but for several of one of them."""
    stage, form, shape = cost.stage, cost.form, cost.stage.shape
    cuttable = [axis for axis in cost.layout.order if shape[axis] > 1 and cost.granules[axis]]
    terms = prod(stage.reduce.extents) if stage.reduce else 1
    # One block may run a small nest whole.
    found: dict[Bound, list[Shape]] = {(): [()]} if stage.type.cells * terms <= _MOST_POINTS_ALONE else {}
    for count in range(len(cuttable), max(len(cuttable) - 3, 0), -1) if stage.type.cells else ():
        outer = cuttable[:count]
        tiled = [axis for axis in outer if RESULT.axis(axis) in form.down and cost.staged.families][-1:] or outer[-1:]
        whole, extent = prod(shape[axis] for axis in cuttable[count:]), shape[tiled[0]]
        sizes = [1 << n for n in range(extent.bit_length() + 1) if 1 << n < 2 * extent and whole << n <= _MOST_CELLS]
        least = 16 if cost.staged.families and RESULT.axis(tiled[0]) in form.down else 1
        worthy = [size for size in sizes if size >= least and size * whole * terms >= _FEWEST_POINTS] or sizes[-2:]
        for size in worthy[:: 1 + (len(worthy) > _MOST_SIZES)][:_MOST_SIZES]:
            cut = {axis: step for axis in sorted(outer) if (step := size if axis in tiled else 1) < shape[axis]}
            if cut and prod(-(-shape[axis] // step) for axis, step in cut.items()) <= MAX_TASKS:
                sized = found.setdefault(tuple(cut), [])
                sized += [tuple(cut.values())] * (tuple(cut.values()) not in sized)
    for cut in _tiles_of_chunks(cost):
        found.setdefault(tuple(cut), []).append(tuple(cut.values()))
    return found
