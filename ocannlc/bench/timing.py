"""How everything in the project is timed: one loop, and the ways of using it."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import TypeVar

T = TypeVar("T")
Key = TypeVar("Key")
Timer = Callable[[], float]
"""Does some work, and returns the seconds that it took."""

_SHORTEST_SAMPLE = 1e-3


def repeat(measure: Callable[[], T], seconds: float, fewest: int = 1) -> list[T]:
    """Takes measurements until `seconds` have passed and there are at least `fewest`."""
    found: list[T] = []
    end = time.perf_counter() + seconds
    while len(found) < fewest or time.perf_counter() < end:
        found.append(measure())
    return found


def seconds_of(call: Callable[[], object], batch: int = 1) -> float:
    """The mean time of `batch` calls in a row."""
    start = time.perf_counter()
    for _ in range(batch):
        call()
    return (time.perf_counter() - start) / batch


def warmed_timer(call: Callable[[], object], seconds: float = 0) -> Timer:
    """Warms a call up for `seconds`. The timer batches quick calls, so that the clock's own cost is lost."""
    quickest = min(repeat(lambda: seconds_of(call), seconds))
    batch = max(int(_SHORTEST_SAMPLE / max(quickest, 1e-6)), 1)
    return lambda: seconds_of(call, batch)


def median_seconds(call: Callable[[], object], seconds: float, fewest: int = 1) -> float:
    """The median time of a call over `seconds`, after one call to warm up."""
    return median(repeat(warmed_timer(call), seconds, fewest))


def in_turns(timers: Mapping[Key, Callable[[], T]], rounds: int, pause: float = 0) -> dict[Key, list[T]]:
    """Runs each timer once in a round. Every other round is in reverse, so that a steady drift favours none.

    The `pause` before each turn lets the threads of the last one stop spinning.
    """
    found: dict[Key, list[T]] = {name: [] for name in timers}
    for number in range(rounds):
        for name in reversed(list(timers)) if number % 2 else timers:
            time.sleep(pause)
            found[name].append(timers[name]())
    return found
