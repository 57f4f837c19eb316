"""Runs one race: each case in a process of its own, checked first, and then timed in interleaved rounds."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from math import nan
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from ocannlc.bench.timing import in_turns, seconds_of
from ocannlc.formats.targets.host import usable_cores
from race.checks import RunnerError
from race.results import Run, Runs
from race.workloads import OURS, ROOT, Case, Workload

# Another engine's threads spin for a while after its last call.
PAUSE_SECONDS = 0.25


def _python(arguments: Iterable[object], log: TextIO, variables: Mapping[str, str], **options: Any) -> subprocess.Popen:
    """Starts a module of this checkout, without the variables that would change what is raced."""
    unwanted = ("OCANNLC_", "OPENBLAS_", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "scripts"), kept.get("PYTHONPATH")]))
    environment = {**kept, "PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "1", **variables}
    command = [sys.executable, "-P", "-m", *map(str, arguments)]
    return subprocess.Popen(command, text=True, env=environment, **{"stdout": log, "stderr": log} | options)


def export(workloads: Iterable[str], log: TextIO, at_once: int = 1) -> None:
    if stale := [name for name in dict.fromkeys(workloads) if not Workload(name).stamp.exists()]:
        print("exporting", *stale, file=sys.stderr)
        shares = (stale[first::at_once] for first in range(min(at_once, len(stale))))
        processes = [_python(["race.export", *share], log, {}) for share in shares]
        if sum(process.wait() != 0 for process in processes):
            raise RunnerError(f"could not export {next(name for name in stale if not Workload(name).stamp.exists())}")


def _start(case: Case, folder: Path, log: TextIO, *arguments: object, **options: Any) -> subprocess.Popen:
    """A case's folder holds ocannlc's object, and a cache of kernels that starts empty."""
    folder.mkdir(exist_ok=True)
    return _python(arguments, log, {"OCANNLC_CACHE_DIR": str(folder), **case.environment}, cwd=folder, **options)


def compile_case(case: Case, folder: Path, log: TextIO) -> None:
    """Writes `model.ocir` in the folder."""
    workload, settings = Workload(case.workload), case.settings | ({"precision.storage": "bf16"} if case.bf16 else {})
    options = ["--of=out", "--optimizer=sgd", f"--set=train.lr={workload.rate}"] if workload.rate else []
    options += [f"--set={key}={value}" for key, value in settings.items()]
    if status := _start(case, folder, log, "ocannlc", "compile", workload.onnx, "-o", "model.ocir", *options).wait():
        raise RunnerError(f"compiling {case.workload} ended with status {status}")


def _ask(name: str, runner: subprocess.Popen, request: str) -> float:
    with suppress(BrokenPipeError):
        print(request, file=runner.stdin, flush=True)
    line = runner.stdout.readline()
    answer = json.loads(line) if line else {"failure": f"it ended with status {runner.wait()}"}
    if "failure" in answer:
        raise RunnerError(f"{name}: {answer['failure']}")
    return answer["value"]


def run_race(
    cases: Mapping[str, Case],
    rounds: int,
    log: TextIO = sys.stderr,
    keep: Path | None = None,
    at_once: int = 1,
    memory: bool = True,
) -> Runs:
    """Each case has a folder of its name, which is left in `keep`. Raises RunnerError if any fails or is wrong.

    Compiling is timed, so by default it has the machine to itself. Otherwise so many cases compile `at_once`.
    Without `memory`, each process's peak is NaN.
    """
    export((case.workload for case in cases.values()), log, at_once)
    with ExitStack() as stack:
        folder, ask = keep or Path(stack.enter_context(TemporaryDirectory())), {}
        ours = {name: partial(compile_case, x, folder / name, log) for name, x in cases.items() if x.engine == OURS}
        with ThreadPoolExecutor(at_once) as pool:
            compile_s = dict(zip(ours, pool.map(seconds_of, ours.values()), strict=True))
        for name, case in cases.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            runner = _start(case, folder / name, log, "race.runner", json.dumps(asdict(case)), **pipes)
            stack.callback(runner.communicate)
            ask[name] = partial(_ask, name, runner)
        with ThreadPoolExecutor(usable_cores()) as pool:
            errors = {name: pool.submit(ask[name], "check") for name in cases}
        if failures := [str(error.exception()) for error in errors.values() if error.exception()]:
            raise RunnerError("; ".join(failures))
        times = in_turns({name: partial(ask[name], "time") for name in cases}, rounds, PAUSE_SECONDS)
        flops = {name: int(Workload(case.workload).read("wanted")["flops"]) for name, case in cases.items()}
        peaks = {name: ask[name]("memory") if memory else nan for name in cases}
        return {
            name: Run(times[name], errors[name].result(), flops[name], peaks[name], compile_s.get(name))
            for name in cases
        }
