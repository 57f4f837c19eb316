"""Keeps a command from replacing a file that it reads, and from writing a more readable copy of a private one.

A command declares its outputs before it starts, and every file that it then reads is checked against them.
Files are compared by inode, so links, relative paths and redirections make no difference.
The Python API declares no outputs, and its sources are all the files that ocannlc has read in the process.
"""

import builtins
import io
import os
import stat
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ocannlc.formats.errors import InputError

PathLike = str | os.PathLike[str]
_Identity = tuple[int, int] | str
_STANDARD_OUTPUT = 1
_replacing_open = threading.RLock()


@dataclass
class _Guard:
    # What a message calls each output.
    outputs: dict[_Identity, str] = field(default_factory=dict)
    # The permission bits that every file read so far allows a new file.
    permissions: int = 0o666
    is_updating: bool = False
    # Each of these gets the names of the files that are read.
    listings: dict[object, dict[str, None]] = field(default_factory=dict)


_guard = _Guard()


def _regular_file(file: PathLike | int) -> os.stat_result | None:
    with suppress(OSError, ValueError):
        if stat.S_ISREG((found := os.stat(file)).st_mode):
            return found
    return None


def is_stream(path: PathLike) -> bool:
    """Whether it is a device, a pipe, or an open descriptor, even one that the shell has pointed at a file."""
    absolute = os.path.abspath(path)
    is_descriptor = absolute in ("/dev/stdout", "/dev/stderr") or (
        absolute.startswith(("/dev/", "/proc/")) and os.path.dirname(absolute).endswith("/fd")
    )
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def guarding(outputs: Mapping[str, str]) -> Iterator[None]:
    """Runs a command that writes these paths, by option, and standard output."""
    global _guard
    guard = _Guard()
    if found := _regular_file(_STANDARD_OUTPUT):
        guard.outputs[found.st_dev, found.st_ino] = "standard output"
    for option, path in outputs.items():
        identity = (found.st_dev, found.st_ino) if (found := _regular_file(path)) else os.path.realpath(path)
        if identity in guard.outputs and not is_stream(path):
            other = guard.outputs[identity]
            raise InputError(f"{option} {path} and {other} are the same file, so one would overwrite the other")
        guard.outputs[identity] = f"{option} {path}"
    outer, _guard = _guard, guard
    try:
        yield
    finally:
        _guard = outer


@contextmanager
def updating() -> Iterator[None]:
    """In the block, the command reads an output in order to continue it, as with a lock file or a checkpoint."""
    _guard.is_updating = True
    try:
        yield
    finally:
        _guard.is_updating = False


@contextmanager
def listing_sources() -> Iterator[dict[str, None]]:
    """Gathers the files that are read in the block, on any thread."""
    listings, key = _guard.listings, object()
    try:
        yield listings.setdefault(key, {})
    finally:
        del listings[key]


def note_source(file: PathLike | int, name: object) -> None:
    """Records that the command depends on this path or descriptor, and fails if it is one of the outputs."""
    if (found := _regular_file(file)) is None:
        return
    if not _guard.is_updating and (output := _guard.outputs.get((found.st_dev, found.st_ino))):
        raise InputError(f"{output} would overwrite the source {name}")
    for listing in list(_guard.listings.values()):
        listing[str(Path(str(name)).absolute())] = None
    if not found.st_mode & stat.S_IROTH:
        is_shared_with_our_group = found.st_mode & stat.S_IRGRP and found.st_gid == os.getegid()
        _guard.permissions &= 0o660 if is_shared_with_our_group else 0o600


def new_file_permissions() -> int:
    """The most that a new file may allow, before the umask."""
    return _guard.permissions


@contextmanager
def noting_what_code_reads() -> Iterator[None]:
    """The files that a model's own code opens or imports in the block are sources too."""
    paths: list[Any] = []
    known_modules = set(sys.modules)

    def noting_open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if "r" in mode and not isinstance(file, int):
            paths.append(os.path.abspath(file))
        return plain_open(file, mode, *arguments, **options)

    # An audit hook could not be removed again, and would slow every call that `bench` times.
    with _replacing_open:
        plain_open = io.open
        builtins.open = io.open = noting_open
        try:
            yield
        finally:
            builtins.open = io.open = plain_open
    imported = (getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - known_modules)
    for path in filter(None, [*paths, *(module.get("__file__") for module in imported)]):
        note_source(path, path)
