"""The structure of a shaped entry with control: what runs in each body and in which order, and what decides each size.

A size that the program decides is defined by the first node that has it: a `Measure`, or a tensor that passes into or
out of a body. Wherever else such a node states a size, the call fails unless the true one is the same.
"""

from __future__ import annotations

from collections import defaultdict
from heapq import heapify, heappop, heappush

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.control.bodies import Body, Branch, Carried, Closing, Nesting, Repeat, Scanned, Scope, Stacked
from ocannlc.formats.ir.indexing.symbolic import Symbol
from ocannlc.formats.ir.program import Requirement
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.verifiers.verifying import blaming, require


class Regions(Nesting):
    def __init__(self, entry: shaped.Entry) -> None:
        super().__init__()
        self.nodes = {node.name: node for node in entry.nodes}
        self.deciders: dict[Symbol, Ref] = {}
        # For a node, the sizes that it defines, and the requirements that can be checked once it has.
        self.defines: dict[Ref, list[Symbol]] = defaultdict(list)
        self.demands: dict[Ref, list[Requirement]] = defaultdict(list)
        # For a loop or a branch, the nodes that take its results.
        self.results: dict[Ref, list[shaped.Node]] = defaultdict(list)
        needs = {node.name: self._added(node) for node in entry.nodes}
        self._positions = {name: number for number, name in enumerate(self.nodes)}
        for requirement in entry.requirements:
            if deciders := [self._decider(symbol) for symbol in decided_in(requirement)]:
                last = max(deciders, key=lambda name: (len([*self.around(self.scopes[name])]), self._positions[name]))
                self._require_visible(deciders, self.scopes[last])
                self.demands[last].append(requirement)
                needs[last].update(set(deciders) - {last})
        # For a node, the tensors of its own body that come before it. Those of a loop or a branch serve its bodies.
        self.before: dict[Ref, set[Ref]] = {name: set() for name in self.nodes}
        for node in entry.nodes:
            self._link(node, needs[node.name])
        self.order = self._ordered()
        self._verify_ends(entry)

    def _decider(self, symbol: Symbol) -> Ref:
        require(symbol in self.deciders, f"no earlier node decides the size {symbol}")
        return self.deciders[symbol]

    def _added(self, node: shaped.Node) -> set[Ref]:
        with blaming(node.name):
            for size in shaped.stated_sizes(node):
                if new := [symbol for symbol in decided_in(size) if symbol not in self.deciders]:
                    self.deciders[new[0]] = node.name
                    self.defines[node.name].append(new[0])
            needs = {*shaped.operands(node.operation), *map(self._decider, decided_in(node))} - {node.name}
            self.add(node.name, node.operation, needs)
        if isinstance(node.operation, Closing):
            self.results[shaped.operands(node.operation)[0]].append(node)
        return needs

    def _link(self, node: shaped.Node, needs: set[Ref]) -> None:
        inner = self.inner_reads(node.operation)
        outer = needs.difference(tensor for _, tensor in inner)
        reads: list[tuple[Ref | None, Scope, Ref]] = [(None, body, tensor) for body, tensor in inner]
        reads += ((node.name, self.scopes[node.name], tensor) for tensor in outer)
        for reader, scope, tensor in reads:
            while scope and scope != self.scopes.get(tensor):
                reader, scope = self.runners.get(scope), self.parents[scope]
            if reader and tensor in self.nodes:
                self.before[reader].add(tensor)

    def _ordered(self) -> dict[Scope, list[shaped.Node]]:
        """As they are listed, except that a loop or a branch waits for all that its bodies read."""
        waits, followers = {name: len(before) for name, before in self.before.items()}, defaultdict(list)
        for name, before in self.before.items():
            for other in before:
                followers[other].append(name)
        heapify(ready := [(self._positions[name], name) for name, count in waits.items() if not count])
        order: dict[Scope, list[shaped.Node]] = defaultdict(list)
        while ready:
            _, name = heappop(ready)
            order[self.scopes[name]].append(self.nodes[name])
            for follower in followers[name]:
                waits[follower] -= 1
                if not waits[follower]:
                    heappush(ready, (self._positions[follower], follower))
        require(not any(waits.values()), "a loop or a branch needs its own result")
        return order

    def _verify_ends(self, entry: shaped.Entry) -> None:
        self._require_visible((end.tensor for ends in (entry.outputs, entry.updates) for end in ends), None)
        self._require_visible(map(self._decider, decided_in(entry.outputs)), None)
        for name, operation in self.operations.items():
            if isinstance(operation, Carried | Scanned) and (runner := self.runners.get(operation.body)):
                loop = self.operations[runner]
                is_listed = isinstance(loop, Repeat) and (isinstance(operation, Scanned) or name in dict(loop.carried))
                require(is_listed, f"{name}: it needs a loop that carries or scans it")

    def origin(self, name: Ref) -> str:
        """The part of the model that a node of a loop or a branch comes from."""
        operation = self.operations[name]
        while not isinstance(operation, Body):
            first = operation.then if isinstance(operation, Branch) else shaped.operands(operation)[0]
            operation = self.operations[first]
        return operation.origin

    def stacks(self, loop: Ref) -> list[tuple[shaped.Node, Stacked]]:
        return [(node, node.operation) for node in self.results[loop] if isinstance(node.operation, Stacked)]
