"""Gives a graph's parameters other values, and moves large values out of it."""

from dataclasses import replace
from pathlib import Path

from ocannlc.formats.cache import store_cells, trim_weights
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.data import INLINE_LIMIT, Data, Drawn, Inline
from ocannlc.formats.ir.graph import Graph, Input, Node, Param
from ocannlc.formats.tensors.saved import SavedArrays, refuse_random_starts, weights_in


def replace_weights(graph: Graph, path: PathLike, *, partial: bool) -> Graph:
    """Parameters that the file lacks keep their values. Unless it may be `partial`, those must not be random."""
    saved = SavedArrays(path)
    params = {op.name: op for node in graph.nodes if isinstance(op := node.operation, Param) and op.name}
    arrays = weights_in(saved.arrays, params, path)
    if not partial:
        drawn = (name for name, param in params.items() if isinstance(param.data, Drawn))
        refuse_random_starts([name for name in drawn if name not in arrays], path)

    def changed(node: Node) -> Node:
        if not isinstance(param := node.operation, Param) or param.name is None or param.name not in arrays:
            return node
        data, shape = saved.data(param.name, node.dtype)
        return replace(node, operation=replace(param, data=data, given_shape=shape))

    return replace(graph, nodes=tuple(map(changed, graph.nodes)))


def store_large_values(graph: Graph, cache: Path) -> Graph:
    """Weights don't travel through pipes, so those with no file of their own get one in the cache."""

    def by_file(data: Data) -> Data:
        return store_cells(cache, data.cells) if isinstance(data, Inline) and len(data.cells) > INLINE_LIMIT else data

    def stored(node: Node) -> Node:
        if isinstance(leaf := node.operation, Param):
            return replace(node, operation=replace(leaf, data=by_file(leaf.data)))
        if isinstance(leaf, Input) and leaf.fixed:
            return replace(node, operation=replace(leaf, fixed=by_file(leaf.fixed)))
        return node

    nodes = tuple(map(stored, graph.nodes))
    trim_weights(cache)
    return replace(graph, nodes=nodes)
