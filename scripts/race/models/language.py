"""Decoders of tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:2], heads, -1).transpose(1, 2)


def _attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    return heads.reshape(*heads.shape[:2], -1)


def _projection(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (_projection(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.o(_attended(*(_split_heads(part(normed), self.heads) for part in (self.q, self.k, self.v))))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt(nn.Module):
    """Learned positions, and one matrix for both ends of the vocabulary."""

    def __init__(self, layers: int, width: int, heads: int, hidden: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter((torch.rand(vocabulary, width) * 2 - 1) / width**0.5)
        self.positions = nn.Parameter(0.01 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(GptBlock(width, heads, hidden) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(functional.embedding(x, self.tokens) + self.positions)) @ self.tokens.T


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.gain


class RotaryBlock(nn.Module):
    """Rotary positions, grouped-query attention and a gated feed-forward block."""

    def __init__(self, width: int, heads: int, key_heads: int, hidden: int, length: int) -> None:
        super().__init__()
        self.heads, self.key_heads, head = heads, key_heads, width // heads
        self.norm1, self.norm2 = RmsNorm(width), RmsNorm(width)
        self.q, self.k, self.v, self.o = (_projection(width, n * head) for n in (heads, key_heads, key_heads, heads))
        self.gate, self.up = _projection(width, hidden), _projection(width, hidden)
        self.down = _projection(hidden, width)
        angles = torch.outer(torch.arange(length).float(), 10000 ** (-torch.arange(0, head, 2) / head)).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotated(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        q = self.rotated(_split_heads(self.q(normed), self.heads))
        k = self.rotated(_split_heads(self.k(normed), self.key_heads))
        v = _split_heads(self.v(normed), self.key_heads)
        x = x + self.o(_attended(q, *(shared.repeat_interleave(self.heads // self.key_heads, 1) for shared in (k, v))))
        normed = self.norm2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def rotary_gqa(layers: int, vocabulary: int, length: int, width: int = 360) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(vocabulary, width),
        *(RotaryBlock(width, heads=6, key_heads=2, hidden=940, length=length) for _ in range(layers)),
        RmsNorm(width),
        _projection(width, vocabulary),
    )
