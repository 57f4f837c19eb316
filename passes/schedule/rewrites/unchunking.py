"""Makes the sums over a GPU's long attention whole again. `lower` has cut them, and `stream-attention` cuts them anew.

y_chunks[i0, i1] = sum(p[i1, 1024*i0 + k0], over=[1024])    ->    y[i0] = sum(p[i0, k0], over=[4096])
y[i0] = sum(y_chunks[k0, i0], over=[4])
"""

from collections.abc import Mapping
from dataclasses import replace

from ocannlc.formats.ir.affine import Apply, Dot, Load, Reduce, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.functions import ACCUMULATE
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, axes, axis, named
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.rewrites.attention import readers_of_scores
from ocannlc.passes.schedule.rewrites.splitting import with_loops

_TERM = REDUCED.axis(0)


def _plain(stage: Stage | None) -> Reduce | Dot | None:
    """Its reduction, if that has one axis, and nothing follows it."""
    last = stage.body[-1] if stage else None
    return last if isinstance(last, Reduce | Dot) and len(last.extents) == 1 and not last.limit else None


def _over(stage: Stage, count: int, start: int = 0) -> Stage:
    return with_loops(stage, REDUCED, (count,), {_TERM: axis(_TERM, count) + start})


def _of_chunks(join: Stage, chunked: Mapping[Ref, Stage]) -> Stage | None:
    load, *rest = join.body
    if not isinstance(load, Load) or len(rest) > 1 or not (inner := _plain(chunks := chunked.get(load.tensor))):
        return None
    assert chunks
    count, cell = chunks.shape[0], axes(RESULT, join.shape)
    is_total = rest == [Reduce(inner.dtype, inner.reduction, 0, (count,))] if count > 1 else not rest
    if not is_total or load.index != (axis(_TERM, count), *cell):
        return None
    term, body = axis(_TERM, count * (length := inner.extents[0])), BodyBuilder()
    places = named(RESULT, (term // length if count > 1 else ZERO, *cell)) | {_TERM: term % length}
    whole = (*chunks.body[:-1], replace(inner, extents=(count * length,)))
    return Stage(join.name, join.shape, body.finish(body.copy(whole, places)))


def _of_halves(join: Stage, whole: Mapping[Ref, Stage]) -> Stage | None:
    """The even chunks' total, and that of a shorter last one."""
    match join.body:
        case Load(_, one, index), Load(_, other, same), Apply(_, function, (0, 1)) if index == same:
            first, second = _plain(whole.get(one)), _plain(whole.get(other))
            if first and second and function == ACCUMULATE[first.reduction] and index == axes(RESULT, join.shape):
                both = _over(whole[one], first.extents[0] + second.extents[0])
                goes_on = _over(both, second.extents[0], first.extents[0]).body == whole[other].body
                return replace(both, name=join.name) if goes_on else None
    return None


def with_sums_over_scores_whole(flow: Flow) -> Flow:
    if not (isinstance(flow.model, GpuModel) and flow.model.reorder):
        return flow
    sinks, whole = readers_of_scores(flow), dict[Ref, Stage]()
    chunked = {stage.name: stage for stage in flow.stages if stage.name in sinks and stage.shape}
    for stage in flow.stages:
        if joined := _of_chunks(stage, chunked) or _of_halves(stage, whole):
            whole[stage.name] = joined
    return flow.with_stages(whole.get(stage.name, stage) for stage in flow.stages)
