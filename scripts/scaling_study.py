#!/usr/bin/env python3
"""Measures data-parallel training of gpt2_mini on this host, and estimates it on many.

Two single-threaded ranks race one single-threaded process at the same global batch. Exits 1 unless they follow its
losses to 1e-5, and are at least 1.6 times as fast.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import median

import numpy as np

from ocannlc.bench.timing import in_turns, seconds_of

MODEL = Path(__file__).resolve().parent.parent / "fixtures/gpt2_mini/model.py"
OCANNLC = [sys.executable, "-m", "ocannlc"]
BATCH, LEAST_RATIO, TOLERANCE = 8, 1.6, 1e-5
HOSTS = (2, 4, 8, 16, 32, 64)
# Assumed, not measured: the bytes a second of a host's link in each direction, and the seconds for a message.
NETWORKS = {"1 Gb/s, 50 µs": (1e9 / 8, 50e-6), "10 Gb/s, 20 µs": (1e10 / 8, 20e-6), "100 Gb/s, 2 µs": (1e11 / 8, 2e-6)}
# Beside the buckets: the loss with the state, whether rank 0 failed to log or save, and whether to stop.
SMALL_SUMS = 3
SHARED_MEMORY = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def run(command: list[str], ranks: int = 1) -> subprocess.CompletedProcess[str]:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    launcher = shutil.which("mpiexec.gforker", path=path) or shutil.which("mpiexec", path=path)
    if launcher is None:
        sys.exit("there is no mpiexec: pip install mpi4py mpich")
    command = [launcher, "-n", str(ranks), *command] if ranks > 1 else command
    done = subprocess.run(command, capture_output=True, text=True, env=SHARED_MEMORY | dict(os.environ))
    if done.returncode:
        sys.exit(done.stderr)
    return done


def train(ranks: int, steps: int) -> tuple[float, list[float]]:
    """The seconds of a step, as `train` reports them, and the losses."""
    options = f"train {ranks}.ocir --data data.npz --steps {steps} --log {ranks}.jsonl".split()
    speed = re.findall(r"(\S+) steps a second", run([*OCANNLC, *options], ranks).stderr)[0]
    return 1 / float(speed), [json.loads(line)["loss"] for line in Path(f"{ranks}.jsonl").read_text().splitlines()]


def time_parts(repeats: int) -> None:
    """On each rank. Rank 0 prints the median seconds of each part of a step, which take turns."""
    from ocannlc import driver
    from ocannlc.formats.codec.irfile import open_unit
    from ocannlc.formats.config.settings import Request, resolve
    from ocannlc.runtime.inputs import random_inputs
    from ocannlc.runtime.ranks import joined
    from ocannlc.runtime.replica import Overlap, Replica

    with joined() as ranks:
        unit = open_unit("2.ocir")
        settings = resolve(Request(), unit.settings, running=True)
        replica = Replica(program := driver.native(unit, settings), ranks, settings, "loss")
        batch, buckets = random_inputs(program.entries[0], ranks.number), replica.buckets(0)

        def step(overlap: bool) -> None:
            replica.overlap = Overlap(overlap)
            replica.step(0, repeat(batch))

        parts: dict[str, Callable[[], object]] = {
            "gradients": lambda: program.run(*program.bind(batch, as_replica=True)),
            "sum": lambda: [ranks.add_up(bucket.cells) for bucket in buckets],
            "update": lambda: program.run(1, ()),
            "step": partial(step, False),
            "overlapped": partial(step, True),
        }

        def timed(part: Callable[[], object]) -> float:
            # The ranks start together.
            ranks.highest(0)
            return seconds_of(part)

        seconds = in_turns({name: partial(timed, part) for name, part in parts.items()}, repeats + 1)
        found = {name: median(times[1:]) for name, times in seconds.items()}
        if ranks.leads:
            print(json.dumps(found | {"bytes": sum(b.cells.nbytes for b in buckets), "buckets": len(buckets)}))


def estimate(hosts: int, parts: dict[str, float], bandwidth: float, latency: float) -> str:
    computing = parts["gradients"] + parts["update"]
    moving = 2 * (hosts - 1) / hosts * (parts["bytes"] / bandwidth + parts["sum"])
    step = computing + moving + (2 * parts["buckets"] + SMALL_SUMS) * math.log2(hosts) * latency
    return f"{step * 1e3:.0f} ms, {hosts * computing / step:.1f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="times that each side trains, in turn")
    parser.add_argument("--steps", type=int, default=15, help="in each round")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options, script = parser.parse_args(), str(Path(__file__).resolve())
    if options.as_rank:
        time_parts(options.steps)
        return
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        tokens = np.random.default_rng(0).integers(0, 1024, (256, 129))
        np.savez("data.npz", x=tokens[:, :-1], y=tokens[:, 1:])
        for ranks in (1, 2):
            keys = f"-D batch={BATCH // ranks} --optimizer adamw --set threads=1 --set train.replicas={ranks}"
            run([*OCANNLC, "compile", str(MODEL), *keys.split(), "-o", f"{ranks}.ocir"])
        rounds = [(train(1, options.steps), train(2, options.steps)) for _ in range(options.rounds)]
        parts = json.loads(run([sys.executable, script, "--as-rank", "--steps", str(options.steps)], 2).stdout)
    ratios = sorted(one[0] / two[0] for one, two in rounds)
    gap = max(float(np.abs(np.subtract(one[1], two[1])).max()) for one, two in rounds)
    one_ms, two_ms = (median(side[0] for side in sides) * 1e3 for sides in zip(*rounds, strict=True))
    ms = {name: f"{seconds * 1e3:.1f} ms" for name, seconds in parts.items()}
    print("| Measured | |\n|---|---|")
    print(f"| A step of one process, and of two ranks | {one_ms:.0f} ms, {two_ms:.0f} ms |")
    print(f"| Their ratio: median, and range | {median(ratios):.2f}, {ratios[0]:.2f} to {ratios[-1]:.2f} |")
    print(f"| The largest gap between their losses | {gap:.1e} |")
    print(f"| `C`: a rank's gradients, and its update | {ms['gradients']}, {ms['update']} |")
    print(f"| `B`: the gradients' size, in `n` buckets | {parts['bytes'] / 1e6:.1f} MB, {parts['buckets']} |")
    print(f"| `S`: summing them over two ranks | {ms['sum']} |")
    print(f"| A step without overlap, and with it | {ms['step']}, {ms['overlapped']} |")
    print(f"\n| Hosts (an estimate) | {' | '.join(NETWORKS)} |\n|---|{'---|' * len(NETWORKS)}")
    for hosts in HOSTS:
        print(f"| {hosts} | {' | '.join(estimate(hosts, parts, *network) for network in NETWORKS.values())} |")
    sys.exit(median(ratios) < LEAST_RATIO or not gap <= TOLERANCE)


if __name__ == "__main__":
    main()
