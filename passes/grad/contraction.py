"""The gradients of a contraction: the same loops, reading the result's gradient and adding into an operand's."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes
from ocannlc.formats.ir.indexing.symbolic import surely
from ocannlc.formats.ir.shaped import Access, Contract, Node
from ocannlc.passes.common.values import Builder, Value


class _Loops:
    """Values at every point of a contraction's loops. The scheduler inlines them, so few are ever stored."""

    def __init__(self, builder: Builder, node: Node, contract: Contract) -> None:
        self.builder, self.node, self.contract = builder, node, contract
        self.point = axes(RESULT, contract.loops)

    def spread(self, cells: Value) -> Value:
        """A tensor like the result, at each point."""
        value = cells.at(self.contract.result, self.contract.loops)
        return value if value.is_inside else self.builder.reduce([value], self.point, self.contract.loops)

    def terms(self) -> Value:
        """A point that is skipped has the reduction's neutral element."""
        return self.builder.add(replace(self.contract, result=self.point), self.node.dtype, self.contract.loops)

    def if_visited(self, value: Value, otherwise: int) -> Value:
        builder, loops = self.builder, self.contract.loops
        for read in self.contract.operands:
            if not Value(builder, read, loops).is_inside:
                everywhere = builder.constant(True, DType.BOOL, builder.types[read.tensor].shape).at(read.index, loops)
                value = builder.reduce([everywhere], self.point, loops, "max").where(value, otherwise)
        return value

    def numbered(self) -> Value:
        """Numbers that rise in the order of the loops, among the points of any one cell."""
        fixed = {axis.name for index in self.contract.result if (axis := index.sole_axis())}
        free = [n for n in range(len(self.point)) if RESULT.axis(n) not in fixed]
        extents = tuple(self.contract.loops[n] for n in free)
        dtype = DType.I32 if surely(prod(extents) + 1, int(DType.I32.highest)) else DType.I64
        return self.builder.add(shaped.Iota(), dtype, extents).at([self.point[n] for n in free], self.contract.loops)

    def of_extreme(self, gradient: Value) -> Value:
        """The first point that attains its cell's value takes that cell's gradient."""
        terms, best, numbers = self.terms(), self.spread(self.builder.whole(self.node.name)), self.numbered()
        never = int(numbers.dtype.highest)
        falls_short = terms < best if self.contract.reduction == "max" else terms > best
        candidates = self.if_visited(falls_short.where(never, numbers), never)
        first = self.builder.reduce([candidates], self.contract.result, self.node.shape, "min")
        return self.spread(first).apply("eq", numbers).where(self.spread(gradient), 0)

    def of_product(self, gradient: Value) -> Value:
        """Each term's share is the product of the others, which a zero among them must not turn into 0/0."""
        builder, result, shape, terms = self.builder, self.contract.result, self.node.shape, self.terms()
        is_zero = terms.apply("eq", 0)
        nonzero, counted = is_zero.where(1, terms), is_zero.cast(DType.I64)
        others = self.spread(builder.reduce([nonzero], result, shape, "prod")) / nonzero
        alone = self.spread(builder.reduce([counted], result, shape)).apply("eq", counted)
        return alone.where(self.spread(gradient) * others, 0)

    def term_gradient(self, gradient: Value) -> Value:
        if self.contract.reduction == "sum":
            return gradient.at(self.contract.result, self.contract.loops)
        return self.of_product(gradient) if self.contract.reduction == "prod" else self.of_extreme(gradient)


def contraction_shares(
    builder: Builder, node: Node, contract: Contract, gradient: Value, wanted: Sequence[int]
) -> list[tuple[Access, list[Value]]]:
    """For each wanted operand, its access and the factors to add there."""
    loops = _Loops(builder, node, contract)
    term, reads = loops.term_gradient(gradient), contract.operands
    if len(reads) == 2 and contract.combine == "mul":
        return [(reads[n], [term, Value(builder, reads[1 - n], contract.loops)]) for n in wanted]
    if len(reads) == 2:
        term = loops.if_visited(builder.reduce([term], loops.point, contract.loops), 0)
    return [(reads[n], [term]) for n in wanted]
