"""Whether an engine computes what PyTorch does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.linalg import norm

from ocannlc.check.comparison import Tolerance, mismatch
from ocannlc.check.tolerances import default_tolerance
from race.workloads import Arrays, Workload

CHECKED_STEPS = 4
MOST_ERROR = 1e-4


class RunnerError(Exception):
    """An engine failed, or is wrong."""


@dataclass(frozen=True)
class Step:
    call: Callable[[], Any]
    # Copies of the parameters under PyTorch's names, where the engine has them so.
    weights: Callable[[], Arrays] = dict


def first_results(step: Step, training: bool) -> tuple[np.ndarray, Arrays, Arrays]:
    """The output or the first losses, the parameters before them, and what was added to each."""
    if not training:
        return np.array(step.call()), {}, {}
    before = step.weights()
    losses = np.array([np.array(step.call()) for _ in range(CHECKED_STEPS)]).reshape(CHECKED_STEPS)
    return losses, before, {name: after - before[name] for name, after in step.weights().items()}


def checked_error(step: Step, workload: Workload, bf16: bool = False) -> float:
    """The norm of the difference over that of PyTorch's result. Every comparison fails on a NaN."""
    wanted = workload.read("wanted")["result"]
    result, before, moves = first_results(step, bool(workload.rate))
    error = float(norm(result.reshape(wanted.shape) - wanted) / norm(wanted))
    tolerance = default_tolerance(["bf16"], native=["bf16"]) if bf16 else Tolerance(rms=MOST_ERROR)
    if problem := mismatch("its result", result.reshape(wanted.shape), wanted, tolerance):
        raise RunnerError(f"it differs from PyTorch's: {problem}")
    # A few steps lower a loss by less than bf16 rounds it, so there only the parameters show them.
    if workload.rate and not bf16 and not abs((result[0] - result[-1]) / (wanted[0] - wanted[-1]) - 1) < 0.01:
        raise RunnerError("its loss does not fall as PyTorch's does")
    for name, move in workload.read("moves").items() if moves else ():
        rounding = 1e-7 * (norm(before[name]) + 1)
        if not norm(moves[name] - move) <= (0.25 if bf16 else 0.03) * norm(move) + rounding:
            raise RunnerError(f"{name} does not move as in PyTorch")
    return error
