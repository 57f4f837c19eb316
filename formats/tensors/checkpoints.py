"""Checkpoints: safetensors files that are opened by a copy-on-write map, and replaced whole."""

import glob
import mmap
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from ocannlc.formats.errors import FormatError
from ocannlc.formats.files import PathLike, hidden_sibling, reading, writing
from ocannlc.formats.tensors.safetensors import (
    checksums_of,
    looks_like_safetensors,
    read_safetensors,
    write_safetensors,
)
from ocannlc.formats.tensors.weights import Array

__all__ = ["Checkpoint", "open_checkpoint", "save_checkpoint"]

CHECKPOINT_VERSION = 1
VERSION_KEY = "ocannlc.checkpoint"


class Checkpoint(dict[str, Array]):
    """Arrays by name, and text `metadata`. Writing to an array never alters the file."""

    metadata: dict[str, str]


def _opened_for_renaming(path: str, flags: int) -> int:
    """Windows lets a file be renamed only if everyone who has it open has agreed to that."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        share_everything = 7
        handle = _winapi.CreateFile(path, _winapi.GENERIC_READ, share_everything, 0, _winapi.OPEN_EXISTING, 0, 0)
        return msvcrt.open_osfhandle(handle, flags)
    return os.open(path, flags)


def saved_at(path: PathLike) -> Path | None:
    """The file that holds the checkpoint, if there is one. A save that was cut short may have left it aside."""
    return next(filter(os.path.exists, (Path(path), hidden_sibling(path, "aside"))), None)


@contextmanager
def checkpoint_file(path: PathLike) -> Iterator[BinaryIO]:
    """Opens the file, and refuses one of another kind."""
    with reading(saved_at(path) or path, _opened_for_renaming) as file:
        if not looks_like_safetensors(file.read(9)):
            raise FormatError(f"{path} is not a checkpoint: it is not a safetensors file")
        yield file


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Maps the arrays, and verifies their checksums. Nothing is copied."""
    with checkpoint_file(path) as file:
        arrays, metadata = read_safetensors(file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), path)
    if (version := metadata.pop(VERSION_KEY, str(CHECKPOINT_VERSION))) != str(CHECKPOINT_VERSION):
        raise FormatError(f"{path} has checkpoint version {version:.20}, not {CHECKPOINT_VERSION}; upgrade ocannlc")
    checkpoint = Checkpoint(arrays)
    checkpoint.metadata = metadata
    return checkpoint


def remove_leftovers(path: PathLike, kind: str) -> None:
    """Drafts of saves that were killed are `part`, and files that were mapped when they were replaced are `old`."""
    for leftover in glob.glob(f"{glob.escape(str(hidden_sibling(path, '')))}{'[0-9a-f]' * 8}.{kind}"):
        with suppress(OSError):
            os.unlink(leftover)


def _replace_even_if_mapped(draft: Path, target: Path) -> None:
    """Windows refuses to replace or delete a mapped file, but lets it be renamed."""
    aside = hidden_sibling(target, "aside")
    try:
        os.replace(draft, target)
    except PermissionError:
        os.replace(target, aside)
        os.replace(draft, target)
    with suppress(FileNotFoundError):
        os.replace(aside, hidden_sibling(target, f"{os.urandom(4).hex()}.old"))
    remove_leftovers(target, "old")


def save_checkpoint(path: PathLike, arrays: Mapping[str, ArrayLike], metadata: Mapping[str, str] | None = None) -> None:
    """Whenever this is stopped, the path opens as either the old checkpoint or the new one.

    The arrays may be those of the file that is being replaced. A `Checkpoint` keeps its metadata.
    """
    notes = {str(key): str(value) for key, value in (metadata or getattr(arrays, "metadata", {})).items()}
    with writing(path, _replace_even_if_mapped) as file:
        held = {name: np.asarray(array) for name, array in arrays.items()}
        write_safetensors(held, file, notes | {VERSION_KEY: str(CHECKPOINT_VERSION)} | checksums_of(held))
        file.flush()
        if os.path.isfile(file.name):
            os.fsync(file.fileno())
