"""The one comparison of results with expected values. Comparing nothing is an error, never a pass.

A float passes within `atol + rtol * |expected|`. The default `atol` stands for the rounding that a cell inherits from
terms larger than itself. Those terms cannot be seen, so it is estimated from the other cells. It is the largest of:

- `rtol` times the size of the output's smaller cells, so that large cells never excuse a fault among small ones;
- the rounding that is seen around the cell, in the whole output, in its row, column or channel, or next to it;
- the resolution of the output: a few roundoffs of its largest value, which counts as 8 at most.

Zeros, masks such as -1e9, and values that are not finite say nothing about the size of the terms, and are left out.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ocannlc.formats.errors import CheckError, ConfigError, InputError
from ocannlc.formats.tensors.arrays import is_float
from ocannlc.formats.tensors.weights import Array

F32_RTOL = 1e-4

_SMALLEST_MASK = 50
# How many times the median rounding error the worst one may be.
_WORST_OVER_MEDIAN = 32
# As a share of `rtol`: 1e-6 in f32, and two roundoffs in a narrow type.
_RESOLUTION, _NARROW_RESOLUTION = 1 / 100, 1 / 16
# Functions such as GELU cancel terms of up to this size. A larger value is an outlier, and excuses no more.
_LARGEST_TERM = 8
_RUN = 32
# What is left when f32 values near 1 cancel is a multiple of this.
_F32_STEP_NEAR_ONE = 2.0**-25


@dataclass(frozen=True)
class Tolerance:
    """The bounds on a float result. Integers and booleans must be equal.

    With no `atol`, each cell gets the default. A narrow type needs so wide an `rtol` that it would hide a fault,
    so `rms` also bounds the root mean square of the errors, as a share of that of the expected values.
    """

    rtol: float = F32_RTOL
    atol: float | None = None
    rms: float | None = None
    precision: str = "f32"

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
        return Tolerance(self.rtol if rtol is None else rtol, atol, None, self.precision)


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


def _medians(values: Array, counted: Array, axes: tuple[int, ...]) -> Array:
    """The lower median of the counted cells over these axes, which keep a size of 1. It is 0 where none is counted."""
    counts = counted.sum(axes, keepdims=True)
    groups = np.moveaxis(np.where(counted, values, np.inf), axes, range(-len(axes), 0)).reshape(counts.size, -1)
    middle = np.take_along_axis(np.sort(groups), np.maximum(counts.reshape(-1, 1) - 1, 0) // 2, 1)
    return np.where(counts > 0, middle.reshape(counts.shape), 0)


def _square_medians(values: Array, counted: Array) -> Iterator[Array]:
    """For each cell, the median in each 2x2 square that holds it, in any two axes.

    A cell that cancels in a bright region lies in a square of three large cells, even at the region's corner.
    A score beside boxes does not, because each of its squares holds another score.
    """
    for axes in combinations([axis for axis, size in enumerate(values.shape) if size > 1], 2):
        margins = [(1, 1) if axis in axes else (0, 0) for axis in range(values.ndim)]
        squares = [sliding_window_view(np.pad(array, margins), (2, 2), axes) for array in (values, counted)]
        medians = _medians(squares[0], squares[1], (values.ndim, values.ndim + 1))[..., 0, 0]
        for corner in product((0, -1), repeat=2):
            yield np.delete(np.delete(medians, corner[0], axes[0]), corner[1], axes[1])


def _local_medians(values: Array, counted: Array) -> Iterator[Array]:
    """For each cell, the median in the whole output, in each slice through it, in its row, and among its neighbours."""
    every = tuple(range(values.ndim))
    for axes in dict.fromkeys([every, *(every[:axis] + every[axis + 1 :] for axis in every), every[-1:]]):
        if axes:
            yield _medians(values, counted, axes)
    in_runs = (np.pad(array.ravel(), (0, -array.size % _RUN)).reshape(-1, _RUN) for array in (values, counted))
    yield _medians(next(in_runs), next(in_runs), (1,)).repeat(_RUN)[: values.size].reshape(values.shape)
    yield from _square_medians(values, counted)


def _default_atol(errors: Array, sizes: Array, ordered: Array, rtol: float, least: float) -> Array:
    if not ordered.size:
        return np.asarray(least)
    # For values that are spread evenly around zero, ten times the 5th percentile is the median.
    small = min(10 * ordered[ordered.size // 20], ordered[(ordered.size - 1) // 2])
    atol = np.asarray(max(rtol * small, least))
    ordinary = (sizes > 0) & (sizes <= ordered[-1])
    medians = zip(_local_medians(errors, ordinary), _local_medians(sizes, ordinary), strict=True)
    while (errors > atol + rtol * sizes).any() and (pair := next(medians, None)):
        error, size = pair
        atol = np.maximum(atol, np.minimum(_WORST_OVER_MEDIAN * error, rtol * size))
    return atol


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


def _float_mismatch(name: str, got: Array, expected: Array, tolerance: Tolerance, noise: float) -> str | None:
    ours, theirs = (np.atleast_1d(array).astype(np.float64) for array in (got, expected))
    # The expected value may be beyond the range of the result's type.
    overflows = np.isinf(ours) & (got == expected.astype(got.dtype))
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | overflows
    if same.all():
        return None
    errors = np.where(same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))
    sizes = np.where(np.isfinite(theirs), np.abs(theirs), 0)
    rtol, atol, ordered = tolerance.rtol, np.asarray(tolerance.atol), _ordinary_sizes(sizes)
    if tolerance.atol is None:
        noise = max(noise, _lost_digits(got, expected, ordered) * min(rtol / F32_RTOL, 1))
        share = _NARROW_RESOLUTION if tolerance.is_narrow else _RESOLUTION
        resolution = share * rtol * min(ordered.max(initial=0), _LARGEST_TERM)
        atol = _default_atol(errors, sizes, ordered, rtol, max(noise, resolution))
    if (excess := np.where(errors > atol + rtol * sizes, errors, 0)).any():
        worst_atol = np.broadcast_to(atol, sizes.shape).flat[excess.argmax()]
        return _worst_cell(name, got, expected, excess, f" by more than rtol {rtol:g} and atol {worst_atol:.3g}")
    beyond_noise = np.where(errors > noise, errors, 0)
    if tolerance.rms and (rms := _relative_rms(beyond_noise, sizes, ordered)) > tolerance.rms:
        return (
            f"{name}: the error's root mean square is {rms:.3g} of the expected values', "
            f"and {tolerance.precision} allows {tolerance.rms:.3g}"
        )
    return None


def mismatch(name: str, got: Array, expected: Array, tolerance: Tolerance, noise: float = 0) -> str | None:
    """Says how a result is wrong, or gives None. `noise` is rounding that the caller knows of: a least `atol`."""
    if got.shape != expected.shape:
        raise InputError(
            f"the expected {name} has the shape {list(expected.shape)}, and the output has {list(got.shape)}"
        )
    if expected.dtype.kind not in "biuf" and not is_float(expected):
        raise InputError(f"the expected {name} holds {expected.dtype}, and not numbers")
    with np.errstate(all="ignore"):
        if is_float(got):
            return _float_mismatch(name, got, expected, tolerance, noise)
        if not (wrong := np.asarray(got != expected)).any():
            return None
        gaps = np.fmax(np.abs(got.astype(np.float64) - expected.astype(np.float64)), 1)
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
    raise InputError("no expected value is finite, so nothing was compared; give other inputs")
