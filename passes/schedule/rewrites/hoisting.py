"""On a GPU, moves the operands that are maps of weights, such as a training step's casts, to the start of the call.

    w16 = cast(w)            w16 = cast(w)
    y = dot(x, w16)    ->    v16 = cast(v)
    v16 = cast(v)            y = dot(x, w16)
    z = dot(y, v16)          z = dot(y, v16)

Left where they are, each would end the kernel before it. Side by side, those of one shape share a launch.
"""

from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import GpuModel


def with_weight_maps_first(flow: Flow) -> Flow:
    if not isinstance(flow.model, GpuModel) or flow.model.budget is not None:
        return flow
    fixed = flow.results() | flow.constants()
    operands = {load.tensor for stage in flow.stages if stage.reduce for load in stage.loads}
    moved = {
        stage.name: stage
        for stage in flow.stages
        if stage.name in operands
        and not (stage.reduce or stage.name in fixed)
        and flow.weights.issuperset(load.tensor for load in stage.loads)
    }
    rest = (stage for stage in flow.stages if stage.name not in moved)
    return flow.with_stages([*sorted(moved.values(), key=lambda stage: stage.shape), *rest])
