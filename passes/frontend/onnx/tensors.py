"""ONNX's constant tensors. Large ones are named by file and offset, and never copied."""

import mmap
import os
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from ocannlc.formats.errors import FormatError, InputError, UnsupportedError
from ocannlc.formats.files import reading
from ocannlc.formats.ir.data import INLINE_LIMIT, Inline, Stored, digest
from ocannlc.formats.ir.dtypes import DType

# Not the 8-bit floats: ONNX's casts to them saturate, and ours do not.
_DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy)): dtype
    for dtype in DType
    if dtype not in (DType.E4M3, DType.E5M2)
}


def element_type(code: int) -> DType:
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        raise UnsupportedError(
            f"the element type {TensorProto.DataType.Name(code) if known else code} is not supported"
        )
    return _DTYPES[code]


def type_code(dtype: DType) -> int:
    return next(code for code, known in _DTYPES.items() if known is dtype)


class TensorReader:
    """`path` is the model's file, if it has one."""

    def __init__(self, path: Path | None) -> None:
        self.path = path and path.absolute()
        self.cursor = 0

    def data(self, tensor: TensorProto) -> Inline | Stored:
        size = prod(tensor.dims) * element_type(tensor.data_type).size
        if min(tensor.dims, default=0) < 0:
            raise FormatError(f"the tensor {tensor.name!r} has a negative size")
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, size)
        try:
            cells = tensor.raw_data or onnx.numpy_helper.to_array(tensor).tobytes()
        except ValueError:
            cells = b""
        if len(cells) != size:
            raise FormatError(f"the data of the tensor {tensor.name!r} does not match its shape")
        return (size > INLINE_LIMIT and self._in_model(cells)) or Inline(cells)

    def _in_model(self, cells: bytes) -> Stored | None:
        """Protobuf keeps raw and float data verbatim, and any copy of the same bytes will do."""
        if self.path is None or not self.path.is_file():
            return None
        with reading(self.path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            # Tensors are mostly read in the order of the file, so the search starts where the last ended.
            for start in (self.cursor, 0):
                if (offset := content.find(cells, start)) >= 0:
                    self.cursor = offset + len(cells)
                    return Stored(str(self.path), offset, digest(cells))
        return None

    def _external(self, tensor: TensorProto, size: int) -> Inline | Stored:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), fields.get("offset", "0")
        if self.path is None:
            raise InputError(f"the tensor {tensor.name!r} is in {location}; give the model as a path")
        path = Path(os.path.normpath(self.path.parent / location))
        # A model hub's cache links the model and its data alike into one folder of blobs.
        folders = {self.path.parent.resolve(), self.path.resolve().parent}
        inside = path.is_relative_to(os.path.normpath(self.path.parent))
        if "\0" in location or not (inside and any(map(path.resolve().is_relative_to, folders))):
            raise InputError(f"the data of {tensor.name!r} is in {location!r}, outside the model's folder")
        with reading(path) as file:
            if not offset.isdecimal() or int(offset) + size > os.fstat(file.fileno()).st_size:
                raise FormatError(f"{path} is too short to hold the tensor {tensor.name!r}")
            file.seek(int(offset))
            cells = file.read(size)
        return Stored(str(path), int(offset), digest(cells)) if size > INLINE_LIMIT else Inline(cells)
