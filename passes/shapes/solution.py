"""The second half of inference: the size of each axis."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir import graph as ir
from ocannlc.formats.ir import sizes
from ocannlc.formats.ir.control.bodies import Control
from ocannlc.formats.ir.graph import Graph, Node
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import Index
from ocannlc.formats.ir.indexing.symbolic import Formula, is_free, surely
from ocannlc.formats.ir.refs import Ref, parts
from ocannlc.formats.ir.rows import KINDS, OUTPUT, in_memory_order
from ocannlc.formats.ir.sizes import Captured, Cell, Extent, Inner, Leaf, Loop, Named, Size
from ocannlc.formats.ir.spec import Entry, Fixed, Label, Parts, Strided, parse_spec
from ocannlc.passes.shapes.bounds import Conflict, Site, Unsolvable, Variable
from ocannlc.passes.shapes.computed import Computed
from ocannlc.passes.shapes.control import ControlSizes, body_of, tied_pairs
from ocannlc.passes.shapes.equations import UNIT, Axis, AxisSize, SizeBounds, inferred
from ocannlc.passes.shapes.free_sizes import FreeSizes
from ocannlc.passes.shapes.messages import Explainer
from ocannlc.passes.shapes.ranks import Ranks, parameter_rows
from ocannlc.passes.shapes.relations import Relation, relations

Labels = dict[str, list[Axis]]


def _resolved(item: Entry | Axis, labels: Labels) -> Entry | Axis:
    """An entry that has just the size of a label becomes that label's axis."""
    if isinstance(item, Label):
        return labels[item.name][0]
    if isinstance(item, Strided) and item.stride == 1 and (item.padded or item.kernel is None):
        return labels[item.label][0]
    return item


class Solution:
    """The solved sizes of one variant of a graph."""

    def __init__(self, graph: Graph, ranks: Ranks, free: FreeSizes) -> None:
        self.graph, self.ranks, self.free = graph, ranks, free
        self.bounds = SizeBounds(free)
        # Each tensor's rows of axes, and for each call with a spec, the axes of its labels and variables.
        self.axes: dict[Ref, list[list[Axis]]] = {}
        self.labels: dict[Ref, Labels] = {}
        self.explain = Explainer(graph, self.described)
        self.joins: list[tuple[Site, Axis, list[Axis]]] = []
        self.fixed_indices: list[tuple[Site, Axis, int]] = []
        # Axes that become units if nothing sizes them.
        self.free_labels: list[tuple[Site, Axis]] = []
        self.stretched: list[tuple[Site, Axis]] = []
        self.control = ControlSizes(self)
        self.solve()
        self.rows = {name: [list(map(self.bounds.size, row)) for row in rows] for name, rows in self.axes.items()}
        self.shapes = {name: tuple(in_memory_order(rows)) for name, rows in self.rows.items()}

    def described(self, tensor: Ref) -> list[list[str]]:
        return [[str(self.bounds.settled(axis) or "?") for axis in row] for row in self.axes.get(tensor, ())]

    def axes_of(self, size: Extent | Captured) -> list[Axis]:
        if isinstance(size, Captured):
            return self.labels[size.tensor][size.label]
        found = in_memory_order(self.axes[size.tensor])
        if not 0 <= size.axis < len(found):
            raise ShapeError(f"{size.tensor} has no axis {size.axis}")
        return [found[size.axis]]

    def axes_in(self, size: Size) -> list[Axis]:
        return [axis for part in parts(size) if isinstance(part, Extent | Captured) for axis in self.axes_of(part)]

    def evaluate(self, size: Size, loops: Mapping[AxisName, Index] | None = None) -> Any:
        def value_of(leaf: Leaf) -> Any:
            if isinstance(leaf, Cell):
                self.free.deciding.add(leaf.tensor)
                return Computed(str(self.explain.nodes[leaf.tensor].dtype), (), leaf.tensor)
            if isinstance(leaf, Inner):
                return self.free.inner(self.evaluate(leaf.size), leaf.body)
            if isinstance(leaf, Loop):
                if loops is None or leaf.name not in loops:
                    raise ShapeError(f"there is no loop {leaf.name} here")
                return loops[AxisName(leaf.name)]
            if isinstance(leaf, Named):
                return self.free.size_named(leaf.name)
            return prod(map(self.bounds.size, self.axes_of(leaf)))

        return sizes.evaluate(size, value_of, self.free.calculate)

    def extent(self, size: Size, least: int = 0) -> int:
        value: int = self.free.whole(self.evaluate(size))
        if isinstance(value, Formula):
            self.free.require_at_most(0, value)
        elif type(value) is not int or value < least:
            raise ShapeError(f"a size comes to {value}, and must be a whole number of at least {least}")
        return value

    def derive(self, axis: Axis, size: Size, site: Site, *, explicit: bool, basis: str = "") -> None:
        """Size an axis by an expression, as soon as all that it mentions is known."""
        if isinstance(size, int) and size > 1:
            self.bounds.set_size(axis, AxisSize(size, basis), site)
            return
        needed = self.axes_in(size)

        def rule() -> None:
            if all(map(self.bounds.settled, needed)):
                try:
                    value = self.extent(size, least=0 if explicit else 1)
                except ShapeError as error:
                    raise Unsolvable(site, str(error)) from None
                if explicit or not needed:
                    self.bounds.set_size(axis, inferred(value) if explicit else AxisSize(value, basis), site)
                else:
                    is_one_axis = isinstance(size, Captured) and len(needed) == 1
                    copied = self.bounds.value(needed[0]).basis if is_one_axis else basis
                    self.bounds.propose(axis, AxisSize(value, copied), site)

        self.bounds.watch(needed, rule)

    def add_stated(self, node: Node) -> None:
        operation, rows = node.operation, self.axes[node.name]
        if isinstance(operation, ir.Input | ir.Param):
            for kind, written in enumerate(operation.rows):
                for position, dim in enumerate(written or ()):
                    axis, site = rows[kind][position], Site(node, node.name, kind, position)
                    self.derive(axis, dim.size, site, explicit=operation.explicit, basis=dim.basis)
        elif isinstance(operation, ir.Iota):
            site = Site(node, node.name, OUTPUT, 0)
            self.derive(rows[OUTPUT][0], operation.size, site, explicit=operation.explicit)
        elif isinstance(operation, ir.Literal | ir.Explicit):
            for position, (axis, size) in enumerate(zip(rows[OUTPUT], operation.shape, strict=True)):
                self.derive(axis, size, Site(node, node.name, OUTPUT, position), explicit=True)

    def add_relation(self, node: Node, relation: Relation) -> None:
        """Rows align at their right ends."""
        targets = self.axes[relation.target][relation.kind]
        for back, target in enumerate(reversed(targets), 1):
            rows = [(name, kind, row) for name, kind in relation.sources if back <= len(row := self.axes[name][kind])]
            sources = [row[-back] for _, _, row in rows]
            if relation.how == "join" and (same := self.bounds.widest(sources)):
                targets[-back] = same
                continue
            for tensor, kind, row in rows:
                self.bounds.fit(row[-back], target, Site(node, tensor, kind, len(row) - back))
            site = Site(node, relation.target, relation.kind, len(targets) - back)
            if relation.how == "join":
                self.bounds.close_with(target, sources)
                self.joins.append((site, target, sources))
            elif isinstance(node.operation, ir.Stretch):
                self.stretched.append((site, target))

    def add_arithmetic(self, entry: Strided | Parts, axis: Axis, labels: Labels, site: Site) -> None:
        bounds = self.bounds

        def shown(label: str | int) -> str:
            return str(label) if isinstance(label, int) else bounds.shown(labels[label][0], label.upper())

        def require(terms: dict[str, int], constant: int, formula: str, *names: str | int) -> None:
            def text() -> str:
                return f"{bounds.shown(axis, '?')} = {formula.format(*map(shown, names))}"

            scaled = [(labels[label][0], scale) for label, scale in terms.items()]
            bounds.linear([(axis, -1), *scaled], constant, site, text)

        match entry:
            case Strided(label, stride, kernel=kernel, padded=padded) if padded or kernel is None:
                require({label: stride}, 0, f"{stride}*{{}}", label)
            case Strided(label, stride, kernel=str(kernel), dilation=dilation):
                terms = {label: stride + dilation} if label == kernel else {label: stride, kernel: dilation}
                require(terms, 1 - stride - dilation, f"{stride}*({{}}-1) + {dilation}*({{}}-1) + 1", label, kernel)
            case Parts(pieces):
                room = sum(piece for piece in pieces if isinstance(piece, int))
                named = {piece: 1 for piece in pieces if isinstance(piece, str)}
                require(named, room, " + ".join(["{}"] * len(pieces)), *pieces)

    def add_spec(self, node: Node, einsum: ir.Einsum) -> None:
        spec = parse_spec(einsum.spec)
        counts = dict.fromkeys(sorted(spec.labels), 1) | self.ranks.of_variables(node.name)
        labels = {name: [self.bounds.new() for _ in range(count)] for name, count in counts.items()}
        self.labels[node.name] = labels
        slots = zip((*spec.operands, spec.result), (*einsum.operands, node.name), strict=True)
        matched: dict[Axis, list[tuple[Axis, Site]]] = defaultdict(list)
        for number, (slot, tensor) in enumerate(slots):
            if in_result := slot is spec.result:
                for label, axes in matched.items():
                    self.bounds.match(label, axes)
            for kind, row in zip(KINDS, slot.rows, strict=True):
                items: list[Entry | Axis] = [*row.before, *labels.get(row.variable or "", ()), *row.after]
                for position, (item, axis) in enumerate(zip(items, self.axes[tensor][kind], strict=True)):
                    site = Site(node, tensor, kind, position, number)
                    match _resolved(item, labels):
                        case Variable() as label if in_result:
                            self.bounds.equate(axis, label, site)
                        case Variable() as label:
                            matched[label].append((axis, site))
                        case Fixed(0) if in_result:
                            self.bounds.fix_reduced(axis, [a for name in spec.reduced for a in labels[name]], site)
                        case Fixed(index) if in_result:
                            self.bounds.fix(axis, AxisSize(index + 1), site)
                        case Fixed(index):
                            self.fixed_indices.append((site, axis, index))
                        case Strided() | Parts() as entry:
                            self.add_arithmetic(entry, axis, labels, site)
        site = Site(node, node.name, OUTPUT)
        for name, size in einsum.dims:
            if isinstance(size, Captured):
                wanted = self.axes_of(size)
            else:
                self.derive((wanted := [self.bounds.new()])[0], size, site, explicit=False)
            self.bounds.products(labels[name], wanted, site, name)
        self.free_labels += [(site, labels[name][0]) for name in sorted(spec.free_labels())]

    def add(self, node: Node) -> None:
        self.free.tensor, self.free.origin = node.name, node.origin.place
        is_leaf = isinstance(node.operation, ir.Param) or node.name in self.ranks.stretches
        ranks = self.ranks.of_rows(node.name)
        self.axes[node.name] = [[self.bounds.new(leaf=is_leaf) for _ in range(rank)] for rank in ranks]
        self.add_stated(node)
        if isinstance(node.operation, Control):
            self.control.add(node, node.operation)
        for relation in () if isinstance(node.operation, Control) else relations(node):
            if relation.how == "equal":
                source, kind = relation.sources[0]
                self.axes[node.name][relation.kind] = self.axes[source][kind]
            else:
                self.add_relation(node, relation)
        if isinstance(node.operation, ir.Einsum):
            self.add_spec(node, node.operation)
        self.bounds.propagate()

    def tie(self, node: Node, old: Ref, new: Ref) -> None:
        for kind in KINDS:
            pairs = zip(self.axes[old][kind], self.axes[new][kind], strict=True)
            for position, pair in enumerate(pairs):
                site = Site(node, old, kind, position)
                self.bounds.match(self.bounds.new(), [(axis, site) for axis in pair])

    def close_down(self, optional: list[tuple[Site, Axis]]) -> None:
        """What nothing has widened is a unit: first optional axes, then leaves, and then any other."""
        bounds = self.bounds
        for site, axis in [(site, axis) for site, axis in optional if not axis.root.known]:
            bounds.lift(axis, UNIT, True, site, site)
        bounds.settle()
        for leaves_only in (True, False):
            while units := [axis for axis in bounds.open_roots() if axis.known and (axis.leaf or not leaves_only)]:
                for axis in units:
                    bounds.close(axis)
                bounds.settle()

    def check_parameters(self) -> None:
        unknown = []
        for row in parameter_rows(self.graph):
            axes = self.axes[row.tensor][row.kind]
            unknown += [replace(row, axis=position) for position, axis in enumerate(axes) if not axis.root.closed]
        if unknown:
            raise self.explain.unsized(unknown)

    def check(self) -> None:
        bounds = self.bounds
        for node in self.graph.nodes:
            labels = self.labels.get(node.name, {})
            if names := [name for name, axes in labels.items() if not all(map(bounds.settled, axes))]:
                raise self.explain.unsized_labels(node, names)
        for site, result, operands in self.joins:
            if (found := bounds.value(result)).size != 1 and found not in map(bounds.value, operands):
                raise self.explain.widened(site, "a unit", str(found), result.root.why)
        for site, axis, position in self.fixed_indices:
            if is_free(bounds.size(axis)) and not surely(bounds.size(axis), position):
                self.free.require_at_most(position + 1, bounds.size(axis))
            elif position >= bounds.size(axis):
                raise Unsolvable(site, f"the index {position} is not below the size {bounds.size(axis)}", [axis])

    def reconcile(self, conflict: Conflict) -> None:
        """Two sizes that differ may still be equal in a call, if one of them is free."""
        found = [value for value, _ in conflict.facts if isinstance(value, AxisSize)]
        if len(found) == 2 and found[0].basis == found[1].basis and is_free(found[0].size, found[1].size):
            with suppress(ShapeError):
                self.free.require_broadcast(found[0].size, found[1].size)

    def solve(self) -> None:
        try:
            for node in self.graph.nodes:
                self.add(node)
            for update in self.graph.updates:
                self.tie(self.explain.nodes[update.tensor], update.weight, update.tensor)
            for node, old, new in tied_pairs(self.graph):
                if not body_of(node, self.explain.nodes).explicit:
                    self.tie(node, old, new)
            self.free.tensor = Ref("")
            self.bounds.settle()
            self.bounds.offer_through_equations()
            self.close_down(self.free_labels)
            # Before a stretch gives up, because its units would size the parameters around it.
            self.check_parameters()
            if self.stretched:
                self.close_down(self.stretched)
            self.check()
        except Conflict as conflict:
            self.reconcile(conflict)
            ones = [value for value, _ in conflict.facts if isinstance(value, AxisSize) and value.size == 1]
            raise self.explain.size_conflict(conflict, any(not one.unit for one in ones)) from None
        except Unsolvable as failure:
            facts = [(size, axis.root.why) for axis in failure.involved if (size := self.bounds.settled(axis))]
            raise self.explain.failure(failure.site, failure.problem, facts) from None
