"""Smaller programs made from a shaped one of a single entry. They need not be valid: the caller verifies them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ocannlc.formats.errors import counted
from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.control.bodies import Branch, Repeat
from ocannlc.formats.ir.control.regions import Regions
from ocannlc.formats.ir.data import Drawn, Filled, Inline
from ocannlc.formats.ir.indexing.index import Axis, Index, axis
from ocannlc.formats.ir.indexing.symbolic import Formula, is_free, typical
from ocannlc.formats.ir.program import Port, Shape, Update, Weight
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Entry, Node, Shaped, operands, stated_sizes
from ocannlc.formats.tensors.weights import Array, values_of
from ocannlc.passes.common.dependence import upstream
from ocannlc.runtime.reference import evaluate


@dataclass(frozen=True)
class Case:
    """`arrays` are the inputs, by tensor."""

    weights: tuple[Weight, ...]
    entry: Entry
    arrays: Mapping[Ref, Array]

    @property
    def program(self) -> Shaped:
        return Shaped(self.weights, (self.entry,))

    @property
    def inputs(self) -> list[Array]:
        return [self.arrays[port.tensor] for port in self.entry.inputs]

    @property
    def shapes(self) -> list[Shape]:
        tensors: list[Weight | Port | Node] = [*self.weights, *self.entry.inputs, *self.entry.nodes]
        return [tensor.shape for tensor in tensors]

    def __str__(self) -> str:
        cells = sum(typical(prod(shape)) for shape in self.shapes)
        return f"{counted(len(self.entry.nodes), 'operation')} on {cells} cells"


def _rows(shape: Shape) -> str:
    return f"|->{','.join(map(str, shape))}"


def _port(node: Node, taken: Collection[str] = ()) -> Port:
    name = str(node.name)
    while name in taken:
        name += "_"
    return Port(name, node.name, node.dtype, node.shape, _rows(node.shape))


def _sources(entry: Entry) -> Callable[[Node], list[Ref]]:
    """Gives a node's operands, and the nodes that decide its sizes."""
    deciders = {symbol: node.name for node in reversed(entry.nodes) for symbol in decided_in(stated_sizes(node))}
    return lambda node: [*operands(node.operation), *(deciders[s] for s in decided_in(node) if s in deciders)]


def keeping(case: Case, outputs: Sequence[Port], updates: Sequence[Update] = ()) -> Case:
    """The case with only what these results need."""
    results = [*(port.tensor for port in outputs), *(name for u in updates for name in (u.weight, u.tensor))]
    needed = upstream(case.entry.nodes, results, _sources(case.entry))
    inputs = tuple(port for port in case.entry.inputs if port.tensor in needed)
    nodes = tuple(node for node in case.entry.nodes if node.name in needed)
    decided = set(decided_in(nodes))
    needs = tuple(need for need in case.entry.requirements if set() < set(decided_in(need)) <= decided)
    entry = Entry("main", inputs, nodes, tuple(outputs), tuple(updates), requirements=needs)
    return Case(tuple(weight for weight in case.weights if weight.tensor in needed), entry, case.arrays)


def _cut(case: Case, chunk: Sequence[Node]) -> Case:
    """The case with these nodes' values as inputs, in place of the work that made them."""
    entry, gone = case.entry, {node.name for node in chunk}
    rest = tuple(node for node in entry.nodes if node.name not in gone)
    read = {name for node in rest for name in operands(node.operation)}
    read.update(result.tensor for group in (entry.outputs, entry.updates) for result in group)
    taken = {port.name for port in entry.inputs} | {weight.name for weight in case.weights if weight.name}
    ports = [_port(node, taken) for node in chunk if node.name in read]
    before = keeping(case, ports)
    values = evaluate(before.entry, {weight.tensor: values_of(weight) for weight in before.weights}, before.inputs)
    arrays = {**case.arrays, **{port.tensor: values[port.name] for port in ports}}
    entry = replace(entry, inputs=(*entry.inputs, *ports), nodes=rest)
    return keeping(Case(case.weights, entry, arrays), entry.outputs, entry.updates)


def _resized(case: Case, old: int, new: int) -> Case:
    """Every size `old` becomes `new`, which keeps shapes consistent without solving them again."""

    def sizes(shape: Shape) -> Shape:
        return tuple(new if size == old else size for size in shape)

    def corner(array: Array) -> Array:
        part = np.array(array[tuple(map(slice, sizes(array.shape)))], order="C")
        # Small integers may be indices into an axis that has shrunk.
        may_index = part.dtype.kind in "iu" and new <= part.max(initial=0) < old
        return np.asarray(part % new, part.dtype) if may_index else part

    def changed(value: Any, name: str = "") -> Any:
        if isinstance(value, Index):
            axes = (atom for atom in value.atoms() if isinstance(atom, Axis) and atom.extent == old)
            return value.substitute({atom.name: axis(atom.name, new) for atom in axes})
        if isinstance(value, tuple):
            return sizes(value) if name in ("shape", "loops") else tuple(map(changed, value))
        if isinstance(value, Port | Weight) and old in value.shape:
            if isinstance(value, Weight) and not isinstance(value.data, Drawn | Filled):
                value = replace(value, data=Inline(corner(values_of(value)).tobytes()))
            return replace(value, shape=sizes(value.shape), rows=_rows(sizes(value.shape)))
        if is_dataclass(value) and not isinstance(value, type | Formula):
            return replace(value, **{f.name: changed(getattr(value, f.name), f.name) for f in fields(value)})
        return new if name == "extent" and value == old else value

    arrays = {port.tensor: corner(case.arrays[port.tensor]) for port in case.entry.inputs}
    return Case(changed(case.weights), changed(case.entry), arrays)


def _chunks(count: int) -> Iterator[slice]:
    """Halves, then quarters, and so on down to single items."""
    size = count
    while size > 1:
        size = -(-size // 2)
        yield from (slice(start, start + size) for start in range(0, count, size))


def fewer_results(case: Case) -> Iterator[Case]:
    outputs, updates = case.entry.outputs, case.entry.updates
    if updates:
        yield keeping(case, outputs)
    yield from (keeping(case, outputs[chunk], updates) for chunk in _chunks(len(outputs)))
    yield from (keeping(case, outputs, updates[chunk]) for chunk in _chunks(len(updates)))


def fewer_operations(case: Case) -> Iterator[Case]:
    """Cases that stop early, or start late. Large steps come first."""
    nodes = case.entry.nodes
    if case.entry.has_control:
        # A loop or a branch stays or goes as a whole, and only a tensor of fixed sizes can become an input.
        outermost = Regions(case.entry).order[None]
        nodes = tuple(n for n in outermost if not (is_free(*n.shape) or isinstance(n.operation, Repeat | Branch)))
    for chunk in (nodes[part] for part in _chunks(len(nodes))):
        if chunk[-1] is not nodes[-1]:
            yield keeping(case, [_port(chunk[-1], {port.name for port in case.entry.inputs})])
            yield _cut(case, chunk)


def smaller_sizes(case: Case) -> Iterator[Case]:
    for old in sorted({size for shape in case.shapes for size in shape if not is_free(size)}, reverse=True):
        for new in sorted({1, old // 2, old * 3 // 4, old - 1}):
            if 0 < new < old:
                yield _resized(case, old, new)
