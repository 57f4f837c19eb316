"""Finds quantized tensors: those whose cells are `(codes - zero) * scale`, however many stages say so."""

from collections.abc import Mapping, Sequence

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Apply, Body, Const, IndexValue, Load, Stage, Step, indices
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, named
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.dataflow import Flow, is_inside

BYTES = (DType.U8, DType.I8)
# Chains of views are followed only so far, which keeps this linear in the graph.
_MOST_STEPS, _LARGEST_INDEX = 32, 32


@frozen
class Coded:
    """Three expressions of the same axes. `zero` is an i32 that the codes' type holds, and `scale` is an f32."""

    codes: Body
    zero: Body
    scale: Body | None = None

    @property
    def is_signed(self) -> bool:
        return self.codes[-1].dtype.is_signed

    @property
    def part(self) -> str | None:
        """`nibble` or `byte`, if the codes are such parts of words."""
        return last.function if isinstance(last := self.codes[-1], Apply) else None

    def at(self, values: Mapping[AxisName, Index]) -> "Coded":
        return Coded(moved(self.codes, values), moved(self.zero, values), self.scale and moved(self.scale, values))

    def read_by(self, load: Load) -> "Coded":
        return self.at(named(RESULT, load.index))

    def value(self, builder: BodyBuilder, code: int) -> int:
        """The f32 that a code stands for."""
        centred = builder.cast(code, DType.I32)
        if number_in(self.zero) != 0:
            centred = builder.apply("sub", centred, builder.copy(self.zero, {}))
        steps = builder.cast(centred, DType.F32)
        return builder.apply("mul", steps, builder.copy(self.scale, {})) if self.scale else steps


def moved(body: Body, values: Mapping[AxisName, Index]) -> Body:
    builder = BodyBuilder()
    return builder.finish(builder.copy(body, values))


def part_of(body: Sequence[Step], number: int) -> Body:
    builder = BodyBuilder()
    return builder.finish(builder.copy(body, {}, root=number))


def number_in(body: Body, number: int = -1) -> int | None:
    """The value of an integer step, if it is the same everywhere and in every call."""
    match body[number]:
        case Const(value=int(value)) | IndexValue(Index((), int(value))):
            return value
        case Apply(dtype, "cast", (source,)) if dtype.is_integer and (inner := number_in(body, source)) is not None:
            return int(dtype.convert(inner))
    return None


def _is_code(step: Step) -> bool:
    return step.function in ("nibble", "byte") if isinstance(step, Apply) else step.dtype in BYTES


def _widened_code(body: Body, number: int) -> Body | None:
    match body[number]:
        case Apply(DType.I32 | DType.F32, "cast", (source,)) if _is_code(body[source]):
            return part_of(body, source)
    return None


def _fits(body: Body, zero: int, codes: Body) -> bool:
    """Whether a zero point is a value of the codes' kind of byte."""
    byte = DType.I8 if codes[-1].dtype.is_signed else DType.U8
    if (number := number_in(body, zero)) is not None:
        return byte.holds(number)
    own = _widened_code(body, zero)
    return own is not None and own[-1].dtype.is_signed == byte.is_signed


def _parsed(body: Body, number: int) -> Coded | None:
    if codes := _widened_code(body, number):
        return Coded(codes, (Const(DType.I32, 0),))
    match body[number]:
        case Apply(DType.I32, "sub", (left, zero)) if (codes := _widened_code(body, left)) and _fits(body, zero, codes):
            return Coded(codes, part_of(body, zero))
        case Apply(DType.F32, "cast", (source,)) if body[source].dtype is DType.I32:
            return _parsed(body, source)
        case Apply(DType.F32, "mul", operands):
            for steps, scale in (operands, operands[::-1]):
                if (found := _parsed(body, steps)) and not found.scale:
                    return Coded(found.codes, found.zero, part_of(body, scale))
    return None


def _only_passes_on(stage: Stage) -> bool:
    """Whether it moves cells, widens them or takes them apart. Nothing is saved by storing such a stage."""

    def is_plain(step: Step) -> bool:
        if isinstance(step, Apply) and step.function == "cast":
            source = stage.body[step.operands[0]].dtype
            return (
                source.size < step.dtype.size or (source.is_integer and step.dtype is DType.I32) or source is DType.I64
            )
        return isinstance(step, Load | Const | IndexValue) or (isinstance(step, Apply) and _is_code(step))

    return all(map(is_plain, stage.body))


def coded_tensors(flow: Flow) -> dict[Ref, Coded]:
    """Each in terms of its own axes, and of the tensors that hold its codes, zero points and scales."""
    types, expressions, found = flow.types(), dict[Ref, Body](), dict[Ref, Coded]()
    if not any(_is_code(step) for stage in flow.stages for step in stage.body):
        return found

    def traced(stage: Stage) -> Body:
        def source(_: int, step: Step) -> int | None:
            known = expressions.get(step.tensor) if isinstance(step, Load) else None
            return builder.copy(known, named(RESULT, indices(step))) if known else None

        builder = BodyBuilder()
        return builder.finish(builder.copy(stage.body, {}, source))

    for stage in flow.stages:
        if stage.reduce or not all(is_inside(load, types) for load in stage.loads):
            continue
        body = traced(stage)
        if len(body) > _MOST_STEPS or any(index.size() > _LARGEST_INDEX for step in body for index in indices(step)):
            continue
        if coded := _parsed(body, len(body) - 1):
            found[stage.name] = coded
        if coded or _only_passes_on(stage):
            expressions[stage.name] = body
    return found
