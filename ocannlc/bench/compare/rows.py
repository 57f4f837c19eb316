"""Pairs old rows with new ones. Every row of either side ends up in a comparison."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ocannlc.bench.compare.gate import ADDED, SUPERSEDED, Comparison
from ocannlc.bench.compare.kernels import changed_kernels
from ocannlc.bench.compare.verdicts import FASTER, INCONCLUSIVE, SLOWER, row_change
from ocannlc.formats.errors import InputError, listed
from ocannlc.formats.results.bench_rows import Row
from ocannlc.show.tables import printable


def _configuration(row: Row) -> Hashable:
    return row.benchmark, row.machine_name, row.threads, repr(sorted(row.settings.items()))


def _setup(row: Row) -> Hashable:
    """Rows of one setup are runs of one command, perhaps at different commits."""
    return _configuration(row), row.source


# What a row's partner should share with it, from the closest match to the loosest.
_SAME_SETUP: list[Callable[[Row], Hashable]] = [lambda row: (_setup(row), row.program_sha256), _setup]
_OTHER_SETUP: list[Callable[[Row], Hashable]] = [
    _configuration,
    lambda row: (row.benchmark, row.machine_name, row.threads, row.precision, row.source),
    lambda row: (row.benchmark, row.machine_name, row.threads, row.precision),
    lambda row: (row.benchmark, row.machine_name),
    lambda row: row.benchmark,
]


def _partners(old: Sequence[Row], new: Sequence[Row]) -> dict[int, int]:
    """The number of each new row's old row. Equally good matches pair in order, the last with the last."""
    partners: dict[int, int] = {}

    def pair(key: Callable[[Row], Hashable], left_out: set[Hashable]) -> None:
        waiting, taken = defaultdict(list), set(partners.values())
        for i, row in enumerate(old):
            if i not in taken and _setup(row) not in left_out:
                waiting[key(row)].append(i)
        for j, row in reversed(list(enumerate(new))):
            if j not in partners and _setup(row) not in left_out and waiting[key(row)]:
                partners[j] = waiting[key(row)].pop()

    for key in _SAME_SETUP:
        pair(key, set())
    for key in _OTHER_SETUP:
        pair(key, set(map(_setup, old)) & set(map(_setup, new)))
    # A setup that was run more often on the new side is judged each time.
    by_setup = {_setup(new[j]): i for j, i in sorted(partners.items())}
    return {j: by_setup[_setup(row)] for j, row in enumerate(new) if _setup(row) in by_setup} | partners


def changed_settings(old: Row, new: Row) -> list[str]:
    before, after = ({**row.settings, "threads": row.threads} for row in (old, new))
    return [f"{key} {was} became {after[key]}" for key, was in before.items() if after.get(key, was) != was]


def _compared(old: Row, new: Row, threshold: float) -> Comparison:
    if old.machine != new.machine:
        machines = f"({old.machine_name}) and ({new.machine_name})"
        raise InputError(printable(f"{new.title}: the rows are from different machines: {machines}"))
    change = row_change(old, new, threshold)
    has_changed = change.verdict in (SLOWER, FASTER)
    return replace(
        _alone(new, change.verdict, "; ".join(filter(None, [change.note, *changed_settings(old, new)]))),
        old_ms=old.percentile(50),
        new_ms=new.percentile(50),
        change=change,
        kernels=changed_kernels(old.kernels, new.kernels, change.ratio, threshold) if has_changed else (),
    )


def _alone(row: Row, verdict: str, note: str) -> Comparison:
    return Comparison(name=row.name, backend=row.backend, inputs=row.inputs_text, verdict=verdict, note=note)


def _listed(rows: Sequence[Row]) -> str:
    return printable(listed(list(dict.fromkeys(f"{row.title} on {row.fixture_sha256[:12]}" for row in rows)))) or "none"


def compare_rows(old: Sequence[Row], new: Sequence[Row], threshold: float, only: Sequence[str]) -> list[Comparison]:
    if only:
        old, new = ([row for row in rows if any(fnmatchcase(row.name, glob) for glob in only)] for rows in (old, new))
    if not (partners := _partners(old, new)):
        raise InputError(
            "no two rows have the same name, back end and fixture bytes, so nothing would be compared: "
            f"the old rows are {_listed(old)}, and the new rows are {_listed(new)}"
        )
    comparisons = [
        _compared(old[partners[j]], row, threshold)
        if j in partners
        else replace(_alone(row, ADDED, "there is no old row"), new_ms=row.percentile(50))
        for j, row in enumerate(new)
    ]
    paired, latest = set(partners.values()), {_setup(row): i for i, row in enumerate(old)}
    for i, row in enumerate(old):
        if i not in paired:
            # A miscompile gives no row, so one that has gone is never a pass.
            gone = _alone(row, INCONCLUSIVE, "there is no new row")
            earlier = _alone(row, SUPERSEDED, "a later old row is a run of the same command")
            comparisons.append(replace(earlier if i < latest[_setup(row)] else gone, old_ms=row.percentile(50)))
    return comparisons
