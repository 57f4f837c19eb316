"""The meaning of the shaped stage."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.functions import neutral
from ocannlc.formats.ir.indexing.axes import LOOKUP, RESULT
from ocannlc.formats.ir.indexing.index import axes, extents_of, names_in
from ocannlc.formats.ir.program import fault
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Node
from ocannlc.formats.targets.host import require_memory
from ocannlc.formats.tensors.weights import Array, fractions
from ocannlc.runtime.reference import arithmetic
from ocannlc.runtime.reference.arithmetic import Grid, apply, held_as, makes_whole, open_grid, positions, read


def _contract(node: Node, contract: shaped.Contract, tensors: Mapping[Ref, Array]) -> Array:
    identity = np.array(neutral(contract.reduction, node.dtype), held_as(node.dtype))
    if not prod(contract.loops):
        return identity
    grid = open_grid(extents_of(RESULT, contract.loops))
    cells, inside = zip(*(read(tensors[o.tensor], o.index, grid) for o in contract.operands), strict=True)
    factors = list(cells)
    if contract.limit:
        holds = positions(contract.limit.index, grid) < tensors[contract.limit.tensor]
        factors = [np.where(holds, factor, np.zeros((), factor.dtype)) for factor in factors]
        inside = (inside[0] & holds, inside[-1] & holds)
    # A skipped term of a sum of products is a product with zero.
    if len(cells) == 1 or (contract.combine, contract.reduction) != ("mul", "sum"):
        term = cells[0] if len(cells) == 1 else apply(contract.combine, cells, node.dtype)
        factors = [np.where(inside[0] & inside[-1], term, identity)]
    written = names_in(contract.result)
    kept = [loop for loop, name in enumerate(grid) if name in written]
    totals = arithmetic.reduced(contract.reduction, factors, contract.loops, kept)
    if contract.result == axes(RESULT, node.shape) and node.shape == contract.loops[: len(node.shape)]:
        return totals.reshape(totals.shape[: len(node.shape)])
    result = np.full(node.shape, identity)
    *cell, totals = np.broadcast_arrays(*(positions(index, grid) for index in contract.result), totals)
    lands = np.ones(totals.shape, bool)
    for where, size in zip(cell, node.shape, strict=True):
        lands &= (where >= 0) & (where < size)
    at = tuple(where[lands] for where in (np.zeros(totals.shape, int), *cell))
    arithmetic.ACCUMULATORS[contract.reduction].at(result[np.newaxis], at, totals[lands])
    return result


def _positions(lookup: shaped.Gather | shaped.Scatter, extent: int, tensors: Mapping[Ref, Array], grid: Grid) -> Array:
    indices, _ = read(tensors[lookup.indices.tensor], lookup.indices.index, grid)
    if (wrong := (indices >= extent) | (indices < -extent * lookup.wrap)).any():
        raise fault(shaped.range_fault(lookup, extent), indices[wrong].max())
    return indices.astype(np.int64) % extent


def _scatter(node: Node, scatter: shaped.Scatter, tensors: Mapping[Ref, Array]) -> Array:
    if not prod(scatter.loops):
        return tensors[scatter.base]
    grid = open_grid(extents_of(RESULT, scatter.loops))
    values, _ = read(tensors[scatter.values.tensor], scatter.values.index, grid)
    rows = _positions(scatter, node.shape[0], tensors, grid)
    return arithmetic.scattered(scatter.reduction, tensors[scatter.base], rows, values, list(grid.values()))


def _gather(node: Node, gather: shaped.Gather, tensors: Mapping[Ref, Array]) -> Array:
    grid = open_grid(extents_of(RESULT, node.shape))
    grid[LOOKUP.axis(0)] = _positions(gather, gather.extent, tensors, grid)
    return read(tensors[gather.table.tensor], gather.table.index, grid)[0]


def _cells(node: Node, tensors: Mapping[Ref, Array]) -> Array:
    count = prod(node.shape)
    match node.operation:
        case shaped.Constant(value):
            return np.array(value, held_as(node.dtype))
        case shaped.Iota():
            return apply("cast", [np.arange(count).reshape(node.shape)], node.dtype)
        case shaped.Random(key, step):
            first = int(tensors[step].item()) * count % (1 << 64) if step else 0
            return fractions(key, np.arange(count, dtype=np.uint64) + np.uint64(first)).reshape(node.shape)
        case shaped.Pointwise(function, operands):
            grid = open_grid(extents_of(RESULT, node.shape))
            return apply(function, [read(tensors[o.tensor], o.index, grid)[0] for o in operands], node.dtype)
        case shaped.Contract():
            return _contract(node, node.operation, tensors)
        case shaped.Gather():
            return _gather(node, node.operation, tensors)
        case shaped.Scatter():
            return _scatter(node, node.operation, tensors)
        case shaped.Require(source, condition, message):
            if not tensors[condition]:
                raise fault(message, 0)
            return tensors[source]
        case shaped.Reshape(source) | shaped.Caveat(source):
            return tensors[source].reshape(node.shape)
        case shaped.Concat(operands, axis):
            return np.concatenate([tensors[name] for name in operands], axis)
        case shaped.Sort(source, descending):
            return arithmetic.sorted_positions(tensors[source], node.shape[-1], descending)
    raise AssertionError("only a whole entry gives control its meaning")


def evaluate_node(node: Node, tensors: Mapping[Ref, Array]) -> Array:
    require_memory(8 * prod(node.shape), "the reference evaluator")
    if not prod(node.shape):
        return np.empty(node.shape, held_as(node.dtype))
    return np.broadcast_to(_cells(node, tensors), node.shape)


def evaluator_of(entry: shaped.Entry) -> Callable[[Node, Mapping[Ref, Array]], Array]:
    """It rounds to their own types the nodes that others make whole numbers of."""
    rounded = set[Ref]()
    for node in entry.nodes:
        if isinstance(node.operation, shaped.Pointwise) and makes_whole(node.operation.function, node.dtype):
            rounded.update(shaped.operands(node.operation))

    def evaluate(node: Node, tensors: Mapping[Ref, Array]) -> Array:
        cells = evaluate_node(node, tensors)
        return apply("cast", [cells], node.dtype) if node.name in rounded else cells

    return evaluate
