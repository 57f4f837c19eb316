"""Elementwise operators and reductions."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from ocannlc.formats.dtypes import DType
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.functions import Reduction
from ocannlc.passes.frontend.onnx import integers
from ocannlc.passes.frontend.onnx.builder import Builder, Value
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.tensors import element_type

_DIRECT = {
    **{name: name.lower() for name in ("Abs", "Neg", "Exp", "Log", "Sqrt", "Tanh", "Erf", "Sigmoid", "Sin")},
    **{name: name.lower() for name in ("Cos", "Floor", "Ceil", "Round", "Relu", "Add", "Sub", "Mul", "Div", "Where")},
    **{f"{kind}{name}": name.lower() for kind in ("", "Bitwise") for name in ("And", "Or", "Xor", "Not")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


def _direct(function: str) -> Callable[..., Value]:
    return lambda builder, *operands: builder.pointwise(function, *operands)


def _variadic(function: str) -> Callable[..., Value]:
    return lambda builder, *operands: reduce(lambda a, b: a.apply(function, b), operands)


for _name, _function in _DIRECT.items():
    operator(_name)(_direct(_function))
for _name, _function in {"Max": "max", "Min": "min", "Sum": "add"}.items():
    operator(_name)(_variadic(_function))

operator("Greater")(lambda builder, a, b: b < a)
operator("GreaterOrEqual")(lambda builder, a, b: b <= a)
operator("Reciprocal")(lambda builder, x: 1 / x)
operator("IsNaN")(lambda builder, x: x.apply("ne", x))
operator("PRelu")(lambda builder, x, slope: (x <= 0).where(x * slope.within(x), x))
operator("Softsign")(lambda builder, x: x / (x.apply("abs") + 1))
operator("Mean")(lambda builder, *operands: reduce(Value.__add__, operands) / len(operands))


@operator("Cast")
def cast(builder: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The attributes beside `to` concern only 8-bit floats, which `element_type` refuses."""
    return x.cast(element_type(to))


@operator("CastLike")
def cast_like(builder: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.cast(like.dtype)


@operator("Pow")
def power(builder: Builder, base: Value, exponent: Value) -> Value:
    exponent = builder.frozen(exponent)
    return base.apply("pow", exponent.cast(base.dtype)) if base.dtype.is_float else integers.power(base, exponent)


@operator("Mod")
def mod(builder: Builder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = a.apply("rem", b)
    if fmod or not a.dtype.is_signed:
        return rest
    wrong_sign = rest.apply("ne", 0).apply("and", (rest < 0).apply("xor", b < 0))
    return wrong_sign.where(rest + b, rest)


@operator("Sign")
def sign(builder: Builder, x: Value) -> Value:
    return (x > 0).where(1, (x < 0).where(-1, x) if x.dtype.is_signed else x)


@operator("IsInf")
def is_inf(builder: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    low, high = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return x.apply("eq", low).apply("or", x.apply("eq", high))


@operator("Clip")
def clip(builder: Builder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


@operator("LeakyRelu")
def leaky_relu(builder: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return (x <= 0).where(x * alpha, x)


@operator("Elu")
def elu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    # The branch that is not taken must not overflow, or its zero gradient would become NaN.
    return (x <= 0).where(((x <= 0).where(x, 0).apply("exp") - 1) * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(builder: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return (x * alpha + beta).apply("min", 1).apply("max", 0)


@operator("HardSwish")
def hard_swish(builder: Builder, x: Value) -> Value:
    return x * hard_sigmoid(builder, x, alpha=1 / 6)


@operator("Gelu")
def gelu(builder: Builder, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative x.
        scale = 2 * math.sqrt(2 / math.pi)
        return x * (x * (x * x * (scale * 0.044715) + scale)).apply("sigmoid")
    if approximate != "none":
        raise UnsupportedError(f"approximate={approximate} is not supported")
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def _reducer(name: str, apply: Callable[[Value, Sequence[int], bool], Value]) -> None:
    """Registers a reduction, whose axes are an attribute in older opsets and an input in newer ones."""

    @operator(name)
    def convert(
        builder: Builder,
        x: Value,
        given: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = x.axes(axes if given is None else given.integers())
        return apply(x, chosen or range(0 if noop_with_empty_axes else x.rank), bool(keepdims))


def _plain(reduction: Reduction) -> Callable[[Value, Sequence[int], bool], Value]:
    return lambda x, axes, keep: x.reduce(reduction, axes, keep)


def _sum_in_floats(term: Callable[[Value], Value], function: str) -> Callable[[Value, Sequence[int], bool], Value]:
    def apply(x: Value, axes: Sequence[int], keep: bool) -> Value:
        terms = term(x if x.dtype.is_float else x.cast(DType.F64))
        return terms.reduce("sum", axes, keep).apply(function).cast(x.dtype)

    return apply


_reducer("ReduceSum", _plain("sum"))
_reducer("ReduceMax", _plain("max"))
_reducer("ReduceMin", _plain("min"))
_reducer("ReduceProd", _plain("prod"))
_reducer("ReduceMean", lambda x, axes, keep: (Value.mean if x.dtype.is_float else integers.mean)(x, axes, keep))
_reducer("ReduceL1", lambda x, axes, keep: x.apply("abs").reduce("sum", axes, keep))
_reducer("ReduceL2", _sum_in_floats(lambda x: x * x, "sqrt"))
_reducer("ReduceSumSquare", lambda x, axes, keep: (x * x).reduce("sum", axes, keep))
_reducer("ReduceLogSum", _sum_in_floats(lambda x: x, "log"))


def _arg_extreme(name: str, reduction: Reduction) -> None:
    @operator(name)
    def convert(builder: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = x.axis(axis)
        # A NaN is the extreme wherever it occurs, as in NumPy.
        attains = x.apply("eq", x.reduce(reduction, [axis])).apply("or", x.apply("ne", x))
        positions = builder.iota(x.shape[axis]).reshape([x.shape[axis], *[1] * (x.rank - axis - 1)])
        if select_last_index:
            return attains.where(positions, 0).reduce("max", [axis], bool(keepdims))
        return attains.where(positions, DType.I64.highest).reduce("min", [axis], bool(keepdims))


_arg_extreme("ArgMax", "max")
_arg_extreme("ArgMin", "min")
