"""Reads files of JSON records, and their fields, with errors that name the line."""

import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass
from types import UnionType
from typing import Any, NoReturn, TypeVar, cast, get_args, get_origin

from ocannlc.formats.errors import FormatError

T = TypeVar("T")

# `cat` leaves the byte-order marks of later files between records.
_RECORD_START = re.compile(r"[^\s\ufeff]")
# Within these, no product or quotient of a few fields overflows.
_TINY, _HUGE = 1e-30, 1e30
_KINDS = {
    str: "text",
    bool: "true or false",
    int: f"a whole number from 0 to {_HUGE:g}",
    float: f"a number from 0 to {_HUGE:g}",
    tuple: "a list",
}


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
        return cast(T, self._converted(key, self.fields[key] if self.has(key) else default, kind))

    def part(self, key: str) -> "Record":
        return Record(self.get(key, dict, {}), f"{self.place}, in {key}")

    def number(self, key: str) -> float:
        """A number of either sign, or NaN where it is absent or not finite."""
        found = self.fields.get(key)
        if found is None or (type(found) is float and not math.isfinite(found)):
            return math.nan
        is_number = type(found) in (int, float) and abs(found) <= sys.float_info.max
        return float(found) if is_number else self._expected(key, "a number or null", found)

    def to(self, cls: type[T]) -> T:
        """A dataclass of these fields, checked against its annotations. Fields that it lacks are passed over."""
        values = {}
        for field in fields(cast(Any, cls)):
            key = field.metadata.get("key", field.name)
            if self.has(key) or (field.default is MISSING and field.default_factory is MISSING):
                values[field.name] = self._converted(key, self.fields.get(key), field.type)
        return cls(**values)

    def _converted(self, key: str, found: Any, hint: Any) -> Any:
        kind, parts = get_origin(hint) or hint, get_args(hint) or (Any, Any)
        if kind is UnionType:
            return None if found is None else self._converted(key, found, parts[0])
        if kind is tuple and type(found) is list:
            return tuple(self._converted(f"an item of {key}", item, parts[0]) for item in found)
        if kind is dict and type(found) is dict:
            return {name: self._converted(f"{key}.{name}", item, parts[1]) for name, item in found.items()}
        if is_dataclass(hint) and type(found) is dict:
            return Record(found, f"{self.place}, in {key}").to(kind)
        if kind in (int, float):
            if type(found) in (int, float) and 0 <= found <= _HUGE and (kind is float or found % 1 == 0):
                return kind(found if found > _TINY else 0)
        elif kind is Any or type(found) is kind:
            return found
        return self._expected(key, _KINDS.get(kind, "an object"), found)

    def require_version(self, newest: int) -> None:
        if (version := self.get("format_version", int, 1)) > newest:
            self.refuse(f"it has format version {version}, and this ocannlc reads up to {newest}; upgrade ocannlc")
        if version < 1:
            self.refuse(f"its format version is {version}, which does not exist")


def read_records(data: bytes, source: str) -> Iterator[Record]:
    """Records may be one to a line, or as `jq` leaves them: indented, or in an array."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FormatError(f"{source} is not UTF-8 text; save it as UTF-8") from None
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while found := _RECORD_START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        place = f"{source}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{place}: the record is cut short or is not JSON ({error})") from None
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise FormatError(f"{place}: expected a JSON object, and found {json.dumps(item)[:40]}")
            yield Record(item, place)
