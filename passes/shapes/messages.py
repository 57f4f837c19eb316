"""Shape errors, in the terms of the user's own program."""

from collections.abc import Callable, Iterable, Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir import graph as ir
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.graph import Graph, Node
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.rows import KIND_NAMES, format_rows
from ocannlc.formats.ir.spec import parse_spec
from ocannlc.passes.shapes.bounds import Conflict, Site

CYCLIC = "a row would have to be longer than itself"
_MOST_LISTED = 10
_NEVER_WIDENED = "a use never widens a result; wrap it in oc.stretch to give it the shape that the use needs"
_CONTROL: dict[type, str] = {
    bodies.Repeat: "loop",
    bodies.Carried: "the state of a loop",
    bodies.Scanned: "scan",
    bodies.Branch: "branch",
    bodies.Chosen: "branch",
}
_CONTROL_HINTS: dict[type, str] = {
    bodies.Repeat: "a loop's state has one shape, before and after each trip",
    bodies.Scanned: 'a scan runs along the first batch axis; oc.einsum("|t... => t|...", x) makes one',
    bodies.Chosen: "both sides of a branch must give the same shape",
}


def line_of(node: Node) -> str:
    return f"{node.origin.place}: {node.origin.code}" if node.origin.code else node.origin.place


def _operation(node: Node) -> str:
    match node.operation:
        case ir.Einsum(spec=spec, call=call):
            return f'{call} "{spec}"'
        case ir.Pointwise(function):
            return function
        case ir.Compose():
            return "compose (@)"
        case ir.Input(name):
            return f"input {name!r}"
        case ir.Param(name):
            return f"parameter {name!r}" if name else "a constant"
    return _CONTROL.get(type(node.operation)) or type(node.operation).__name__.lower()


class Explainer:
    """`describe` gives a tensor's rows, as far as they are known."""

    def __init__(self, graph: Graph, describe: Callable[[Ref], list[list[str]]]) -> None:
        self.nodes = {node.name: node for node in graph.nodes}
        self.describe = describe

    def tensor(self, name: Ref) -> str:
        node = self.nodes[name]
        if isinstance(node.operation, bodies.Entered):
            return self.tensor(node.operation.source)
        if isinstance(node.operation, bodies.Carried):
            return _operation(node)
        if not node.origin.code and not isinstance(node.operation, ir.Leaf):
            return f"the result of {node.origin.place}"
        return _operation(node) if isinstance(node.operation, ir.Leaf) else f"the result of {_operation(node)}"

    def row(self, site: Site) -> str:
        axis = "" if site.axis is None else f"axis {site.axis} of "
        return f"{axis}the {KIND_NAMES[site.kind]} row of {self.tensor(site.tensor)}"

    def _operands(self, site: Site) -> list[tuple[str, Ref]]:
        operation = site.node.operation
        if isinstance(operation, bodies.Repeat):
            return [("its next value", new) for old, new in operation.carried if old == site.tensor]
        # The first is a body, or what runs it.
        operands = ir.operands(operation)[1 if isinstance(operation, bodies.Control) else 0 :]
        shown = () if isinstance(operation, bodies.Branch) else operands
        return [(f"operand {number}", name) for number, name in enumerate(shown, 1)]

    def failure(
        self, site: Site, problem: str, facts: Iterable[tuple[object, Site | None]] = (), *hints: str
    ) -> ShapeError:
        node = site.node
        lines = [f"{_operation(node)}: {problem}", f"  at {line_of(node)}"]
        if site.axis is not None or site.tensor != node.name:
            lines.append(f"  in {self.row(site)}")
        for role, name in self._operands(site):
            lines.append(f"  {role} is {format_rows(self.describe(name))}, {self.tensor(name)}")
        for value, why in facts:
            if why is not None:
                written = why.tensor == why.node.name
                source = self.row(why) if written and why.slot is None else _operation(why.node)
                lines += [f"  {value} comes from {source}", f"    at {line_of(why.node)}"]
        hints = hints or tuple(filter(None, [_CONTROL_HINTS.get(type(node.operation))]))
        return ShapeError("\n".join([*lines, *(f"  hint: {hint}" for hint in hints)]))

    def _omitted_row(self, *sites: Site | None) -> list[str]:
        for site in sites:
            if site and site.slot is not None and isinstance(einsum := site.node.operation, ir.Einsum):
                spec = parse_spec(einsum.spec)
                slot = (*spec.operands, spec.result)[site.slot]
                if slot.rows[site.kind].implied:
                    return [
                        f'"{slot.text}" means "{slot.spelled_out()}", and all slots share each `...`; '
                        f"write `{('|', '->')[site.kind]}` with nothing before it for no {KIND_NAMES[site.kind]} axes"
                    ]
        return []

    def size_conflict(self, conflict: Conflict, written_one: bool) -> ShapeError:
        (first, _), (second, _) = conflict.facts
        hints = ["a size 1 that was written does not broadcast"] if written_one else []
        hints += self._omitted_row(conflict.site)
        return self.failure(conflict.site, f"the sizes {first} and {second} conflict", conflict.facts, *hints)

    def rank_conflict(self, conflict: Conflict) -> ShapeError:
        site = conflict.site
        ranks = [rank for rank, _ in conflict.facts if isinstance(rank, int)]
        if not ranks:
            return self.failure(site, CYCLIC)
        if isinstance(site.node.operation, bodies.Scanned) and min(ranks) < 0:
            return self.failure(site, "there is no axis to scan")
        facts = [(f"a row of {rank}", why) for rank, why in conflict.facts]
        hints = self._omitted_row(site, *(why for _, why in conflict.facts))
        narrow = self.nodes[site.tensor].operation
        if isinstance(narrow, ir.Pointwise | ir.Compose | ir.Transpose | ir.Literal) and ranks[0] < ranks[1]:
            hints += [_NEVER_WIDENED] if site.slot is not None else []
        return self.failure(site, f"rows of {ranks[0]} and {ranks[1]} axes conflict", facts, *hints)

    def widened(self, site: Site, found: str, wanted: str, why: Site | None) -> ShapeError:
        problem = f"its {KIND_NAMES[site.kind]} row has {found}, where a use needs {wanted}"
        return self.failure(site, problem, [(wanted, why)], _NEVER_WIDENED)

    def unsized(self, sites: Sequence[Site]) -> ShapeError:
        lines = []
        for site in sites[:_MOST_LISTED]:
            shape = format_rows(self.describe(site.tensor))
            lines.append(f"nothing sizes {self.row(site)}, which is {shape}; give it {KIND_NAMES[site.kind]}=")
            lines.append(f"  at {line_of(site.node)}")
        if len(sites) > _MOST_LISTED:
            lines.append(f"and {len(sites) - _MOST_LISTED} more")
        return ShapeError("\n".join(lines))

    def unsized_labels(self, node: Node, names: Sequence[str]) -> ShapeError:
        hint = f'give it a size, as in dims={{"{names[-1]}": 2}}'
        return self.failure(Site(node, node.name, 0), f"nothing sizes {' or '.join(names)}", (), hint)
