#!/usr/bin/env python3
"""Measures how often `ocannlc compare` is wrong on this machine, for rows and for objects, with default options.

A model is compared 40 times with itself, and 10 times with a twin that does 15% more of the same work. Exits 1 unless
at most one of the first is called slower or faster, and at least 9 of the second are called slower.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import accumulate
from pathlib import Path
from statistics import median

# Twenty equal layers, so that three more are 15% more work, with the same inputs.
MODEL = """
import ocannlc as oc


def main(layers: int):
    x = oc.input("x", "192|256")
    weight = oc.param("w", output=256)
    for _ in range(layers):
        x = oc.tanh(weight @ x)
    return {"y": x}
"""
LAYERS = {"base": 20, "planted": 23}


def ocannlc(*arguments: object, statuses: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run([sys.executable, "-m", "ocannlc", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode not in statuses:
        sys.exit(f"ocannlc {arguments[0]} exited {done.returncode}: {done.stderr}")
    return done.stdout


def compared(old: Path, new: Path, *options: str) -> str:
    return ocannlc("compare", old, new, "--json", *options, statuses=(0, 1, 4))


def records(text: str) -> list[dict]:
    return [json.loads(line) for line in text.splitlines()]


def measured(mode: str, twin: Path, options: list[str]) -> str:
    if mode == "rows":
        return ocannlc("bench", twin, "--json", *options)
    return compared(twin.with_stem("base"), twin, *options)


def verdicts_of_rows(rows: list[dict], folder: Path) -> list[dict]:
    """Each row is the new one once. Its old one is a third of the study away, so that the machine has time to drift."""
    bases = [row for row in rows if row["name"] == "base"]
    places = accumulate((row["name"] == "base" for row in rows[:-1]), initial=0)
    olds = [bases[place - len(bases) // 3] for place in places]
    for side, found in (("old", olds), ("new", rows)):
        named = (row | {"name": f"{rows[number]['name']} {number}"} for number, row in enumerate(found))
        (folder / f"{side}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in named))
    return records(compared(folder / "old.jsonl", folder / "new.jsonl"))


def meets_criterion(mode: str, results: list[dict]) -> bool:
    verdicts = {}
    for twin in LAYERS:
        found = [result for result in results if result["name"].split()[0] == twin]
        verdicts[twin], changes = Counter(result["verdict"] for result in found), [result["change"] for result in found]
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts[twin].most_common())
        alone = sum(result["note"].startswith("judged on one thread") for result in found)
        counts += f" ({alone} judged on one thread)" * bool(alone)
        spread = f"{min(changes):+.1%} to {max(changes):+.1%}, median {median(changes):+.1%}"
        print(f"{mode}, base against {twin}: {counts}; changes from {spread}", flush=True)
    alarms, caught = verdicts["base"]["slower"] + verdicts["base"]["faster"], verdicts["planted"]["slower"]
    return 40 * alarms <= verdicts["base"].total() and 10 * caught >= 9 * verdicts["planted"].total()


def study(mode: str, folder: Path, asked: argparse.Namespace) -> bool:
    kept = folder / f"{mode}.jsonl"
    if not asked.replay:
        start, options = time.monotonic(), ["--seconds", asked.seconds] * bool(asked.seconds)
        with kept.open("w") as file:
            for twin in (["base"] * 4 + ["planted"]) * asked.planted:
                print(measured(mode, folder / f"{twin}.ocir", options), end="", file=file, flush=True)
        print(f"{mode} took {time.monotonic() - start:.0f} s")
    found = records(kept.read_text())
    return meets_criterion(mode, verdicts_of_rows(found, folder) if mode == "rows" else found)


def main() -> None:
    modes = ("rows", "objects")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=modes)
    parser.add_argument("--planted", type=int, default=10, help="planted slowdowns, each with four self-comparisons")
    parser.add_argument("--seconds", help="for `bench` and `compare`")
    parser.add_argument("--threads")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave rows.jsonl and objects.jsonl")
    parser.add_argument("--replay", action="store_true", help="time nothing, and judge the kept rows again")
    asked = parser.parse_args()
    if asked.planted < 1:
        parser.error("--planted must be at least 1")
    if asked.replay and not asked.keep:
        parser.error("--replay needs the folder of --keep")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := asked.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        (model := folder / "model.py").write_text(MODEL)
        threads = ["--set", f"threads={asked.threads}"] * bool(asked.threads)
        for twin, layers in () if asked.replay else LAYERS.items():
            ocannlc("compile", model, "-D", f"layers={layers}", *threads, "-o", folder / f"{twin}.ocir")
        met = [study(mode, folder, asked) for mode in ([asked.only] if asked.only else modes)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
