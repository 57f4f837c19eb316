"""CSV files: a row for each example, and columns that the header assigns to a program's inputs."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from math import prod

import numpy as np

from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.files import PathLike, decode_text
from ocannlc.formats.tensors.weights import Array

SUFFIXES = (".csv", ".tsv", ".txt")

OpenShape = tuple[int | None, ...]
"""None is a size that the data decides."""

_ROWS_AT_ONCE = 1024
_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_INDEX_NAMES = ("id", "index", "unnamed: 0")
_SUMMARY_NAMES = ("total", "totals", "grand total", "sum", "mean", "average")
_BOOLEANS = {"true": "1", "false": "0"}
_EXACT_INTEGERS = 1 << 53


class Table(np.ndarray):
    """The cells as f64. `faults` says why a column cannot be used, which is an error only if it is."""

    path: PathLike
    header: list[str]
    faults: dict[int, str]
    data_columns: list[int]

    def shaped(self, shape: OpenShape, columns: Sequence[int] | None = None) -> Array:
        """These columns, or all, with each row in the shape of one example if it has as many cells."""
        columns = self.data_columns if columns is None else columns
        if fault := next((self.faults[column] for column in columns if column in self.faults), None):
            raise InputError(f"{self.path}, {fault}")
        cells = np.asarray(self)[:, columns]
        if len(shape) <= 1 and 1 in cells.shape:
            return cells.reshape(() if not shape and cells.size == 1 else -1)
        with suppress(ValueError):
            return cells.reshape(len(cells), *(size or -1 for size in shape[1:]))
        return cells

    def _columns_named(self, name: str, others: Sequence[str]) -> list[int]:
        """The input x has the column x, or else x0, x_1, x.2, x[3] and so on, in the order of their numbers."""
        numbered = re.compile(rf"{re.escape(name)}(?:[_. \[]?(\d+)\]?)?", re.IGNORECASE)
        matches = {column: numbered.fullmatch(title) for column, title in enumerate(self.header) if title not in others}
        numbers = {column: int(found[1] or 0) for column, found in matches.items() if found}
        return sorted(numbers, key=numbers.__getitem__)

    def split(self, shapes: Mapping[str, OpenShape], given: Collection[str]) -> dict[str, Array]:
        """An array for each input that the header names. One that is not named or given has the other columns."""
        columns = {name: self._columns_named(name, [other for other in shapes if other != name]) for name in shapes}
        taken = set(chain.from_iterable(columns.values()))
        rest = [column for column in self.data_columns if column not in taken]
        unnamed = [name for name in shapes if not columns[name] and name not in given]
        labels = [column for column in rest if self.header[column].lower() in _LABEL_NAMES]
        narrow = [name for name in unnamed if shapes[name] and prod(size or 2 for size in shapes[name][1:]) == 1]
        if len(unnamed) > 1 and len(labels) == len(narrow) == 1 and len(rest) > 1:
            columns[narrow[0]] = labels
            unnamed.remove(narrow[0])
        if len(labels) < len(rest):
            # A program that only predicts has no input for them.
            rest = [column for column in rest if column not in labels]
        if rest and len(unnamed) > 1:
            raise InputError(
                f"{self.path} does not say which columns are {' and which are '.join(unnamed)}; "
                f"name them in its first line, as {unnamed[0]}, or as {unnamed[0]}0, {unnamed[0]}1 and so on"
            )
        columns |= dict.fromkeys(unnamed, rest)
        return {name: self.shaped(shapes[name], own) for name, own in columns.items() if own and name not in given}


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(_BOOLEANS.get(text.strip().lower(), text))
    return None


def _is_header(first: list[str], second: list[str]) -> bool:
    """Columns with no names are numbered from 0 by pandas. Such a line is data if the next has whole numbers too."""
    numbers = [cell for cell in first if _number(cell) is not None]
    if numbers != [str(column) for column in range(len(numbers))]:
        return False
    return len(numbers) < len(first) or (len(first) > 1 and bool(second) and all("." in cell for cell in second))


def _with_decimal_point(cell: str) -> str:
    """Beside decimal commas, a point could mark thousands, so a number that has one is made unreadable."""
    if "." in cell:
        return f"{cell} beside decimal commas" if _number(cell) is not None else cell
    return cell.replace(",", ".")


def _rows(text: str, path: PathLike) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line's number. With semicolons, a comma may be the decimal mark."""
    first, last = (stripped := text.strip()).partition("\n")[0], stripped.rpartition("\n")[2]
    # numpy.savetxt separates by spaces, and a single column may have them in its title.
    delimiter = next((mark for mark in "\t;," if mark in first), " " if " " in first and " " in last else ",")
    has_decimal_commas = delimiter == ";" and re.search(r"\d,\d", text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield reader.line_num, list(map(_with_decimal_point, row)) if has_decimal_commas else row
    except csv.Error as error:
        raise FormatError(f"{path}, line {reader.line_num}: {error}") from None


def _converted(rows: list[tuple[int, list[str]]], faults: dict[int, str]) -> Array:
    """A cell that is not a number is NaN, and the first of each column is added to `faults`."""
    with suppress(ValueError):
        cells = np.array([row for _, row in rows], np.float64)
        if not (np.abs(cells) >= _EXACT_INTEGERS).any():
            return cells
    for line, row in rows:
        for column, text in enumerate(row):
            place = f"line {line}, column {column + 1}"
            if (number := _number(text)) is None:
                faults.setdefault(column, f"{place}: expected a number, and found {text!r:.40}")
            elif text.strip().lstrip("+-").isdecimal() and number != int(text):
                faults.setdefault(column, f"{place}: {text:.40} is too large; use an .npz")
    return np.array([list(map(_number, row)) for _, row in rows], np.float64)


def _data_columns(header: list[str], first_row: list[str], cells: Array) -> list[int]:
    """All but the rows' index, whose title pandas leaves blank, and the empty columns that spreadsheets leave."""
    others = {column for column, title in enumerate(header) if title.lower() in _INDEX_NAMES}
    if any(header) and not header[0]:
        others.add(0)
    blanks = (column for column, cell in enumerate(first_row) if not (cell.strip() or header[column]))
    others.update(column for column in blanks if np.isnan(cells[:, column]).all())
    return [column for column in range(len(header)) if column not in others]


def read_table(data: bytes, path: PathLike) -> Table:
    # numpy.savetxt writes its header as a comment.
    text = decode_text(data, path).removeprefix("#")
    rows = _rows(text, path) if text.strip() else iter(())
    start = list(islice(rows, 2))
    width = len(start[0][1]) if start else 0
    has_header = start and _is_header(start[0][1], start[1][1] if start[1:] else [])
    header = [title.strip() for title in start.pop(0)[1]] if has_header else [""] * width
    if not start:
        raise FormatError(f"{path} has no rows of numbers")
    rows, blocks, faults = chain(start, rows), [], dict[int, str]()
    while block := list(islice(rows, _ROWS_AT_ONCE)):
        for line, row in block:
            if len(row) != width:
                raise FormatError(f"{path}, line {line}: it has {len(row)} columns, and the first line has {width}")
        blocks.append(_converted(block, faults))
    if row[0].strip().lower() in _SUMMARY_NAMES:
        raise FormatError(f"{path}, line {line}: this row sums up the others, and would be an example; delete it")
    table = np.concatenate(blocks).view(Table)
    table.path, table.header, table.faults = path, header, faults
    table.data_columns = _data_columns(header, start[0][1], table)
    return table
