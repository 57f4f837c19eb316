"""The passes in their order, each a function from unit to unit, and then the ways to run a unit.

    model -frontend-> graph -shapes-> shaped -grad-> shaped -lower-> affine -schedule-> scheduled -codegen-> object

A pass is imported only when it runs, so `shapes` loads neither NumPy nor LLVM.
"""

from __future__ import annotations

import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ocannlc.formats.config.settings import ConfigWarning, Rank, Settings
from ocannlc.formats.errors import ConfigError, FormatError, InputError
from ocannlc.formats.file_guard import PathLike
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.unit import Unit, verify
from ocannlc.formats.memo import forget

if TYPE_CHECKING:
    from ocannlc.formats.ir.affine import Affine
    from ocannlc.formats.ir.gpu import Gpu
    from ocannlc.formats.ir.graph import Graph
    from ocannlc.formats.ir.indexing.symbolic import Dims
    from ocannlc.formats.ir.objects import Object
    from ocannlc.formats.ir.program import Weight
    from ocannlc.formats.ir.scheduled import Scheduled, Target
    from ocannlc.formats.ir.shaped import Entry, Shaped
    from ocannlc.passes.frontend.selection import Selection
    from ocannlc.passes.schedule.tuning.timing import Measurer
    from ocannlc.runtime.compiled import CompiledProgram
    from ocannlc.runtime.gpu.driver import Device
    from ocannlc.runtime.program import Program

P = TypeVar("P")

RUNNABLE = ("shaped", "affine", "scheduled", "object")
# The searches that give the same schedule every time, and check nothing.
_REPEATABLE = ("model", "none")


@contextmanager
def _uncollected() -> Iterator[None]:
    """IR is many small objects that stay alive, which the cycle collector would only walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            forget()
            gc.enable()


@frozen
class ScheduleOptions:
    """What `schedule` is asked beyond the settings. It explains on standard error."""

    lock: PathLike | None = None
    locked: bool = False
    explain: bool = False
    # One of the rewrites after the search, to stop at.
    last_rewrite: str | None = None


def frontend(
    model: object,
    settings: Settings,
    defines: Mapping[str, object],
    weights: PathLike | None,
    partial: bool = False,
    selection: Selection | None = None,
) -> Unit[Graph]:
    """`model` is a graph, tensors by name, a path or an `onnx.ModelProto`. `partial` is `--partial-weights`."""
    from ocannlc.passes.frontend import read_model
    from ocannlc.passes.frontend.selection import Selection

    graph = read_model(model, defines, selection or Selection())
    if weights is not None:
        from ocannlc.passes.frontend.weights import replace_weights

        graph = replace_weights(graph, weights, partial=partial)
    return _after("frontend", None, graph, settings)


@_uncollected()
def shapes(unit: Unit[Graph], settings: Settings, dims: Dims) -> Unit[Shaped]:
    from ocannlc.formats.ir.origins import origins_in
    from ocannlc.passes.shapes import infer_shapes

    program = infer_shapes(unit.program, dims, settings.whole("seed"))
    return _after("shapes", unit, program, settings, origins=origins_in(unit.program))


@_uncollected()
def grad(unit: Unit[Shaped], settings: Settings, wrt: Sequence[str]) -> Unit[Shaped]:
    from ocannlc.formats.ir.origins import OPTIMIZER
    from ocannlc.passes.grad import differentiate

    if "grad" in unit.passes:
        raise InputError("`grad` has already run on this program")
    program = differentiate(unit.program, settings, wrt)
    return _after("grad", unit, program, settings, origins={**unit.origins, **OPTIMIZER})


@_uncollected()
def lower(unit: Unit[Shaped], settings: Settings) -> Unit[Affine]:
    from ocannlc.passes.lower import lower as lower_program

    # Objects are checked against this, so that the reference evaluator rounds wherever they do.
    source = _as_it_runs(unit.program, settings)
    return _after("lower", unit, lower_program(source), settings, source=source.entries)


def schedule(unit: Unit[Affine], settings: Settings, options: ScheduleOptions | None = None) -> Unit[Scheduled]:
    from ocannlc import reuse
    from ocannlc.passes import schedule as scheduling
    from ocannlc.passes.schedule.model import cost_model
    from ocannlc.passes.schedule.search.locking import Locking

    unit, asked, kind = _for_backend(unit, settings), options or ScheduleOptions(), settings.text("schedule.search")
    locking = Locking.of(settings, asked.lock, strict=asked.locked)
    limits, measuring = cache(partial(_device_limits, settings)), partial(_measuring, unit, settings)

    def search() -> Scheduled:
        program, outcome = scheduling.schedule(unit.program, settings, locking, limits, measuring, asked.last_rewrite)
        if asked.explain:
            from ocannlc.passes.schedule.explain import explanation

            print(*explanation(program, outcome, unit.origins), sep="\n", file=sys.stderr)
        return program

    # A measured search builds and drops whole programs.
    with nullcontext() if kind == "measure" else _uncollected():
        if asked == ScheduleOptions() and kind in _REPEATABLE:
            program = reuse.schedule(unit.program, f"{kind} {cost_model(settings, limits)}", settings, search)
        else:
            program = search()
        return _after("schedule", unit, program, settings, source=unit.source)


def codegen(unit: Unit[Scheduled], settings: Settings, tick: Callable[[], None] = lambda: None) -> Unit[Object]:
    from ocannlc.passes.codegen import generate

    scheduled_for = unit.program.target.backend
    if settings.chosen["backend"].rank and (wanted := settings.text("backend")) != scheduled_for:
        raise ConfigError(f"backend is {wanted}, and the program was scheduled for {scheduled_for}")
    program, weights = generate(unit.program, unit.source, unit.origins, settings.cache, tick)
    return _after("codegen", unit, program, settings, weights=weights)


def grad_if_asked(unit: Unit[Shaped], settings: Settings, wrt: Sequence[str]) -> Unit[Shaped]:
    """A config file that names an optimizer does not turn every compilation into a training step."""
    return grad(unit, settings, wrt) if wrt or _asks_for_grad(settings) else unit


def is_plain_inference(model: object, settings: Settings) -> bool:
    """Whether it is an ONNX file whose code follows from its bytes, with no notice for the user on the way."""
    is_file = isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx" and os.path.isfile(model)
    is_plain = (settings.text("backend"), settings.text("precision.storage")) == ("cpu", "source")
    return is_file and is_plain and settings.text("schedule.search") in _REPEATABLE and not _asks_for_grad(settings)


@_uncollected()
def from_onnx_file(path: PathLike, settings: Settings, dims: Dims, outputs: Sequence[str]) -> Unit[Object]:
    """Every pass, or none if the cache has seen this file. It must be `is_plain_inference`."""
    from ocannlc import reuse

    def build() -> tuple[Unit[Object], tuple[Weight, ...]]:
        from ocannlc.passes.frontend.selection import Selection

        graph = frontend(path, settings, {}, None, selection=Selection({}, outputs))
        scheduled = schedule(lower(shapes(graph, settings, dims), settings), settings)
        return codegen(scheduled, settings), scheduled.program.weights

    return reuse.compiled_file(Path(path).absolute(), repr((dims, list(outputs))), settings, build)


def portable(unit: Unit[Graph], settings: Settings) -> Unit[Graph]:
    """The unit as it may be written: every large weight is named by a file."""
    from ocannlc.passes.frontend.weights import store_large_values

    return replace(unit, program=store_large_values(unit.program, settings.cache))


def after_rewrite(unit: Unit[Affine], settings: Settings, name: str) -> Unit[Affine]:
    """The unit as `schedule` has it once the rewrite of this name has run."""
    from ocannlc.passes import schedule as scheduling

    unit = _for_backend(unit, settings)
    program = scheduling.after_rewrite(unit.program, settings, partial(_device_limits, settings), name)
    return replace(unit, program=program)


def from_shaped(unit: Unit[Shaped], settings: Settings, options: ScheduleOptions | None = None) -> Unit[Object]:
    return codegen(schedule(lower(unit, settings), settings, options), settings)


def runnable(unit: Unit[Any], settings: Settings, *, reference: bool = False) -> Program:
    """An object runs natively, and an earlier stage on the reference evaluator."""
    if reference or unit.stage != "object":
        from ocannlc.runtime.reference.program import ReferenceProgram

        if unit.stage == "shaped":
            unit = replace(unit, program=_as_it_runs(unit.program, settings))
        return ReferenceProgram(unit)
    return native(unit, settings)


def native(unit: Unit[Object], settings: Settings) -> CompiledProgram:
    """The object, loaded on its back end."""
    if unit.program.target.backend != "cpu":
        from ocannlc.runtime.gpu.program import GpuProgram

        return GpuProgram(unit, settings.text("gpu.device"), settings.cache)
    from ocannlc.runtime.native import NativeProgram

    return NativeProgram(unit, settings.threads)


def compiled(unit: Unit[Shaped], settings: Settings, options: ScheduleOptions) -> Program:
    """The program on its back end. A GPU needs every size, so free ones make it compile when it is called."""
    from ocannlc.formats.ir.calls import symbols_for

    free = sorted({symbol.name for entry in unit.program.entries for symbol in symbols_for(entry)})
    if settings.text("backend") == "cpu" or not free:
        return native(from_shaped(unit, settings, options), settings)
    from ocannlc.runtime.gpu.specialising import SpecialisingProgram

    device = _device(settings)
    notice = f"{device.title} gets code of its own for each new value of {', '.join(free)}, so such a call compiles"
    warnings.warn(f"{notice}; `dims` fixes a size", ConfigWarning, stacklevel=4)
    build = partial(compiled_entry, settings=settings, options=options)
    return SpecialisingProgram(_as_it_runs(unit.program, settings), build)


def compiled_entry(
    entry: Entry, owner: Program, settings: Settings, options: ScheduleOptions | None = None
) -> CompiledProgram:
    """The entry, with the owner's weights. Their types are final, so this skips the part of `lower` that sets them."""
    from ocannlc.formats.ir.data import Inline
    from ocannlc.formats.ir.shaped import Shaped, operands
    from ocannlc.passes.lower import lower as lower_program

    used = {source for node in entry.nodes for source in operands(node.operation)} | {p.tensor for p in entry.outputs}
    used.update(name for update in entry.updates for name in (update.weight, update.tensor))
    weights = tuple(
        replace(weight, data=Inline(owner.read_weight(weight).tobytes()), given_as=None, scale=None, grouping=None)
        for weight in owner.declared_weights
        if weight.tensor in used
    )
    lowered = Unit(lower_program(Shaped(weights, (entry,))), ("frontend", "shapes", "lower"), (), source=(entry,))
    return native(codegen(schedule(lowered, settings, options), settings), settings)


def preload(name: str) -> None:
    """Import a pass now, while the one before it in the pipe is still at work."""
    import_module(f"ocannlc.passes.{name}")


def _asks_for_grad(settings: Settings) -> bool:
    return any(settings.chosen[key].rank > Rank.ENVIRONMENT for key in ("train.loss", "train.optimizer"))


def _after(name: str, before: Unit[Any] | None, program: P, settings: Settings, **fields: Any) -> Unit[P]:
    """The unit that a pass has made. It records the pass and its settings, and is verified."""
    passes = (*(before.passes if before else ()), name)
    fields.setdefault("origins", before.origins if before else {})
    unit = Unit(program, passes, settings.recorded_after(passes), **fields)
    try:
        verify(unit, with_source=name == "lower")
    except FormatError as error:
        raise AssertionError(f"{name} made IR that is not valid: {error}") from error
    return unit


def _as_it_runs(program: Shaped, settings: Settings) -> Shaped:
    """Training that `grad` has not taken up is dropped, and every change of type is written out."""
    from ocannlc.passes.common.modes import for_inference
    from ocannlc.passes.lower.storage import with_storage

    return with_storage(for_inference(program), settings)


def _for_backend(unit: Unit[Affine], settings: Settings) -> Unit[Affine]:
    """A GPU runs no statements, so they become stages. `schedule` itself refuses free sizes there."""
    from ocannlc.formats.ir.calls import decided_in, symbols_for

    with_control = [entry for entry in unit.program.entries if entry.control]
    if settings.text("backend") == "cpu" or not with_control or any(map(symbols_for, with_control)):
        return unit
    from ocannlc.passes.schedule.flattening import flattened
    from ocannlc.runtime.reference.stages import evaluate_stage

    # An object takes its outputs' shapes from its source, which would not know those that have become fixed.
    source = () if any(decided_in(entry.outputs) for entry in with_control) else unit.source
    return replace(unit, program=flattened(unit.program, unit.origins, evaluate_stage), source=source)


def _device(settings: Settings) -> Device:
    from ocannlc.runtime.gpu.devices import choose_device

    return choose_device(settings.text("backend"), settings.text("gpu.device"))


def _device_limits(settings: Settings) -> tuple[Gpu, int]:
    device = _device(settings)
    return device.gpu, device.units


def _measuring(unit: Unit[Affine], settings: Settings, target: Target) -> AbstractContextManager[Measurer]:
    """What a measured search times its candidates with. A pass cannot import `codegen` or the runtime itself."""
    from ocannlc.bench import measurer

    def build(program: Scheduled, tick: Callable[[], None]) -> CompiledProgram:
        candidate = _after("schedule", unit, program, settings, source=unit.source)
        return native(codegen(candidate, settings, tick), settings)

    return measurer.measuring(target, partial(_device, settings), build, exact=not settings.switch("numerics.reorder"))
