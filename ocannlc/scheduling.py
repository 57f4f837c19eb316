"""Runs the search that the settings ask for, and keeps the lock file."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from ocannlc.formats.config.keys import NONE
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError, UnsupportedError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.gpu import Backend
from ocannlc.formats.ir.scheduled import Scheduled
from ocannlc.formats.results.locks import Lock, read_lock, update_lock
from ocannlc.formats.targets.description import Machine, read_machine
from ocannlc.formats.targets.gpu_machines import GpuMachine, machine_like, machines_of, named_machine
from ocannlc.formats.targets.machine import LEVELS
from ocannlc.passes.schedule import Outcome, Scheduler
from ocannlc.passes.schedule.cpu.target import describe_target
from ocannlc.passes.schedule.memory.budget import Budget
from ocannlc.passes.schedule.rewrites.accumulators import settle_accumulators, widened_where_read
from ocannlc.passes.schedule.rewrites.nans import with_one_nan
from ocannlc.passes.schedule.search.branch_and_bound import Exhaustive, Rule, Strategy
from ocannlc.passes.schedule.search.model import Model
from ocannlc.passes.schedule.search.solving import Locking, Solver

if TYPE_CHECKING:
    from ocannlc.runtime.compiled import CompiledProgram
    from ocannlc.runtime.gpu.driver import Device

MOST_EXHAUSTIVE_LEAVES = 300_000
_NO_CPU = "x86-64-v2"
_NUMERICS = ("numerics.reorder", "precision.storage", "precision.compute")

Build = Callable[[Scheduled, Callable[[], None]], "CompiledProgram"]
"""Compiles and loads a schedule, and calls the function between the steps of that."""


def machine_of(settings: Settings) -> Machine:
    target, path = settings.text("cpu.target"), settings.text("cpu.machine")
    return Machine(describe_target(target), target) if path == NONE else read_machine(path, target, describe_target)


def _device(settings: Settings) -> "Device":
    from ocannlc.runtime.gpu.devices import choose_device

    return choose_device(settings.text("backend"), settings.text("gpu.device"))


def _timing_device(settings: Settings) -> "Device":
    try:
        return _device(settings)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}. Measured search runs kernels; --search model needs no device") from None


def gpu_machine_of(settings: Settings) -> GpuMachine:
    """A named architecture needs no driver. Nor does Metal, which has no device here to ask."""
    backend = cast(Backend, settings.text("backend"))
    if not settings.is_auto("gpu.arch"):
        return named_machine(backend, settings.text("gpu.arch"))
    if backend == "metal":
        return next(iter(machines_of(backend).values()))
    try:
        device = _device(settings)
    except UnsupportedError as error:
        known = ", ".join(machines_of(backend))
        raise UnsupportedError(f"{error}. To compile without a device, set gpu.arch: {known}") from None
    return replace(machine_like(device.gpu), units=max(device.units, 1))


def _settled(program: Affine, settings: Settings) -> tuple[Affine, Model]:
    """The numbers are settled before the search, so that no schedule can change them."""
    reorder, compute = settings.switch("numerics.reorder"), settings.text("precision.compute")
    if settings.text("backend") == "cpu":
        machine = machine_of(settings)
        program, cpu = settle_accumulators(program, machine.cpu, native=compute == "native")
        winograd = reorder and settings.switch("numerics.winograd")
        model = Model(replace(machine, cpu=cpu), settings.whole("threads"), reorder, winograd=winograd)
    else:
        # The records need a processor, and the host's must not matter.
        program, cpu = settle_accumulators(program, LEVELS[_NO_CPU], native=False)
        from ocannlc.formats.targets.matrix import INSTRUCTIONS

        program, gpu = widened_where_read(program), gpu_machine_of(settings)
        model = Model(Machine(cpu, _NO_CPU), 1, reorder, gpu=gpu, tf32=compute == "tf32")
        if model.tf32 and not (
            reorder and any(unit.rounds and unit.runs_on(gpu.gpu) for unit in INSTRUCTIONS.values())
        ):
            raise UnsupportedError(
                "precision.compute=tf32 needs numerics.reorder=true, and a GPU with tf32 instructions, such as sm_80"
            )
    return program if reorder else with_one_nan(program), model


def _budget(settings: Settings) -> Budget | None:
    text = settings.text("memory.budget")
    return None if text == NONE else "minimize" if text == "minimize" else int(text)


def _locking(settings: Settings, path: PathLike | None, strict: bool) -> Locking:
    numerics = " ".join(f"{key.partition('.')[2]}={settings.text(key).lower()}" for key in _NUMERICS)
    if path is None:
        if strict:
            raise ConfigError("--locked needs --lock FILE")
        return Locking(numerics)
    return Locking(numerics, read_lock(path), os.fspath(path), strict)


def searched(program: Affine, settings: Settings, lock: PathLike | None, locked: bool, build: Build) -> Outcome:
    start, search, locking = time.monotonic(), settings.text("schedule.search"), _locking(settings, lock, locked)
    program, model = _settled(program, settings)
    if search == "exhaustive" and not locked:
        # It is a check, and a replay would check nothing.
        locking = replace(locking, lock=Lock())

    def by(strategy: Strategy) -> tuple[Scheduler, Outcome]:
        scheduler = Scheduler(program, Solver(model, strategy, locking), _budget(settings))
        return scheduler, scheduler.outcome()

    scheduler, outcome = by(Rule() if search == "none" else Strategy())
    if search == "exhaustive":
        if (leaves := outcome.program.search.space) > MOST_EXHAUSTIVE_LEAVES:
            raise ConfigError(
                f"the space has {leaves} leaves, which is too large for --search exhaustive "
                f"(at most {MOST_EXHAUSTIVE_LEAVES}); --search model finds the same schedule"
            )
        scheduler, outcome = by(Exhaustive())
    if search == "measure" and not locked:
        from ocannlc.bench.measurer import measuring
        from ocannlc.passes.schedule.tuning.measure import is_measured, measured

        if not is_measured(outcome):
            hertz, exact = _timing_device(settings).hertz if model.gpu else None, not model.reorder
            with suppress(KeyboardInterrupt), measuring(model.cpu, build, exact=exact, hertz=hertz) as measurer:
                outcome = measured(scheduler, outcome, measurer, start, settings.number("schedule.budget"))
        elif sys.stderr.isatty():
            print(f"ocannlc: {lock} holds measured choices; delete its entries to measure again", file=sys.stderr)
    if lock is not None and not locked:
        update_lock(lock, lambda found: scheduler.recorded(outcome, found))
    return outcome
