"""Runs one race: each case in a process of its own, checked first, and then timed in interleaved rounds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ocannlc.bench.timing import Key, Timer, in_turns
from ocannlc.formats.targets.host import usable_cores
from race.checks import RunnerError
from race.conditions import ROOT, conditions, peak_flops
from race.exported import Exported
from race.results import Result, Run
from race.workloads import OBJECT, OURS

# Another engine's threads spin for a while after its last call.
_PAUSE_SECONDS = 0.25


@dataclass(frozen=True)
class Case:
    """A workload on an engine."""

    engine: str
    workload: str
    # Of ocannlc.
    settings: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    # These two are for ocannlc and PyTorch. The device is PyTorch's name for it, and ocannlc's is in the settings.
    bf16: bool = False
    device: str = "cpu"


def interleaved(timers: Mapping[Key, Timer], rounds: int) -> dict[Key, list[float]]:
    return in_turns(timers, rounds, _PAUSE_SECONDS)


def _python(arguments: Iterable[str], log: TextIO, variables: Mapping[str, str], **options: Any) -> subprocess.Popen:
    """Variables that were set for other work would change what is raced."""
    unwanted = ("OCANNLC_", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "scripts"), kept.get("PYTHONPATH")]))
    environment = {**kept, "PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "1", **variables}
    command = [sys.executable, "-P", "-m", *arguments]
    return subprocess.Popen(command, text=True, env=environment, **{"stdout": log, "stderr": log} | options)


def export(workloads: Iterable[str], log: TextIO) -> None:
    if stale := [name for name in dict.fromkeys(workloads) if not Exported(name).is_current()]:
        print("exporting", *stale, file=sys.stderr)
        if _python(["race.export", *stale], log, {}).wait():
            raise RunnerError(f"could not export {next(name for name in stale if not Exported(name).is_current())}")


class Runner:
    """Its folder holds ocannlc's object, and a cache of kernels that starts empty."""

    def __init__(self, name: str, case: Case, settings: Mapping[str, str], folder: Path, log: TextIO) -> None:
        self.name, self.files = name, Exported(case.workload)
        variables = {"OCANNLC_CACHE_DIR": str(folder), **case.environment}
        self._start = partial(_python, log=log, variables=variables, cwd=folder)
        storage = {"precision.storage": "bf16"} if case.bf16 else {}
        self.compile_s = self._compile({**settings, **case.settings, **storage}) if case.engine == OURS else None
        self._arguments = ["race.runner", case.engine, case.workload, case.device, "bf16" if case.bf16 else "f32"]
        self._process: subprocess.Popen | None = None

    def _compile(self, settings: Mapping[str, str]) -> float:
        training = ["--of=out", "--optimizer=sgd", f"--set=train.lr={self.files.rate}"] if self.files.rate else []
        options = [*training, *(f"--set={key}={value}" for key, value in settings.items())]
        start = time.perf_counter()
        if status := self._start(["ocannlc", "compile", str(self.files.onnx), "-o", OBJECT, *options]).wait():
            raise RunnerError(f"{self.name}: compile ended with status {status}")
        return time.perf_counter() - start

    def ask(self, request: str) -> float:
        self._process = self._process or self._start(self._arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with suppress(BrokenPipeError):
            print(request, file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        answer = json.loads(line) if line else {"failure": f"it ended with status {self._process.wait()}"}
        if "failure" in answer:
            raise RunnerError(f"{self.name}: {answer['failure']}")
        return answer["value"]

    def close(self) -> None:
        if self._process:
            self._process.communicate()


def run_race(cases: Mapping[str, Case], rounds: int, settings: Mapping[str, str], log: TextIO) -> Result:
    described = conditions(rounds, settings)
    try:
        peak = peak_flops()
        with ExitStack() as stack:
            runners = {}
            for name, case in cases.items():
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                runners[name] = stack.enter_context(closing(Runner(name, case, settings, folder, log)))
            # Compiling was timed, so it had the machine to itself. Setting up is not, and takes most of a race.
            with ThreadPoolExecutor(usable_cores()) as pool:
                errors = {name: pool.submit(runner.ask, "check") for name, runner in runners.items()}
            if failures := [str(error.exception()) for error in errors.values() if error.exception()]:
                return Result(described, failures=failures)
            times = interleaved({name: partial(runner.ask, "time") for name, runner in runners.items()}, rounds)
            time.sleep(_PAUSE_SECONDS)
            peak, runs = max(peak, peak_flops()), {}
            for name, runner in runners.items():
                flops = int(runner.files.read("wanted")["flops"])
                runs[name] = Run(times[name], errors[name].result(), flops, runner.ask("memory"), runner.compile_s)
            return Result(described, peak, runs)
    except RunnerError as error:
        return Result(described, failures=[str(error)])
