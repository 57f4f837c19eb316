"""Activation functions."""

import math

from ocannlc.passes.frontend.onnx.builder import Value
from ocannlc.passes.frontend.onnx.operators.elementary import expm1
from ocannlc.passes.frontend.onnx.registry import operator, require_choice

operator("PRelu")(lambda x, slope: (x <= 0).where(x * slope.within(x), x))
operator("Softsign")(lambda x: x / (x.apply("abs") + 1))


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return (x <= 0).where(x * alpha, x)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    # The branch that is not taken must not overflow, or its zero gradient would become NaN.
    return (x <= 0).where(expm1((x <= 0).where(x, 0)) * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return (x * alpha + beta).clamped(0, 1)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    require_choice("approximate", approximate, "none", "tanh")
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative x.
        scale = 2 * math.sqrt(2 / math.pi)
        return x * (x * (x * x * (scale * 0.044715) + scale)).apply("sigmoid")
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return (x <= 0).where(expm1((x <= 0).where(x, 0) / alpha) * alpha, x)


@operator("Softplus")
def softplus(x: Value) -> Value:
    return (x > 0).where(x, 0) + (x > 0).where(-x, x).apply("exp").apply("log1p")


operator("Mish")(lambda x: x * softplus(x).apply("tanh"))
