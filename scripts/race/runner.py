"""One engine's process: `ENGINE WORKLOAD DEVICE PRECISION`. It answers each line that it reads with a line of JSON.

check    sets the engine up, and gives its error or what is wrong
time     gives one round's time
memory   gives the peak resident memory of a few calls
"""

import ctypes
import gc
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ocannlc.bench.timing import median_seconds
from race.checks import checked_error
from race.engines import set_up
from race.exported import Exported

ROUND_SECONDS = 0.4
FEWEST_CALLS = 3


def round_ms(call: Callable[[], object]) -> float:
    return 1e3 * median_seconds(call, ROUND_SECONDS, FEWEST_CALLS)


def peak_resident_mib() -> float:
    """This process's own, where `getrusage` would count its parent's too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def running_mib(call: Callable[[], object]) -> float:
    """The whole process's, without what setting up and checking have used and freed."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far.
    for _ in range(FEWEST_CALLS):
        call()
    return peak_resident_mib()


def answers(engine: str, workload: str, device: str, precision: str) -> Iterator[float]:
    files, bf16 = Exported(workload), precision == "bf16"
    for request in map(str.strip, sys.stdin):
        if request == "check":
            step = set_up(engine, files, device, bf16)
            yield checked_error(step, files, bf16)
        else:
            yield {"time": round_ms, "memory": running_mib}[request](step.call)


if __name__ == "__main__":
    # Whatever an engine prints goes to the log.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        for value in answers(*sys.argv[1:]):
            print(json.dumps({"value": value}), file=channel)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"failure": f"{type(error).__name__}: {error}".splitlines()[0]}), file=channel)
