"""The names of tensors, and walks over the records that hold them."""

import keyword
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar, cast

T = TypeVar("T")
Reader = Callable[[Any], tuple[Any, ...]]

_RESERVED = re.compile(r"[ikpv]\d+|inf|nan|total")


class Ref(str):
    """The name of a tensor inside a program: an identifier, unlike the names that users choose."""

    __slots__ = ()


def is_valid_ref(name: str) -> bool:
    reserved = keyword.iskeyword(name) or _RESERVED.fullmatch(name)
    return name.isascii() and name.isidentifier() and not reserved


class Namer:
    """Hands out distinct refs that resemble the names asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats: dict[str, int] = {}

    def copy(self) -> "Namer":
        return Namer(self._taken)

    def __call__(self, wanted: str) -> Ref:
        stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")
        name = stem = stem if is_valid_ref(stem) else f"t_{stem}"
        while name in self._taken:
            self._repeats[stem] = self._repeats.get(stem, 1) + 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return Ref(name)


def field_names(value: object) -> tuple[str, ...] | None:
    """The field names of a record or of its class, or None for any other value."""
    return getattr(value, "__match_args__", None)


def reader_of_fields(names: tuple[str, ...]) -> Reader:
    return attrgetter(*names) if len(names) > 1 else lambda record: tuple([getattr(record, name) for name in names])


@cache
def reader_of(kind: type) -> Reader | None:
    """What gives the values of a record's fields, or None for any other class."""
    return reader_of_fields(names) if (names := field_names(kind)) else None


@cache
def _reader_of_refs(kind: type) -> Reader | None:
    """Interned records, such as indices, are shared between programs, and so name no tensors."""
    return None if hasattr(kind, "is_interned") else reader_of(kind)


def parts(value: object, reader: Callable[[type], Reader | None] = reader_of) -> Iterator[object]:
    """The value and everything nested in it."""
    pending = [value]
    while pending:
        yield (item := pending.pop())
        if isinstance(item, tuple):
            pending += item[::-1]
        elif read := reader(item.__class__):
            pending += read(item)[::-1]


def refs_in(value: object) -> list[Ref]:
    return [part for part in parts(value, _reader_of_refs) if isinstance(part, Ref)]


def rename_refs(value: T, new_name: Callable[[Ref], Ref]) -> T:
    if isinstance(value, Ref):
        return cast(T, new_name(value))
    if isinstance(value, tuple):
        return cast(T, tuple([rename_refs(item, new_name) for item in value]))
    kind: type = type(value)
    if read := _reader_of_refs(kind):
        return cast(T, kind(*[rename_refs(item, new_name) for item in read(value)]))
    return value
