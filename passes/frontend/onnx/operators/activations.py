"""Activation functions."""

from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.activations import elu, gelu, hard_sigmoid, leaky_relu, softplus, softsign
from ocannlc.passes.frontend.compositions.elementary import expm1
from ocannlc.passes.frontend.onnx.registry import operator

operator("PRelu")(lambda x, slope: (x <= 0).where(x * slope.within(x), x))
operator("Softsign")(softsign)
operator("LeakyRelu")(leaky_relu)
operator("Elu")(elu)
operator("HardSigmoid")(hard_sigmoid)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


operator("Gelu")(gelu)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return (x <= 0).where(expm1((x <= 0).where(x, 0) / alpha) * alpha, x)


operator("Softplus")(softplus)


operator("Mish")(lambda x: x * softplus(x).apply("tanh"))
