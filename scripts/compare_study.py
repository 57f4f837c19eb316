#!/usr/bin/env python3
"""Measures how often `ocannlc compare` is wrong on this machine. Run it with nothing else running.

A program is compared, by rows and by objects, with itself and with three others: one that has other weights and so
does the same work, and two that do 15% and 67% more. It exits 1 if the verdicts miss any of the stated targets.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from statistics import median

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
MODES = ("rows", "objects")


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


def measure(folder: Path, modes: list[str], asked: argparse.Namespace) -> None:
    """Each round takes every case in every mode, so that a case's rows are spread over the whole study."""
    (model := folder / "model.py").write_text(MODEL)
    threads = [f"--set=threads={asked.threads}"] if asked.threads else []
    options = ["--json", *([f"--seconds={asked.seconds}"] if asked.seconds else [])]
    for name, case in CASES.items():
        keys = [f"--define=layers={case.layers}", f"--set=seed={case.seed}", *threads]
        ocannlc("compile", model, *keys, "-o", folder / f"{name}.ocir")
    lines = dict.fromkeys(modes, "")
    for _, mode, name in product(range(asked.rounds), modes, CASES):
        if mode == "rows":
            lines[mode] += ocannlc("bench", folder / f"{name}.ocir", *options)
        elif name != "itself":
            objects = folder / "itself.ocir", folder / f"{name}.ocir"
            lines[mode] += ocannlc("compare", *objects, *options, statuses=(0, 1, 4))
        (folder / f"{mode}.jsonl").write_text(lines[mode])


def verdicts(folder: Path, mode: str) -> list[tuple[str, str, float]]:
    """The case, verdict and change of each comparison. Every row is compared with every other row of the base."""
    data = (folder / f"{mode}.jsonl").read_bytes()
    if mode == "objects":
        return [(line["name"], line["verdict"], line["change"]) for line in map(json.loads, data.splitlines())]
    rows = read_rows(data, "the kept rows")
    pairs = [(old, new) for old, new in product(rows, rows) if old.name == "itself" and old is not new]
    changes = [(new.name, row_change(old, new, DEFAULT_THRESHOLD)) for old, new in pairs]
    return [(name, change.verdict, change.ratio - 1) for name, change in changes]


def meets_targets(mode: str, name: str, found: list[tuple[str, float]]) -> bool:
    case, counts, changes = CASES[name], Counter(verdict for verdict, _ in found), [change for _, change in found]
    least, allowed = case.least.get(mode, 0), 0 if case is BASE else len(found) // FALSE_ALARMS
    is_met = counts[case.right] >= least * len(found) and sum(counts[verdict] for verdict in case.wrong) <= allowed
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    spread = f"{min(changes):+.1%} to {max(changes):+.1%}, median {median(changes):+.1%}"
    target = f"{least:.0%} {case.right}, and at most {allowed} {' or '.join(case.wrong)}"
    print(f"| {mode} | {name.replace('_', ' ')} | {tally} | {spread} | {target} | {'met' if is_met else 'missed'} |")
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODES)
    parser.add_argument("--rounds", type=int, default=10, help="times that each case is measured (10)")
    parser.add_argument("--seconds", help="for `bench` and `compare`")
    parser.add_argument("--threads")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave rows.jsonl and objects.jsonl")
    parser.add_argument("--replay", action="store_true", help="time nothing, and judge the kept rows again")
    asked = parser.parse_args()
    if asked.rounds < 2:
        parser.error("--rounds must be at least 2")
    if asked.replay and not asked.keep:
        parser.error("--replay needs the folder of --keep")
    modes, met = [asked.only] if asked.only else list(MODES), []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := asked.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if not asked.replay:
            measure(folder, modes, asked)
        print("| By | Against | Verdicts | Changes | Target | |\n|---|---|---|---|---|---|")
        for mode in modes:
            results = verdicts(folder, mode)
            for name in CASES:
                if found := [(verdict, change) for case, verdict, change in results if case == name]:
                    met.append(meets_targets(mode, name, found))
    sys.exit(0 if met and all(met) else 1)


if __name__ == "__main__":
    main()
