"""The table of ATen's operators.

A converter takes a `Call`, and then the operator's arguments, with every default filled in. It is given only those
keywords that it names, since the result's example already shows its type and layout. Its results are cast to their
examples' types, and an axis of one cell may be left in or out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch.fx import Node, map_arg

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Cell, Size
from ocannlc.passes.frontend.building.builder import Builder, Value
from ocannlc.passes.frontend.torch.symbols import Symbols
from ocannlc.passes.frontend.torch.tensors import element_type

aten: Any = torch.ops.aten
# Some decompositions end in operators that this module defines.
import_module("torch._inductor.inductor_prims")
prims: Any = torch.ops.prims
C = TypeVar("C", bound=Callable[..., Any])
Operand = Value | Size

OPERATORS: dict[Any, "partial[Any]"] = {}
# These only move cells, so they are given narrow floats as they are. Any other gets them as f32.
MOVING: set[Any] = set()


def example_of(node: Any) -> Any:
    """What PyTorch has traced for a node: a tensor that has no values, a symbolic number, or a tuple of those."""
    return map_arg(node, lambda each: each.meta.get("val"))


@dataclass(frozen=True)
class Call:
    builder: Builder
    symbols: Symbols
    node: Node
    # The value of each earlier node.
    values: dict[Node, Any]

    @property
    def example(self) -> torch.Tensor:
        """The first result."""
        found = example_of(self.node)
        first: torch.Tensor = found[0] if isinstance(found, list | tuple) else found
        return first

    @property
    def shape(self) -> list[Size]:
        return self.symbols.shape(self.example)

    @property
    def dtype(self) -> DType:
        """The type that the result is computed in."""
        return element_type(self.example.dtype).widened

    def operand(self, x: Operand, dtype: DType | None = None) -> Value:
        """A tensor or a number, in this type or else in that of the computation."""
        if isinstance(x, Cell):
            # As a size, it would cut the program in two.
            (source,) = graph.operands(self.builder.values[x.tensor].tensor.node.operation)
            x = self.builder.values[source]
        return x.cast(dtype or self.dtype) if isinstance(x, Value) else self.builder.scalar(x, dtype or self.dtype)

    def filled(self, value: Operand, shape: Sequence[Size] | None = None) -> Value:
        return self.operand(value).view(self.shape if shape is None else shape, ())


def overloads(names: str) -> list[Any]:
    """Each name is an overload, as `mul.Tensor` is, or else stands for all of the operator's that change nothing."""
    found = []
    for name in names.split():
        space = prims if name.startswith("prims.") else aten
        operator, _, overload = name.removeprefix("prims.").partition(".")
        packet = getattr(space, operator)
        for each in (getattr(packet, own) for own in ([overload] if overload else packet.overloads())):
            gives_tensors = any("Tensor" in str(result.type) for result in each._schema.returns)
            if overload or (gives_tensors and not each._schema.is_mutable):
                found.append(each)
    return found


def operator(names: str, *bound: object, moves: bool = False) -> Callable[[C], C]:
    """Registers a converter. One that serves several operators tells them apart by `bound`, its first arguments."""

    def register(converter: C) -> C:
        for overload in overloads(names):
            OPERATORS[overload] = partial(converter, *bound)
            MOVING.update([overload] if moves else [])
        return converter

    return register


def with_an_axis(x: Value) -> Value:
    """PyTorch lets a scalar's axis be named, as if it were a vector."""
    return x if x.rank else x.reshape([1])
