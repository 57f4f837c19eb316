"""Compares results with what was expected. Comparing nothing is an error, never a pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ocannlc.formats.errors import CheckError, ConfigError, InputError, suggestion
from ocannlc.formats.files import PathLike
from ocannlc.formats.tensors.arrays import is_float, read_any
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.program import Program

DEFAULT_RTOL = 1e-4


@dataclass(frozen=True)
class Tolerance:
    """A float passes within `atol + rtol * |expected|`. Integers and booleans must be equal.

    The default `atol` is `rtol` times the output's median size, because a sum that happens to cancel
    still carries the rounding of its terms.
    """

    rtol: float = DEFAULT_RTOL
    atol: float | None = None

    def __post_init__(self) -> None:
        if not all(0 <= bound < math.inf for bound in (self.rtol, self.atol or 0)):
            raise ConfigError("--rtol and --atol must be finite, and not negative")

    @staticmethod
    def of(rtol: float | None, atol: float | None) -> "Tolerance":
        return Tolerance(DEFAULT_RTOL if rtol is None else rtol, atol)

    def absolute(self, expected: Array) -> float:
        if self.atol is not None:
            return self.atol
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        return self.rtol * float(np.sort(sizes)[(sizes.size - 1) // 2]) if sizes.size else 0.0


def read_expected(path: PathLike, program: Program) -> dict[str, Array]:
    """The file may hold the program's inputs too. An array with no name is that of the only output."""
    found = read_any(path)
    if not isinstance(found, dict):
        if len(program.outputs) > 1:
            raise InputError(f"{path} holds one array with no name, and the outputs are {', '.join(program.outputs)}")
        return dict.fromkeys(program.outputs, found)
    for name in found:
        if name not in program.outputs and name not in program.inputs:
            raise InputError(f"{path} names {name!r}, which is not an output{suggestion(name, program.outputs)}")
    if expected := {name: array for name, array in found.items() if name in program.outputs}:
        return expected
    raise InputError(f"{path} names none of the outputs {', '.join(program.outputs)}, so nothing would be checked")


def mismatch(name: str, got: Array, expected: Array, tolerance: Tolerance) -> str | None:
    if got.shape != expected.shape:
        raise InputError(
            f"the expected {name} has the shape {list(expected.shape)}, and the output has {list(got.shape)}"
        )
    if expected.dtype.kind not in "biuf" and not is_float(expected):
        raise InputError(f"the expected {name} holds {expected.dtype}, and not numbers")
    shown = got
    with np.errstate(all="ignore"):
        got, wanted = got.astype(np.float64) if is_float(got) else got, expected.astype(np.float64)
        gap, wrong, limits = np.abs(got - wanted), np.asarray(got != expected), ""
        if got.dtype.kind == "f":
            atol = tolerance.absolute(wanted)
            wrong = ~np.isclose(got, wanted, tolerance.rtol, atol, equal_nan=True)
            limits = f" by more than rtol {tolerance.rtol:g} and atol {atol:.3g}"
    if not wrong.any():
        return None
    worst = np.unravel_index(np.argmax(np.where(wrong, np.nan_to_num(gap, nan=np.inf), -1)), got.shape)
    return (
        f"{name}: {np.count_nonzero(wrong)} of {got.size} cells differ{limits}; "
        f"the worst is at {list(map(int, worst))}: got {shown[worst]!s}, expected {expected[worst]!s}"
    )


def check_outputs(outputs: Mapping[str, Array], expected: Mapping[str, Array], tolerance: Tolerance) -> None:
    if problems := [found for name in expected if (found := mismatch(name, outputs[name], expected[name], tolerance))]:
        raise CheckError("\n".join(problems))
