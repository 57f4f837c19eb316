"""Decompositions of the fused layers that `torch.nn` calls in inference. PyTorch has none for them."""

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from ocannlc.passes.frontend.torch.registry import aten

_KEY_PADDING = 1


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """Any cell of the mask that is not zero hides its key."""
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    query, key, value = (F.linear(*part).unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _KEY_PADDING and mask.ndim == 2 else mask
        scores = scores.masked_fill(mask.to(torch.bool), -math.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average else weights) if need_weights else None


def _encoder_layer(x: Any, width: int, heads: int, *operands: Any) -> Any:
    projections, (uses_gelu, norm_first, epsilon) = operands[:4], operands[4:7]
    first_norm, second_norm, up, down = (operands[n : n + 2] for n in range(7, 15, 2))
    mask, mask_type, *_ = *operands[15:], None, None

    def attend(h: Any) -> Any:
        weight, bias, out_weight, out_bias = projections
        return _attention(h, h, h, width, heads, weight, bias, out_weight, out_bias, mask, False, False, mask_type)[0]

    def feed_forward(h: Any) -> Any:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(h, *up)), *down)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        normed = partial(F.layer_norm, normalized_shape=[width], weight=scale, bias=shift, eps=epsilon)
        x = x + block(normed(x)) if norm_first else normed(x + block(x))
    return x


FAST_PATHS = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
