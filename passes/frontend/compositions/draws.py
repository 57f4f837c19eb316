"""Random draws of given laws."""

import math
from collections.abc import Sequence

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size
from ocannlc.passes.frontend.building.builder import Builder, Value


def unit_draw(builder: Builder, shape: Sequence[Size], seed: float | None, dtype: DType) -> Value:
    """Uniform in [0, 1), in the type that results of `dtype` are computed in."""
    if not dtype.is_float:
        raise InputError(f"its draws must be floats, not {dtype}")
    return builder.random(builder.scalar(0, DType.F32).expand(shape), seed=seed).cast(dtype.widened)


def uniform_draw(
    builder: Builder, shape: Sequence[Size], dtype: DType, seed: float | None, low: float, high: float
) -> Value:
    return (unit_draw(builder, shape, seed, dtype) * (high - low) + low).cast(dtype)


def normal_draw(
    builder: Builder, shape: Sequence[Size], dtype: DType, seed: float | None, mean: float, scale: float
) -> Value:
    """The Box-Muller transform."""
    pair = unit_draw(builder, [2, *shape], seed, dtype)
    radius, angle = ((1 - pair.row(0)).apply("log") * -2).apply("sqrt"), pair.row(1) * math.tau
    return (radius * angle.apply("cos") * scale + mean).cast(dtype)
