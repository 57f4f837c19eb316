"""Shrinks a mismatch to a small fixture that still fails."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import yaml

from ocannlc.check.assertions import Mismatch, Trial, compare, on_back_end
from ocannlc.check.cases import Case, fewer_operations, fewer_results, keeping, smaller_sizes
from ocannlc.check.comparison import Tolerance
from ocannlc.check.divergence import checked_call
from ocannlc.formats.config.fixtures import FIXTURE_NAME
from ocannlc.formats.config.keys import KEYS, YAML_VERSION
from ocannlc.formats.errors import CheckError, Error, InputError
from ocannlc.formats.files import writing
from ocannlc.formats.ir.data import INLINE_LIMIT, Filled, Inline, Stored
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.ir.text.document import show_text
from ocannlc.formats.ir.unit import Unit, verify
from ocannlc.formats.tensors.arrays import write_arrays
from ocannlc.formats.tensors.weights import Array, values_of
from ocannlc.runtime.program import for_inputs

_SECONDS = 120
_BLAME_THE_MODEL = "the back end agrees with the reference evaluator, so look at the model"


def _unit(trial: Trial, case: Case) -> Unit[object]:
    return Unit(case.program, trial.unit.passes, ())


def _fails(trial: Trial, case: Case, expected: Mapping[str, Array]) -> bool:
    """A case that is not valid, or that stops with an error, shows another fault or none."""
    trial = replace(trial, unit=_unit(trial, case), variant=0, inputs=case.inputs, expected=expected)
    try:
        verify(trial.unit)
        compare(trial, *on_back_end(trial.unit, trial.settings))
    except Error as error:
        return isinstance(error, Mismatch)
    return False


def _diverges(trial: Trial, case: Case) -> bool:
    """Whether some kernel is wrong by more than rounding explains."""
    program, _ = on_back_end(_unit(trial, case), trial.settings)
    try:
        checked_call(program, dict(zip(program.inputs, case.inputs, strict=True)), Tolerance(), None)
    except Error as error:
        return isinstance(error, CheckError)
    return False


def _smallest(case: Case, is_wanted: Callable[[Case], bool]) -> Case:
    end = time.monotonic() + _SECONDS
    while True:
        start = case
        for smaller in (fewer_results, fewer_operations, smaller_sizes):
            candidates = smaller(case)
            while time.monotonic() < end and (candidate := next(candidates, None)):
                if is_wanted(candidate):
                    case, candidates = candidate, smaller(candidate)
        if case is start:
            return case


def _new_folder(parent: Path, name: str) -> Path:
    """Never one that exists, so that no earlier finding is lost."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (folder := parent / (name if number == 1 else f"{name}.{number}")).mkdir()
                break
    except OSError as error:
        raise InputError(f"cannot make a folder in {parent}: {error.strerror}") from None
    return folder


def _write(trial: Trial, case: Case, expected: Mapping[str, Array], folder: Path) -> None:
    weights = {}

    def outside(weight: Weight) -> Weight:
        data = weight.data
        if isinstance(data, Stored) or (isinstance(data, Inline) and len(data.cells) > INLINE_LIMIT):
            weights[name := weight.name or f"constant.{weight.tensor}"] = values_of(weight)
            return replace(weight, name=name, data=Filled(0.0))
        return weight

    text = show_text(_unit(trial, replace(case, weights=tuple(map(outside, case.weights)))))
    inputs = {port.name: case.arrays[port.tensor] for port in case.entry.inputs}
    document: dict[str, object] = {"version": YAML_VERSION, "source": "program.txt"}
    for key, arrays in (("inputs", inputs), ("weights", weights), ("expect", expected)):
        if arrays:
            document[key] = f"{key}.npz"
            write_arrays(arrays, folder / f"{key}.npz")
    if weights:
        document["partial_weights"] = True
    document |= {key: bound for key, bound in (("rtol", trial.rtol), ("atol", trial.atol)) if bound is not None}
    if trial.steps > 1:
        document["steps"] = trial.steps
    # The schedule depends on the threads, and their default on the machine.
    document["set"] = {
        key: setting.value
        for key, setting in trial.settings.chosen.items()
        if key in ("threads", "train.accumulate") or KEYS[key].used_by in ("lower", "schedule")
        if key == "threads" or setting.rank
    }
    for name, content in (("program.txt", text), (FIXTURE_NAME, yaml.safe_dump(document, sort_keys=False))):
        with writing(folder / name) as file:
            file.write(content.encode(errors="backslashreplace"))


def shrink(trial: Trial, parent: Path, name: str) -> tuple[Path, str]:
    """Writes the fixture in a new folder under `parent`. Gives that, and what was achieved."""
    if trial.unit.stage != "shaped":
        raise InputError("its source has no shaped IR")
    entry = for_inputs(trial.unit.program.entries[trial.variant], trial.inputs)
    arrays = {port.tensor: array for port, array in zip(entry.inputs, trial.inputs, strict=True)}
    whole, expected = Case(trial.unit.program.weights, entry, arrays), dict[str, Array]()
    if _fails(trial, case := keeping(whole, entry.outputs, entry.updates), {}):
        # Else a real fault could be traded for some tensor that cancels, and so differs by rounding alone.
        is_real = _diverges(trial, case)
        case = _smallest(case, lambda small: _fails(trial, small, {}) and (not is_real or _diverges(trial, small)))
    else:
        # Nothing says what the tensors inside should be, so all that leads to a wrong output stays.
        wanted = trial.expected
        if wanted and entry.updates and (trial.steps > 1 or wanted.keys() - {port.name for port in entry.outputs}):
            raise InputError(_BLAME_THE_MODEL)
        singles = [(keeping(whole, [p]), {p.name: wanted[p.name]}) for p in entry.outputs if p.name in wanted]
        singles.sort(key=lambda single: len(single[0].entry.nodes))
        if not (found := next((single for single in singles if _fails(trial, *single)), None)):
            raise InputError("its shaped IR does not fail when it is compiled alone")
        case, expected = found
    _write(trial, case, expected, folder := _new_folder(parent, name))
    return folder, f"from {whole} to {case}" + (f"; {_BLAME_THE_MODEL}" if expected else "")
