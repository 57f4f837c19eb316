"""Files of named arrays: `.npz`, `.npy` and `.safetensors`. None of them can run code."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from ocannlc.formats.dtypes import BY_NUMPY_NAME, DType
from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.files import PathLike, reading, writing
from ocannlc.formats.program import Shape, TensorType
from ocannlc.formats.safetensors import looks_like_safetensors, read_safetensors, write_safetensors
from ocannlc.formats.weights import Array

_ML_DTYPES = {dtype.numpy_name for dtype in DType if dtype.needs_ml_dtypes}
_NUMPY_ERRORS = (
    *(ValueError, EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError, TypeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


@contextmanager
def numpy_errors_named(path: PathLike) -> Iterator[None]:
    try:
        yield
    except _NUMPY_ERRORS as error:
        if "allow_pickle" in str(error):
            raise FormatError(f"{path} holds pickled objects, which are never loaded") from None
        raise FormatError(f"{path} is damaged: {error}") from None


def read_any(path: PathLike, only: str | None = None) -> Array | dict[str, Array]:
    """Go by the content, because files are often misnamed. If the file has `only`, other arrays may be left out."""
    with reading(path) as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        start = file.read(9)
        file.seek(0)
        if start.startswith((b"PK\3\4", b"PK\5\6", b"\x93NUMPY")):
            with numpy_errors_named(path):
                loaded = np.load(file, allow_pickle=False)
                if isinstance(loaded, np.ndarray):
                    return loaded
                arrays = {only: loaded[only]} if only is not None and only in loaded else dict(loaded)
            if all(isinstance(array, np.ndarray) for array in arrays.values()):
                return arrays
        elif looks_like_safetensors(start):
            return read_safetensors(file.read(), path)[0]
        elif start == b"version h":
            raise FormatError(f"{path} is a Git LFS pointer, and not the arrays; run `git lfs pull`")
    raise FormatError(f"{path} is not an .npz, .npy or .safetensors file" if start else f"{path} is empty")


def read_arrays(path: PathLike, only: str | None = None) -> dict[str, Array]:
    if isinstance(arrays := read_any(path, only), dict):
        return arrays
    raise InputError(f"{path} holds one array with no name; expected an .npz or .safetensors file")


def read_array(path: PathLike) -> Array:
    if isinstance(array := read_any(path), dict):
        raise InputError(f"{path} holds named arrays; expected an .npy file")
    return array


def write_npz(arrays: Mapping[str, Array], file: BinaryIO) -> None:
    # Not numpy.savez, which stamps the time and cannot store an array named "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _portable(array), allow_pickle=False)


def array_suffix(path: PathLike) -> str:
    """The format to write. A path with no suffix, as devices and pipes have, gets `.npz`."""
    if (suffix := Path(path).suffix.lower() or ".npz") not in (".npz", ".npy", ".safetensors"):
        raise InputError(f"cannot write {path}: arrays are written as .npz, .npy or .safetensors")
    return suffix


def write_arrays(arrays: Mapping[str, Array], path: PathLike) -> None:
    suffix = array_suffix(path)
    if suffix == ".npy" and len(arrays) != 1:
        raise InputError(f"an .npy file holds one array, and there are {len(arrays)}: {', '.join(arrays)}")
    with writing(path) as file:
        if suffix == ".npy":
            np.save(file, _portable(*arrays.values()))
        else:
            (write_safetensors if suffix == ".safetensors" else write_npz)(arrays, file)


def show_arrays(arrays: Mapping[str, Array]) -> str:
    """For a reader: a large array is abridged."""
    return "".join(
        f"{name}: {TensorType(BY_NUMPY_NAME[array.dtype.name], array.shape)}\n"
        f"{np.array2string(_portable(array), threshold=200)}\n"
        for name, array in arrays.items()
    )


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or array.dtype.name in _ML_DTYPES


def _portable(array: Array) -> Array:
    """NumPy's own files have no bf16 and no 8-bit floats, so those are widened."""
    return array.astype(np.float32) if array.dtype.name in _ML_DTYPES else array


def conform(value: ArrayLike, dtype: DType, shape: Shape | None, what: str) -> Array:
    """The value as a row-major array of this type. A conversion that would change an integer is refused."""
    try:
        given = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if shape is not None and given.shape != shape:
        raise InputError(f"{what} has the shape {list(given.shape)}, and must have {list(shape)}")
    if given.dtype.name != dtype.numpy_name:
        given = _portable(given)
    if given.dtype.kind not in "biuf" and not is_float(given):
        raise InputError(f"{what} holds {given.dtype}, and must hold {dtype}")
    with np.errstate(all="ignore"):
        result = np.require(given, dtype.numpy, ["C", "A"])
        if given.dtype == result.dtype:
            return result
        if dtype.is_float and is_float(given):
            changed = ~np.isfinite(result) & np.isfinite(given)
        else:
            changed = (result.astype(given.dtype) != given) | ((result < 0) != (given < 0))
    if changed.any():
        raise InputError(f"{what} holds {given[changed].flat[0]}, which is not a value of {dtype}")
    return result
