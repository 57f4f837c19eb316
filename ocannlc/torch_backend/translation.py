"""A segment of PyTorch's graph as a model, whose ports are tensors as they lie in memory."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.data import Filled
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.symbolic import LARGEST_SIZE, Dims
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.rows import Dim
from ocannlc.formats.ir.sizes import Named
from ocannlc.lang.collect import collect
from ocannlc.lang.tensor import make
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.torch.conversion import Conversion
from ocannlc.passes.frontend.torch.registry import example_of
from ocannlc.passes.frontend.torch.symbols import SYMBOLIC, expression_of
from ocannlc.passes.frontend.torch.tensors import element_type, inverse, memory_order


@dataclass(frozen=True)
class Segment:
    """It is called with its tensors, and then with the symbols that their shapes do not show."""

    tensors: list[Node]
    numbers: list[Node]
    nodes: list[Node]
    outputs: list[Node]

    def is_size(self, node: Node) -> bool:
        """Whether a number can be a free size. Any other may be negative or huge."""
        examples = tree_leaves(example_of([*self.tensors, *self.nodes]))
        shaping = free_symbols([example.shape for example in examples if is_strided(example)])
        return expression_of(number := example_of(node)) in shaping and statically_known_true(number >= 0)


def symbols_in(nodes: Iterable[Node]) -> dict[Any, Any]:
    """Each symbol in their examples, with the range of its values."""
    found: dict[Any, Any] = {}
    for example in tree_leaves(example_of(list(nodes))):
        sizes = [*example.shape, *example.stride(), example.storage_offset()] if is_strided(example) else [example]
        for size in (size for size in sizes if isinstance(size, SYMBOLIC)):
            found |= {symbol: size.node.shape_env.bound_sympy(symbol) for symbol in size.node.expr.free_symbols}
    return dict(sorted(found.items(), key=lambda pair: str(pair[0])))


def is_strided(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.layout is torch.strided


def repeated_axes(example: torch.Tensor) -> list[int]:
    """Those that `expand` has made, whose cells all lie in one place."""
    pairs = enumerate(zip(example.shape, example.stride(), strict=True))
    return [
        axis for axis, (size, stride) in pairs if statically_known_true(stride == 0) and statically_known_true(size > 1)
    ]


class Translation(Conversion):
    """The model's inputs are the numbers, then the tensors that are not weights, and then a seed for each draw."""

    def __init__(self, segment: Segment, weights: Collection[int]) -> None:
        super().__init__()
        self.ranges = {
            str(symbol): bounds for symbol, bounds in symbols_in([*segment.tensors, *segment.numbers]).items()
        }
        shown = {expression_of(size) for node in segment.tensors for size in example_of(node).shape}
        self.symbols.update((symbol, Named(str(symbol))) for symbol in shown if symbol.is_Symbol)
        for node in segment.numbers:
            self._number(node, is_size=segment.is_size(node))
        for position, node in enumerate(segment.tensors):
            self.symbols.bind(example_of(node).shape, [Named(f"{node.name}.{n}") for n in range(example_of(node).ndim)])
            self.values[node] = self._weight(node) if position in weights else self._tensor(node)
        self.seeds = 0
        self.builder.next_seed = self._seed
        outputs = dict.fromkeys(segment.outputs)
        for node in segment.nodes:
            self.convert(node)
            if node in outputs:
                outputs[node] = self._output(node).tensor
        self.model = collect({node.name: x for node, x in outputs.items()}, [port.tensor for port in self.ports])

    def _output(self, node: Node) -> Value:
        """Later nodes read the output itself, so that it can be written once, in its own layout."""
        value: Value = self.values[node]
        if (order := memory_order(example_of(node))) != sorted(order):
            value = value.transpose(order)
            self.values[node] = value.transpose(inverse(order))
        return value

    def _number(self, node: Node, *, is_size: bool) -> None:
        """A size is the extent of an empty tensor. Any other number is a cell."""
        number = example_of(node)
        if is_size:
            self.symbols[expression_of(number)] = size = Named(str(expression_of(number)))
            self.input(node.name, DType.BOOL, [size, 0])
        else:
            cell = self.input(node.name, DType.F64 if isinstance(number, torch.SymFloat) else DType.I64, [])
            self.symbols.define(number, self.builder.as_size(cell))

    def _weight(self, node: Node) -> Value:
        example = example_of(node)
        param = graph.Param(node.name, Filled(0), (), tuple(map(Dim, example.shape)), trainable=False, explicit=True)
        return self.builder.adopt(make(param, element_type(example.dtype), (), self.builder.site), example.shape)

    def _tensor(self, node: Node) -> Value:
        example = example_of(node)
        shape, order, repeated = self.symbols.shape(example), memory_order(example), repeated_axes(example)
        stored, index = [1 if axis in repeated else shape[axis] for axis in order], loops("i", example.ndim)
        port = self.input(node.name, element_type(example.dtype), stored)
        if not repeated and order == sorted(order):
            return port
        return port.view(shape, [0 if axis in repeated else index[axis] for axis in order])

    def _seed(self) -> Value:
        self.seeds += 1
        return self.input(f"seed.{self.seeds}", DType.I64, [])

    def dims(self, shapes: Sequence[Shape] = ()) -> Dims:
        """The ranges of the free sizes, or else their values where the ports have these shapes."""
        if shapes:
            axes = (
                pair
                for port, shape in zip(self.ports, shapes, strict=True)
                for pair in zip(port.shape, shape, strict=True)
            )
            return {size.name: [value] for size, value in axes if isinstance(size, Named)}
        names = {size.name for port in self.ports for size in port.shape if isinstance(size, Named)}
        return {name: [_within(self.ranges.get(name))] for name in names}


def _within(bounds: Any) -> range:
    least = int(bounds.lower) if bounds and bounds.lower.is_Integer else 0
    most = int(bounds.upper) if bounds and bounds.upper.is_Integer else LARGEST_SIZE
    return range(max(least, 0), min(most, LARGEST_SIZE) + 1)
