"""Winograd's convolution: both operands are transformed tile by tile, multiplied point by point, and gathered back.

The search sees only ordinary stages. Afterwards, `guards` and `placement` add what keeps each cell to its own window.
"""

from dataclasses import replace

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.targets.description import Machine
from ocannlc.passes.common.stages import Stages
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites.winograd.cuts import cheapest_cuts
from ocannlc.passes.schedule.rewrites.winograd.transforms import Convolution, Writer
from ocannlc.passes.schedule.rewrites.winograd.windows import correlation_in


def with_winograd(flow: Flow, machine: Machine) -> Flow:
    """Wherever the estimate is clearly in its favour."""
    constants, readers = flow.constants(), flow.readers()
    visible = {stage.name: stage for stage in flow.stages if not stage.reduce or len(readers[stage.name]) == 1}
    found = {stage.name: correlation_in(stage, visible) for stage in flow.stages if stage.name not in constants}
    chunks = {stage.loads[0].tensor for stage in flow.stages if found.get(stage.name) and len(stage.loads) == 1}
    stages, laid_out = Stages(flow.types(), flow.namer), set[Ref]()
    definitions, convolutions = dict[Ref, Stage](), list[Convolution]()
    for stage in flow.stages:
        correlation = None if stage.name in chunks else found.get(stage.name)
        if correlation and (cuts := cheapest_cuts(correlation, machine, correlation.kernel.tensor in constants)):
            writer = Writer(stages, stage, correlation, cuts)
            convolutions.append(writer.write(definitions))
            laid_out.update(tensor.name for tensor in writer.laid_out)
        else:
            stages.made.append(stage)
    if not convolutions:
        return flow
    definitions.update((stage.name, stage) for stage in stages.made)
    return replace(flow, laid_out=frozenset(laid_out), convolutions=tuple(convolutions)).with_stages(stages.made)
