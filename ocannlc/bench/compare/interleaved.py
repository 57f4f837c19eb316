"""Times two objects in turn, so that whatever happens to the machine happens to both."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np

from ocannlc import driver
from ocannlc.bench.calls import WARM_UP_SECONDS, Call, Fixture, Verifier
from ocannlc.bench.compare.pairing import Comparison, judged
from ocannlc.bench.compare.verdicts import INCONCLUSIVE, Change, quantile_of
from ocannlc.bench.yardsticks import undisturbed, with_waiting
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError, InputError
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.memory import allocate
from ocannlc.runtime.compiled import CompiledProgram

_BOUTS_AT_A_TIME, _MOST_BOUTS = 8, 32
_TURN_SECONDS = 5e-3


@dataclass(frozen=True)
class Contender:
    source: str
    unit: Unit[Object]
    settings: Settings

    def load(self) -> CompiledProgram:
        """At new addresses, and with the weights as they were before any training step."""
        weights = allocate(len(self.unit.weights), "the program's weights")
        weights[:] = self.unit.weights
        return driver.native(replace(self.unit, weights=weights), self.settings)


@dataclass(frozen=True)
class Bout:
    """Seconds for each side's call and kernels, and the median logarithm of the ratio of neighbouring turns."""

    change: float
    seconds: Sequence[float]
    kernels: Sequence[Sequence[float]]


def _bout(contenders: Sequence[Contender], fixture: Fixture, seconds: float) -> Bout:
    calls = [Call(contender.load(), fixture) for contender in contenders]
    batches, lengths = zip(*(call.warm_up(_TURN_SECONDS) for call in calls), strict=True)
    each, end = max(int(_TURN_SECONDS / max(lengths)), 1), time.perf_counter() + seconds
    turns: list[list[tuple[float, float]]] = [[], []]
    kernels: list[list[tuple[list[float], float]]] = [[], []]

    def turn(side: int) -> float:
        return median(calls[side].sample(batches[side]) for _ in range(each))

    while not turns[0] or time.perf_counter() < end:
        # In this order a steady drift falls equally on both.
        for side in (0, 1, 1, 0):
            # Wins back the caches, and wakes the workers.
            calls[side].run()
            turns[side].append(with_waiting(partial(turn, side)))
            kernels[side].append(with_waiting(calls[side].time_kernels))
    pairs = zip(*turns, strict=True)
    changes = undisturbed([(math.log(new / old), max(first, second)) for (old, first), (new, second) in pairs])
    typical = [median(undisturbed(side)) for side in turns]
    return Bout(median(changes), typical, [np.median(undisturbed(side), axis=0).tolist() for side in kernels])


def _bouts(old: Contender, new: Contender, fixture: Fixture, seconds: float) -> Iterator[Bout]:
    """The sides take turns to be loaded and timed first, so that any gain from that is no one's."""
    while True:
        yield _bout((old, new), fixture, seconds)
        swapped = _bout((new, old), fixture, seconds)
        yield Bout(-swapped.change, swapped.seconds[::-1], swapped.kernels[::-1])


def settled(next_bout: Callable[[], Bout], threshold: float) -> tuple[list[Bout], Change]:
    """Where memory lies changes a program's speed, so only bouts, which load it anew, are independent."""
    bouts: list[Bout] = []
    while True:
        bouts += [next_bout() for _ in range(_BOUTS_AT_A_TIME)]
        change = quantile_of([bout.change for bout in bouts], 0.5)
        if change.verdict(threshold) != INCONCLUSIVE or len(bouts) >= _MOST_BOUTS:
            return bouts, change


def _checked(contender: Contender, fixture: Fixture) -> tuple[str, list[str]]:
    """The digest of its inputs, and its kernels' names."""
    try:
        Verifier(call := Call(contender.load(), fixture), contender.settings)
    except (CheckError, InputError) as error:
        raise type(error)(f"{contender.source}: {error}") from None
    call.warm_up(WARM_UP_SECONDS)
    return call.inputs_digest(), [kernel.name for kernel in call.kernels]


def duel(name: str, old: Contender, new: Contender, fixture: Fixture, seconds: float, threshold: float) -> Comparison:
    """Each is checked first. While the verdict is open, it goes on for up to four times `seconds`."""
    digests, names = zip(*(_checked(contender, fixture) for contender in (old, new)), strict=True)
    if digests[0] != digests[1]:
        raise InputError("the objects take inputs of different types, so they would time different fixture bytes")
    bouts, change = settled(partial(next, _bouts(old, new, fixture, seconds / _BOUTS_AT_A_TIME)), threshold)
    ms = [1e3 * median(bout.seconds[side] for bout in bouts) for side in (0, 1)]
    kernels = [
        list(zip(names[side], (1e3 * np.median([bout.kernels[side] for bout in bouts], axis=0)).tolist(), strict=True))
        for side in (0, 1)
    ]
    return judged((name, new.settings.text("backend")), ms, kernels, change, threshold, "")
