"""Compares what two programs' calls do to their weights. A loss can hide a wrong update for many steps."""

from collections.abc import Iterable, Mapping

import numpy as np

from ocannlc.check.tolerances import Limit
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.program import AnyEntry, Program

# The share of a change that may be wrong. Adam turns a gradient that is all rounding into a whole step either way.
WIDE_SHARE, NARROW_SHARE = 0.02, 0.25
# Of the largest change in a weight of the same kind, because a whole gradient may cancel to nothing but rounding.
_OF_LARGEST = 0.005
_ROUNDOFF = 2.0**-22

State = dict[Weight, Array]


def state_of(program: Program, entries: Iterable[AnyEntry]) -> State:
    """The weights that these entries update."""
    updated = {update.weight for entry in entries for update in entry.updates}
    return {weight: program.read_weight(weight) for weight in program.declared_weights if weight.tensor in updated}


def _size(values: Array) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)]))


def update_problem(before: State, got: State, wanted: State, share: float) -> str | None:
    """The states list the same weights in the same order. Integers must be equal, and with no `share` so must all."""
    changes: dict[Weight, float] = {}
    largest = {True: 0.0, False: 0.0}
    with np.errstate(all="ignore"):
        for (weight, old), new in zip(before.items(), wanted.values(), strict=True):
            if weight.dtype.is_float and share:
                changes[weight] = _size(new.astype(np.float64) - old.astype(np.float64))
                # Scalars are counters and scales, whose changes say nothing of the others'.
                largest[weight.trainable] = max(largest[weight.trainable], changes[weight] * bool(weight.shape))
        for weight, ours, theirs in zip(before, got.values(), wanted.values(), strict=True):
            ours, theirs, slack = ours.astype(np.float64), theirs.astype(np.float64), 0.0
            if weight in changes:
                slack = share * changes[weight] + _OF_LARGEST * largest[weight.trainable] + _ROUNDOFF * _size(theirs)
            if (error := _size(ours - theirs)) > slack or not np.array_equal(np.isfinite(ours), np.isfinite(theirs)):
                name = weight.name or weight.tensor
                return f"the update of {name} is off by {error:.3g} in norm, and may be by {slack:.3g}"
    return None


def share_for(limits: Mapping[str, Limit]) -> float:
    return WIDE_SHARE if all(limit.precision == "f32" for limit in limits.values()) else NARROW_SHARE
