"""The text form of the shaped stage."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, cast, get_args

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.control.bodies import Control
from ocannlc.formats.ir.indexing.axes import LOOKUP, RESULT
from ocannlc.formats.ir.indexing.index import axes, named
from ocannlc.formats.ir.indexing.symbolic import Formula
from ocannlc.formats.ir.program import Shape, TensorType
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Access, Constant, Contract, Entry, Gather, Node, Pointwise, Shaped
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.program import read_program, show_entry, show_weight
from ocannlc.formats.ir.text.syntax import PLAIN, Arguments, Records, called, fail, show_access

_RECORDS = Records(
    *(Constant, shaped.Iota, shaped.Random, shaped.Require, shaped.Caveat, shaped.Reshape, shaped.Concat),
    *(shaped.Measure, shaped.Sort, *get_args(Control)),
)


def show_node(node: Node) -> str:
    operation = node.operation
    target = syntax.show_target(node.name, len(node.shape))
    reads = [(show_access(read.tensor, read.index), syntax.TIGHTEST) for read in shaped.accesses(operation)]
    match operation:
        case Pointwise(function):
            text, _ = syntax.show_function(function, reads)
        case Contract(loops, result, _, reduction, combine, limit):
            target = show_access(node.name, result)
            term, _ = syntax.show_function(combine, reads) if len(reads) > 1 else reads[0]
            below = f", where={limit.index} < {limit.tensor}" if limit else ""
            text = f"{reduction}({term}, loops={list(loops)}{below})"
        case Gather(extent=extent, wrap=wrap, origin=origin):
            options = f"extent={extent}, wrap={wrap}, origin={syntax.show_string(origin)}"
            text = f"gather({reads[0][0]}, {reads[1][0]}, {options})"
        case shaped.Scatter(base, loops, _, _, reduction, wrap, origin):
            options = f'loops={list(loops)}, reduction="{reduction}", wrap={wrap}, origin={syntax.show_string(origin)}'
            target, text = node.name, f"scatter({base}, {reads[0][0]}, {reads[1][0]}, {options})"
        case Constant(value) if not isinstance(value, Formula):
            target, text = node.name, f"constant({syntax.show_number(value, node.dtype)})"
        case _:
            target, text = node.name, _RECORDS.show(operation)
    return f"{target}: {TensorType(node.dtype, node.shape)} = {text}"


def show_entries(entries: Iterable[Entry]) -> Iterator[str]:
    for entry in entries:
        yield from show_entry(entry, map(show_node, entry.nodes))


def show(program: Shaped) -> Iterator[str]:
    yield from map(show_weight, program.weights)
    yield from show_entries(program.entries)


def _read_access(node: ast.expr, loops: Shape, looked_up: Shape = ()) -> Access:
    in_scope = named(RESULT, axes(RESULT, loops)) | named(LOOKUP, axes(LOOKUP, looked_up))
    return Access(*syntax.read_access(node, in_scope.get))


def _read_contract(target: ast.expr, call: ast.Call) -> tuple[Ref, Contract]:
    given = Arguments(call, "term", "loops", "where")
    loops, limit = syntax.read_shape(given["loops"]), None
    combine, terms = syntax.read_function(given["term"]) or ("mul", [given["term"]])
    if combine not in ("mul", "add"):
        fail(call, "a reduction takes one tensor, or the product or sum of two")
    result, *reads = (_read_access(term, loops) for term in (target, *terms))
    if "where" in given:
        index, bound = syntax.read_limit(given["where"])
        limit = shaped.Limit(syntax.read_index(index, named(RESULT, axes(RESULT, loops)).get), PLAIN.read(Ref, bound))
    reduction = syntax.read_reduction(call.func)
    return result.tensor, Contract(loops, result.index, tuple(reads), reduction, cast(Any, combine), limit)


def _read_operation(value: ast.expr, kind: TensorType) -> shaped.Operation:
    if called(value) == "gather":
        given = Arguments(value, "table", "indices", "extent", "wrap", "origin")
        extent = syntax.read_size(given["extent"])
        table, indices = (_read_access(given[name], kind.shape, (extent,)) for name in ("table", "indices"))
        return Gather(table, indices, extent, given.read("wrap", bool), given.read("origin", str))
    if called(value) == "scatter":
        given = Arguments(value, "base", "values", "indices", "loops", "reduction", "wrap", "origin")
        base, loops = given.read("base", Ref), syntax.read_shape(given["loops"])
        values, indices = (_read_access(given[name], loops) for name in ("values", "indices"))
        reduction, wrap = syntax.read_reduction(given["reduction"]), given.read("wrap", bool)
        return shaped.Scatter(base, loops, values, indices, reduction, wrap, given.read("origin", str))
    if called(value) not in _RECORDS.classes and (found := syntax.read_function(value)):
        return Pointwise(found[0], tuple(_read_access(read, kind.shape) for read in found[1]))
    operation: shaped.Operation = _RECORDS.read(cast(Any, shaped.Operation), value)
    if isinstance(operation, Constant) and kind.dtype.is_float:
        return Constant(kind.dtype.convert(operation.value))
    return operation


def _read_node(statement: ast.stmt) -> Node:
    if not isinstance(statement, ast.AnnAssign) or statement.value is None:
        fail(statement, "expected `name[i0, ...]: type = operation`")
    kind, value = syntax.read_type(statement.annotation), statement.value
    if isinstance(value, ast.Call) and len(value.args) == 1 and "loops" in [k.arg for k in value.keywords]:
        name, contract = _read_contract(statement.target, value)
        return Node(name, kind.dtype, kind.shape, contract)
    name = syntax.read_target(statement.target, len(kind.shape))
    return Node(name, kind.dtype, kind.shape, _read_operation(value, kind))


def read(statements: list[ast.stmt]) -> Shaped:
    def entry(own: list[ast.stmt], _: object, sizes: object = (), **shared: Any) -> Entry:
        return Entry(nodes=tuple(map(_read_node, own)), **shared)

    return Shaped(*read_program(statements, entry))
