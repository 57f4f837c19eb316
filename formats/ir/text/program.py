"""The text of weights, entry points and their ports, which all stages after `shapes` share."""

import ast
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import copy_context

from ocannlc.formats.ir.calls import symbols_for, symbols_in
from ocannlc.formats.ir.data import Data
from ocannlc.formats.ir.indexing.symbolic import Symbol, formula
from ocannlc.formats.ir.program import AnyEntry, Port, Requirement, Role, TensorType, Update, Weight, leaf_types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.syntax import PLAIN, Arguments, Records, called, fail, show_string
from ocannlc.formats.ir.verifiers.verifying import blaming, verify_symbols
from ocannlc.formats.ir.words import Grouping

E = typing.TypeVar("E", bound=AnyEntry)
_RECORDS = Records(Weight, Grouping, Update, Symbol, Requirement, *typing.get_args(Data))


def show_weight(weight: Weight) -> str:
    call = _RECORDS.show(weight, keywords=True, omit=("tensor", "dtype", "shape"))
    return f"{weight.tensor}: {TensorType(weight.dtype, weight.shape)} = {call}"


def show_entry(entry: AnyEntry, lines: Iterable[str]) -> Iterator[str]:
    role = "" if entry.role is Role.CALL else f", role={show_string(entry.role)}"
    yield from ("", f"with entry({show_string(entry.name)}{role}):")
    symbols = symbols_in(entry) if entry.has_control else symbols_for(entry)
    yield from syntax.indented(map(_RECORDS.show, (*symbols, *entry.requirements)))
    for port in entry.inputs:
        kind = TensorType(port.dtype, port.shape)
        yield f"    {port.tensor}: {kind} = input({show_string(port.name)}, {show_string(port.rows)})"
    yield from syntax.indented(lines)
    yield from syntax.indented(map(_RECORDS.show, entry.updates))
    for port in entry.outputs:
        kind = TensorType(port.dtype, port.shape)
        yield f"    output({show_string(port.name)}, {port.tensor}, {kind}, {show_string(port.rows)})"


def _read_weight(statement: ast.stmt) -> Weight:
    match statement:
        case ast.AnnAssign(target=target, annotation=annotation, value=ast.Call() as call):
            kind, tensor = syntax.read_type(annotation), PLAIN.read(Ref, target)
            return _RECORDS.read(Weight, call, tensor=tensor, dtype=kind.dtype, shape=kind.shape)
    fail(statement, "expected `name: type = weight(...)` or `with entry(...):`")


def _port(given: Arguments, tensor: ast.expr, annotation: ast.expr) -> Port:
    kind = syntax.read_type(annotation)
    return Port(given.read("name", str), PLAIN.read(Ref, tensor), kind.dtype, kind.shape, given.read("rows", str))


def _read_entry(block: ast.With, weights: Sequence[Weight], finish: Callable[..., E]) -> E:
    symbols = [_RECORDS.read(Symbol, statement) for statement in block.body if called(statement) == "symbol"]
    syntax.FREE_SIZES.set({symbol.name: formula(symbol) for symbol in symbols})
    header = Arguments(block.items[0].context_expr, "name", "role")
    inputs, outputs, updates, requirements, others = [], [], [], [], []
    for statement in block.body:
        if isinstance(statement, ast.AnnAssign) and statement.value and called(statement.value) == "input":
            inputs.append(_port(Arguments(statement.value, "name", "rows"), statement.target, statement.annotation))
        elif called(statement) == "output":
            given = Arguments(statement, "name", "tensor", "type", "rows")
            outputs.append(_port(given, given["tensor"], given["type"]))
        elif called(statement) == "update":
            updates.append(_RECORDS.read(Update, statement))
        elif called(statement) == "requirement":
            requirements.append(_RECORDS.read(Requirement, statement))
        elif called(statement) != "symbol":
            others.append(statement)
    name, role = header.read("name", str), header.read("role", Role, Role.CALL)
    with blaming(f"line {block.lineno}"):
        types = leaf_types(weights, inputs)
    interface: dict[str, tuple[object, ...]] = {"inputs": (*inputs,), "outputs": (*outputs,), "updates": (*updates,)}
    interface["requirements"] = (*requirements,)
    if role is Role.BLOCK:
        interface["sizes"] = (*symbols,)
    entry = finish(others, types, name=name, role=role, **interface)
    if symbols:
        verify_symbols(entry)
    return entry


def read_program(statements: Sequence[ast.stmt], finish: Callable[..., E]) -> tuple[tuple[Weight, ...], tuple[E, ...]]:
    """The weights and the entries.

    `finish` makes a stage's entry. It takes the statements that only that stage understands, the types of the weights
    and inputs, and by keyword the fields that all entries have.
    """
    blocks = [statement for statement in statements if isinstance(statement, ast.With) and called(statement) == "entry"]
    weights = tuple(_read_weight(statement) for statement in statements if statement not in blocks)
    return weights, tuple(copy_context().run(_read_entry, block, weights, finish) for block in blocks)
