#!/usr/bin/env python3
"""Checks a GPU back end on a real device, and then times it beside PyTorch.

It needs `pip install '.[onnx,cuda]' torch onnxscript pytest transformers`, or what pack_for_gpu.sh packs. The exit
status is 0 only if every part ran to its end and was right.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

# The checkout is what is checked, whether or not some ocannlc is installed.
sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from race.checks import RunnerError
from race.harness import run_race
from race.tables import print_times
from race.workloads import OURS, ROOT, Case

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.check.comparison import mismatch
from ocannlc.check.tolerances import default_tolerance
from ocannlc.formats.config.settings import Request, Settings, resolve
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.targets.host import usable_cores
from ocannlc.formats.targets.matrix import FEWEST_SPLIT_TERMS, INSTRUCTIONS, Instruction
from ocannlc.runtime.gpu.devices import RUNNING_BACKENDS, choose_device
from ocannlc.runtime.gpu.driver import Device
from tests.support.gpu.products import Batch, Plan

PARTS = ("instructions", "attention", "fixtures", "timings")
MODELS = ("gpt2_mini", "mlp_wide", "cifar_conv", "lenet", "mlp_small")
# The race's workloads, and whether each is in bf16: small ones, where launches count, and ones that fill a card.
WORKLOADS = (
    *product(("gpt2_mini", "gpt2_mini_train", "resnet18", "gpt2_wide"), (True, False)),
    *((name, False) for name in ("mlp_wide", "cifar_conv")),
    *((name, True) for name in ("gpt2_wide_train", "resnet18_batch_64")),
)
SMALL_WORKLOADS = (("mlp_small", True), ("mlp_small", False))
# Their keys, and the cells of a head.
ATTENTIONS = ((1031, 64, "bf16"), (200, 128, "bf16"), (129, 18, "bf16"), (200, 64, "f32"), (1031, 18, "f32"))
ROUNDS = 3
# These have a free size, and a GPU needs every size.
FREE = ("llama",)

Row = dict[str, Any]
"""A `name`, a list of `problems`, and whatever was measured."""


def variants(device: Device, unit: Instruction | None) -> Batch:
    """Every staging and transposition, on sizes that no tile divides. With no instruction, on register tiles."""
    batch, types = Batch(device.gpu), unit.types if unit else (DType.F32, DType.F32)
    for buffers, swizzled, *transposed in product((1, 3), *[(False, True)] * 3):
        shape = (2, 2, 1, 2 * unit.depth) if unit else (4, 4, 2, 8)
        plan = Plan(Blocking(*shape, buffers, unit.name if unit else "", swizzled), 2, 3 + swizzled)
        if unit and unit.reads_shared:
            # Lines of each length that has a swizzle of its own.
            depth, vectors = ((16, 6), (32, 4), (64, 8), (64, 24))[(buffers > 1) + 2 * swizzled]
            # Pieces take three times the room, and twice the sums.
            buffers, vectors = (buffers + (depth == 32), vectors) if unit.pieces == 1 else (2, min(vectors, 16))
            plan = Plan(Blocking(1, 2, 1, depth, buffers, unit.name, True), 1, vectors)
        batch.plain(plan, types, (80, 112, 288), transposed)
    batch.plain(plan, types, (33, 17, 45))
    if types[0] is types[1]:
        batch.attention(plan, types[0])
        batch.convolution(plan, types[0], channels=8)
    # One that is known to lose digits is used only when that is asked for. Pieces lose none of these.
    if not (unit and device.gpu.arch in unit.lossy_on and unit.pieces == 1):
        batch.wide_sums(plan, types)
        batch.subnormals(plan, types)
    if types[0] is DType.F32 and not (unit and unit.rounds):
        batch.every_bit(plan)
        batch.overflows(plan)
    return batch


def errors_of_pieces(device: Device, unit: Instruction, terms: int, settings: Settings) -> Row:
    """The RMS error on normal data, in 2**-24 of the result's RMS. Fused multiply-adds must have no less."""
    batch, sizes = Batch(device.gpu), (128, 128, terms)
    x, y = (batch.random.standard_normal(shape, np.float32) for shape in (sizes[::2], sizes[:0:-1]))
    exact = x.astype(np.float64) @ y
    for plan in (Plan(Blocking(1, 1, 1, 64, 2, unit.name, True), 1, 8), Plan(Blocking(16, 8, 4, 16, 2), 4, 1)):
        (a, _), (b, _) = batch.matrices(unit.types, sizes, (False, False), (x, y))
        batch.add(batch.dot(a, b, (terms,)), exact, plan)
    found = driver.native(batch.unit(), settings).run(0, list(batch.inputs.values())).values()
    pieces, fused = (float(np.linalg.norm(cells - exact) / np.linalg.norm(exact)) * 2**24 for cells in found)
    name = f"{terms} terms: an error of {pieces:.1f} in pieces, and {fused:.1f} fused"
    return {"name": name, "problems": [] if pieces <= fused else ["the pieces are less accurate"]}


def check_instructions(device: Device, arguments: argparse.Namespace) -> Iterator[Row]:
    settings = resolve(Request({"gpu.device": arguments.device}))
    units = [unit for unit in INSTRUCTIONS.values() if unit.runs_on(device.gpu)]
    for unit in [None, *(units[:1] if arguments.small else units)]:
        batch = variants(device, unit)
        wrong = batch.wrong(driver.native(batch.unit(), settings))
        yield {"name": unit.name if unit else "register tiles", "problems": wrong, "products": len(batch.kernels)}
        if unit and unit.pieces > 1:
            yield from (errors_of_pieces(device, unit, terms, settings) for terms in (FEWEST_SPLIT_TERMS, 256, 4096))


def check_attention(_: Device, arguments: argparse.Namespace) -> Iterator[Row]:
    """A training step beside the CPU's. A compiler's fault in a loop of turns shows only on a card."""
    for length, width, dtype in [(129, 16, "bf16")] if arguments.small else ATTENTIONS:
        y = nn.multi_head_attention(oc.input("x", f"{length}|{2 * width}"), "a", 2, width, causal=True)
        x, results = np.random.default_rng(0).standard_normal((length, 2 * width), np.float32), []
        for place in ({"backend": arguments.backend, "gpu.device": arguments.device}, {}):
            keys = place | {"precision.storage": "source" if dtype == "f32" else dtype, "train.lr": float(length)}
            keys |= {"precision.compute": "native"} if dtype == "f32" else {}
            step = oc.compile({"y": y, "loss": nn.mean(y * y)}, optimizer="sgd", set=keys)
            before = {name: step.weights[name].copy() for name in step.trainable_params if name.endswith("weight")}
            results.append({"y": step(x=x)["y"]} | {name: step.weights[name] - old for name, old in before.items()})
        tolerance = default_tolerance([dtype])
        problems = (mismatch(name, results[0][name], wanted, tolerance) for name, wanted in results[1].items())
        yield {"name": f"{length} keys of {width} in {dtype}", "problems": list(filter(None, problems))}


def check_fixtures(_: Device, arguments: argparse.Namespace) -> Iterator[Row]:
    """As they are written, as training steps, and in bf16. A skip is a failure."""
    command = [sys.executable, "-m", "ocannlc", "check", f"--backend={arguments.backend}"]
    command.append(f"--set=gpu.device={arguments.device}")

    def checked(run: list[str]) -> Row:
        done = subprocess.run([*command, *run], cwd=ROOT, capture_output=True, text=True)
        is_right = not done.returncode and done.stdout.startswith("pass")
        problems = [] if is_right else [f"it ended with status {done.returncode}: {done.stdout}{done.stderr}"]
        return {"name": " ".join(run), "problems": problems}

    fixtures = sorted(path.parent.name for path in ROOT.glob("fixtures/*/fixture.yaml"))
    trained = ["mlp_small"] if arguments.small else MODELS
    runs = [[f"fixtures/{name}"] for name in (["attention"] if arguments.small else fixtures) if name not in FREE]
    runs += ([f"fixtures/{name}", "--set=train.optimizer=sgd"] for name in trained)
    runs.append([f"fixtures/{trained[0]}", "--set=train.optimizer=sgd", "--set=precision.storage=bf16"])
    with ThreadPoolExecutor(usable_cores()) as pool:
        yield from pool.map(checked, runs)


def time_workloads(device: Device, arguments: argparse.Namespace) -> Iterator[Row]:
    """All are one race, so that the engines compile side by side, and nothing else runs while one is timed."""
    import torch

    where = "cpu" if device.kind == "cpu" else f"cuda:{0 if arguments.backend == 'opencl' else device.number}"
    if (where := arguments.torch_device or where) != "cpu" and not torch.cuda.is_available():
        raise oc.UnsupportedError("this PyTorch cannot use the GPU, so there is nothing to time against")
    engines = [OURS, "torch"] if arguments.no_compile else [OURS, "torch", "inductor"]
    settings, environment = {"backend": arguments.backend}, {"OCANNLC_GPU_DEVICE": arguments.device}
    print(f"A call includes its copies. PyTorch {torch.__version__} is on {where}. A ratio over 1 is a win.")
    workloads = SMALL_WORKLOADS if arguments.small else WORKLOADS
    titled = {f"{name} {'bf16' if bf16 else 'f32'}": (name, bf16) for name, bf16 in workloads}
    titled = {title: pair for title, pair in titled.items() if not arguments.only or pair[0] in arguments.only}
    cases = {
        f"{title} {engine}": Case(engine, name, settings, environment, bf16, where)
        for (title, (name, bf16)), engine in product(titled.items(), engines)
    }
    try:
        runs = run_race(cases, ROUNDS, at_once=usable_cores(), memory=False)
    except RunnerError as error:
        yield {"name": "the race", "problems": [str(error)]}
        return
    times = {title: {engine: runs[f"{title} {engine}"] for engine in engines} for title in titled}
    for title, own in times.items():
        rounds = {engine: run.rounds_ms for engine, run in own.items()}
        yield {"name": title, "problems": [], "torch": f"{torch.__version__} on {where}", "rounds_ms": rounds}
    print_times("workload", times, 0, 0)


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=RUNNING_BACKENDS, default="cuda")
    parser.add_argument("--device", default="auto", help="the setting gpu.device")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", default=os.devnull, help="a file to add a line of JSON to, as each result comes")
    parser.add_argument("--only", nargs="+", choices=dict(WORKLOADS + SMALL_WORKLOADS), help="what to time")
    parser.add_argument("--small", action="store_true", help="few fixtures and small sizes, to try the script itself")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--torch-device", help="where PyTorch runs, if not on the same device")
    return parser.parse_args()


def main() -> int:
    arguments, start = parsed(), time.monotonic()
    sys.stdout.reconfigure(line_buffering=True)
    device = choose_device(arguments.backend, arguments.device)
    print(f"{device.title}: a {device.kind}, {device.gpu.arch}, {device.driver}")
    machine = {"backend": arguments.backend, "device": device.name, "arch": device.gpu.arch, "driver": device.driver}
    parts = dict(zip(PARTS, (check_instructions, check_attention, check_fixtures, time_workloads), strict=True))
    failed: list[str] = []
    with open(arguments.rows, "a", buffering=1) as file:
        for part in arguments.parts:
            print(f"\n== {part}")
            passes = []
            for row in parts[part](device, arguments):
                passes.append(not row["problems"])
                print(f"{'pass' if passes[-1] else 'fail'}  {row['name']}", *row["problems"], sep="\n      ")
                print(json.dumps({"part": part, "passed": passes[-1]} | row | machine), file=file)
            failed += [] if passes and all(passes) else [part]
    print(f"\n{'FAILED: ' + ', '.join(failed) if failed else 'passed'}, in {time.monotonic() - start:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except oc.Error as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
