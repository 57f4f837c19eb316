"""Fits a kernel to the sizes that the search did not see. It priced one example, of typical length."""

from dataclasses import replace

from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.symbolic import is_free, typical
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.passes.schedule.search.nests import Effects, KernelPlan, shared_axes, uneven_cut


def _with_batch(kernel: KernelPlan, axis: int, effects: Effects) -> KernelPlan:
    """The batch ends the grid, so that neighbouring tasks share weights."""
    grid = (*kernel.choice.grid, (axis, 1))
    bounds, problem = shared_axes(kernel.nests, tuple(axis for axis, _ in grid), effects)
    if problem or any(nest.cost.granules[bound[-1]] != 1 for nest, bound in zip(kernel.nests, bounds, strict=True)):
        return kernel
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
