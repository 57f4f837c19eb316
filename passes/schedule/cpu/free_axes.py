"""Fits a kernel to the sizes that the search did not see. It priced one example, of typical length."""

from dataclasses import replace
from itertools import pairwise

from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.symbolic import is_free, typical
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.results.choices import NestChoice
from ocannlc.passes.schedule.search.nests import AnyNest, Effects, KernelPlan, shared_axes, uneven_cut


def _with_batch_in_rows(nest: AnyNest, chosen: NestChoice, batch: int) -> NestChoice | None:
    """A product whose register tiles run on from one example to the next, so that only the last is short."""
    stage, form, name = nest.stage, chosen.form, RESULT.axis(batch)
    if not stage.dot or form.row_panels or form.down != (RESULT.axis(batch + 1),):
        return None
    if any({name, *form.across} <= stage.varies[operand] for operand in stage.dot.operands):
        return None
    # Where other axes lie between the two, as attention's heads do, each row's address would take a division.
    for used in ([index.names() for index in load.index] for load in stage.loads):
        if {name} in used and ({name}, {*form.down}) not in pairwise(used):
            return None
    return replace(chosen, form=replace(form, down=(name, *form.down)))


def _with_batch(kernel: KernelPlan, axis: int, effects: Effects) -> KernelPlan:
    """The batch joins the rows if it can. Otherwise it ends the grid, so that neighbouring tasks share weights."""
    grid = (*kernel.choice.grid, (axis, 1))
    bounds, problem = shared_axes(kernel.nests, tuple(axis for axis, _ in grid), effects)
    if problem or any(nest.cost.granules[bound[-1]] != 1 for nest, bound in zip(kernel.nests, bounds, strict=True)):
        return kernel
    shape = kernel.nests[0].stage.shape
    if kernel.choice.grid and not kernel.scratch and not is_free(*(shape[axis] for axis, _ in kernel.choice.grid)):
        merged = list(map(_with_batch_in_rows, kernel.nests, kernel.choice.nests, (bound[-1] for bound in bounds)))
        if all(merged):
            return replace(kernel, choice=replace(kernel.choice, nests=tuple(filter(None, merged))))
    return replace(kernel, choice=replace(kernel.choice, grid=grid), bounds=tuple(bounds))


def _with_whole_tiles(kernel: KernelPlan) -> KernelPlan:
    """Along a free axis, every task but the last is a whole number of register tiles."""
    grid, members = list(kernel.choice.grid), list(zip(kernel.nests, kernel.bounds, kernel.choice.nests, strict=True))
    for number, (axis, size) in enumerate(kernel.choice.grid):
        rows = [x.rows for nest, bound, x in members if nest.stage.dot and x.form.down == (RESULT.axis(bound[number]),)]
        if is_free(kernel.nests[0].stage.shape[axis]) and size > max(rows, default=size):
            grid[number] = axis, aligned(size, max(rows))
    sizes = tuple(size for _, size in grid)
    if any(uneven_cut(nest, bound, sizes) is not None for nest, bound, _ in members):
        return kernel
    return replace(kernel, choice=replace(kernel.choice, grid=tuple(grid)))


def for_any_size(kernel: KernelPlan, effects: Effects) -> KernelPlan:
    if not is_free(*(shape := kernel.nests[0].stage.shape)):
        return kernel
    kernel = _with_whole_tiles(kernel)
    for axis, size in enumerate(shape):
        if is_free(size) and typical(size) == 1:
            kernel = _with_batch(kernel, axis, effects)
    return kernel
