"""Reading and writing users' files: clear errors, and no half-written results."""

import io
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.file_guard import PathLike as PathLike
from ocannlc.formats.file_guard import is_stream as is_stream
from ocannlc.formats.file_guard import new_file_permissions, note_source

_LONGEST_STEM = 200

MODEL_SUFFIXES = (".py", ".onnx", ".pt2")


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """An error of the system's in the block becomes `cannot ACTION: REASON`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot {action}: {error.strerror or error}") from None


@contextmanager
def reading(path: PathLike, opener: Callable[[str, int], int] | None = None) -> Iterator[BinaryIO]:
    with trying_to(f"read {path}"), open(os.fspath(path), "rb", opener=opener) as file:
        note_source(file.fileno(), path)
        yield file


def digest_of_part(path: PathLike, part: range = range(1 << 62)) -> str:
    """The digest of these bytes of a file, or of all of them. They pass through a small buffer."""
    hashed, block, left = xxhash.xxh3_128(), memoryview(bytearray(min(len(part), 1 << 18))), len(part)
    with reading(path) as file:
        file.seek(part.start)
        while count := file.readinto(block[:left]):  # type: ignore[attr-defined]
            hashed.update(block[:count])
            left -= count
    return hashed.hexdigest()


def hidden_sibling(path: PathLike, suffix: str) -> Path:
    """`.NAME.SUFFIX` beside the file. A name that leaves no room for a suffix is replaced by its checksum."""
    target = Path(os.path.realpath(path))
    name = os.fsencode(target.name)
    return target.parent / f".{target.name if len(name) <= _LONGEST_STEM else zlib.crc32(name)}.{suffix}"


def creating(path: str, flags: int) -> int:
    """An opener for `open`. A new file is no more readable than the command's sources."""
    return os.open(path, flags, new_file_permissions())


def _creating_like(old: os.stat_result, path: str, flags: int) -> int:
    """Nobody else can open the draft before it has the owner, the group and the mode of the file that it replaces."""
    descriptor, mode = os.open(path, flags, 0o600), stat.S_IMODE(old.st_mode)
    if sys.platform != "win32":
        try:
            os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
        except OSError:
            # It has another group, which gets no more than everyone had.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    os.chmod(path, mode)
    return descriptor


@contextmanager
def writing(
    path: PathLike, replace: Callable[[Path, Path], object] = Path.replace, *, keep_mode: bool = True
) -> Iterator[BinaryIO]:
    """A file that takes the path's place only once it is complete. Streams are written to."""
    target, draft = Path(os.path.realpath(path)), hidden_sibling(path, f"{os.urandom(4).hex()}.part")

    def opener(name: str, flags: int) -> int:
        return _creating_like(target.stat(), name, flags) if keep_mode and target.exists() else creating(name, flags)

    if is_stream(path):
        with trying_to(f"write {path}"), open(path, "ab") as file:
            yield file
        return
    try:
        with trying_to(f"write {path}"):
            with open(os.fspath(draft), "xb", opener=opener) as file:
                yield file
            replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _locked(path: Path) -> int:
    """Opens and locks a lock file. The system releases it when the process ends, however that happens."""
    if sys.platform == "win32":
        return os.open(path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    import fcntl

    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except OSError:
            # Some cluster file systems have no locks.
            return descriptor
        # The last holder may have removed the file between our opening and our locking it.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


@contextmanager
def sole_writer(path: PathLike) -> Iterator[None]:
    """Fails if another process is in such a block for the same file."""
    with trying_to(f"write {path}"):
        try:
            descriptor = _locked(lock := hidden_sibling(path, "lock"))
        except (BlockingIOError, FileExistsError):
            raise InputError(f"another run is writing {path}; stop that run, or choose another name") from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
        os.close(descriptor)


def decode_text(data: bytes, source: PathLike) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{source}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
