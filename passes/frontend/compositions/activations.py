"""Activation functions."""

import math

from ocannlc.passes.frontend.building.builder import Value, require_choice
from ocannlc.passes.frontend.compositions.elementary import expm1

# The coefficients of the polynomial in GELU's tanh form, doubled.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def softsign(x: Value) -> Value:
    return x / (x.apply("abs") + 1)


def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return (x <= 0).where(x * alpha, x)


def elu(x: Value, *, alpha: float = 1.0) -> Value:
    # The branch that is not taken must not overflow, or its zero gradient would become NaN.
    return (x <= 0).where(expm1((x <= 0).where(x, 0)) * alpha, x)


def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return (x * alpha + beta).clamped(0, 1)


def gelu(x: Value, *, approximate: str = "none") -> Value:
    require_choice("approximate", approximate, "none", "tanh")
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative x.
        return x * (x * (x * x * _CUBIC + _LINEAR)).apply("sigmoid")
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def gelu_slope(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        gate = (x * (x * x * _CUBIC + _LINEAR)).apply("sigmoid")
        return gate + x * gate * (1 - gate) * (x * x * (3 * _CUBIC) + _LINEAR)
    density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(math.tau))
    return ((x * math.sqrt(0.5)).apply("erf") + 1) * 0.5 + x * density


def softplus(x: Value) -> Value:
    return (x > 0).where(x, 0) + (x > 0).where(-x, x).apply("exp").apply("log1p")
