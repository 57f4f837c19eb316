"""Reverse mode: one rule for each shaped primitive, each made of the same primitives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.control.bodies import Branch, Carried, Closing, Entered, Repeat, Scanned, Scope
from ocannlc.formats.ir.control.regions import Regions
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.indexing.axes import LOOKUP, RESULT
from ocannlc.formats.ir.indexing.index import axes, axis, names_in
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Access, Node
from ocannlc.passes.common.dependence import downstream, upstream
from ocannlc.passes.common.values import Builder, Value
from ocannlc.passes.grad.contraction import contraction_shares
from ocannlc.passes.grad.control import ControlGradients
from ocannlc.passes.grad.elementwise import RULES, through_relu
from ocannlc.passes.grad.frames import Frame


def differentiable(node: Node) -> list[tuple[int, Ref]]:
    """The operands that a gradient can flow into, with their positions."""
    if not node.dtype.is_float:
        return []
    operands = list(enumerate(shaped.operands(node.operation)))
    if isinstance(node.operation, shaped.Pointwise):
        return [pair for pair, rule in zip(operands, RULES[node.operation.function], strict=True) if rule]
    return operands


def gradient_sources(node: Node) -> list[Ref]:
    return [name for _, name in differentiable(node)]


def _summed(access: Access, factors: Sequence[Value], limit: shaped.Limit | None = None) -> Value:
    """What these factors add to the gradient of the tensor that `access` reads."""
    builder = factors[0].builder
    one_for_each_cell = Value(builder, access, factors[0].shape).is_whole
    if len(factors) == 2 and one_for_each_cell and not limit and all(factor.is_inside for factor in factors):
        return factors[0] * factors[1]
    return builder.reduce(factors, access.index, builder.types[access.tensor].shape, limit=limit)


def _pointwise_share(node: Node, operation: shaped.Pointwise, gradient: Value, number: int) -> Value:
    builder, rule = gradient.builder, RULES[operation.function][number]
    assert rule is not None
    share = rule(gradient, builder.whole(node.name), *(Value(builder, r, node.shape) for r in operation.operands))
    return _summed(operation.operands[number], [share] if isinstance(share, Value) else share)


def _gather_share(node: Node, gather: shaped.Gather, gradient: Value) -> Value:
    """Rows are added up by position, and then put where the table has them."""
    used = names_in(gather.table.index)
    order = sorted(range(len(node.shape)), key=lambda n: RESULT.axis(n) not in used)
    loops, kept = tuple(node.shape[n] for n in order), len(used - {LOOKUP.axis(0)})
    moved = {RESULT.axis(n): loop for n, loop in zip(order, axes(RESULT, loops), strict=True)}
    reads = (Access(r.tensor, tuple(i.substitute(moved) for i in r.index)) for r in (gradient.access, gather.indices))
    zeros = gradient.builder.constant(0, gradient.dtype, (gather.extent, *loops[:kept]))
    scatter = shaped.Scatter(zeros.tensor, loops, next(reads), next(reads), "sum", gather.wrap, gather.origin)
    rows = gradient.builder.add(scatter, zeros.dtype, zeros.shape)
    cell = dict(zip([LOOKUP.axis(0), *(RESULT.axis(n) for n in order)], rows.access.index, strict=False))
    return _summed(Access(gather.table.tensor, tuple(i.substitute(cell) for i in gather.table.index)), [rows])


def _scatter_share(node: Node, scatter: shaped.Scatter, gradient: Value, number: int) -> Value:
    """The share of the base, which is operand 0, or of the values. A cell's terms are its base and its values."""
    builder, loops, dtype = gradient.builder, scatter.loops, gradient.dtype

    def written(base: Value, values: Value, reduction: Reduction = scatter.reduction) -> Value:
        operation = replace(scatter, base=base.tensor, values=values.access, reduction=reduction)
        return builder.add(operation, base.dtype, node.shape)

    def read_back(cells: Value) -> Value:
        row = Access(cells.tensor, (axis(LOOKUP.axis(0), node.shape[0]), *axes(RESULT, node.shape[1:])))
        gather = shaped.Gather(row, scatter.indices, node.shape[0], scatter.wrap, scatter.origin)
        return builder.add(gather, cells.dtype, loops)

    def at_terms(cells: Value) -> Value:
        return read_back(cells) if number else cells

    terms = builder.whole(scatter.base), Value(builder, scatter.values, loops)
    match scatter.reduction:
        case "sum":
            share = at_terms(gradient)
        case "last" if number == 0:
            share = written(gradient, builder.constant(0, dtype))
        case "last":
            share, numbers = read_back(gradient), builder.add(shaped.Iota(), DType.I64, loops)
            latest = written(builder.constant(0, DType.I64, node.shape), numbers)
            share = read_back(latest).apply("eq", numbers).where(share, 0)
        case "max" | "min":
            # Terms that tie share it, as in PyTorch.
            result = builder.whole(node.name)
            wins = terms[0].apply("eq", result), terms[1].apply("eq", read_back(result))
            winners = written(wins[0].cast(dtype), wins[1].cast(dtype), "sum")
            share = wins[number].where(at_terms(gradient / winners), 0)
        case "prod":
            # The product of the other terms. Zeros are counted apart, so that none is a divisor.
            is_zero = [term.apply("eq", 0) for term in terms]
            factors = [zero.where(1, term) for zero, term in zip(is_zero, terms, strict=True)]
            zeros = written(is_zero[0].cast(DType.I64), is_zero[1].cast(DType.I64), "sum")
            others = at_terms(written(factors[0], factors[1])) / factors[number]
            share = at_terms(zeros).apply("eq", is_zero[number].cast(DType.I64)).where(at_terms(gradient) * others, 0)
    return _summed(scatter.values, [share]) if number else share


def _shares(node: Node, gradient: Value, wanted: Sequence[int]) -> Iterator[Value]:
    """What a node adds to the gradient of each wanted operand."""
    builder = gradient.builder
    match operation := node.operation:
        case shaped.Pointwise():
            yield from (_pointwise_share(node, operation, gradient, number) for number in wanted)
        case shaped.Contract():
            for access, factors in contraction_shares(builder, node, operation, gradient, wanted):
                yield _summed(access, factors, operation.limit)
        case shaped.Gather():
            yield _gather_share(node, operation, gradient)
        case shaped.Scatter():
            yield from (_scatter_share(node, operation, gradient, number) for number in wanted)
        case shaped.Require() | shaped.Caveat() | Entered():
            yield gradient
        case shaped.Reshape(source):
            yield builder.add(shaped.Reshape(gradient.tensor), gradient.dtype, builder.types[source].shape)
        case shaped.Concat(operands, along):
            starts = list(accumulate((builder.types[name].shape[along] for name in operands), initial=0))
            for number in wanted:
                cell = axes(RESULT, shape := builder.types[operands[number]].shape)
                piece = gradient.at((*cell[:along], cell[along] + starts[number], *cell[along + 1 :]), shape)
                yield builder.reduce([piece], cell, shape)
        case _:
            raise AssertionError(f"{node.name} has no gradient to pass on")


def _before_pooled_relu(builder: Builder, node: Node) -> Ref | None:
    """If a node takes maxima of a ReLU, and that reads a tensor just as it is: that tensor."""
    match node.operation:
        case shaped.Contract(operands=(read,), reduction="max") if relu := builder.nodes.get(read.tensor):
            match relu.operation:
                case shaped.Pointwise("relu", (source,)) if Value(builder, source, relu.shape).is_whole:
                    return source.tensor
    return None


class _Backward:
    def __init__(self, builder: Builder, loss: Ref, leaves: Sequence[Ref]) -> None:
        self.builder, forward = builder, shaped.Entry("", (), tuple(builder.nodes.values()), ())
        varying = downstream(forward.nodes, leaves, gradient_sources)
        self.active = varying & upstream(forward.nodes, [loss], gradient_sources)
        self.order: Mapping[Scope, Sequence[Node]] = {None: forward.nodes}
        self.scopes: Mapping[Ref, Scope] = {}
        if forward.has_control:
            regions = Regions(forward)
            self.order, self.scopes = regions.order, regions.scopes
            self.control = ControlGradients(builder, regions, self.active, self.sweep)

    def sweep(self, frame: Frame) -> None:
        """Takes the frame's gradients back to the start of its body. A loop or a branch sees to its own nodes."""
        builder = self.builder
        for node in reversed(self.order[frame.scope]):
            if isinstance(node.operation, Repeat | Branch):
                self.control.add(node, frame)
            elif node.name in frame.gradients and not isinstance(node.operation, Carried | Scanned | Closing):
                builder.stem, gradient = f"{node.name}_grad", frame.gradients.pop(node.name)
                wanted = [pair for pair in differentiable(node) if pair[1] in self.active]
                if wanted and not frame.scope and (source := _before_pooled_relu(builder, node)):
                    # The cell that takes the gradient equals the maximum, so the ReLU's larger result need not be kept.
                    gradient, wanted = through_relu(gradient, builder.whole(node.name)), [(0, source)]
                # Leaves first: their shares are small, and the others then flow straight on to the next node.
                wanted.sort(key=lambda pair: pair[1] in builder.nodes)
                shares = _shares(frame.node(node), gradient, [number for number, _ in wanted])
                for (_, name), share in zip(wanted, shares, strict=True):
                    frame.add(name, share)


def backpropagate(builder: Builder, loss: Ref, leaves: Iterable[Ref]) -> dict[Ref, Value]:
    """The gradient of the sum of `loss`, for each of the leaves that it depends on. It is never narrow."""
    backward = _Backward(builder, loss, leaves := list(leaves))
    builder.stem, kind, frame = f"{loss}_grad", builder.types[loss], Frame(builder, backward.scopes)
    if loss in backward.active:
        frame.add(loss, builder.constant(1, kind.dtype.widened, kind.shape).apply("scale_up"))
    backward.sweep(frame)
    return {leaf: frame.gradients[leaf] for leaf in leaves if leaf in frame.gradients}
