"""The first half of inference: how many axes each row has."""

from functools import partial

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import graph as ir
from ocannlc.formats.ir.graph import Graph, Node
from ocannlc.formats.ir.program import MAX_RANK
from ocannlc.formats.ir.rows import BATCH, INPUT, KIND_NAMES, KINDS, OUTPUT
from ocannlc.formats.ir.spec import parse_spec
from ocannlc.passes.shapes.bounds import Bounds, Conflict, Site, Unsolvable, Variable
from ocannlc.passes.shapes.messages import CYCLIC, Explainer
from ocannlc.passes.shapes.relations import relations


@frozen
class Ranks:
    rows: dict[Ref, tuple[int, ...]]
    # For each call with a spec, the length of each row variable.
    variables: dict[Ref, dict[str, int]]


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
        case ir.Input(_, batch, inputs, outputs):
            return len(batch), len(inputs), len(outputs)
        case ir.Param(input=inputs_or_open, output=outputs_or_open):
            return 0, *(None if row is None else len(row) for row in (inputs_or_open, outputs_or_open))
        case ir.Iota():
            return 0, 0, 1
        case _ if isinstance(operation, ir.Literal | ir.Explicit):
            return 0, 0, len(operation.shape)
    return ()


class _Solver:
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
        self.explain = Explainer(graph, self.describe)

    def describe(self, tensor: Ref, *, count_open: bool = True) -> list[list[str]]:
        node = self.explain.nodes[tensor]
        shown = []
        for kind, row in enumerate(self.rows.get(tensor) or ()):
            written = getattr(node.operation, KIND_NAMES[kind], None)
            open_end = [] if row.root()[0].closed else ["..."]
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

    def add(self, node: Node) -> None:
        bounds, operation = self.bounds, node.operation
        # Python numbers offer nothing.
        offers = not (isinstance(operation, ir.Literal) and not operation.shape)
        rows = self.rows[node.name] = []
        if isinstance(operation, ir.Stretch | ir.Einsum):
            rows += (bounds.new(leaf=isinstance(operation, ir.Stretch)) for _ in KINDS)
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
        demanded = {rank.root()[0] for rank in self.demanded}
        for node in self.graph.nodes:
            if isinstance(node.operation, ir.Param) and (row := self.rows[node.name][INPUT]).root()[0] not in demanded:
                site = Site(node, node.name, INPUT)
                self.bounds.lift(row, 0, True, site, site)

    def cycle(self, row: Variable[int], site: Site, problem: str) -> ShapeError:
        """Blames a spec that lengthens this row, or else the longest row."""
        root, _ = row.root()
        suspects = [pair for pair in self.lengthened if not pair[1].root()[0].closed] or [(site, row)]
        site, _ = max(suspects, key=lambda pair: (pair[1].root()[0] is root, self.bounds.value(pair[1])))
        return Explainer(self.graph, partial(self.describe, count_open=False)).failure(site, problem)

    def check_unknown_joins(self) -> None:
        """A join of one open row is as long as that row, so no size for it helps if a spec says otherwise."""
        copies: dict[Variable[int], tuple[Variable[int], int]] = {}
        for site, result, operands in self.joins:
            root, offset = result.root()
            sources = {copies.get(row) or row.root() for row in operands if not row.root()[0].closed}
            if len(sources) == 1 and not root.known:
                source, source_offset = copies[result] = sources.pop()
                if source is root and source_offset != offset:
                    raise self.cycle(result, site, CYCLIC)

    def check(self) -> None:
        unknown = [
            Site(node, node.name, kind)
            for kind in (OUTPUT, INPUT)
            for node in self.graph.nodes
            if isinstance(node.operation, ir.Param)
            and not ((root := self.rows[node.name][kind].root()[0]).known or root.closed)
        ]
        if unknown:
            self.check_unknown_joins()
            raise self.explain.unsized(unknown)
        for site, result, operands in self.joins:
            if (rank := self.bounds.value(result)) != (joined := max(map(self.bounds.value, operands))):
                raise self.explain.widened(site, f"{joined} axes", f"{rank}", result.root()[0].why)

    def solve(self) -> Ranks:
        try:
            for node in self.graph.nodes:
                self.add(node)
            for update in self.graph.updates:
                for kind in (BATCH, INPUT, OUTPUT):
                    site = Site(self.explain.nodes[update.tensor], update.weight, kind)
                    self.bounds.equate(self.rows[update.weight][kind], self.rows[update.tensor][kind], site)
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
        value = self.bounds.value
        ranks = Ranks(
            {name: tuple(map(value, rows)) for name, rows in self.rows.items()},
            {name: {v: value(rank) for v, rank in found.items()} for name, found in self.variables.items()},
        )
        for node in self.graph.nodes:
            if isinstance(reshape := node.operation, ir.Reshape) and reshape.rank is not None:
                found = sum(ranks.rows[reshape.source])
                if found != reshape.rank:
                    raise ShapeError(f"{node.origin.place} takes {reshape.rank} axes, and was given {found}")
        return ranks


def solve_ranks(graph: Graph) -> Ranks:
    return _Solver(graph).solve()
