"""The options that several commands share. One that names no flag has that of its parameter."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ocannlc.driver import ScheduleOptions
from ocannlc.formats.config.keys import parse_sizes
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.frozen import frozen

if TYPE_CHECKING:
    from ocannlc.passes.frontend.selection import Selection

Source = Annotated[
    str, Argument(metavar="[IR]", help="An IR file, binary or text. Default: standard input.", show_default=False)
]
Output = Annotated[str, Option("-o", "--output", metavar="FILE", help="Default: standard output.", show_default=False)]
# For the commands that read a model, where --output names one of its outputs.
OutputFile = Annotated[str, Option("-o", metavar="FILE", help="Default: standard output.", show_default=False)]
Defines = Annotated[
    list[str] | None, Option("-D", "--define", metavar="NAME=VALUE", help="An argument for a .py model's main.")
]
Dims = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=SIZE", help="Fix a named size. 32,128 makes variants, and 1..512 is a range."),
]
Weights = Annotated[str | None, Option(metavar="FILE", help="Parameters by name, from .npz, .safetensors or .pt.")]
PartialWeights = Annotated[bool, Option("--partial-weights", help="Let --weights leave some at their random start.")]
Backend = Annotated[str | None, Option(metavar="NAME", help="The setting `backend`.")]


@frozen
class Select:
    """The options that keep only a part of a model."""

    fix: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Make an input a constant: JSON, or an .npy or .csv file.")
    ] = None
    outputs: Annotated[
        list[str] | None, Option("--output", metavar="NAME", help="Keep only these, and the inputs that they need.")
    ] = None

    def selection(self) -> "Selection":
        from ocannlc.formats.tensors.arrays import read_array
        from ocannlc.passes.frontend.selection import Selection

        def value(text: str) -> Any:
            try:
                return json.loads(text)
            except ValueError:
                return read_array(text)

        return Selection({name: value(text) for name, text in pairs("--fix", self.fix).items()}, self.outputs or ())


@frozen
class Grad:
    """The options of `grad`."""

    of: Annotated[str | None, Option(metavar="OUTPUT", help="To differentiate. Default: loss, or the only one.")] = None
    wrt: Annotated[list[str] | None, Option(metavar="GLOB", help="Parameters by name. Default: all trainable.")] = None
    optimizer: Annotated[str | None, Option(metavar="NAME", help="sgd, adam or adamw, for a training step.")] = None


@frozen
class Schedule:
    """The options of `schedule`."""

    backend: Backend = None
    search: Annotated[str | None, Option(metavar="MODE", help="model, none, measure or exhaustive.")] = None
    budget: Annotated[str | None, Option(metavar="SECONDS", help="How long --search measure may take.")] = None
    lock: Annotated[str | None, Option(metavar="FILE", help="Reuse this file's choices, and add new ones.")] = None
    locked: Annotated[bool, Option("--locked", help="Search nothing: exit 1 if the lock file lacks a choice.")] = False

    def for_driver(self, explain: bool = False) -> ScheduleOptions:
        """The other options are settings."""
        return ScheduleOptions(self.lock, self.locked, explain)


@frozen
class Trial:
    """The inputs of a program that is to be run, and what its result is held to."""

    inputs: Annotated[
        str | None, Option(metavar="FILE", help="Arrays by input name: .npz, .safetensors, .pt, .csv or a folder.")
    ] = None
    singles: Annotated[
        list[str] | None, Option("--input", metavar="NAME=FILE", help="One input, from an .npy or .csv file.")
    ] = None
    random_inputs: Annotated[bool, Option("--random-inputs", help="Seeded values for inputs not given.")] = False
    input_seed: Annotated[int, Option(metavar="N", help="The seed of random inputs.")] = 0
    expect: Annotated[str | None, Option(metavar="FILE", help="Check the outputs that this file names.")] = None
    rtol: Annotated[float | None, Option(help="Default: 1e-4, or that of a narrower precision.")] = None
    atol: Annotated[float | None, Option(help="Default: estimated for each cell from the others.")] = None

    @property
    def seed(self) -> int | None:
        """The seed of the inputs that a benchmark is not given. With no input given, all are random."""
        return self.input_seed if self.random_inputs or not (self.inputs or self.singles) else None


def pairs(option: str, items: Iterable[str] | None) -> dict[str, str]:
    """The NAME=VALUE items of an option. If a name is given twice, the later value counts."""
    found = {}
    for item in items or ():
        name, equals, value = item.rpartition("=") if option == "--dim" else item.partition("=")
        if not (name and equals):
            raise ConfigError(f"{option} takes NAME=VALUE, and was given {item!r}")
        found[name.strip()] = value
    return found


def sizes(dims: Iterable[str] | None) -> dict[str, list[int | range]]:
    found = {}
    for name, text in pairs("--dim", dims).items():
        try:
            found[name] = parse_sizes(text)
        except ValueError as expected:
            raise ConfigError(f"--dim {name}={text}: expected {expected}") from None
    return found
