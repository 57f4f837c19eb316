"""Arrays in users' files as the data of weights. Where a file has the right bytes, they are named, not copied."""

import mmap
import os

import numpy as np

from ocannlc.formats.errors import InputError, suggestion
from ocannlc.formats.files import PathLike, reading
from ocannlc.formats.ir.data import INLINE_LIMIT, Inline, Stored, digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.arrays import conform, read_arrays
from ocannlc.formats.tensors.safetensors import looks_like_safetensors, offset_of, read_safetensors


class SavedArrays:
    def __init__(self, path: PathLike, only: str | None = None) -> None:
        self.path = path
        self.mapping: mmap.mmap | None = None
        if os.path.isfile(path):
            with reading(path) as file:
                if looks_like_safetensors(file.read(9)):
                    self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.arrays = read_arrays(path, only) if self.mapping is None else read_safetensors(self.mapping, path)[0]

    def data(self, name: str, dtype: DType) -> tuple[Inline | Stored, tuple[int, ...]]:
        """Also the array's shape."""
        if name not in self.arrays:
            raise InputError(f"{self.path} has no array {name!r}{suggestion(name, self.arrays)}")
        array = self.arrays[name]
        as_it_is = array.dtype == np.dtype(dtype.numpy) and array.nbytes > INLINE_LIMIT
        if self.mapping is not None and as_it_is:
            cells = array.reshape(-1).view(np.uint8).data
            return Stored(os.path.abspath(self.path), offset_of(array, self.mapping), digest(cells)), array.shape
        return Inline(conform(array, dtype, None, f"{name} in {self.path}").tobytes()), array.shape
