"""Dropout and random draws. They have PyTorch's laws, and not its bits."""

from functools import partial

import torch

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.draws import normal_draw, unit_draw
from ocannlc.passes.frontend.compositions.layers import dropped
from ocannlc.passes.frontend.torch.registry import OPERATORS, Call, Operand, operator
from ocannlc.passes.frontend.torch.tensors import element_type

_library = torch.library.Library("ocannlc", "DEF")
_library.define("unless_evaluating(Tensor usual, Tensor evaluated) -> Tensor")
_library.impl("unless_evaluating", lambda usual, evaluated: usual.clone(), "CompositeExplicitAutograd")
unless_evaluating = torch.ops.ocannlc.unless_evaluating.default
OPERATORS[unless_evaluating] = partial(lambda call, usual, evaluated: usual.apply("unless_evaluating", evaluated))


@operator("native_dropout")
def _dropout(call: Call, x: Value, rate: Operand, training: bool | None) -> list[Value]:
    return [x, call.filled(1)] if training is False else dropped(x, call.operand(rate))


@operator("rand.default rand_like.default")
def _unit(call: Call, *_: object) -> Value:
    """It is cut to the result's precision, where rounding could give 1."""
    draw, dtype = unit_draw(call.builder, call.shape, None, call.dtype), element_type(call.example.dtype)
    steps = 2 << dtype.encoding.fraction_bits if dtype.is_narrow else 0
    return (draw * steps).apply("floor") / steps if steps else draw


@operator("randn.default randn_like.default")
def _normal(call: Call, *_: object) -> Value:
    return normal_draw(call.builder, call.shape, call.dtype, None, 0, 1)


@operator("uniform.default")
def _uniform(call: Call, _: Value, low: Operand, high: Operand) -> Value:
    return _unit(call) * (call.operand(high) - call.operand(low)) + call.operand(low)


@operator("normal_functional")
def _scaled_normal(call: Call, _: Value, mean: Operand, deviation: Operand) -> Value:
    return _normal(call) * call.operand(deviation) + call.operand(mean)


@operator("bernoulli.default bernoulli.p bernoulli.Tensor")
def _bernoulli(call: Call, x: Value, chance: Operand | None = None) -> Value:
    return unit_draw(call.builder, call.shape, None, DType.F32) < call.operand(
        x if chance is None else chance, DType.F32
    )
