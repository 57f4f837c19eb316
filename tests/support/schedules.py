"""Many schedules of one program, for tests of what no schedule may change."""

import random
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from math import inf
from unittest import mock

from ocannlc import driver
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.symbolic import is_free, is_plural
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.ir.unit import verify
from ocannlc.formats.ir.verifiers.legality import order_problem
from ocannlc.formats.results.locks import Lock
from ocannlc.passes import schedule as scheduling
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites import rewritten
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, Strategy
from ocannlc.passes.schedule.search.entries import Scheduler
from ocannlc.passes.schedule.search.locking import Locking
from ocannlc.passes.schedule.search.planning import Planner


def scheduler_of(program, model, lock=None):
    flows = [rewritten(Flow.of(program, entry, model)) for entry in program.entries]
    return Scheduler(program, flows, model, Strategy(), Locking("", lock or Lock()))


def any_tiling(stage, choose):
    cells = [name for name in stage.extents if name.is_result and (name != RESULT.axis(0) or not stage.scatters)]
    reduced = [name for name in stage.extents if name.is_reduced]
    choose.shuffle(cells)
    if stage.scatters:
        return Tiling(tuple(cells[: choose.randint(0, 1)]), choose.randint(1, 2))
    horizontal = reduced and choose.random() < 0.4 and not stage.group_steps
    across = reduced[choose.randrange(len(reduced)) :] if horizontal else cells[: choose.randint(0, 2)]
    down = [name for name in cells if name not in across][: choose.randint(0, 2)]
    vectors, rows = choose.choice((1, 2, 4, 8) if horizontal else (1, 2, 3)), choose.choice((1, 2, 3, 5))
    switches = choose.random() < 0.5, choose.choice((1, 2)), choose.random() < 0.5
    prefetch = choose.choice([None, *(load.tensor for load in stage.loads)])
    return Tiling(
        tuple(across), vectors, tuple(down), rows, *switches, prefetch, 3 * (rows == 2 and not stage.group_steps)
    )


def with_kernels(unit, kernels):
    first, *others = unit.program.entries
    return replace(unit, program=replace(unit.program, entries=(replace(first, kernels=tuple(kernels)), *others)))


def edited(unit, choose):
    """Any legal tile for each nest and, where a kernel has only one, perhaps other tasks."""
    kernels, reorder = list(unit.program.entries[0].kernels), unit.setting("numerics.reorder")

    def retiled(nest):
        while True:
            tiling = any_tiling(nest.stage, choose)
            if nest.stage.reduce and is_free(*nest.stage.reduce.extents):
                # Only runs keep such a sum from drifting.
                tiling = replace(tiling, run=tiling.run or nest.tiling.run)
            if reorder or not order_problem(nest.stage, tiling, unit.program.target):
                return replace(nest, tiling=tiling)

    for number, kernel in enumerate(kernels):
        kernels[number] = kernel = replace(kernel, nests=tuple(map(retiled, kernel.nests)))
        nest, *others = kernel.nests
        long = [axis for axis, size in enumerate(nest.stage.shape) if is_plural(size)]
        if long and not others and nest.storage.space != "scratch" and choose.random() < 0.5:
            extent = nest.stage.shape[axis := choose.choice(long)]
            grid = ((extent, choose.randrange(1, 40 if is_free(extent) else extent)),)
            kernels[number] = replace(kernel, grid=grid, nests=(replace(nest, bound=(axis,)),))
            try:
                verify(with_kernels(unit, kernels))
            except FormatError:
                kernels[number] = kernel
    verify(unit := with_kernels(unit, kernels))
    return unit


class Drawn(Strategy):
    """Takes any branch at every level, so that any legal schedule may come out."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def cheapest(self, branches, solve, tally, ceiling=inf):
        return solve(self.random.choice(branches)[1], inf) if branches else None


def drawn_schedule(affine, settings, seed, inlining=None):
    """Every site that may be is inlined if `inlining` is true, stored if it is false, and otherwise either."""
    strategy = Drawn(seed)

    def searched(planner):
        inlined = planner.subgraph.inlined
        for site in reversed(planner.subgraph.names):
            if (site in inlined) != (strategy.random.random() < 0.5 if inlining is None else inlining):
                with suppress(Refuted):
                    planner.sites.fused(flipped := planner.sites.flipped(inlined, site))
                    inlined = flipped
        return planner.completed(planner.arranged(inlined, {}))

    with mock.patch.object(scheduling, "Strategy", lambda: strategy), mock.patch.object(Planner, "searched", searched):
        return driver.schedule(affine, settings)


def schedules(model, keys, count, targets, seed=0):
    """So many scheduled units with their settings, for each target in turn. The first is the scheduler's own."""
    choose = random.Random(f"{seed} {keys}")
    for number, target in zip(range(count), cycle(targets)):
        settings = resolve(Request(keys | {"cpu.target": target, "threads": choose.choice((1, 2, 5))}))
        shaped = driver.shapes(driver.frontend(model, settings, {}, None), settings, {})
        affine = driver.lower(driver.grad_if_asked(shaped, settings, ()), settings)
        unit = drawn_schedule(affine, settings, choose.random()) if number else driver.schedule(affine, settings)
        yield edited(unit, choose) if number % 2 else unit, settings
