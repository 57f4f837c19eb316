"""Elementary functions."""

from ocannlc.passes.frontend.compositions.elementary import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    cosh,
    expm1,
    sinh,
    tan,
)
from ocannlc.passes.frontend.onnx.registry import operator

operator("Expm1")(expm1)
operator("Tan")(tan)
operator("Sinh")(sinh)
operator("Cosh")(cosh)
operator("Asinh")(asinh)
operator("Acosh")(acosh)
operator("Atanh")(atanh)
operator("Atan")(atan)
operator("Asin")(asin)
operator("Acos")(acos)
