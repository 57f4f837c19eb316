"""Decides `unless_training(usual, training)`, once it is known whether the program is a training step.

in a step:  y = unless_training(a, b)    ->    y = unless_evaluating(b, a)
elsewhere:  y = unless_training(a, b)    ->    whatever read y reads a

Likewise `unless_differentiating(a, b)` is `b` wherever `grad` has run, and `a` elsewhere.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import replace

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes
from ocannlc.formats.ir.indexing.symbolic import Count, Formula, is_free, surely, typical
from ocannlc.formats.ir.program import MAX_CELLS, Requirement, Weight, leaf_types
from ocannlc.formats.ir.refs import Ref, rename_refs
from ocannlc.formats.ir.shaped import Access, Entry, Node, Pointwise, Shaped
from ocannlc.passes.common.dependence import needed_for

# For a node that is to be bypassed, what to read in its place.
StandIn = Callable[[Node], Access | None]


def _nonempty_averages(entry: Entry, choices: Container[Ref], weights: tuple[Weight, ...]) -> Iterator[Requirement]:
    """Batch norm divides by its count less one. `shapes` could not refuse a count of 1, which inference allows.

    A fixed count is refused here, and a free one is left to each call.
    """
    counts: dict[Ref, Count] = {}
    divisors: dict[Ref, set[Count]] = defaultdict(set)
    for node in entry.nodes:
        operands = shaped.operands(node.operation)
        match node.operation, [counts[operand] for operand in operands if operand in counts]:
            case shaped.Constant(value), _ if isinstance(value, Formula) or float(value).is_integer():
                counts[node.name] = value if isinstance(value, Formula) else int(value)
            case Pointwise("cast") | shaped.Reshape() | shaped.Concat([_]), [count]:
                counts[node.name] = count
            case Pointwise("mul"), [left, right] if abs(typical(left * right)) <= MAX_CELLS:
                counts[node.name] = left * right
            case Pointwise("sub"), [left, right]:
                counts[node.name] = left - right
            case Pointwise(function), _:
                divisors[node.name].update(*(divisors[operand] for operand in operands))
                if function == "div" and operands[1] in counts:
                    divisors[node.name].add(counts[operands[1]])
    for update in (update for update in entry.updates if update.tensor in choices):
        name = next(weight.name for weight in weights if weight.tensor == update.weight)
        if 0 in divisors[update.tensor]:
            raise ShapeError(
                f"the update of {name} divides by zero: to train, batch norm needs at least two values for each "
                "channel; use a larger batch, or give it training=False"
            )
        for divisor in sorted(divisors[update.tensor], key=str):
            if is_free(divisor) and not surely(1, divisor):
                yield Requirement(2, divisor + 1, False, f"batch norm's update of {name}")


def for_training(program: Shaped) -> Shaped:
    def decided(entry: Entry) -> Entry:
        swapped = {
            node.name: Pointwise("unless_evaluating", node.operation.operands[::-1])
            for node in entry.nodes
            if isinstance(node.operation, Pointwise) and node.operation.function == "unless_training"
        }
        if not swapped:
            return entry
        nodes = tuple(replace(node, operation=swapped.get(node.name, node.operation)) for node in entry.nodes)
        needs = (*entry.requirements, *_nonempty_averages(entry, swapped, program.weights))
        return replace(entry, nodes=nodes, requirements=needs)

    return replace(program, entries=tuple(map(decided, program.entries)))


def _bypassed_in(entry: Entry, weights: tuple[Weight, ...], stand_in: StandIn) -> tuple[Entry, set[Ref]]:
    """The entry, and the tensors that it still needs."""
    nodes, same_as = [], dict[Ref, Ref]()
    shapes = {name: type.shape for name, type in leaf_types(weights, entry.inputs).items()}

    def source(name: Ref) -> Ref:
        return same_as.get(name, name)

    for node in entry.nodes:
        shapes[node.name], operation = node.shape, node.operation
        if read := stand_in(node):
            cell = axes(RESULT, node.shape)
            if (shapes[read.tensor], read.index) == (node.shape, cell):
                same_as[node.name] = source(read.tensor)
                continue
            operation = shaped.Contract(node.shape, cell, (read,))
        if operation is not node.operation or not same_as.keys().isdisjoint(shaped.operands(operation)):
            node = replace(node, operation=rename_refs(operation, source))
        nodes.append(node)
    outputs = rename_refs(entry.outputs, source)
    updates = rename_refs(tuple(u for u in entry.updates if same_as.get(u.tensor) != u.weight), source)
    results = [*(port.tensor for port in outputs), *(name for u in updates for name in (u.weight, u.tensor))]
    needed = needed_for(nodes, results)
    return replace(entry, nodes=tuple(n for n in nodes if n.name in needed), outputs=outputs, updates=updates), needed


def _bypassed(program: Shaped, stand_in: StandIn) -> Shaped:
    """Whatever read a node reads its stand-in. Nodes, updates and weights that are then unused are dropped."""
    if not any(stand_in(node) for entry in program.entries for node in entry.nodes):
        return program
    entries, needs = zip(*(_bypassed_in(entry, program.weights, stand_in) for entry in program.entries), strict=True)
    needed = set().union(*needs)
    return Shaped(tuple(weight for weight in program.weights if weight.kept or weight.tensor in needed), entries)


def _operand(position: int, *functions: str) -> StandIn:
    def stand_in(node: Node) -> Access | None:
        choice = node.operation
        return choice.operands[position] if isinstance(choice, Pointwise) and choice.function in functions else None

    return stand_in


def for_inference(program: Shaped) -> Shaped:
    """The program as if its branches for training and for gradients had never been written."""
    return _bypassed(program, _operand(0, "unless_training", "unless_differentiating"))


def for_gradients(program: Shaped) -> Shaped:
    return _bypassed(program, _operand(1, "unless_differentiating"))


def without_caveats(program: Shaped) -> Shaped:
    def source(node: Node) -> Access | None:
        caveat = node.operation
        return Access(caveat.source, axes(RESULT, node.shape)) if isinstance(caveat, shaped.Caveat) else None

    return _bypassed(program, source)
