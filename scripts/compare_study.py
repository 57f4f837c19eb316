#!/usr/bin/env python3
"""Measures how often `ocannlc compare` is wrong on this machine. Run it with nothing else running.

A program is compared, by rows and by objects, with itself and with three others: one that has other weights and so
does the same work, and two that do 15% and 67% more. It exits 1 if the verdicts miss any of the stated targets.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import permutations, product
from pathlib import Path
from statistics import median
from typing import Annotated, Literal

import typer
from race.tables import print_table

from ocannlc.bench.compare.verdicts import DEFAULT_THRESHOLD, row_change
from ocannlc.formats.results.bench_rows import read_rows

# Equal layers, so that more of them are more of the same work, with the same inputs.
MODEL = """
import ocannlc as oc


def main(layers: int):
    x = oc.input("x", "192|256")
    weight = oc.param("w", output=256)
    for _ in range(layers):
        x = oc.tanh(weight @ x)
    return {"y": x}
"""


@dataclass(frozen=True)
class Case:
    layers: int
    seed: int
    # The verdicts that are wrong, and for each mode the least share of the right one.
    wrong: tuple[str, ...]
    right: str
    least: dict[str, float] = field(default_factory=dict)


BASE = Case(27, 0, ("slower", "faster"), "same", {"rows": 0.95})
CASES = {
    "itself": BASE,
    "other_weights": replace(BASE, seed=1, least={"rows": 0.5, "objects": 0.9}),
    "15%_more": Case(31, 0, ("faster",), "slower", {"objects": 0.9}),
    "67%_more": Case(45, 0, ("faster", "same"), "slower", {"rows": 1, "objects": 1}),
}
# One false alarm in so many is allowed, where the programs differ.
FALSE_ALARMS = 40


def ocannlc(*arguments: object, statuses: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run([sys.executable, "-m", "ocannlc", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode not in statuses or (done.returncode and not done.stdout):
        sys.exit(f"ocannlc {arguments[0]} exited {done.returncode}: {done.stderr}")
    return done.stdout


def measure(folder: Path, modes: list[str], rounds: int, seconds: float, threads: int | None) -> None:
    """Each round takes every case in every mode, so that a case's rows are spread over the whole study."""
    (model := folder / "model.py").write_text(MODEL)
    options = "--json", f"--seconds={seconds}"
    for name, case in CASES.items():
        keys = [
            f"--define=layers={case.layers}",
            f"--set=seed={case.seed}",
            *([f"--set=threads={threads}"] if threads else []),
        ]
        ocannlc("compile", model, *keys, "-o", folder / f"{name}.ocir")
    lines = dict.fromkeys(modes, "")
    for _, mode, name in product(range(rounds), modes, CASES):
        if mode == "rows":
            lines[mode] += ocannlc("bench", folder / f"{name}.ocir", *options)
        elif name != "itself":
            objects = folder / "itself.ocir", folder / f"{name}.ocir"
            lines[mode] += ocannlc("compare", *objects, *options, statuses=(0, 1, 4))
        (folder / f"{mode}.jsonl").write_text(lines[mode])


def verdicts(folder: Path, mode: str) -> dict[str, list[tuple[str, float]]]:
    """Each case's verdicts, with their changes. Every row is compared with every other row of the base."""
    data, found = (folder / f"{mode}.jsonl").read_bytes(), defaultdict(list)
    if mode == "objects":
        for line in map(json.loads, data.splitlines()):
            found[line["name"]].append((line["verdict"], line["change"]))
    else:
        for old, new in permutations(read_rows(data, "the kept rows"), 2):
            if old.name == "itself":
                change = row_change(old, new, DEFAULT_THRESHOLD)
                found[new.name].append((change.verdict, change.ratio - 1))
    return found


def table_row(mode: str, name: str, found: list[tuple[str, float]]) -> list[str]:
    case, counts, changes = CASES[name], Counter(verdict for verdict, _ in found), [change for _, change in found]
    least, allowed = case.least.get(mode, 0), 0 if case is BASE else len(found) // FALSE_ALARMS
    is_met = counts[case.right] >= least * len(found) and sum(counts[verdict] for verdict in case.wrong) <= allowed
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    spread = f"{min(changes):+.1%} to {max(changes):+.1%}, median {median(changes):+.1%}"
    target = f"{least:.0%} {case.right}, and at most {allowed} {' or '.join(case.wrong)}"
    return [mode, name.replace("_", " "), tally, spread, target, "met" if is_met else "missed"]


def main(
    only: Literal["rows", "objects"] | None = None,
    rounds: Annotated[int, typer.Option(min=2, help="Times that each case is measured.")] = 10,
    seconds: Annotated[float, typer.Option(help="For `bench` and `compare`.")] = 1,
    threads: int | None = None,
    keep: Annotated[Path | None, typer.Option(help="A folder to leave rows.jsonl and objects.jsonl in.")] = None,
    replay: Annotated[bool, typer.Option("--replay", help="Time nothing, and judge the kept rows again.")] = False,
) -> None:
    if replay and not keep:
        raise typer.BadParameter("--replay needs the folder of --keep")
    modes = [only] if only else ["rows", "objects"]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if not replay:
            measure(folder, modes, rounds, seconds, threads)
        rows = [table_row(mode, *item) for mode in modes for item in sorted(verdicts(folder, mode).items())]
    print_table(["By", "Against", "Verdicts", "Changes", "Target", ""], rows)
    sys.exit(0 if rows and all(row[-1] == "met" for row in rows) else 1)


if __name__ == "__main__":
    typer.run(main)
