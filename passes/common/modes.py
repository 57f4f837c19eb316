"""Decides `unless_training(usual, training)`, once it is known whether the program is a training step.

in a step:  y = unless_training(a, b)    ->    y = unless_evaluating(b, a)
elsewhere:  y = unless_training(a, b)    ->    whatever read y reads a
"""

from collections.abc import Container
from dataclasses import replace

from ocannlc.formats.codec.records import Ref, rename_refs
from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.dtypes import Number
from ocannlc.formats.ir.index import axes
from ocannlc.formats.ir.program import Weight, leaf_types
from ocannlc.formats.ir.shaped import Access, Entry, Node, Pointwise, Shaped


def _choices(entry: Entry) -> dict[Ref, tuple[Access, ...]]:
    """The operands of each `unless_training`."""
    pointwise = ((node.name, node.operation) for node in entry.nodes if isinstance(node.operation, Pointwise))
    return {name: operation.operands for name, operation in pointwise if operation.function == "unless_training"}


def _needed(nodes: tuple[Node, ...], results: list[Ref]) -> set[Ref]:
    needed = set(results)
    for node in reversed(nodes):
        if node.name in needed:
            needed.update(shaped.operands(node.operation))
    return needed


def _refuse_empty_averages(entry: Entry, choices: Container[Ref], weights: tuple[Weight, ...]) -> None:
    """Batch norm divides by its count less one. `shapes` could not refuse a count of 1, which inference allows."""
    known: dict[Ref, Number] = {}
    undefined: set[Ref] = set()
    for node in entry.nodes:
        operands = shaped.operands(node.operation)
        match node.operation, [known.get(operand) for operand in operands]:
            case shaped.Constant(value), _:
                known[node.name] = value
            case Pointwise("cast"), [float(value)]:
                known[node.name] = value
            case Pointwise("mul"), [float(left), float(right)]:
                known[node.name] = left * right
            case Pointwise("sub"), [float(left), float(right)]:
                known[node.name] = left - right
            case Pointwise("div"), [_, 0]:
                undefined.add(node.name)
            case Pointwise(), _ if undefined.intersection(operands):
                undefined.add(node.name)
    for update in entry.updates:
        if update.tensor in undefined and update.tensor in choices:
            name = next(weight.name for weight in weights if weight.tensor == update.weight)
            raise ShapeError(
                f"the update of {name} divides by zero: to train, batch norm needs at least two values for each "
                "channel; use a larger batch, or give it training=False"
            )


def for_training(program: Shaped) -> Shaped:
    def decided(entry: Entry) -> Entry:
        if not (choices := _choices(entry)):
            return entry
        _refuse_empty_averages(entry, choices, program.weights)
        swapped = {name: Pointwise("unless_evaluating", operands[::-1]) for name, operands in choices.items()}
        return replace(entry, nodes=tuple(replace(n, operation=swapped.get(n.name, n.operation)) for n in entry.nodes))

    return replace(program, entries=tuple(map(decided, program.entries)))


def _without_training(entry: Entry, weights: tuple[Weight, ...]) -> tuple[Entry, set[Ref]]:
    """The entry, and the tensors that it still needs."""
    choices, nodes, same_as = _choices(entry), [], dict[Ref, Ref]()
    shapes = {name: type.shape for name, type in leaf_types(weights, entry.inputs).items()}

    def source(name: Ref) -> Ref:
        return same_as.get(name, name)

    for node in entry.nodes:
        shapes[node.name], operation = node.shape, node.operation
        if node.name in choices:
            usual, cell = choices[node.name][0], axes("i", node.shape)
            if (shapes[usual.tensor], usual.index) == (node.shape, cell):
                same_as[node.name] = source(usual.tensor)
                continue
            operation = shaped.Contract(node.shape, cell, (usual,))
        nodes.append(replace(node, operation=rename_refs(operation, source)))
    outputs = rename_refs(entry.outputs, source)
    updates = rename_refs(tuple(u for u in entry.updates if same_as.get(u.tensor) != u.weight), source)
    results = [*(port.tensor for port in outputs), *(name for u in updates for name in (u.weight, u.tensor))]
    needed = _needed(tuple(nodes), results)
    return replace(entry, nodes=tuple(n for n in nodes if n.name in needed), outputs=outputs, updates=updates), needed


def for_inference(program: Shaped) -> Shaped:
    """The program as if its training branches had never been written, with their updates and their weights."""
    if not any(map(_choices, program.entries)):
        return program
    entries, needs = zip(*(_without_training(entry, program.weights) for entry in program.entries), strict=True)
    needed = set().union(*needs)
    return Shaped(tuple(weight for weight in program.weights if weight.tensor in needed), entries)
