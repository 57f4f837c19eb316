"""The meaning of loops, branches and decided sizes: as the nodes of the shaped stage, and as statements."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from math import prod

import numpy as np

from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.ir.calls import decided_in, specialised
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.control import statements as control
from ocannlc.formats.ir.control.regions import Regions
from ocannlc.formats.ir.indexing.symbolic import Count, Symbol, symbols_of, value_at
from ocannlc.formats.ir.program import Requirement, fault
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.reference.arithmetic import held_as, sorted_positions
from ocannlc.runtime.reference.nodes import evaluate_node


class _Sizes(dict[str, int]):
    def bind(
        self, pairs: Iterable[tuple[Count, int]], defines: Iterable[Symbol], needs: Iterable[Requirement], origin: str
    ) -> None:
        pairs = list(pairs)
        for symbol in defines:
            self[symbol.name] = next(value for size, value in pairs if symbol in symbols_of(size))
            if not symbol.least <= self[symbol.name] <= symbol.most:
                raise fault(control.range_fault(symbol, origin), self[symbol.name])
        for size, value in pairs:
            if value_at(size, self) != value:
                raise fault(control.size_fault(size, origin), value)
        for need in needs:
            gap = value_at(need.right - need.left, self)
            if gap < 0 or (gap and need.is_equation):
                raise fault(control.requirement_fault(need), abs(gap))


class NodeRunner:
    """Fills `tensors`, which starts with the entry's inputs and weights. `evaluate` sees to all but control."""

    def __init__(
        self,
        entry: shaped.Entry,
        tensors: MutableMapping[Ref, Array],
        evaluate: Callable[[shaped.Node, Mapping[Ref, Array]], Array] = evaluate_node,
    ) -> None:
        self.evaluate = evaluate
        self.regions, self.tensors, self.sizes = Regions(entry), tensors, _Sizes()
        self.sized = {node.name for node in entry.nodes if decided_in(node)}
        # What a loop or a branch has left for the nodes that carry it on, or that take its results.
        self.passed: dict[Ref, Array] = {}

    def run(self, scope: bodies.Scope = None, trip: int = 0) -> None:
        for node in self.regions.order[scope]:
            self.tensors[node.name] = self.value_of(node, trip)

    def bind(self, node: shaped.Node, values: Sequence[int], origin: str) -> None:
        pairs = zip(shaped.stated_sizes(node), values, strict=True)
        self.sizes.bind(pairs, self.regions.defines[node.name], self.regions.demands[node.name], origin)

    def value_of(self, node: shaped.Node, trip: int) -> Array:
        match operation := node.operation:
            case bodies.Body():
                return np.array(trip)
            case bodies.Entered(_, source):
                return self.tensors[source]
            case bodies.Scanned(_, source, reverse):
                if trip >= len(rows := self.tensors[source]):
                    raise fault(control.row_fault(self.regions.origin(node.name)), len(rows))
                return np.asarray(rows[-1 - trip if reverse else trip])
            case bodies.Repeat():
                return np.array(self.repeat(node.name, operation))
            case bodies.Branch(condition, then, otherwise):
                self.run(then if self.tensors[condition] else otherwise)
                for result in self.regions.results[node.name]:
                    self.passed[result.name] = self.tensors[
                        shaped.operands(result.operation)[1 if self.tensors[condition] else 2]
                    ]
                return self.tensors[condition]
            case bodies.Carried() | bodies.Final() | bodies.Stacked() | bodies.Chosen():
                cells = self.passed[operation.carried if isinstance(operation, bodies.Final) else node.name]
                self.bind(node, cells.shape, self.regions.origin(node.name))
                return cells
            case shaped.Measure(source, _, origin):
                self.bind(node, [int(self.tensors[source])], origin)
                return self.tensors[source]
        return self.evaluate(specialised(node, self.sizes) if node.name in self.sized else node, self.tensors)

    def repeat(self, name: Ref, loop: bodies.Repeat) -> int:
        tensors, stacks, trips = self.tensors, self.regions.stacks(name), 0
        self.passed |= {old: tensors[shaped.operands(self.regions.nodes[old].operation)[1]] for old, _ in loop.carried}
        rows: list[list[Array]] = [[] for _ in stacks]
        while (not loop.count or trips < tensors[loop.count]) and (not loop.condition or self.passed[loop.condition]):
            self.run(loop.body, trips)
            self.passed |= {old: tensors[new] for old, new in loop.carried}
            for made, (_, stacked) in zip(rows, stacks, strict=True):
                made.append(tensors[stacked.source])
                if not stacked.joined and made[-1].shape != made[0].shape:
                    raise fault(f"{self.regions.origin(name)} stacks rows whose shapes differ, in trip {{}}", trips)
            trips += 1
        for made, (node, stacked) in zip(rows, stacks, strict=True):
            if made:
                self.passed[node.name] = np.concatenate(made) if stacked.joined else np.stack(made)
            else:
                unknown = dict.fromkeys((symbol.name for symbol in self.regions.defines[node.name]), 0)
                row = (value_at(size, self.sizes | unknown) for size in node.shape[1:])
                self.passed[node.name] = np.empty((0, *row), held_as(node.dtype))
        return trips


Evaluate = Callable[[affine.Entry, Sequence[Array]], Iterable[Array]]
"""Calls a block, and gives its outputs."""


class StatementRunner:
    """`variables` starts with the entry's inputs. Each is held flat, but the last block's outputs."""

    def __init__(self, blocks: Mapping[str, affine.Entry], variables: dict[Ref, Array], evaluate: Evaluate) -> None:
        self.blocks, self.variables, self.evaluate, self.sizes = blocks, variables, evaluate, _Sizes()

    def number(self, value: Count | Ref) -> int:
        return int(self.variables[value].item()) if isinstance(value, Ref) else value_at(value, self.sizes)

    def shaped(self, variable: Ref, *shape: int) -> Array:
        if (cells := self.variables[variable]).size != prod(shape):
            raise fault("a tensor has {} cells, which its shape does not fit", cells.size)
        return cells.reshape(shape)

    def run(self, statements: Sequence[control.Statement], trip: int = 0) -> None:
        variables = self.variables
        for statement in statements:
            match statement:
                case control.Run(name, inputs, outputs):
                    block = specialised(self.blocks[name], self.sizes)
                    given = [self.shaped(x, *port.shape) for x, port in zip(inputs, block.inputs, strict=True)]
                    variables.update(zip(outputs, self.evaluate(block, given), strict=True))
                case control.Bind(sizes, values, _, origin, needs):
                    pairs = zip(sizes, list(map(self.number, values)), strict=True)
                    self.sizes.bind(pairs, (symbol for symbol, _ in control.definitions(statement)), needs, origin)
                case control.Copy(target, source):
                    variables[target] = variables[source] if source else np.empty(0, bool)
                case control.Append(target, source):
                    variables[target] = np.concatenate([variables[target].ravel(), variables[source].ravel()])
                case control.Row(target, source, rows, _, origin, reverse):
                    if trip >= (count := self.number(rows)):
                        raise fault(control.row_fault(origin), count)
                    variables[target] = self.shaped(source, count, variables[source].size // count)[
                        -1 - trip if reverse else trip
                    ]
                case control.Sort(target, source, _, lines, length, count, descending):
                    cells = self.shaped(source, self.number(lines), self.number(length))
                    variables[target] = sorted_positions(cells, self.number(count), descending)
                case control.While(counter, body, count, condition):
                    most, variables[counter] = None if count is None else self.number(count), np.array(0)
                    while (most is None or variables[counter] < most) and (
                        not condition or variables[condition].item()
                    ):
                        self.run(body, int(variables[counter]))
                        variables[counter] = np.array(variables[counter] + 1)
                case control.If(condition, then, otherwise):
                    self.run(then if variables[condition].item() else otherwise)
