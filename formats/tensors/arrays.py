"""Files of named arrays: `.npz`, `.npy` and `.safetensors`. None of them can run code."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from ocannlc.formats.errors import Error, FormatError, InputError
from ocannlc.formats.files import PathLike, reading, writing
from ocannlc.formats.ir.dtypes import BY_NUMPY_NAME, DType
from ocannlc.formats.ir.program import Shape, TensorType
from ocannlc.formats.tensors.safetensors import looks_like_safetensors, read_safetensors, write_safetensors
from ocannlc.formats.tensors.weights import Array

_ML_DTYPES = {dtype.numpy_name for dtype in DType if dtype.needs_ml_dtypes}
_PICKLED = "holds pickled objects, which are never loaded; save its arrays as .npz or .safetensors"
# What files that are often given in place of arrays start with.
_OTHER_KINDS = {
    b"\x80": _PICKLED,
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"version h": "is a Git LFS pointer, and not the arrays; run `git lfs pull`",
}


@contextmanager
def numpy_errors_named(path: PathLike) -> Iterator[None]:
    """NumPy, zipfile and each decompressor have errors of their own for damage."""
    try:
        yield
    except (Error, OSError):
        raise
    except MemoryError as error:
        raise FormatError(f"{path} is damaged, or too large for this machine's memory: {error}") from None
    except Exception as error:
        problem = _PICKLED if "allow_pickle" in str(error) else f"is damaged: {error}"
        raise FormatError(f"{path} {problem}") from None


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
                # As `torch.save` writes.
                if any(name.endswith(".pkl") for name in loaded.zip.namelist()):
                    raise FormatError(f"{path} {_PICKLED}")
                arrays = {only: loaded[only]} if only is not None and only in loaded else dict(loaded)
            if strays := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
                raise FormatError(f"{path} is not an .npz file: {strays[0]} in it is not an array")
            return arrays
        if looks_like_safetensors(start):
            return read_safetensors(file.read(), path)[0]
    other = "is not an .npz, .npy or .safetensors file" if start else "is empty"
    raise FormatError(f"{path} {next((kind for sign, kind in _OTHER_KINDS.items() if start.startswith(sign)), other)}")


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
        hint = "; NumPy's files lose bf16 and 8-bit floats, so save f32 or .safetensors" * (given.dtype.kind == "V")
        raise InputError(f"{what} holds {given.dtype}, and must hold {dtype}{hint}")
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
