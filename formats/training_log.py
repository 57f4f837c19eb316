"""A training run's log: one line of JSON for each step."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ocannlc.formats.errors import InputError
from ocannlc.formats.files import PathLike

LOG_VERSION = 1

Line = Mapping[str, "float | Mapping[str, float]"]


def _plain(value: object) -> object:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _length_before(path: PathLike, step: int) -> int:
    """The bytes of the lines of earlier steps. A run that was killed may have logged steps that it then lost."""
    length = 0
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                cut_short = line.startswith(b"{") and not line.endswith(b"\n")
                if cut_short or (line.strip() and json.loads(line)["step"] >= step):
                    break
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path}, line {number}: this is not a line of a training log") from None
            length += len(line)
    return length


@contextmanager
def open_log(path: PathLike | None, first_step: int) -> Iterator[Callable[[Line], None]]:
    """Gives the function that writes a line. Each is written at once, so the log is never behind a checkpoint."""
    try:
        if path is not None and os.path.isfile(path):
            os.truncate(path, _length_before(path, first_step))
        with open(path or os.devnull, "ab", buffering=0) as file:

            def write(line: Line) -> None:
                if path is not None:
                    file.write(json.dumps(_plain({**line, "format_version": LOG_VERSION})).encode() + b"\n")

            yield write
    except OSError as error:
        raise InputError(f"cannot write {error.filename or path}: {error.strerror}") from None
