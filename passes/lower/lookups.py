"""Reads and writes at positions that are known only at run time."""

from collections.abc import Mapping, Sequence
from math import prod

from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.ir.affine import NO_FAULT, Check, IndexValue, Position
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import LOOKUP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, axes, axis, named, names_in
from ocannlc.formats.ir.indexing.symbolic import largest
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.shaped import Access, Gather, Node, Scatter
from ocannlc.passes.common.reductions import Sum, add_reduction
from ocannlc.passes.common.stages import Stages


def load_index(stages: Stages, body: BodyBuilder, indices: Access, at: Mapping[AxisName, Index]) -> int:
    value = stages.read(body, indices, at)
    if body.steps[value].dtype is DType.U64:
        value = body.apply("min", value, body.const(DType.U64, DType.I64.highest))
    return body.cast(value, DType.I64)


def _wrapped(body: BodyBuilder, value: int, extent: int) -> int:
    from_end = body.apply("add", value, body.const(DType.I64, extent))
    return body.apply("where", body.apply("lt", value, body.const(DType.I64, 0)), from_end, value)


def range_check(stages: Stages, node: Node, lookup: Gather | Scatter, loops: Shape, extent: int) -> Check:
    """The check is a stage like any other, so it holds however the lookup is fused."""
    used = sorted(name.number for name in names_in(lookup.indices.index))

    def offender(body: BodyBuilder, cell: Sequence[Index], point: Sequence[Index]) -> tuple[int, ...]:
        at = {RESULT.axis(n): loop for n, loop in zip(used, point, strict=True)}
        value = load_index(stages, body, lookup.indices, at)
        above = body.apply("le", body.const(DType.I64, -extent if lookup.wrap else 0), value)
        fine = body.apply("and", above, body.apply("lt", value, body.const(DType.I64, extent)))
        reported = body.apply("max", value, body.const(DType.I64, NO_FAULT + 1))
        return (body.apply("where", fine, body.const(DType.I64, NO_FAULT), reported),)

    worst = Sum("max", tuple(loops[position] for position in used), offender, along_memory=True)
    name = add_reduction(stages, stages.fresh(f"{node.name}_check"), (), worst)
    return Check(name, shaped.range_fault(lookup, extent))


def lower_gather(stages: Stages, body: BodyBuilder, gather: Gather) -> int:
    value = load_index(stages, body, gather.indices, {})
    value = _wrapped(body, value, gather.extent) if gather.wrap else value
    return stages.read(body, gather.table, named(LOOKUP, [body.position(value, largest(gather.extent, 1))]))


def lower_scatter(stages: Stages, body: BodyBuilder, node: Node, scatter: Scatter, *, onto_zeros: bool) -> int:
    extent, reduced, cell = node.shape[0], scatter.loops[len(node.shape) - 1 :], axes(RESULT, node.shape)
    base = stages.load(body, scatter.base, cell)
    if not prod(reduced):
        return base
    at = named(RESULT, (*cell[1:], *axes(REDUCED, reduced)))
    value, index = stages.read(body, scatter.values, at), load_index(stages, body, scatter.indices, at)
    index = _wrapped(body, index, extent) if scatter.wrap else index
    if prod(reduced) == 1 and onto_zeros and scatter.reduction == "sum":
        # Every cell is written anyway, so it can ask whether it is the one, and then the stage fuses.
        row = body.add(IndexValue(axis(RESULT.axis(0), extent)))
        return body.apply("where", body.apply("eq", index, row), value, base)
    position = body.add(Position(index, largest(extent, 1)))
    return body.add(affine.Scatter(node.dtype, scatter.reduction, value, reduced or (1,), into=position, onto=base))
