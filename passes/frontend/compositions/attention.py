"""The products of attention. Queries, keys and values end in the axes [head, position, channel]."""

import math

from ocannlc.formats.ir.sizes import calc
from ocannlc.passes.frontend.building.builder import Operand, Value
from ocannlc.passes.frontend.compositions.layers import matmul


def grouped_matmul(x: Value, shared: Value) -> Value:
    """Each head of `shared` serves a run of the heads of `x`."""
    if min(x.rank, shared.rank) < 3 or x.shape[-3] in (1, shared.shape[-3]):
        return matmul(x, shared)
    (*batch, heads, rows, depth), count = x.shape, shared.shape[-3]
    groups = x.reshape([*batch, count, calc("exactdiv", heads, count), rows, depth])
    result = matmul(groups, shared.reshape([*shared.shape[:-2], 1, *shared.shape[-2:]]))
    return result.reshape([*result.shape[:-4], heads, rows, shared.shape[-1]])


def attention_scores(query: Value, key: Value, scale: Operand | None) -> Value:
    """With no scale, it is the usual one."""
    products, width = grouped_matmul(query, key.moved(key.rank - 1, key.rank - 2)), query.shape[-1]
    if scale is not None:
        return products * scale
    if isinstance(width, int):
        return products * math.pow(max(width, 1), -0.5)
    return products * (1 / query.builder.scalar(width, query.dtype).apply("sqrt"))
