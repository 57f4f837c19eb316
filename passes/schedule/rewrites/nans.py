"""Gives every NaN that leaves a program the same bits.

Which sign and payload arithmetic gives a NaN depends on the architecture, and on an order of operands that LLVM is
free to choose. No function lets them affect a number, so it is enough to replace them in the results.
"""

import math
from dataclasses import replace

from ocannlc.formats.codec.records import Namer
from ocannlc.formats.ir.affine import MAX_STEPS, Affine, Entry, Load, Stage
from ocannlc.formats.ir.axes import RESULT
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.index import axes
from ocannlc.formats.ir.program import leaf_types

_ADDED_STEPS = 4


def _replacing_nans(stage: Stage) -> Stage:
    builder = BodyBuilder()
    value = builder.copy(stage.body, {})
    wide = builder.cast(value, stage.dtype.widened)
    result = builder.apply("where", builder.apply("ne", wide, wide), builder.const(stage.dtype, math.nan), value)
    return replace(stage, body=builder.finish(result))


def _entry(program: Affine, entry: Entry) -> Entry:
    """A scatter onto a weight is left as it is, or it would have to visit every cell."""
    fresh = Namer([*leaf_types(program.weights, entry.inputs), *(stage.name for stage in entry.stages)])
    updates, results = {update.tensor for update in entry.updates}, set(entry.results)
    stages: list[Stage] = []
    for stage in entry.stages:
        if stage.name not in results or not stage.dtype.is_float or (stage.scatters and stage.name in updates):
            stages.append(stage)
            continue
        if stage.scatters or len(stage.body) + _ADDED_STEPS > MAX_STEPS:
            stages.append(replace(stage, name=fresh(f"{stage.name}_raw")))
            stage = replace(stage, body=(Load(stage.dtype, stages[-1].name, axes(RESULT, stage.shape)),))
        stages.append(_replacing_nans(stage))
    return replace(entry, stages=tuple(stages))


def with_one_nan(program: Affine) -> Affine:
    return replace(program, entries=tuple(_entry(program, entry) for entry in program.entries))
