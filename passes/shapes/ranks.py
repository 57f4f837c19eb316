"""The first half of inference: how many axes each row has."""

from functools import partial

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.ir import graph as ir
from ocannlc.formats.ir.control.bodies import Body, Branch, Repeat, Scanned, Stacked
from ocannlc.formats.ir.graph import Graph, Node
from ocannlc.formats.ir.program import MAX_RANK
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.rows import INPUT, KINDS, OUTPUT
from ocannlc.formats.ir.spec import parse_spec
from ocannlc.passes.shapes.bounds import Bounds, Conflict, Site, Unsolvable, Variable
from ocannlc.passes.shapes.control import scanned_row, stretches_to_offers, tied_pairs
from ocannlc.passes.shapes.messages import CYCLIC, Explainer
from ocannlc.passes.shapes.relations import relations


class _RankBounds(Bounds[int]):
    bottom = 0

    def join(self, first: int, second: int) -> int | None:
        # The limit also ends a cycle of rows that keep raising each other.
        return max(first, second) if max(first, second) <= MAX_RANK else None

    def meet(self, first: int, second: int) -> int:
        return min(first, second)

    def shift(self, value: int, offset: int) -> int:
        return value + offset


def _stated_ranks(operation: ir.Operation) -> tuple[int | None, ...]:
    """The ranks that an operation states itself. An open row's is None."""
    match operation:
        case ir.Input() | ir.Param():
            return tuple(None if row is None else len(row) for row in operation.rows)
        case ir.Iota():
            return 0, 0, 1
        case Body() | Repeat() | Branch():
            return 0, 0, 0
        case _ if isinstance(operation, ir.Literal | ir.Explicit):
            return 0, 0, len(operation.shape)
    return ()


def parameter_rows(graph: Graph) -> list[Site]:
    parameters = [node for node in graph.nodes if isinstance(node.operation, ir.Param)]
    return [Site(node, node.name, kind) for kind in (OUTPUT, INPUT) for node in parameters]


class Ranks:
    """The solved ranks of a graph. They hold for all its variants."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.bounds = _RankBounds()
        self.rows: dict[Ref, list[Variable[int]]] = {}
        self.variables: dict[Ref, dict[str, Variable[int]]] = {}
        self.joins: list[tuple[Site, Variable[int], list[Variable[int]]]] = []
        # Rows that must not quietly become empty.
        self.demanded: list[Variable[int]] = []
        # Rows that a spec makes longer than its row variable. Every cycle has one.
        self.lengthened: list[tuple[Site, Variable[int]]] = []
        self.stretches = stretches_to_offers(graph)
        self.explain = Explainer(graph, self.describe)
        self.solve()

    def of_rows(self, tensor: Ref) -> list[int]:
        return [self.bounds.value(row) for row in self.rows[tensor]]

    def of_variables(self, call: Ref) -> dict[str, int]:
        """The length of each row variable in the spec of a call."""
        return {name: self.bounds.value(rank) for name, rank in self.variables[call].items()}

    def describe(self, tensor: Ref, *, count_open: bool = True) -> list[list[str]]:
        operation, shown = self.explain.nodes[tensor].operation, []
        for kind, row in enumerate(self.rows.get(tensor) or ()):
            written = operation.rows[kind] if isinstance(operation, ir.Input | ir.Param) else None
            open_end = [] if row.root.closed else ["..."]
            axes = ["?"] * self.bounds.value(row) if count_open or not open_end else []
            shown.append(list(map(str, written)) if written else open_end + axes)
        return shown

    def add_spec(self, node: Node, einsum: ir.Einsum) -> None:
        bounds, spec = self.bounds, parse_spec(einsum.spec)
        variables = self.variables[node.name] = {name: bounds.new() for name in sorted(spec.variables)}
        in_operands = {row.variable for slot in spec.operands for row in slot.rows}
        slots = zip((*spec.operands, spec.result), (*einsum.operands, node.name), strict=True)
        for number, (slot, tensor) in enumerate(slots):
            for kind, row in zip(KINDS, slot.rows, strict=True):
                rank, site = self.rows[tensor][kind], Site(node, tensor, kind, slot=number)
                if slot is spec.result and row.variable is None and not row.entries:
                    bounds.fix_reduced(rank, [variables[name] for name in spec.reduced if name in variables], site)
                elif row.variable is None or row.variable not in in_operands:
                    bounds.fix(rank, len(row.entries), site)
                if row.variable is not None:
                    bounds.equate(rank, variables[row.variable], site, len(row.entries))
                    self.demanded += [] if row.implied else [rank]
                    self.lengthened += [(site, rank)] if row.entries else []

    def add_stacking(self, node: Node, operation: Scanned | Stacked) -> None:
        """One row gains or loses the axis that counts a loop's trips."""
        kind, rows = scanned_row(node, self.explain.nodes), self.rows[node.name]
        rows += self.rows[operation.source]
        gained = -1 if isinstance(operation, Scanned) else 0 if operation.joined else 1
        rows[kind] = self.bounds.new()
        self.bounds.equate(rows[kind], self.rows[operation.source][kind], Site(node, operation.source, kind), gained)

    def add(self, node: Node) -> None:
        bounds, operation = self.bounds, node.operation
        # Python numbers offer nothing.
        offers = not (isinstance(operation, ir.Literal) and not operation.shape)
        rows = self.rows[node.name] = []
        if isinstance(operation, ir.Stretch | ir.Einsum):
            rows += (bounds.new(leaf=node.name in self.stretches) for _ in KINDS)
        if isinstance(operation, Scanned | Stacked):
            self.add_stacking(node, operation)
        for kind, rank in enumerate(_stated_ranks(operation)):
            if rank and rank > MAX_RANK:
                raise UnsupportedError(f"{node.origin.place}: a tensor has at most {MAX_RANK} axes")
            site = Site(node, node.name, kind)
            rows.append(bounds.new(leaf=True) if rank is None else bounds.fixed(rank, site, known=offers))
        for relation in relations(node):
            sources = [self.rows[tensor][kind] for tensor, kind in relation.sources]
            if relation.how != "holds":
                same = sources[0] if relation.how == "equal" else bounds.widest(sources)
                rows.append(same or bounds.new())
                if same:
                    continue
            target = self.rows[relation.target][relation.kind]
            for (tensor, kind), source in zip(relation.sources, sources, strict=True):
                bounds.fit(source, target, Site(node, tensor, kind))
            if relation.how == "join":
                bounds.close_with(target, sources)
                self.joins.append((Site(node, node.name, relation.kind), target, sources))
        if isinstance(operation, ir.Compose):
            self.demanded.append(self.rows[operation.left][INPUT])
        if isinstance(operation, ir.Einsum):
            self.add_spec(node, operation)
        bounds.propagate()

    def default_open_rows(self) -> None:
        """A parameter's unknown input row becomes empty."""
        demanded = {rank.root for rank in self.demanded}
        for site in parameter_rows(self.graph):
            if site.kind == INPUT and (row := self.rows[site.tensor][INPUT]).root not in demanded:
                self.bounds.lift(row, 0, True, site, site)

    def cycle(self, row: Variable[int], site: Site, problem: str) -> ShapeError:
        """Blames a spec that lengthens this row, or else the longest row."""
        suspects = [pair for pair in self.lengthened if not pair[1].root.closed] or [(site, row)]
        site, _ = max(suspects, key=lambda pair: (pair[1].root is row.root, self.bounds.value(pair[1])))
        return Explainer(self.graph, partial(self.describe, count_open=False)).failure(site, problem)

    def check_unknown_joins(self) -> None:
        """A join of one open row is as long as that row, so no size for it helps if a spec says otherwise."""
        copies: dict[Variable[int], tuple[Variable[int], int]] = {}
        for site, result, operands in self.joins:
            root, offset = result.find()
            sources = {copies.get(row) or row.find() for row in operands if not row.root.closed}
            if len(sources) == 1 and not root.known:
                source, source_offset = copies[result] = sources.pop()
                if source is root and source_offset != offset:
                    raise self.cycle(result, site, CYCLIC)

    def check_scalars(self, node: Node, runner: Repeat | Branch) -> None:
        count = runner.count if isinstance(runner, Repeat) else None
        for what, tensor in (("condition", runner.condition), ("number of trips", count)):
            if tensor and any(self.of_rows(tensor)):
                problem = f"its {what} must have no axes, and has {sum(self.of_rows(tensor))}"
                hint = "x.max() says whether any cell is true, and oc.where chooses cell by cell"
                raise self.explain.failure(Site(node, node.name, OUTPUT), problem, (), hint)

    def check(self) -> None:
        roots = ((site, self.rows[site.tensor][site.kind].root) for site in parameter_rows(self.graph))
        if unknown := [site for site, root in roots if not (root.known or root.closed)]:
            self.check_unknown_joins()
            raise self.explain.unsized(unknown)
        for site, result, operands in self.joins:
            if (rank := self.bounds.value(result)) != (joined := max(map(self.bounds.value, operands))):
                raise self.explain.widened(site, f"{joined} axes", f"{rank}", result.root.why)
        for node in self.graph.nodes:
            if isinstance(node.operation, Repeat | Branch):
                self.check_scalars(node, node.operation)
            if isinstance(reshape := node.operation, ir.Reshape) and reshape.rank is not None:
                found = sum(self.of_rows(reshape.source))
                if found != reshape.rank:
                    raise ShapeError(f"{node.origin.place} takes {reshape.rank} axes, and was given {found}")

    def solve(self) -> None:
        try:
            for node in self.graph.nodes:
                self.add(node)
            updates = (
                (self.explain.nodes[update.tensor], update.weight, update.tensor) for update in self.graph.updates
            )
            for node, old, new in (*updates, *tied_pairs(self.graph)):
                for kind in KINDS:
                    self.bounds.equate(self.rows[old][kind], self.rows[new][kind], Site(node, old, kind))
            self.bounds.settle()
            self.default_open_rows()
            self.bounds.settle()
        except Conflict as conflict:
            if any(isinstance(rank, int) and rank > MAX_RANK for rank, _ in conflict.facts):
                row = self.rows[conflict.site.tensor][conflict.site.kind]
                raise self.cycle(row, conflict.site, f"{CYCLIC}, or than the limit of {MAX_RANK} axes") from None
            raise self.explain.rank_conflict(conflict) from None
        except Unsolvable as failure:
            # Offers of ranks can only climb for ever.
            raise self.cycle(self.rows[failure.site.tensor][failure.site.kind], failure.site, CYCLIC) from None
        self.check()
