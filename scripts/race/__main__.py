"""Races ocannlc against other engines, and prints Markdown tables. Run it on Linux, with nothing else running.

A ratio is the fastest peer's time over ocannlc's. The exit status is 1 if an engine fails or is wrong, or a result is
missing, or a target that was asked for is missed.
"""

import argparse
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

from ocannlc.formats.errors import InputError
from race import tables
from race.checks import RunnerError
from race.conditions import ROOT
from race.figures import FIGURES, GROWTH, THREADS, lacking
from race.harness import Case, export, run_race
from race.results import Result, load, save
from race.workloads import ENGINES, GROUPS, OURS, RACED

SETS = {**GROUPS, "figures": [*FIGURES, "growth"], "threads": THREADS}
PEERS = [engine for engine in ENGINES if engine != OURS]


def parsed() -> argparse.Namespace:
    sets = (f"{name}: {' '.join(members)}" for name, members in SETS.items() if name != "threads")
    listing = "\n".join(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="      ") for line in sets)
    parser = argparse.ArgumentParser(
        "scripts/race.sh",
        description=__doc__,
        epilog=f"names:\n{listing}\n  threads: those of the figures that start so",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="races, or sets of them; the default is all but the figures")
    add("--need", type=float, default=0.0, metavar="RATIO", help="the least ratio of any workload")
    add("--geomean", type=float, default=0.0, metavar="RATIO", help="the least geometric mean of any table")
    add("--targets", action="store_true", help="require the figures' own targets")
    add("--peers", default=",".join(PEERS), metavar="A,B", help="of the workloads; the default is %(default)s")
    add("--rounds", type=int, default=5, help="the default is %(default)s")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for ocannlc's compile")
    add("--results", type=Path, default=ROOT / "build/race", metavar="DIR", help="the default is build/race")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--saved", action="store_true", help="run nothing, and print the saved results")
    mode.add_argument("--export", action="store_true", help="only put the models in the cache")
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
    if (options.need or options.geomean) and RACED.keys().isdisjoint(options.names):
        parser.error("--need and --geomean are for workloads, and none is named")
    if options.targets and FIGURES.keys().isdisjoint(options.names):
        parser.error("--targets is for figures, and none is named")
    return options


def cases_of(name: str, peers: list[str]) -> Mapping[str, Case]:
    if name in RACED:
        return {engine: Case(engine, name) for engine in RACED[name].engines if engine in (OURS, *peers)}
    return FIGURES[name].cases if name in FIGURES else GROWTH


def run(options: argparse.Namespace) -> None:
    races = {name: cases_of(name, options.peers) for name in options.names}
    options.results.mkdir(parents=True, exist_ok=True)
    with (options.results / "race.log").open("a") as log:
        print(f"the engines' own output goes to {log.name}", file=sys.stderr)
        export((case.workload for cases in races.values() for case in cases.values()), log)
        for name in () if options.export else races:
            result = run_race(races[name], options.rounds, dict(pair.split("=", 1) for pair in options.set), log)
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

    def runs_of(names: Mapping[str, object]) -> dict[str, tables.Runs]:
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
        faults = (
            [] if options.export else report({name: load(options.results, name) for name in options.names}, options)
        )
    except (InputError, OSError, RunnerError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunnerError) else 2
    for fault in faults:
        print(f"fail  {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
