"""Conversions."""

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.short_integers import marked, wrapped
from ocannlc.passes.frontend.onnx.tensors import SHORT_INTEGERS, element_type


def converted(x: Value, dtype: DType, bits: int | None, *, saturate: int) -> Value:
    if bits:
        return marked(wrapped(x.cast(DType.I64).cast(dtype), bits), bits)
    if dtype.is_float and dtype.size == 1 and saturate:
        x = x.cast(DType.F32).clamped(-dtype.encoding.largest, dtype.encoding.largest)
    return x.view(x.shape, loops("i", x.rank)) if x in x.builder.bits and x.dtype is dtype else x.cast(dtype)


# `round_mode` concerns only a type that `element_type` refuses.
@operator("Cast", ignoring=["round_mode"])
def cast(x: Value, *, to: int, saturate: int = 1) -> Value:
    return converted(x, element_type(to), SHORT_INTEGERS.get(to), saturate=saturate)


@operator("CastLike", ignoring=["round_mode"])
def cast_like(x: Value, like: Value, *, saturate: int = 1) -> Value:
    return converted(x, like.dtype, like.builder.bits.get(like), saturate=saturate)
