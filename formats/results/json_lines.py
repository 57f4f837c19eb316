"""Reads files of JSON records as people save them, and their fields with errors that name the line."""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from ocannlc.formats.errors import FormatError
from ocannlc.formats.files import decode_text

T = TypeVar("T")

# Joining files leaves their byte-order marks in the middle.
_BETWEEN_RECORDS = re.compile(r"(?:[\s\ufeff]+|(?:#|//).*|\x1a\s*\Z)*")
_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Record:
    """A JSON object, and the place that errors name. A null counts as absent."""

    fields: dict[str, Any]
    place: str

    def refuse(self, problem: str) -> NoReturn:
        raise FormatError(f"{self.place}: {problem}")

    def _expected(self, key: str, kind: str, found: object) -> NoReturn:
        self.refuse(f"{key} is {'missing' if found is None else json.dumps(found)[:40]}; expected {kind}")

    def has(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        found = self.fields[key] if self.has(key) else default
        if kind is int and type(found) is float and found.is_integer():
            found = int(found)
        return found if type(found) is kind else self._expected(key, _KINDS[kind], found)

    def name(self, key: str) -> str:
        """An accent is the same whether or not it is a character of its own, as in the file names of macOS."""
        return unicodedata.normalize("NFC", self.get(key, str))

    def _within(self, key: str, found: Any, least: float, most: float) -> float:
        if type(found) in (int, float) and least <= found <= most:
            return float(found)
        return self._expected(key, f"a number from {least:g} to {most:g}", found)

    def amount(self, key: str, default: float | None = None) -> float:
        """One so small that dividing by it could overflow is zero."""
        found = self._within(key, self.fields[key] if self.has(key) else default, 0, 1e30)
        return found if found > 1e-30 else 0.0

    def amounts(self, key: str) -> tuple[float, ...]:
        return tuple(self._within(f"an item of {key}", item, 0, 1e30) for item in self.get(key, list, []))

    def durations(self, key: str) -> tuple[float, ...]:
        if not (found := self.get(key, list)):
            self.refuse(f"{key} is empty")
        return tuple(self._within(f"an item of {key}", item, 1e-12, 1e12) for item in found)

    def number(self, key: str) -> float:
        """NaN where it is absent or not finite."""
        found = self.fields.get(key)
        if found is None or (type(found) is float and not math.isfinite(found)):
            return math.nan
        is_number = type(found) in (int, float) and abs(found) <= sys.float_info.max
        return float(found) if is_number else self._expected(key, "a number or null", found)

    def part(self, key: str) -> "Record":
        return Record(self.get(key, dict, {}), f"{self.place}, in {key}")

    def parts(self, key: str) -> list["Record"]:
        return list(_records(self.get(key, list, []), f"{self.place}, in {key}"))

    def require_version(self, newest: int) -> None:
        if (version := self.get("format_version", int, 1)) > newest:
            self.refuse(f"it has format version {version}, and this ocannlc reads up to {newest}; upgrade ocannlc")
        if version < 1:
            self.refuse(f"its format version is {version}, which does not exist")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is repeated")
        found[key] = value
    return found


def _records(value: object, place: str) -> Iterator[Record]:
    items = value if isinstance(value, list) else [value]
    for number, item in enumerate(items, 1):
        where = f"{place}, item {number}" if items is value else place
        if not isinstance(item, dict):
            raise FormatError(f"{where}: expected a JSON object, and found {json.dumps(item)[:40]}")
        yield Record(item, where)


def read_records(data: bytes, source: str) -> Iterator[Record]:
    """One on each line, or as `jq` leaves them: indented, or in an array. Comments may lie between records."""
    text = decode_text(data, source)
    decoder, end, counted, line = json.JSONDecoder(object_pairs_hook=_without_repeats), 0, 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        place = f"{source}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if error.pos == start:
                shown = text[start : start + 30].partition("\n")[0]
                raise FormatError(f"{place}: expected a JSON object, and found {shown!r}") from None
            at = f"line {error.lineno}, column {error.colno}"
            raise FormatError(f"{place}: the record is cut short or is not JSON ({error.msg}: {at})") from None
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{place}: {error}") from None
        yield from _records(value, place)
