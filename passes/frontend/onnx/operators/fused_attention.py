"""Fused attention. Each operator becomes the products and the softmax of the graph that it stands for.

Within this module, queries, keys and values have the axes [batch, head, position, channel].
"""

import math
from collections.abc import Callable, Sequence

from ocannlc.formats.errors import FormatError, ShapeError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop, Size, calc
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.compositions.attention import attention_scores, grouped_matmul
from ocannlc.passes.frontend.compositions.layers import matmul, softmax
from ocannlc.passes.frontend.compositions.movement import cut, pieces
from ocannlc.passes.frontend.onnx.operators.fused import plus
from ocannlc.passes.frontend.onnx.registry import Standard, operator
from ocannlc.passes.frontend.onnx.tensors import element_type


def _in_heads(x: Value, heads: Size) -> Value:
    if isinstance(heads, int) and heads < 1:
        raise ShapeError("it needs at least one head")
    batch, length, width = x.of_rank(3).shape
    return x.reshape([batch, length, heads, calc("exactdiv", width, heads)]).moved(2, 1)


def _joined(x: Value) -> Value:
    batch, heads, length, width = x.shape
    return x.moved(1, 2).reshape([batch, length, heads * width])


def _masked(scores: Value, shown: Value, penalty: float = -math.inf) -> Value:
    return plus(scores, shown.where(0, scores.builder.scalar(penalty, scores.dtype)))


def _unpadded(mask: Value, batch: Size, keys: Size) -> Value:
    """Which keys are not padding. A vector holds each row's end, and then perhaps each row's start."""
    builder = mask.builder
    if mask.rank in (2, 3):
        return (mask > 0).reshape([mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]])
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of {mask.rank} axes is not supported")
    given, rows = builder.scalar(mask.shape[0], DType.I64), builder.scalar(batch, DType.I64)
    fits = given.apply("eq", rows).apply("or", given.apply("eq", rows * 2))
    mask = mask.requiring(fits, f"{builder.site.origin.place} needs one or two entries of its mask for each row")
    end, start = (cut(mask, {0: (first, batch, 1)}).along(0, 4) for first in (0, batch))
    positions = builder.iota(keys, mask.dtype)
    return (start <= positions).apply("and", positions < end)


def _attention(
    operands: Sequence[Value],
    past: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float,
    penalty: float,
    causal: int,
) -> list[Value]:
    """The result, and the keys and values with their past."""
    query, key, value = operands
    builder, (batch, _, length, _) = query.builder, query.shape
    if past:
        key, value = (builder.concat([old, new], 2) for old, new in zip(past, (key, value), strict=True))
    scores = plus(attention_scores(query, key, scale or None), bias)
    if mask:
        scores = _masked(scores, _unpadded(mask, batch, key.shape[2]), penalty)
    if causal and length != 1:
        last = builder.iota(length) + builder.scalar(past[0].shape[2] if past else 0, DType.I64)
        if operands[1].shape[2] != length:
            # A lone query sees every key, however many are new.
            last = builder.scalar(length, DType.I64).apply("eq", 1).where(DType.I64.highest, last)
        scores = _masked(scores, builder.iota(key.shape[2]) <= last.along(0, 2))
    return [_joined(matmul(softmax(scores, [3]), value)), key, value]


def _both_or_neither(first: Value | None, second: Value | None, what: str) -> list[Value]:
    if (first is None) != (second is None):
        raise FormatError(f"it needs both {what}, or neither")
    return [first, second] if first and second else []


@operator("com.microsoft.Attention", only={"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0})
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Value]:
    widths: Sequence[Size] = qkv_hidden_sizes or [calc("exactdiv", weights.of_rank(2).shape[1], 3)] * 3
    if len(widths) != 3:
        raise ShapeError("its qkv_hidden_sizes must have 3 entries")
    packed = plus(matmul(x.of_rank(3), weights), bias)
    operands = [_in_heads(part, num_heads) for part in pieces(packed, 2, widths)]
    earlier = [past.of_shape([2, *past.of_rank(5).shape[1:]]).row(n) for n in (0, 1)] if past else []
    result, *present = _attention(
        operands, earlier, mask, attention_bias, scale=scale, penalty=mask_filter_value, causal=unidirectional
    )
    return [result, x.builder.stack(present)] if outputs > 1 else [result]


def _unpacked(x: Value, count: int) -> list[Value]:
    """The parts of a tensor whose axes are [batch, position, head, part, channel]."""
    batch, length, heads, _, width = x.of_rank(5).shape
    parts = x.of_shape([batch, length, heads, count, width]).moved(3, 0)
    return [parts.row(n).reshape([batch, length, heads * width]) for n in range(count)]


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    """Keys and values that are already in heads have had their bias."""
    given = _unpacked(query, 3) if key is None else [query, key, value] if value else [query, *_unpacked(key, 2)]
    widths = [x.shape[1] * x.shape[3] if x.rank == 4 else x.of_rank(3).shape[2] for x in given]
    biases: Sequence[Value | None] = pieces(bias.of_rank(1), 0, widths) if bias else [None] * 3
    operands = [x if x.rank == 4 else _in_heads(plus(x, own), num_heads) for x, own in zip(given, biases, strict=True)]
    past = [x.of_rank(4) for x in _both_or_neither(past_key, past_value, "past keys and past values")]
    return _attention(
        operands, past, mask, attention_bias, scale=scale, penalty=mask_filter_value, causal=unidirectional
    )


def _rotated(standard: Standard, x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """The tables' width says how many of a head's channels turn."""
    if not isinstance(half := cos.of_rank(2).shape[1], int):
        raise UnsupportedError("the width of its rotary tables is a named size")
    positions = positions.cast(DType.I64).expand([x.shape[0], x.shape[2]])
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": 2 * half}
    return standard("RotaryEmbedding", x, cos, sin, positions, **attributes)[0]


@operator("com.microsoft.RotaryEmbedding", only={"is_packed_batching": 0, "scale": 1.0})
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    standard: Standard,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """A single position is that of the first token."""
    width = 2 * cos.of_rank(2).shape[1]
    if rotary_embedding_dim and isinstance(width, int) and rotary_embedding_dim != width:
        raise UnsupportedError(f"its tables are for {width} channels, and it turns {rotary_embedding_dim}")
    heads = x if x.rank == 4 else _in_heads(x, num_heads or calc("exactdiv", x.of_rank(3).shape[2], width))
    if positions.rank < 2:
        positions = positions.reshape(()) + x.builder.iota(heads.shape[2], positions.dtype)
    result = _rotated(standard, heads, positions, cos, sin, interleaved)
    return result if x.rank == 4 else _joined(result)


def _first_positions(x: Value, ends: Value) -> Value:
    """Where each row's new tokens start. A prompt that is padded at the right starts at 0."""
    return (ends - x.builder.scalar(x.shape[2], DType.I64)).apply("max", 0)


def _cached(past: Value | None, new: Value, ends: Value, capacity: Size) -> Value:
    """A cache of this capacity. Each row has its past, then the new tokens, and then zeros."""
    builder, (batch, heads, length, width) = new.builder, new.shape
    offsets = builder.iota(capacity) - _first_positions(new, ends)
    # Whatever is not new reads a position of zeros after the end.
    beyond = builder.scalar(length, DType.I64)
    sources, (row, head, position, channel) = (offsets < 0).where(beyond, offsets.apply("min", beyond)), loops("i", 4)
    padded, at = cut(new, {2: (0, length + 1, 1)}), [row, head, Loop("p0"), channel]
    placed = builder.gather([batch, heads, capacity, width], padded, at, sources.at(row, position), wrap=False)
    if past is None:
        return placed
    return (offsets < 0).reshape([batch, 1, capacity, 1]).where(cut(past, {2: (0, capacity, 1)}), placed)


def _softmax_with_sinks(scores: Value, sinks: Value) -> Value:
    """Each head's sink is one more score, for a key that has no value."""
    peak = scores.reduce("max", [3]).apply("max", sinks).apply("detach")
    powers = (scores - peak).apply("exp")
    return powers * (1 / (powers.reduce("sum", [3]) + (sinks - peak).apply("exp")))


@operator(
    "com.microsoft.GroupQueryAttention",
    ignoring=["qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon", "kv_cache_bit_width"],
    only={"k_quant_type": "NONE", "v_quant_type": "NONE", "qk_output": 0, "sliding_window_cache": 0},
)
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    standard: Standard,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> list[Value]:
    """`seqlens_k` is the position of each row's last token, so the rows of a batch may have different pasts."""
    if not (seqlens_k and total_length) or (do_rotary and not (cos and sin)):
        raise FormatError("an input that it needs is left out")
    if min(num_heads, kv_num_heads) < 1 or num_heads % kv_num_heads:
        raise ShapeError(f"{num_heads} heads cannot share {kv_num_heads} heads of keys and values")
    builder, counts = query.builder, [num_heads, kv_num_heads, kv_num_heads]
    if separate := _both_or_neither(key, value, "keys and values"):
        query, key, value = map(_in_heads, [query, *separate], counts)
    else:
        query, key, value = pieces(_in_heads(query, sum(counts)), 1, counts)
    past = [x.of_rank(4) for x in _both_or_neither(past_key, past_value, "past keys and past values")]
    (batch, _, length, _), held, place = query.shape, past[0].shape[2] if past else 0, builder.site.origin.place
    capacity = calc("max", total_length.reshape(()).cast(DType.I64).sizes()[0], held)
    ends = seqlens_k.reshape([batch, 1]).cast(DType.I64) + 1
    fits = (ends <= builder.scalar(capacity, DType.I64)).apply("and", ends > 0)
    fits = fits.apply("and", _first_positions(key, ends) <= builder.scalar(held, DType.I64))
    ends = ends.requiring(fits, f"{place} has a seqlens_k that lies outside its cache")

    def positions(x: Value) -> Value:
        return _first_positions(x, ends) + builder.iota(x.shape[2])

    if do_rotary and cos and sin:
        query, key = (
            _rotated(standard, x, position_ids or positions(x), cos, sin, rotary_interleaved) for x in (query, key)
        )
    key, value = _cached(past_key, key, ends, capacity), _cached(past_value, value, ends, capacity)
    scores = attention_scores(query, key, scale or None)
    scores = (scores / softcap).apply("tanh") * softcap if softcap else scores
    scores = plus(scores, attention_bias and cut(attention_bias.of_rank(4), {3: (0, capacity, 1)}))
    # A query in the padding sees what the last real one does.
    last = positions(query).apply("min", ends - 1) if causal else (ends - 1).expand([batch, length])
    age = last.reshape([batch, 1, length, 1]) - builder.iota(capacity)
    scores = _masked(scores, (age > -1).apply("and", age < local_window_size) if local_window_size > 0 else age > -1)
    if head_sink or smooth_softmax == 1:
        sinks = head_sink.reshape([num_heads, 1, 1]) if head_sink else builder.scalar(0, scores.dtype)
        weights = _softmax_with_sinks(scores, sinks)
    else:
        weights = softmax(scores, [3])
    return [_joined(grouped_matmul(weights, value)), key, value]


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    query: Value,
    key: Value,
    value: Value,
    *,
    prob_mod: Callable[..., Sequence[Value]] | None = None,
    scale: float = 0.0,
    score_mod: Callable[..., Sequence[Value]] | None = None,
    softmax_precision: int = 0,
) -> Value:
    """ONNX's own preview, whose subgraphs may change the scores and the probabilities."""

    def modified(x: Value, subgraph: Callable[..., Sequence[Value]] | None) -> Value:
        x = x.cast(element_type(softmax_precision)) if softmax_precision else x
        x = subgraph(x)[0].of_shape(x.shape) if subgraph else x
        return x.cast(x.dtype.widened)

    scores = modified(attention_scores(query.of_rank(4), key.of_rank(4), scale or None), score_mod)
    return grouped_matmul(modified(softmax(scores, [3]), prob_mod).cast(value.dtype), value.of_rank(4))
