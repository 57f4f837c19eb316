"""Finds a softmax by its arithmetic, and moves its division behind the product that reads it.

    p = e[i0, i1] * r[i0]                ->    small = v[i0, i1] / room
    y = dot(p[i0, k0], v[k0, i1])              y = dot(e[i0, k0], small[k0, i1]) * (r[i0] * room)

No power is above 1, and `room` is a power of two above the length, so the sum cannot overflow. It needs
numerics.reorder. Short rows of a fixed length gain little, and are left as they are unless a GPU takes them in bands.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod

from ocannlc.formats.ir.affine import MAX_STEPS, Apply, Const, Dot, Load, Reduce, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, axis, named, names_in
from ocannlc.formats.ir.indexing.symbolic import Count, is_free
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import with_replaced
from ocannlc.passes.schedule.dataflow import SHORT_ATTENTION, Flow, unwidened
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.rewrites.attention import readers_of_scores

_ADDED_STEPS = 20
_EXPONENT_BITS = 0x7F800000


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


def _factors(
    weight: Load, stages: Mapping[Ref, Stage], short: int = 0, *, rounded: bool = False
) -> tuple[Load, Load] | None:
    """If this loads a softmax whose rows are not `short`: the loads of its power and of its row's inverse sum."""
    rounding = [Apply(weight.dtype, "cast", (2,))] if rounded else []
    match (softmax := _source(weight, stages)) and softmax.body:
        case (Load() as power, Load() as inverse, Apply(_, "mul"), *rest) if rest == rounding:
            powers, inverses = _source(power, stages), _source(inverse, stages)
        case _:
            return None
    match powers and powers.body[-1], inverses and inverses.body:
        case Apply(_, "exp", (difference,)), (Const(value=1), Load(), Apply(_, "div", (0, 1))):
            assert powers
            found = score_below_peak(powers, difference, stages)
        case _:
            return None
    if not found:
        return None
    if not (is_free(length := stages[found[0].tensor].shape[found[1]]) or length > short):
        return None
    return power.at(named(RESULT, weight.index)), inverse.at(named(RESULT, weight.index))


def _room(body: BodyBuilder, terms: Count | float) -> int:
    """The least power of two above the number of terms."""
    bits = body.add(Apply(DType.I32, "bitcast", (body.const(DType.F32, terms),)))
    exponent = body.apply("and", bits, body.const(DType.I32, _EXPONENT_BITS))
    return body.apply("mul", body.add(Apply(DType.F32, "bitcast", (exponent,))), body.const(DType.F32, 2))


def _divided_by_room(name: Ref, tensor: Ref, shape: Shape, terms: Count | float, dtype: DType = DType.F32) -> Stage:
    body = BodyBuilder()
    share = body.apply("div", body.const(DType.F32, 1), _room(body, terms))
    small = body.apply("mul", body.add(Load(DType.F32, tensor, axes(RESULT, shape))), share)
    return Stage(name, shape, body.finish(body.cast(small, dtype)))


def _with_rounded_powers(flow: Flow) -> Flow:
    """A GPU's band then needs a row's sum only at its end, which saves a pass over the keys.

    The power is rounded to 16 bits in place of the weight, with the same relative error.
    """
    stages, sinks, rewritten = {stage.name: stage for stage in flow.stages}, readers_of_scores(flow), list[Stage]()

    def scaled(body: BodyBuilder, dot: Dot) -> int | None:
        for side, operand in enumerate(dot.operands):
            match body.steps[operand]:
                case Apply(_, "cast", (source,)) if isinstance(weights := body.steps[source], Load):
                    factors = _factors(weights, stages, rounded=True) if weights.dtype.size == 2 else None
                case _:
                    continue
            if factors and all(name.is_result for name in names_in(factors[1].index)):
                # Sums of f16 cannot overflow, and its small powers need all of its range.
                (power, inverse), terms = factors, 0.5 if weights.dtype is DType.F16 else prod(dot.extents)
                name, shape = flow.namer(f"{power.tensor}_{weights.dtype}"), stages[power.tensor].shape
                rewritten.append(_divided_by_room(name, power.tensor, shape, terms, weights.dtype))
                small, values = (
                    body.cast(body.add(Load(weights.dtype, name, power.index)), DType.F32),
                    dot.operands[1 - side],
                )
                total = body.add(replace(dot, operands=(values, small) if side else (small, values)))
                return body.apply("mul", total, body.apply("mul", body.add(inverse), _room(body, terms)))
        return None

    for stage in flow.stages:
        is_open = stage.name in sinks and stage.dot and stage.dot.dtype is DType.F32 and not stage.limit
        if (
            is_open
            and len(stage.body) <= MAX_STEPS - _ADDED_STEPS
            and any(_factors(x, stages, rounded=True) for x in stage.loads)
        ):
            stage = with_replaced(stage, Dot, scaled)
        rewritten.append(stage)
    return flow.with_stages(rewritten)


def with_scaling_last(flow: Flow) -> Flow:
    if not flow.model.reorder:
        return flow
    flow = _with_rounded_powers(flow) if isinstance(flow.model, GpuModel) else flow
    stages, types, rewritten = {stage.name: stage for stage in flow.stages}, flow.types(), list[Stage]()

    in_bands = readers_of_scores(flow) if isinstance(flow.model, GpuModel) else set()

    def scaled(short: int, body: BodyBuilder, dot: Dot) -> int | None:
        for side in (0, 1):
            weights, values = (body.steps[dot.operands[n]] for n in (side, 1 - side))
            factors = _factors(weights, stages, short) if isinstance(weights, Load) else None
            if factors and isinstance(values, Load) and all(name.is_result for name in names_in(factors[1].index)):
                name, terms = flow.namer(f"{values.tensor}_small"), prod(dot.extents)
                rewritten.append(_divided_by_room(name, values.tensor, types[values.tensor].shape, terms))
                power, inverse, small = map(body.add, (*factors, replace(values, tensor=name)))
                total = body.add(replace(dot, operands=(small, power) if side else (power, small)))
                result = body.apply("mul", total, body.apply("mul", inverse, _room(body, terms)))
                # With no terms, the inverse is infinite.
                return body.guarded([(ZERO, extent) for extent in dot.extents], result, total)
            if factors and isinstance(values, Load) and names_in(factors[1].index) <= names_in(values.index):
                # The gradient of the values sums over the rows. No inverse is above 1, so their operand can take it.
                power, inverse = map(body.add, factors)
                smaller = body.apply("mul", dot.operands[1 - side], inverse)
                return body.add(replace(dot, operands=(smaller, power) if side else (power, smaller)))
        return None

    for stage in flow.stages:
        is_open = stage.dot and stage.dot.dtype is DType.F32 and not stage.limit
        short, has_room = 0 if stage.name in in_bands else SHORT_ATTENTION, len(stage.body) <= MAX_STEPS - _ADDED_STEPS
        if is_open and has_room and any(_factors(x, stages, short) for x in stage.loads):
            stage = with_replaced(stage, Dot, partial(scaled, short))
        rewritten.append(stage)
    return flow.with_stages(rewritten)
