"""Random draws. Each call gets new ones, which follow from the setting `seed` and the node's own."""

import math
from collections.abc import Sequence

from ocannlc.formats.errors import InputError, ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size
from ocannlc.passes.frontend.onnx.builder import Builder, Value
from ocannlc.passes.frontend.onnx.registry import converter_for, operator
from ocannlc.passes.frontend.onnx.tensors import element_type


def _unit_draw(builder: Builder, shape: Sequence[Size], seed: float | None, dtype: DType) -> Value:
    """Uniform in [0, 1), in the type that results of `dtype` are computed in."""
    if not dtype.is_float:
        raise InputError(f"its draws must be floats, not {dtype}")
    return builder.random(builder.scalar(0, DType.F32).expand(shape), seed=seed).cast(dtype.widened)


def _uniform(
    builder: Builder, shape: Sequence[Size], dtype: DType, seed: float | None, low: float, high: float
) -> Value:
    return (_unit_draw(builder, shape, seed, dtype) * (high - low) + low).cast(dtype)


def _normal(
    builder: Builder, shape: Sequence[Size], dtype: DType, seed: float | None, mean: float, scale: float
) -> Value:
    """The Box-Muller transform."""
    pair = _unit_draw(builder, [2, *shape], seed, dtype)
    radius, angle = ((1 - pair.row(0)).apply("log") * -2).apply("sqrt"), pair.row(1) * math.tau
    return (radius * angle.apply("cos") * scale + mean).cast(dtype)


def _type_like(x: Value, dtype: int | None) -> DType:
    return x.dtype if dtype is None else element_type(dtype)


@operator("RandomUniform")
def uniform(
    *, builder: Builder, shape: list[int], dtype: int = 1, seed: float | None = None, low: float = 0, high: float = 1
) -> Value:
    return _uniform(builder, shape, element_type(dtype), seed, low, high)


@operator("RandomUniformLike")
def uniform_like(
    x: Value, *, dtype: int | None = None, seed: float | None = None, low: float = 0, high: float = 1
) -> Value:
    return _uniform(x.builder, x.shape, _type_like(x, dtype), seed, low, high)


@operator("RandomNormal")
def normal(
    *, builder: Builder, shape: list[int], dtype: int = 1, seed: float | None = None, mean: float = 0, scale: float = 1
) -> Value:
    return _normal(builder, shape, element_type(dtype), seed, mean, scale)


@operator("RandomNormalLike")
def normal_like(
    x: Value, *, dtype: int | None = None, seed: float | None = None, mean: float = 0, scale: float = 1
) -> Value:
    return _normal(x.builder, x.shape, _type_like(x, dtype), seed, mean, scale)


@operator("Bernoulli")
def bernoulli(chance: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    draw = _unit_draw(chance.builder, chance.shape, seed, chance.dtype)
    return (draw < chance.cast(draw.dtype)).cast(_type_like(chance, dtype))


@operator("Multinomial")
def multinomial(logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    """A sample is the number of classes whose running total of weight its draw has reached."""
    builder, (batch, classes) = logits.builder, logits.of_rank(2).shape
    if classes == 0:
        raise ShapeError("it needs at least one class")
    weights = (logits - logits.reduce("max", [1])).apply("exp").cast(DType.F64)
    totals: Value = converter_for("CumSum", 14)(weights, builder.scalar(1, DType.I64))
    totals = totals.reshape([batch, 1, classes])
    draws = _unit_draw(builder, [batch, sample_size, 1], seed, DType.F64) * totals.reduce("max", [2])
    return (totals <= draws).cast(element_type(dtype)).reduce("sum", [2], keep=False)
