"""What `compare` says of its comparisons: a table or JSON, and an exit status."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ocannlc.bench.compare.kernels import KernelChange
from ocannlc.bench.compare.verdicts import INCONCLUSIVE, SLOWER, Change
from ocannlc.formats.errors import CheckError, ConfigError, InconclusiveError
from ocannlc.formats.ir.origins import origin_text
from ocannlc.show.tables import columns, printable

ADDED, SUPERSEDED = "added", "superseded"
_MOST_LISTED = 10


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The verdict on a pair of rows or variants, or on one that has no partner and so no `change`."""

    name: str
    backend: str
    inputs: str
    verdict: str
    old_ms: float | None = None
    new_ms: float | None = None
    change: Change | None = None
    kernels: tuple[KernelChange, ...] = ()
    note: str = ""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.inputs})"


def parse_threshold(text: str) -> float:
    found = re.fullmatch(r"\s*(\d{1,3}(?:\.\d*)?|\.\d+)\s*%\s*", text, re.ASCII)
    if not found or not float(found[1]):
        raise ConfigError(f"--threshold is {text!r}; expected a percentage above 0, with its sign, such as 5%")
    return float(found[1]) / 100


def _ms_text(ms: float | None) -> str:
    return "-" if ms is None else f"{ms:.4g}"


def _cells(comparison: Comparison) -> list[str]:
    change = comparison.change
    return [
        comparison.name,
        comparison.backend,
        _ms_text(comparison.old_ms),
        _ms_text(comparison.new_ms),
        f"{change.ratio - 1:+.1%}" if change else "-",
        f"{change.low - 1:+.1%} to {change.high - 1:+.1%}" if change else "-",
        comparison.verdict,
        comparison.inputs,
        comparison.note,
    ]


def _kernel_cells(kernel: KernelChange) -> list[str]:
    if kernel.old_ms and kernel.new_ms is not None:
        what = f"{kernel.new_ms / kernel.old_ms - 1:+.0%}"
    else:
        what = "gone" if kernel.new_ms is None else "new"
    times = _ms_text(kernel.old_ms), _ms_text(kernel.new_ms)
    return [kernel.name, *times, what, origin_text(kernel.origins, kernel.weights)]


def comparison_table(comparisons: Sequence[Comparison]) -> str:
    headings = ["name", "backend", "old ms", "new ms", "change", "interval", "verdict", "inputs", ""]
    lines = columns([headings, *map(_cells, comparisons)], "<<>>>><<<")
    for comparison in comparisons:
        if kernels := comparison.kernels:
            listed = [["kernel", "old ms", "new ms", "change", ""], *map(_kernel_cells, kernels[:_MOST_LISTED])]
            lines += ["", f"{printable(comparison.title)}: the kernels that moved"]
            lines += [f"  {line}" for line in columns(listed, "<>>><")]
            if len(kernels) > _MOST_LISTED:
                lines.append(f"  and {len(kernels) - _MOST_LISTED} more")
    return "\n".join(lines) + "\n"


def comparison_line(comparison: Comparison) -> str:
    fields = asdict(comparison) | dict.fromkeys(("change", "low", "high"))
    if change := comparison.change:
        ratios = {"change": change.ratio, "low": change.low, "high": change.high}
        fields |= {key: ratio - 1 for key, ratio in ratios.items() if 0 < ratio < math.inf}
    return json.dumps(fields) + "\n"


def _slowdown_text(comparison: Comparison) -> str:
    assert comparison.change
    kernels = ", ".join([kernel.name for kernel in comparison.kernels if kernel.added_ms > 0][:3])
    where = f", most in {kernels}" if kernels else ""
    return f"{comparison.name} is slower ({comparison.change.ratio - 1:+.1%}) on {comparison.inputs}{where}"


def require_no_slowdown(comparisons: Sequence[Comparison]) -> None:
    if slower := [_slowdown_text(each) for each in comparisons if each.verdict == SLOWER]:
        raise CheckError("\n".join(map(printable, slower)))
    if unsure := [f"{each.title}: {each.note}" for each in comparisons if each.verdict == INCONCLUSIVE]:
        raise InconclusiveError("\n".join(map(printable, unsure)))
