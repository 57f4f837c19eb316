"""Where commands read and write: files, or for `-` the standard streams."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import open_unit, read_unit
from ocannlc.formats.errors import InputError
from ocannlc.formats.files import reading, writing
from ocannlc.formats.ir.unit import Unit, require_stage

STANDARD = "-"


def read(source: str, command: str, *stages: str) -> Unit[Any]:
    """Any stage, if none is named."""
    if source != STANDARD:
        unit = open_unit(source)
    elif sys.stdin is None or sys.stdin.isatty():
        raise InputError("give it an IR file, or pipe one in")
    else:
        unit = read_unit(sys.stdin.buffer, "standard input")
    require_stage(unit, command, *stages or (unit.stage,))
    return unit


def read_bytes(source: str) -> tuple[bytes, str]:
    """And what messages call them."""
    if source != STANDARD:
        with reading(source) as file:
            return file.read(), source
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("give it a file, or pipe one in")
    return sys.stdin.buffer.read(), "standard input"


def protect(output: str, *sources: str | None) -> None:
    """Refuse to write over a file that the result could not bring back."""
    for source in sources:
        with suppress(OSError):
            if source is not None and output != STANDARD and os.path.samefile(output, source):
                raise InputError(f"writing {output} would overwrite the source {source}")


@contextmanager
def destination(output: str) -> Iterator[BinaryIO]:
    if output != STANDARD:
        with writing(output) as file:
            yield file
        return
    try:
        with open(1, "wb", closefd=False) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write to standard output: {error.strerror}") from None


def write_text(text: str, output: str = STANDARD) -> None:
    with destination(output) as file:
        file.write(text.encode(errors="backslashreplace"))


def write(unit: Unit[Any], output: str) -> None:
    with destination(output) as file:
        if not file.isatty():
            binary.write(unit, file)
            return
    from ocannlc.formats.ir.text.document import show_text

    write_text(show_text(unit), output)
