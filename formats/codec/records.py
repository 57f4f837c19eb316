"""Records to plain msgpack data and back, checked against their annotations.

A record is `[tag, field, ...]`, as `schema` lists it.
"""

import typing
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum, EnumType
from functools import cache
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

from ocannlc.formats.codec.schema import stored_form
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.symbolic import Formula, is_canonical
from ocannlc.formats.ir.refs import Ref, field_names, is_valid_ref, reader_of_fields

T = TypeVar("T")
Decoder = Callable[[Any], Any]


def encode_one(value: Any) -> Any:
    """One level of a record or an enum. As msgpack's `default`, it leaves the walk to C."""
    return _encoder(value.__class__)(value)


@cache
def _encoder(cls: type) -> Callable[[Any], Any]:
    if field_names(cls) is None:
        return attrgetter("_value_") if issubclass(cls, Enum) else lambda value: value
    tag, fields = stored_form(cls)
    read = reader_of_fields(tuple(fields.values()))
    return lambda record: [tag, *read(record)]


def encode(value: Any) -> Any:
    plain = encode_one(value)
    return [encode(item) for item in plain] if isinstance(plain, tuple | list) else plain


def decode(cls: type[T], plain: Any) -> T:
    try:
        return typing.cast(T, _decoder(typing.cast(Any, cls))(plain))
    except RecursionError:
        raise FormatError("records are nested too deeply") from None


def _wrong(expected: str, plain: Any) -> FormatError:
    return FormatError(f"expected {expected}, found {plain!r:.60}")


@cache
def _decoder(hint: Any) -> Decoder:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        return _tuple_decoder(arguments)
    if hint is Ref:
        return _word_decoder("a tensor's name", lambda name: Ref(name) if is_valid_ref(name) else None)
    if hint is AxisName:
        return _word_decoder("an axis", AxisName)
    if origin is Literal or isinstance(hint, EnumType):
        choices = {str(choice): choice for choice in arguments or hint}
        return _word_decoder(f"one of {', '.join(choices)}", choices.get)
    return _union_decoder(arguments if origin in (UnionType, typing.Union) else (hint,))


def _word_decoder(expected: str, meaning: Callable[[str], Any]) -> Decoder:
    """For a string that stands for something else. `meaning` gives None for a wrong one."""

    def decode_word(plain: Any) -> Any:
        if isinstance(plain, str) and (value := meaning(plain)) is not None:
            return value
        raise _wrong(expected, plain)

    return decode_word


def _tuple_decoder(arguments: tuple[Any, ...]) -> Decoder:
    decoders = [_decoder(argument) for argument in arguments if argument is not ...]

    def decode_tuple(plain: Any) -> tuple[Any, ...]:
        if isinstance(plain, list) and arguments[-1] is ...:
            return tuple(map(decoders[0], plain))
        if isinstance(plain, list) and len(plain) == len(decoders):
            return tuple(read(item) for read, item in zip(decoders, plain, strict=True))
        raise _wrong("a list", plain)

    return decode_tuple


@cache
def _field_decoders(cls: type) -> list[tuple[str, Decoder]]:
    hints = typing.get_type_hints(cls)
    return [(name, _decoder(hints[name])) for name in stored_form(cls).fields.values()]


def _union_decoder(options: tuple[Any, ...]) -> Decoder:
    primitives = {option for option in options if option in (bool, int, float, str, bytes, NoneType)}
    records = {stored_form(option).tag: option for option in options if field_names(option) is not None}
    others = [option for option in options if option not in primitives and not is_dataclass(option)]

    def decode_union(plain: Any) -> Any:
        if type(plain) in primitives:
            return plain
        if type(plain) is list and plain and type(plain[0]) is str and plain[0] in records:
            cls = records[plain[0]]
            decoders = _field_decoders(cls)
            try:
                if len(plain) - 1 <= len(decoders):
                    record = cls(**{name: read(item) for (name, read), item in zip(decoders, plain[1:], strict=False)})
                    if cls is not Formula or is_canonical(record):
                        return record
            except TypeError:
                pass
            raise _wrong(f"the fields of {plain[0]}", plain[1:])
        if others:
            return _decoder(others[0])(plain)
        raise _wrong(" or ".join(option.__name__ for option in options), plain)

    return decode_union
