"""Times a call in short rounds, and notes what the machine was like in each."""

import time
from pathlib import Path

import numpy as np

from ocannlc.bench.calls import Call
from ocannlc.bench.yardsticks import MOST_WAITING, Yardsticks, undisturbed, waited_seconds, with_waiting
from ocannlc.formats.results.bench_rows import Series
from ocannlc.formats.results.trace import Trace

_FEWEST_ROUNDS, _MOST_ROUNDS = 10, 200
_ROUND_SECONDS = 0.012
_CALM_ROUNDS = 16


def ms_of(seconds: float) -> float:
    return float(f"{seconds * 1e3:.6g}")


def _traced_kernels(call: Call, trace: Trace) -> list[float]:
    with trace.span("timing", "a call, a kernel at a time"):
        seconds = call.time_kernels()
        # The kernels ran back to back, and the last has just ended.
        end = time.perf_counter()
    for kernel, taken in zip(reversed(call.kernels), reversed(seconds), strict=True):
        details = {key: getattr(kernel, key) for key in ("stages", "instructions", "tasks", "flops", "bytes")}
        trace.add("kernel", kernel.name, end - taken, end, details)
        end -= taken
    return seconds


class Rounds:
    """Each has equally many samples, between two readings of the yardsticks. With a trace, it times the kernels too."""

    def __init__(self, call: Call, cache: Path, trace: Trace | None) -> None:
        self.call, self.trace = call, trace
        self.machine = Yardsticks(call.program.threads if call.is_parallel else 1, cache)
        self._samples: list[float] = []
        self._waiting: list[float] = []
        self._kernels: list[tuple[list[float], float]] = []

    def take(self, batch: int, sample_seconds: float, seconds: float, longest: float) -> Series:
        """Goes on past `seconds`, up to `longest`, for want of calm rounds."""
        round_seconds = min(max(_ROUND_SECONDS, seconds / _MOST_ROUNDS), seconds / _FEWEST_ROUNDS)
        each, start = max(int(round_seconds / sample_seconds), 1), time.perf_counter()
        self.machine.read()
        while not has_timed_enough(time.perf_counter() - start, seconds, longest, len(self._waiting), self.calm()):
            self._take_one(batch, each)
        self.machine.remember()
        readings = self.machine.readings
        return Series(
            samples_ms=tuple(map(ms_of, self._samples)),
            yardsticks_ms={key: tuple(round(reading[key], 5) for reading in readings) for key in readings[0]},
            best_pace=self.machine.best_pace(),
            waiting=tuple(round(share, 3) for share in self._waiting),
        )

    def _take_one(self, batch: int, each: int) -> None:
        start, before = time.perf_counter(), waited_seconds()
        self._samples += [self.call.sample(batch) for _ in range(each)]
        if trace := self.trace:
            trace.add("timing", "samples", start, time.perf_counter(), {})
            self._kernels.append(with_waiting(lambda: _traced_kernels(self.call, trace)))
        end, after = time.perf_counter(), waited_seconds()
        self.machine.read()
        # A starved worker's wait is counted only once it ends. The yardsticks may keep one waiting too, while they run.
        late = max(waited_seconds() - after - (time.perf_counter() - end), 0)
        waited = 0 if self.call.clock is time.thread_time else max(after - before, 0) + late
        self._waiting.append(waited / (end - start))
        is_calm_here = self._waiting[-1] <= MOST_WAITING and self.machine.was_calm(now := len(self._waiting), now)
        if not (is_calm_here or self.call.is_parallel or self.call.program.device):
            self.machine.try_another_core()

    def calm(self) -> int:
        return sum(share <= MOST_WAITING and self.machine.was_calm(n, n + 1) for n, share in enumerate(self._waiting))

    def kernel_seconds(self) -> list[float]:
        return list(map(float, np.median(undisturbed(self._kernels), axis=0)))


def has_timed_enough(spent: float, seconds: float, longest: float, rounds: int, calm_rounds: int) -> bool:
    """Only calm rounds repeat from run to run, so it is worth waiting a while for some."""
    return rounds >= _FEWEST_ROUNDS and spent >= (seconds if calm_rounds >= _CALM_ROUNDS else longest)
