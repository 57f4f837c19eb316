"""Gives every NaN that leaves a program the same bits.

Which sign and payload arithmetic gives a NaN depends on the architecture, and on an order of operands that LLVM is
free to choose. No function lets them affect a number, so it is enough to replace them in the results.
It applies where numerics.reorder is false.

    y = a * b    ->    y = where(a * b != a * b, nan, a * b)
"""

import math
from dataclasses import replace

from ocannlc.formats.ir.affine import MAX_STEPS, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.passes.schedule.dataflow import Flow, copy_of

_ADDED_STEPS = 4


def _replacing_nans(stage: Stage) -> Stage:
    builder = BodyBuilder()
    value = builder.copy(stage.body, {})
    wide = builder.cast(value, stage.dtype.widened)
    result = builder.apply("where", builder.apply("ne", wide, wide), builder.const(stage.dtype, math.nan), value)
    return replace(stage, body=builder.finish(result))


def with_one_nan(flow: Flow) -> Flow:
    """A scatter onto a weight is left as it is, or it would have to visit every cell."""
    if flow.model.reorder:
        return flow
    updates, results = {update.tensor for update in flow.updates}, flow.results()
    stages: list[Stage] = []
    for stage in flow.stages:
        if stage.name not in results or not stage.dtype.is_float or (stage.scatters and stage.name in updates):
            stages.append(stage)
            continue
        if stage.scatters or len(stage.body) + _ADDED_STEPS > MAX_STEPS:
            stages.append(replace(stage, name=flow.namer(f"{stage.name}_raw")))
            stage = copy_of(stages[-1].name, stage.type, stage.name)
        stages.append(_replacing_nans(stage))
    return flow.with_stages(stages)
