"""Times calls of programs."""

import time
from collections.abc import Callable

_SHORTEST_SAMPLE = 1e-3


def samples(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    """Seconds for each call. Quick calls are timed in batches, so that the clock's own cost is lost."""
    start = time.perf_counter()
    call()
    batch = max(int(_SHORTEST_SAMPLE / max(time.perf_counter() - start, 1e-6)), 1)
    found: list[float] = []
    while len(found) < fewest or time.perf_counter() < start + seconds:
        before = time.perf_counter()
        for _ in range(batch):
            call()
        found.append((time.perf_counter() - before) / batch)
    return found
