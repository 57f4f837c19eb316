"""A whole IR file as text: a header and the settings, and then the stage's own lines."""

import ast
import warnings
from collections.abc import Iterator
from importlib import import_module
from itertools import groupby
from typing import Any, BinaryIO

from ocannlc.formats.codec.migration import migrate_text
from ocannlc.formats.codec.schema import FORMAT_VERSION
from ocannlc.formats.config.settings import Setting
from ocannlc.formats.errors import FormatError
from ocannlc.formats.files import decode_text
from ocannlc.formats.ir.origins import Origins, by_place, by_tensor
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.text.syntax import PLAIN, Arguments, Records, called, indented
from ocannlc.formats.ir.unit import Unit, checked_version, program_class
from ocannlc.formats.ir.verifiers.verifying import require

_SETTINGS = Records(Setting)
_NOT_IR = "it is not ocannlc IR; `ocannlc frontend` makes that from a .py or .onnx model"


def _stage_module(stage: str) -> Any:
    return import_module(f"ocannlc.formats.ir.text.{stage}")


def _arithmetic_note(unit: Unit[Any]) -> list[str]:
    """What came of asking for native arithmetic."""
    if unit.stage not in ("scheduled", "object") or unit.setting("precision.compute") != "native":
        return []
    if unit.program.compute == "f32":
        return ["# Compute stays f32: no product here has narrow operands that the target can multiply."]
    return [f"# Compute is {unit.program.compute} in products of such data, and f32 elsewhere."]


def _show_origins(origins: Origins) -> Iterator[str]:
    """Names that begin alike share a line, so that an edit of the model changes few lines."""
    if origins:
        yield from ("", "# Where tensors come from. A name with a further suffix has the same origin.")
    for place, tensors in by_place(origins):
        *rows, last = (", ".join(row) for _, row in groupby(tensors, lambda name: name.split("_")[:2]))
        if rows:
            yield from (f"origins({PLAIN.show(place)}, [", *(f"    {row}," for row in rows), f"    {last}])")
        else:
            yield f"origins({PLAIN.show(place)}, [{last}])"


def show_text(unit: Unit[Any]) -> str:
    lines = [f'ocannlc(format_version={FORMAT_VERSION}, stage="{unit.stage}", passes={PLAIN.show(unit.passes)})']
    lines += [_SETTINGS.show(setting, keywords=True) for setting in unit.settings] + _arithmetic_note(unit)
    show = _stage_module(unit.stage).show
    body = list(show(unit.program, unit.origins) if unit.stage == "scheduled" else show(unit.program))
    if unit.source:
        body += ["", "# The shaped program that the object will be checked against.", "with source():"]
        body += list(indented(_stage_module("shaped").show_entries(unit.source)))[1:]
    body += _show_origins(unit.origins)
    return "\n".join([*lines, *([""] if body[0] else []), *body, ""])


def _parse(text: str, version: int) -> Unit[Any]:
    with warnings.catch_warnings(action="ignore"):
        header, *statements = ast.parse(text).body
    if version < FORMAT_VERSION:
        migrate_text(statements)
    given = Arguments(header, "format_version", "stage", "passes")
    stage = given.read("stage", str)
    program_class(stage)
    settings, source, origins, program = [], [], [], []
    for statement in statements:
        if called(statement) == "setting":
            settings.append(_SETTINGS.read(Setting, statement))
        elif called(statement) == "origins":
            group = Arguments(statement, "place", "tensors")
            origins.append((group.read("place", str), group.read("tensors", tuple[Ref, ...])))
        elif called(statement) == "source" and isinstance(statement, ast.With):
            source += _stage_module("shaped").read(statement.body).entries
        else:
            program.append(statement)
    passes = given.read("passes", tuple[str, ...])
    return Unit(_stage_module(stage).read(program), passes, tuple(settings), tuple(source), by_tensor(origins))


def read_text(start: bytes, file: BinaryIO) -> Unit[Any]:
    """Read a file whose first bytes are `start`."""
    require(b"ocannlc(" in start.replace(b"\0", b""), _NOT_IR)
    text = decode_text(start + file.read(), "its text")
    first = next((line for line in text.splitlines() if line.strip() and line.strip()[0] != "#"), "")
    require(first.startswith("ocannlc("), _NOT_IR)
    # Before parsing, because a newer version's syntax may differ.
    stated = first.partition("format_version")[2].strip("= ").partition(",")[0][:20]
    version = checked_version(int(stated) if stated.isascii() and stated.isdigit() else stated)
    try:
        return _parse(text, version)
    except SyntaxError as error:
        raise FormatError(f"line {error.lineno or 1}: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise FormatError("an expression is nested too deeply, or defined by itself") from None
    except (ValueError, OverflowError) as error:
        raise FormatError(str(error)) from None
