"""Transformer blocks. The original ones are post-norm: `layer_norm(x + f(x))`."""

from collections.abc import Callable

import ocannlc as oc
from ocannlc.nn.attention import cross_attention, multi_head_attention
from ocannlc.nn.basic import gelu, linear, linear_like
from ocannlc.nn.caching import KeyValueCache
from ocannlc.nn.normalisation import layer_norm

Activation = Callable[[oc.Tensor], oc.Tensor]


def feed_forward(x: oc.Tensor, name: str, hidden: int, activation: Activation = oc.relu) -> oc.Tensor:
    return linear_like(activation(linear(x, f"{name}.up", hidden)), f"{name}.down", x)


def transformer_encoder_block(
    x: oc.Tensor,
    name: str,
    heads: int,
    head_size: int,
    hidden: int,
    *,
    mask: oc.Tensor | None = None,
    causal: bool = False,
) -> oc.Tensor:
    attended = multi_head_attention(x, f"{name}.attention", heads, head_size, mask=mask, causal=causal)
    x = layer_norm(x + attended, f"{name}.norm1")
    return layer_norm(x + feed_forward(x, name, hidden), f"{name}.norm2")


def decoder_only_block(x: oc.Tensor, name: str, heads: int, head_size: int, hidden: int) -> oc.Tensor:
    return transformer_encoder_block(x, name, heads, head_size, hidden, causal=True)


def transformer_decoder_block(
    x: oc.Tensor,
    memory: oc.Tensor,
    name: str,
    heads: int,
    head_size: int,
    hidden: int,
    *,
    memory_mask: oc.Tensor | None = None,
) -> oc.Tensor:
    x = layer_norm(x + multi_head_attention(x, f"{name}.attention", heads, head_size, causal=True), f"{name}.norm1")
    x = layer_norm(x + cross_attention(x, memory, f"{name}.cross", heads, head_size, mask=memory_mask), f"{name}.norm2")
    return layer_norm(x + feed_forward(x, name, hidden), f"{name}.norm3")


def pre_norm_block(
    x: oc.Tensor,
    name: str,
    heads: int,
    head_size: int,
    hidden: int,
    *,
    causal: bool = True,
    rotary: bool = False,
    attention_bias: bool = True,
    activation: Activation = gelu,
    norm: Callable[[oc.Tensor, str], oc.Tensor] = layer_norm,
    cache: KeyValueCache | None = None,
) -> oc.Tensor:
    """`x + f(norm(x))`, as in GPT-2."""
    normed = norm(x, f"{name}.norm1")
    x = x + multi_head_attention(
        normed, f"{name}.attention", heads, head_size, causal=causal, rotary=rotary, bias=attention_bias, cache=cache
    )
    return x + feed_forward(norm(x, f"{name}.norm2"), name, hidden, activation)
