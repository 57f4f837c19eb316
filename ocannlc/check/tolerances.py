"""How far from the reference evaluator a right result may be, for each precision."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ocannlc.check.comparison import DEFAULT_RTOL, Tolerance, check_outputs
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError
from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.tensors.arrays import is_float
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.program import AnyEntry, Program

_ROUNDOFF = {"tf32": 2.0**-11, "f16": 2.0**-11, "bf16": 2.0**-8, "e4m3": 2.0**-4, "e5m2": 2.0**-3}
_SIXTEEN_BITS = ("f16", "bf16")
# Only weights are stored in 8 bits.
_BESIDE_WEIGHTS = {"e4m3": "bf16", "e5m2": "bf16"}
# In roundoffs. Rounding every product of a four-layer GPT gives 9 in the worst cell, and 1.4 over all cells.
_WORST_CELL, _ALL_CELLS = 32, 4
# Native arithmetic rounds each term, and not only each stored result.
_NATIVE_GROWTH = 4


@dataclass(frozen=True)
class Limit:
    """A narrow type needs so wide a bound on each cell that it would hide a fault, so `rms` bounds them together."""

    precision: str
    cell: Tolerance
    rms: float | None = None


def stated_limit(rounded: Collection[str], native: Collection[str] = ()) -> Limit:
    """For a result on whose way values are `rounded` to some types, and arithmetic may be `native` to some."""
    roundoffs = {name: roundoff for name, roundoff in _ROUNDOFF.items() if name in rounded}
    roundoffs |= {f"native {name}": _NATIVE_GROWTH * _ROUNDOFF[name] for name in _SIXTEEN_BITS if name in native}
    if not roundoffs:
        return Limit("f32", Tolerance(DEFAULT_RTOL))
    name, roundoff = max(roundoffs.items(), key=lambda item: item[1])
    return Limit(name, Tolerance(_WORST_CELL * roundoff), _ALL_CELLS * roundoff)


def _cast_types(entry: AnyEntry) -> set[str]:
    if isinstance(entry, shaped.Entry):
        operations = ((node.dtype, node.operation) for node in entry.nodes)
        return {str(dtype) for dtype, op in operations if isinstance(op, shaped.Pointwise) and op.function == "cast"}
    steps = (step for stage in entry.stages for step in stage.body)
    return {str(step.dtype) for step in steps if isinstance(step, affine.Apply) and step.function == "cast"}


def output_limits(
    program: Program,
    entry: AnyEntry,
    settings: Settings,
    rtol: float | None,
    atol: float | None,
    *,
    by_reference: bool = True,
) -> dict[str, Limit]:
    """A user's own `rtol` or `atol` replaces the stated one, and the bound on all cells together."""
    storage, compute = settings.text("precision.storage"), settings.text("precision.compute")
    # The reference evaluator reads the object's own weights, so against it their rounding is no error.
    rounded = {compute, _BESIDE_WEIGHTS.get(storage, storage) if by_reference else storage, *_cast_types(entry)}
    data = {str(port.dtype) for port in entry.inputs} | {str(weight.dtype) for weight in program.declared_weights}
    native = rounded | data if compute == "native" else set()
    limits = {port.name: stated_limit({*rounded, str(port.dtype)}, native) for port in entry.outputs}
    if (rtol, atol) == (None, None):
        return limits
    return {
        name: Limit(limit.precision, Tolerance(limit.cell.rtol if rtol is None else rtol, atol))
        for name, limit in limits.items()
    }


def check_within(got: Mapping[str, Array], expected: Mapping[str, Array], limits: Mapping[str, Limit]) -> None:
    problems = []
    for name, wanted in expected.items():
        try:
            _check_one(name, got[name], wanted, limits[name])
        except CheckError as error:
            problems.append(str(error))
    if problems:
        raise CheckError("\n".join(problems))


def _check_one(name: str, got: Array, expected: Array, limit: Limit) -> None:
    check_outputs({name: got}, {name: expected}, limit.cell)
    if limit.rms is None or not is_float(got):
        return
    finite = np.isfinite(wanted := expected.astype(np.float64))
    size, error = np.linalg.norm(wanted[finite]), np.linalg.norm(got.astype(np.float64)[finite] - wanted[finite])
    if error > limit.rms * size:
        raise CheckError(
            f"{name}: the error's root mean square is {error / size:.3g} of the expected values', "
            f"and {limit.precision} allows {limit.rms:.3g}"
        )
