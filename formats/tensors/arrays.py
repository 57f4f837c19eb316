"""Files of arrays in any format. None of them can run code."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.files import PathLike, is_stream, reading, writing
from ocannlc.formats.ir.dtypes import BY_NUMPY_NAME, DType
from ocannlc.formats.ir.program import Shape, TensorType
from ocannlc.formats.tensors import tables
from ocannlc.formats.tensors.memory import mapped
from ocannlc.formats.tensors.numpy_files import MAGIC, ML_DTYPES, damage_named, read_npy, read_npz, widened, write_npz
from ocannlc.formats.tensors.pytorch import is_torch_file, read_torch_file
from ocannlc.formats.tensors.safetensors import looks_like_safetensors, read_safetensors, write_safetensors
from ocannlc.formats.tensors.weights import Array

UNASSIGNED = ""
"""The name of a table whose columns have yet to be assigned to inputs."""

_SHORT_INTEGERS = ("int4", "uint4", "int2", "uint2")
_PICKLED = "holds pickled objects, which are never loaded; save numbers, as .npz or .safetensors"
_LOST_TYPE = "; NumPy's files lose bf16 and 8-bit floats, so save f32 or .safetensors"
# What files that are often given in place of arrays start with.
_OTHER_KINDS = {
    b"\x80": _PICKLED,
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"version h": "is a Git LFS pointer, and not the arrays; run `git lfs pull`",
}


@contextmanager
def _mappable(path: PathLike) -> Iterator[BinaryIO]:
    """What comes through a pipe is first copied to a temporary file."""
    with reading(path) as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _read_folder(folder: Path, only: Collection[str] | None) -> dict[str, Array]:
    """Each NAME.npy, or else NAME.csv."""
    files = {file.name[:-4]: file for pattern in ("*.csv", "*.npy") for file in sorted(folder.glob(pattern))}
    # macOS leaves a ._NAME beside each file in an archive.
    names = only if only is not None and files.keys() >= set(only) else [n for n in files if not n.startswith(".")]
    return {name: read_array(files[name]) for name in names}


def read_any(
    path: PathLike, only: Collection[str] | None = None, cache: Path | None = None
) -> Array | dict[str, Array]:
    """Goes by the content, because files are often misnamed. `only` and `cache` are those of `read_npz`."""
    if os.path.isdir(path):
        return _read_folder(Path(path), only)
    with _mappable(path) as file, damage_named(path):
        start = file.read(9)
        file.seek(0)
        if start.startswith(MAGIC):
            return read_npy(file, os.fstat(file.fileno()).st_size)
        if looks_like_safetensors(start):
            return read_safetensors(file, mapped(file), path, only)[0]
        if is_torch_file(file, start):
            return read_torch_file(file, path)
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            return read_npz(file, only, cache)
        problem = next((kind for sign, kind in _OTHER_KINDS.items() if start.startswith(sign)), None)
        if not problem and start and (Path(path).suffix.lower() in tables.SUFFIXES or is_stream(path)):
            return tables.read_table(file.read(), path)
    other = "is not an .npz, .npy, .safetensors, .csv or torch.save file" if start else "is empty"
    raise FormatError(f"{path} {problem or other}")


def read_arrays(path: PathLike, only: Collection[str] | None = None, cache: Path | None = None) -> dict[str, Array]:
    if isinstance(arrays := read_any(path, only, cache), dict):
        return arrays
    if isinstance(arrays, tables.Table):
        return {UNASSIGNED: arrays}
    raise InputError(f"{path} holds one array with no name; expected an .npz or .safetensors file")


def read_array(path: PathLike) -> Array:
    if isinstance(array := read_any(path), dict):
        raise InputError(f"{path} holds named arrays; expected an .npy or .csv file")
    return array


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
            np.save(file, widened(*arrays.values()))
        else:
            (write_safetensors if suffix == ".safetensors" else write_npz)(arrays, file)


def show_arrays(arrays: Mapping[str, Array]) -> str:
    """The arrays as text for people. A large one is abridged."""
    return "".join(
        f"{name if name.isprintable() else repr(name)}: {TensorType(BY_NUMPY_NAME[array.dtype.name], array.shape)}\n"
        f"{np.array2string(widened(array), threshold=200)}\n"
        for name, array in arrays.items()
    )


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or array.dtype.name in ML_DTYPES


def conform(value: ArrayLike, dtype: DType, shape: Shape | None, what: str) -> Array:
    """The value as a row-major array of this type. A conversion that would change an integer is refused."""
    try:
        given = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if given.dtype.hasobject and isinstance(value, np.ndarray):
        raise InputError(f"{what} {_PICKLED}")
    if dtype.is_integer and given.dtype.kind == "f" and isinstance(value, list | tuple):
        # NumPy takes a list such as [2**63 + 1, 1] for floats, and rounds it.
        with suppress(OverflowError, ValueError):
            given = exact if ((exact := np.array(value, dtype.numpy)) == given).all() else given
    if shape is not None and given.shape != shape:
        raise InputError(f"{what} has the shape {list(given.shape)}, and must have {list(shape)}")
    if given.dtype.name in _SHORT_INTEGERS:
        given = given.astype(np.int8)
    if given.dtype.name != dtype.numpy_name:
        given = widened(given)
    if given.dtype.kind not in "biuf" and not is_float(given):
        hint = _LOST_TYPE if given.dtype.kind == "V" else ""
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
