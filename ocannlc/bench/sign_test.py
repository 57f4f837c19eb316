"""The sign test: a confidence interval for a quantile, which assumes nothing about the distribution."""

import math
from collections.abc import Sequence


def _surely_below(count: int, share: float, risk: float) -> int:
    """How many of `count` samples lie below the true quantile, except with probability `risk`.

    That number is binomial. Its probabilities are kept as logarithms, which cannot underflow.
    """
    below, log_probability = 0, count * math.log1p(-share)
    tail = math.exp(log_probability)
    while tail <= risk:
        below += 1
        log_probability += math.log((count - below + 1) / below * share / (1 - share))
        tail += math.exp(log_probability)
    return below


def quantile_interval(samples: Sequence[float], share: float, risk: float) -> tuple[float, float]:
    """The true quantile lies beyond either end with probability `risk` at most. Too few samples give an infinity."""
    ordered = [-math.inf, *sorted(samples), math.inf]
    below, above = (_surely_below(len(samples), side, risk) for side in (share, 1 - share))
    return ordered[below], ordered[-1 - above]


def is_faster(ratios: Sequence[float], risk: float) -> bool:
    """Whether the true median of these ratios, each a new time over an old one, is below 1."""
    return quantile_interval(ratios, 0.5, risk)[1] < 1
