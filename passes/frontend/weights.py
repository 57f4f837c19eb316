"""Gives a graph's parameters other values, and moves large values out of it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ocannlc.formats.cache import store_cells, trim_weights
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.data import INLINE_LIMIT, Drawn, Inline
from ocannlc.formats.ir.graph import Graph, Node, Param
from ocannlc.formats.tensors.saved import SavedArrays, refuse_random_starts, weights_in


def _map_params(graph: Graph, change: Callable[[Node, Param], Param]) -> Graph:
    nodes = (
        replace(node, operation=change(node, node.operation)) if isinstance(node.operation, Param) else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def replace_weights(graph: Graph, path: PathLike, *, partial: bool) -> Graph:
    """Parameters that the file lacks keep their values. Unless it may be `partial`, those must not be random."""
    saved = SavedArrays(path)
    params = {op.name: op for node in graph.nodes if isinstance(op := node.operation, Param) and op.name}
    arrays = weights_in(saved.arrays, params, path)
    if not partial:
        drawn = (name for name, param in params.items() if isinstance(param.data, Drawn))
        refuse_random_starts([name for name in drawn if name not in arrays], path)

    def change(node: Node, param: Param) -> Param:
        if param.name is None or param.name not in arrays:
            return param
        data, shape = saved.data(param.name, node.dtype)
        return replace(param, data=data, given_shape=shape)

    return _map_params(graph, change)


def store_large_values(graph: Graph, cache: Path) -> Graph:
    """Weights don't travel through pipes, so those with no file of their own get one in the cache."""

    def change(node: Node, param: Param) -> Param:
        if isinstance(param.data, Inline) and len(param.data.cells) > INLINE_LIMIT:
            return replace(param, data=store_cells(cache, param.data.cells))
        return param

    stored = _map_params(graph, change)
    trim_weights(cache)
    return stored
