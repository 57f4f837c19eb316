"""The text form of the shaped stage."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.axes import LOOKUP, RESULT
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.index import extents_of
from ocannlc.formats.ir.program import Shape, TensorType
from ocannlc.formats.ir.shaped import Access, Constant, Contract, Entry, Gather, Node, Pointwise, Shaped
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.program import read_program, show_entry, show_weight
from ocannlc.formats.ir.text.syntax import PLAIN, Records, called, fail, keyword, show_access

_RECORDS = Records(Constant, shaped.Iota, shaped.Random, shaped.Require, shaped.Caveat, shaped.Reshape, shaped.Concat)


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
        case Constant(value):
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


def _read_contract(target: ast.expr, call: ast.Call) -> tuple[Access, Contract]:
    syntax.only_keywords(call, "loops", "where")
    loops = keyword(call, "loops", Shape)
    extents = extents_of(RESULT, loops)
    combine, terms = syntax.read_function(call.args[0]) or ("mul", call.args)
    if combine not in ("mul", "add"):
        fail(call, "a reduction takes one tensor, or the product or sum of two")
    result, *reads = (Access(*syntax.read_access(term, extents)) for term in (target, *terms))
    reduction: Any = PLAIN.read(cast(Any, Reduction), call.func)
    sides = syntax.read_limit(call)
    limit = shaped.Limit(syntax.read_index(sides[0], extents), PLAIN.read(Ref, sides[1])) if sides else None
    return result, Contract(loops, result.index, tuple(reads), reduction, cast(Any, combine), limit)


def _read_operation(value: ast.expr, kind: TensorType) -> shaped.Operation:
    extents = extents_of(RESULT, kind.shape)
    if isinstance(value, ast.Call) and called(value) == "gather" and len(value.args) == 2:
        syntax.only_keywords(value, "extent", "wrap", "origin")
        extent = keyword(value, "extent", int)
        table, indices = (Access(*syntax.read_access(read, extents | {LOOKUP.axis(0): extent})) for read in value.args)
        return Gather(table, indices, extent, keyword(value, "wrap", bool), keyword(value, "origin", str))
    if isinstance(value, ast.Call) and called(value) == "scatter" and len(value.args) == 3:
        syntax.only_keywords(value, "loops", "reduction", "wrap", "origin")
        base, loops = PLAIN.read(Ref, value.args[0]), keyword(value, "loops", Shape)
        values, indices = (Access(*syntax.read_access(read, extents_of(RESULT, loops))) for read in value.args[1:])
        reduction, wrap = keyword(value, "reduction", cast(Any, Reduction)), keyword(value, "wrap", bool)
        return shaped.Scatter(base, loops, values, indices, reduction, wrap, keyword(value, "origin", str))
    if called(value) not in _RECORDS.classes and (found := syntax.read_function(value)):
        return Pointwise(found[0], tuple(Access(*syntax.read_access(read, extents)) for read in found[1]))
    operation: shaped.Operation = _RECORDS.read(cast(Any, shaped.Operation), value)
    if isinstance(operation, Constant) and kind.dtype.is_float:
        return replace(operation, value=kind.dtype.convert(operation.value))
    return operation


def _read_node(statement: ast.stmt) -> Node:
    if not isinstance(statement, ast.AnnAssign) or statement.value is None:
        fail(statement, "expected `name[i0, ...]: type = operation`")
    kind, value = syntax.read_type(statement.annotation), statement.value
    if isinstance(value, ast.Call) and len(value.args) == 1 and "loops" in [k.arg for k in value.keywords]:
        result, contract = _read_contract(statement.target, value)
        return Node(result.tensor, kind.dtype, kind.shape, contract)
    name = syntax.read_target(statement.target, len(kind.shape))
    return Node(name, kind.dtype, kind.shape, _read_operation(value, kind))


def read(statements: list[ast.stmt]) -> Shaped:
    weights, texts = read_program(statements)
    entries = (
        Entry(text.name, text.inputs, tuple(map(_read_node, text.statements)), text.outputs, text.updates, text.role)
        for text in texts
    )
    return Shaped(weights, tuple(entries))
