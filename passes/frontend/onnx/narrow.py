"""Narrow floats are only stored: nodes compute in f32, and pass that on. A result is rounded where it leaves them."""

from collections.abc import Callable, Sequence

import onnx

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.onnx.containers import AnyValue

# These see to the types of their results themselves.
CONVERSIONS = (
    *("Cast", "CastLike", "EyeLike", "Identity", "QuantizeLinear", "DequantizeLinear"),
    *("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear", "com.microsoft.GatherBlockQuantized"),
    *("Bernoulli", "RandomNormalLike", "RandomUniformLike", "MelWeightMatrix", "BitCast"),
    *("Scan", "Loop", "LinearAttention"),
    *("SequenceConstruct", "SequenceInsert", "SplitToSequence"),
    *("Optional", "OptionalHasElement", "OptionalGetElement"),
)
# These read rounded values. Otherwise a tensor would differ from its copy through a Cast, and an overflow would hide.
_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsInf")
# operator: for each output, the input whose type it has, or None for f32. Otherwise that is the first 16-bit input.
_TYPED_BY: dict[str, tuple[int | None, ...]] = {
    **dict.fromkeys(("Pow", "Resize", "GridSample"), (0,)),
    "Attention": (0, 0, 2, 0),
    "BatchNormalization": (0, 3, 4, 0, 0),
    "LayerNormalization": (0, None, None),
    "OneHot": (2,),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1, None),
    "com.microsoft.SkipLayerNormalization": (0, None, None, 0),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, None, None, 0),
}


def _widened(value: Value, operator: str) -> Value:
    unrounded = None if operator in _TESTS else value.builder.unrounded.get(value)
    return unrounded or value.cast(DType.F32)


def _rounded(value: Value, dtype: DType) -> Value:
    value.builder.unrounded[result := value.cast(dtype)] = value
    return result


def in_f32(
    node: onnx.NodeProto,
    inputs: Sequence[Value | None],
    convert: Callable[[Sequence[Value | None]], Sequence[AnyValue]],
) -> Sequence[AnyValue]:
    operator = node.op_type
    narrow = next((value.dtype for value in inputs if value and value.dtype.is_narrow), None)
    if narrow is None or operator in CONVERSIONS:
        return convert(inputs)
    results = convert([_widened(value, operator) if value and value.dtype.is_narrow else value for value in inputs])
    types = [narrow] * len(results)
    if operator in _TYPED_BY:
        types = [DType.F32 if n is None or (like := inputs[n]) is None else like.dtype for n in _TYPED_BY[operator]]
    typed = zip(results, types, strict=False)
    return [_rounded(r, dtype) if isinstance(r, Value) and r.dtype is DType.F32 else r for r, dtype in typed]
