"""A fixture: a folder whose `fixture.yaml` names a program, and says what must be true of it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from ocannlc.formats.config.keys import Value, number_in, parse_sizes, parse_switch, whole_in
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.config.yaml_files import read_keys_and_lists
from ocannlc.formats.errors import ConfigError, InputError, suggestion
from ocannlc.formats.files import MODEL_SUFFIXES
from ocannlc.formats.ir.unit import STAGES

FIXTURE_NAME = "fixture.yaml"
GOLDEN_STAGES = STAGES[:-1]

_FILES = ("source", "inputs", "expect", "weights")
_SCALARS: dict[str, Callable[[str], Value]] = {
    "partial_weights": parse_switch,
    "steps": whole_in(1, 10**9),
    "rtol": number_in(0),
    "atol": number_in(0),
}
_MAPS = ("dims", "define", "set")
_GRAD_SETTINGS = {"grad.of": "train.loss", "grad.optimizer": "train.optimizer"}
_GRAD_KEYS = ("grad", "grad.wrt", *_GRAD_SETTINGS)
_KEYS = ("version", *_FILES, *_SCALARS, *_MAPS, *_GRAD_KEYS, "goldens")


@dataclass
class Fixture:
    """`keys` are its settings. With any pattern in `wrt`, `grad` runs."""

    folder: Path
    source: Path = field(init=False)
    inputs: Path | None = None
    expect: Path | None = None
    weights: Path | None = None
    partial_weights: bool = False
    steps: int = 1
    rtol: float | None = None
    atol: float | None = None
    dims: dict[str, list[int | range]] = field(default_factory=dict)
    define: dict[str, str] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    wrt: list[str] = field(default_factory=list)
    goldens: list[str] = field(default_factory=list)

    @property
    def is_model(self) -> bool:
        return self.source.suffix.lower() in MODEL_SUFFIXES

    def golden(self, stage: str) -> Path:
        return self.folder / f"{stage}.txt"


def _unreadable(error: OSError) -> NoReturn:
    raise InputError(f"cannot read {error.filename}: {error.strerror}")


def _fixtures_under(path: str) -> Iterator[Path]:
    walked = set()
    for folder, folders, files in os.walk(path, onerror=_unreadable, followlinks=True):
        is_new = os.path.realpath(folder) not in walked
        walked.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        # Near misses count, because a fixture that is passed over would look like one that passed.
        yield from (Path(folder, name) for name in sorted(files) if name.lower() in (FIXTURE_NAME, "fixture.yml"))


def find_fixtures(paths: Sequence[str]) -> list[Path]:
    """The YAML file of each fixture in or under these paths, once. Every path must lead to one."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not (files := [Path(path)] if os.path.isfile(path) else list(_fixtures_under(path))):
            raise InputError(f"there is no {FIXTURE_NAME} in or under {path}, so nothing would be checked")
        if files[0].suffix in (*MODEL_SUFFIXES, ".ocir"):
            raise InputError(
                f"{path} is a model, and `check` takes fixtures; name it as the `source` of a {FIXTURE_NAME}"
            )
        for file in files:
            found.setdefault(file.parent.resolve() / file.name, file)
    return list(found.values())


def _one(value: str | list[str]) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("one value")
    return value.strip()


def _several(value: str | list[str]) -> list[str]:
    return [item.strip() for item in (value.split(",") if isinstance(value, str) else value) if item.strip()]


def _wants_grad(value: str | list[str]) -> bool:
    with suppress(ValueError):
        return value == [] or parse_switch(_one(value))
    raise ValueError("true, false, or any of `of`, `wrt` and `optimizer` with their values")


def _take(fixture: Fixture, key: str, value: str | list[str], where: str) -> None:
    """Sets one key of the file in the fixture, or raises ValueError with what it expected."""
    group, _, name = key.partition(".")
    if key in _FILES:
        setattr(fixture, key, fixture.folder / _one(value))
    elif key in _SCALARS:
        setattr(fixture, key, _SCALARS[key](_one(value)))
    elif key in _MAPS:
        if value:
            raise ValueError("names with values, as in {name: 1}")
    elif group == "dims":
        fixture.dims[name] = parse_sizes(",".join(_several(value)))
    elif group == "define":
        fixture.define[name] = value if isinstance(value, str) else _python_list(value)
    elif group == "set" or key in _GRAD_SETTINGS:
        fixture.keys |= (chosen := {_GRAD_SETTINGS.get(key, name): _one(value)})
        resolve(Request(chosen, source=where))
    elif key == "grad.wrt":
        fixture.wrt = [_one(value)] if isinstance(value, str) or not value else value
    elif key == "grad":
        if _wants_grad(value):
            fixture.wrt = fixture.wrt or ["*"]
    elif key == "goldens":
        fixture.goldens = list(dict.fromkeys(_several(value)))
        if wrong := [stage for stage in fixture.goldens if stage not in GOLDEN_STAGES]:
            raise ValueError(f"stages{suggestion(wrong[0].lower(), GOLDEN_STAGES)}")
    else:
        raise ConfigError(f"{where}: unknown key {key!r}{suggestion(key.lower(), _KEYS)}")


def _python_list(items: list[str]) -> str:
    """As `-D` takes it: numbers are bare, and the rest is text."""

    def literal(item: str) -> str:
        for kind in (int, float):
            with suppress(ValueError):
                return repr(kind(item))
        return {"true": "True", "false": "False"}.get(item.lower(), repr(item))

    return f"[{', '.join(map(literal, items))}]"


def read_fixture(path: Path) -> Fixture:
    fixture = Fixture(path.parent)
    for key, value, line in read_keys_and_lists(path):
        try:
            _take(fixture, key, value, where := f"{path}, line {line}")
        except ValueError as expected:
            raise ConfigError(f"{where}: {key} is {value!r}; expected {expected}") from None
    if not hasattr(fixture, "source"):
        raise ConfigError(f"{path} has no `source`")
    own = {os.path.realpath(file): key for key in _FILES if (file := getattr(fixture, key))}
    for stage in fixture.goldens:
        if role := own.get(os.path.realpath(fixture.golden(stage))):
            raise ConfigError(f"{path}: {stage}.txt is both its {role} and a golden, so --update would overwrite it")
    return fixture
