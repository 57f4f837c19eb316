"""What the machine is like while a program is timed: how fast it does fixed work, and whether it is contended.

The work is NumPy's and Python's, so that no change to the compiler can slow a yardstick along with a program.
"""

import math
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from heapq import nsmallest
from itertools import cycle, islice
from pathlib import Path
from statistics import geometric_mean, harmonic_mean, median
from threading import Barrier
from typing import TypeVar

import numpy as np

from ocannlc.formats.errors import InputError
from ocannlc.formats.files import writing
from ocannlc.formats.ir.data import digest
from ocannlc.formats.targets.host import host_cpu

T = TypeVar("T")

VERSION = f"2, NumPy {np.__version__}, Python {platform.python_version()}"
"""Times of different versions say nothing of each other."""
CLOCK, STREAM, HANDOFF = "clock", "stream", "handoff"
MOST_WAITING = 0.1

_TASKS = Path("/proc/self/task")
_MOST_CORES = 2
_CALM_WITHIN = 1.12
# The best pace is one that this many readings have reached, so that no fluke is remembered for ever.
_WITNESSES = 3


def _workloads() -> dict[str, Callable[[], object]]:
    # Products this small stay on the calling thread.
    left, right, product = (np.ones(shape, np.float32) for shape in ((8, 48, 48), (48, 48), (8, 48, 48)))
    cells, powers = np.ones((2, 16384), np.float32)
    divisors, quotients = np.full((2, 16384), 1 + 1e-7)
    return {
        # Each division waits for the last, so a neighbour on the same core hardly slows them.
        CLOCK: lambda: np.divide.accumulate(divisors, out=quotients),
        STREAM: np.ones(1 << 20, np.float32).max,
        "product": lambda: [np.matmul(left, right, out=product) for _ in range(8)],
        "pointwise": lambda: [np.exp(cells, out=powers) for _ in range(8)],
        "scalar": lambda: sum(number * number for number in range(4000)),
    }


def _once_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def _best_ms(work: Callable[[], object]) -> float:
    return min(_once_ms(work), _once_ms(work))


def _together_ms(cores: Sequence[int | None]) -> float:
    """Products on several cores at once. A host may put two of ours on one of its own, which only this shows."""
    start_line, left = Barrier(len(cores)), np.ones((48, 48), np.float32)

    def on(core: int | None) -> float:
        stack, product, marks = np.broadcast_to(left, (64, 48, 48)), np.ones((64, 48, 48), np.float32), []
        start_line.wait()
        if core is not None:
            os.sched_setaffinity(0, {core})
        for _ in range(6):
            np.matmul(stack, left, out=product)
            marks.append(time.perf_counter())
        return 1e3 * median(np.diff(marks).tolist())

    if len(cores) == 1:
        return on(None)
    with ThreadPoolExecutor(len(cores)) as pool:
        return harmonic_mean(list(pool.map(on, cores)))


def pace_of(reading: Mapping[str, float]) -> float:
    """One figure for the state of the cores themselves. It rises as they slow."""
    return geometric_mean([ms for name, ms in reading.items() if name not in (CLOCK, STREAM, HANDOFF)] or [1])


def clock_in(clocks: Sequence[float], number: int) -> float:
    """Between that reading and the next. Noise only lengthens a reading, and the clock itself changes slowly."""
    return min(clocks[max(number - 2, 0) : number + 4])


class Yardsticks:
    """The cache remembers the best pace that this machine has kept up, over its clock, which is what calm means."""

    def __init__(self, threads: int, cache: Path) -> None:
        self.readings: list[dict[str, float]] = []
        self._paces: list[float] = []
        self._clocks: list[float] = []
        self._workloads, self._handed = _workloads(), np.ones(1 << 15, np.float32)
        self._allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self._visited = sorted(self._allowed)[:_MOST_CORES] if threads > 1 else []
        self._turns = cycle(sorted(self._allowed))
        self._record = cache / "machines" / f"calm-{digest(repr((VERSION, host_cpu())).encode())[:12]}"
        self._best = math.inf
        with suppress(OSError, ValueError):
            self._best = kept if (kept := float(self._record.read_bytes())) > 0 else math.inf
        self._remembered = self._best

    def try_another_core(self) -> None:
        """Its neighbour on the host may be idle. The thread stays free to move on."""
        for core in islice(self._turns, 1):
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, self._allowed)

    def _read_here(self) -> dict[str, float]:
        return {name: _best_ms(work) for name, work in self._workloads.items()}

    def _read_several_cores(self) -> dict[str, float]:
        """Cores drift apart, so this thread visits them in turn. Threads steal work, so it is rates that add up."""
        cores = []
        try:
            for core in islice(self._turns, _MOST_CORES):
                self._handed.fill(1)
                os.sched_setaffinity(0, {core})
                # Reading what the last core wrote shows how near to it the host has put this one.
                handoff = _once_ms(self._handed.max)
                cores.append(self._read_here())
        finally:
            os.sched_setaffinity(0, self._allowed)
        return {name: harmonic_mean([core[name] for core in cores]) for name in self._workloads} | {HANDOFF: handoff}

    def read(self) -> None:
        reading = self._read_several_cores() if len(self._visited) > 1 else self._read_here()
        self.readings.append(reading | {"together": _together_ms(self._visited or [None])})
        self._clocks.append(reading[CLOCK])
        self._paces.append(pace_of(self.readings[-1]))
        if len(self._paces) >= _WITNESSES:
            self._best = min(self._remembered, nsmallest(_WITNESSES, self._paces)[-1] / min(self._clocks))

    def was_calm(self, first: int, last: int) -> bool:
        """At each of those readings."""
        return max(self._paces[first : last + 1]) <= _CALM_WITHIN * self._best * clock_in(self._clocks, first)

    def best_pace(self) -> float:
        """In milliseconds, at the fastest clock of these readings."""
        return self._best * min(self._clocks)

    def remember(self) -> None:
        with suppress(OSError, InputError):
            self._record.parent.mkdir(parents=True, exist_ok=True)
            with writing(self._record) as file:
                file.write(repr(self._best).encode())


def waited_seconds() -> float:
    total = 0
    for path in _TASKS.glob("*/schedstat"):
        with suppress(OSError, ValueError, IndexError):
            total += int(path.read_bytes().split()[1])
    return total / 1e9


def with_waiting(work: Callable[[], T]) -> tuple[T, float]:
    """Also how long threads were ready to run and had no core, over the work's time. Only Linux tells."""
    start, before = time.perf_counter(), waited_seconds()
    result = work()
    return result, max(waited_seconds() - before, 0) / (time.perf_counter() - start)


def undisturbed(results: Sequence[tuple[T, float]]) -> list[T]:
    """Those of `with_waiting` that had their cores, or all of them if none did."""
    return [result for result, waiting in results if waiting <= MOST_WAITING] or [result for result, _ in results]
