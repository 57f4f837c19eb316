"""Decodes integer weights in the loops that read them. As a stage of its own, the f32 copy would be kept for good.

w = cast(codes[i0, i1], f32) * scale[i0]    ->    y = dot(x[k0], cast(codes[i0, k0], f32) * scale[i0])
y = dot(x[k0], w[i0, k0])
"""

from ocannlc.formats.ir.affine import MAX_STEPS, Stage
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.words import FEWEST_DECODED
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites.inlining import Inliner


def with_weights_decoded(flow: Flow) -> Flow:
    types, constants = flow.types(), flow.constants()

    def expands(stage: Stage) -> bool:
        if stage.reduce or not stage.dtype.is_float or stage.name not in constants or stage.name in flow.laid_out:
            return False
        sources = [types[load.tensor] for load in stage.loads]
        codes = max(sources, key=lambda source: source.bytes, default=stage.type)
        is_dense = (
            codes.dtype.is_integer or codes.dtype.size == 1
        ) and 2 * codes.bytes <= stage.type.bytes <= 16 * codes.bytes
        return is_dense and stage.type.cells >= FEWEST_DECODED

    decoders, stages = dict[Ref, Stage](), []
    for stage in flow.stages:
        if read := [decoders[name] for name in dict.fromkeys(x.tensor for x in stage.loads) if name in decoders]:
            inliner = Inliner(stage)
            for decoder in (decoder for decoder in read if inliner.can_take(decoder, MAX_STEPS)):
                inliner.take(decoder)
            stage = inliner.recorded_in(flow)
        stages.append(stage)
        if expands(stage):
            decoders[stage.name] = stage
    return flow.with_stages(stages) if decoders else flow
