"""Attention, and ways to tell it where in the sequence each token is."""

import math

import ocannlc as oc
from ocannlc.lang.tensor import convert
from ocannlc.nn.basic import linear, linear_like, softmax, width
from ocannlc.nn.caching import KeyValueCache


def _positions(x: oc.Tensor, dtype: str) -> oc.Tensor:
    """0, 1, 2... along the last batch axis."""
    length = oc.dim(oc.einsum("...t|... =>", x), "t")
    return oc.einsum("|t => t|", oc.arange(length, dtype))


def _cos_and_sin(
    x: oc.Tensor, pairs: oc.Tensor, base: float, positions: oc.Tensor | None = None
) -> tuple[oc.Tensor, oc.Tensor]:
    """The angles are `position * base**(-i/pairs)`, in f64, which keeps far positions exact."""
    positions = _positions(x, "f64") if positions is None else oc.cast(positions, "f64")
    angles = positions * base ** (-oc.arange(pairs, "f64") / oc.cast(pairs, "f32"))
    return convert(oc.cos(angles), x.dtype), convert(oc.sin(angles), x.dtype)


def _interleaved(even: oc.Tensor, odd: oc.Tensor, like: oc.Tensor) -> oc.Tensor:
    cells = oc.einsum("..., i => ..., 2*i", even) + oc.einsum("..., i => ..., 2*i+1", odd)
    # A window of one cell moves nothing, but lets the axis take the basis of `like`.
    return oc.einsum("..., d<+k => ..., d", cells, dims={"k": 1, "d": oc.dim(oc.einsum("...d =>", like), "d")})


def rope(x: oc.Tensor, *, base: float = 10000.0, positions: oc.Tensor | None = None) -> oc.Tensor:
    """Rotates each pair `(2i, 2i+1)` of the last axis by an angle that grows with the position."""
    even, odd = oc.einsum("..., 2*i => ..., i", x), oc.einsum("..., 2*i+1 => ..., i", x)
    cos, sin = _cos_and_sin(x, oc.dim(even, "i"), base, positions)
    return _interleaved(even * cos - odd * sin, even * sin + odd * cos, x)


def rotate_halves(x: oc.Tensor, cos: oc.Tensor, sin: oc.Tensor) -> oc.Tensor:
    """Rotates each pair `(i, i + half)` of the last axis, as Llama does. `cos` and `sin` have the size `half`."""
    first, second = (
        oc.einsum(spec, x, dims={"i": width(cos)}) for spec in ("..., i^j => ..., i", "..., j^i => ..., i")
    )
    return oc.concat("..., i; ..., j => ..., i^j", first * cos - second * sin, first * sin + second * cos)


def sinusoidal_positions(x: oc.Tensor, *, base: float = 10000.0) -> oc.Tensor:
    """`x` plus the sine of those angles at `2i`, and their cosine at `2i+1`."""
    cos, sin = _cos_and_sin(x, oc.dim(oc.einsum("..., 2*i => ..., i", x), "i"), base)
    return x + _interleaved(sin, cos, x)


def learned_positions(x: oc.Tensor, name: str) -> oc.Tensor:
    """`x` plus a parameter, whose two sizes the sum decides."""
    return x + oc.einsum("|->td => t|->d", oc.param(name, oc.normal(std=0.01)))


def _mixed(scores: oc.Tensor, values: oc.Tensor, mask: oc.Tensor | None) -> oc.Tensor:
    weights = softmax(scores if mask is None else oc.where(mask, scores, -math.inf), "t->...")
    return oc.einsum("...s|t->h; ...t|->he => ...s|->he", weights, values)


def cross_attention(
    x: oc.Tensor,
    memory: oc.Tensor,
    name: str,
    heads: int,
    head_size: int,
    *,
    mask: oc.Tensor | None = None,
    causal: bool = False,
    rotary: bool = False,
    bias: bool = True,
) -> oc.Tensor:
    """Each position `s` of `x` attends to the positions `t` of `memory` where `mask`, `...s|t->`, is true."""
    q = linear(x, f"{name}.q", (heads, head_size), bias=bias)
    k = linear(memory, f"{name}.k", (heads, head_size), bias=bias)
    v = linear(memory, f"{name}.v", (heads, head_size), bias=bias)
    if rotary:
        q, k = rope(q), rope(k)
    scores = oc.einsum("...s|->hd; ...t|->hd => ...s|t->h", q * (1 / math.sqrt(head_size)), k)
    earlier = oc.einsum("t|-> => |t->", _positions(memory, "i64")) <= _positions(x, "i64") if causal else None
    if mask is None:
        mixed = _mixed(scores, v, earlier)
    else:
        mask = oc.cast(mask, "bool") if earlier is None else oc.cast(mask, "bool") & earlier
        sees_any = oc.einsum("..batch..|..keys..->..heads.. => ..batch..|->..heads..", oc.cast(mask, "i32")) > 0
        # A query that may see no key gets zeros. Its row is left unmasked until then, so that no NaN arises.
        mixed = oc.where(oc.einsum("... => ...0", sees_any), _mixed(scores, v, mask | ~sees_any), 0)
    return linear_like(mixed, f"{name}.o", x, bias=bias)


def multi_head_attention(
    x: oc.Tensor,
    name: str,
    heads: int,
    head_size: int,
    *,
    mask: oc.Tensor | None = None,
    causal: bool = False,
    rotary: bool = False,
    bias: bool = True,
    cache: KeyValueCache | None = None,
) -> oc.Tensor:
    """`cross_attention` of a sequence to itself. With a cache, `x` is the latest part of a causal one."""
    if cache is None:
        return cross_attention(x, x, name, heads, head_size, mask=mask, causal=causal, rotary=rotary, bias=bias)
    if mask is not None or not causal:
        raise oc.InputError(f"{name} has a cache, so it needs causal=True, and takes no mask")
    q, k, v = (linear(x, f"{name}.{part}", (heads, head_size), bias=bias) for part in "qkv")
    if rotary:
        q, k = rope(q, positions=cache.positions), rope(k, positions=cache.positions)
    return linear_like(cache.attend(q, k, v, name, heads, head_size), f"{name}.o", x, bias=bias)
