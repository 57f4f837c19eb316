"""Three-row shapes, as in `batch|input->output`."""

import re
from collections.abc import Iterable
from typing import TypeVar

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.sizes import Named

T = TypeVar("T")

BATCH, INPUT, OUTPUT = KINDS = (0, 1, 2)
KIND_NAMES = ("batch", "input", "output")
MEMORY_ORDER = (BATCH, OUTPUT, INPUT)

_ENTRY = re.compile(r"(?:([A-Za-z]\w*)\s*=\s*)?(?:(\d{1,18})|([A-Za-z]\w*))", re.ASCII)


@frozen
class Dim:
    """An axis as the user wrote it. The basis is a tag for what it counts."""

    size: int | Named
    basis: str = ""

    def __str__(self) -> str:
        size = self.size.name if isinstance(self.size, Named) else self.size
        return f"{self.basis}={size}" if self.basis else str(size)


Row = tuple[Dim, ...]


def parse_row(text: str) -> Row:
    dims = []
    for entry in text.split(",") if text.strip() else ():
        if not (found := _ENTRY.fullmatch(entry.strip())):
            raise ShapeError(f"{entry.strip()!r} in {text!r} is not a size, such as 3, rgb=3 or batch")
        basis, number, name = found.groups()
        if number and int(number) < 1:
            raise ShapeError(f"every size is at least 1, but {text!r} has {number}")
        dims.append(Dim(int(number) if number else Named(name), basis or ""))
    return tuple(dims)


def parse_rows(text: str) -> tuple[Row, Row, Row]:
    batch, _, rest = text.rpartition("|")
    inputs, _, outputs = rest.rpartition("->")
    return parse_row(batch), parse_row(inputs), parse_row(outputs)


def format_rows(rows: Iterable[Iterable[object]]) -> str:
    batch, inputs, outputs = (",".join(map(str, row)) for row in rows)
    return f"{batch}|{inputs}->{outputs}"


def in_memory_order(rows: Iterable[Iterable[T]]) -> list[T]:
    listed = list(rows)
    return [item for kind in MEMORY_ORDER for item in listed[kind]]
