"""ONNX's constant tensors. Large ones are named by file and offset, and never copied."""

import os
from bisect import bisect_left
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from ocannlc.formats.errors import FormatError, InputError, UnsupportedError
from ocannlc.formats.files import digest_of_part, reading
from ocannlc.formats.ir.data import INLINE_LIMIT, Inline, Stored, digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.memory import mapped
from ocannlc.passes.frontend.onnx.wire import span_in_model

# code: its number of bits
SHORT_INTEGERS: dict[int, int] = {TensorProto.INT4: 4, TensorProto.UINT4: 4, TensorProto.INT2: 2, TensorProto.UINT2: 2}
_DTYPES: dict[int, DType] = {
    **{onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy)): dtype for dtype in DType},
    **dict.fromkeys((TensorProto.INT4, TensorProto.INT2), DType.I8),
    **dict.fromkeys((TensorProto.UINT4, TensorProto.UINT2), DType.U8),
}


def element_type(code: int) -> DType:
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise UnsupportedError(f"the element type {name} is not supported")
    return _DTYPES[code]


class TensorReader:
    """Finds the data of a model's tensors. `path` is the model's file, if it has one."""

    def __init__(self, path: Path | None) -> None:
        self.path = path and path.absolute()
        self.cursor = 0
        # For each file of external data, the start, the end and the name of the tensors read so far, in order.
        self.spans: dict[Path, list[tuple[int, int, str]]] = {}

    def data(self, tensor: TensorProto) -> Inline | Stored:
        """Short integers stay packed."""
        bits = SHORT_INTEGERS.get(tensor.data_type, 8 * element_type(tensor.data_type).size)
        size = -(-prod(tensor.dims) * bits // 8)
        if min(tensor.dims, default=0) < 0:
            raise FormatError(f"the tensor {tensor.name!r} has a negative size")
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, size)
        if self.path and (span := span_in_model(tensor)) and len(span) == size:
            return Stored(str(self.path), span.start, digest_of_part(self.path, span))
        try:
            cells = tensor.raw_data or onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data
        except ValueError:
            cells = b""
        if len(cells) != size:
            raise FormatError(f"the data of the tensor {tensor.name!r} does not match its shape")
        return (size > INLINE_LIMIT and self._in_model(cells)) or Inline(cells)

    def corners(self, tensor: TensorProto) -> bytes:
        """The first and the last four of its raw bytes, if the model's own file holds them."""
        if not (self.path and (span := span_in_model(tensor))):
            return tensor.raw_data[:4] + tensor.raw_data[-4:]
        with reading(self.path) as file, mapped(file) as content:
            return content[span.start : span.start + 4] + content[span.stop - 4 : span.stop]

    def _in_model(self, cells: bytes) -> Stored | None:
        """Protobuf keeps raw and float data verbatim, and any copy of the same bytes will do."""
        if self.path is None or not self.path.is_file():
            return None
        with reading(self.path) as file, mapped(file) as content:
            # Tensors are mostly read in the order of the file, so the search starts where the last ended.
            for start in (self.cursor, 0):
                if (offset := content.find(cells, start)) >= 0:
                    self.cursor = offset + len(cells)
                    return Stored(str(self.path), offset, digest(cells))
        return None

    def _claim(self, path: Path, start: int, end: int, name: str) -> None:
        """Tensors may share all of their bytes. To share some of them means that an offset is wrong."""
        if start == end:
            return
        spans = self.spans.setdefault(path, [])
        position = bisect_left(spans, (start, end, name))
        for other_start, other_end, other in spans[max(position - 1, 0) : position + 1]:
            if (start, end) != (other_start, other_end) and start < other_end and other_start < end:
                raise FormatError(f"the tensors {other!r} and {name!r} overlap in {path}, so an offset is wrong")
        spans.insert(position, (start, end, name))

    def _external(self, tensor: TensorProto, size: int) -> Inline | Stored:
        fields, what = {entry.key: entry.value for entry in tensor.external_data}, f"the tensor {tensor.name!r}"
        location, offset = fields.get("location", ""), fields.get("offset", "0")
        if self.path is None:
            raise InputError(f"{what} is in {location}; give the model as a path")
        path = Path(os.path.normpath(self.path.parent / location))
        # A model hub's cache links the model and its data alike into one folder of blobs.
        folders = {self.path.parent.resolve(), self.path.resolve().parent}
        inside = path.is_relative_to(os.path.normpath(self.path.parent))
        if "\0" in location or not (inside and any(map(path.resolve().is_relative_to, folders))):
            raise InputError(f"the data of {tensor.name!r} is in {location!r}, outside the model's folder")
        for key, number in (("offset", offset), ("length", length := fields.get("length", str(size)))):
            if not (number.isdecimal() and len(number) < 20):
                raise FormatError(f"the {key} of {what} is {number!r:.40}, which is no count of bytes")
        if int(length) != size:
            raise FormatError(f"{what} needs {size} bytes, and its length in {location} is {length}")
        with reading(path) as file:
            if int(offset) + size > os.fstat(file.fileno()).st_size:
                raise FormatError(f"{path} is too short to hold {what}")
            self._claim(path, int(offset), int(offset) + size, tensor.name)
            if size <= INLINE_LIMIT:
                file.seek(int(offset))
                return Inline(file.read(size))
        return Stored(str(path), int(offset), digest_of_part(path, range(int(offset), int(offset) + size)))
