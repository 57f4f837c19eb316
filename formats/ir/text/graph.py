"""The text form of the graph stage."""

import ast
import re
import typing
from collections.abc import Iterator
from typing import Any

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.data import Data
from ocannlc.formats.ir.graph import Graph, Node, Origin
from ocannlc.formats.ir.program import Update
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.rows import Dim, Row, parse_row
from ocannlc.formats.ir.sizes import CALCULATIONS, Calc, Captured, Cell, Extent, Inner, Loop, Named, Size
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.syntax import PLAIN, Arguments, Phrase, Records, called, fail


def _has_short_form(row: Row) -> bool:
    """An imported model may have sizes that users cannot write in a row, such as 0 or the name `max(a, b)`."""
    try:
        return parse_row(",".join(map(str, row))) == row
    except ShapeError:
        return False


class _GraphRecords(Records):
    """Adds size expressions, and rows as users write them."""

    def phrase(self, size: Size) -> Phrase:
        if isinstance(size, Calc):
            return syntax.show_function(size.function, list(map(self.phrase, size.operands)))
        return size.name if isinstance(size, Loop) else super().show(size), syntax.TIGHTEST

    def show(self, value: Any, **options: Any) -> str:
        if isinstance(value, tuple) and value and isinstance(value[0], Dim) and _has_short_form(value):
            return f"row({syntax.show_string(','.join(map(str, value)))})"
        return self.phrase(value)[0] if isinstance(value, Calc | Loop) else super().show(value, **options)

    def value(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and re.fullmatch(r"[ikp]\d+", node.id):
            return Loop(node.id)
        function, operands = syntax.read_function(node) or ("", [])
        if function == "row" and len(operands) == 1:
            text = PLAIN.read(str, operands[0])
            try:
                return parse_row(text)
            except ShapeError as error:
                fail(operands[0], str(error))
        if function in CALCULATIONS:
            return Calc(function, tuple(map(self.value, operands)))
        return super().value(node)


_RECORDS = _GraphRecords(
    *(*typing.get_args(graph.Operation), *typing.get_args(Data), graph.Read, Origin, Update, Dim),
    *(Named, Extent, Captured, Cell, Inner),
)


def show(program: Graph) -> Iterator[str]:
    origin = None
    for node in program.nodes:
        if node.origin != origin:
            origin = node.origin
            yield from ("", _RECORDS.show(origin))
        yield f"{node.name}: {node.dtype} = {_RECORDS.show(node.operation)}"
    yield ""
    for name, tensor in program.outputs:
        yield f"output({syntax.show_string(name)}, {tensor})"
    yield from map(_RECORDS.show, program.updates)


def read(statements: list[ast.stmt]) -> Graph:
    nodes, outputs, updates, origin = [], [], [], None
    for statement in statements:
        match called(statement), statement:
            case "origin", _:
                origin = _RECORDS.read(Origin, statement)
            case "update", _:
                updates.append(_RECORDS.read(Update, statement))
            case "output", _:
                given = Arguments(statement, "name", "tensor")
                outputs.append((given.read("name", str), given.read("tensor", Ref)))
            case _, ast.AnnAssign(target=target, annotation=dtype, value=ast.expr() as call):
                operation: Any = _RECORDS.read(typing.cast(Any, graph.Operation), call)
                place = origin or Origin(f"line {statement.lineno}")
                nodes.append(Node(PLAIN.read(Ref, target), syntax.read_dtype(dtype), operation, place))
            case _:
                fail(statement, "expected `name: type = operation(...)`, origin(...) or output(...)")
    return Graph(tuple(nodes), tuple(outputs), tuple(updates))
