"""Random draws. Each call gets new ones, which follow from the setting `seed` and the node's own."""

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Builder, Value
from ocannlc.passes.frontend.compositions.draws import normal_draw, uniform_draw, unit_draw
from ocannlc.passes.frontend.compositions.ordering import SUMS
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.tensors import element_type


def _type_like(x: Value, dtype: int | None) -> DType:
    return x.dtype if dtype is None else element_type(dtype)


@operator("RandomUniform")
def uniform(
    *, builder: Builder, shape: list[int], dtype: int = 1, seed: float | None = None, low: float = 0, high: float = 1
) -> Value:
    return uniform_draw(builder, shape, element_type(dtype), seed, low, high)


@operator("RandomUniformLike")
def uniform_like(
    x: Value, *, dtype: int | None = None, seed: float | None = None, low: float = 0, high: float = 1
) -> Value:
    return uniform_draw(x.builder, x.shape, _type_like(x, dtype), seed, low, high)


@operator("RandomNormal")
def normal(
    *, builder: Builder, shape: list[int], dtype: int = 1, seed: float | None = None, mean: float = 0, scale: float = 1
) -> Value:
    return normal_draw(builder, shape, element_type(dtype), seed, mean, scale)


@operator("RandomNormalLike")
def normal_like(
    x: Value, *, dtype: int | None = None, seed: float | None = None, mean: float = 0, scale: float = 1
) -> Value:
    return normal_draw(x.builder, x.shape, _type_like(x, dtype), seed, mean, scale)


@operator("Bernoulli")
def bernoulli(chance: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    draw = unit_draw(chance.builder, chance.shape, seed, chance.dtype)
    return (draw < chance.cast(draw.dtype)).cast(_type_like(chance, dtype))


@operator("Multinomial")
def multinomial(logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    """A sample is the number of classes whose running total of weight its draw has reached."""
    builder, (batch, classes) = logits.builder, logits.of_rank(2).shape
    if classes == 0:
        raise ShapeError("it needs at least one class")
    weights = (logits - logits.reduce("max", [1])).apply("exp").cast(DType.F64)
    totals = SUMS.along(weights, 1).reshape([batch, 1, classes])
    draws = unit_draw(builder, [batch, sample_size, 1], seed, DType.F64) * totals.reduce("max", [2])
    return (totals <= draws).cast(element_type(dtype)).reduce("sum", [2], keep=False)
