"""Scaled dot-product attention, and its gradient."""

import math
from functools import partial

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.adjoints import pulled_back
from ocannlc.passes.frontend.compositions.attention import attention_scores, grouped_matmul
from ocannlc.passes.frontend.compositions.layers import dropped
from ocannlc.passes.frontend.torch.registry import Call, Operand, operator


def _products(call: Call, query: Value, key: Value, scale: Operand | None) -> Value:
    return attention_scores(query, key, None if scale is None else call.operand(scale))


def _masked(scores: Value, mask: Value | None, is_causal: bool) -> Value:
    builder, (queries, keys) = scores.builder, scores.shape[-2:]
    hidden = builder.scalar(-math.inf, scores.dtype)
    if mask:
        scores += mask.where(0, hidden) if mask.dtype is DType.BOOL else mask.cast(scores.dtype)
    return scores + (builder.iota(keys) <= builder.iota(queries).along(0, 2)).where(0, hidden) if is_causal else scores


def _softmax(scores: Value, may_hide_a_row: bool) -> tuple[Value, Value]:
    """The softmax, and the logarithm of its divisor. A query that may see no key gets zeros."""
    peak = scores.reduce("max", [scores.rank - 1]).apply("detach")
    peak = peak.apply("eq", -math.inf).where(0, peak) if may_hide_a_row else peak
    powers = (scores - peak).apply("exp")
    total = powers.reduce("sum", [scores.rank - 1])
    total = total.apply("eq", 0).where(1, total) if may_hide_a_row else total
    return powers * (1 / total), peak + total.apply("log")


@operator("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    rate: Operand,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Operand | None,
) -> list[Value]:
    scores = _masked(_products(call, query, key, scale), attn_mask, is_causal)
    weights, log_total = _softmax(scores, may_hide_a_row=attn_mask is not None)
    weights = weights if rate == 0 else dropped(weights, call.operand(rate))[0]
    return [grouped_matmul(weights, value), log_total]


@operator("scaled_dot_product_attention")
def _attention_as_called(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    rate: Operand,
    is_causal: bool,
    *,
    scale: Operand | None,
) -> Value:
    return _attention(call, query, key, value, rate, is_causal, attn_mask=mask, scale=scale)[0]


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    call: Call,
    gradient: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    log_total: Value,
    rate: Operand,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Operand | None,
) -> list[Value]:
    """The scores are computed again, so the forward pass keeps nothing that is quadratic in the length."""
    products = partial(_products, call, scale=scale)
    weights = (_masked(products(query, key), attn_mask, is_causal) - log_total.along(0, 4)).apply("exp")
    of_weights, of_value = pulled_back(grouped_matmul, gradient, weights, value)
    of_products = weights * (of_weights - (gradient * result).reduce("sum", [3]))
    return [*pulled_back(products, of_products, query, key), of_value]
