"""Imitates a product whose other operand is rounded to 8 bits as it runs, to learn how far off it may be."""

from collections.abc import Mapping, Sequence

import numpy as np

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.indexing.index import names_in
from ocannlc.formats.ir.program import Port
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.words import GROUP
from ocannlc.formats.tensors.weights import Array
from ocannlc.passes.common.dependence import downstream, function_of

_LARGEST_CODE = 127


def _in_groups(values: Array, axis: int, size: int) -> Array:
    groups = values.reshape(*values.shape[:axis], values.shape[axis] // size, size, *values.shape[axis + 1 :])
    step = np.maximum(np.abs(groups).max(axis + 1, keepdims=True) / _LARGEST_CODE, np.finfo(np.float32).tiny)
    return np.asarray(np.round(groups * (1 / step)) * step, values.dtype).reshape(values.shape)


class RoundedOperands:
    def __init__(self, nodes: Sequence[shaped.Node], inputs: Sequence[Port]) -> None:
        varying = downstream(nodes, [port.tensor for port in inputs])
        codes = (node.name for node in nodes if not node.dtype.is_float and node.name not in varying)
        self.nibbles = downstream(nodes, (n.name for n in nodes if function_of(n) == "nibble")) - varying
        decoded = downstream(nodes, codes) - varying
        # For each product with integer weights, how it reads those, and its other operand.
        self.products: dict[Ref, tuple[shaped.Contract, shaped.Access, shaped.Access]] = {}
        for node in nodes:
            if isinstance(product := node.operation, shaped.Contract) and len(product.operands) == 2:
                other, weights = sorted(product.operands, key=lambda read: read.tensor in decoded)
                if weights.tensor in decoded and other.tensor in varying and node.dtype.is_float:
                    self.products[node.name] = product, weights, other

    def for_node(self, name: Ref, operands: Mapping[Ref, Array]) -> Mapping[Ref, Array]:
        if name not in self.products:
            return operands
        product, weights, other = self.products[name]
        values, kept = operands[other.tensor], names_in(product.result)
        summed = [axis for axis, index in enumerate(other.index) if index.terms and index.names().isdisjoint(kept)]
        for size in (GROUP, GROUP // 2) if weights.tensor in self.nibbles else (GROUP // 2,):
            if fitting := [axis for axis in summed if values.shape[axis] % size == 0]:
                return {**operands, other.tensor: _in_groups(values, max(fitting, key=values.shape.__getitem__), size)}
        return operands
