"""NumPy's `.npy` and `.npz` files. Large arrays are mapped, and pickles are never loaded."""

import mmap
import re
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from ocannlc.formats.cache import make_folder
from ocannlc.formats.errors import Error, FormatError
from ocannlc.formats.files import PathLike, trying_to
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.memory import mapped
from ocannlc.formats.tensors.weights import Array

READ_WHOLE = 32 << 20
"""An array of up to so many bytes is read, and a larger one is mapped."""
MAGIC = b"\x93NUMPY"
ML_DTYPES = {dtype.numpy_name for dtype in DType if dtype.needs_ml_dtypes}

_CHUNK = 1 << 20
_LEAVES_THE_FOLDER = re.compile(r"^[/\\]|^[A-Za-z]:[/\\]|(^|[/\\:])\.\.[/\\]|[\x00-\x1f]")


@contextmanager
def damage_named(path: PathLike) -> Iterator[None]:
    """NumPy, zipfile and each decompressor have errors of their own for damage."""
    try:
        yield
    except (Error, OSError):
        raise
    except MemoryError as error:
        raise FormatError(f"{path} is damaged, or too large for this machine's memory: {error}") from None
    except Exception as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def pickled(shape: tuple[int, ...] = ()) -> Array:
    """Stands for Python objects in a file. They are an error only if something uses them."""
    return np.broadcast_to(np.array(None), shape)


def widened(array: Array) -> Array:
    """NumPy's own files have no bf16 and no 8-bit floats, so those become f32."""
    return array.astype(np.float32) if array.dtype.name in ML_DTYPES else array


def read_npy(file: IO[bytes], size: int, *, may_map: bool = True) -> Array:
    """The array of `size` bytes, header included, that starts at the file's position."""
    start = file.tell()
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    if dtype.hasobject:
        return pickled(shape)
    if may_map and size > READ_WHOLE:
        mapping = mapped(file)
        if hasattr(mmap, "MADV_RANDOM"):
            # Batches draw rows from all over it.
            mapping.madvise(mmap.MADV_RANDOM)
        array = np.ndarray(shape, dtype, mapping, file.tell(), order="F" if by_columns else "C")
        end = file.tell() + array.nbytes
    else:
        file.seek(start)
        array, end = np.lib.format.read_array(file, allow_pickle=False), file.tell()
    if end != start + size:
        raise ValueError("an array's size does not match its shape")
    return array


def _read_member(file: BinaryIO, archive: zipfile.ZipFile, member: zipfile.ZipInfo, cache: Path | None) -> Array:
    """Every route reads the member to its end, which is when zipfile checks its CRC."""
    with archive.open(member) as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            raise FormatError(f"{archive.filename} is not an .npz file: {member.filename} in it is not an array")
        stream.seek(0)
        if cache is None or member.file_size <= READ_WHOLE:
            return read_npy(stream, member.file_size, may_map=False)
        if member.compress_type == zipfile.ZIP_STORED:
            while stream.read(_CHUNK):
                pass
            # The data follows a local header of 30 bytes, which ends with the lengths of two more fields.
            file.seek(member.header_offset + 26)
            file.seek(member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
            return read_npy(file, member.file_size)
        with trying_to(f"unpack {member.filename} into {cache}"):
            make_folder(folder := cache / "data")
            with tempfile.TemporaryFile(dir=folder) as unpacked:
                shutil.copyfileobj(stream, unpacked, _CHUNK)
                unpacked.seek(0)
                return read_npy(unpacked, member.file_size)


def _member_name(name: str) -> str:
    """A name that `unzip` could take for a path outside its folder has its separators escaped, as in a URL."""
    if _LEAVES_THE_FOLDER.search(name):
        name = re.sub(r"[/\\:%\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", name)
    return f"{name}.npy"


def _array_name(member: zipfile.ZipInfo) -> str:
    """An escaped member has the array's own name as its comment."""
    comment = member.comment.decode(errors="replace")
    return comment if comment and _member_name(comment) == member.filename else member.filename.removesuffix(".npy")


def read_npz(file: BinaryIO, only: Collection[str] | None, cache: Path | None) -> dict[str, Array]:
    """If the file has all of `only`, the rest are left out. With a cache to unpack in, large arrays are mapped."""
    with zipfile.ZipFile(file) as archive:
        members = {_array_name(member): member for member in archive.infolist()}
        if len(members) < len(archive.infolist()):
            raise ValueError("two of its arrays have one name")
        names = only if only is not None and members.keys() >= set(only) else members
        return {name: _read_member(file, archive, members[name], cache) for name in names}


def write_npz(arrays: Mapping[str, Array], file: BinaryIO) -> None:
    # Not numpy.savez, which stamps the time and cannot store an array named "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(_member_name(name))
            if member.filename != f"{name}.npy":
                member.comment = name.encode()
            elif member.filename in arrays and not name.endswith(".npy"):
                # numpy.load would give the member x.npy for both x and x.npy.
                member.filename = name
            with archive.open(member, "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, widened(array), allow_pickle=False)
