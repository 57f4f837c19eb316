"""`schedule`: decides what is fused, packed, tiled and threaded, and where everything is kept.

It rewrites the stages (`rewrites`), searches for their kernels (`search`, with the levels in `cpu` and `gpu`), and
plans the memory (`memory`). `tuning` improves on the search by timing, and `explain` gives its reasons.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ocannlc.formats.config.keys import NONE
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.file_guard import PathLike
from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.scheduled import Scheduled, Target
from ocannlc.formats.results.locks import Lock, read_lock, update_lock
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.memory.budget import Budget
from ocannlc.passes.schedule.rewrites import Context, rewritten
from ocannlc.passes.schedule.rewrites.winograd.placement import with_guards
from ocannlc.passes.schedule.search.branch_and_bound import Exhaustive, Rule, Strategy
from ocannlc.passes.schedule.search.entries import Outcome, Scheduler
from ocannlc.passes.schedule.search.solving import Locking, Solver
from ocannlc.passes.schedule.target import FindDevice, cost_model, with_used_extensions

if TYPE_CHECKING:
    from ocannlc.passes.schedule.tuning.measure import Measurer

MOST_EXHAUSTIVE_LEAVES = 300_000
_NUMERICS = ("numerics.reorder", "precision.storage", "precision.compute")

Measuring = Callable[[Target], AbstractContextManager["Measurer"]]
"""Gives what builds and times the autotuner's candidates. A pass cannot run code, so its caller supplies that."""


def schedule(
    program: Affine, settings: Settings, locking: Locking, find_device: FindDevice, measuring: Measuring
) -> tuple[Scheduled, Outcome]:
    """The scheduled program, and the search's own account of it."""
    started, search = time.monotonic(), settings.text("schedule.search")

    # 1. Rewrite each entry.
    context = _context(settings, find_device)
    flows = [rewritten(Flow.of(program, entry), context) for entry in program.entries]
    model = with_used_extensions(context.model, flows)

    # 2. Search for kernels, or replay those of the lock file, and plan their memory.
    def scheduler_with(strategy: Strategy) -> Scheduler:
        return Scheduler(program, flows, Solver(model, strategy, locking), _memory_budget(settings))

    is_exhaustive = search == "exhaustive" and not locking.strict
    if is_exhaustive:
        # It is a check, and a replay would check nothing.
        locking = replace(locking, lock=Lock())
    scheduler = scheduler_with(Rule() if search == "none" else Strategy())
    outcome = scheduler.outcome()
    if is_exhaustive:
        _require_small(outcome.program.search.space)
        scheduler = scheduler_with(Exhaustive())
        outcome = scheduler.outcome()

    # 3. Time the neighbours of that schedule, and record what was chosen.
    if search == "measure" and not locking.strict:
        outcome = _autotuned(scheduler, outcome, measuring, started, settings.number("schedule.budget"))
    if locking.path and not locking.strict:
        update_lock(locking.path, lambda found: scheduler.recorded(outcome, found))

    # 4. Guard Winograd's convolutions. It comes last, so that it changes neither the search nor a lock file.
    convolutions = {entry.name: flow.convolutions for entry, flow in zip(program.entries, flows, strict=True)}
    return with_guards(outcome.program, convolutions), outcome


def after_rewrite(program: Affine, settings: Settings, find_device: FindDevice, name: str) -> Affine:
    """The program as the rewrites up to this one leave it."""
    context, entries = _context(settings, find_device), []
    for entry in program.entries:
        entries.append(replace(entry, stages=rewritten(Flow.of(program, entry), context, last=name).stages))
    return replace(program, entries=tuple(entries))


def locking_for(settings: Settings, path: PathLike | None, *, strict: bool) -> Locking:
    numerics = " ".join(f"{key.partition('.')[2]}={settings.text(key).lower()}" for key in _NUMERICS)
    if path is None and strict:
        raise ConfigError("--locked needs --lock FILE")
    return Locking(numerics) if path is None else Locking(numerics, read_lock(path), os.fspath(path), strict)


def _context(settings: Settings, find_device: FindDevice) -> Context:
    has_budget = _memory_budget(settings) is not None
    return Context(cost_model(settings, find_device), settings.switch("numerics.winograd"), has_budget)


def _memory_budget(settings: Settings) -> Budget | None:
    text = settings.text("memory.budget")
    return None if text == NONE else "minimize" if text == "minimize" else int(text)


def _require_small(leaves: int) -> None:
    if leaves > MOST_EXHAUSTIVE_LEAVES:
        raise ConfigError(
            f"the space has {leaves} leaves, which is too large for --search exhaustive "
            f"(at most {MOST_EXHAUSTIVE_LEAVES}); --search model finds the same schedule"
        )


def _autotuned(scheduler: Scheduler, outcome: Outcome, measuring: Measuring, started: float, seconds: float) -> Outcome:
    from ocannlc.passes.schedule.tuning.measure import is_measured, measured

    if not is_measured(outcome):
        with suppress(KeyboardInterrupt), measuring(outcome.program.target) as measurer:
            outcome = measured(scheduler, outcome, measurer, started, seconds)
    elif sys.stderr.isatty():
        lock = scheduler.solver.locking.path
        print(f"ocannlc: {lock} holds measured choices; delete its entries to measure again", file=sys.stderr)
    return outcome
