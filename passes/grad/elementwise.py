"""The derivative of each scalar function."""

import math
from collections.abc import Callable

from ocannlc.passes.common.values import Value

Rule = Callable[..., Value | tuple[Value, Value]]
"""From the result's gradient `g`, the result `y` and the operands, to one operand's share. A pair is a product."""


def _if_above(g: Value, first: Value, second: Value) -> Value:
    """A tie gives each operand half, as in PyTorch."""
    return (first < second).where(g.builder.constant(0, g.dtype), first.apply("eq", second).where(g * 0.5, g))


def through_relu(g: Value, y: Value) -> Value:
    """From the result, which the next layer keeps anyway."""
    return y.apply("le", 0).where(0, g)


def _by_base(g: Value, y: Value, base: Value, exponent: Value) -> Value:
    if (known := g.builder.known(exponent)) is not None:
        return g * (base.apply("pow", known - 1) * known if known not in (0, 1) else known)
    return exponent.apply("eq", 0).where(0, g * exponent * base.apply("pow", exponent - 1))


def _by_exponent(g: Value, y: Value, base: Value, exponent: Value) -> Value:
    flat = base.apply("eq", 0).apply("and", (exponent < 0).apply("not"))
    return flat.where(0, g * y * base.apply("log"))


# function: a rule for each operand, or None where no gradient flows
RULES: dict[str, tuple[Rule | None, ...]] = {
    "exp": (lambda g, y, x: g * y,),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "erf": (lambda g, y, x: g * ((-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))),),
    "sigmoid": (lambda g, y, x: g * (y * (1 - y)),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -(g * x.apply("sin")),),
    # Not 0/0 where a norm of 0 is clamped or masked out.
    "sqrt": (lambda g, y, x: g.apply("eq", 0).where(0, g / (y * 2)),),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: (x > 0).where(g, (x < 0).where(-g, 0)),),
    "relu": (lambda g, y, x: through_relu(g, y),),
    "bitcast": (None,),
    "cast": (lambda g, y, x: g.cast(x.dtype.widened),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: (g, b), lambda g, y, a, b: (g, a)),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: (-(g / b), y)),
    "rem": (lambda g, y, a, b: g, lambda g, y, a, b: (g, ((y - a) / b).apply("round"))),
    "pow": (_by_base, _by_exponent),
    "max": (lambda g, y, a, b: _if_above(g, a, b), lambda g, y, a, b: _if_above(g, b, a)),
    "min": (lambda g, y, a, b: _if_above(g, b, a), lambda g, y, a, b: _if_above(g, a, b)),
    "where": (None, lambda g, y, c, a, b: c.where(g, 0), lambda g, y, c, a, b: c.where(0, g)),
    "second": (None, lambda g, y, a, b: g),
    "unless_evaluating": (lambda g, y, a, b: g, None),
    **dict.fromkeys(("scale_up", "scale_down"), (lambda g, y, x: g,)),
    **dict.fromkeys(("floor", "ceil", "round", "detach"), (None,)),
}
