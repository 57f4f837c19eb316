"""The one comparison of results with expected values. Comparing nothing is an error, never a pass.

A float passes within `atol + rtol * |expected|`. The default `atol` stands for the rounding that a cell inherits from
terms larger than itself. Those terms cannot be seen, so it is estimated from the other cells. It is the largest of:

- `rtol` times the size of the output's smaller cells, so that large cells never excuse a fault among small ones;
- the rounding of cells as large as those around it, provided that few cells need this, since few cancel by chance;
- the resolution of the output: a few roundoffs of its largest value, which counts as 8 at most.

Zeros, masks such as -1e9, and values that are not finite say nothing about the size of the terms, and are left out.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ocannlc.formats.errors import CheckError, ConfigError, InputError
from ocannlc.formats.tensors.arrays import is_float
from ocannlc.formats.tensors.weights import Array

_F32_RTOL = 1e-4
_SMALLEST_MASK = 50
# How many times the median rounding error the worst one may be.
_WORST_OVER_MEDIAN = 32
# As a share of `rtol`: 1e-6 in f32, and two roundoffs in a narrow type.
_RESOLUTION, _NARROW_RESOLUTION = 1 / 100, 1 / 16
# Functions such as GELU cancel terms of up to this size. A larger value is an outlier, and excuses no more.
_LARGEST_TERM = 8
# The median of so many cells tells their scale.
_ENOUGH_CELLS = 9
# What is left when f32 values near 1 cancel is a multiple of this.
_F32_STEP_NEAR_ONE = 2.0**-25
# The share of a quantizer's codes that may differ, and by how many steps.
_FLIPPED_SHARE, _FLIPPED_STEPS = 1 / 8, 3


@dataclass(frozen=True)
class Tolerance:
    """The bounds on a float result. Integers and booleans must be equal, unless they are codes.

    With no `atol`, each cell gets the default. A narrow type needs so wide an `rtol` that it would hide a fault,
    so `rms` also bounds the root mean square of the errors, as a share of that of the expected values.
    """

    rtol: float = _F32_RTOL
    atol: float | None = None
    rms: float | None = None
    precision: str = "f32"
    # Whether the data decides the result's shape. Another shape is then a wrong result, and not a wrong file.
    is_shape_decided: bool = False
    # Whether bytes are a quantizer's codes, of which those near a tie may be rounded either way.
    has_codes: bool = False
    # Whether the user gave the bounds, which nothing may then widen.
    is_given: bool = False

    def __post_init__(self) -> None:
        if not all(0 <= bound < math.inf for bound in (self.rtol, self.atol or 0)):
            raise ConfigError("--rtol and --atol must be finite, and not negative")

    @property
    def is_narrow(self) -> bool:
        return self.precision not in ("f32", "f64")

    def overridden(self, rtol: float | None, atol: float | None) -> "Tolerance":
        """A user's own `rtol` or `atol` replaces the default one, and the bound on the root mean square."""
        if (rtol, atol) == (None, None):
            return self
        return replace(self, rtol=self.rtol if rtol is None else rtol, atol=atol, rms=None, is_given=True)


EXACT = Tolerance(0, 0)


def _ordinary_sizes(sizes: Array) -> Array:
    """The sizes in ascending order, less zeros, masks and those that are not finite.

    A mask is several large cells of nearly one size, well above the rest. Two masks may add up, so there may be more.
    """
    ordered = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    while ordered.size and ordered[-1] >= _SMALLEST_MASK:
        below_gap, below_cluster = np.searchsorted(ordered, ordered[-1] * np.array([0.6, 0.9]))
        if below_gap != below_cluster or ordered.size - below_cluster < 2:
            break
        ordered = ordered[:below_cluster]
    return ordered


def _lost_digits(got: Array, expected: Array, ordered: Array) -> float:
    """The error that has nothing to do with the output's scale."""
    # Zeros, or what another framework's sigmoid makes of very negative numbers, are known only as well as 1 is.
    if not ordered.size or (expected.itemsize >= 4 and not np.fmod(ordered[ordered < 1], _F32_STEP_NEAR_ONE).any()):
        return 16 * _F32_STEP_NEAR_ONE
    return 2.0**-24 if got.dtype == np.float16 else float(np.finfo(np.result_type(got, np.float32)).tiny)


def _median(values: Array, axes: tuple[int, ...], fewest: int = 1) -> Array:
    """The lower median over these axes, which keep a size of 1. NaNs are left out, and too few cells give NaN."""
    counts = np.count_nonzero(~np.isnan(values), axes, keepdims=True)
    groups = np.moveaxis(values, axes, range(-len(axes), 0)).reshape(counts.size, -1)
    middle = np.take_along_axis(np.sort(groups), (counts.reshape(-1, 1) - 1) // 2, 1)
    return np.where(counts >= fewest, middle.reshape(counts.shape), np.nan)


def _slice_scales(sizes: Array) -> Array:
    """Each cell's scale as a product of factors: for the whole output, each slice through the cell, and its row.

    This is median polish. It gives a column of scores its own scale, although each of its rows is mostly boxes.
    """
    every = tuple(range(sizes.ndim))
    slices = [every[:axis] + every[axis + 1 :] for axis in every if sizes.shape[axis] > 1]
    scales = _median(sizes, every)
    for axes in dict.fromkeys([*slices, every[-1:]]):
        scales = scales * np.nan_to_num(_median(sizes / scales, axes, _ENOUGH_CELLS), nan=1)
    return np.broadcast_to(scales, sizes.shape)


def _local_factors(shares: Array, cells: tuple[Array, ...]) -> Array:
    """For these cells, the largest median in a short run along any axis that starts, ends or centres on the cell."""
    factors, columns = np.ones(len(cells[0])), [positions[:, np.newaxis] for positions in cells]
    for axis, size in enumerate(shares.shape):
        length = min(size, _ENOUGH_CELLS)
        for before in {0, length // 2, length - 1} if length < size else {0}:
            run = (columns[axis] - before).clip(0, size - length) + np.arange(length)
            factors = np.fmax(factors, _median(shares[*columns[:axis], run, *columns[axis + 1 :]], (1,))[:, 0])
    return factors


def _default_atol(errors: Array, sizes: Array, ordered: Array, rtol: float, least: float) -> Array | float:
    if not ordered.size:
        return least
    median, excess = ordered[(ordered.size - 1) // 2], errors - rtol * sizes
    # For values that are spread evenly around zero, ten times the 5th percentile is the median.
    everywhere = max(rtol * min(10 * ordered[ordered.size // 20], median), least)
    # Anything smaller may be what the expected values' own rounding has left of a zero.
    is_ordinary = (sizes > min(1e-6 * median, 1e-3)) & (sizes <= ordered[-1])
    is_suspect = excess > everywhere
    most_suspects, is_rounded = 2 + ordered.size // 10, is_ordinary & ~is_suspect & (errors > 0)
    if not (is_suspect.any() and is_rounded.any()) or np.count_nonzero(is_suspect & is_ordinary) > most_suspects:
        return everywhere
    rounding = min(_WORST_OVER_MEDIAN * np.median(errors[is_rounded] / sizes[is_rounded]), rtol)
    sizes = np.where(is_ordinary, sizes, np.nan)
    scales = _slice_scales(sizes)
    atol: Array = rounding * scales
    cells = np.unravel_index(np.flatnonzero(is_suspect & (excess > atol))[:most_suspects], sizes.shape)
    if len(cells[0]):
        atol[cells] *= _local_factors(sizes / scales, cells)
    return np.asarray(np.maximum(atol, everywhere))


def _relative_rms(errors: Array, sizes: Array, ordered: Array) -> float:
    """The worse of two: over all cells, and over all but masks and outliers, which would outweigh the rest."""
    overall = float(np.linalg.norm(errors) / np.linalg.norm(sizes))
    if not ordered.size:
        return overall
    usual = (sizes > 0) & (sizes <= min(ordered[-1], max(5 * ordered[ordered.size * 3 // 4], 2)))
    # A few of them may be outliers that happened to cancel, and that keep an outlier's rounding.
    capped = np.minimum(errors[usual], np.quantile(errors[usual], 0.95))
    return max(overall, float(np.linalg.norm(capped) / np.linalg.norm(sizes[usual])))


def _worst_cell(name: str, got: Array, expected: Array, excess: Array, bounds: str) -> str:
    worst = np.unravel_index(np.argmax(excess), got.shape)
    return (
        f"{name}: {np.count_nonzero(excess > 0)} of {got.size} cells differ{bounds}; "
        f"the worst is at {list(map(int, worst))}: got {got[worst]!s}, expected {expected[worst]!s}"
    )


def _errors_and_sizes(got: Array, expected: Array) -> tuple[Array, Array]:
    """In float64. Where either side is not finite, the error is zero if they are alike, and otherwise infinite."""
    got, expected = np.atleast_1d(got, expected)
    theirs = expected.astype(np.float64)
    errors = np.nan_to_num(np.abs(got.astype(np.float64) - theirs), copy=False, nan=np.inf, posinf=np.inf)
    # The expected value may be beyond the range of the result's type.
    errors[(np.isinf(got) & (got == expected.astype(got.dtype))) | (np.isnan(got) & np.isnan(theirs))] = 0
    return errors, np.nan_to_num(np.abs(theirs), copy=False, posinf=0)


def rms_error(got: Array, expected: Array) -> float:
    """What a tolerance's `rms` bounds."""
    with np.errstate(all="ignore"):
        errors, sizes = _errors_and_sizes(got, expected)
        return float(np.nan_to_num(_relative_rms(errors, sizes, _ordinary_sizes(sizes)), posinf=0))


def _float_mismatch(name: str, got: Array, expected: Array, tolerance: Tolerance, noise: float) -> str | None:
    errors, sizes = _errors_and_sizes(got, expected)
    if not errors.any():
        return None
    rtol, ordered = tolerance.rtol, _ordinary_sizes(sizes)
    atol: Array | float | None = tolerance.atol
    if atol is None:
        noise = max(noise, _lost_digits(got, expected, ordered) * min(rtol / _F32_RTOL, 1))
        share = _NARROW_RESOLUTION if tolerance.is_narrow else _RESOLUTION
        resolution = share * rtol * min(ordered.max(initial=0), _LARGEST_TERM)
        atol = _default_atol(errors, sizes, ordered, rtol, max(noise, resolution))
    if (excess := np.where(errors > atol + rtol * sizes, errors, 0)).any():
        worst_atol = np.broadcast_to(atol, sizes.shape).flat[excess.argmax()]
        return _worst_cell(name, got, expected, excess, f" by more than rtol {rtol:g} and atol {worst_atol:.3g}")
    if tolerance.rms and (rms := _relative_rms(np.where(errors > noise, errors, 0), sizes, ordered)) > tolerance.rms:
        return (
            f"{name}: the error's root mean square is {rms:.3g} of the expected values', "
            f"and {tolerance.precision} allows {tolerance.rms:.3g}"
        )
    return None


def mismatch(name: str, got: Array, expected: Array, tolerance: Tolerance, noise: float = 0) -> str | None:
    """Says how a result is wrong, or gives None. `noise` is rounding that the caller knows of: a least `atol`."""
    if got.shape != expected.shape:
        problem = f"the expected {name} has the shape {list(expected.shape)}, and the output has {list(got.shape)}"
        if tolerance.is_shape_decided:
            return problem
        raise InputError(problem)
    if expected.dtype.kind not in "biuf" and not is_float(expected):
        raise InputError(f"the expected {name} holds {expected.dtype}, and not numbers")
    with np.errstate(all="ignore"):
        if is_float(got):
            return _float_mismatch(name, got, expected, tolerance, noise)
        if not (wrong := np.asarray(got != expected)).any():
            return None
        gaps = np.fmax(np.abs(got.astype(np.float64) - expected.astype(np.float64)), 1)
        are_codes = tolerance.has_codes and got.dtype in (np.int8, np.uint8)
        if are_codes and np.count_nonzero(wrong) <= 1 + _FLIPPED_SHARE * got.size and gaps.max() <= _FLIPPED_STEPS:
            return None
        return _worst_cell(name, got, expected, np.where(wrong, gaps, 0), "")


def _largest(values: Array) -> float:
    return float(_ordinary_sizes(np.abs(values.astype(np.float64))).max(initial=0))


def _gradient_noise(expected: Mapping[str, Array], tolerances: Mapping[str, Tolerance]) -> dict[str, float]:
    """A whole gradient may cancel, as that of the keys' bias does. It still carries the rounding of the others."""
    largest = {name: _largest(values) for name, values in expected.items() if name.startswith("grad.")}
    noise = {name: 5 * _RESOLUTION * tolerances[name].rtol * max(largest.values()) for name in largest}
    return {name: noise[name] for name in largest if largest[name] < noise[name] / 10}


def check_outputs(
    got: Mapping[str, Array], expected: Mapping[str, Array], tolerance: Tolerance | Mapping[str, Tolerance]
) -> None:
    """Raises CheckError with a line for each expected output that is wrong."""
    tolerances = dict.fromkeys(expected, tolerance) if isinstance(tolerance, Tolerance) else tolerance
    noise = _gradient_noise(expected, tolerances)
    found = (mismatch(name, got[name], expected[name], tolerances[name], noise.get(name, 0)) for name in expected)
    if problems := list(filter(None, found)):
        raise CheckError("\n".join(problems))


def count_compared(expected: Mapping[str, Array]) -> int:
    """The number of cells that a comparison with these values checks. Agreeing on NaN or infinity proves nothing."""
    if cells := sum(int(np.count_nonzero(np.isfinite(array.astype(np.float64)))) for array in expected.values()):
        return cells
    problem = "no expected value is finite" if any(x.size for x in expected.values()) else "every result is empty"
    raise InputError(f"{problem}, so nothing was compared; give other inputs")
