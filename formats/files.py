"""Reading and writing users' files: clear errors, and no half-written results."""

import codecs
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ocannlc.formats.errors import FormatError, InputError

PathLike = str | os.PathLike[str]


@contextmanager
def reading(path: PathLike, opener: Callable[[str, int], int] | None = None) -> Iterator[BinaryIO]:
    try:
        with open(os.fspath(path), "rb", opener=opener) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def hidden_sibling(path: PathLike, suffix: str) -> Path:
    target = Path(os.path.realpath(path))
    return target.parent / f".{target.name[:100]}.{suffix}"


def is_stream(path: PathLike) -> bool:
    """A device, a pipe, or an open descriptor, even one that the shell has pointed at a file."""
    is_descriptor = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+", os.path.abspath(path))
    return bool(is_descriptor) or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def writing(path: PathLike, replace: Callable[[Path, Path], object] = Path.replace) -> Iterator[BinaryIO]:
    """A file that takes the path's place only once it is complete. Streams are written to."""
    target, draft = Path(os.path.realpath(path)), hidden_sibling(path, f"{os.urandom(4).hex()}.part")
    try:
        if is_stream(path):
            with open(path, "ab") as file:
                yield file
            return
        with open(draft, "xb") as file:
            yield file
        with suppress(FileNotFoundError):
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        replace(draft, target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def decode_text(data: bytes, source: PathLike) -> str:
    """Text as editors and shells save it: UTF-8, or anything with a byte-order mark."""
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{source}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
