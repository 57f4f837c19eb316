"""The options that several commands share."""

import sys
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Option

from ocannlc.formats.config.settings import Request, Settings, resolve
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.ir.unit import Unit

Source = Annotated[
    str, Argument(metavar="[IR]", help="An IR file, binary or text. Default: standard input.", show_default=False)
]
Output = Annotated[str, Option("-o", "--output", metavar="FILE", help="Default: standard output.", show_default=False)]

Profile = Annotated[
    str | None, Option("--profile", metavar="NAME|FILE", help="reproducible, performance, or a YAML file.")
]
Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting. `ocannlc config` lists them.")]
Config = Annotated[str | None, Option("--config", metavar="FILE", help="Default: the nearest ocannlc.yaml.")]

Defines = Annotated[
    list[str] | None, Option("-D", "--define", metavar="NAME=VALUE", help="An argument for a .py model's main.")
]
Weights = Annotated[
    str | None, Option("--weights", metavar="FILE", help="Replace parameters by name, from .npz, .safetensors or .pt.")
]
PartialWeights = Annotated[
    bool, Option("--partial-weights", help="Let --weights leave parameters at their random start.")
]
Einsum = Annotated[
    str | None, Option("--einsum", metavar="SPEC", help="In place of a model: one einsum of inputs a, b, c.")
]
Operands = Annotated[
    list[str] | None, Option("--operand", metavar="SHAPE...", help="The shape of each operand of --einsum.")
]
Dims = Annotated[
    list[str] | None, Option("--dim", metavar="NAME=SIZE", help="Bind a named size. NAME=32,128 makes variants.")
]

Of = Annotated[
    str | None, Option("--of", metavar="OUTPUT", help="What to differentiate. Default: loss, or the only output.")
]
Wrt = Annotated[
    list[str] | None, Option("--wrt", metavar="GLOB", help="Parameters by name. Default: all that are trainable.")
]
Optimizer = Annotated[
    str | None, Option("--optimizer", metavar="NAME", help="sgd, adam or adamw: each call is then a training step.")
]

Backend = Annotated[str | None, Option("--backend", metavar="NAME", help="The setting `backend`.")]
Search = Annotated[str | None, Option("--search", metavar="MODE", help="model, none, measure or exhaustive.")]
Budget = Annotated[str | None, Option("--budget", metavar="SECONDS", help="How long --search measure may take.")]
Lock = Annotated[
    str | None, Option("--lock", metavar="FILE", help="Reuse the choices in this file, and add those that it lacks.")
]
Locked = Annotated[bool, Option("--locked", help="Search nothing: exit 1 if the lock file lacks a choice.")]
Explain = Annotated[bool, Option("--explain", help="Describe the schedule on standard error.")]

Inputs = Annotated[
    str | None,
    Option("--inputs", metavar="FILE", help="Arrays by input name: .npz, .safetensors, .pt, .csv or a folder."),
]
Input = Annotated[
    list[str] | None, Option("--input", metavar="NAME=FILE", help="One input, from an .npy or .csv file.")
]
RandomInputs = Annotated[
    bool, Option("--random-inputs", help="Seeded random values for the inputs that are not given.")
]
InputSeed = Annotated[int, Option("--input-seed", metavar="N", help="The seed of random inputs.")]
Expect = Annotated[str | None, Option("--expect", metavar="FILE", help="Check the outputs that this file names.")]
Rtol = Annotated[float | None, Option("--rtol", help="Default: 1e-4, or that of a narrower precision.")]
Atol = Annotated[float | None, Option("--atol", help="Default: estimated for each cell from the others.")]


def pairs(option: str, items: Iterable[str] | None) -> dict[str, str]:
    """Of a name that is given twice, the later value counts."""
    found = {}
    for item in items or ():
        name, equals, value = item.rpartition("=") if option == "--dim" else item.partition("=")
        if not (name and equals):
            raise ConfigError(f"{option} takes NAME=VALUE, and was given {item!r}")
        found[name.strip()] = value
    return found


def sizes(dims: Iterable[str] | None) -> dict[str, list[int]]:
    found = {}
    for name, text in pairs("--dim", dims).items():
        parts = [part.strip() for part in text.split(",")]
        if not all(part.isascii() and part.isdigit() and len(part) < 19 for part in parts):
            raise ConfigError(f"--dim {name}={text}: expected a whole number, or several with commas")
        found[name] = list(map(int, parts))
    return found


def request(profile: str | None, sets: list[str] | None, config: str | None, **keys: str | None) -> Request:
    """`keys` are the options that stand for settings, with `_` for the dot."""
    direct = {key.replace("_", "."): value for key, value in keys.items() if value is not None}
    asked = Request(pairs("--set", sets) | direct, profile, config)
    # A mistake is reported before any input is awaited.
    resolve(asked)
    return asked


def settings_for(
    asked: Request, unit: Unit[Any] | None = None, *, running: bool = False, quiet: bool = False
) -> Settings:
    settings = resolve(asked, unit.settings if unit else (), running=running)
    for warning in () if quiet else settings.warnings:
        print(f"ocannlc: warning: {warning}", file=sys.stderr)
    return settings
