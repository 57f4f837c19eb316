"""The statistics of `compare`: a change in time, the interval that noise leaves open, and what to call it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from ocannlc.bench.yardsticks import CLOCK, HANDOFF, MOST_WAITING, STREAM, clock_in, pace_of
from ocannlc.formats.results.bench_rows import Row, Series

Logs = NDArray[np.float64]

SLOWER, FASTER, SAME, INCONCLUSIVE = "slower", "faster", "same", "inconclusive"
_FEWEST_ROUNDS = 7
# Noise only adds time, so the quicker rounds repeat best. The quickest of all would hide a slowdown of most calls.
_QUANTILE = 0.25
# The chance that the true quantile lies beyond one end of its interval.
_RISK = 0.01
# What one process's memory layout may add to its times, which its own samples cannot show.
_BETWEEN_RUNS = 0.03
# A slowed machine is slowed in many ways, which the yardsticks do not all see. This share of the slowing is in doubt.
_SLOWED_DOUBT = 0.3
# A tuned product feels a shared core more keenly than any yardstick: twice the time, to their 1.75.
_KEENER = 1.35
# Rounds are alike if their paces are within this of one level.
_ALIKE = 0.08
# Cores that share no cache take nearly three times as long over a handoff, and like placements differ by a third.
_PLACED_ALIKE = math.log(1.5)
_PLACEMENT_DOUBT = math.log(2)
_ROUNDS_IF_UNKNOWN = 12
# The threads' time over one thread's.
_CLEAR_GAIN, _NO_GAIN = 2 / 3, 0.9


@dataclass(frozen=True)
class Change:
    """Natural logarithms of the new time over the old."""

    estimate: float
    low: float = -math.inf
    high: float = math.inf
    note: str = ""

    def verdict(self, threshold: float) -> str:
        """The estimate decides, if the interval rules out the opposite case: no change, or twice the threshold."""
        limit = math.log1p(threshold)
        if abs(self.estimate) <= limit:
            return SAME if -2 * limit < self.low and self.high < 2 * limit else INCONCLUSIVE
        return SLOWER if self.low > 0 else FASTER if self.high < 0 else INCONCLUSIVE


@cache
def _surely_below(count: int, share: float) -> int:
    """How many of `count` values lie below the true quantile, but for the risk. Logarithms keep it from underflow."""
    found, log_chance = 0, count * math.log1p(-share)
    total = math.exp(log_chance)
    while total <= _RISK:
        found += 1
        log_chance += math.log((count - found + 1) / found * share / (1 - share))
        total += math.exp(log_chance)
    return found


def _quantile(values: Sequence[float] | Logs, share: float) -> float:
    """NumPy's own takes twenty times as long over so few values."""
    ordered, place = np.sort(values), share * (len(values) - 1)
    return float(ordered[math.floor(place)] + ordered[math.ceil(place)]) / 2


def quantile_of(values: Sequence[float] | Logs, share: float) -> Change:
    """With the sign test's interval, which assumes nothing of the distribution."""
    ordered = [-math.inf, *np.sort(values).tolist(), math.inf]
    below, above = (_surely_below(len(values), side) for side in (share, 1 - share))
    return Change(_quantile(values, share), ordered[below], ordered[-1 - above])


@dataclass(frozen=True)
class _Rounds:
    """Logarithms, for each round, of its median time, each yardstick's, and its pace. All are over the clock's."""

    times: Logs
    yardsticks: dict[str, Logs]
    paces: Logs
    calm: float = math.inf

    @staticmethod
    def of(series: Series, *, measured: bool) -> "_Rounds":
        """Without the rounds in which threads waited for a core. Unless `measured`, the times are left as they are."""
        logs, count, sticks = np.log(series.samples_ms), len(series.waiting), series.yardsticks_ms
        parts = np.array_split(logs, count if _has_yardsticks(series) else min(len(logs), _ROUNDS_IF_UNKNOWN))
        times = np.array([median_low(part) for part in parts])
        rounds = _Rounds(times, {}, np.zeros(len(times)))
        if measured:
            read = np.log([pace_of({name: ms[n] for name, ms in sticks.items()}) for n in range(count + 1)])
            clock = np.log([clock_in(sticks[CLOCK], n) for n in range(count)])
            yardsticks = {name: (np.log(ms[:-1]) + np.log(ms[1:])) / 2 - clock for name, ms in sticks.items()}
            paces = np.maximum(read[:-1], read[1:]) - clock
            calm = math.log(series.best_pace / min(sticks[CLOCK])) if series.best_pace else float(paces.min())
            rounds = _Rounds(times - clock, yardsticks, paces, calm)
        return rounds.where(np.array(series.waiting) <= MOST_WAITING) if _has_yardsticks(series) else rounds

    def where(self, kept: NDArray[np.bool_]) -> "_Rounds":
        yardsticks = {name: ms[kept] for name, ms in self.yardsticks.items()}
        return _Rounds(self.times[kept], yardsticks, self.paces[kept], self.calm)


def _has_yardsticks(series: Series) -> bool:
    count, lengths = len(series.waiting), {len(ms) for ms in series.yardsticks_ms.values()}
    return 0 < count <= len(series.samples_ms) and lengths == {count + 1} and CLOCK in series.yardsticks_ms


def _difference(old: _Rounds, new: _Rounds, old_doubt: float = 0, new_doubt: float = 0) -> Change:
    """A side's doubt is how much of its time may be the machine's fault."""
    before, after = (quantile_of(side.times, _QUANTILE) for side in (old, new))
    # Too few rounds leave a low quantile with no lower bound, and then the quickest round stands in.
    old_low, new_low = max(before.low, old.times.min()), max(after.low, new.times.min())
    estimate = after.estimate - before.estimate
    below = math.hypot(after.estimate - new_low, before.high - before.estimate, _BETWEEN_RUNS, new_doubt)
    above = math.hypot(after.high - after.estimate, before.estimate - old_low, _BETWEEN_RUNS, old_doubt)
    return Change(estimate, estimate - below, estimate + above)


def _allowing_for_drift(old: _Rounds, new: _Rounds, streaming: float) -> Change:
    """A program may feel a drift as little as any yardstick, or somewhat more than any. The interval covers that."""
    drifts = {
        name: _quantile(new.yardsticks[name], _QUANTILE) - _quantile(ms, _QUANTILE)
        for name, ms in old.yardsticks.items()
        if name in new.yardsticks
    }
    has_moved = abs(drifts.pop(HANDOFF, 0)) > _PLACED_ALIKE
    drifts[STREAM] = streaming * drifts.get(STREAM, 0)
    least, most = min(drifts.values()), max(drifts.values())
    least, most = (_KEENER * end if abs(end - drifts[STREAM]) > 2 * _ALIKE else end for end in (least, most))
    slowed = [max(_quantile(side.paces, 0.5) - min(old.calm, new.calm), 0) for side in (old, new)]
    raw = _difference(old, new, *(math.hypot(_SLOWED_DOUBT * by, _PLACEMENT_DOUBT * has_moved) for by in slowed))
    notes = (
        f"the machine's own times moved by {math.expm1(max(least, most, key=abs)):+.0%}" * (max(-least, most) > _ALIKE),
        "the machine was not calm for both" * (max(slowed) > 2 * _ALIKE),
        "the cores were placed differently" * has_moved,
    )
    return Change(raw.estimate - drifts[STREAM], raw.low - most, raw.high - least, "; ".join(filter(None, notes)))


def _alike(old: _Rounds, new: _Rounds) -> Iterator[tuple[_Rounds, _Rounds]]:
    """All the rounds, and then those at each pace; and the same again for each placement of the cores."""
    placed = [(old, new)]
    if HANDOFF in old.yardsticks and HANDOFF in new.yardsticks:
        before, after = old.yardsticks[HANDOFF], new.yardsticks[HANDOFF]
        for level in np.quantile(np.concatenate([before, after]), (0.1, 0.9)):
            placed.append(
                (old.where(abs(before - level) < _PLACED_ALIKE), new.where(abs(after - level) < _PLACED_ALIKE))
            )
    for first, second in placed:
        yield first, second
        for level in np.unique(np.round(first.paces / (_ALIKE / 2))) * (_ALIKE / 2):
            yield first.where(abs(first.paces - level) <= _ALIKE), second.where(abs(second.paces - level) <= _ALIKE)


def _change(old: Series, new: Series, *, same_yardsticks: bool, streaming: float) -> Change:
    """Compares rounds in which the machine was alike, in whichever state leaves the least doubt."""
    measured = same_yardsticks and _has_yardsticks(old) and _has_yardsticks(new)
    before, after = (_Rounds.of(series, measured=measured) for series in (old, new))
    for side, series, rounds in (("old", old, before), ("new", new, after)):
        if len(rounds.times) < _FEWEST_ROUNDS:
            is_short = len(series.samples_ms) < _FEWEST_ROUNDS
            cause = "there are too few samples in" if is_short else "other work had the cores during"
            ratio = np.median(new.samples_ms) / np.median(old.samples_ms)
            return Change(math.log(ratio), note=f"{cause} the {side} row")
    if not measured:
        return replace(_difference(before, after), note="the rows share no yardsticks, so drift counts as change")
    enough = (sides for sides in _alike(before, after) if all(len(side.times) >= _FEWEST_ROUNDS for side in sides))
    return min((_allowing_for_drift(*sides, streaming) for sides in enough), key=lambda found: found.high - found.low)


def _streaming_share(row: Row) -> float:
    """Of the time, in kernels that wait for memory which other cores use too."""
    shared = sum(kernel.ms for kernel in row.kernels if kernel.bound in ("L3", "memory"))
    return shared and shared / row.kernels_ms


def _over_one_thread(row: Row) -> Logs:
    """Each round's time over that of one thread, if the row has both and most of its time is in shared-out kernels."""
    shared = sum(kernel.ms for kernel in row.kernels if kernel.tasks > 1)
    if not (row.one_thread and _has_yardsticks(row.series) and row.threads > 1 and 2 * shared > row.kernels_ms):
        return np.zeros(0)
    rounds = np.array_split(np.array(row.samples_ms), len(row.waiting))
    alone = _quantile(row.one_thread.samples_ms, _QUANTILE)
    return np.array([median_low(part) / alone for part in rounds])


def _on_separate_cores(old: Row, new: Row) -> list[Series]:
    """A host may run two of our cores as the halves of one. Nothing waits then, but threads that can gain do not."""
    rows, ratios = (old, new), [_over_one_thread(old), _over_one_thread(new)]
    if not any(len(each) and _quantile(each, _QUANTILE) <= _CLEAR_GAIN for each in ratios):
        return [row.series for row in rows]
    return [
        replace(row.series, waiting=tuple(np.maximum(row.waiting, each >= _NO_GAIN))) if len(each) else row.series
        for row, each in zip(rows, ratios, strict=True)
    ]


def change_between(old: Row, new: Row, threshold: float = 0.05) -> Change:
    """Where the threads' times cannot tell, one thread's may show a slowdown, but never that there is none."""
    is_alike, streaming = old.yardstick_version == new.yardstick_version, max(map(_streaming_share, (old, new)))
    whole = _change(*_on_separate_cores(old, new), same_yardsticks=is_alike, streaming=streaming)
    if whole.verdict(threshold) == INCONCLUSIVE and old.one_thread and new.one_thread and old.threads == new.threads:
        alone = _change(old.one_thread, new.one_thread, same_yardsticks=is_alike, streaming=streaming)
        if alone.verdict(threshold) == SLOWER and alone.low < whole.high:
            return replace(alone, note=f"judged on one thread, since {whole.note or 'the threads were too noisy'}")
        return replace(whole, note="; ".join(filter(None, (whole.note, f"one thread: {alone.verdict(threshold)}"))))
    return whole
