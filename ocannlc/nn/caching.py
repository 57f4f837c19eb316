"""A key-value cache, with which a decoder reads each token only once."""

import math

import ocannlc as oc
from ocannlc.lang.calls import required
from ocannlc.nn.basic import softmax


class KeyValueCache:
    """The keys and values of one sequence, of which a call takes the tokens from position `start` on.

    `tokens` is any tensor with just those tokens for its batch, and `context` is the most positions that it holds.
    """

    def __init__(self, tokens: oc.Tensor, start: oc.Tensor, context: int) -> None:
        length = oc.dim(oc.einsum("s|..row.. => |", tokens), "s")
        count = oc.cast(length, "i64")
        problem = f"the cache holds {context} positions, and these tokens lie outside it"
        start = required(start, oc.maximum(-start, start + count - context) <= 0, problem)
        self.context, self.filled, self._last = context, oc.as_size(start + count), count - 1
        self.positions = start + oc.einsum("|s^unused => s|", oc.arange(context), dims={"s": length})
        self._visible = oc.einsum("t => t->", oc.arange(self.filled)) <= self.positions

    def last(self, x: oc.Tensor) -> oc.Tensor:
        """The row of the call's last token."""
        return oc.gather("s|..row..; | => |..row..", x, self._last, along="s")

    def remembered(self, new: oc.Tensor, name: str, heads: int, head_size: int) -> oc.Tensor:
        """The rows of all positions so far, the new ones included. They are kept in the parameter `name`."""
        rows = oc.param(name, 0.0, input=(), output=(self.context, heads, head_size), trainable=False)
        written = oc.scatter("|thd; s|hd; s| => |thd", rows, new, self.positions, along="t")
        return oc.einsum("|t^unused,h,d => |t,h,d", oc.with_updates(written, {rows: written}), dims={"t": self.filled})

    def attend(self, q: oc.Tensor, k: oc.Tensor, v: oc.Tensor, name: str, heads: int, head_size: int) -> oc.Tensor:
        """Causal attention. `k` and `v` are `s|heads,head_size`, and `q` may have several heads for each of theirs."""
        keys = self.remembered(k, f"{name}.keys", heads, head_size)
        values = self.remembered(v, f"{name}.values", heads, head_size)
        scores = oc.einsum("s|h..group..d; |thd => s|t->h..group..", q * (1 / math.sqrt(head_size)), keys)
        shares = softmax(oc.where(self._visible, scores, -math.inf), "t->...")
        return oc.einsum("s|t->h..group..; |thd => s|h..group..d", shares, values)
