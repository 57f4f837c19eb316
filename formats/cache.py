"""The cache: files named by the digest of what they were made from.

Deleting it loses no object. IR before the object may name weights in it, and then needs `frontend` to run again.
"""

import os
import warnings
from contextlib import suppress
from pathlib import Path

from ocannlc.formats.data import Stored, digest
from ocannlc.formats.errors import InputError
from ocannlc.formats.files import writing
from ocannlc.formats.settings import ConfigWarning

MAX_KERNEL_BYTES = 256 << 20
_DIGEST_LENGTH = len(digest(b""))


def _put(path: Path, data: bytes | memoryview) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the cache folder {path.parent}: {error.strerror}") from None
    with writing(path) as file:
        file.write(data)


def store_cells(cache: Path, cells: bytes | memoryview) -> Stored:
    """Give a file to values that have none, so that IR can name them and need not carry them."""
    name = digest(cells)
    path = (cache / "weights" / name).absolute()
    _put(path, cells)
    return Stored(str(path), 0, name)


class KernelCache:
    """Compiled code. A damaged entry is a miss, and a cache that cannot be written only gives a warning."""

    def __init__(self, cache: Path) -> None:
        self.folder = cache / "kernels"
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        if not (os.path.isdir(self.folder) and os.access(self.folder, os.W_OK | os.X_OK)):
            problem = f"cannot write to {self.folder}, so compiled kernels are not kept; set cache.dir"
            warnings.warn(problem, ConfigWarning, stacklevel=1)

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            data = (self.folder / key).read_bytes()
            if data[:_DIGEST_LENGTH] == digest(code := data[_DIGEST_LENGTH:]).encode():
                os.utime(self.folder / key)
                return code
        return None

    def put(self, key: str, code: bytes) -> None:
        with suppress(InputError):
            _put(self.folder / key, digest(code).encode() + code)

    def trim(self) -> None:
        """Drop the least recently used entries beyond the limit."""
        with suppress(OSError):
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self.folder)]
            total = 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total += status.st_size
                if total > MAX_KERNEL_BYTES:
                    os.unlink(path)
