"""Gives every NaN that leaves a program the same bits.

Which sign and payload arithmetic gives a NaN depends on the architecture, and on an order of operands that LLVM is
free to choose. No function lets them affect a number, so it is enough to replace them in the results.
"""

import math
from dataclasses import replace

from ocannlc.formats.ir.affine import MAX_STEPS, Load, Stage
from ocannlc.formats.ir.axes import RESULT
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.index import axes
from ocannlc.passes.schedule.dataflow import Flow

_ADDED_STEPS = 4


def _replacing_nans(stage: Stage) -> Stage:
    builder = BodyBuilder()
    value = builder.copy(stage.body, {})
    wide = builder.cast(value, stage.dtype.widened)
    result = builder.apply("where", builder.apply("ne", wide, wide), builder.const(stage.dtype, math.nan), value)
    return replace(stage, body=builder.finish(result))


def with_one_nan(flow: Flow) -> Flow:
    """A scatter onto a weight is left as it is, or it would have to visit every cell."""
    updates, results = {update.tensor for update in flow.updates}, flow.results()
    stages: list[Stage] = []
    for stage in flow.stages:
        if stage.name not in results or not stage.dtype.is_float or (stage.scatters and stage.name in updates):
            stages.append(stage)
            continue
        if stage.scatters or len(stage.body) + _ADDED_STEPS > MAX_STEPS:
            stages.append(replace(stage, name=flow.namer(f"{stage.name}_raw")))
            stage = replace(stage, body=(Load(stage.dtype, stages[-1].name, axes(RESULT, stage.shape)),))
        stages.append(_replacing_nans(stage))
    return flow.with_stages(stages)
