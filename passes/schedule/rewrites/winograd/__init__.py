"""Winograd's convolution: both operands are transformed tile by tile, multiplied point by point, and gathered back.

It only rewrites stages. Nothing later knows that there was a convolution.
"""

from dataclasses import replace

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.targets.description import Machine
from ocannlc.passes.common.stages import Stages
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites.winograd.cuts import cheapest_cuts
from ocannlc.passes.schedule.rewrites.winograd.transforms import Writer
from ocannlc.passes.schedule.rewrites.winograd.windows import correlation_in


def with_winograd(flow: Flow, machine: Machine) -> Flow:
    """Wherever the estimate is clearly in its favour."""
    constants, readers = flow.constants(), flow.readers()
    visible = {stage.name: stage for stage in flow.stages if not stage.reduce or len(readers[stage.name]) == 1}
    found = {stage.name: correlation_in(stage, visible) for stage in flow.stages if stage.name not in constants}
    chunks = {stage.loads[0].tensor for stage in flow.stages if found.get(stage.name) and len(stage.loads) == 1}
    stages, laid_out = Stages(flow.types(), flow.namer), set[Ref]()
    for stage in flow.stages:
        correlation = None if stage.name in chunks else found.get(stage.name)
        if correlation and (cuts := cheapest_cuts(correlation, machine, correlation.kernel.tensor in constants)):
            laid_out |= Writer(stages, stage, correlation, cuts).write()
        else:
            stages.made.append(stage)
    return replace(flow, laid_out=frozenset(laid_out)).with_stages(stages.made) if laid_out else flow
