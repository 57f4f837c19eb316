"""A fixture's goldens: the text of its stages, the same on any machine and in any folder."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ocannlc.check.stages import early_units, later_units
from ocannlc.formats.config.fixtures import Fixture
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.files import decode_text, reading, writing
from ocannlc.formats.ir.data import INLINE_LIMIT, Inline, Stored, digest
from ocannlc.formats.ir.text.document import show_text
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.weights import Array

_MOST_DIFF_LINES = 40


def _placeless(holder: Any) -> Any:
    """A weight or an operation, with large values known by their digest alone."""
    match getattr(holder, "data", None):
        case Stored(digest=known):
            return replace(holder, data=Stored("", 0, known))
        case Inline(cells) if len(cells) > INLINE_LIMIT:
            return replace(holder, data=Stored("", 0, digest(cells)))
    return holder


def _golden_text(unit: Unit[Any]) -> str:
    program = unit.program
    if unit.stage == "graph":
        program = replace(program, nodes=tuple(replace(n, operation=_placeless(n.operation)) for n in program.nodes))
    else:
        program = replace(program, weights=tuple(map(_placeless, program.weights)))
    # What a setting does shows in the program, and a new key must not outdate every golden.
    return show_text(replace(unit, program=program, settings=(), source=()))


def golden_texts(fixture: Fixture, settings: Settings, inputs: Mapping[str, Array]) -> dict[Path, str]:
    if not fixture.goldens:
        return {}
    early, texts = early_units(fixture, settings, inputs), {}
    for unit in chain(early, later_units(early[-1], settings)):
        if unit.stage in fixture.goldens:
            texts[fixture.golden(unit.stage)] = _golden_text(unit)
        if len(texts) == len(fixture.goldens):
            return texts
    raise ConfigError(f"{fixture.source} is {early[0].stage} IR, so no earlier stage can be a golden")


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def differences(texts: Mapping[Path, str]) -> Iterator[tuple[Path, str]]:
    for path, text in texts.items():
        if not path.exists():
            yield path, f"{path.name} is missing; --update writes it"
            continue
        with reading(path) as file:
            kept = _lines(decode_text(file.read(), path))
        if kept != _lines(text):
            diff = difflib.unified_diff(kept, _lines(text), path.name, "now", n=1, lineterm="")
            heading = f"{path.name} differs; if that is intended, --update rewrites it"
            yield path, "\n".join([heading, *islice(diff, _MOST_DIFF_LINES)])


def write_golden(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
