"""Follows the tensors of a shaped entry back to what they are computed from, and on to what is computed from them.

`through` gives the operands of a node to follow. By default it gives them all.
"""

from collections.abc import Callable, Collection, Iterable, Iterator

from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.control.bodies import Carried, Repeat, Stacked
from ocannlc.formats.ir.indexing.symbolic import Symbol
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Constant, Measure, Node, Pointwise, operands, stated_sizes

Sources = Callable[[Node], Iterable[Ref]]


def function_of(node: Node) -> str | None:
    return node.operation.function if isinstance(node.operation, Pointwise) else None


def sources_of(node: Node) -> tuple[Ref, ...]:
    return operands(node.operation)


def _next_states(nodes: Collection[Node], through: Sources) -> list[tuple[Ref, Ref]]:
    """Each carried tensor with its next value, which is followed if its initial one is."""
    pairs = [pair for node in nodes if isinstance(node.operation, Repeat) for pair in node.operation.carried]
    states = (node for node in nodes if isinstance(node.operation, Carried)) if pairs else ()
    followed = {node.name for node in states if sources_of(node)[1] in through(node)}
    return [(old, new) for old, new in pairs if old in followed]


def upstream(nodes: Iterable[Node], starts: Iterable[Ref], through: Sources = sources_of) -> set[Ref]:
    nodes, found, more = list(nodes), set[Ref](), set(starts)
    pairs = _next_states(nodes, through)
    while more:
        found |= more
        for node in reversed(nodes):
            if node.name in found:
                found.update(through(node))
        more = {new for old, new in pairs if old in found} - found
    return found


def downstream(nodes: Iterable[Node], starts: Iterable[Ref], through: Sources = sources_of) -> set[Ref]:
    nodes, found, more = list(nodes), set[Ref](), set(starts)
    pairs = _next_states(nodes, through)
    while more:
        found |= more
        for node in nodes:
            if not found.isdisjoint(through(node)):
                found.add(node.name)
        more = {old for old, new in pairs if new in found} - found
    return found


def _deciding(nodes: Iterable[Node]) -> Iterator[Ref]:
    """The nodes that may decide or check a size. One whose sizes are all known, and are its sources', does neither."""
    shapes, known = dict[Ref, Shape](), set[Symbol]()
    for node in nodes:
        shapes[node.name], symbols = node.shape, set(decided_in(stated_sizes(node)))
        if isinstance(node.operation, Measure) or not symbols <= known:
            yield node.name
        elif symbols:
            is_stack = isinstance(node.operation, Stacked) and not node.operation.joined
            own = node.shape[1:] if is_stack else node.shape
            if any(shapes.get(source) != own for source in sources_of(node)[1:]):
                yield node.name
        known |= symbols


def needed_for(nodes: Collection[Node], results: Iterable[Ref]) -> set[Ref]:
    """What must stay for these results: all that they are computed from, and whatever may decide or check a size."""
    return upstream(nodes, [*results, *_deciding(nodes)])


def of_decided_size(nodes: Iterable[Node]) -> list[Ref]:
    """The nodes that depend on data through a size, such as the count of a mask's true cells."""
    return [node.name for node in nodes if isinstance(node.operation, Constant) and decided_in(node)]
