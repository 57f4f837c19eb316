"""Binds a graph's named sizes from the shapes of the arrays that it is to be called with."""

from collections.abc import Mapping

from ocannlc.formats.config.keys import show_sizes
from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.graph import Graph, Input
from ocannlc.formats.ir.indexing.symbolic import Dims
from ocannlc.formats.ir.rows import in_memory_order
from ocannlc.formats.ir.sizes import Named
from ocannlc.formats.tensors.datasets import fit_to_inputs
from ocannlc.formats.tensors.weights import Array


def bind_sizes(graph: Graph, arrays: Mapping[str, Array], dims: Dims) -> Dims:
    """`dims`, with the one size that the arrays have for each name that they show. A range stays free."""
    shown: dict[str, tuple[int, str]] = {}
    inputs = [leaf for node in graph.nodes if isinstance(leaf := node.operation, Input) and leaf.fixed is None]
    axes_of = {port.name: in_memory_order((port.batch, port.input, port.output)) for port in inputs}
    shapes = {name: tuple(d.size if isinstance(d.size, int) else None for d in axes) for name, axes in axes_of.items()}
    arrays = fit_to_inputs(arrays, shapes)
    for port in inputs:
        axes = axes_of[port.name]
        names = {axis: dim.size.name for axis, dim in enumerate(axes) if isinstance(dim.size, Named)}
        if port.name not in arrays:
            continue
        shape = arrays[port.name].shape
        if len(shape) != len(axes):
            declared = ", ".join(map(str, axes))
            raise InputError(f"the input {port.name} has the shape {list(shape)}, and must have [{declared}]")
        for axis, name in names.items():
            size, where = shape[axis], f"{shape[axis]} in axis {axis} of the input {port.name}"
            allowed = [each if isinstance(each, range) else range(each, each + 1) for each in dims.get(name, [size])]
            if not any(size in each for each in allowed):
                raise InputError(f"the size {name} is {where}, but --dim gives {show_sizes(dims[name])}")
            first, first_where = shown.setdefault(name, (size, where))
            if first != size:
                raise InputError(f"the size {name} is {first_where}, but {where}")
    free = {name for name, sizes in dims.items() if any(isinstance(size, range) for size in sizes)}
    return {**dims, **{name: (size,) for name, (size, _) in shown.items() if name not in free}}
