"""Compares what two programs' calls do to their weights. A loss can hide a wrong update for many steps.

A training step is judged by each weight's change as a whole, and not cell by cell: one `relu` whose input rounds to the
other side of zero changes a whole row of a gradient.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ocannlc.check.comparison import Tolerance, mismatch
from ocannlc.check.optimizers import MEAN
from ocannlc.formats.ir.program import TRAINING_PREFIX, Weight
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.program import AnyEntry, Program

# The share of a change that may be wrong, and the share of the largest change of its kind that may be rounding.
_WIDE_SHARES, _NARROW_SHARES = (0.02, 1e-4), (0.25, 0.02)
# Two units in the last place of an f32 weight.
_ROUNDOFF = 2.0**-22

State = dict[Weight, Array]


def state_of(program: Program, entries: Iterable[AnyEntry]) -> State:
    """The weights that these entries update."""
    updated = {update.weight for entry in entries for update in entry.updates}
    return {weight: program.read_weight(weight) for weight in program.declared_weights if weight.tensor in updated}


def _rms(values: Array) -> float:
    finite = values[np.isfinite(values)].astype(np.float64)
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def _kind(weight: Weight) -> str:
    """Weights of one kind have comparable changes: all parameters, all of Adam's means, and so on."""
    name = weight.name or ""
    return "parameter" if weight.trainable else name.split(".")[1] if name.startswith(TRAINING_PREFIX) else name


def _shares(tolerance: Tolerance) -> tuple[float, float]:
    return _NARROW_SHARES if tolerance.is_narrow else _WIDE_SHARES


def cells_with_a_gradient(state: State, tolerance: Tolerance) -> dict[str, Array]:
    """For each parameter under Adam, the cells whose gradient is more than rounding. Adam steps as far for any."""
    means = {w.name.removeprefix(MEAN): mean for w, mean in state.items() if w.name and MEAN in w.name}
    noise = _shares(tolerance)[1] * max(map(_rms, means.values()), default=0)
    return {name: (np.abs(mean) > noise) | (mean == 0) for name, mean in means.items()}


def _step_problem(before: State, got: State, wanted: State, tolerance: Tolerance) -> str | None:
    share, noise_share = _shares(tolerance)
    changes = [new.astype(np.float64) - old for old, new in zip(before.values(), wanted.values(), strict=True)]
    largest: dict[str, float] = defaultdict(float)
    for weight, change in zip(before, changes, strict=True):
        # Scalars are mostly counters and scales, whose changes say nothing of the others'.
        if weight.shape:
            largest[_kind(weight)] = max(largest[_kind(weight)], _rms(change))
    meaningful = cells_with_a_gradient(wanted, tolerance)
    for weight, change, ours, theirs in zip(before, changes, got.values(), wanted.values(), strict=True):
        cells, allowed = meaningful.get(str(weight.name), np.True_), 0.0
        if weight.dtype.is_float:
            allowed = share * _rms(change[cells]) + noise_share * largest[_kind(weight)] + _ROUNDOFF * _rms(theirs)
        error = _rms((ours.astype(np.float64) - theirs)[cells])
        if error > allowed or not np.array_equal(np.isfinite(ours), np.isfinite(theirs)):
            return f"the update of {weight.name} is off by {error:.3g} (root mean square), and may be by {allowed:.3g}"
    return None


def update_problem(before: State, got: State, wanted: State, tolerance: Tolerance) -> str | None:
    """The states list the same weights in the same order. State that is not trained is compared as an output is."""
    if tolerance.rtol and any(weight.trainable for weight in before):
        with np.errstate(all="ignore"):
            return _step_problem(before, got, wanted, tolerance)
    pairs = zip(before, got.values(), wanted.values(), strict=True)
    problems = (mismatch(f"the update of {weight.name}", ours, theirs, tolerance) for weight, ours, theirs in pairs)
    return next(filter(None, problems), None)
