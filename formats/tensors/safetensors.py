"""The safetensors format: the length of a JSON header, the header, and then each array's cells.

The safetensors library parses and checks the header. The arrays are our own views, because it would copy them and
has no NumPy type for bf16. We write the files too: it orders metadata at random, so its bytes would not repeat.
"""

import json
import mmap
import os
import struct
from collections.abc import Collection, Mapping
from math import prod
from typing import Any, BinaryIO

import numpy as np
import safetensors
import xxhash

from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.weights import Array

TYPES = {(f"F8_{dtype}" if dtype.is_float and dtype.size == 1 else str(dtype)).upper(): dtype for dtype in DType}
METADATA = "__metadata__"
CHECKSUM_PREFIX = "ocannlc.checksum."
"""With an array's name, the key of its checksum in the metadata."""

_STRIPE = 32


def looks_like_safetensors(start: bytes) -> bool:
    """Whether these nine bytes are a header's length and the start of its JSON."""
    return start[4:8] == bytes(4) and start[8:9] in (b"{", b" ", b"\t", b"\n", b"\r")


def _cells(array: Array) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data


def _checksum(array: Array) -> str:
    """XXH64 of the cells and then 1 to 32 zeros, because that of the exported C takes only whole stripes."""
    running = xxhash.xxh64(_cells(array))
    running.update(bytes(_STRIPE - array.nbytes % _STRIPE))
    return running.hexdigest()


def _header(file: BinaryIO, path: PathLike) -> tuple[dict[str, tuple[str, list[int]]], dict[str, str]]:
    """Each array's type and shape, in the order of their cells, which fill the rest of the file. Also the metadata."""
    # By its descriptor, because a training run may have replaced the file at the path since we opened it.
    descriptor = f"/dev/fd/{file.fileno()}"
    safe_open: Any = safetensors.safe_open
    try:
        with safe_open(descriptor if os.path.exists(descriptor) else file.name, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            return {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}, opened.metadata() or {}
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path} is damaged: it is not valid safetensors ({error})") from None


def read_safetensors(
    file: BinaryIO, content: mmap.mmap, path: PathLike, only: Collection[str] | None = None
) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, as views of the file's mapped content, and the metadata. Those with a checksum are verified.

    If the file has all of `only`, the rest are left out.
    """
    entries, metadata = _header(file, path)
    wanted = only if only is not None and entries.keys() >= set(only) else entries
    arrays, offset = {}, 8 + struct.unpack_from("<Q", content)[0]
    for name, (code, shape) in entries.items():
        if code not in TYPES:
            raise FormatError(f"{path}: {name} has the type {code}, which is not supported")
        if name in wanted:
            arrays[name] = np.frombuffer(content, TYPES[code].numpy, prod(shape), offset).reshape(shape)
            if (stated := metadata.get(CHECKSUM_PREFIX + name)) and stated != _checksum(arrays[name]):
                raise FormatError(f"{path} is damaged: {name} does not match its checksum")
        offset += prod(shape) * TYPES[code].size
    return arrays, {key: value for key, value in metadata.items() if not key.startswith(CHECKSUM_PREFIX)}


def offset_of(array: Array, content: mmap.mmap) -> int:
    """Where in its file an array of `read_safetensors` lies."""
    return array.ctypes.data - np.frombuffer(content, np.uint8).ctypes.data


def checksums_of(arrays: Mapping[str, Array]) -> dict[str, str]:
    """The metadata by which `read_safetensors` verifies these arrays."""
    return {CHECKSUM_PREFIX + name: _checksum(array) for name, array in arrays.items()}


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
        file.write(_cells(array))
