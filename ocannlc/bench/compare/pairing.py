"""Pairs rows, and says of each pair whether it changed and which kernels did."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ocannlc.bench.compare.verdicts import FASTER, INCONCLUSIVE, SLOWER, Change, change_between
from ocannlc.formats.errors import ConfigError, InputError
from ocannlc.formats.results.bench_rows import Row
from ocannlc.show.tables import printable

ADDED = "added"
DEFAULT_THRESHOLD = "5%"
_MOST_LISTED = 10


@dataclass(frozen=True)
class Move:
    """A kernel's time on each side, or None where it is not there. Both are at the old side's machine speed."""

    name: str
    old_ms: float | None
    new_ms: float | None

    @property
    def gain(self) -> float:
        return (self.new_ms or 0) - (self.old_ms or 0)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    name: str
    backend: str
    verdict: str
    old_ms: float | None = None
    new_ms: float | None = None
    change: Change | None = None
    moves: tuple[Move, ...] = ()
    note: str = ""


def parse_threshold(text: str) -> float:
    found = re.fullmatch(r"\s*(\d{1,3}(?:\.\d*)?|\.\d+)\s*%\s*", text, re.ASCII)
    if not found or not float(found[1]):
        raise ConfigError(f"--threshold is {text!r}; expected a percentage above 0, with its sign, such as 5%")
    return float(found[1]) / 100


Kernels = Sequence[tuple[str, float]]


def _by_stage(kernels: Kernels) -> dict[tuple[str, int], tuple[str, float]]:
    """A kernel's number shifts when an earlier one comes or goes, so it is known by the rest of its name."""
    seen: Counter[str] = Counter()
    found = {}
    for name, ms in kernels:
        seen[stage := re.sub(r"^k\d+_", "", name)] += 1
        found[stage, seen[stage]] = name, ms
    return found


def moved_kernels(old: Kernels, new: Kernels, change: float, threshold: float) -> tuple[Move, ...]:
    """Shares out the call's change by the kernels' shares of each side's time, which drift leaves alone."""
    old_total, new_total = (sum(ms for _, ms in side) for side in (old, new))
    if not (old_total and new_total):
        return ()
    scale, before, after = old_total * math.exp(change) / new_total, _by_stage(old), _by_stage(new)
    moves = [Move(name, before[key][1] if key in before else None, ms * scale) for key, (name, ms) in after.items()]
    moves += [Move(name, ms, None) for key, (name, ms) in before.items() if key not in after]
    # A tiny kernel may double without mattering, unless all are tiny.
    least = threshold * old_total / max(len(moves), 10)
    moves = [move for move in moves if abs(move.gain) > max(threshold * (move.old_ms or 0), least)]
    return tuple(sorted(moves, key=lambda move: -move.gain * change))


def judged(
    key: tuple[str, str], ms: Sequence[float], kernels: Sequence[Kernels], change: Change, threshold: float, note: str
) -> Comparison:
    """`ms` and `kernels` have the old side's, and then the new side's."""
    verdict = change.verdict(threshold)
    moves = moved_kernels(kernels[0], kernels[1], change.estimate, threshold) if verdict in (SLOWER, FASTER) else ()
    return Comparison(
        name=key[0], backend=key[1], verdict=verdict, old_ms=ms[0], new_ms=ms[1], change=change, moves=moves, note=note
    )


def obstacle(old: Row, new: Row) -> str | None:
    """Why two rows' times say nothing of each other."""
    if old.machine != new.machine:
        return f"the rows are from different machines: ({old.machine_name}) and ({new.machine_name})"
    if old.fixture_sha256 != new.fixture_sha256:
        return f"the rows are of different fixture bytes: {old.fixture_sha256[:12]} and {new.fixture_sha256[:12]}"
    return None


def compare_pair(old: Row, new: Row, threshold: float) -> Comparison:
    change, rows = change_between(old, new, threshold), (old, new)
    notes = [change.note, f"{old.threads} threads became {new.threads}" * (old.threads != new.threads)]
    kernels = [[(kernel.name, kernel.ms) for kernel in row.kernels] for row in rows]
    note = "; ".join(filter(None, notes))
    return judged(new.key, [row.percentile(50) for row in rows], kernels, change, threshold, note)


def _latest(rows: Iterable[Row], patterns: Sequence[str]) -> dict[tuple[str, str], Row]:
    return {row.key: row for row in rows if not patterns or any(fnmatchcase(row.name, glob) for glob in patterns)}


def _names(rows: Mapping[tuple[str, str], Row]) -> str:
    return ", ".join(printable(row.title) for row in list(rows.values())[:_MOST_LISTED]) or "none"


def compare_rows(old: Iterable[Row], new: Iterable[Row], threshold: float, only: Sequence[str]) -> list[Comparison]:
    """Of several rows with one name and back end, the last counts."""
    before, after = _latest(old, only), _latest(new, only)
    if not (shared := [key for key in after if key in before]):
        raise InputError(
            "no rows have the same name and back end, so nothing would be compared: "
            f"the old rows are {_names(before)}, and the new rows are {_names(after)}"
        )
    problems = [f"{after[key].title}: {found}" for key in shared if (found := obstacle(before[key], after[key]))]
    if problems:
        raise InputError("\n".join(map(printable, problems)))
    found_rows = [compare_pair(before[key], after[key], threshold) for key in shared]
    # A miscompile gives no row, so one that has gone is never a pass.
    for (name, backend), row in before.items():
        if row.key not in after:
            ms, note = row.percentile(50), "there is no new row"
            found_rows.append(Comparison(name=name, backend=backend, verdict=INCONCLUSIVE, old_ms=ms, note=note))
    for (name, backend), row in after.items():
        if row.key not in before:
            found_rows.append(Comparison(name=name, backend=backend, verdict=ADDED, new_ms=row.percentile(50)))
    return found_rows
