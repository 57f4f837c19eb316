"""A fixture's numeric assertions: its program on the back end, against a file and the reference evaluator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ocannlc import driver
from ocannlc.check.comparison import Tolerance, check_outputs, count_compared
from ocannlc.check.divergence import checked_step_by_step
from ocannlc.check.expected import read_expected
from ocannlc.check.stages import Skipped, first_unit, later_units, through_grad
from ocannlc.check.tolerances import loosest, output_tolerances, quantizers_in, quantizes_operands
from ocannlc.check.training import check_training
from ocannlc.check.updates import State, cells_with_a_gradient, state_of, update_problem
from ocannlc.formats.config.fixtures import Fixture
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError, UnsupportedError, counted
from ocannlc.formats.ir.program import TOTAL_STEPS
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.inputs import Supplied, random_inputs
from ocannlc.runtime.program import AnyEntry, Program


@dataclass(frozen=True)
class Trial:
    """One entry of a program, called `steps` times on one set of inputs.

    `expected` holds outputs of the last call, and weights after it. The reference evaluator decides all the rest.
    """

    unit: Unit[Any]
    variant: int
    inputs: Sequence[Array]
    expected: Mapping[str, Array]
    steps: int
    rtol: float | None
    atol: float | None
    settings: Settings


class Mismatch(CheckError):
    def __init__(self, problem: str, trial: Trial) -> None:
        super().__init__(problem)
        self.trial = trial


def on_back_end(unit: Unit[Any], settings: Settings) -> tuple[Program, Unit[Any]]:
    """The running program, and what it must agree with: the shaped IR of `lower`, which rounds where code should."""
    try:
        units = [unit, *later_units(unit, settings)]
        program = driver.runnable(units[-1], settings)
    except UnsupportedError as error:
        raise Skipped(str(error)) from None
    sources = (replace(u, program=Shaped(u.program.weights, u.source), source=()) for u in units if u.source)
    return program, next(sources, unit)


def _plan_steps(program: Program, steps: int) -> None:
    """A schedule with no total of its own ends with the fixture's steps, as it does with those of `train --steps`."""
    if TOTAL_STEPS in program.weights and not program.weights[TOTAL_STEPS]:
        program.weights[TOTAL_STEPS] = steps


def _check_expected(trial: Trial, program: Program, outputs: Mapping[str, Array], first: State, exact: State) -> None:
    """`first` is the state before the first call, and `exact` that of the reference evaluator now."""
    entry = program.entries[trial.variant]
    tolerances = output_tolerances(program, entry, trial.settings, trial.rtol, trial.atol, by_reference=False)
    tolerance = loosest(tolerances.values())
    weights = {name: program.weights[name] for name in trial.expected if name not in outputs}
    wanted, meaningful = dict(trial.expected), cells_with_a_gradient(exact, tolerance)
    for name in weights.keys() & meaningful.keys():
        if wanted[name].shape == weights[name].shape:
            wanted[name] = np.where(meaningful[name], wanted[name], weights[name])
    check_outputs({**weights, **outputs}, wanted, dict.fromkeys(weights, tolerance) | tolerances)
    # A small step in the wrong direction stays within the tolerance of the weight itself.
    trained = {weight: start for weight, start in first.items() if weight.trainable and weight.name in weights}
    ours, theirs = ({weight: arrays[str(weight.name)] for weight in trained} for arrays in (weights, wanted))
    if (trial.rtol, trial.atol) == (None, None) and (problem := update_problem(trained, ours, theirs, tolerance)):
        raise CheckError(problem)


def _calls_to_use_an_update(entry: AnyEntry, settings: Settings) -> int:
    """Outputs come before a call's updates, so they show one only in a later call."""
    return 1 + settings.whole("train.accumulate") if entry.updates else 1


def _compared_step_by_step(trial: Trial, program: CompiledProgram) -> dict[str, Array]:
    """A code that is rounded the other way flips more in each later layer, until two right programs differ widely.

    So the reference evaluator goes on from each tensor that the object has stored.
    """
    try:
        tolerance = Tolerance().overridden(trial.rtol, trial.atol)
        for _ in range(trial.steps):
            got, _ = checked_step_by_step(program, trial.variant, trial.inputs, tolerance)
        if trial.expected:
            _check_expected(trial, program, got, {}, {})
    except CheckError as error:
        raise Mismatch(str(error), trial) from None
    return got | dict(trial.expected)


def compare(trial: Trial, program: Program, source: Unit[Any]) -> dict[str, Array]:
    """Gives the values that the outputs of the last step, and any weights, were compared with."""
    entry = program.entries[trial.variant]
    tolerances = output_tolerances(program, entry, trial.settings, trial.rtol, trial.atol)
    unnamed = [port.name for port in entry.outputs if port.name not in trial.expected]
    trains = any(weight.trainable for weight in state_of(program, [entry]))
    is_quantized = quantizers_in(entry) or quantizes_operands(program)
    if is_quantized and isinstance(program, CompiledProgram) and (unnamed or entry.updates) and not trains:
        return _compared_step_by_step(trial, program)
    reference = driver.runnable(source, trial.settings, reference=True) if unnamed or entry.updates else None
    for side in filter(None, (program, reference)):
        _plan_steps(side, trial.steps)
    compared, first, exact = dict(trial.expected), state_of(program, [entry]), {}
    for call in range(1, max(trial.steps, _calls_to_use_an_update(entry, trial.settings)) + 1):
        if reference:
            # Each call starts from the back end's own state, so that rounding does not add up over the steps.
            reference.write_weights(list(state_of(program, program.entries).items()))
            before = state_of(reference, [entry])
        got = program.run(trial.variant, trial.inputs)
        try:
            if reference:
                wanted, exact = reference.run(trial.variant, trial.inputs), state_of(reference, [entry])
                if call == trial.steps or not entry.updates:
                    wanted = {name: wanted[name] for name in unnamed}
                    compared |= wanted
                check_outputs(got, wanted, tolerances)
                if problem := update_problem(before, state_of(program, [entry]), exact, loosest(tolerances.values())):
                    raise CheckError(problem)
            if call == trial.steps and trial.expected:
                _check_expected(trial, program, got, first, exact)
        except CheckError as error:
            in_variant = f"in {entry.name}: " if len(program.entries) > 1 else ""
            in_call = f"in call {call}: " if call > 1 else ""
            raise Mismatch(f"{in_variant}{in_call}{error}", trial) from None
    return compared


def _calls(fixture: Fixture, program: Program, supplied: Supplied) -> list[tuple[int, list[Array]]]:
    """Every entry with its inputs. Arrays from a file go first, to the variant that they fit; the rest are random."""
    drawn = {number: list(random_inputs(entry, 0).values()) for number, entry in enumerate(program.entries)}
    if not fixture.inputs:
        return list(drawn.items())
    if fixture.inputs == fixture.expect:
        # The weights in the file are then results.
        supplied = replace(supplied, in_file={n: a for n, a in supplied.in_file.items() if n in program.inputs})
    first, given = program.bind(supplied.inputs_of(program, None), as_replica=True)
    # A step's evaluation takes the same arrays.
    drawn |= {n: given for n, entry in enumerate(program.entries) if entry.inputs == program.entries[first].inputs}
    return [(first, drawn.pop(first)), *drawn.items()]


def assert_numbers(fixture: Fixture, settings: Settings, supplied: Supplied) -> str:
    """Checks every entry of the fixture's program, and says what it was compared with."""
    unit = through_grad(fixture, first_unit(fixture, settings), settings, supplied.arrays, every_variant=True)[-1]
    program, source = on_back_end(unit, settings)
    expected = {} if fixture.expect is None else read_expected(fixture.expect, program, with_weights=True)
    shaped, calls = unit if unit.stage == "shaped" else source, _calls(fixture, program, supplied)
    first = Trial(shaped, *calls[0], expected, fixture.steps, fixture.rtol, fixture.atol, settings)
    trials = [first, *(replace(first, variant=n, inputs=inputs, expected={}, steps=1) for n, inputs in calls[1:])]
    compared = [compare(trial, program, source) for trial in trials]
    cells = sum(map(count_compared, compared))
    judges = [fixture.expect.name] if fixture.expect else []
    judges += ["the reference evaluator"] if compared[0].keys() - expected.keys() or compared[1:] else []
    report = f"it agrees with {' and '.join(judges)} in {counted(cells, 'cell')}"
    # A shrunk program has been cut since `grad` ran, and keeps no record of its settings.
    if "grad" not in shaped.passes or shaped.stage != "shaped" or shaped.setting("train.optimizer") is None:
        return report
    return ", and with ".join([report, *check_training(shaped.program, calls, settings)])


def assert_same_results(fixture: Fixture, settings: Settings, supplied: Supplied, *units: Unit[Any]) -> None:
    """Compares two versions of a stage on the reference evaluator."""
    old, new = (driver.runnable(through_grad(fixture, u, settings, supplied.arrays)[-1], settings) for u in units)
    if (old.inputs, old.outputs) != (new.inputs, new.outputs) or len(old.entries) != len(new.entries):
        raise CheckError("the inputs or the outputs have changed")
    for variant, inputs in _calls(fixture, new, supplied):
        entry = new.entries[variant]
        tolerances = output_tolerances(new, entry, settings, fixture.rtol, fixture.atol)
        for side in (old, new):
            _plan_steps(side, fixture.steps)
        for _ in range(_calls_to_use_an_update(entry, settings)):
            check_outputs(new.run(variant, inputs), old.run(variant, inputs), tolerances)
