"""The text of an entry's statements. A loop or a branch is a `with` block."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, cast, get_args

from ocannlc.formats.ir.control.statements import If, Statement, While
from ocannlc.formats.ir.program import Requirement
from ocannlc.formats.ir.text.syntax import Records, called, fail, indented

_RECORDS = Records(*get_args(Statement), Requirement)


def show_control(statements: Iterable[Statement]) -> Iterator[str]:
    def block(head: str, body: Iterable[Statement]) -> Iterator[str]:
        yield f"with {head}:"
        yield from indented(list(show_control(body)) or ["pass"])

    for statement in statements:
        if isinstance(statement, While):
            yield from block(_RECORDS.show(statement, omit=["body"]), statement.body)
        elif isinstance(statement, If):
            yield from block(_RECORDS.show(statement, omit=["then", "otherwise"]), statement.then)
            yield from block("otherwise()", statement.otherwise)
        else:
            yield _RECORDS.show(statement)


def is_control(statement: ast.stmt) -> bool:
    return called(statement) in (*_RECORDS.classes, "otherwise")


def read_control(lines: Iterable[ast.stmt]) -> tuple[Statement, ...]:
    found: list[Statement] = []
    pending = (line for line in lines if not isinstance(line, ast.Pass))
    for line in pending:
        if not isinstance(line, ast.With):
            found.append(_RECORDS.read(cast(Any, Statement), line))
        elif called(line) == "loop":
            found.append(_RECORDS.read(While, line.items[0].context_expr, body=read_control(line.body)))
        elif isinstance(other := next(pending, None), ast.With) and (called(line), called(other)) == (
            "when",
            "otherwise",
        ):
            sides = {"then": read_control(line.body), "otherwise": read_control(other.body)}
            found.append(_RECORDS.read(If, line.items[0].context_expr, **sides))
        else:
            fail(line, "expected `with loop(...):`, or `with when(...):` and then `with otherwise():`")
    return tuple(found)
