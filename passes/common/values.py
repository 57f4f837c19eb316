"""Adds nodes to a shaped entry, with arithmetic written as arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.control.bodies import Body, Carried
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.functions import COMPARISONS, Reduction
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import Index, axes
from ocannlc.formats.ir.program import Shape, Types, declare
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.shaped import Access, Node
from ocannlc.passes.common.arithmetic import Arithmetic
from ocannlc.passes.common.dependence import needed_for


@dataclass(frozen=True, eq=False, slots=True)
class Value(Arithmetic):
    """A tensor as it is read at every point of the box `shape`. A scalar fits any box."""

    builder: Builder
    access: Access
    shape: Shape

    @property
    def tensor(self) -> Ref:
        return self.access.tensor

    @property
    def dtype(self) -> DType:
        return self.builder.types[self.tensor].dtype

    @property
    def is_whole(self) -> bool:
        """Whether it is its tensor, just as that is stored."""
        return self.shape == self.builder.types[self.tensor].shape and self.access.index == axes(RESULT, self.shape)

    @property
    def is_inside(self) -> bool:
        """Whether it never reads outside its tensor. Only a contraction may."""
        return all(map(Index.is_within, self.access.index, self.builder.types[self.tensor].shape))

    def at(self, index: Sequence[Index], shape: Shape) -> Value:
        """A whole tensor, read over another box."""
        return Value(self.builder, Access(self.tensor, tuple(index)), shape)

    def _pointwise(self, function: str, *operands: Operand) -> Value:
        return self.builder.pointwise(function, *operands)

    def cast(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        return self.builder.add(shaped.Pointwise("cast", (self.access,)), dtype, self.shape)


Operand = Value | Number


class Builder:
    """Equal nodes are added once. New ones are named after `stem`."""

    def __init__(self, types: Types, nodes: Iterable[Node], namer: Namer) -> None:
        self.types, self.namer, self.stem = types, namer, "optimizer"
        self.nodes: dict[Ref, Node] = {}
        self._made: dict[object, Ref] = {}
        for node in nodes:
            self.keep(node)

    def keep(self, node: Node) -> Value:
        """Adds a node under the name that it has."""
        declare(self.types, node.name, node.dtype, node.shape)
        self.nodes[node.name] = node
        return self.whole(node.name)

    def whole(self, tensor: Ref) -> Value:
        shape = self.types[tensor].shape
        return Value(self, Access(tensor, axes(RESULT, shape)), shape)

    def add(self, operation: shaped.Operation, dtype: DType, shape: Shape) -> Value:
        # A constant by its text, because 0.0 equals -0.0.
        key = repr(operation) if isinstance(operation, shaped.Constant) else operation, dtype, shape
        # Each body, and each tensor that it carries, is a thing of its own.
        if key not in self._made or isinstance(operation, Body | Carried):
            self._made[key] = self.keep(Node(self.namer(self.stem), dtype, shape, operation)).tensor
        return self.whole(self._made[key])

    def constant(self, value: Number, dtype: DType, shape: Shape = ()) -> Value:
        return self.add(shaped.Constant(dtype.convert(value)), dtype, shape)

    def known(self, value: Value) -> Number | None:
        node = self.nodes.get(value.tensor)
        return node.operation.value if node and isinstance(node.operation, shaped.Constant) else None

    def pointwise(self, function: str, *operands: Operand) -> Value:
        """Numbers take the type of the last tensor among the operands."""
        tensors = [operand for operand in operands if isinstance(operand, Value)]
        like, shape = tensors[-1].dtype, max((tensor.shape for tensor in tensors), key=len)
        reads = tuple((o if isinstance(o, Value) else self.constant(o, like)).access for o in operands)
        return self.add(shaped.Pointwise(function, reads), DType.BOOL if function in COMPARISONS else like, shape)

    def reduce(
        self,
        factors: Sequence[Value],
        result: Sequence[Index],
        shape: Shape,
        reduction: Reduction = "sum",
        limit: shaped.Limit | None = None,
    ) -> Value:
        """Over the first factor's box, each product goes into the cell `result` of a new tensor."""
        first, *others = factors
        if not (others or limit) and first.is_whole and (shape, tuple(result)) == (first.shape, first.access.index):
            return first
        contract = shaped.Contract(first.shape, tuple(result), tuple(f.access for f in factors), reduction, limit=limit)
        return self.add(contract, first.dtype, shape)

    def needed_by(self, results: Iterable[Ref]) -> tuple[Node, ...]:
        needed = needed_for(self.nodes.values(), results)
        return tuple(node for node in self.nodes.values() if node.name in needed)
