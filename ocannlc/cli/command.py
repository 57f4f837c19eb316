"""Makes a command of a function. What every command has in common is here.

A function's parameters are its options, as typer reads them, with two additions:

    request: Request     stands for --profile, --set and --config, and gathers the options that are settings
    group: SomeRecord    stands for the record's fields, so that several commands can share them
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option

from ocannlc.cli.options import pairs
from ocannlc.cli.streams import STANDARD
from ocannlc.formats.config.settings import Request
from ocannlc.formats.file_guard import guarding, note_source

_REQUEST_OPTIONS = {
    "profile": Annotated[str | None, Option(metavar="NAME|FILE", help="reproducible, performance, or a YAML file.")],
    "set": Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A setting. `ocannlc config` lists them.")],
    "config": Annotated[str | None, Option(metavar="FILE", help="Default: the nearest ocannlc.yaml.")],
}
# The options that are short for `--set KEY=VALUE`, and their keys.
_SETTINGS = {
    "of": "train.loss",
    "optimizer": "train.optimizer",
    "backend": "backend",
    "search": "schedule.search",
    "budget": "schedule.budget",
}
# The options that name a file which the command writes.
_OUTPUTS = {"output": "-o", **{name: f"--{name}" for name in ("lock", "checkpoint", "log", "junit", "trace")}}


def _request(values: dict[str, Any]) -> Request:
    direct = {key: values[name] for name, key in _SETTINGS.items() if values.get(name) is not None}
    return Request(pairs("--set", values["set"]) | direct, values["profile"], values["config"])


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """The function as typer takes it, and unable to overwrite a file that it reads."""
    own = [parameter for parameter in signature(function).parameters.values() if parameter.name != "request"]
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    options = [(each.name, each.annotation, each.default) for each in own if each.name not in groups]
    options += [(field.name, field.type, field.default) for group in groups.values() for field in fields(group)]
    options += [(name, annotation, None) for name, annotation in _REQUEST_OPTIONS.items()]

    @wraps(function)
    def command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(*(values[field.name] for field in fields(group)))
        files = {flag: values[name] for name, flag in _OUTPUTS.items() if values.get(name) not in (None, "", STANDARD)}
        with guarding(files):
            # A model may pass one to a library that opens files without Python.
            for value in pairs("-D", values.get("defines")).values():
                note_source(value, value)
            function(request=_request(values), **{parameter.name: values[parameter.name] for parameter in own})

    shown = [Parameter(name, Parameter.KEYWORD_ONLY, default=value, annotation=kind) for name, kind, value in options]
    command.__signature__ = Signature(shown)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return command
