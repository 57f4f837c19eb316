"""Settles each reduction's arithmetic before any schedule is chosen, so that no schedule can change it.

Sums are in f32 or wider. With `precision.compute: native`, a sum of products whose operands are both 16-bit data
uses the target's instructions for that type. From `dot(cast(a[k0], f32), cast(b[k0], f32), over=[64])` comes

    for f16:   cast(dot(a[k0], b[k0], over=[64]), f32)
    for bf16:  dot(pair(a[2*k0], a[2*k0 + 1]), pair(b[2*k0], b[2*k0 + 1]), over=[32], pairs=True)

`lower` has already cut a long sum into chunks. Only the chunks are products, so they are still added up in f32.
"""

from collections.abc import Mapping
from dataclasses import replace

from ocannlc.formats.ir.affine import MAX_STEPS, Apply, Body, Const, Dot, Load, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import Index, axes, axis
from ocannlc.formats.ir.indexing.symbolic import is_plural
from ocannlc.formats.ir.program import Shape, Types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.common.stages import with_replaced
from ocannlc.passes.common.windows import windowed_axes
from ocannlc.passes.schedule.dataflow import Flow

Twins = Mapping[Ref, Stage]
"""For an f32 stage that only widens and moves 16-bit data, the stage that moves them as they are."""


def _source_type(body: Body, number: int, twins: Twins) -> DType | None:
    """The narrow type whose values an f32 step merely passes on."""
    match body[number]:
        case Apply(DType.F32, "cast", (source,)) if body[source].dtype.is_narrow:
            return body[source].dtype
        case Load(tensor=tensor) if tensor in twins:
            return twins[tensor].dtype
        case Apply(DType.F32, "where", (_, *branches)):
            fills = [step.value for n in branches if isinstance(step := body[n], Const)]
            match list({_source_type(body, n, twins) for n in branches if not isinstance(body[n], Const)}):
                case [DType() as dtype] if all(map(dtype.holds, fills)):
                    return dtype
    return None


def _unwidened(builder: BodyBuilder, number: int, dtype: DType, twins: Twins) -> int:
    """A step whose `_source_type` is `dtype`, in that type."""
    match builder.steps[number]:
        case Const(value=value):
            return builder.const(dtype, value)
        case Load(_, tensor, index):
            return builder.add(Load(dtype, twins[tensor].name, index))
        case Apply(_, "where", (condition, *branches)):
            return builder.apply("where", condition, *(_unwidened(builder, n, dtype, twins) for n in branches))
        case step:
            assert isinstance(step, Apply)
            return step.operands[0]


def _paired_axis(dot: Dot) -> int | None:
    """The last axis that needs no padding, or else the longest. A limit could end between the two terms of a pair."""
    limited = dot.limit.index.names() if dot.limit else set()
    free = [n for n, extent in enumerate(dot.extents) if extent > 1 and REDUCED.axis(n) not in limited]
    even = [n for n in free if dot.extents[n] % 2 == 0]
    return even[-1] if even else max(free, key=dot.extents.__getitem__, default=None)


def _in_pairs(builder: BodyBuilder, dot: Dot, along: int, operands: list[int]) -> Dot:
    name, extent = REDUCED.axis(along), dot.extents[along]
    count, zero = -(-extent // 2), builder.const(DType.BF16, 0)

    def at(operand: int, term: Index) -> int:
        return builder.guarded([(term, extent)], builder.copy(tuple(builder.steps), {name: term}, root=operand), zero)

    terms = [axis(name, count) * 2 + half for half in (0, 1)]
    left, right = (builder.add(Apply(DType.U32, "pair", tuple(at(each, term) for term in terms))) for each in operands)
    extents = (*dot.extents[:along], count, *dot.extents[along + 1 :])
    # A span counts single terms, and only permits skipping.
    return replace(dot, operands=(left, right), extents=extents, pairs=True, span=None)


def _is_depthwise(stage: Stage, dot: Dot) -> bool:
    """Whether it has a window whose data no two cells share at a tap. Pairing them would cost more than it saves."""
    cells = {name for name, extent in stage.extents.items() if name.is_result and is_plural(extent)}
    is_unshared = any(cells <= stage.varies[operand] for operand in dot.operands)
    return is_unshared and not cells.isdisjoint(windowed_axes(stage))


def _native_product(stage: Stage, twins: Twins, cpu: Cpu) -> Stage:
    if not stage.dot:
        return stage
    dtype, other = (_source_type(stage.body, operand, twins) for operand in stage.dot.operands)
    if dtype is None or dtype is not other or not cpu.multiplies(dtype):
        return stage
    if dtype is DType.BF16 and _is_depthwise(stage, stage.dot):
        return _reading_twins(stage, twins)

    def native(builder: BodyBuilder, dot: Dot) -> int | None:
        left, right = (_unwidened(builder, operand, dtype, twins) for operand in dot.operands)
        if dtype is DType.F16:
            return builder.cast(builder.add(replace(dot, dtype=dtype, operands=(left, right))), dot.dtype)
        along = _paired_axis(dot)
        return None if along is None else builder.add(_in_pairs(builder, dot, along, [left, right]))

    return with_replaced(stage, Dot, native)


def _reading_twins(stage: Stage, twins: Twins) -> Stage:
    """Narrow data stays narrow in memory. That spares a GPU traffic, and shows what its tensor cores can take."""

    def widened(builder: BodyBuilder, load: Load) -> int | None:
        twin = twins.get(load.tensor)
        return builder.cast(builder.add(Load(twin.dtype, twin.name, load.index)), load.dtype) if twin else None

    return with_replaced(stage, Load, widened) if any(load.tensor in twins for load in stage.loads) else stage


def _whole_source(body: Body, shape: Shape, types: Types) -> Ref | None:
    """The tensor that a body only copies, which can be the twin itself. A window then finds its padding."""
    match body:
        case (Load(_, tensor, index),) if tensor in types and types[tensor].shape == shape:
            return tensor if index == axes(RESULT, shape) else None
    return None


def with_narrow(flow: Flow) -> Flow:
    """Every stage that can have a twin gets one. Those that nothing comes to read are dropped again."""
    target, twins, stages = flow.model.target, dict[Ref, Stage](), []
    if isinstance(target, Cpu) and not (target.multiplies(DType.F16) or target.multiplies(DType.BF16)):
        return flow
    types = flow.types()
    for stage in flow.stages:
        new = _native_product(stage, twins, target) if isinstance(target, Cpu) else _reading_twins(stage, twins)
        stages.append(new if len(new.body) <= MAX_STEPS else stage)
        if not stage.reduce and (dtype := _source_type(stage.body, len(stage.body) - 1, twins)):
            builder = BodyBuilder()
            body = builder.finish(_unwidened(builder, builder.copy(stage.body, {}), dtype, twins))
            if source := _whole_source(body, stage.shape, types):
                twins[stage.name] = Stage(source, stage.shape, body)
            else:
                twins[stage.name] = Stage(flow.namer(f"{stage.name}_{dtype}"), stage.shape, body)
                stages.append(twins[stage.name])
    return flow.with_stages(stages)
