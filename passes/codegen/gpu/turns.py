"""The totals of a loop in which a task takes turns: how they start and grow, and which turns they need."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from ocannlc.formats.ir.affine import Load, Reduce
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import ACCUMULATE, neutral
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes
from ocannlc.formats.ir.scheduled import Nest
from ocannlc.passes.codegen.common.body import Point
from ocannlc.passes.codegen.gpu.body import GpuBody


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
    first, end = (out.variable(out.constant(DType.I64, number)) for number in (count, 0))
    for body in totals:
        assert body.stage.span
        steps = body.stage.span.first, body.stage.span.end
        with out.scope(), ExitStack() as loops:
            names = sorted({name for step in steps for name in body.varies[step]})
            point = Point({name: loops.enter_context(out.loop(body.extents[name])) for name in names})
            low, high = (body.value(step, point) for step in steps)
            out.line(f"if ({low} < {first}) {first} = {low} < 0 ? 0 : {low};")
            out.line(f"if ({high} > {end}) {end} = {high} < {count} ? {high} : {count};")
    most = out.now(DType.I32, f"{first} < {end} ? (i32)({end} - {first}) : 0")
    return out.axis(out.now(DType.I32, f"(i32){first}").text, count + 1), most.text
