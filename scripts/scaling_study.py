#!/usr/bin/env python3
"""Measures data-parallel training of gpt2_mini on this host, and estimates it on many.

Two single-threaded ranks race one single-threaded process at the same global batch. Exits 1 unless they follow its
losses to 1e-5, and are at least 1.6 times as fast.
"""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import typer
from race.tables import print_table, ratio_text

from ocannlc import driver
from ocannlc.bench.timing import in_turns, seconds_of
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.runtime.inputs import random_inputs
from ocannlc.runtime.ranks import joined
from ocannlc.runtime.replica import Overlap, Replica

SCRIPT = Path(__file__).resolve()
MODEL = SCRIPT.parent.parent / "fixtures/gpt2_mini/model.py"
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


def main(rounds: int = 5, steps: int = 15, as_rank: bool = typer.Option(False, hidden=True)) -> None:
    """Each side trains for --steps in each of --rounds."""
    if as_rank:
        return time_parts(steps)
    with TemporaryDirectory() as folder, chdir(folder):
        tokens = np.random.default_rng(0).integers(0, 1024, (256, 129))
        np.savez("data.npz", x=tokens[:, :-1], y=tokens[:, 1:])
        for ranks in (1, 2):
            keys = f"-D batch={BATCH // ranks} --optimizer adamw --set threads=1 --set train.replicas={ranks}"
            run([*OCANNLC, "compile", str(MODEL), *keys.split(), "-o", f"{ranks}.ocir"])
        found = in_turns({ranks: partial(train, ranks, steps) for ranks in (1, 2)}, rounds)
        parts = json.loads(run([sys.executable, str(SCRIPT), "--as-rank", f"--steps={steps}"], 2).stdout)
    (one, losses), (two, other_losses) = (zip(*side, strict=True) for side in found.values())
    gap = np.abs(np.subtract(losses, other_losses)).max()
    ms = {name: f"{seconds * 1e3:.1f} ms" for name, seconds in parts.items()}
    measured = {
        "A step of one process, and of two ranks": f"{median(one) * 1e3:.0f} ms, {median(two) * 1e3:.0f} ms",
        "Their ratio: median, and range": ratio_text(one, two),
        "The largest gap between their losses": f"{gap:.1e}",
        "`C`: a rank's gradients, and its update": f"{ms['gradients']}, {ms['update']}",
        "`B`: the gradients' size, in `n` buckets": f"{parts['bytes'] / 1e6:.1f} MB, {parts['buckets']}",
        "`S`: summing them over two ranks": ms["sum"],
        "A step without overlap, and with it": f"{ms['step']}, {ms['overlapped']}",
    }
    print_table(["Measured", ""], measured.items())
    rows = [[hosts, *(estimate(hosts, parts, *network) for network in NETWORKS.values())] for hosts in HOSTS]
    print_table(["Hosts (an estimate)", *NETWORKS], rows)
    sys.exit(0 if median(np.divide(one, two)) >= LEAST_RATIO and gap <= TOLERANCE else 1)


if __name__ == "__main__":
    typer.run(main)
