"""One engine's process, whose argument is a case in JSON. It answers each line that it reads with a line of JSON.

check    sets the engine up, and gives its error or what is wrong
time     gives one round's time in ms
memory   gives the peak resident MiB of a few calls
"""

import ctypes
import gc
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ocannlc.bench.timing import median_seconds
from race.checks import checked_error
from race.engines import set_up
from race.workloads import Case, Workload

ROUND_SECONDS, FEWEST_CALLS = 0.4, 3


def resident_mib(call: Callable[[], object]) -> float:
    """The whole process's peak, without what setting up and checking have used and freed."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far.
    for _ in range(FEWEST_CALLS):
        call()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


if __name__ == "__main__":
    case = Case(**json.loads(sys.argv[1]))
    # Whatever an engine prints goes to the log.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        for request in map(str.strip, sys.stdin):
            if request == "check":
                step = set_up(case)
                value = checked_error(step, Workload(case.workload), case.bf16)
            elif request == "time":
                value = 1e3 * median_seconds(step.call, ROUND_SECONDS, FEWEST_CALLS)
            else:
                value = resident_mib(step.call)
            print(json.dumps({"value": value}), file=answers)
    except Exception as error:
        print(json.dumps({"failure": f"{type(error).__name__}: {error}".splitlines()[0]}), file=answers)
        raise
