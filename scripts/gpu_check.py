#!/usr/bin/env python3
"""Checks a GPU back end on a real device, and then times it beside PyTorch. It has never been run on a GPU.

It needs `pip install '.[onnx,cuda]' torch`. The exit status is 0 only if every part ran to its end and was right.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import ocannlc as oc
from ocannlc import driver
from ocannlc.bench.timing import median_seconds
from ocannlc.check.comparison import Tolerance, mismatch
from ocannlc.check.tolerances import default_tolerance
from ocannlc.formats.config.settings import Request, Settings, resolve
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.targets.matrix import INSTRUCTIONS
from ocannlc.runtime.gpu.devices import RUNNING_BACKENDS, choose_device
from ocannlc.runtime.gpu.driver import Device
from ocannlc.runtime.inputs import random_inputs

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))
from tests.support.gpu.products import Batch, Plan  # noqa: E402

PARTS = ("instructions", "fixtures", "timings")
# A fixture, its twin in PyTorch and the type of its weights, from the most telling.
WORKLOADS = (
    ("gpt2_mini", "gpt2_mini", "bf16"),
    ("gpt2_mini", "gpt2_mini", "source"),
    ("mlp_wide", "mlp", "source"),
    ("cifar_conv", "lenet", "source"),
    ("lenet", "lenet", "source"),
    ("mlp_small", "mlp", "source"),
)
SMALL = {"gpt2_mini": {"batch": 2, "sequence": 16, "layers": 1, "heads": 2, "hidden": 64, "vocabulary": 64}}
# Of the largest value. Each engine rounds to bf16 in places of its own.
TOLERANCES = {"source": Tolerance(1e-3), "bf16": default_tolerance(["bf16"], native=["bf16"])}
RATE, ROUNDS, ROUND_SECONDS = 0.05, 5, 0.1

Call = Callable[[], dict[str, np.ndarray]]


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
    timed = ["mlp_small"] if arguments.small else list(dict.fromkeys(name for name, _, _ in WORKLOADS))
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


def in_torch(twin: str, weights: dict, inputs: dict, where: str, storage: str, training: bool, compiled: bool) -> Call:
    """Like ours, a call copies its inputs to the device and its outputs back."""
    import torch
    import torch_twins

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    narrow = storage == "bf16"
    kept_as = torch.bfloat16 if narrow and not training else torch.float32
    parameters = {
        name: torch.tensor(array.astype("f4"), dtype=kept_as, device=where, requires_grad=training)
        for name, array in weights.items()
    }
    optimizer = torch.optim.SGD(parameters.values(), RATE, fused=True) if training else None
    forward = getattr(torch_twins, twin)
    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, mode="reduce-overhead", dynamic=False)

    def call() -> dict[str, np.ndarray]:
        given = {name: torch.from_numpy(array).to(where) for name, array in inputs.items()}
        with torch.set_grad_enabled(training), torch.autocast(where.partition(":")[0], torch.bfloat16, narrow):
            outputs = forward(parameters, **given)
        if optimizer:
            outputs["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: value.detach().float().cpu().numpy() for name, value in outputs.items()}

    return call


def agree(calls: dict[str, Call], tolerance: Tolerance) -> bool:
    """With eager PyTorch, twice, since only the second call shows a step's update."""
    for _ in range(2):
        results = {engine: call() for engine, call in calls.items()}
        for engine, (name, wanted) in product(results, results["eager"].items()):
            if problem := mismatch(name, results[engine][name], wanted, tolerance):
                print(f"fail  {engine} and eager PyTorch differ in {problem}")
                return False
    return True


def time_workloads(device: Device, arguments: argparse.Namespace, deadline: float) -> bool:
    import torch

    if device.kind == "gpu" and not torch.cuda.is_available():
        raise oc.UnsupportedError("this PyTorch cannot use the GPU, so there is nothing to time against")
    where = "cpu" if device.kind == "cpu" else f"cuda:{0 if arguments.backend == 'opencl' else device.number}"
    engines = {"eager": False} | ({} if arguments.no_compile else {"torch.compile": True})
    print(f"Median ms of a call, copies included. PyTorch {torch.__version__} is on {where}. Over 1 is a win.")
    print(f"{'':<32}{'ocannlc':>14}", *(f"{name:>14}" for name in (*engines, "ratio")), sep="")
    right = True
    for (name, twin, storage), training in product(WORKLOADS, (False, True)):
        if arguments.only and name not in arguments.only:
            continue
        title = f"{name} {storage.replace('source', 'f32')} {'step' if training else 'inference'}"
        if time.monotonic() > deadline:
            print(f"{title:<32}not timed, for want of --minutes")
            right = False
            continue
        keys = {"backend": arguments.backend, "gpu.device": arguments.device, "precision.storage": storage}
        program = oc.compile(
            ROOT / "fixtures" / name / "model.py",
            define=SMALL.get(name, {"batch": 4}) if arguments.small else {},
            optimizer="sgd" if training else None,
            set=keys | {"train.lr": RATE},
        )
        inputs = random_inputs(program.entries[0], 0)
        weights = {name: program.weights[name] for name in program.trainable_params}
        calls = {"ocannlc": partial(program, **inputs)}
        calls |= {key: in_torch(twin, weights, inputs, where, storage, training, on) for key, on in engines.items()}
        if not agree(calls, TOLERANCES[storage]):
            print(f"{title:<32}not timed, because it is wrong")
            right = False
            continue
        rounds = [[median_seconds(call, ROUND_SECONDS) for call in calls.values()] for _ in range(ROUNDS)]
        ours, *theirs = 1e3 * np.median(rounds, axis=0)
        print(f"{title:<32}", *(f"{value:>14.3f}" for value in (ours, *theirs, min(theirs) / ours)), sep="")
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=RUNNING_BACKENDS, default="cuda")
    parser.add_argument("--device", default="auto", help="the setting gpu.device")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", choices=sorted({name for name, _, _ in WORKLOADS}), help="what to time")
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
        failed += [] if parts[name]() else [name]
    print(f"\n{'FAILED: ' + ', '.join(failed) if failed else 'passed'}, in {time.monotonic() - start:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    try:
        sys.exit(int(main()))
    except oc.Error as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
