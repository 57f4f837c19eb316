"""Follows the tensors of a shaped entry back to what they are computed from, and on to what is computed from them.

`through` gives the operands of a node to follow. By default it gives them all.
"""

from collections.abc import Callable, Iterable, Reversible

from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Measure, Node, Pointwise, operands, stated_sizes

Sources = Callable[[Node], Iterable[Ref]]


def function_of(node: Node) -> str | None:
    return node.operation.function if isinstance(node.operation, Pointwise) else None


def sources_of(node: Node) -> tuple[Ref, ...]:
    return operands(node.operation)


def upstream(nodes: Reversible[Node], starts: Iterable[Ref], through: Sources = sources_of) -> set[Ref]:
    found = set(starts)
    for node in reversed(nodes):
        if node.name in found:
            found.update(through(node))
    return found


def needed_for(nodes: Reversible[Node], results: Iterable[Ref]) -> set[Ref]:
    """What must stay for these results: all that they are computed from, and whatever may decide or check a size."""
    deciding = (n.name for n in reversed(nodes) if isinstance(n.operation, Measure) or decided_in(stated_sizes(n)))
    return upstream(nodes, [*results, *deciding])


def downstream(nodes: Iterable[Node], starts: Iterable[Ref], through: Sources = sources_of) -> set[Ref]:
    found = set(starts)
    for node in nodes:
        if not found.isdisjoint(through(node)):
            found.add(node.name)
    return found
