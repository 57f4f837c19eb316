"""Where commands read and write: files, or for `-` the standard streams."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import open_unit, read_unit
from ocannlc.formats.errors import InputError
from ocannlc.formats.file_guard import note_source
from ocannlc.formats.files import MODEL_SUFFIXES, reading, trying_to, writing
from ocannlc.formats.ir.data import Stored
from ocannlc.formats.ir.unit import Unit, require_stage
from ocannlc.formats.terminal import printable

STANDARD = "-"
# No command writes IR or text in these, so one that exists is the model or the data of an earlier command in the pipe.
_SOURCE_SUFFIXES = (*MODEL_SUFFIXES, ".npy", ".npz", ".safetensors", ".pt", ".pth")


def _standard_input(wanted: str) -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError(f"give it {wanted}, or pipe one in")
    note_source(0, "on standard input")
    return sys.stdin.buffer


def _weight_files(unit: Unit[Any]) -> set[str]:
    """The files that IR names in place of its weights' values. An object has none."""
    if unit.stage == "object":
        return set()
    holders = [node.operation for node in unit.program.nodes] if unit.stage == "graph" else unit.program.weights
    return {data.path for holder in holders if isinstance(data := getattr(holder, "data", None), Stored)}


def read(source: str, command: str, *stages: str, with_weights: bool = True) -> Unit[Any]:
    """Reads IR of one of these stages, or of any if none is named."""
    if source == STANDARD:
        unit = read_unit(_standard_input("an IR file"), "standard input", with_weights=with_weights)
    else:
        unit = open_unit(source, with_weights=with_weights)
    require_stage(unit, command, *stages or (unit.stage,))
    for path in _weight_files(unit):
        note_source(path, f"{path}, which holds the weights")
    return unit


def read_bytes(source: str) -> tuple[bytes, str]:
    """A file's bytes, and what messages call it."""
    if source == STANDARD:
        return _standard_input("a file").read(), "standard input"
    with reading(source) as file:
        return file.read(), source


@contextmanager
def destination(output: str) -> Iterator[BinaryIO]:
    if output == STANDARD:
        with trying_to("write to standard output"), open(1, "wb", closefd=False) as file:
            yield file
    elif os.path.realpath(output).lower().endswith(_SOURCE_SUFFIXES) and os.path.isfile(output):
        raise InputError(f"writing {output} would overwrite a model or its arrays; choose another name")
    else:
        with writing(output) as file:
            yield file


def write_text(text: str, output: str = STANDARD) -> None:
    with destination(output) as file:
        file.write(printable(text).encode(errors="backslashreplace"))


def write_as_text(unit: Unit[Any], output: str) -> None:
    from ocannlc.formats.ir.text.document import show_text

    write_text(show_text(unit), output)


def write(unit: Unit[Any], output: str) -> None:
    """Writes binary IR, or on a terminal its text."""
    with destination(output) as file:
        if file.isatty():
            write_as_text(unit, output)
        else:
            binary.write(unit, file)
