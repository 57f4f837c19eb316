"""Turns IR of version 1 into today's before it is read. Nothing else knows that there are older versions.

    Version 1                                        Version 2
    One `Reduce` record, of ten fields               `Reduce`, `Dot` or `Scatter`
    The name of an entry tells what it is for        It has a `role`
    A GPU's program also has a made-up processor     One `target`

Both forms are changed in place, as plain lists or as syntax trees, so this depends on none of today's classes.
"""

import ast
from typing import Any

from ocannlc.formats.errors import FormatError

Record = list[Any]


def _role(name: str) -> str:
    return "update" if name == "train.update" else "evaluation" if name.endswith(" evaluation") else "call"


def _filled(record: Record, required: int, *defaults: Any) -> Record:
    """The record with the defaults of the last fields, which a record may leave out."""
    return record + list(defaults[len(record) - 1 - required :])


def _reduction(record: Record) -> Record:
    _, dtype, reduction, operands, extents, *options = _filled(record, 4, 1, None, None, None, False, None)
    lanes, into, onto, limit, pairs, span = options
    if into is not None:
        return ["Scatter", dtype, reduction, *operands, extents, into, onto]
    bounds = limit and ["Limit", *limit], span and ["Span", *span]
    if len(operands) == 2:
        return ["Dot", dtype, operands, extents, lanes, *bounds, pairs]
    return ["Reduce", dtype, reduction, *operands, extents, lanes, *bounds]


def _stage(stage: Record) -> None:
    _, _name, _shape, body = stage
    body[:] = [_reduction(step) if step[0] == "Reduce" else step for step in body]


def _add_role(entry: Record, *defaults: Any) -> None:
    entry[:] = [*_filled(entry, 4, *defaults), _role(entry[1])]


def _program(program: Record) -> None:
    match program:
        case ["Shaped", _weights, entries]:
            for entry in entries:
                _add_role(entry, [])
        case ["Affine", _weights, entries]:
            for entry in entries:
                _add_role(entry, [], [])
                for stage in entry[3]:
                    _stage(stage)
        case ["Scheduled", weights, layouts, entries, *_]:
            for entry in entries:
                _add_role(entry, [], [])
                for nest in (nest for kernel in entry[3] for nest in kernel[3]):
                    _stage(nest[1])
            *_, cpu, threads, search, gpu = _filled(program, 6, None)
            program[1:] = weights, layouts, entries, gpu or cpu, threads, search
        case ["Object", source, *_]:
            _program(source)
            *start, cpu, threads, search, compute, gpu = _filled(program, 9, "f32", None)
            program[:] = *start, gpu or cpu, threads, search, compute


def migrate_binary(program: Any, source: Any) -> None:
    try:
        _program(program)
        _program(["Shaped", [], source or []])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise FormatError("it is damaged: its records are not those of version 1") from None


def migrate_text(statements: list[ast.stmt]) -> None:
    """The text of reductions is the same in both versions."""
    for statement in statements:
        match statement:
            case ast.With(items=[ast.withitem(ast.Call(ast.Name("source")))]):
                migrate_text(statement.body)
            case ast.With(items=[ast.withitem(ast.Call(ast.Name("entry"), [ast.Constant(str(name))]) as call)]):
                call.keywords.append(ast.keyword("role", ast.Constant(_role(name))))
            case ast.Expr(ast.Call(ast.Name("target")) as call):
                given = dict(zip(("cpu", "threads", "search", "gpu"), call.args, strict=False))
                given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
                cpu = given.pop("cpu", ast.Constant(None))
                call.args = [given.pop("gpu", cpu)]
                call.keywords = [ast.keyword(name, value) for name, value in given.items()]
