"""Schedules that no search would choose: any blocking that the verifier allows."""

from dataclasses import replace

from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.unit import verify
from ocannlc.formats.ir.verifiers.gpu_legality import order_problem
from tests.support.schedules import any_tiling, with_kernels


def _reblocked(nest, threads, choose, reorder):
    while True:
        tiling = any_tiling(nest.stage, choose)
        tiling = replace(tiling, vectors=min(tiling.vectors, 2), rows=min(tiling.rows, 2), prefetch=None)
        across = choose.choice([count for count in (1, 2, 4, 16, 32, 64, 128) if threads % count == 0])
        blocking = Blocking(across, threads // across, choose.choice((1, 1, 2, 4)))
        if reorder or not order_problem(nest.stage, tiling, blocking):
            return replace(nest, tiling=tiling, blocking=blocking)


def _is_legal(unit):
    try:
        verify(unit)
    except FormatError:
        return False
    return True


def reblocked(unit, choose):
    """Each kernel gets other threads and tiles, and perhaps a grid of other tasks."""
    kernels, reorder = list(unit.program.entries[0].kernels), unit.setting("numerics.reorder")
    for number, kernel in enumerate(kernels):
        for _ in range(20):
            threads = choose.choice((16, 48, 64, 128))
            nests = tuple(_reblocked(nest, threads, choose, reorder) for nest in kernel.nests)
            changed = replace(kernel, nests=nests, threads=threads)
            long = [axis for axis, size in enumerate(nests[0].stage.shape) if size > 1]
            if long and not kernel.grid and choose.random() < 0.3:
                extent = nests[0].stage.shape[axis := choose.choice(long)]
                grid = ((extent, choose.randrange(1, extent)),)
                changed = replace(changed, grid=grid, nests=(replace(nests[0], bound=(axis,)),))
            if _is_legal(with_kernels(unit, [*kernels[:number], changed, *kernels[number + 1 :]])):
                kernels[number] = changed
                break
    return with_kernels(unit, kernels)
