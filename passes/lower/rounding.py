"""Writes an entry's roundings and widenings as casts, which no later pass may drop.

Narrow cells stay narrow while they are only moved, and are widened where arithmetic reads them. Of the tensors that a
call computes, just the operands of products are rounded: they are what is read again and again, and each error is
then one among the many terms of an f32 sum.
"""

from collections.abc import Mapping
from dataclasses import replace

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import LOSS_SCALE, Weight, leaf_types
from ocannlc.formats.ir.refs import Namer, Ref, rename_refs
from ocannlc.formats.ir.shaped import Contract, Gather, Node, Pointwise, Scatter
from ocannlc.passes.common.values import Builder, Value
from ocannlc.passes.lower.roles import Roles, is_product, moved_by, overwritten_by, passed_in_by, widened_by


@frozen
class Plan:
    """`weights` have their final types. `operands` is the type of products' operands, and `asked` has exceptions."""

    weights: tuple[Weight, ...]
    state: frozenset[Ref]
    operands: DType | None
    asked: Mapping[Ref, DType]


@frozen
class _Held:
    """Narrow cells, and the scalar to multiply them by."""

    cells: Ref
    scale: Ref | None = None


class _Rounding:
    def __init__(self, entry: shaped.Entry, roles: Roles, plan: Plan, namer: Namer) -> None:
        self.roles, self.plan = roles, plan
        self.builder = Builder(leaf_types(plan.weights, entry.inputs), (), namer)
        # By the entry's own names: what narrow cells hold exactly, and what now gives a tensor in its own type.
        self.held: dict[Ref, _Held] = {}
        self.renamed: dict[Ref, Ref] = {}
        self.copies: dict[tuple[Ref, bool], Ref] = {}
        self.scales_loss = any(weight.name == LOSS_SCALE for weight in plan.weights)
        for weight in plan.weights:
            if weight.tensor in roles.types and weight.dtype is not roles.types[weight.tensor].dtype:
                self.hold(weight.tensor, _Held(weight.tensor, weight.scale))

    def current(self, name: Ref) -> Ref:
        return self.renamed.get(name, name)

    def cast(self, tensor: Ref, dtype: DType) -> Value:
        self.builder.stem = f"{tensor}_{dtype}"
        return self.builder.whole(tensor).cast(dtype)

    def hold(self, name: Ref, held: _Held) -> None:
        value = self.cast(held.cells, DType.F32)
        value = value * self.builder.whole(held.scale) if held.scale else value
        self.held[name], self.renamed[name] = held, value.cast(self.roles.types[name].dtype).tensor

    def moved(self, node: Node, source: Ref, cells: Ref) -> Ref:
        """The node's move, done to other cells."""
        dtype = self.builder.types[cells].dtype
        operation = rename_refs(node.operation, lambda name: cells if name == source else self.current(name))
        if isinstance(operation, Scatter):
            values = self.cast(self.current(shaped.accesses(node.operation)[0].tensor), dtype)
            operation = replace(operation, values=replace(operation.values, tensor=values.tensor))
        self.builder.stem = f"{node.name}_{dtype}"
        return self.builder.add(operation, dtype, node.shape).tensor

    def rounded(self, name: Ref, dtype: DType) -> Ref:
        """Rounds a tensor before any view of it, so that its producer can write the narrow cells itself."""
        views, operand = [], name
        while (node := self.roles.nodes.get(name)) and (source := moved_by(node)):
            if isinstance(node.operation, Gather):
                break
            views.append((node, name := source))
        if (dtype := self.plan.asked.get(name, dtype)) is DType.F32:
            return self.current(operand)
        cells = self.cast(self.current(name), dtype).tensor
        for node, source in reversed(views):
            cells = self.moved(node, source, cells)
        return cells

    def operand(self, name: Ref) -> _Held:
        if any(name in exempt for exempt in (self.held, self.roles.given, self.roles.indexing, self.roles.decoded)):
            return self.held.get(name, _Held(self.current(name)))
        dtype = self.plan.operands or DType.F32
        if dtype is DType.F16 and name in self.roles.gradients and not self.scales_loss:
            # With no optimizer there is no loss scale, and f16 would flush small gradients to zero.
            dtype = DType.BF16
        return _Held(self.rounded(name, dtype))

    def widened(self, cells: Ref, reader: Node) -> Ref:
        """Gradients widen a copy of their own, so that what waits for them is the narrow one."""
        value, key = self.builder.whole(cells), (cells, reader.name in self.roles.gradients)
        if value.dtype.is_narrow and key not in self.copies:
            copy = Node(self.builder.namer(f"{cells}_f32"), DType.F32, value.shape, Pointwise("cast", (value.access,)))
            self.copies[key] = self.builder.keep(copy).tensor
        return self.copies.get(key, cells)

    def product(self, node: Node, contract: Contract) -> None:
        """A scale multiplies the sum, and not each term."""
        operands = {read.tensor: self.operand(read.tensor) for read in contract.operands}
        wide = {name: self.widened(held.cells, node) for name, held in operands.items()}
        total = self.builder.keep(rename_refs(node, lambda name: wide.get(name) or self.current(name)))
        self.builder.stem = f"{node.name}_scaled"
        for scale in filter(None, (operands[read.tensor].scale for read in contract.operands)):
            total = total * self.builder.whole(scale)
            self.renamed[node.name] = total.tensor

    def add(self, node: Node) -> None:
        base = overwritten_by(node)
        source = base if base in self.plan.state else moved_by(node) or passed_in_by(node)
        if narrow := widened_by(node, self.roles.types):
            self.hold(node.name, self.held.get(narrow, _Held(self.current(narrow))))
        elif source and (held := self.held.get(source)):
            self.hold(node.name, replace(held, cells=self.moved(node, source, held.cells)))
        elif isinstance(node.operation, Contract) and is_product(node):
            self.product(node, node.operation)
        else:
            self.builder.keep(rename_refs(node, self.current))


def with_roundings(entry: shaped.Entry, roles: Roles, plan: Plan, namer: Namer) -> shaped.Entry:
    work = _Rounding(entry, roles, plan, namer)
    for node in entry.nodes:
        work.add(node)
    outputs = tuple(replace(port, tensor=work.current(port.tensor)) for port in entry.outputs)
    updates = tuple(
        replace(u, tensor=work.held[u.tensor].cells if u.weight in work.held else work.current(u.tensor))
        for u in entry.updates
    )
    # What the entry itself never reads may still check an index.
    read = {name for node in entry.nodes for name in shaped.operands(node.operation)}
    read.update(update.tensor for update in entry.updates)
    unread = (work.current(node.name) for node in entry.nodes if node.name not in read)
    nodes = work.builder.needed_by([*(p.tensor for p in outputs), *(u.tensor for u in updates), *unread])
    return replace(entry, nodes=nodes, outputs=outputs, updates=updates)
