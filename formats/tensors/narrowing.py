"""Between a weight's values and the cells that hold them, which may be narrower, and scaled."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.tensors.arrays import conform
from ocannlc.formats.tensors.grouping import encoded
from ocannlc.formats.tensors.weights import Array, values_of

_LEAST_F32_EXPONENT = -126


def _scale_for(values: Array, dtype: DType) -> float:
    """The least power of two that brings every value into range. Scaling by it is exact, either way."""
    largest = float(np.max(np.abs(values), where=np.isfinite(values), initial=0))
    fraction, exponent = math.frexp(largest / dtype.encoding.largest)
    return math.ldexp(1, max(exponent - (fraction == 0.5), _LEAST_F32_EXPONENT))


def _underflow(values: Array, cells: Array, dtype: DType) -> str | None:
    """Why the values are too small for these cells. A few that vanish beside larger ones are ordinary rounding."""
    # By their bits, less the sign, because NumPy compares narrow floats slowly.
    sizes = cells.view(f"u{cells.itemsize}") << 1
    kept = np.count_nonzero(sizes)
    if 2 * kept < cells.size and 2 * kept < (given := np.count_nonzero(values)):
        return f"{given - kept} of its {given} nonzero values are too small for {dtype}, and would be zero"
    digits_left = int(sizes.max(initial=0) >> 1).bit_length()
    if 2 * digits_left <= dtype.encoding.fraction_bits and (cells != values).any():
        return f"its largest value is {np.abs(values).max():g}, so {dtype} would lose most of its digits"
    return None


def is_too_small_for(weight: Weight, dtype: DType) -> bool:
    values = values_of(weight)
    with np.errstate(all="ignore"):
        return _underflow(values, values.astype(dtype.numpy), dtype) is not None


def cells_for(weight: Weight, given: ArrayLike, weights: Mapping[Ref, Weight]) -> list[tuple[Weight, Array]]:
    """What to store so that the weight has these values: its cells, and its scale if it has one."""
    name = weight.name or weight.tensor
    remedy = f"; --set precision.weights={name}=f32 keeps it as it is" if weight.name else ""
    if weight.grouping and weight.scale:
        values = conform(given, DType.F32, weight.values_shape, f"the weight {name}")
        if not np.isfinite(values).all():
            raise InputError(f"the weight {name} is not finite, so it cannot be stored as integers{remedy}")
        return list(zip((weight, weights[weight.scale]), encoded(values, weight.grouping), strict=True))
    if not (weight.dtype.is_narrow and (weight.given_as or weight.scale)):
        return [(weight, conform(given, weight.dtype, weight.shape, f"the weight {name}"))]
    values = conform(given, DType.F32, weight.shape, f"the weight {name}")
    scale = np.array(_scale_for(values, weight.dtype) if weight.scale else 1, np.float32)
    with np.errstate(all="ignore"):
        cells = np.asarray(values / scale if weight.scale else values).astype(weight.dtype.numpy)
        suspects = ~np.isfinite(cells)
    before, after = values[suspects], cells[suspects].astype(np.float32)
    if (lost := before[(before != after) & ~np.isnan(before)]).size:
        raise InputError(f"the weight {name} holds {lost[0]:g}, which overflows {weight.dtype}{remedy}")
    if problem := _underflow(values, cells, weight.dtype):
        raise InputError(f"the weight {name}: {problem}{remedy}")
    return [(weight, cells), *([(weights[weight.scale], scale)] if weight.scale else [])]


def initial_cells(weights: Sequence[Weight]) -> Iterator[tuple[Weight, Array]]:
    """Every weight's, one weight at a time."""
    by_tensor, scales = {weight.tensor: weight for weight in weights}, {weight.scale for weight in weights}
    for weight in weights:
        if weight.tensor not in scales:
            yield from cells_for(weight, values_of(weight), by_tensor)
