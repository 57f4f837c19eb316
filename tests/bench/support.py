"""Rows from a seeded model of a shared machine, so that no test of the statistics reads a clock."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from ocannlc.bench.rounds import has_timed_enough
from ocannlc.formats.results.bench_rows import KernelRow, Row, row_line

FIRST_ROWS = Path(__file__).parent / "first_rows.jsonl"
"""As the first version of `bench` wrote them, before rows had yardsticks. Never written again."""
SECOND_ROWS = Path(__file__).parent / "second_rows.jsonl"
"""With yardsticks, but before the handoff and the times on one thread. Never written again."""

# What a busy neighbour on the same core does to each yardstick.
SLOWING = {"clock": 1.0, "stream": 1.1, "product": 1.45, "pointwise": 1.65, "scalar": 1.7}


def busy_spells(draw, rounds, share):
    """Whether a neighbour is at work, at each reading. A spell lasts some ten rounds."""
    states = [draw.random() < share]
    while len(states) <= rounds:
        states.append(draw.random() < share if draw.random() < 0.2 else states[-1])
    return np.array(states)


def synthetic(seed, slowdown=1.0, *, busy=0.0, feels=1.16, noise=0.01, contended=0.0, rounds=40, **fields):
    """A program of 10 ms that is `feels` times as slow while the machine is busy. All of a slowdown is in k1_b."""
    draw = np.random.default_rng(seed)
    spells, waits = busy_spells(draw, 4 * rounds, busy), draw.random(4 * rounds) < contended
    calm = np.cumsum(~(spells[:-1] | spells[1:] | waits))
    rounds = next(n for n in range(1, 4 * rounds + 1) if has_timed_enough(n, rounds, 4 * rounds, n, calm[n - 1]))
    spells, waits = spells[: rounds + 1], waits[:rounds]
    levels = 10 * slowdown * draw.lognormal(0, 0.01) * np.where(spells[1:], feels, 1) * np.where(waits, 1.9, 1)
    yardsticks = {
        name: tuple(0.2 * np.where(spells, slowing, 1) * draw.lognormal(0, 0.02, rounds + 1))
        for name, slowing in SLOWING.items()
    }
    kernels = {"k0_a": 5.99, "k1_b": 10 * slowdown - 6, "k2_c": 0.01}
    row = Row(
        name="net",
        backend="cpu",
        chosen_by="model",
        fixture_sha256="f" * 64,
        program_sha256="a" * 64,
        samples_ms=tuple(np.repeat(levels, 2) * draw.lognormal(0, noise, 2 * rounds)),
        compile_s=0.1,
        search_s=0.0,
        checked_against="reference",
        rtol=1e-4,
        atol=None,
        threads=2,
        machine={"cpu": "znver3", "cores": 2},
        kernels=tuple(
            KernelRow(name=name, ms=ms, gflops=50.0, bytes=1 << 20, floor_ms=ms / 2, bound="compute")
            for name, ms in kernels.items()
        ),
        peaks={"compute": 100.0, "L2": 200.0, "memory": 20.0},
        yardsticks_ms=yardsticks,
        yardstick_version="1",
        best_pace=0.2,
        waiting=tuple(np.where(waits, 0.5, 0.0)),
    )
    return replace(row, **fields)


def saved(name, *rows):
    Path(name).write_text("".join(map(row_line, rows)))
    return name


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]
