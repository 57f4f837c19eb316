"""The safetensors format: the length of a JSON header, the header, and then each array's cells."""

import json
import mmap
import struct
from collections.abc import Mapping
from math import prod
from typing import BinaryIO

import numpy as np

from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.weights import Array

TYPES = {"F8_" * (dtype.is_narrow and dtype.size == 1) + str(dtype).upper(): dtype for dtype in DType}
METADATA = "__metadata__"
_MAX_HEADER = 100_000_000


def looks_like_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and not start.startswith((b"PK\3\4", b"\x93NUMPY"))


def _view(entry: dict[str, list[int]], code: str, cells: memoryview) -> Array:
    start, end = entry["data_offsets"]
    values = np.frombuffer(cells[start:end], TYPES[code].numpy)
    if start < 0 or values.size != prod(entry["shape"]) or min(entry["shape"], default=0) < 0:
        raise ValueError("its data does not match its shape")
    return values.reshape(entry["shape"])


def read_safetensors(content: bytes | mmap.mmap, path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays and the metadata. The arrays are views of the content."""
    data, name = memoryview(content), "its header"
    (length,) = struct.unpack_from("<Q", data)
    if length > min(len(data) - 8, _MAX_HEADER):
        raise FormatError(f"{path} is damaged: it ends inside its header")
    arrays = {}
    try:
        header = json.loads(bytes(data[8 : 8 + length]))
        metadata = {key: str(value) for key, value in (header.pop(METADATA, None) or {}).items()}
        for name, entry in header.items():
            if (code := entry["dtype"]) not in TYPES:
                raise FormatError(f"{path}: {name} has the type {code}, which is not supported")
            arrays[name] = _view(entry, code, data[8 + length :])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: {name} is not valid safetensors ({error})") from None
    return arrays, metadata


def offset_of(array: Array, content: mmap.mmap) -> int:
    """Where in its file an array of `read_safetensors` lies."""
    return array.ctypes.data - np.frombuffer(content, np.uint8).ctypes.data


def write_safetensors(arrays: Mapping[str, Array], file: BinaryIO, metadata: Mapping[str, str] | None = None) -> None:
    codes = {dtype.numpy_name: code for code, dtype in TYPES.items()}
    # The widest types first, so that every array is aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    entries: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, array in ordered:
        if array.dtype.name not in codes or name == METADATA:
            raise InputError(f"safetensors cannot hold an array of {array.dtype} named {name}")
        offsets = [end, end := end + array.nbytes]
        entries[name] = {"dtype": codes[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(struct.pack("<Q", len(header)) + header)
    for _, array in ordered:
        file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)
