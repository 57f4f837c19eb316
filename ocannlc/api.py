"""Compiling and loading programs from Python."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

from numpy.typing import ArrayLike

from ocannlc import driver
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.config.keys import parse_sizes
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import InputError, require_extra
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.unit import Unit, require_stage
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.lang.tensor import Tensor
from ocannlc.passes.frontend.selection import Selection
from ocannlc.runtime.program import Program

__all__ = ["compile", "from_onnx", "from_torch", "load", "load_into"]

_SOURCE = "Python call"


def _sizes(name: str, value: int | str | Sequence[int]) -> Sequence[int | range]:
    if isinstance(value, str):
        try:
            return parse_sizes(value)
        except ValueError as expected:
            raise InputError(f"dims: {name} is {value!r}; expected {expected}") from None
    sizes: list[Any] = list(value) if isinstance(value, Sequence) else [value]
    if not sizes or not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes):
        raise InputError(
            f"dims: {name} is {value!r}; expected a whole number, a list of them, or a range such as '1..512'"
        )
    return [int(size) for size in sizes]


@in_standard_mode
def compile(
    model: object,
    *,
    dims: Mapping[str, int | str | Sequence[int]] | None = None,
    define: Mapping[str, object] | None = None,
    fix: Mapping[str, ArrayLike] | None = None,
    outputs: str | Sequence[str] = (),
    weights: PathLike | None = None,
    partial_weights: bool = False,
    of: str | None = None,
    wrt: str | Sequence[str] = (),
    optimizer: str | None = None,
    set: Mapping[str, object] | None = None,
    profile: PathLike | None = None,
    config: PathLike | None = None,
    reference: bool = False,
    lock: PathLike | None = None,
    locked: bool = False,
) -> Program:
    """Compile tensors by name, the path of a .py, .onnx or .pt2 file, an `onnx.ModelProto` or an `ExportedProgram`.

    `fix` makes constants of some inputs. `outputs` keeps only those, and the inputs that they need.
    `of`, `wrt` and `optimizer` are those of `ocannlc grad`, which runs if any is given.
    `partial_weights` lets the file `weights` leave parameters at their random start.
    `lock` and `locked` are those of `ocannlc schedule`.
    With `reference`, the program runs on the NumPy reference evaluator instead.
    """
    direct = {key: value for key, value in (("train.loss", of), ("train.optimizer", optimizer)) if value is not None}
    settings = resolve(Request({**(set or {}), **direct}, profile, config, _SOURCE))
    sizes = {name: _sizes(name, value) for name, value in (dims or {}).items()}
    outputs = [outputs] if isinstance(outputs, str) else outputs
    is_changed = define or fix or wrt or reference or locked or weights is not None or lock is not None
    if not is_changed and driver.is_plain_inference(model, settings):
        return driver.native(driver.from_onnx_file(cast(PathLike, model), settings, sizes, outputs), settings)
    graph = driver.frontend(model, settings, define or {}, weights, partial_weights, Selection(fix or {}, outputs))
    unit: Unit[Any] = driver.shapes(graph, settings, sizes)
    unit = driver.grad_if_asked(unit, settings, [wrt] if isinstance(wrt, str) else wrt)
    if reference:
        return driver.runnable(unit, settings)
    return driver.compiled(unit, settings, driver.ScheduleOptions(lock, locked))


@in_standard_mode
def load(
    path: PathLike,
    *,
    set: Mapping[str, object] | None = None,
    profile: PathLike | None = None,
    config: PathLike | None = None,
    reference: bool = False,
) -> Program:
    """Load an object. With `reference`, run any stage from `shapes` on with the reference evaluator."""
    unit = open_unit(path)
    require_stage(unit, "oc.load", *(driver.RUNNABLE if reference else ("object",)))
    settings = resolve(Request(set or {}, profile, config, _SOURCE), unit.settings, running=True)
    return driver.runnable(unit, settings, reference=reference)


@in_standard_mode
def from_onnx(model: object, /, **inputs: Tensor) -> dict[str, Tensor]:
    """An ONNX model's outputs as tensors, with every axis in the output row.

    Inputs that are not given become inputs of the program, under their own names.
    """
    require_extra("onnx", "reading an ONNX model")
    from ocannlc.passes.frontend.onnx.importer import import_model

    return import_model(model, inputs, Selection())[0]


@in_standard_mode
def from_torch(program: object, /, **inputs: Tensor) -> dict[str, Tensor]:
    """As `from_onnx`, for a `torch.export.ExportedProgram` or the path of a .pt2 file."""
    require_extra("torch", "reading a PyTorch program")
    from ocannlc.passes.frontend.torch.exported import import_program

    return import_program(program, inputs)[0]


def load_into(module: Any, weights: PathLike | Mapping[str, Any]) -> None:
    """Give a PyTorch module the weights of a checkpoint, or a program's `weights`.

    Every parameter and buffer must be there, and nothing else but the state of training. Otherwise nothing is loaded.
    """
    require_extra("torch", "loading into a PyTorch module")
    from ocannlc.formats.tensors.checkpoints import open_checkpoint
    from ocannlc.passes.frontend.torch.state import load_state

    if isinstance(weights, Mapping):
        load_state(module, weights, "the mapping of weights")
    else:
        load_state(module, open_checkpoint(weights), weights)
