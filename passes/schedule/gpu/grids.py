"""The grids that a kernel may have, given its first nest."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod

from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.passes.schedule.gpu.pricing import NestCost
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.nests import Grids, grids_by_axes

Cut = dict[int, int]
"""A task's size along some axes."""

# A task should have work for a block's threads, and intermediates that its shared memory can hold.
_FEWEST_POINTS, _MOST_CELLS = 128, 16384
_MOST_POINTS_ALONE = 1 << 16
_MOST_SIZES = 4
_MOST_CHUNKS, _TILES = 8, ((128, 64), (64, 64), (32, 32))


def _tiles_of_chunks(cost: NestCost) -> Iterator[Cut]:
    """A product's tiles, each with the whole of a short first axis. Chunks of a long sum then meet in shared memory."""
    shape, form = cost.stage.shape, cost.form
    if cost.staged.families and RESULT.axis(0) not in form.across + form.down and 1 < shape[0] <= _MOST_CHUNKS:
        for rows, columns in _TILES:
            sizes = {form.down[-1]: rows, form.across[-1]: columns}
            yield {n: step for n in range(1, len(shape)) if (step := sizes.get(RESULT.axis(n), 1)) < shape[n]}


def _cuts_along(cuttable: Sequence[int], cost: NestCost, terms: int) -> Iterator[Cut]:
    """Some inner axes stay whole. A task has one step of each other axis, but for several of one of them."""
    form, shape = cost.form, cost.stage.shape
    for count in range(len(cuttable), max(len(cuttable) - 3, 0), -1):
        outer = cuttable[:count]
        tiled = [axis for axis in outer if RESULT.axis(axis) in form.down and cost.staged.families][-1:] or outer[-1:]
        whole, extent = prod(shape[axis] for axis in cuttable[count:]), shape[tiled[0]]
        sizes = [1 << n for n in range(extent.bit_length() + 1) if 1 << n < 2 * extent and whole << n <= _MOST_CELLS]
        least = 16 if cost.staged.families and RESULT.axis(tiled[0]) in form.down else 1
        worthy = [size for size in sizes if size >= least and size * whole * terms >= _FEWEST_POINTS] or sizes[-2:]
        for size in worthy[::2][:_MOST_SIZES] if len(worthy) > _MOST_SIZES else worthy:
            yield {axis: step for axis in sorted(outer) if (step := size if axis in tiled else 1) < shape[axis]}


def _has_chunks_of_rows(cost: NestCost) -> bool:
    """Whether its first axis only cuts each row's terms, so that the next nest will join along it."""
    subscripts = (index.names() for load in cost.stage.loads for index in load.index)
    return cost.shares_sums and any(
        RESULT.axis(0) in names and any(x.is_reduced for x in names) for names in subscripts
    )


@lru_cache(maxsize=256)
def grids_of(cost: NestCost) -> dict[Bound, Grids]:
    stage, shape = cost.stage, cost.stage.shape
    cuttable = [axis for axis in cost.layout.order if shape[axis] > 1 and cost.granules[axis] and stage.type.cells]
    terms = prod(stage.reduce.extents) if stage.reduce else 1
    cuts = list(_cuts_along(cuttable, cost, terms))
    if _has_chunks_of_rows(cost):
        cuts += _cuts_along([axis for axis in cuttable if axis], cost, terms * shape[0])
    distinct = {tuple(cut.items()): cut for cut in (*cuts, *_tiles_of_chunks(cost)) if cut}
    # One block may run a small nest whole.
    whole: list[Cut] = [{}] if stage.type.cells * terms <= _MOST_POINTS_ALONE else []
    return grids_by_axes(shape, [*whole, *distinct.values()])
