"""16-bit floats are only stored: a node computes in f32, and rounds its results to their ONNX types."""

from collections.abc import Callable, Sequence

from ocannlc.formats.dtypes import DType
from ocannlc.passes.frontend.onnx.builder import Value

# These say the type of their result themselves.
_CONVERSIONS = ("Cast", "CastLike", "BitCast", "EyeLike", "Identity")
# operator: its float outputs that do not have the type of its first 16-bit input
_WIDE_OUTPUTS = {"LayerNormalization": (1, 2), "DynamicQuantizeLinear": (1,)}
# operator: the input whose type its results have, where a later one may be 16-bit while that is not
_TYPED_BY = {"Pow": 0, "BatchNormalization": 0, "RMSNormalization": 1}


def in_f32(
    operator: str, inputs: Sequence[Value | None], convert: Callable[[Sequence[Value | None]], Sequence[Value]]
) -> Sequence[Value]:
    narrow = next((value.dtype for value in inputs if value and value.dtype.is_narrow), None)
    if narrow is None or operator in _CONVERSIONS:
        return convert(inputs)
    results = convert([value.cast(DType.F32) if value and value.dtype.is_narrow else value for value in inputs])
    if operator in _TYPED_BY and (first := inputs[_TYPED_BY[operator]]):
        narrow = first.dtype
    wide = _WIDE_OUTPUTS.get(operator, ())
    return [r.cast(narrow) if r.dtype is DType.F32 and n not in wide else r for n, r in enumerate(results)]
