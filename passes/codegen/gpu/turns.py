"""The totals of a loop in which a task takes turns: how they start and grow, and which turns they need."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import Load, Reduce
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import ACCUMULATE, neutral
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, unflatten
from ocannlc.formats.ir.scheduled import Nest
from ocannlc.passes.codegen.common.body import Point
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.folding import exchanged


def starting(total: Nest) -> Nest:
    """A map that writes the neutral element. Each cell has the same thread here as in `growing`."""
    reduce, body = total.stage.reduce, BodyBuilder()
    assert reduce
    empty = body.const(reduce.dtype, neutral(reduce.reduction, reduce.dtype))
    return replace(total, stage=replace(total.stage, body=body.finish(empty)))


def growing(total: Nest) -> Nest:
    """A map that adds the one turn that scratch holds."""
    stage, reduce, body = total.stage, total.stage.reduce, BodyBuilder()
    assert isinstance(reduce, Reduce)
    earlier = body.add(Load(stage.dtype, stage.name, axes(RESULT, stage.shape)))
    term = body.copy(stage.body, {REDUCED.axis(0): ZERO}, root=reduce.term)
    return replace(
        total, stage=replace(stage, body=body.finish(body.apply(ACCUMULATE[reduce.reduction], earlier, term)))
    )


def needed_turns(totals: Sequence[GpuBody], count: int) -> tuple[Index, str]:
    """The first turn that any of a task's cells needs, and how many follow; or else all. All threads agree."""
    out = totals[0].out
    if not all(body.stage.span for body in totals):
        return ZERO, ""
    first, end = (out.variable(out.constant(DType.I32, number)) for number in (count, 0))
    # Where they can shuffle, a warp's lanes share out the cells.
    lanes = out.gpu.warp if out.dialect.shuffle and not out.threads % out.gpu.warp else 1

    def widen(low: Value, high: Value) -> None:
        out.line(f"if ({low} < {first}) {first} = {low} < 0 ? 0 : (i32){low};")
        out.line(f"if ({high} > {end}) {end} = {high} < {count} ? (i32){high} : {count};")

    for body in totals:
        assert body.stage.span
        steps = body.stage.span.first, body.stage.span.end
        extents = {name: body.extents[name] for name in sorted({n for step in steps for n in body.varies[step]})}
        with out.scope(), out.loop(-(-(cells := prod(extents.values())) // lanes)) as turn:
            cell = out.clamped(turn * lanes + out.thread % lanes, cells)
            point = Point(dict(zip(extents, unflatten(cell, list(extents.values())), strict=True)))
            widen(*(body.value(step, point) for step in steps))
    for distance in (lanes >> step for step in range(1, lanes.bit_length())):
        widen(exchanged(out, first, distance), exchanged(out, end, distance))
    first, end = (out.now(DType.I32, out.dialect.uniform.format(x) if lanes > 1 else x.text) for x in (first, end))
    return out.axis(first.text, count + 1), out.now(DType.I32, f"{first} < {end} ? {end} - {first} : 0").text
