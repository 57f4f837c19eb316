"""The cache: files named by the digest of what they were made from.

Deleting it loses no object. IR before the object may name weights in it, and then needs `frontend` to run again.
Files appear by rename, so any number of builds may share it with no lock, and any of them may be killed.
"""

import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from pathlib import Path

import ocannlc
from ocannlc.formats.config.settings import ConfigWarning
from ocannlc.formats.errors import InputError
from ocannlc.formats.files import trying_to, writing
from ocannlc.formats.ir.data import Stored, digest

MAX_KERNEL_BYTES = 256 << 20
MAX_WEIGHT_BYTES = 4 << 30
IN_USE_SECONDS = 3600
"""A draft, or a weight that `codegen` has yet to read, may belong to a running build for so long."""

_DIGEST_LENGTH = len(digest(b""))
# `cache.dir` may be a folder whose `weights/` holds the user's own files too.
_OURS = re.compile(rf"[0-9a-f]{{{_DIGEST_LENGTH}}}|(?P<draft>\.[0-9a-f]{{{_DIGEST_LENGTH}}}\.[0-9a-f]+\.part)")


def _sources_in(folder: str) -> Iterator[bytes]:
    for entry in sorted(os.scandir(folder), key=attrgetter("name")):
        if entry.name.endswith(".py"):
            with open(entry, "rb", buffering=0) as file:
                yield file.read()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources_in(entry.path)


@cache
def compiler_digest() -> str:
    """A digest of the compiler's own source, so that nothing made by another version is ever taken for its work."""
    return digest(b"".join([ocannlc.__version__.encode(), *chain.from_iterable(map(_sources_in, ocannlc.__path__))]))


def make_folder(folder: Path) -> None:
    """The cache holds weights, whose own folders may be private, so only its owner may enter it."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)


def _put(path: Path, data: bytes | memoryview) -> None:
    with trying_to(f"make the cache folder {path.parent}"):
        make_folder(path.parent)
    with writing(path, keep_mode=False) as file:
        file.write(data)


def _trim(folder: Path, limit: int, *, spare_in_use: bool) -> None:
    """Drop abandoned drafts, and the least recently used entries beyond the limit."""
    entries = []
    with suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            # Another build may be trimming too.
            with suppress(OSError):
                if found := _OURS.fullmatch(entry.name):
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path, bool(found["draft"])))
    total, now = 0, time.time()
    for used, size, path, is_draft in sorted(entries, reverse=True):
        is_expendable = now - used > IN_USE_SECONDS
        if not is_draft:
            total += size
            is_expendable = total > limit and (is_expendable or not spare_in_use)
        if is_expendable:
            with suppress(OSError):
                os.unlink(path)


def store_cells(cache: Path, cells: bytes | memoryview) -> Stored:
    """Give a file to values that have none, so that IR can name them and need not carry them."""
    name = digest(cells)
    path = (cache / "weights" / name).absolute()
    try:
        _put(path, cells)
    except InputError as error:
        raise InputError(f"{error}; set cache.dir, or use `ocannlc compile`, which stores no weights") from None
    return Stored(str(path), 0, name)


def trim_weights(cache: Path) -> None:
    _trim(cache / "weights", MAX_WEIGHT_BYTES, spare_in_use=True)


class CodeCache:
    """Code and schedules. A damaged entry is a miss, and a cache that cannot be written only gives a warning."""

    def __init__(self, cache: Path) -> None:
        self.folder = cache / "kernels"
        with suppress(OSError):
            make_folder(self.folder)
        if not (os.path.isdir(self.folder) and os.access(self.folder, os.W_OK | os.X_OK)):
            self._warn()

    def _warn(self) -> None:
        problem = f"cannot write to {self.folder}, so compiled kernels are not kept; free space, or set cache.dir"
        warnings.warn(problem, ConfigWarning, stacklevel=1)

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            data = (self.folder / key).read_bytes()
            if data[:_DIGEST_LENGTH] == digest(code := data[_DIGEST_LENGTH:]).encode():
                with suppress(OSError):
                    os.utime(self.folder / key)
                return code
        return None

    def put(self, key: str, code: bytes) -> None:
        try:
            _put(self.folder / key, digest(code).encode() + code)
        except InputError:
            self._warn()

    def compiled(self, recipe: tuple[object, ...], make: Callable[[], bytes]) -> bytes:
        """The code that `make` gives. `recipe` holds everything that the code depends on."""
        if (code := self.get(key := digest(repr(recipe).encode()))) is None:
            self.put(key, code := make())
            self.trim()
        return code

    def trim(self) -> None:
        _trim(self.folder, MAX_KERNEL_BYTES, spare_in_use=False)
