"""A fixture's numeric assertions: its program on the back end, against a file or the reference evaluator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ocannlc import driver
from ocannlc.check.comparison import check_outputs
from ocannlc.check.expected import read_expected
from ocannlc.check.stages import Skipped, early_units, later_units
from ocannlc.check.tolerances import loosest, output_tolerances
from ocannlc.check.updates import state_of, update_problem
from ocannlc.formats.config.fixtures import Fixture
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError, InputError, UnsupportedError
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.inputs import Supplied, random_inputs
from ocannlc.runtime.program import Program


@dataclass(frozen=True)
class Trial:
    """One entry of a program on one set of inputs. With nothing `expected`, the reference evaluator decides."""

    unit: Unit[Any]
    variant: int
    inputs: Sequence[Array]
    expected: Mapping[str, Array] | None
    rtol: float | None
    atol: float | None
    settings: Settings


class Mismatch(CheckError):
    def __init__(self, problem: str, trial: Trial) -> None:
        super().__init__(problem)
        self.trial = trial


def on_back_end(unit: Unit[Any], settings: Settings) -> tuple[Program, Unit[Any]]:
    """Also what it must agree with: the shaped IR that `lower` keeps, which rounds wherever the code should."""
    try:
        units = [unit, *later_units(unit, settings)]
        program = driver.runnable(units[-1], settings)
    except UnsupportedError as error:
        raise Skipped(str(error)) from None
    sources = (replace(u, program=Shaped(u.program.weights, u.source), source=()) for u in units if u.source)
    return program, next(sources, unit)


def compare(trial: Trial, program: Program, reference: Program | None) -> int:
    """The number of cells that were compared. Agreeing with the reference on NaN proves nothing."""
    entry, cells = program.entries[trial.variant], 0
    limits = output_tolerances(
        program, entry, trial.settings, trial.rtol, trial.atol, by_reference=reference is not None
    )
    # Outputs come before a call's updates, so a program with state is called until it has used them.
    repeats = trial.settings.whole("train.accumulate") if entry.updates and reference else 0
    before = state_of(reference, [reference.entries[trial.variant]]) if reference else {}
    for call in range(1 + repeats):
        got = program.run(trial.variant, trial.inputs)
        wanted = reference.run(trial.variant, trial.inputs) if reference else trial.expected or {}
        try:
            check_outputs(got, wanted, limits)
        except CheckError as error:
            where = f"in {entry.name}: " * (len(program.entries) > 1) + f"in call {call + 1}: " * (call > 0)
            raise Mismatch(f"{where}{error}", trial) from None
        cells += sum(int(np.count_nonzero(array == array)) if reference else array.size for array in wanted.values())
    if reference:
        states = (state_of(side, [side.entries[trial.variant]]) for side in (program, reference))
        if problem := update_problem(before, next(states), next(states), loosest(limits.values())):
            raise Mismatch(problem, trial)
    return cells


def assert_numbers(fixture: Fixture, settings: Settings, supplied: Supplied) -> str:
    """Says what was compared. Random inputs go to every variant, and arrays from a file to the one that they fit."""
    unit = early_units(fixture, settings, supplied.arrays)[-1]
    program, source = on_back_end(unit, settings)
    expected = None if fixture.expect is None else read_expected(fixture.expect, program)
    reference = None if expected else driver.runnable(source, settings, reference=True)
    if fixture.inputs or expected:
        calls = [program.bind(supplied.inputs_of(program, None if fixture.inputs else 0), as_replica=True)]
    else:
        calls = [(number, list(random_inputs(entry, 0).values())) for number, entry in enumerate(program.entries)]
    shaped = unit if unit.stage == "shaped" else source
    trials = (Trial(shaped, *call, expected, fixture.rtol, fixture.atol, settings) for call in calls)
    cells = sum(compare(trial, program, reference) for trial in trials)
    if not cells:
        raise InputError("every output is empty or NaN, so nothing was compared")
    authority = fixture.expect.name if fixture.expect else "the reference evaluator"
    return f"it agrees with {authority} in {cells} cell{'s' * (cells > 1)}"
