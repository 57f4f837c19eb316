#!/usr/bin/env python3
"""Checks a GPU back end on a real device, and then times it beside PyTorch. It has never been run on a GPU.

It needs `pip install '.[onnx,cuda]' torch onnxscript`. The exit status is 0 only if every part ran to its end and
was right.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import product

from race.checks import RunnerError
from race.harness import run_race
from race.tables import print_times
from race.workloads import OURS, ROOT, Case

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.config.settings import Request, Settings, resolve
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.targets.matrix import INSTRUCTIONS
from ocannlc.runtime.gpu.devices import RUNNING_BACKENDS, choose_device
from ocannlc.runtime.gpu.driver import Device

sys.path.append(str(ROOT))
from tests.support.gpu.products import Batch, Plan

PARTS = ("instructions", "fixtures", "timings")
MODELS = ("gpt2_mini", "mlp_wide", "cifar_conv", "lenet", "mlp_small")
# The race's workloads of those models, and whether each is in bf16, from the most telling.
WORKLOADS = (
    *product(("gpt2_mini", "gpt2_mini_train"), (True, False)),
    *((name, False) for name in MODELS[1:]),
)
SMALL_WORKLOADS = (("mlp_small", True), ("mlp_small", False))
ROUNDS = 5


def variants(device: Device) -> Iterator[Batch]:
    """For register tiles and for each instruction: every staging and transposition, on sizes that no tile divides."""
    for unit in [None, *(unit for unit in INSTRUCTIONS.values() if unit.runs_on(device.gpu))]:
        batch, types = Batch(device.gpu), unit.types if unit else (DType.F32, DType.F32)
        for buffers, swizzled, *transposed in product((1, 3), *[(False, True)] * 3):
            shape = (2, 2, 1, 2 * unit.depth) if unit else (4, 4, 2, 8)
            plan = Plan(Blocking(*shape, buffers, unit.name if unit else "", swizzled), 2, 3)
            batch.plain(plan, types, (80, 112, 288), transposed)
        batch.plain(plan, types, (33, 17, 45))
        if types[0] is types[1]:
            batch.attention(plan, types[0])
            batch.convolution(plan, types[0], channels=8)
        yield batch


def check_instructions(device: Device, settings: Settings) -> bool:
    right = True
    for batch in variants(device):
        wrong = batch.wrong(driver.native(batch.unit(), settings))
        name = batch.kernels[0].nests[0].blocking.instruction or "register tiles"
        print(f"{'fail' if wrong else 'pass'}  {name}: {len(batch.kernels)} products", *wrong, sep="\n      ")
        right &= not wrong
    return right


def check_fixtures(arguments: argparse.Namespace) -> bool:
    """As they are written, as training steps, and in bf16. A skip is a failure."""
    command = [sys.executable, "-m", "ocannlc", "check", f"--backend={arguments.backend}"]
    command.append(f"--set=gpu.device={arguments.device}")
    timed = ["mlp_small"] if arguments.small else MODELS
    runs = [
        ["fixtures/attention"] if arguments.small else ["fixtures"],
        [*(f"fixtures/{name}" for name in timed), "--set=train.optimizer=sgd"],
        [f"fixtures/{timed[0]}", "--set=train.optimizer=sgd", "--set=precision.storage=bf16"],
    ]
    right = True
    for run in runs:
        print("ocannlc check", *run)
        done = subprocess.run([*command, *run], cwd=ROOT, capture_output=True, text=True)
        passed = not done.returncode and all(line.startswith("pass") for line in done.stdout.splitlines())
        print(done.stdout, "" if passed else done.stderr, sep="", end="")
        right &= passed
    return right


def time_workloads(device: Device, arguments: argparse.Namespace, deadline: float) -> bool:
    import torch

    if device.kind == "gpu" and not torch.cuda.is_available():
        raise oc.UnsupportedError("this PyTorch cannot use the GPU, so there is nothing to time against")
    where = "cpu" if device.kind == "cpu" else f"cuda:{0 if arguments.backend == 'opencl' else device.number}"
    engines = [OURS, "torch"] if arguments.no_compile else [OURS, "torch", "inductor"]
    settings, environment = {"backend": arguments.backend}, {"OCANNLC_GPU_DEVICE": arguments.device}
    print(f"A call includes its copies. PyTorch {torch.__version__} is on {where}. A ratio over 1 is a win.")
    times, failures = {}, []
    for workload, bf16 in SMALL_WORKLOADS if arguments.small else WORKLOADS:
        if arguments.only and workload.removesuffix("_train") not in arguments.only:
            continue
        title = f"{workload} {'bf16' if bf16 else 'f32'}"
        if time.monotonic() > deadline:
            failures.append(f"{title}: not timed, for want of --minutes")
            continue
        try:
            times[title] = run_race({e: Case(e, workload, settings, environment, bf16, where) for e in engines}, ROUNDS)
        except RunnerError as error:
            failures.append(f"{title}: {error}")
    print_times("workload", times, 0, 0)
    for failure in failures:
        print(f"fail  {failure}")
    return bool(times) and not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=RUNNING_BACKENDS, default="cuda")
    parser.add_argument("--device", default="auto", help="the setting gpu.device")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", choices=MODELS, help="what to time")
    parser.add_argument("--minutes", type=float, default=9, help="after these, no more timings start (9)")
    parser.add_argument("--small", action="store_true", help="few fixtures and small sizes, to try the script itself")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    arguments, start = parser.parse_args(), time.monotonic()
    sys.stdout.reconfigure(line_buffering=True)
    settings = resolve(Request({"gpu.device": arguments.device}))
    device = choose_device(arguments.backend, arguments.device)
    print(f"{device.title}: a {device.kind}, {device.gpu.arch}, {device.driver}")
    parts = {
        "instructions": lambda: check_instructions(device, settings),
        "fixtures": lambda: check_fixtures(arguments),
        "timings": lambda: time_workloads(device, arguments, start + 60 * arguments.minutes),
    }
    failed = []
    for name in arguments.parts:
        print(f"\n== {name}")
        if not parts[name]():
            failed.append(name)
    print(f"\n{'FAILED: ' + ', '.join(failed) if failed else 'passed'}, in {time.monotonic() - start:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except oc.Error as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
