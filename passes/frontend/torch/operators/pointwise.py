"""Arithmetic, comparisons and activations. Operands are promoted to the result's type."""

import math
from collections.abc import Callable

import torch

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions import activations, arithmetic, elementary
from ocannlc.passes.frontend.compositions.kinks import bounded, with_slopes
from ocannlc.passes.frontend.torch.registry import Call, Operand, example_of, operator
from ocannlc.passes.frontend.torch.tensors import element_type


def _promoted(function: Callable[..., Value], call: Call, *operands: Operand) -> Value:
    return function(*map(call.operand, operands))


def _primitive(function: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(function, *others)


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype.is_float else x


def _truncated(x: Value) -> Value:
    return (x < 0).where(x.apply("ceil"), x.apply("floor"))


def _sign_bit(x: Value) -> Value:
    if not x.dtype.is_float:
        return x < 0
    bits = graph.Pointwise("bitcast", (x.tensor.ref,))
    return x.builder.add(bits, DType.I64 if x.dtype is DType.F64 else DType.I32, x.shape) < 0


def _with_sign_of(x: Value, other: Value) -> Value:
    return _sign_bit(x).apply("xor", _sign_bit(other)).where(-x, x)


def _angle(y: Value, x: Value) -> Value:
    """At zeros and at infinities, the quotient alone would be NaN."""
    rise, run = y.apply("abs"), x.apply("abs")
    is_diagonal = rise.apply("eq", run)
    acute = elementary.atan(is_diagonal.where(1, rise) / is_diagonal.where(1, run))
    acute = rise.apply("eq", 0).apply("and", run.apply("eq", run)).where(0, acute)
    angle, square = _with_sign_of(_sign_bit(x).where(math.pi - acute, acute), y), x * x + y * y
    inverse = square.apply("eq", 0).where(0, 1 / square)
    return with_slopes(angle, (y, x * inverse), (x, -y * inverse))


def _hypotenuse(a: Value, b: Value) -> Value:
    a, b = a.apply("abs"), b.apply("abs")
    longer, shorter = a.apply("max", b), a.apply("min", b)
    ratio = shorter / longer.apply("eq", 0).where(1, longer)
    is_infinite = a.apply("eq", math.inf).apply("or", b.apply("eq", math.inf))
    return is_infinite.where(math.inf, longer * (ratio * ratio + 1).apply("sqrt"))


def _floor_quotient(a: Value, b: Value) -> Value:
    """A float's is found from the remainder, because the plain quotient may round up to a whole number."""
    rest = a.apply("rem", b)
    is_rounded_up = rest.apply("ne", 0).apply("and", (rest < 0).apply("xor", b < 0)).cast(a.dtype)
    if not a.dtype.is_float:
        return arithmetic.divided("div", a, b) - is_rounded_up
    return b.apply("eq", 0).where(a / b, ((a - rest) / b).apply("round") - is_rounded_up)


def _sinc(x: Value) -> Value:
    angle = x.apply("eq", 0).where(1, x) * math.pi
    return x.apply("eq", 0).where(1, angle.apply("sin") / angle)


def _ignoring_nan(function: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.apply("ne", a).where(b, b.apply("ne", b).where(a, a.apply(function, b)))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in ("abs", "neg", "exp", "log", "log1p", "sqrt", "tanh", "erf", "sigmoid")},
    **{name: _primitive(name) for name in ("sin", "cos", "relu")},
    **{f"{name}.default": _rounding(_primitive(name)) for name in ("floor", "ceil", "round")},
    **{f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor", "not")},
    **{name: getattr(elementary, name) for name in ("expm1", "tan", "sinh", "cosh", "asin", "acos", "atan")},
    **{name: getattr(elementary, name) for name in ("asinh", "acosh", "atanh")},
    "maximum": _primitive("max"),
    "minimum": _primitive("min"),
    "fmax": _ignoring_nan("max"),
    "fmin": _ignoring_nan("min"),
    "prims.round": _primitive("round"),
    "mul prims.mul": lambda a, b: a.apply("and" if a.dtype is DType.BOOL else "mul", b),
    "prims.fma": lambda a, b, c: a * b + c,
    "sinc": _sinc,
    "div.Tensor div.Scalar true_divide": _primitive("div"),
    "floor_divide": _floor_quotient,
    "remainder": arithmetic.mod,
    "fmod": lambda a, b: arithmetic.mod(a, b, fmod=1),
    "pow": arithmetic.power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "exp2": lambda x: x.builder.scalar(2, x.dtype).apply("pow", x),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "trunc": _rounding(_truncated),
    "sign sgn": lambda x: ((x > 0).cast(DType.I8) - (x < 0).cast(DType.I8)).cast(x.dtype),
    "copysign": _with_sign_of,
    "atan2": _angle,
    "hypot": _hypotenuse,
    "bitwise_left_shift __lshift__": lambda x, by: arithmetic.bit_shift(x, by, direction="LEFT"),
    "bitwise_right_shift __rshift__": lambda x, by: arithmetic.bit_shift(x, by, direction="RIGHT"),
}
for _names, _function in _FUNCTIONS.items():
    operator(_names, _function)(_promoted)

operator("isnan")(lambda call, x: x.apply("ne", x))
operator("isinf")(lambda call, x: x.apply("abs").apply("eq", math.inf) if x.dtype.is_float else call.filled(False))
operator("signbit")(lambda call, x: _sign_bit(x))
operator("where.self")(lambda call, condition, a, b: condition.cast(DType.BOOL).where(call.operand(a), call.operand(b)))
for _name in ("and", "or", "xor", "not"):
    operator(f"logical_{_name}", _primitive(_name))(_promoted)


@operator("add", "add")
@operator("sub", "sub")
def _sum(function: str, call: Call, a: Operand, b: Operand, factor: Operand = 1, *, alpha: Operand = 1) -> Value:
    """With a number as its second operand, `alpha` is no keyword."""
    first, second = call.operand(a), call.operand(b)
    is_bool, alpha = call.dtype is DType.BOOL, alpha if factor == 1 else factor
    second = second if alpha == 1 else second.apply("and" if is_bool else "mul", call.operand(alpha))
    return first.apply("or" if is_bool else function, second)


@operator("div.Tensor_mode div.Scalar_mode")
def _quotient(call: Call, a: Operand, b: Operand, *, rounding_mode: str | None) -> Value:
    a, b = call.operand(a), call.operand(b)
    if rounding_mode == "floor":
        return _floor_quotient(a, b)
    quotient = arithmetic.divided("div", a, b)
    return _truncated(quotient) if rounding_mode and a.dtype.is_float else quotient


@operator("eq", "eq", False)
@operator("ne", "ne", False)
@operator("lt", "lt", False)
@operator("le", "le", False)
@operator("gt", "lt", True)
@operator("ge", "le", True)
def _comparison(function: str, is_reversed: bool, call: Call, a: Operand, b: Operand) -> Value:
    numbers = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    dtype = element_type(torch.result_type(*(numbers.get(type(x), x) for x in example_of(call.node.args))))
    if dtype.is_integer and isinstance(b, int) and not dtype.lowest <= b <= dtype.highest:
        raise UnsupportedError(f"{b} is no value of {dtype}")
    first, second = (call.operand(x, dtype).cast(dtype.widened) for x in (a, b))
    return second.apply(function, first) if is_reversed else first.apply(function, second)


@operator("clamp", True)
@operator("hardtanh", False)
def _clamp(passes_at_bound: bool, call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = form = call.operand(x)
    for function, bound in (("max", low), ("min", high)):
        if bound is not None:
            x = x.apply(function, limit := call.operand(bound))
            form = bounded(form, function, limit, passes_at_bound=passes_at_bound)
    return x.for_grad(lambda _: form)


operator("clamp_min")(lambda call, x, low: _clamp(True, call, x, low, None))
operator("clamp_max")(lambda call, x, high: _clamp(True, call, x, None, high))


@operator("gelu")
def _gelu(call: Call, x: Value, *, approximate: str) -> Value:
    return activations.gelu(x, approximate=approximate)


@operator("gelu_backward")
def _gelu_backward(call: Call, gradient: Value, x: Value, *, approximate: str) -> Value:
    return gradient * activations.gelu_slope(x, approximate=approximate)
