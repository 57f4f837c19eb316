"""The folder that an export goes to. It may hold anything, and only an earlier export's files are replaced."""

import mmap
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from ocannlc.formats.errors import InputError
from ocannlc.formats.files import reading, writing

MARK = "Made by `ocannlc export`"
"""Starts the header and the weights file."""


def library_mark(name: str) -> str:
    """It has the name, because a user's own library may have an export linked into it."""
    return f"{MARK} as lib{name}."


def _is_exported(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    with reading(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if path.suffix in (".a", ".so"):
            return content.find(library_mark(path.stem.removeprefix("lib")).encode()) >= 0
        return content[:80].removeprefix(b"/* ").startswith(MARK.encode())


def require_replaceable(folder: Path, paths: Iterable[Path]) -> None:
    try:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"-o {folder} must be a folder")
        foreign = [path.name for path in paths if path.exists() and not _is_exported(path)]
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None
    if foreign:
        problem = f"{folder} has its own {' and '.join(foreign)}, which `export` did not write"
        raise InputError(f"{problem}; choose another folder or --name")


def holds(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        return path.stat().st_size == len(content) and path.read_bytes() == content
    return False


def write_together(folder: Path, files: Mapping[Path, Iterable[bytes | memoryview]]) -> None:
    """None takes its place until all are complete, so a full disk leaves an earlier export whole."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None
    with ExitStack() as drafts:
        for path, pieces in files.items():
            file = drafts.enter_context(writing(path))
            file.writelines(pieces)
            file.flush()
