"""Takes a model or IR to an object for `bench`, and records what each pass took."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any

from ocannlc import driver
from ocannlc.formats.codec import binary
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError, Error
from ocannlc.formats.ir.indexing.symbolic import Dims
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.results.trace import Trace
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.sizes import bind_sizes


@dataclass(frozen=True)
class Recipe:
    """What the passes take besides settings. The inputs bind named sizes."""

    inputs: Mapping[str, Array]
    dims: Dims
    wrt: Sequence[str]
    differentiates: bool
    schedule_options: driver.ScheduleOptions


def _search_apart(unit: Unit[Any], settings: Settings, lock: str) -> None:
    """A search leaves its process with warm caches, spent threads and a used heap, so it gets one of its own."""
    keys = [f"--set={key}={setting.value}" for key, setting in settings.chosen.items()]
    command = [sys.executable, "-m", "ocannlc", "schedule", f"--lock={lock}", *keys]
    done = subprocess.run(command, input=binary.header(unit), stdout=subprocess.DEVNULL)
    if done.returncode:
        error = Error("the search failed")
        error.exit_status = done.returncode if done.returncode > 0 else 128 - done.returncode
        raise error


def _scheduled(unit: Unit[Any], settings: Settings, options: driver.ScheduleOptions, trace: Trace) -> Unit[Any]:
    with TemporaryDirectory(prefix="ocannlc-") as folder:
        if settings.text("schedule.search") in ("measure", "exhaustive") and not options.locked:
            lock = os.fspath(options.lock or os.path.join(folder, "search.lock"))
            with trace.span("search", "search"):
                _search_apart(unit, settings, lock)
            options = replace(options, lock=lock, locked=True)
        with trace.span("compile", "schedule"):
            return driver.schedule(unit, settings.with_value("cache.dir", folder), options)


def built(unit: Unit[Any], settings: Settings, recipe: Recipe, trace: Trace) -> Unit[Object]:
    """Runs the passes that are left. Nothing comes from the cache, so the time does not depend on earlier runs."""
    if recipe.dims and unit.stage != "graph":
        raise ConfigError(f"--dim is for a model or graph IR, and {unit.stage} IR takes any free sizes from its inputs")
    if recipe.differentiates and (unit.stage not in ("graph", "shaped") or "grad" in unit.passes):
        raise ConfigError("--of, --wrt and --optimizer are for a model, or IR that `grad` could still take")
    if recipe.schedule_options != driver.ScheduleOptions() and "schedule" in unit.passes:
        raise ConfigError(f"--lock and --locked choose a schedule, and {unit.stage} IR already has one")
    if unit.stage == "graph":
        with trace.span("compile", "shapes"):
            unit = driver.shapes(unit, settings, bind_sizes(unit.program, recipe.inputs, recipe.dims))
    if unit.stage == "shaped":
        with trace.span("compile", "grad and lower"):
            unit = unit if "grad" in unit.passes else driver.grad_if_asked(unit, settings, recipe.wrt)
            unit = driver.lower(unit, settings)
    if unit.stage == "affine":
        unit = _scheduled(unit, settings, recipe.schedule_options, trace)
    if unit.stage == "scheduled":
        with TemporaryDirectory(prefix="ocannlc-") as empty, trace.span("compile", "codegen"):
            unit = driver.codegen(unit, settings.with_value("cache.dir", empty))
    return unit
