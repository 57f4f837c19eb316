"""Arrays in users' files as the data of weights. Where a file has the right bytes, they are named, not copied."""

import mmap
import os
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ocannlc.formats.errors import InputError, listed, suggestion
from ocannlc.formats.files import PathLike, reading
from ocannlc.formats.ir.data import INLINE_LIMIT, Inline, Stored, digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import is_training_state
from ocannlc.formats.tensors.arrays import UNASSIGNED, conform, read_arrays
from ocannlc.formats.tensors.memory import mapped
from ocannlc.formats.tensors.safetensors import looks_like_safetensors, offset_of, read_safetensors
from ocannlc.formats.tensors.weights import Array


class SavedArrays:
    def __init__(self, path: PathLike, only: str | None = None) -> None:
        self.path = path
        self.mapping: mmap.mmap | None = None
        names = None if only is None else [only]
        if os.path.isfile(path):
            with reading(path) as file:
                if looks_like_safetensors(file.read(9)):
                    self.mapping = mapped(file)
                    self.arrays = read_safetensors(file, self.mapping, path, names)[0]
                    return
        self.arrays = read_arrays(path, names)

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


def weights_in(arrays: Mapping[str, Array], names: Collection[str], path: PathLike) -> dict[str, Array]:
    """The arrays of a `--weights` file that have these names. It must have one, and nothing that could be a slip."""

    def may_be_unused(name: str) -> bool:
        return is_training_state(name) or arrays[name].dtype.hasobject

    if UNASSIGNED in arrays:
        raise InputError(f"{path} is one table; give weights as .npz, .safetensors, or a folder with a file for each")
    if unknown := [name for name in arrays if name not in names and not may_be_unused(name)]:
        hint = suggestion(unknown[0], names)
        raise InputError(f"{path} has arrays that are not parameters: {listed(unknown)}{hint}")
    if found := {name: array for name, array in arrays.items() if name in names}:
        return found
    raise InputError(f"{path} holds none of the program's weights")


def refuse_random_starts(names: Sequence[str], path: PathLike) -> None:
    """`names` are the parameters that a `--weights` file lacks, and that have only their random initial values."""
    if names:
        remedy = "if that is meant, give --partial-weights (partial_weights in Python and in a fixture)"
        raise InputError(f"{path} lacks {listed(names)}, which would keep a random start; {remedy}")
