"""Reads and writes at positions that are known only at run time."""

from collections.abc import Mapping, Sequence
from math import prod

from ocannlc.formats import shaped
from ocannlc.formats.affine import NO_FAULT, Check, IndexValue, Position, Reduce
from ocannlc.formats.body import BodyBuilder
from ocannlc.formats.dtypes import DType
from ocannlc.formats.index import Index, axes, axis, named, names_in
from ocannlc.formats.shaped import Access, Gather, Node, Scatter
from ocannlc.passes.lower.reductions import Sum, add_reduction
from ocannlc.passes.lower.stages import Stages


def _load(stages: Stages, body: BodyBuilder, access: Access, at: Mapping[str, Index]) -> int:
    return stages.load(body, access.tensor, [index.substitute(at) for index in access.index])


def _index(stages: Stages, body: BodyBuilder, indices: Access, at: Mapping[str, Index]) -> int:
    value = _load(stages, body, indices, at)
    if body.steps[value].dtype is DType.U64:
        value = body.apply("min", value, body.const(DType.U64, DType.I64.highest))
    return body.cast(value, DType.I64)


def _wrapped(body: BodyBuilder, value: int, extent: int) -> int:
    from_end = body.apply("add", value, body.const(DType.I64, extent))
    return body.apply("where", body.apply("lt", value, body.const(DType.I64, 0)), from_end, value)


def _between(body: BodyBuilder, value: int, lowest: int, extent: int) -> int:
    above = body.apply("le", body.const(DType.I64, lowest), value)
    return body.apply("and", above, body.apply("lt", value, body.const(DType.I64, extent)))


def check_range(stages: Stages, node: Node, gather: Gather) -> Check:
    """The check is a stage like any other, so it holds however the gather is fused."""
    used = sorted(int(name[1:]) for name in names_in(gather.indices.index))

    def offender(body: BodyBuilder, cell: Sequence[Index], point: Sequence[Index]) -> tuple[int, ...]:
        value = _index(stages, body, gather.indices, {f"i{n}": loop for n, loop in zip(used, point, strict=True)})
        fine = _between(body, value, -gather.extent * gather.wrap, gather.extent)
        reported = body.apply("max", value, body.const(DType.I64, NO_FAULT + 1))
        return (body.apply("where", fine, body.const(DType.I64, NO_FAULT), reported),)

    worst = Sum("max", tuple(node.shape[position] for position in used), offender, along_memory=True)
    return Check(add_reduction(stages, stages.fresh(f"{node.name}_check"), (), worst), shaped.range_fault(gather))


def lower_gather(stages: Stages, body: BodyBuilder, gather: Gather) -> int:
    value = _index(stages, body, gather.indices, {})
    value = _wrapped(body, value, gather.extent) if gather.wrap else value
    return _load(stages, body, gather.table, named("p", [body.position(value, max(gather.extent, 1))]))


def lower_scatter(stages: Stages, body: BodyBuilder, node: Node, scatter: Scatter) -> int:
    extent, reduced, zero = node.shape[0], scatter.loops[len(node.shape) - 1 :], body.const(node.dtype, 0)
    if not prod(reduced):
        return zero
    at = named("i", (*axes("i", node.shape)[1:], *axes("k", reduced)))
    value, index = _load(stages, body, scatter.values, at), _index(stages, body, scatter.indices, at)
    index = _wrapped(body, index, extent) if scatter.wrap else index
    if prod(reduced) == 1:
        # With one term for each column, every cell can ask whether it is the one.
        return body.apply("where", body.apply("eq", index, body.add(IndexValue(axis("i0", extent)))), value, zero)
    term = body.apply("where", _between(body, index, 0, extent), value, zero)
    return body.add(Reduce(node.dtype, "sum", (term,), reduced, into=body.add(Position(index, extent))))
