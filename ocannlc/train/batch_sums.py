"""Finds where a forward pass sums over its batch, and cuts it there, so that the sums can run over many batches.

    total = sum(losses); count = sum(counted)    ->    outputs: total, count, loss
    loss = total / count                               loss = input("total") / input("count")

A maximum or a minimum over the batch counts as a sum here.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.control.bodies import Carried, Final, Repeat
from ocannlc.formats.ir.control.regions import Regions
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes, names_in
from ocannlc.formats.ir.indexing.symbolic import is_plural, typical
from ocannlc.formats.ir.program import Port, Shape
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.shaped import Access, Constant, Contract, Entry, Node, Pointwise, Reshape, accesses, operands
from ocannlc.passes.common.dependence import function_of, needed_for, of_decided_size, upstream
from ocannlc.passes.grad.loss_forms import LossForm

# Below any count, so that a floor of this size only makes 0 of 0 / 0.
_TINY = 1e-30


def reduction_of(node: Node) -> str:
    return node.operation.reduction if isinstance(node.operation, Contract) else "sum"


def _is_copy(node: Node) -> bool:
    return function_of(node) == "cast" or isinstance(node.operation, Reshape)


def _is_linear(node: Node, varying: Collection[Ref]) -> bool:
    """Whether the node is a linear function of those of its operands that vary with the batch."""
    sources = operands(node.operation)
    factors = [position for position, source in enumerate(sources) if source in varying]
    if function_of(node) == "div":
        return node.dtype.is_float and factors == [0]
    if function_of(node) == "mul" or isinstance(node.operation, Contract):
        return len(factors) == 1 and reduction_of(node) == "sum"
    if function_of(node) == "cast":
        return node.dtype.is_float
    return isinstance(node.operation, Reshape) or function_of(node) in ("add", "sub", "neg", "detach")


def _example_axes(node: Node, known: Mapping[Ref, set[int]], shapes: Mapping[Ref, Shape]) -> set[int]:
    """The axes of a node along which its examples lie. Where they cannot be followed, they may lie along any."""
    operation, found = node.operation, set[int]()
    loops = names_in(each.index[axis] for each in accesses(operation) for axis in known.get(each.tensor, ()))
    if isinstance(operation, Contract) and loops:
        return {axis for axis, index in enumerate(operation.result) if loops.intersection(index.names())}
    if isinstance(operation, Pointwise):
        found = {axis for axis in range(len(node.shape)) if RESULT.axis(axis) in loops}
    elif isinstance(operation, Reshape):
        # Two axes share cells if the ranges of their strides overlap.
        old, new = (
            [max(typical(size), 2) if is_plural(size) else size for size in shapes[x]]
            for x in (operation.source, node.name)
        )
        for axis in known[operation.source]:
            before, through = prod(old[:axis]), prod(old[: axis + 1])
            found |= {n for n in range(len(new)) if prod(new[:n]) < through and before < prod(new[: n + 1])}
    return found or {axis for axis, size in enumerate(node.shape) if is_plural(size)}


def example_axes(entry: Entry, nodes: Sequence[Node], drawn: Collection[Ref]) -> dict[Ref, set[int]]:
    """For each tensor that is made from examples, the axes along which they lie."""
    shapes = {port.tensor: port.shape for port in entry.inputs} | {node.name: node.shape for node in nodes}
    known = {tensor: {0} for tensor in drawn} | {tensor: set[int]() for tensor in of_decided_size(nodes)}
    nexts = {old: new for node in nodes if isinstance(node.operation, Repeat) for old, new in node.operation.carried}
    # A loop's state may take in the examples only after some trips.
    for _ in range(len(nexts) + 1):
        before = [known.get(new) for new in nexts.values()]
        for node in nodes:
            sources = (*operands(node.operation), *([nexts[node.name]] if node.name in nexts else ()))
            if not any(known.get(source) for source in sources):
                known |= {} if known.keys().isdisjoint(sources) else {node.name: set()}
            elif isinstance(node.operation, Carried | Final):
                known[node.name] = set().union(*(known.get(source, ()) for source in sources))
            else:
                known[node.name] = _example_axes(node, known, shapes)
        if before == [known.get(new) for new in nexts.values()]:
            break
    return known


def _of_whole_batch(entry: Entry, nodes: Sequence[Node], drawn: Collection[Ref]) -> set[Ref]:
    """The tensors that are made from examples and have no axis for them: a total, or a count for each class."""
    known = example_axes(entry, nodes, drawn)
    # Examples may read a plain sum, as in a variance. Anything else that they read routes them, as to experts.
    found = {tensor for tensor, own in known.items() if not own}
    read_by_examples = upstream(nodes, known.keys() - found)
    for node in nodes:
        sources = operands(node.operation)
        is_plain = len(sources) == 1 and known.get(sources[0])
        if node.name in read_by_examples and is_plural(prod(node.shape)) and not is_plain:
            found.discard(node.name)
    return found


def _totals_of_one_example(nodes: Sequence[Node]) -> set[Ref]:
    """With a batch of one, no index shows the batch. A scalar that reduces a loop of one step has reduced it."""
    found = set[Ref]()
    for node in nodes:
        reduces_batch = isinstance(node.operation, Contract) and 1 in node.operation.loops
        if not node.shape and (reduces_batch or found.intersection(operands(node.operation))):
            found.add(node.name)
    return found


def _terms_of_weighted_means(entry: Entry, outputs: list[Port], trained: list[Ref]) -> Iterator[Ref]:
    for port in outputs:
        if division := LossForm(entry, port.name, trained).weighted_mean():
            total, divisor = operands(division.operation)
            if upstream(entry.nodes, [divisor]) & {n.name for n in entry.nodes if isinstance(n.operation, Contract)}:
                yield from (total, divisor)


def port_name(node: Node) -> str:
    return f"train.batch_sum.{node.name}"


class BatchSums:
    """The sums that an entry's outputs depend on: the first floats that stand for a whole batch.

    `drawn` are the inputs that hold examples, and `trained` the parameters.
    """

    def __init__(self, entry: Entry, outputs: list[Port], drawn: list[Port], trained: list[Ref]) -> None:
        self.entry, self.outputs = entry, outputs
        needed = needed_for(entry.nodes, [port.tensor for port in outputs])
        self.nodes = {node.name: node for node in entry.nodes if node.name in needed}
        self.per_example = {port.tensor for port in drawn}
        if drawn[0].shape[0] > 1:
            self.of_batch = candidates = _of_whole_batch(entry, list(self.nodes.values()), self.per_example)
        else:
            self.of_batch = {name for name, node in self.nodes.items() if prod(node.shape) == 1}
            candidates = {*_totals_of_one_example(entry.nodes), *_terms_of_weighted_means(entry, outputs, trained)}
        self.per_example.update(of_decided_size(self.nodes.values()))
        if entry.has_control:
            # The entry can only be cut outside its bodies, and at sizes that are known before the call.
            scopes = Regions(entry).scopes
            whole = {node.name for node in entry.nodes if not (scopes[node.name] or decided_in(node.shape))}
            candidates = candidates & whole
        self.sums: list[Node] = []
        # For each tensor that depends on sums, the most of them on a path to it.
        self.depths: dict[Ref, int] = {}
        # Whether the mean of the batches' outputs is already the output of their mean sums.
        self.is_linear = True
        for node in self.nodes.values():
            sources = operands(node.operation)
            depth = max((self.depths.get(source, 0) for source in sources), default=0)
            if self.per_example.isdisjoint(sources):
                self.is_linear &= depth == 0 or _is_linear(node, self.depths)
            elif node.name in candidates and node.dtype.is_float and reduction_of(node) in ("sum", "max", "min"):
                self.sums.append(node)
                self.is_linear &= depth == 0 and reduction_of(node) == "sum"
                depth += 1
            else:
                self.per_example.add(node.name)
            if depth:
                self.depths[node.name] = depth

    def _is_count(self, node: Node) -> bool:
        """Whether it grows with the batch, as a sum does and a mean does not."""
        if node.name in self.per_example:
            return node.dtype.is_integer and node.name in self.of_batch
        if node in self.sums:
            return reduction_of(node) == "sum"
        terms = [self.nodes[source] for source in operands(node.operation) if source in self.depths]
        return (function_of(node) == "add" or _is_copy(node)) and all(map(self._is_count, terms))

    def _without_floor(self, division: Node) -> Node | None:
        """If the divisor is `max(count, 1)`, that node as the bare count. A mean count may be below 1."""
        node = self.nodes.get(operands(division.operation)[1])
        while node and _is_copy(node):
            node = self.nodes.get(operands(node.operation)[0])
        if not node or function_of(node) != "max":
            return None
        varying = [a for a in accesses(node.operation) if a.tensor in self.depths or a.tensor in self.per_example]
        if len(varying) == 1 and (count := self.nodes.get(varying[0].tensor)) and self._is_count(count):
            return replace(node, operation=Pointwise("detach", (*varying,)))
        return None

    def cut(self, namer: Namer) -> Entry:
        """The entry with each sum as an output, and an input of the same name in its place."""
        # Each node's name, and the nodes that take its place.
        nodes = {name: [node] for name, node in self.nodes.items()}
        for node in self.nodes.values():
            if function_of(node) == "div" and node.dtype.is_float and (count := self._without_floor(node)):
                nodes[count.name], nodes[node.name] = [count], _with_tiny_floor(node, namer)
        inputs, outputs = list(self.entry.inputs), list(self.outputs)
        for node in self.sums:
            nodes[node.name][-1] = own = replace(nodes[node.name][-1], name=namer(node.name))
            inputs.append(Port(port_name(node), node.name, node.dtype, node.shape, "|->"))
            outputs.append(Port(port_name(node), own.name, node.dtype, node.shape, "|->"))
        return Entry("main", tuple(inputs), tuple(node for group in nodes.values() for node in group), tuple(outputs))


def _with_tiny_floor(division: Node, namer: Namer) -> list[Node]:
    """`a / b` as `a / max(b, tiny)`, so that a class with no example still gives 0."""
    (dividend, divisor), dtype, shape = accesses(division.operation), division.dtype, division.shape
    tiny = Node(namer("tiny"), dtype, (), Constant(dtype.convert(_TINY)))
    raised = Node(namer("divisor"), dtype, shape, Pointwise("max", (divisor, Access(tiny.name, ()))))
    quotient = Pointwise("div", (dividend, Access(raised.name, axes(RESULT, shape))))
    return [tiny, raised, replace(division, operation=quotient)]
