"""The statistics of `compare`: a change in time, its confidence interval, and what to call it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from ocannlc.bench.sign_test import quantile_interval
from ocannlc.formats.results.bench_rows import Row

SLOWER, FASTER, SAME, INCONCLUSIVE = "slower", "faster", "same", "inconclusive"
DEFAULT_THRESHOLD = 0.05

# The probability that the truth lies beyond one end of an interval.
_PAIRED_RISK, _ROW_RISK = 0.01, 0.05
_FEWEST_SAMPLES = 7
# The most that a row's own spread is taken to say about the machine's drift, as a ratio of times.
_MOST_DRIFT = 1.25
# From this ratio on, a program that has not changed is no pass: the runtime under it may have become slower.
_IMPLAUSIBLE = 1.5


@dataclass(frozen=True)
class Change:
    """The figures are ratios of the new time over the old."""

    verdict: str
    ratio: float
    low: float = 0.0
    high: float = math.inf
    note: str = ""


def _either_way(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def judged(ratio: float, low: float, high: float, threshold: float) -> Change:
    """The estimate decides, if the interval rules out the opposite case: no change, or twice the threshold."""
    limit = 1 + threshold
    if _either_way(ratio) <= limit:
        verdict = SAME if limit**-2 < low and high < limit**2 else INCONCLUSIVE
    else:
        verdict = SLOWER if low > 1 else FASTER if high < 1 else INCONCLUSIVE
    return Change(verdict, ratio, low, high, "it is too noisy to tell" if verdict == INCONCLUSIVE else "")


def of_one_program(change: Change) -> Change:
    """A program cannot be slower or faster than itself."""
    if change.ratio < _IMPLAUSIBLE:
        return replace(change, verdict=SAME, note="it is the same program")
    return replace(change, verdict=INCONCLUSIVE, note="it is the same program, so the machine or the runtime changed")


def paired_change(ratios: Sequence[float], threshold: float) -> Change:
    """The median of independent ratios, each of two times that were taken together."""
    return judged(median(ratios), *quantile_interval(ratios, 0.5, _PAIRED_RISK), threshold)


def _fast_calls(row: Row) -> tuple[float, float]:
    """The interval of a row's tenth percentile. No call can be surely quicker than the quickest that was seen."""
    low, high = quantile_interval(row.samples_ms, 0.1, _ROW_RISK)
    return max(low, min(row.samples_ms)), high


def row_change(old: Row, new: Row, threshold: float) -> Change:
    """Compares the rows' tenth percentiles, which repeat best, because noise only adds time.

    The rows were taken at different times, and the machine may have drifted in between. How much it varied within
    each row stands in for that: a change counts only if it passes the threshold by more.
    """
    (old_low, old_high), (new_low, new_high) = _fast_calls(old), _fast_calls(new)
    change = judged(new.percentile(10) / old.percentile(10), new_low / old_high, new_high / old_low, threshold)
    if (old.program_sha256, old.threads) == (new.program_sha256, new.threads):
        return of_one_program(change)
    if min(len(old.samples_ms), len(new.samples_ms)) < _FEWEST_SAMPLES:
        return replace(change, verdict=INCONCLUSIVE, note="a row has too few samples")
    medians = new.percentile(50) / old.percentile(50)
    if change.verdict != SLOWER and medians > (1 + threshold) * _MOST_DRIFT:
        return replace(change, verdict=INCONCLUSIVE, note="most calls are slower, but not all; compare the objects")
    if change.verdict not in (SLOWER, FASTER):
        return change
    drift = min(max(row.percentile(90) / row.percentile(10) for row in (old, new)), _MOST_DRIFT)
    if _either_way(change.ratio) <= (1 + threshold) * drift:
        note = f"the machine's speed varied by {drift - 1:.0%} or more; compare the objects"
        return replace(change, verdict=INCONCLUSIVE, note=note)
    if (medians if change.verdict == SLOWER else 1 / medians) <= 1 + threshold:
        return replace(change, verdict=INCONCLUSIVE, note="the medians do not show it; compare the objects")
    return change
