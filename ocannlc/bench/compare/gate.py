"""What `compare` says of its comparisons: a table or JSON, and an exit status."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict

from ocannlc.bench.compare.pairing import Comparison, Move
from ocannlc.bench.compare.verdicts import INCONCLUSIVE, SLOWER, Change
from ocannlc.formats.errors import CheckError, InconclusiveError
from ocannlc.show.tables import columns, printable

_MOST_LISTED = 10


def _ms_text(ms: float | None) -> str:
    return "-" if ms is None else f"{ms:.4g}"


def change_text(change: Change | None) -> tuple[str, str]:
    """The estimate and its interval."""
    if change is None:
        return "-", "-"
    estimate, low, high = (f"{math.expm1(part):+.1%}" for part in (change.estimate, change.low, change.high))
    return estimate, f"{low} to {high}" if math.isfinite(change.high) else "-"


def _move_cells(move: Move) -> list[str]:
    if move.old_ms and move.new_ms is not None:
        what = f"{move.new_ms / move.old_ms - 1:+.0%}"
    else:
        what = "gone" if move.new_ms is None else "new"
    return [move.name, _ms_text(move.old_ms), _ms_text(move.new_ms), what]


def comparison_table(comparisons: Sequence[Comparison]) -> str:
    cells = [
        [c.name, c.backend, _ms_text(c.old_ms), _ms_text(c.new_ms), *change_text(c.change), c.verdict, c.note]
        for c in comparisons
    ]
    lines = columns([["name", "backend", "old ms", "new ms", "change", "interval", "verdict", ""], *cells], "<<>>>><<")
    for found in (comparison for comparison in comparisons if comparison.moves):
        listed = [["kernel", "old ms", "new ms", "change"], *map(_move_cells, found.moves[:_MOST_LISTED])]
        more = [f"and {len(found.moves) - _MOST_LISTED} more"] * (len(found.moves) > _MOST_LISTED)
        lines += ["", f"{printable(found.name)}: the kernels that moved"]
        lines += [f"  {line}" for line in (*columns(listed, "<>>>"), *more)]
    return "\n".join(lines) + "\n"


def comparison_line(comparison: Comparison) -> str:
    change = comparison.change or Change(math.nan)
    logs = {"change": change.estimate, "low": change.low, "high": change.high}
    fields = asdict(comparison) | {key: math.expm1(log) if math.isfinite(log) else None for key, log in logs.items()}
    fields["kernels"] = fields.pop("moves")
    return json.dumps(fields) + "\n"


def require_no_slowdown(comparisons: Sequence[Comparison]) -> None:
    def accused(comparison: Comparison) -> str:
        kernels = ", ".join([move.name for move in comparison.moves if move.gain > 0][:3])
        return f"{comparison.name} is slower ({change_text(comparison.change)[0]}){kernels and f', most in {kernels}'}"

    if slower := [accused(comparison) for comparison in comparisons if comparison.verdict == SLOWER]:
        raise CheckError("\n".join(map(printable, slower)))
    if unsure := [comparison for comparison in comparisons if comparison.verdict == INCONCLUSIVE]:
        reasons = (["it is too noisy to tell" * bool(c.change), c.note] for c in unsure)
        causes = (f"{c.name}: {'; '.join(filter(None, why))}" for c, why in zip(unsure, reasons, strict=True))
        raise InconclusiveError("\n".join(map(printable, causes)))
