"""Writes out a CPU's short reductions of guarded terms, such as a running total's. The bits stay the same.

    y = sum(where(7 - k0 <= i0 % 8, x[i0 + k0 - 7], 0.0), over=[8])    ->    a = where(7 <= i0 % 8, x[i0 - 7], 0.0)
                                                                             b = where(6 <= i0 % 8, a + x[i0 - 6], a)

In a tile of eight rows each guard is then a constant, and each row adds one term to the last row's total.
"""

from dataclasses import replace

from ocannlc.formats.ir.affine import MAX_STEPS, Apply, Const, Load, Reduce, Stage, Within
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.functions import ACCUMULATE, neutral
from ocannlc.formats.ir.indexing.axes import REDUCED, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.dataflow import MOST_CASES, Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.inlining import Inliner


def _is_short(stage: Stage) -> bool:
    reduce = stage.reduce
    if not isinstance(reduce, Reduce) or len(reduce.extents) > 1 or reduce.limit or reduce.span or reduce.lanes > 1:
        return False
    return not is_free(*reduce.extents) and reduce.extents[0] <= MOST_CASES


def _is_guarded_view(stage: Stage) -> bool:
    moves = (Load, Within, Const)
    chooses = all(isinstance(s, moves) or (isinstance(s, Apply) and s.function in ("and", "where")) for s in stage.body)
    return chooses and len(stage.loads) == 1


def _unrolled(stage: Stage) -> Stage:
    reduce, steps = stage.reduce, stage.body
    assert isinstance(reduce, Reduce)
    has_guards = any(isinstance(steps[n], Within) and REDUCED.axis(0) in stage.varies[n] for n in stage.term_steps)
    if not has_guards or reduce.extents[0] * len(stage.term_steps) + len(steps) > MAX_STEPS * 3 // 4:
        return stage
    start, body = Const(reduce.dtype, neutral(reduce.reduction, reduce.dtype)), BodyBuilder()

    def with_term(total: int, term: int, at: dict[AxisName, Index]) -> int:
        match steps[term]:
            case Apply(_, "where", (test, chosen, otherwise)) if steps[otherwise] == start:
                return body.apply("where", body.copy(steps, at, root=test), with_term(total, chosen, at), total)
        return body.apply(ACCUMULATE[reduce.reduction], total, body.copy(steps, at, root=term))

    total = body.const(reduce.dtype, start.value)
    for number in range(reduce.extents[0]):
        total = with_term(total, reduce.term, {REDUCED.axis(0): ZERO + number})
    last = body.copy(steps, {}, lambda _, step: total if isinstance(step, Reduce) else None)
    return replace(stage, body=body.finish(last))


def with_guarded_terms_unrolled(flow: Flow) -> Flow:
    """A view with guards becomes part of its readers first, if they are all such reductions."""
    if not isinstance(flow.model, CpuModel):
        return flow
    short, readers = {stage.name for stage in flow.stages if _is_short(stage)}, flow.readers()
    views: dict[Ref, Stage] = {}
    for stage in reversed(flow.stages):
        if _is_guarded_view(stage) and all(name in short or name in views for name in readers[stage.name]):
            views[stage.name] = stage

    def rewritten(stage: Stage) -> Stage:
        inliner = Inliner(stage)
        for name, view in views.items():
            if name in inliner.loads and inliner.can_take(view):
                inliner.take(view)
        return _unrolled(inliner.recorded_in(flow))

    return flow.with_stages(rewritten(stage) if stage.name in short else stage for stage in flow.stages)
