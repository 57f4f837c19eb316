"""Arrays that may be larger than memory: they are mapped, and only the rows that are used are read."""

import mmap
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.files import PathLike, reading
from ocannlc.formats.tensors.arrays import numpy_errors_named, read_arrays
from ocannlc.formats.tensors.safetensors import looks_like_safetensors, read_safetensors
from ocannlc.formats.tensors.weights import Array

READ_WHOLE = 32 << 20
"""A file, or a member of an archive, of up to so many bytes is simply read."""


def _mapped(file: IO[bytes]) -> mmap.mmap:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)
    return mapping


def _mapped_npy(file: IO[bytes], start: int) -> Array:
    file.seek(start)
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("allow_pickle")
    return np.ndarray(shape, dtype, _mapped(file), file.tell(), order="F" if by_columns else "C")


def _member(file: BinaryIO, archive: zipfile.ZipFile, member: zipfile.ZipInfo, cache: Path) -> Array:
    with archive.open(member) as stream:
        if member.file_size <= READ_WHOLE:
            return np.asarray(np.lib.format.read_array(stream, allow_pickle=False))
        if member.compress_type == zipfile.ZIP_STORED:
            # The data follows a local header of 30 bytes, which ends with the lengths of two more fields.
            file.seek(member.header_offset + 26)
            return _mapped_npy(file, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache) as unpacked:
                shutil.copyfileobj(stream, unpacked, 1 << 20)
                return _mapped_npy(unpacked, 0)
        except OSError as error:
            raise InputError(f"cannot unpack {member.filename} into {cache}: {error.strerror}") from None


def _npy_in_folder(path: Path) -> Array:
    with reading(path) as file, numpy_errors_named(path):
        return _mapped_npy(file, 0)


def _arrays(path: Path, names: Collection[str], cache: Path) -> tuple[dict[str, Array], list[str]]:
    if path.is_dir():
        files = {file.stem: file for file in sorted(path.glob("*.npy"))}
        return {name: _npy_in_folder(file) for name, file in files.items() if name in names}, list(files)
    if not path.is_file() or path.stat().st_size <= READ_WHOLE:
        return (arrays := read_arrays(path)), list(arrays)
    with reading(path) as file:
        if looks_like_safetensors(start := file.read(9)):
            return (arrays := read_safetensors(_mapped(file), path)[0]), list(arrays)
        if not start.startswith(b"PK"):
            raise FormatError(f"{path} is not an .npz or .safetensors file")
        with numpy_errors_named(path), zipfile.ZipFile(file) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            return {name: _member(file, archive, m, cache) for name, m in members.items() if name in names}, list(
                members
            )


def open_dataset(path: PathLike, names: Collection[str], cache: Path) -> dict[str, Array]:
    """These arrays of an .npz or .safetensors file, or of a folder of NAME.npy files."""
    arrays, held = _arrays(Path(path), names, cache)
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"the input {', '.join(missing)} is missing: {path} holds {', '.join(held) or 'nothing'}")
    return {name: arrays[name] for name in names}
