"""`--fix` and `--output`: makes constants of some of a model's inputs, and keeps only some of its outputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from ocannlc.formats.errors import InputError, suggestion
from ocannlc.formats.ir.data import Filled, Inline
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.graph import Graph, Input, Param, needed_tensors
from ocannlc.formats.ir.rows import Dim, in_memory_order
from ocannlc.formats.tensors.arrays import conform
from ocannlc.formats.tensors.weights import Array


@dataclass(frozen=True)
class Selection:
    fixed: Mapping[str, ArrayLike] = field(default_factory=dict)
    # With none, every output stays.
    outputs: Sequence[str] = ()

    def check_names(self, inputs: Collection[str], outputs: Collection[str]) -> None:
        for name in self.fixed:
            if name not in inputs:
                raise InputError(f"--fix: the model has no input {name!r}{suggestion(name, inputs)}")
        for name in self.outputs:
            if name not in outputs:
                hint = suggestion(name, outputs) + (". A file to write follows -o" if "." in name else "")
                raise InputError(f"--output: the model has no output {name!r}{hint}")

    def cells(self, name: str, dtype: DType, axes: Sequence[Dim] | None) -> Array:
        """A fixed input's array, checked against its axes if they are known. One number fills axes of known sizes."""
        array = conform(self.fixed[name], dtype, None, f"the fixed input {name}")
        if axes is None:
            return array
        known = {number: axis.size for number, axis in enumerate(axes) if isinstance(axis.size, int)}
        if array.ndim == 0 and len(known) == len(axes):
            return np.full(list(known.values()), array)
        if array.ndim != len(axes) or any(array.shape[number] != size for number, size in known.items()):
            declared = ", ".join(map(str, axes))
            raise InputError(f"the fixed input {name} has the shape {list(array.shape)}, and must have [{declared}]")
        return array


def inputs_behind_sizes(graph: Graph) -> list[str]:
    """The inputs whose values decide a size."""
    needed = needed_tensors(Graph(graph.nodes, outputs=()))
    return [node.operation.name for node in graph.nodes if isinstance(node.operation, Input) and node.name in needed]


def _holding(leaf: Input, array: Array) -> Input:
    """The array's sizes take the place of any names."""
    sizes = iter(array.shape)
    batch, outputs, inputs = (
        tuple(replace(axis, size=next(sizes)) for axis in row) for row in (leaf.batch, leaf.output, leaf.input)
    )
    return replace(leaf, batch=batch, input=inputs, output=outputs, fixed=Inline(array.tobytes()))


def selected(graph: Graph, selection: Selection) -> Graph:
    """Every node stays, because one that is no longer needed may still decide a parameter's shape."""
    inputs = {n.name: leaf for n in graph.nodes if isinstance(leaf := n.operation, Input) and leaf.fixed is None}
    outputs = dict(graph.outputs)
    selection.check_names([leaf.name for leaf in inputs.values()], outputs)
    if selection.outputs:
        graph = replace(graph, outputs=tuple({name: outputs[name] for name in selection.outputs}.items()))
    unneeded = inputs.keys() - needed_tensors(graph) if selection.outputs else set()
    nodes = []
    for node in graph.nodes:
        if node.name in unneeded:
            node = replace(node, operation=replace(inputs[node.name], fixed=Filled(0)))
        elif (port := inputs.get(node.name)) and port.name in selection.fixed:
            array = selection.cells(port.name, node.dtype, in_memory_order(port.rows))
            node = replace(node, operation=_holding(port, array))
        elif selection.outputs and isinstance(node.operation, Param):
            node = replace(node, operation=replace(node.operation, kept=False))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
