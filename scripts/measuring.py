"""What the scripts that measure share."""

import resource
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key")
Timer = Callable[[], float]

# Another engine's threads spin for a while after its last call.
PAUSE_SECONDS = 0.25


def interleaved(timers: Mapping[Key, Timer], rounds: int) -> dict[Key, list[float]]:
    times: dict[Key, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(timer())
    return times


def peak_resident_mib() -> float:
    """Of this process. On Linux, `getrusage` would count its parent's too."""
    status = Path("/proc/self/status")
    peak = status.read_text().partition("VmHWM:")[2].split()[0] if status.exists() else None
    return int(peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10) / 1024


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), end="\n\n", flush=True)
