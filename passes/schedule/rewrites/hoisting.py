"""On a GPU, moves to the start of the call what would otherwise end the kernel before it.

    w16 = cast(w)            w16 = cast(w)
    y = dot(x, w16)    ->    v16 = cast(v)
    v16 = cast(v)            y = dot(x, w16)
    z = dot(y, v16)          z = dot(y, v16)

Those are the operands that are maps of weights, such as a training step's casts, and what follows from integers alone,
such as the check of some labels. Side by side, they share a launch.
"""

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import GpuModel


def _of_integers(flow: Flow) -> dict[Ref, Stage]:
    """Those that are no larger than what they read. Checks keep their order, so that the same fault is reported."""
    types, made, results = flow.types(), {stage.name for stage in flow.stages}, flow.results()
    found, checks_are_first = dict[Ref, Stage](), True
    for stage in flow.stages:
        read = [load.tensor for load in stage.loads]
        is_early = read and all(name in found or (name not in made and types[name].dtype.is_integer) for name in read)
        is_free = checks_are_first if stage.name in flow.checks else stage.name not in results
        if (
            is_early
            and is_free
            and stage.name not in flow.bands
            and stage.type.cells <= max(types[x].cells for x in read)
        ):
            found[stage.name] = stage
        elif stage.name in flow.checks:
            checks_are_first = False
    return found


def with_preparations_first(flow: Flow) -> Flow:
    if not isinstance(flow.model, GpuModel) or flow.model.budget is not None:
        return flow
    fixed = flow.results() | flow.constants()
    operands = {load.tensor for stage in flow.stages if stage.reduce for load in stage.loads}
    maps = [
        stage
        for stage in flow.stages
        if stage.name in operands
        and not (stage.reduce or stage.name in fixed)
        and flow.weights.issuperset(load.tensor for load in stage.loads)
    ]
    moved = {stage.name: stage for stage in sorted(maps, key=lambda stage: stage.shape)} | _of_integers(flow)
    return flow.with_stages([*moved.values(), *(stage for stage in flow.stages if stage.name not in moved)])
