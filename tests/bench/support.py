"""Rows from a seeded model of a shared machine, so that no test of the statistics reads a clock."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from ocannlc.formats.results.bench_rows import KernelRow, Row, row_line


def kernel(name, ms, **fields):
    figures = {"gflops": 50.0, "bytes": 1 << 20, "floor_ms": ms / 2, "bound": "compute", "estimate_ms": 0.0}
    return KernelRow(name=name, ms=ms, instructions="", tasks=1, **figures | fields)


def synthetic(seed, slowdown=1.0, *, busy=0.0, noise=0.01, samples=80, **fields):
    """A program of 10 ms. A neighbour slows it by a fifth in the share `busy` of its calls. Any slowdown is in k1_b."""
    draw = np.random.default_rng(seed)
    level = 10 * slowdown * draw.lognormal(0, 0.01)
    times = level * np.where(draw.random(samples) < busy, draw.uniform(1.05, 1.35, samples), 1)
    row = Row(
        name="net",
        backend="cpu",
        chosen_by="model",
        fixture_sha256="f" * 64,
        program_sha256=f"{seed:064}",
        samples_ms=tuple(times * draw.lognormal(0, noise, samples)),
        compile_s=0.1,
        search_s=0.0,
        checked_against="reference",
        rtol=1e-4,
        atol=None,
        threads=2,
        machine={"cpu": "znver3", "cores": 2},
        kernels=(kernel("k0_a", 5.99), kernel("k1_b", 10 * slowdown - 6), kernel("k2_c", 0.01)),
        compiled_from="object",
        precision="f32",
        rms_tolerance=None,
        time="",
        label="",
        peaks={"compute": 100.0, "L2": 200.0, "memory": 20.0},
    )
    return replace(row, **fields)


def saved(name, *rows):
    Path(name).write_text("".join(map(row_line, rows)))
    return name


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]
