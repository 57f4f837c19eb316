"""A fixture's goldens: the text of its stages, the same on any machine and in any folder.

They are compared as programs. The header, comments, places in the model and the names of tensors have no meaning.
"""

import ast
import difflib
import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ocannlc.check.stages import early_units, later_units
from ocannlc.formats.config.fixtures import Fixture
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError, FormatError
from ocannlc.formats.files import decode_text, reading, writing
from ocannlc.formats.ir.data import INLINE_LIMIT, Inline, Stored, digest
from ocannlc.formats.ir.graph import Origin
from ocannlc.formats.ir.refs import Ref, field_names, parts
from ocannlc.formats.ir.scheduled import Kernel, Search
from ocannlc.formats.ir.text.document import read_text, show_text
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.weights import Array

_MOST_DIFF_LINES = 40
_MODEL_NOTE = "# Made from a model with the digest "
# The fields that tell where something stands in the model.
_PLACES = ("origin", "origins", "message")


def rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value with `change` applied to each record in it, innermost first."""
    if isinstance(value, tuple):
        return tuple(rebuilt(item, change) for item in value)
    if names := field_names(value):
        return change(type(value)(*(rebuilt(getattr(value, name), change) for name in names)))
    return value


def _placeless(record: Any) -> Any:
    """The record without its places in the model or on disk. Large values are known by their digest alone."""
    match record:
        case Stored(digest=known):
            return Stored("", 0, known)
        case Inline(cells) if len(cells) > INLINE_LIMIT:
            return Stored("", 0, digest(cells))
        case Origin():
            return Origin("")
    places = {name: getattr(record, name) for name in _PLACES if hasattr(record, name)}
    blanks = {name: type(place)() for name, place in places.items() if isinstance(place, str | tuple)}
    return replace(record, **blanks) if blanks else record


def _meaning(value: Any, numbers: dict[Ref, int]) -> object:
    """Plain data that is equal for equal programs. Tensors are numbered in the order in which they appear."""
    if isinstance(value, Ref):
        return numbers.setdefault(value, len(numbers))
    if isinstance(value, tuple):
        return [_meaning(item, numbers) for item in value]
    if isinstance(value, Search):
        return None
    if isinstance(value, Kernel):
        value = replace(value, name="", cycles=0)
    if not (names := field_names(value)):
        return repr(value)
    # Each entry has names of its own.
    scope = dict(numbers) if "inputs" in names else numbers
    return type(value).__name__, [_meaning(getattr(value, name), scope) for name in names if name not in _PLACES]


def _read(text: str) -> Unit[Any]:
    return read_text(text.encode(errors="backslashreplace"), io.BytesIO())


def _text(unit: Unit[Any]) -> str:
    # What a setting does shows in the program, and a new key must not outdate every golden.
    text = show_text(replace(unit, program=rebuilt(unit.program, _placeless), settings=(), source=(), origins={}))
    return "".join(line for line in text.splitlines(keepends=True) if line.strip() != 'origin("")')


def _model_digest(fixture: Fixture, inputs: Mapping[str, Array]) -> str:
    """A digest of all that the user has put into the program. Python counts without its comments and layout."""
    shapes = sorted((name, array.shape) for name, array in inputs.items())
    contents = [repr((shapes, fixture.dims, fixture.define, fixture.keys, fixture.wrt))]
    for path in filter(None, [fixture.source, fixture.weights, *sorted(fixture.source.parent.glob("*.py"))]):
        with reading(path) as file:
            content = file.read()
        with suppress(SyntaxError, ValueError):
            content = ast.unparse(ast.parse(content)).encode() if path.suffix == ".py" else content
        contents.append(digest(content))
    return digest(repr(contents).encode())[:16]


@dataclass(frozen=True)
class Golden:
    """`kept` is the file's text, if there is a file. `unit` is the stage as the compiler makes it now."""

    path: Path
    kept: str | None
    unit: Unit[Any]
    model_digest: str

    def _kept_unit(self) -> Unit[Any] | None:
        with suppress(FormatError):
            return _read(self.kept or "")
        return None

    def difference(self) -> str | None:
        if self.kept is None:
            return f"{self.path.name} is missing; --update writes it"
        kept, text = self._kept_unit(), _text(self.unit)
        if kept and _meaning(rebuilt(kept.program, _placeless), {}) == _meaning(_read(text).program, {}):
            return None
        before = _text(kept) if kept else self.kept
        diff = difflib.unified_diff(before.splitlines(), text.splitlines(), self.path.name, "now", n=1, lineterm="")
        heading = f"{self.path.name} differs; if that is intended, --update rewrites it"
        return "\n".join([heading, *islice(diff, _MOST_DIFF_LINES)])

    def is_of_this_model(self) -> bool:
        return f"{_MODEL_NOTE}{self.model_digest}" in (self.kept or "")

    def runnable(self) -> Unit[Any] | None:
        """The kept program, if its large values are all still among those of the current one."""
        if (kept := self._kept_unit()) is None:
            return None
        values = {_placeless(part): part for part in parts(self.unit.program) if isinstance(part, Stored | Inline)}
        if any(isinstance(part, Stored) and part not in values for part in parts(kept.program)):
            return None
        return replace(kept, program=rebuilt(kept.program, lambda r: values[r] if isinstance(r, Stored) else r))

    def write(self) -> None:
        header, _, body = _text(self.unit).partition("\n")
        with writing(self.path) as file:
            file.write(f"{header}\n{_MODEL_NOTE}{self.model_digest}.\n{body}".encode(errors="backslashreplace"))


def _kept_text(path: Path) -> str | None:
    if not path.exists():
        return None
    with reading(path) as file:
        return decode_text(file.read(), path)


def goldens_of(fixture: Fixture, settings: Settings, inputs: Mapping[str, Array]) -> list[Golden]:
    if not fixture.goldens:
        return []
    early, model_digest, goldens = early_units(fixture, settings, inputs), _model_digest(fixture, inputs), []
    for unit in chain(early, later_units(early[-1], settings)):
        if unit.stage in fixture.goldens:
            goldens.append(Golden(path := fixture.golden(unit.stage), _kept_text(path), unit, model_digest))
        if len(goldens) == len(fixture.goldens):
            return goldens
    raise ConfigError(f"{fixture.source} is {early[0].stage} IR, so no earlier stage can be a golden")
