"""Results as Markdown. A function that prints a table with targets returns those that were missed."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean, median

from race.figures import FIGURES
from race.results import Result, Runs
from race.workloads import ENGINES, OURS


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def ratio_text(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median and the range of the ratios of two series, round by round so that the machine's drift cancels."""
    ratios = [first / second for first, second in zip(numerators, denominators, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")


def _fastest_peer(runs: Runs) -> str | None:
    return min((engine for engine in runs if engine != OURS), key=lambda engine: runs[engine].ms, default=None)


def print_conditions(results: Mapping[str, Result], peak: float) -> None:
    """Results of separate invocations may differ in them."""
    kinds = dict.fromkeys(result.conditions for result in results.values())
    for kind in kinds:
        names = ", ".join(name for name, result in results.items() if result.conditions == kind)
        print(f"{names}: {kind}." if len(kinds) > 1 else f"{kind}.")
    print(f"The measured FMA peak is {peak / 1e9:.0f} GFLOP/s.\n")


def print_times(group: str, races: Mapping[str, Runs], need: float, geomean: float) -> list[str]:
    engines = [engine for engine in ENGINES if any(engine in runs for runs in races.values())]
    ratios = {name: runs[peer].ms / runs[OURS].ms for name, runs in races.items() if (peer := _fastest_peer(runs))}
    rows = []
    for name, runs in races.items():
        times = [_digits(runs[engine].ms) if engine in runs else "" for engine in engines]
        rows.append([name, *times, f"{ratios[name]:.2f}" if name in ratios else ""])
    missed = [f"{name}: it has no peer, so no ratio" for name in races if name not in ratios and (need or geomean)]
    missed += [f"{name}: the ratio is {ratio:.3f}, below {need}" for name, ratio in ratios.items() if ratio < need]
    if ratios:
        mean = geometric_mean(ratios.values())
        rows.append(["Geometric mean", *[""] * len(engines), f"{mean:.2f}"])
        if mean < geomean:
            missed.append(f"{group}: the geometric mean is {mean:.3f}, below {geomean}")
    print_table([f"{group.replace('_', ' ').capitalize()}, ms", *(ENGINES[name] for name in engines), "Ratio"], rows)
    return missed


def print_costs(races: Mapping[str, Runs], peak: float) -> None:
    rows = []
    for name, runs in races.items():
        ours, peer = runs[OURS], _fastest_peer(runs)
        own = [_digits(ours.flops / 1e9), f"{ours.share_of(peak):.0%}", f"{ours.compile_s:.1f}"]
        theirs = [ENGINES[peer], f"{runs[peer].resident_mib:.0f}"] if peer else ["", ""]
        rows.append([name, *own, f"{ours.resident_mib:.0f}", *theirs])
    print_table(["Workload", "GFLOP", "Share of peak", "Compile, s", "Memory, MiB", "Fastest peer", "Its MiB"], rows)


def print_figures(races: Mapping[str, Runs], peak: float) -> list[str]:
    rows, missed = [], []
    for name, runs in races.items():
        figure = FIGURES[name]
        value, (least, most) = figure.value([runs[case] for case in figure.cases], peak), figure.target
        times = ", ".join(f"{case} {_digits(run.ms)}" for case, run in runs.items())
        rows.append([figure.title, times, figure.form.format(value)])
        if not least <= value <= most:
            missed.append(f"{name}: {rows[-1][-1]} misses the target of {figure.form.format(least or most)}")
    print_table(["Figure", "Times, ms", "Value"], rows)
    return missed


def print_growth(runs: Runs) -> None:
    (title, first), *others = ((name, (run.ms, run.resident_mib, run.compile_s)) for name, run in runs.items())
    rows = [
        [name, *(f"{_digits(value)} ({value / base:.1f} times)" for value, base in zip(values, first, strict=True))]
        for name, values in others
    ]
    print_table(["gpt2_mini", "ms", "Memory, MiB", "Compile, s"], [[title, *map(_digits, first)], *rows])
