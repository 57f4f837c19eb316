"""Times two objects in turns, so that whatever happens to the machine happens to both."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np

from ocannlc.bench.benchmark import kernel_rows
from ocannlc.bench.calls import WARM_UP_SECONDS, Call, loaded_anew, program_digest
from ocannlc.bench.compare.gate import ADDED, Comparison
from ocannlc.bench.compare.kernels import changed_kernels
from ocannlc.bench.compare.verdicts import FASTER, INCONCLUSIVE, SLOWER, of_one_program, paired_change
from ocannlc.bench.timing import Timer, in_turns, repeat, warmed_timer
from ocannlc.bench.variants import Fixture, Variants
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError, InputError
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.program import signature
from ocannlc.formats.ir.unit import Unit
from ocannlc.runtime.program import Program

_TRIALS_AT_A_TIME, _MOST_TRIALS = 8, 32
_TURN_SECONDS = 5e-3


@dataclass(frozen=True)
class Side:
    """The old object or the new one. `source` is what messages call it."""

    source: str
    unit: Unit[Object]
    settings: Settings

    def call(self, fixture: Fixture) -> Call:
        return Call(loaded_anew(self.unit, self.settings), fixture)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (CheckError, InputError) as error:
            error.args = (f"{self.source}: {error}",)
            raise


Turns = list[list[float]]
"""For each turn of a side: the seconds of a call, and then those of each kernel."""


def _turn(call: Call, timer: Timer) -> list[float]:
    # The first call wins back the caches, and wakes the worker threads.
    call.run()
    return [median(repeat(timer, _TURN_SECONDS)), *call.time_kernels()]


def _trial(sides: Sequence[Side], fixture: Fixture, seconds: float) -> list[Turns]:
    """Loads both sides anew. Where its memory lies changes a program's speed, so only trials are independent."""
    calls = [side.call(fixture) for side in sides]
    turns = {n: partial(_turn, call, warmed_timer(call.run, _TURN_SECONDS)) for n, call in enumerate(calls)}
    rounds = repeat(lambda: in_turns(turns, 2), seconds)
    return [[turn for found in rounds for turn in found[n]] for n in turns]


def _checked(side: Side, fixture: Fixture) -> Call:
    with side.named_in_errors():
        call = side.call(fixture)
        call.check(side.settings)
    repeat(call.run, WARM_UP_SECONDS)
    return call


def _compared(
    old: Side, new: Side, fixture: Fixture, seconds: float, threshold: float, blank: Comparison
) -> Comparison:
    """Each side is checked first. While the verdict is open, timing goes on for up to four times `seconds`."""
    calls = [_checked(side, fixture) for side in (old, new)]
    if calls[0].inputs_digest() != calls[1].inputs_digest():
        raise InputError("the objects take inputs of different types, so they would time different fixture bytes")
    kernels, threads = [call.kernels for call in calls], {call.program.threads for call in calls}
    del calls
    is_one_program = len(threads) == 1 and program_digest(old.unit) == program_digest(new.unit)
    trials: list[list[Turns]] = []
    while True:
        # The sides take turns to be loaded first, so that any gain from that is no one's.
        for _ in range(_TRIALS_AT_A_TIME // 2):
            trials.append(_trial((old, new), fixture, seconds / _TRIALS_AT_A_TIME))
            trials.append(_trial((new, old), fixture, seconds / _TRIALS_AT_A_TIME)[::-1])
        ratios = [median(after[0] / before[0] for before, after in zip(*trial, strict=True)) for trial in trials]
        change = paired_change(ratios, threshold)
        change = of_one_program(change) if is_one_program else change
        if change.verdict != INCONCLUSIVE or len(trials) >= _MOST_TRIALS:
            break
    before, after = (np.median([turn for trial in trials for turn in trial[n]], axis=0).tolist() for n in (0, 1))
    if change.verdict in (SLOWER, FASTER):
        rows = kernel_rows(kernels[0], before[1:]), kernel_rows(kernels[1], after[1:])
        blank = replace(blank, kernels=changed_kernels(*rows, change.ratio, threshold))
    times = {"old_ms": 1e3 * before[0], "new_ms": 1e3 * after[0]}
    return replace(blank, verdict=change.verdict, change=change, note=change.note, **times)


_Cases = dict[Hashable, tuple[str, Fixture]]
"""By the shapes of some inputs, their signature and their values."""


def _takes(program: Program, fixture: Fixture) -> bool:
    shapes = {name: array.shape for name, array in fixture.inputs.items()}
    if shapes.keys() == program.inputs.keys():
        with suppress(InputError):
            program.fit(program.variants, [shapes[name] for name in program.inputs])
            return True
    return False


def _cases(old: Side, new: Side, variants: Variants) -> list[_Cases]:
    """For each side, the inputs that it takes: those of its own variants, and of the other's."""
    programs, found = list[Program](), list[_Cases]()
    for side in (old, new):
        with side.named_in_errors():
            programs.append(loaded_anew(side.unit, side.settings))
            chosen = variants.of(programs[-1])
            found.append({frozenset((p.name, p.shape) for p in e.inputs): (signature(e), f) for e, f in chosen})
    offered = found[1] | found[0]
    taken = [{key: case for key, case in offered.items() if _takes(program, case[1])} for program in programs]
    if taken[0].keys().isdisjoint(taken[1]):
        takes = [
            f"{side.source} takes {next(iter(own.values()))[0]}" for side, own in zip((old, new), found, strict=True)
        ]
        raise InputError(f"no variants take the same inputs, so nothing would be compared: {'; '.join(takes)}")
    if programs[0].has_free_sizes != programs[1].has_free_sizes:
        # A fixed object cannot be expected to take the other sizes of a free one.
        fixed = taken[1] if programs[0].has_free_sizes else taken[0]
        return [{key: case for key, case in cases.items() if key in fixed} for cases in taken]
    return taken


def compare_objects(
    name: str, old: Side, new: Side, variants: Variants, seconds: float, threshold: float
) -> list[Comparison]:
    """Gives a verdict for each variant of either side. Variants pair by the shapes of their inputs."""
    before, after = _cases(old, new, variants)
    comparisons = []
    for shapes, (inputs, fixture) in (after | before).items():
        blank = Comparison(name=name, backend=new.settings.text("backend"), inputs=inputs, verdict=INCONCLUSIVE)
        if shapes not in before:
            _checked(new, fixture)
            comparisons.append(replace(blank, verdict=ADDED, note="the old object has no such variant"))
        elif shapes not in after:
            comparisons.append(replace(blank, note="the new object has no such variant"))
        else:
            comparisons.append(_compared(old, new, fixture, seconds, threshold, blank))
    return comparisons
