"""`schedule`: decides what is fused, packed, tiled and threaded, and where everything is kept.

It rewrites the stages (`rewrites`), searches for their kernels (`search`, with the levels in `cpu` and `gpu`), and
plans the memory (`memory`). `tuning` improves on the search by timing, and `explain` gives its reasons.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError, ConfigError
from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.calls import symbols_in
from ocannlc.formats.ir.indexing.symbolic import Undecided, formula
from ocannlc.formats.ir.program import leaf_types
from ocannlc.formats.ir.scheduled import Scheduled, Target
from ocannlc.formats.results.locks import Lock
from ocannlc.passes.schedule.algorithms import Algorithms
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CostModel, CpuModel, FindDevice, GpuModel, cost_model, with_used_extensions
from ocannlc.passes.schedule.rewrites import AFTER_SEARCH, rewritten, up_to
from ocannlc.passes.schedule.search.branch_and_bound import Exhaustive, Rule, Strategy
from ocannlc.passes.schedule.search.entries import Outcome, Scheduler, most_bytes
from ocannlc.passes.schedule.search.locking import Locking

if TYPE_CHECKING:
    from ocannlc.passes.schedule.tuning.timing import Measurer

MOST_EXHAUSTIVE_LEAVES = 300_000

Measuring = Callable[[Target], AbstractContextManager["Measurer"]]
"""Gives what builds and times the autotuner's candidates. A pass cannot run code, so its caller supplies that."""


def schedule(
    program: Affine,
    settings: Settings,
    locking: Locking,
    find_device: FindDevice,
    measuring: Measuring,
    last_rewrite: str | None = None,
) -> tuple[Scheduled, Outcome]:
    """The scheduled program, and the search's own account of it. `last_rewrite` is one of those after the search."""
    model = cost_model(settings, find_device)
    if isinstance(model, GpuModel) and (free := symbols_in(tuple(entry.inputs for entry in program.entries))):
        raise Undecided("every size for a GPU", *map(formula, free))
    attempt = partial(_scheduled, program, settings, locking, measuring, last_rewrite)
    algorithms = Algorithms(locking.key(model, "", ""), locking.lock.algorithms)
    # 1. Rewrite each entry.
    flows = _rewritten(program, model, algorithms)
    while isinstance(model, CpuModel) and model.budget and any(flow.convolutions for flow in flows):
        # The budget may be met only if the largest convolutions are summed directly, and a lock file then holds those.
        with suppress(ConfigError, CheckError):
            return attempt(model, flows)
        largest = max(convolution.bytes for flow in flows for convolution in flow.convolutions)
        model = replace(model, most_winograd_bytes=largest // 2)
        flows = _rewritten(program, model, algorithms.afresh({}))
    return attempt(model, flows)


def _rewritten(program: Affine, model: CostModel, algorithms: Algorithms) -> list[Flow]:
    return [rewritten(Flow.of(program, entry, model, algorithms)) for entry in program.entries]


def _finished(outcome: Outcome, flows: Sequence[Flow], last_rewrite: str | None = None) -> Scheduled:
    """With the rewrites that come after the search."""
    entries = outcome.program.entries
    for apply in up_to(last_rewrite, AFTER_SEARCH):
        entries = tuple(apply(entry, flow, outcome.program) for entry, flow in zip(entries, flows, strict=True))
    scheduled = replace(outcome.program, entries=entries)
    if isinstance(budget := flows[0].model.budget, int) and most_bytes(scheduled) > budget:
        raise ConfigError("the guards of Winograd's convolutions do not fit in memory.budget")
    return scheduled


def _scheduled(
    program: Affine,
    settings: Settings,
    locking: Locking,
    measuring: Measuring,
    last_rewrite: str | None,
    model: CostModel,
    flows: list[Flow],
) -> tuple[Scheduled, Outcome]:
    started, search = time.monotonic(), settings.text("schedule.search")
    model = with_used_extensions(model, (stage for flow in flows for stage in flow.stages))
    if isinstance(model, CpuModel):
        weights = sum(kind.bytes for kind in leaf_types(program.weights, ()).values())
        model = replace(model, caches_weights=weights <= model.machine.l3_bytes)

    # 2. Search for kernels, or replay those of the lock file, and plan their memory.
    is_exhaustive = search == "exhaustive" and not locking.strict
    if is_exhaustive:
        # It is a check, and a replay would check nothing.
        locking = replace(locking, lock=Lock())
    scheduler = Scheduler(program, flows, model, Rule() if search == "none" else Strategy(), locking)
    outcome = scheduler.outcome()
    if is_exhaustive:
        if (leaves := outcome.program.search.space) > MOST_EXHAUSTIVE_LEAVES:
            raise ConfigError(
                f"the space has {leaves} leaves, which is too large for --search exhaustive "
                f"(at most {MOST_EXHAUSTIVE_LEAVES}); --search model finds the same schedule"
            )
        scheduler = Scheduler(program, flows, model, Exhaustive(), locking)
        outcome = scheduler.outcome()

    # 3. Time other algorithms, and then the neighbours of the winner's schedule.
    if search == "measure" and not locking.strict:
        scheduler, outcome = _autotuned(scheduler, outcome, measuring, started, settings.number("schedule.budget"))

    # 4. Rewrite each scheduled entry, and record what was chosen.
    scheduled = _finished(outcome, scheduler.flows, last_rewrite)
    if locking.path and not locking.strict:
        from ocannlc.formats.results.lock_files import update_lock

        update_lock(locking.path, lambda found: scheduler.recorded(outcome, found))
    return scheduled, outcome


def after_rewrite(program: Affine, settings: Settings, find_device: FindDevice, name: str) -> Affine:
    """The program as the rewrites before the search leave it, up to this one."""
    model = cost_model(settings, find_device)
    entries = (replace(e, stages=rewritten(Flow.of(program, e, model), name).stages) for e in program.entries)
    return replace(program, entries=tuple(entries))


def _autotuned(
    scheduler: Scheduler, outcome: Outcome, measuring: Measuring, started: float, seconds: float
) -> tuple[Scheduler, Outcome]:
    """Ctrl-C keeps the best so far."""
    from ocannlc.passes.schedule.tuning.forks import ForkContest, worth_timing
    from ocannlc.passes.schedule.tuning.measure import is_measured, measured

    if is_measured(outcome):
        if sys.stderr.isatty():
            lock = scheduler.locking.path
            print(f"ocannlc: {lock} holds measured choices; delete its entries to measure again", file=sys.stderr)
        return scheduler, outcome

    def by(algorithms: Algorithms) -> Scheduler:
        return scheduler.of_other(_rewritten(scheduler.program, scheduler.flows[0].model, algorithms))

    def build(algorithms: Algorithms) -> Scheduled:
        other = by(algorithms)
        return _finished(other.outcome(), other.flows)

    with suppress(KeyboardInterrupt), measuring(outcome.program.target) as measurer:
        contest = ForkContest(scheduler.flows[0].algorithms, measurer, started, seconds)
        try:
            # Saving memory at any cost leaves no choice to time.
            if scheduler.model.budget != "minimize" and worth_timing(contest.best, outcome.program):
                contest.run(build, _finished(outcome, scheduler.flows))
        finally:
            if contest.timed:
                scheduler = by(contest.settled())
                outcome = scheduler.outcome()
        outcome = measured(scheduler, outcome, measurer, started, seconds, contest.timed)
    return scheduler, outcome
