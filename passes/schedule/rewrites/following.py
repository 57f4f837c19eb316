"""On a GPU, puts a stage right behind the one whose cells or rows it reads, since only neighbours can share a kernel.

    g = dot(d, w)                 g = dot(d, w)
    bias = sum(g[k0, i0])   ->    g16 = cast(g[i0, i1])
    g16 = cast(g[i0, i1])         bias = sum(g[k0, i0])

A stage moves only a short way, so that no tensor is held much longer.
"""

from ocannlc.formats.ir.affine import Stage
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import GpuModel

_FARTHEST = 16


def follows(stage: Stage, source: Stage) -> bool:
    """Whether it reads the source, and each of its cells needs only one row of that. A vector's rows are its cells."""
    loads, rows = [load for load in stage.loads if load.tensor == source.name], source.shape[:-1] or source.shape
    if not (loads and rows) or stage.scatters or (stage.dot and len({stage.varies[n] for n in stage.dot.operands}) > 1):
        return False
    subscripts = (index.sole_axis() for load in loads for index in load.index[: len(rows)] if index.terms)
    is_by_rows = all(axis and axis.name.is_result for axis in subscripts)
    return is_by_rows and stage.shape[: len(rows)] == rows


def with_rows_followed(flow: Flow) -> Flow:
    if not isinstance(flow.model, GpuModel) or flow.model.budget is not None:
        return flow
    stages, fixed = list(flow.stages), {*flow.bands, *flow.checks, *(update.tensor for update in flow.updates)}
    for place in range(1, len(stages)):
        if (source := stages[place - 1]).name in flow.bands:
            continue
        ahead = stages[place : place + _FARTHEST]
        for distance, stage in enumerate(ahead):
            is_ready = {load.tensor for load in stage.loads}.isdisjoint(other.name for other in ahead[:distance])
            if is_ready and stage.name not in fixed and follows(stage, source):
                stages.insert(place, stages.pop(place + distance))
                break
    return flow.with_stages(stages)
