"""The sizes of what passes into and out of loops and branches.

In the tensor language such a tensor keeps its shape. In an explicit body, a carried size that changes, or a size
that differs between two branches, becomes a size that the program decides as it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from ocannlc.formats.ir import graph as ir
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.control.bodies import Body, Branch, Carried, Chosen, Entered, Final, Repeat, Scanned, Stacked
from ocannlc.formats.ir.graph import Graph, Node
from ocannlc.formats.ir.indexing.symbolic import Count, symbols_of, typical
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.rows import BATCH, OUTPUT
from ocannlc.formats.ir.sizes import Captured, Cell, Size, calc
from ocannlc.passes.shapes.bounds import Site
from ocannlc.passes.shapes.equations import Axis, inferred

if TYPE_CHECKING:
    from ocannlc.passes.shapes.solution import Solution


class Taken(Exception):
    """Sizes alone say which body of a branch runs, so inference must start again without the other."""

    def __init__(self, body: Ref) -> None:
        self.body = body


def body_of(node: Node, nodes: Mapping[Ref, Node]) -> Body:
    """The body that a node of control belongs to."""
    operation = node.operation
    while not isinstance(operation, Body):
        operation = nodes[operation.then if isinstance(operation, Branch) else ir.operands(operation)[0]].operation
    return operation


def scanned_row(node: Node, nodes: Mapping[Ref, Node]) -> int:
    """The kind of row whose first axis counts the trips."""
    return OUTPUT if body_of(node, nodes).explicit else BATCH


def tied_pairs(graph: Graph) -> Iterator[tuple[Node, Ref, Ref]]:
    """Tensors that stand in each other's place, each pair after the node that says so."""
    for node in graph.nodes:
        if isinstance(node.operation, Repeat):
            yield from ((node, old, new) for old, new in node.operation.carried)
        elif isinstance(node.operation, Chosen):
            yield node, node.operation.then, node.operation.otherwise


def stretches_to_offers(graph: Graph) -> set[Ref]:
    """A stretch takes the shape that its uses offer, but as a state or a branch's result it takes the least it can."""
    stretches = {node.name for node in graph.nodes if isinstance(node.operation, ir.Stretch)}
    initial = (node.operation.initial for node in graph.nodes if isinstance(node.operation, Carried))
    return stretches.difference(initial, (name for _, *pair in tied_pairs(graph) for name in pair))


class ControlSizes:
    def __init__(self, solution: Solution) -> None:
        self.solution, self.free, self.bounds = solution, solution.free, solution.bounds
        self.nodes = solution.explain.nodes
        self.branches = {
            body: branch
            for node in solution.graph.nodes
            if isinstance(branch := node.operation, Branch)
            for body in bodies.bodies_of(branch)
        }
        # For each body, how many sizes had been decided before it.
        self.earlier: dict[Ref, int] = {}

    def add(self, node: Node, operation: bodies.Control) -> None:
        axes, is_explicit = self.solution.axes, body_of(node, self.nodes).explicit
        match operation:
            case Body():
                self.open(node.name)
            case Repeat(_, carried) if is_explicit:
                for old, new in carried:
                    for axis, pair in enumerate(zip(axes[old][OUTPUT], axes[new][OUTPUT], strict=True)):
                        self.once_settled(list(pair), partial(self.compare, old, axis))
            case Repeat() | Branch():
                pass
            case Scanned(_, source):
                kind = scanned_row(node, self.nodes)
                axes[node.name] = [row[1:] if number == kind else row for number, row in enumerate(axes[source])]
            case Stacked():
                self.stack(node, operation, is_explicit)
            case _ if not is_explicit:
                axes[node.name] = axes[ir.operands(operation)[1]]
            case Entered(body, source):
                self.follow(
                    node, [source], lambda _, size: self.free.inner(size, body) if body in self.branches else size
                )
            case Carried(_, source) | Final(_, source):
                state = node.name if isinstance(operation, Carried) else source
                self.follow(node, [source], lambda axis, size: self.carried(node, state, axis, size))
            case Chosen(branch, then, otherwise):
                sides = bodies.bodies_of(self.nodes[branch].operation)
                self.follow(node, [then, otherwise], partial(self.chosen, node, sides))

    def open(self, body: Ref) -> None:
        self.earlier[body] = self.free.decided_so_far

        def decide(branch: Branch, condition: Size) -> None:
            if isinstance(holds := self.solution.evaluate(condition), int):
                raise Taken(branch.then if holds else branch.otherwise)

        if (branch := self.branches.get(body)) and (condition := self.literal(branch.condition)) is not None:
            self.once_settled(self.solution.axes_in(condition), lambda *_: decide(branch, condition))

    def literal(self, tensor: Ref | None) -> Size | None:
        operation = self.nodes[tensor].operation if tensor in self.solution.axes else None
        return operation.cells[0] if isinstance(operation, ir.Literal) and operation.cells else None

    def once_settled(self, axes: list[Axis], rule: Callable[..., None]) -> None:
        def attempt() -> None:
            if all(map(self.bounds.settled, axes)):
                rule(*map(self.bounds.size, axes))

        self.bounds.watch(axes, attempt)

    def follow(self, node: Node, sources: list[Ref], size_of: Callable[..., Count], skipped: int = 0) -> None:
        """Sizes each of a node's axes from its number, and the sizes of that axis in the sources."""

        def rule(number: int, *sizes: Count) -> None:
            axis, site = self.solution.axes[node.name][OUTPUT][number], Site(node, node.name, OUTPUT, number)
            self.bounds.set_size(axis, inferred(size_of(number, *sizes)), site)

        rows = (self.solution.axes[source][OUTPUT] for source in sources)
        for number, axes in enumerate(zip(*rows, strict=True), skipped):
            self.once_settled(list(axes), partial(rule, number))

    def compare(self, state: Ref, axis: int, old: Count, new: Count) -> None:
        if old != new and (state, axis) not in self.free.varying:
            raise self.free.let_vary(state, axis)

    def carried(self, node: Node, state: Ref, axis: int, size: Count) -> Count:
        return self.free.decided_by(node.name, axis) if (state, axis) in self.free.varying else size

    def is_inner(self, size: Count, body: Ref) -> bool:
        return any(symbol.decided > self.earlier[body] for symbol in symbols_of(size))

    def chosen(self, node: Node, sides: tuple[Ref, ...], axis: int, *sizes: Count) -> Count:
        first, second = map(self.free.outer, sizes, sides)
        is_shared = first == second and not self.is_inner(first, sides[0])
        return first if is_shared else self.free.decided_by(node.name, axis, typical(first))

    def stack(self, node: Node, stacked: Stacked, is_explicit: bool) -> None:
        axes, kind, loop = self.solution.axes, scanned_row(node, self.nodes), self.nodes[stacked.loop].operation
        assert isinstance(loop, Repeat)
        first, site = axes[node.name][kind][0], Site(node, node.name, kind, 0)
        if stacked.joined:
            self.bounds.set_size(first, inferred(self.free.decided_by(node.name, 0)), site)
            return
        count = None if loop.condition else self.literal(loop.count)
        if isinstance(count, Captured) and len(counted := self.solution.axes_of(count)) == 1:
            # The axis that is scanned, with its basis.
            self.bounds.equate(first, counted[0], site)
        else:
            trips = Cell(stacked.loop) if count is None else calc("max", count, 0)
            self.solution.derive(first, trips, site, explicit=True)

        def of_rows(axis: int, size: Count) -> Count:
            return self.free.decided_by(node.name, axis, typical(size)) if self.is_inner(size, loop.body) else size

        if is_explicit:
            self.follow(node, [stacked.source], of_rows, skipped=1)
        else:
            axes[node.name] = [[first, *row] if n == kind else row for n, row in enumerate(axes[stacked.source])]
