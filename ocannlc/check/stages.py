"""Takes a fixture's source through the passes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ocannlc import driver
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.config.fixtures import Fixture
from ocannlc.formats.config.keys import KEYS, show_sizes
from ocannlc.formats.config.settings import Rank, Request, Setting, Settings, resolve
from ocannlc.formats.errors import ConfigError, InputError, UnsupportedError
from ocannlc.formats.ir.data import Drawn, Inline
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.arrays import conform, read_any, read_arrays
from ocannlc.formats.tensors.saved import refuse_random_starts, weights_in
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.sizes import bind_sizes


class Skipped(UnsupportedError):
    """The model is fine, and it cannot run as asked: on this back end, with these settings, or on this machine."""


def _with_keys_of(fixture: Fixture, request: Request) -> Request:
    """The fixture's keys rank below those of the command line, and above everything else."""
    return replace(request, keys={**fixture.keys, **request.keys})


def settings_of(fixture: Fixture, request: Request) -> Settings:
    """IR brings its settings, as in a pipe. A pass under those would say nothing of others that were asked for."""
    asked = resolve(request := _with_keys_of(fixture, request))
    if fixture.is_model:
        return asked
    unit, backend = open_unit(fixture.source), asked.chosen["backend"]
    if unit.stage == "scheduled" and backend.rank:
        own = unit.program.target.backend
        if own != backend.value:
            raise Skipped(f"{fixture.source} is scheduled for {own}, so it cannot run on {backend.value}")
    try:
        return resolve(request, unit.settings, running=True)
    except ConfigError as error:
        raise Skipped(f"{fixture.source} is {unit.stage} IR: {error}") from None


def own_settings(fixture: Fixture, request: Request) -> Settings:
    """The fixture's keys over the defaults, whoever runs it and wherever."""
    defaults = {name: Setting(name, key.default(), 0, "default") for name, key in KEYS.items()}
    own = {
        name: Setting(name, KEYS[name].parse(text), int(Rank.COMMAND), "fixture") for name, text in fixture.keys.items()
    }
    return Settings(defaults | own | {"cache.dir": resolve(_with_keys_of(fixture, request)).chosen["cache.dir"]})


def _with_weights(unit: Unit[Any], path: Path, partial: bool) -> Unit[Any]:
    named = {weight.name: weight for weight in unit.program.weights if weight.name}
    arrays = weights_in(read_arrays(path), named, path)
    if not partial:
        refuse_random_starts([n for n, w in named.items() if n not in arrays and isinstance(w.data, Drawn)], path)

    def given(weight: Weight) -> Weight:
        if weight.name is None or weight.name not in arrays:
            return weight
        values = conform(arrays[weight.name], weight.dtype, weight.shape, f"the weight {weight.name}")
        return replace(weight, data=Inline(values.tobytes()))

    return replace(unit, program=replace(unit.program, weights=tuple(map(given, unit.program.weights))))


def first_unit(fixture: Fixture, settings: Settings) -> Unit[Any]:
    if fixture.is_model:
        return driver.frontend(fixture.source, settings, fixture.define, fixture.weights, fixture.partial_weights)
    if (unit := open_unit(fixture.source)).stage == "graph":
        return driver.frontend(unit.program, settings, fixture.define, fixture.weights, fixture.partial_weights)
    if unit.stage == "object":
        raise InputError(f"{fixture.source} is an object, and a fixture's source is a model or earlier IR")
    if fixture.define or fixture.dims or (fixture.wrt and unit.stage != "shaped"):
        raise ConfigError(f"{fixture.source} is {unit.stage} IR, so it is too late for `define`, `dims` or `grad`")
    return unit if fixture.weights is None else _with_weights(unit, fixture.weights, fixture.partial_weights)


def through_grad(
    fixture: Fixture, unit: Unit[Any], settings: Settings, inputs: Mapping[str, Array], *, every_variant: bool = False
) -> list[Unit[Any]]:
    """From this unit's stage to the shaped one, with its gradients. No back end has a say in these.

    The inputs choose one size from each list in `dims`, unless `every_variant` is wanted.
    """
    units = [unit]
    if unit.stage == "graph":
        sizes = bind_sizes(unit.program, inputs, fixture.dims)
        units.append(driver.shapes(unit, settings, {**sizes, **fixture.dims} if every_variant else sizes))
    if units[-1].stage == "shaped" and (fixture.wrt or "grad" not in units[-1].passes):
        units[-1] = driver.grad_if_asked(units[-1], settings, fixture.wrt)
    return units


def early_units(fixture: Fixture, settings: Settings, inputs: Mapping[str, Array]) -> list[Unit[Any]]:
    return through_grad(fixture, first_unit(fixture, settings), settings, inputs)


def later_units(unit: Unit[Any], settings: Settings) -> Iterator[Unit[Any]]:
    """Each stage after this one, as it is asked for."""
    passes: dict[str, Any] = {"shaped": driver.lower, "affine": driver.schedule, "scheduled": driver.codegen}
    while unit.stage in passes:
        yield (unit := passes[unit.stage](unit, settings))


def _expects_weights(fixture: Fixture, expect: Path, request: Request) -> bool:
    inputs, expected = read_arrays(fixture.inputs) if fixture.inputs else {}, read_any(expect)
    weights = early_units(fixture, settings_of(fixture, request), inputs)[-1].program.weights
    return isinstance(expected, dict) and any(weight.name in expected for weight in weights)


def command_arguments(fixture: Fixture, command: str, request: Request) -> list[str]:
    """What makes `compile` build the fixture's object, or makes `run` and `bench` call it as `check` does."""
    if command != "compile":
        given = {"inputs": fixture.inputs, "expect": fixture.expect, "rtol": fixture.rtol, "atol": fixture.atol}
        if fixture.expect and (fixture.steps > 1 or _expects_weights(fixture, fixture.expect, request)):
            # Those commands make one call and compare its outputs, so the reference evaluator stands in for the file.
            given |= {name: None for name, path in given.items() if path == fixture.expect}
        return [f"--{name}={value}" for name, value in given.items() if value is not None] + (
            [] if given["inputs"] else ["--random-inputs"]
        )
    if not fixture.is_model:
        return []
    graph = first_unit(fixture, settings_of(fixture, request)).program
    dims = bind_sizes(graph, read_arrays(fixture.inputs) if fixture.inputs else {}, fixture.dims)
    return [
        str(fixture.source.absolute()),
        *(f"--define={name}={value}" for name, value in fixture.define.items()),
        *(f"--dim={name}={show_sizes(sizes)}" for name, sizes in dims.items()),
        *(f"--set={key}={value}" for key, value in fixture.keys.items()),
        *(f"--wrt={pattern}" for pattern in fixture.wrt),
        *([f"--weights={fixture.weights}"] if fixture.weights else []),
        *(["--partial-weights"] if fixture.partial_weights else []),
    ]
