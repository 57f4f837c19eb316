"""A training run's log: one line of JSON for each step."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from ocannlc.formats.config.keys import MAX_STEPS
from ocannlc.formats.errors import InputError
from ocannlc.formats.files import PathLike
from ocannlc.formats.results.json_lines import Record

LOG_VERSION = 1
_LINE_START = b'{"step": '

Line = Mapping[str, "float | Mapping[str, float]"]
Curves = dict[str, list[tuple[int, float]]]
"""Each quantity's steps and values. A value that is not finite is NaN."""


def _plain(value: object) -> object:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _length_before(path: PathLike, step: int) -> tuple[int, bool]:
    """The bytes of the lines of earlier steps, and whether they lack their last newline.

    A run that was killed may have logged steps that it then lost, and a part of one more.
    """
    length, is_open = 0, False
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip() and json.loads(line)["step"] >= step:
                    break
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    break
                raise InputError(f"{path}, line {number}: this is not a line of a training log") from None
            length, is_open = length + len(line), not line.endswith(b"\n")
    return length, is_open


def read_curves(records: Iterable[Record]) -> list[Curves]:
    """One for each run. Where the step does not rise, logs have been joined, and another run begins."""
    runs: list[Curves] = []
    for record in records:
        record.require_version(LOG_VERSION)
        step, held_out = record.get("step", int), record.part("eval")
        if not 0 <= step <= MAX_STEPS or "loss" not in record.fields:
            record.refuse("a line of a training log has a loss, and a step that counts from 0")
        if not runs or step <= runs[-1]["loss"][-1][0]:
            runs.append({"loss": []})
        runs[-1]["loss"].append((step, record.number("loss")))
        for name in sorted(held_out.fields):
            runs[-1].setdefault(f"held-out {name}", []).append((step, held_out.number(name)))
    return runs


@contextmanager
def _errors_named(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def open_log(path: PathLike | None, first_step: int) -> Iterator[Callable[[Line], None]]:
    """Gives the function that writes a line. Each is written at once, so the log is never behind a checkpoint.

    The lines from `first_step` on stay until there is one to replace them.
    """
    if path is None:
        yield lambda line: None
        return
    with ExitStack() as stack:
        with _errors_named(path):
            kept = _length_before(path, first_step) if os.path.isfile(path) else None
            file = stack.enter_context(open(path, "ab", buffering=0))

        def write(line: Line) -> None:
            nonlocal kept
            with _errors_named(path):
                if kept:
                    (length, is_open), kept = kept, None
                    os.truncate(path, length)
                    file.write(b"\n" * is_open)
                file.write(json.dumps(_plain({**line, "format_version": LOG_VERSION})).encode() + b"\n")

        yield write
