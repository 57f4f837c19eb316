"""Opens an IR file in either of its forms, and verifies it."""

from typing import Any, BinaryIO

from ocannlc.formats.codec import binary
from ocannlc.formats.errors import FormatError
from ocannlc.formats.files import PathLike, reading
from ocannlc.formats.ir.unit import Unit, verify


def read_unit(file: BinaryIO, source: PathLike, *, with_weights: bool = True) -> Unit[Any]:
    start = file.read(1 << 16)
    if not start:
        raise FormatError(f"{source} is empty")
    try:
        if binary.looks_binary(start):
            unit = binary.read(start, file, with_weights=with_weights)
        else:
            from ocannlc.formats.ir.text.document import read_text

            unit = read_text(start, file)
        verify(unit)
    except FormatError as error:
        raise FormatError(f"{source}: {error}") from None
    return unit


def open_unit(path: PathLike, *, with_weights: bool = True) -> Unit[Any]:
    with reading(path) as file:
        return read_unit(file, path, with_weights=with_weights)
