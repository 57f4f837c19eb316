"""Removes the body of a branch that cannot run: sizes decide against it, or it does not fit them."""

from dataclasses import replace
from typing import Any

from ocannlc.formats.ir import graph as ir
from ocannlc.formats.ir.control.bodies import Body, Branch, Chosen, Entered, Repeat, bodies_of
from ocannlc.formats.ir.graph import Graph, Node
from ocannlc.formats.ir.refs import Ref, field_names
from ocannlc.formats.ir.sizes import Extent, Inner
from ocannlc.passes.shapes.ranks import Ranks


def other_side(graph: Graph, tensor: Ref) -> Ref | None:
    """If a tensor lies in an explicit body of a branch, the other body of the innermost such branch."""
    nesting = ir.nesting_of(graph)
    for body in nesting.around(nesting.scopes.get(tensor)):
        match nesting.operations.get(body), nesting.operations.get(nesting.runners.get(body)):  # type: ignore[arg-type]
            case Body(explicit=True), Branch(_, then, otherwise):
                return otherwise if body == then else then
    return None


def lies_in_a_loop(graph: Graph, body: Ref) -> bool:
    nesting = ir.nesting_of(graph)
    runners = (nesting.runners[scope] for scope in nesting.around(body) if scope in nesting.runners)
    return any(isinstance(nesting.operations[runner], Repeat) for runner in runners)


def _outside(value: Any, body: Ref) -> Any:
    if isinstance(value, Inner) and value.body == body:
        return value.size
    if isinstance(value, tuple):
        return tuple(_outside(item, body) for item in value)
    names = field_names(value)
    return type(value)(*(_outside(getattr(value, name), body) for name in names)) if names else value


def with_only(graph: Graph, ranks: Ranks, body: Ref, failure: str | None = None) -> Graph:
    """The graph with this body in place of its branch. With a `failure`, a call that wants the other body fails so."""
    nesting, nodes = ir.nesting_of(graph), list[Node]()
    branch = nesting.operations[runner := nesting.runners[body]]
    assert isinstance(branch, Branch)
    is_then, dead = body == branch.then, set(bodies_of(branch)) - {body}
    for node in graph.nodes:
        if not dead.isdisjoint(nesting.around(nesting.scopes[node.name])):
            continue
        operation = node.operation
        match operation:
            case Body() if node.name == body:
                operation = ir.Literal((0,))
            case Body(within=within) if within == body:
                operation = replace(operation, within=nesting.parents[body])
            case Entered(entered, source) if entered == body:
                operation = ir.Pointwise("cast", (source,))
            case Branch(condition) if node.name == runner:
                operation = ir.Pointwise("cast" if is_then else "not", (condition,))
            case Chosen(chooser, then, otherwise) if chooser == runner:
                source = then if is_then else otherwise
                shape = tuple(Extent(source, axis) for axis in range(sum(ranks.of_rows(source))))
                operation = ir.Require(shape, source, runner, failure) if failure else ir.Pointwise("cast", (source,))
            case _ if body in nesting.around(nesting.scopes[node.name]):
                operation = _outside(operation, body)
        nodes.append(replace(node, operation=operation))
    return replace(graph, nodes=tuple(nodes))
