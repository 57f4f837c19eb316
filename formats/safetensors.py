"""The safetensors format: the length of a JSON header, the header, and then each array's cells."""

import json
import mmap
import struct
from collections.abc import Mapping
from math import prod
from typing import BinaryIO

import numpy as np

from ocannlc.formats.dtypes import DType
from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.files import PathLike
from ocannlc.formats.weights import Array

_TYPES = {str(dtype).upper(): dtype.numpy_name for dtype in DType}
_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000


def looks_like_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and not start.startswith((b"PK\3\4", b"\x93NUMPY"))


def _view(entry: dict[str, list[int]], code: str, cells: memoryview) -> Array:
    start, end = entry["data_offsets"]
    values = np.frombuffer(cells[start:end], "<u2" if code == "BF16" else _TYPES[code])
    if start < 0 or values.size != prod(entry["shape"]) or min(entry["shape"], default=0) < 0:
        raise ValueError("its data does not match its shape")
    if code == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(entry["shape"])


def read_safetensors(content: bytes | mmap.mmap, path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays and the metadata. The arrays are views of the content, but for bf16, which is widened."""
    data, name = memoryview(content), "its header"
    (length,) = struct.unpack_from("<Q", data)
    if length > min(len(data) - 8, _MAX_HEADER):
        raise FormatError(f"{path} is damaged: it ends inside its header")
    arrays = {}
    try:
        header = json.loads(bytes(data[8 : 8 + length]))
        metadata = {key: str(value) for key, value in (header.pop(_METADATA, None) or {}).items()}
        for name, entry in header.items():
            if (code := entry["dtype"]) not in _TYPES:
                raise FormatError(f"{path}: {name} has the type {code}, which is not supported")
            arrays[name] = _view(entry, code, data[8 + length :])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: {name} is not valid safetensors ({error})") from None
    return arrays, metadata


def offset_of(array: Array, content: mmap.mmap) -> int | None:
    """Where in its file an array of `read_safetensors` lies, unless it had to be converted."""
    offset = array.ctypes.data - np.frombuffer(content, np.uint8).ctypes.data
    return offset if 0 <= offset < len(content) else None


def write_safetensors(arrays: Mapping[str, Array], file: BinaryIO, metadata: Mapping[str, str] | None = None) -> None:
    codes = {numpy: code for code, numpy in _TYPES.items()}
    # The widest types first, so that every array is aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    entries: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, array in ordered:
        if array.dtype.name not in codes or name == _METADATA:
            raise InputError(f"safetensors cannot hold an array of {array.dtype} named {name}")
        offsets = [end, end := end + array.nbytes]
        entries[name] = {"dtype": codes[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(struct.pack("<Q", len(header)) + header)
    for _, array in ordered:
        file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)
