"""Cuts the large initializers' bytes out of an ONNX file before protobuf reads it, which would copy them twice."""

import re
from collections.abc import Iterator
from mmap import mmap
from typing import BinaryIO

from onnx import TensorProto

from ocannlc.formats.ir.data import INLINE_LIMIT
from ocannlc.formats.tensors.memory import mapped

# An entry of external data stands for the bytes, with their start and their end in the model's file.
_IN_MODEL, _SPAN = "ocannlc.span", re.compile(r"([0-9]{1,18}) ([0-9]{1,18})")
# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_PATH = (7, 5, 9)
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _varint(content: mmap, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (content[at] & 127) << shift, at + 1
        if content[at - 1] < 128:
            return value, at
    raise IndexError


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _as_varint(value >> 7)


def _fields(content: mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, its start, the start of its value, and its end."""
    while (start := at) < end:
        tag, value = _varint(content, at)
        if tag & 7 == _SIZED:
            length, value = _varint(content, value)
            at = value + length
        else:
            at = _varint(content, value)[1] if tag & 7 == _VARINT else value + _FIXED_BYTES[tag & 7]
        if at > end:
            raise IndexError
        yield tag, start, value, at


def _without_data(content: mmap, start: int, end: int, path: tuple[int, ...]) -> bytes:
    pieces = []
    for tag, first, value, last in _fields(content, start, end):
        if tag != path[0] << 3 | _SIZED or last - value <= INLINE_LIMIT:
            pieces.append(content[first:last])
        elif path[1:]:
            inner = _without_data(content, value, last, path[1:])
            pieces += [_as_varint(tag), _as_varint(len(inner)), inner]
        else:
            span = TensorProto(external_data=[{"key": _IN_MODEL, "value": f"{value} {last}"}])
            pieces.append(span.SerializeToString())
    return b"".join(pieces)


def without_large_data(file: BinaryIO) -> bytes:
    """Gives no bytes for a file that is not protobuf."""
    try:
        with mapped(file) as content:
            return _without_data(content, 0, len(content), _PATH)
    except (IndexError, KeyError):
        return b""


def span_in_model(tensor: TensorProto) -> range | None:
    """Where the bytes that were cut out of a tensor lie."""
    spans = (_SPAN.fullmatch(entry.value) for entry in tensor.external_data if entry.key == _IN_MODEL)
    return next((range(int(span[1]), int(span[2])) for span in spans if span), None)
