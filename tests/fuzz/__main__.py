"""Runs fuzzers for a while, and prints the seed of each fault."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import chdir
from functools import partial
from itertools import count

from ocannlc import driver
from ocannlc.check.isolation import Died, isolated
from ocannlc.runtime.gpu.devices import RUNNING_BACKENDS
from tests.fuzz import control, differential, free_sizes, parsers
from tests.fuzz.families import FAMILIES
from tests.support.gpu.dialects import SHIMS

# name: how many seeds share a process
FUZZERS = {"programs": 12, "convolutions": 4, "attention": 4, "bands": 2, "products": 4, "networks": 4}
FUZZERS |= {"sizes": 6, "batches": 4, "images": 4, "control": 4}
FUZZERS |= {"specs": 100, "text": 100, "records": 100, "fixtures": 30}
# A case that uses so much processor time, or takes so long, has hung.
HANG_CPU_SECONDS, HANG_SECONDS = 60, 900
# The emulator switches fibers at each shuffle, and has taken over a minute on a right program.
EMULATED_CPU_SECONDS = 300


def attempt(name, seeds, options):
    """A count of each kind of case and its outcome."""
    outcomes = Counter()
    for seed in seeds:
        if outcomes and time.monotonic() > options.end:
            break
        signal.alarm(HANG_SECONDS)
        fuzzer = free_sizes if name in free_sizes.FUZZERS else differential if name in FAMILIES else None
        case, trace = fuzzer.draw(name, seed, options.backend) if fuzzer else "", ""
        if options.on_card:
            case.on_card = True
        signal.setitimer(
            signal.ITIMER_PROF, EMULATED_CPU_SECONDS if case and case.backend in SHIMS else HANG_CPU_SECONDS
        )
        try:
            outcome = (
                fuzzer.check(case) if case else (control.check if name == "control" else getattr(parsers, name))(seed)
            )
        except Exception:
            outcome, trace = "FAULT", f"\n{traceback.format_exc(-4)[-2000:]}"
        outcomes.update((word, outcome) for word in [name, *str(case).split()])
        if trace or (case and options.verbose):
            print(f"{name} {seed}: {case} {outcome}{trace}", flush=True)
    return outcomes


def survived(name, seeds, options):
    """A crash or a hang is narrowed down to its seed."""
    try:
        return isolated(partial(attempt, name, seeds, options))
    except Died as death:
        if len(seeds) > 1:
            return sum((survived(name, [seed], options) for seed in seeds), Counter())
        print(f"{name} {seeds[0]}: FAULT {death}", flush=True)
        return Counter({(name, "FAULT"): 1})


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--only", action="append", choices=FUZZERS)
    parser.add_argument(
        "--backend", choices=sorted(set(differential.BACKENDS)), help="By default, each case draws one."
    )
    parser.add_argument("--on-card", action="store_true", help="Run random models on --backend's own device.")
    parser.add_argument("--minutes", type=float, default=1, help="With 0, only the first seed is tried.")
    parser.add_argument("--seed", type=int, default=0, help="The first seed.")
    parser.add_argument("--verbose", action="store_true", help="Print a line for each program.")
    options, outcomes = parser.parse_args(), Counter()
    if options.on_card:
        options.only = options.only or list(FAMILIES)
        if options.backend not in RUNNING_BACKENDS or not set(options.only) <= set(FAMILIES):
            parser.error(f"--on-card needs the --backend of a GPU, and runs only {', '.join(FAMILIES)}")
    options.end = time.monotonic() + 60 * options.minutes
    for name in ("frontend.onnx.importer", "shapes", "grad", "lower", "schedule", "codegen"):
        driver.preload(name)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["OCANNLC_CACHE_DIR"] = os.environ["POCL_CACHE_DIR"] = folder
        if {"text", "records"} & set(options.only or FUZZERS):
            for number in range(len(parsers.SAMPLES)):
                parsers.sample_units(number)
        for turn in count():
            for name in options.only or FUZZERS:
                first = options.seed + turn * FUZZERS[name]
                outcomes += survived(name, range(first, first + (FUZZERS[name] if options.minutes else 1)), options)
            if time.monotonic() > options.end:
                break
    for kind in sorted({kind for kind, _ in outcomes}):
        print(f"{kind}:", ", ".join(f"{total} {outcome}" for (of, outcome), total in outcomes.items() if of == kind))
    print(f"{sum(os.times()[:4]):.0f} s of processor time")
    sys.exit(any(outcome == "FAULT" for _, outcome in outcomes))


main()
