"""A training run's log: one line of JSON for each step."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping

from ocannlc.formats.config.keys import MAX_STEPS
from ocannlc.formats.errors import InputError
from ocannlc.formats.files import PathLike, creating, is_stream, trying_to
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


def _length_before(path: PathLike, step: int) -> int:
    """The bytes of the lines of earlier steps. A run that was killed may have written a part of one more."""
    length = 0
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip() and json.loads(line)["step"] >= step:
                    break
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    break
                raise InputError(f"{path}, line {number}: this is not a line of a training log") from None
            length += len(line)
    return length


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


class TrainingLog:
    """Each line is written at once, so the log is never behind a checkpoint.

    The file may go on past `first_step`. A resumed run repeats the steps that it lost, and so those lines too.
    Any that it does not repeat are cut, but only once `keep_copy` has been called.
    """

    def __init__(self, path: PathLike, first_step: int, keep_copy: Callable[[], None]) -> None:
        self.path, self._keep_copy, self._has_written = path, keep_copy, False
        with trying_to(f"write {path}"):
            # Where this run's lines end, for as long as older ones may follow.
            self._end = None if is_stream(path) or not os.path.exists(path) else _length_before(path, first_step)
            self._file = open(path, "ab", buffering=0, opener=creating)  # noqa: SIM115

    def start_afresh(self) -> None:
        """Drops the old lines, which the caller has copied."""
        if self._end is not None:
            with trying_to(f"write {self.path}"):
                os.truncate(self.path, 0)
        self._end = None

    def _cut_old_lines(self) -> None:
        if self._end is None:
            return
        with open(self.path, "rb") as file:
            file.seek(max(self._end - 1, 0))
            lacks_newline = self._end > 0 and file.read(1) != b"\n"
            if file.readline().rstrip().endswith(b"}") or file.readline():
                self._keep_copy()
        os.truncate(self.path, self._end)
        self._file.write(b"\n" if lacks_newline else b"")
        self._end = None

    def write(self, line: Line) -> None:
        data = json.dumps(_plain({**line, "format_version": LOG_VERSION})).encode() + b"\n"
        self._has_written = True
        with trying_to(f"write {self.path}"):
            if self._end is not None:
                with open(self.path, "rb") as file:
                    file.seek(self._end)
                    if file.read(len(data)) == data:
                        self._end += len(data)
                        return
            self._cut_old_lines()
            while data:
                data = data[self._file.write(data) :]

    def close(self) -> None:
        with trying_to(f"write {self.path}"), self._file:
            if self._has_written:
                self._cut_old_lines()
