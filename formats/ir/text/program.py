"""The text of weights, entry points and their ports, which all stages after `shapes` share."""

import ast
import typing
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.data import Data
from ocannlc.formats.ir.program import AnyEntry, Port, Role, TensorType, Types, Update, Weight, leaf_types
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.syntax import PLAIN, Records, called, fail, show_string

_RECORDS = Records(Weight, Update, *typing.get_args(Data))


def show_weight(weight: Weight) -> str:
    call = _RECORDS.show(weight, keywords=True, omit=("tensor", "dtype", "shape"))
    return f"{weight.tensor}: {TensorType(weight.dtype, weight.shape)} = {call}"


def read_weight(statement: ast.stmt) -> Weight:
    match statement:
        case ast.AnnAssign(target=target, annotation=annotation, value=ast.Call() as call):
            kind, tensor = syntax.read_type(annotation), PLAIN.read(Ref, target)
            return _RECORDS.read(Weight, call, tensor=tensor, dtype=kind.dtype, shape=kind.shape)
    fail(statement, "expected `name: type = weight(...)` or `with entry(...):`")


def show_entry(entry: AnyEntry, lines: Iterable[str]) -> Iterator[str]:
    role = "" if entry.role is Role.CALL else f", role={show_string(entry.role)}"
    yield from ("", f"with entry({show_string(entry.name)}{role}):")
    for port in entry.inputs:
        kind = TensorType(port.dtype, port.shape)
        yield f"    {port.tensor}: {kind} = input({show_string(port.name)}, {show_string(port.rows)})"
    yield from syntax.indented(lines)
    yield from syntax.indented(map(_RECORDS.show, entry.updates))
    for port in entry.outputs:
        kind = TensorType(port.dtype, port.shape)
        yield f"    output({show_string(port.name)}, {port.tensor}, {kind}, {show_string(port.rows)})"


@dataclass
class EntryText:
    """An entry with its ports read, and the statements that only its stage understands."""

    name: str
    role: Role
    types: Types
    statements: list[ast.stmt] = field(default_factory=list)
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    updates: tuple[Update, ...] = ()


def _port(name: ast.expr, tensor: ast.expr, annotation: ast.expr, rows: ast.expr) -> Port:
    kind = syntax.read_type(annotation)
    return Port(PLAIN.read(str, name), PLAIN.read(Ref, tensor), kind.dtype, kind.shape, PLAIN.read(str, rows))


def _read_entry(block: ast.stmt, weights: Sequence[Weight]) -> EntryText:
    match block:
        case ast.With(items=[ast.withitem(context_expr=ast.Call(args=[name]) as header)]):
            syntax.only_keywords(header, "role")
            entry = EntryText(PLAIN.read(str, name), syntax.keyword(header, "role", Role, Role.CALL), {})
        case _:
            fail(block, 'expected `with entry("name"):`')
    for statement in block.body:
        match statement:
            case ast.AnnAssign(value=ast.Call(func=ast.Name(id="input"), args=[name, rows], keywords=[])):
                entry.inputs += (_port(name, statement.target, statement.annotation, rows),)
            case ast.Expr(value=ast.Call(func=ast.Name(id="output"), args=[_, _, _, _] as port, keywords=[])):
                entry.outputs += (_port(*port),)
            case ast.Expr(value=call) if called(call) == "update":
                entry.updates += (_RECORDS.read(Update, call),)
            case _:
                entry.statements.append(statement)
    with syntax.located(block):
        entry.types = leaf_types(weights, entry.inputs)
    return entry


def read_program(statements: Sequence[ast.stmt]) -> tuple[tuple[Weight, ...], list[EntryText]]:
    weights = tuple(read_weight(statement) for statement in statements if called(statement) != "entry")
    return weights, [_read_entry(block, weights) for block in statements if called(block) == "entry"]
