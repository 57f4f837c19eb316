"""Races ocannlc against other engines, and prints Markdown tables. Run it on Linux, with nothing else running.

A ratio is the fastest peer's time over ocannlc's. The exit status is 1 if an engine fails or is wrong, or a result is
missing, or a target that was asked for is missed.
"""

import argparse
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from ocannlc.bench.calibration import calibrated
from ocannlc.formats.errors import InputError
from ocannlc.formats.targets.host import usable_cores
from race import tables
from race.checks import RunnerError
from race.figures import FIGURES, GROWTH, THREADS, lacking
from race.harness import export, run_race
from race.results import Result, Runs, conditions, load, save
from race.workloads import CACHE, ENGINES, GROUPS, OURS, RACED, ROOT, Case, Workload

SETS = {**GROUPS, "figures": [*FIGURES, "growth"], "threads": THREADS}
PEERS = [engine for engine in ENGINES if engine != OURS]


def parsed() -> argparse.Namespace:
    listing = " ".join(f"The set {name} has {', '.join(members)}." for name, members in SETS.items())
    parser = argparse.ArgumentParser("scripts/race.sh", description=__doc__, epilog=listing)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="races, or sets of them; the default is all but the figures")
    add("--need", type=float, default=0.0, metavar="RATIO", help="the least ratio of any workload")
    add("--geomean", type=float, default=0.0, metavar="RATIO", help="the least geometric mean of any table")
    add("--targets", action="store_true", help="require the figures' own targets")
    add("--peers", default=",".join(PEERS), metavar="A,B", help="of the workloads; the default is %(default)s")
    add("--rounds", type=int, default=5, help="the default is %(default)s")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for ocannlc's compile")
    add("--results", type=Path, default=ROOT / "build/race", metavar="DIR", help="the default is build/race")
    add("--saved", action="store_true", help="run nothing, and print the saved results")
    options = parser.parse_intermixed_args()
    options.names = list(dict.fromkeys(race for name in options.names or GROUPS for race in SETS.get(name, [name])))
    options.peers = list(filter(None, options.peers.split(",")))
    if unknown := [name for name in options.names if name not in (*RACED, *SETS["figures"])]:
        parser.error(f"nothing is named {unknown[0]}; --help lists the names")
    if unknown := [peer for peer in options.peers if peer not in PEERS]:
        parser.error(f"no peer is named {unknown[0]}; there are {', '.join(PEERS)}")
    if options.rounds < 1 or not (options.need >= 0 and options.geomean >= 0):
        parser.error("--rounds must be at least 1, and a ratio at least 0")
    if not all("=" in setting for setting in options.set):
        parser.error("--set takes KEY=VALUE")
    for name in list(options.names):
        if needed := lacking(name):
            print(f"{name} is left out: it needs {needed}", file=sys.stderr)
            options.names.remove(name)
    if (options.need or options.geomean) and set(RACED).isdisjoint(options.names):
        parser.error("--need and --geomean are for workloads, and none is named")
    if options.targets and FIGURES.keys().isdisjoint(options.names):
        parser.error("--targets is for figures, and none is named")
    return options


def cases_of(name: str, peers: list[str], settings: dict[str, str]) -> Mapping[str, Case]:
    if name in RACED:
        cases = {engine: Case(engine, name) for engine in Workload(name).engines if engine in (OURS, *peers)}
    else:
        cases = FIGURES[name].cases if name in FIGURES else GROWTH
    return {title: replace(case, settings=settings | case.settings) for title, case in cases.items()}


def peak_flops() -> float:
    """One core's multiply-adds just now, times the cores."""
    return usable_cores() * calibrated(CACHE, again=True).flops


def run(options: argparse.Namespace) -> None:
    settings = dict(pair.split("=", 1) for pair in options.set)
    races = {name: cases_of(name, options.peers, settings) for name in options.names}
    described = conditions(options.rounds, settings)
    options.results.mkdir(parents=True, exist_ok=True)
    with (options.results / "race.log").open("a") as log:
        print(f"the engines' own output goes to {log.name}", file=sys.stderr)
        export((case.workload for cases in races.values() for case in cases.values()), log)
        for name, cases in races.items():
            try:
                peak, runs = peak_flops(), run_race(cases, options.rounds, log)
                result = Result(described, max(peak, peak_flops()), runs)
            except RunnerError as error:
                result = Result(described, failures=[str(error)])
            save(result, options.results, name)
            times = [f"{case} {run.ms:.3g} ms" for case, run in result.runs.items()]
            print(f"{name}: {', '.join(result.failures or times)}", file=sys.stderr)


def report(results: Mapping[str, Result], options: argparse.Namespace) -> list[str]:
    """Returns what failed or was missed."""
    faults = [f"{name}: {failure}" for name, result in results.items() for failure in result.failures]
    if not (sound := {name: result for name, result in results.items() if not result.failures}):
        return faults
    # Noise can only have lowered a reading.
    peak = max(result.peak_flops for result in sound.values())
    tables.print_conditions(sound, peak)

    def runs_of(names: Iterable[str]) -> dict[str, Runs]:
        return {name: sound[name].runs for name in names if name in sound}

    for group, workloads in GROUPS.items():
        if races := runs_of(workloads):
            faults += tables.print_times(group, races, options.need, options.geomean)
    if races := runs_of(RACED):
        tables.print_costs(races, peak)
    if races := runs_of(FIGURES):
        missed = tables.print_figures(races, peak)
        faults += missed if options.targets else []
    if "growth" in sound:
        tables.print_growth(sound["growth"].runs)
    return faults


def main() -> int:
    options = parsed()
    try:
        if not options.saved:
            run(options)
        faults = report({name: load(options.results, name) for name in options.names}, options)
    except (InputError, OSError, RunnerError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunnerError) else 2
    for fault in faults:
        print(f"fail  {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
