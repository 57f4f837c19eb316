"""Benchmarks an object. A result that is wrong gives no row."""

import hashlib
import platform
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from ocannlc.formats import binary
from ocannlc.formats.host import host_cpu, usable_cores
from ocannlc.formats.program import STEP
from ocannlc.formats.settings import Settings
from ocannlc.formats.weights import Array
from ocannlc.harness.checking import Tolerance, check_outputs
from ocannlc.harness.timing import samples
from ocannlc.passes.grad.selection import loss_of
from ocannlc.runtime.native import NativeProgram
from ocannlc.runtime.reference.program import ReferenceProgram

ROW_VERSION = 1
_FEWEST_SAMPLES = 10
_WARM_UP = 0.2


def _inputs_digest(names: list[str], arrays: list[Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(zip(names, arrays, strict=True), key=lambda item: item[0]):
        digest.update(repr((name, array.dtype.name, array.shape)).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _kernel_rows(program: NativeProgram, variant: int, arrays: list[Array], seconds: float) -> list[dict[str, Any]]:
    end = time.perf_counter() + seconds
    runs: list[list[float]] = []
    while len(runs) < 3 or (time.perf_counter() < end and len(runs) < 1000):
        runs.append(program.time_kernels(variant, arrays))
    kernels = [kernel for kernel in program.unit.program.plans[variant].kernels if not kernel.setup]
    return [
        {
            "name": kernel.name,
            "instructions": kernel.instructions,
            "tasks": kernel.tasks,
            "ms": taken * 1e3,
            "gflops": kernel.flops / taken / 1e9,
        }
        for kernel, taken in zip(kernels, np.median(runs, axis=0).tolist(), strict=True)
    ]


def _checked_by_reference(
    program: NativeProgram, variant: int, arrays: list[Array], tolerance: Tolerance
) -> Mapping[str, Array]:
    """Gives the reference's outputs. Those of a training step come before its update, so the next loss checks that."""
    reference, settings = ReferenceProgram(program.unit), Settings({s.key: s for s in program.unit.settings})
    wanted = reference.run(variant, arrays)
    check_outputs(program.run(variant, arrays), wanted, tolerance)
    if STEP in program.weights:
        loss = loss_of(program.entries, settings)
        for _ in range(settings.whole("train.accumulate")):
            got, later = ({f"{loss} after a step": side.run(variant, arrays)[loss]} for side in (program, reference))
        check_outputs(got, later, tolerance)
    return wanted


def bench(
    program: NativeProgram,
    inputs: Mapping[str, Array],
    expected: Mapping[str, Array] | None,
    tolerance: Tolerance,
    *,
    name: str,
    seconds: float,
    compile_seconds: float,
) -> dict[str, Any]:
    """One row. With nothing expected, the reference evaluator says what is right."""
    variant, arrays = program.bind(inputs)
    search = program.unit.program.search
    program_digest = hashlib.sha256(binary.header(program.unit)).hexdigest()
    if expected is None:
        wanted = _checked_by_reference(program, variant, arrays, tolerance)
    else:
        wanted = expected
        check_outputs(program.run(variant, arrays), wanted, tolerance)
    # The reference's BLAS threads spin for a while after their last product.
    samples(lambda: program.run(variant, arrays), _WARM_UP, 1)
    times = [taken * 1e3 for taken in samples(lambda: program.run(variant, arrays), seconds, _FEWEST_SAMPLES)]
    if not program.entries[variant].updates:
        check_outputs(program.run(variant, arrays), wanted, tolerance)
    return {
        "format_version": ROW_VERSION,
        "name": name,
        "backend": "cpu",
        "pass": search.chosen_by,
        "fixture_sha256": _inputs_digest([port.name for port in program.entries[variant].inputs], arrays),
        "program_sha256": program_digest,
        **{f"p{share}_ms": float(np.percentile(times, share)) for share in (10, 50, 90)},
        "samples_ms": times,
        "compile_s": compile_seconds,
        "search_s": search.seconds,
        "checked": True,
        "checked_against": "reference" if expected is None else "expected",
        "rtol": tolerance.rtol,
        "atol": tolerance.atol,
        "threads": program.threads,
        "machine": {
            "cpu": host_cpu().tune,
            "architecture": host_cpu().architecture,
            "cores": usable_cores(),
            "system": platform.system(),
        },
        "kernels": _kernel_rows(program, variant, arrays, seconds / 4),
    }


def table(row: Mapping[str, Any]) -> str:
    width = max(len(kernel["name"]) for kernel in row["kernels"])
    lines = [
        f"{row['name']}: {row['p50_ms']:.4g} ms (p10 {row['p10_ms']:.4g}, p90 {row['p90_ms']:.4g}, "
        f"{len(row['samples_ms'])} samples) on {row['threads']} threads, "
        f"checked against the {row['checked_against']} result",
        "",
        f"{'kernel':<{width}} {'ms':>9} {'GFLOP/s':>8} {'tasks':>6}  instructions",
    ]
    for kernel in row["kernels"]:
        speed = f"{kernel['gflops']:.1f}" if kernel["gflops"] else "-"
        lines.append(
            f"{kernel['name']:<{width}} {kernel['ms']:>9.4f} {speed:>8} {kernel['tasks']:>6}  {kernel['instructions']}"
        )
    return "\n".join(lines)
