"""The products of attention. Queries, keys and values have the axes [batch, head, position, channel]."""

from ocannlc.formats.ir.sizes import calc
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.layers import matmul


def grouped_matmul(x: Value, shared: Value) -> Value:
    """Each head of `shared` serves a run of the heads of `x`."""
    batch, heads, rows, depth = x.shape
    if heads == shared.shape[1]:
        return matmul(x, shared)
    groups = x.reshape([batch, shared.shape[1], calc("exactdiv", heads, shared.shape[1]), rows, depth])
    result = matmul(groups, shared.reshape([*shared.shape[:2], 1, *shared.shape[2:]]))
    return result.reshape([batch, heads, rows, shared.shape[3]])


def attention_scores(query: Value, key: Value, scale: float) -> Value:
    """A scale of 0 stands for the usual one."""
    products, width = grouped_matmul(query, key.moved(3, 2)), query.shape[3]
    if isinstance(width, int):
        return products * (scale or max(width, 1) ** -0.5)
    return products * (scale or 1 / query.builder.scalar(width, query.dtype).apply("sqrt"))
