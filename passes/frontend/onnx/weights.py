"""Finds the weights that a model keeps outside its graph's initializers: in Constant nodes, and in subgraphs."""

from collections.abc import Iterator
from itertools import count
from math import prod

import onnx

from ocannlc.passes.frontend.onnx.functions import nodes_within, subgraphs

# Every input of these but the first is a weight, even if it has one cell.
_LAYERS = (
    *("Conv", "ConvTranspose", "FusedConv", "Gemm", "FusedGemm", "MatMul", "PRelu"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
)


def _stored(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The graph's own come first, so that they keep their names."""
    graphs = [model.graph, *(graph for node in nodes_within(model.graph.node) for graph in subgraphs(node))]
    for graph in graphs:
        if graph is not graphs[0]:
            yield from ((tensor.name, tensor) for tensor in graph.initializer)
        # PyTorch writes each parameter as an initializer, so its Constant nodes are masks and tables.
        for node in graph.node if model.producer_name != "pytorch" else ():
            if node.op_type == "Constant" and node.output:
                yield from ((node.output[0], each.t) for each in node.attribute if each.name == "value")


class InnerWeights:
    """Names them. Subgraphs may each use a name, so all but the first get a number, as in `w.2`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        nodes = list(nodes_within(model.graph.node))
        of_layers = {name for node in nodes if node.op_type in _LAYERS for name in node.input[1:]}
        weights = [(name, tensor) for name, tensor in _stored(model) if prod(tensor.dims) > 1 or name in of_layers]
        taken = {port.name for port in model.graph.input} | {tensor.name for tensor in model.graph.initializer}
        written = taken | {name for name, _ in weights}
        # By identity, because equal tensors may be different weights. Holding a tensor keeps its identity.
        self._found: dict[int, tuple[onnx.TensorProto, str, str]] = {}
        for name, tensor in weights:
            numbered = (f"{name}.{number}" for number in count(2))
            unique = next(other for other in numbered if other not in written) if name in taken else name
            taken.add(name)
            written.add(unique)
            self._found[id(tensor)] = tensor, name, unique

    def names(self, tensor: onnx.TensorProto) -> tuple[str, str] | None:
        """A weight's name in the model, and its name as a parameter. Any other tensor has none."""
        found = self._found.get(id(tensor))
        return found[1:] if found else None
