"""Finds a softmax by its arithmetic, and moves its division behind the product that reads it.

    p = e[i0, i1] * r[i0]                ->    y = dot(e[i0, k0], v[k0, i1]) * r[i0]
    y = dot(p[i0, k0], v[k0, i1])

No power is above 1, so the sum stays within the length times the largest value. It needs a CPU and numerics.reorder.
Short rows of a fixed length are left as they are: they gain little, and their lock files stay valid.
"""

from collections.abc import Mapping
from dataclasses import replace

from ocannlc.formats.ir.affine import MAX_STEPS, Apply, Const, Dot, Load, Reduce, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis, named, names_in
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import with_replaced
from ocannlc.passes.schedule.dataflow import SHORT_ATTENTION, Flow, unwidened
from ocannlc.passes.schedule.model import CpuModel

_ADDED_STEPS = 8


def _source(load: Load, stages: Mapping[Ref, Stage]) -> Stage | None:
    """The stage that a load reads, if it never reads past that."""
    stage = stages.get(load.tensor)
    return stage if stage and all(map(Index.is_within, load.index, stage.shape)) else None


def score_below_peak(stage: Stage, difference: int, stages: Mapping[Ref, Stage]) -> tuple[Load, int] | None:
    """If this step is a score less the greatest of its row: the score's load, and its dimension along the row."""
    step = stage.body[difference]
    if not (isinstance(step, Apply) and step.function == "sub"):
        return None
    score, peak = (stage.body[unwidened(stage, operand)] for operand in step.operands)
    if not (isinstance(score, Load) and isinstance(peak, Load)):
        return None
    scores, greatest = _source(score, stages), stages.get(peak.tensor)
    if not (scores and greatest):
        return None
    last = greatest.body[-1]
    if not (isinstance(last, Reduce) and last.reduction == "max" and len(last.extents) == 1 and not last.limit):
        return None
    term = greatest.body[unwidened(greatest, last.term)]
    if not isinstance(term, Load) or term.tensor != score.tensor:
        return None
    keys = [n for n, index in enumerate(term.at(named(RESULT, peak.index)).index) if index != score.index[n]]
    if len(keys) != 1 or term.index[keys[0]] != axis(REDUCED.axis(0), scores.shape[keys[0]]):
        return None
    return score, keys[0]


def _factors(weight: Load, stages: Mapping[Ref, Stage]) -> tuple[Load, Load] | None:
    """If this loads a long softmax: the loads of its power and of the inverse of its row's sum."""
    match (softmax := _source(weight, stages)) and softmax.body:
        case (Load() as power, Load() as inverse, Apply(_, "mul")):
            powers, inverses = _source(power, stages), _source(inverse, stages)
        case _:
            return None
    match powers and powers.body[-1], inverses and inverses.body:
        case Apply(_, "exp", (difference,)), (Const(value=1), Load(), Apply(_, "div", (0, 1))):
            assert powers
            found = score_below_peak(powers, difference, stages)
        case _:
            return None
    if not found or not (is_free(length := stages[found[0].tensor].shape[found[1]]) or length > SHORT_ATTENTION):
        return None
    return power.at(named(RESULT, weight.index)), inverse.at(named(RESULT, weight.index))


def with_scaling_last(flow: Flow) -> Flow:
    if not (isinstance(flow.model, CpuModel) and flow.model.reorder):
        return flow
    stages = {stage.name: stage for stage in flow.stages}

    def scaled(body: BodyBuilder, dot: Dot) -> int | None:
        for side, operand in enumerate(dot.operands):
            factors = _factors(step, stages) if isinstance(step := body.steps[operand], Load) else None
            if factors and all(name.is_result for name in names_in(factors[1].index)):
                power, inverse = map(body.add, factors)
                total = body.add(replace(dot, operands=(dot.operands[0], power) if side else (power, dot.operands[1])))
                # With no terms, the inverse is infinite.
                some_terms = [(ZERO, extent) for extent in dot.extents]
                return body.guarded(some_terms, body.apply("mul", total, inverse), total)
        return None

    def rewritten(stage: Stage) -> Stage:
        is_open = stage.dot and not stage.limit and len(stage.body) <= MAX_STEPS - _ADDED_STEPS
        return with_replaced(stage, Dot, scaled) if is_open and any(_factors(x, stages) for x in stage.loads) else stage

    return flow.with_stages(map(rewritten, flow.stages))
