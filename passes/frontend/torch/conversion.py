"""Walks the nodes of a graph, and converts each through the table of operators."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import import_module
from inspect import getfullargspec
from pkgutil import iter_modules
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from ocannlc.formats.errors import Error, UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.graph import Origin
from ocannlc.formats.ir.rows import Dim
from ocannlc.formats.ir.sizes import Named, Size
from ocannlc.lang.call_sites import CallSite
from ocannlc.lang.tensor import make
from ocannlc.passes.frontend.building.builder import Builder, Value
from ocannlc.passes.frontend.torch import operators
from ocannlc.passes.frontend.torch.registry import MOVING, OPERATORS, Call, example_of, overloads
from ocannlc.passes.frontend.torch.symbols import SYMBOLIC, Symbols
from ocannlc.passes.frontend.torch.tensors import TORCH_TYPES, element_type

for _family in iter_modules(operators.__path__):
    import_module(f"{operators.__name__}.{_family.name}")

# The first three have a condition. Tracing has settled the others.
CHECKS = overloads(
    "_assert_scalar.default _assert_async.default _assert_async.msg "
    "_assert_tensor_metadata.default sym_constrain_range_for_size.default"
)
_keywords_of = cache(lambda converter: getfullargspec(converter).kwonlyargs)
_FRAME = re.compile(r'File "(?:[^"]*[/\\])?([^"/\\]*)", line (\d+), in .*\n\s*(.*)')


def is_converted(target: object) -> bool:
    return target in OPERATORS


def is_number(node: Node) -> bool:
    """Whether it is arithmetic on sizes. Its example then says all there is to know."""
    return isinstance(example_of(node), (*SYMBOLIC, int, float))


def name_of(node: Node) -> str:
    """The node's operator, as users write it."""
    return str(node.target) if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")


def described(refusals: Mapping[Node, str]) -> str:
    """Each operator once, with the reason if there is one."""
    found = {name_of(node) + (f" ({reason})" if reason else "") for node, reason in refusals.items()}
    return ", ".join(sorted(found))


def tensors_around(node: Node) -> Iterator[torch.Tensor]:
    examples = tree_leaves(example_of([node, *node.all_input_nodes]))
    return (example for example in examples if isinstance(example, torch.Tensor))


def _site(node: Node) -> CallSite:
    """The innermost module that ran the node, and the innermost line."""
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    layer = re.sub(r"^L\['\w+'\]\.?", "", modules[-1]) if modules else ""
    *_, (file, line, code) = [("", "", ""), *_FRAME.findall(node.stack_trace or "")]
    place = f"{name_of(node)}{f' in {layer}' if layer else ''}{f' at {file}:{line}' if file else ''}"
    return CallSite(Origin(place, code), layer, node.name.rstrip("_0123456789"))


def _arguments(node: Node) -> tuple[list[Any], dict[str, Any]]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args), dict(node.kwargs)
    positional, keywords = list(node.args), {}
    for argument in node.target._schema.arguments[len(node.args) :]:
        value = node.kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return positional, keywords


class Conversion:
    def __init__(self) -> None:
        self.builder, self.symbols = Builder(), Symbols()
        # A node's value is a tensor, a tuple of them, or None.
        self.values: dict[Node, Any] = {}
        self.ports: list[Value] = []
        # What each call must satisfy, with the message if it does not.
        self.conditions: list[tuple[Value, str]] = []

    def input(self, name: str, dtype: DType, shape: list[Size]) -> Value:
        """An axis whose size is an expression is declared as a free size, which must equal that."""
        declared = [size if isinstance(size, int | Named) else Named(f"{name}.{n}") for n, size in enumerate(shape)]
        self.builder.site = CallSite(Origin(f"the input {name}"))
        tensor = make(graph.Input(name, output=tuple(map(Dim, declared)), explicit=True), dtype, (), self.builder.site)
        self.ports.append(self.builder.adopt(tensor, declared, inputs=frozenset([name])))
        return self.ports[-1].of_shape(shape)

    def argument(self, given: Any, *, widened: bool = False) -> Any:
        def converted(leaf: Any) -> Any:
            if isinstance(leaf, complex):
                raise UnsupportedError("complex numbers are not supported")
            if not isinstance(leaf, Node):
                return leaf
            if is_number(leaf):
                return self.symbols.size(example_of(leaf))
            value = self.values[leaf]
            return value.cast(value.dtype.widened) if widened and isinstance(value, Value) else value

        return map_aggregate(given, converted)

    def convert(self, node: Node) -> None:
        if node.target is operator.getitem and isinstance(source := node.args[0], Node) and not is_number(node):
            if source.target in OPERATORS and self.values[source]:
                self.values[node] = self.values[source][node.args[1]]
            else:
                self.stand_in_for(node)
        elif node.target in OPERATORS:
            self.builder.site = _site(node)
            self.values[node] = self._conformed(self._applied(node), example_of(node))
        elif node.target in CHECKS[:3]:
            self.require(self.argument(node.args[0]), f"a check fails: {''.join(node.args[1:2]) or node.name}")
        elif not (is_number(node) or node.target in CHECKS):
            raise UnsupportedError("")

    def require(self, holds: Value | Size, message: str) -> None:
        condition = holds.cast(DType.BOOL) if isinstance(holds, Value) else self.builder.scalar(holds, DType.BOOL)
        self.conditions.append((condition, message))

    def stand_in_for(self, node: Node) -> None:
        """Makes inputs of a node's results, so that its users can be tried."""

        def stand_in(example: Any) -> Value | None:
            if isinstance(example, SYMBOLIC):
                self.symbols.define(example, Named(node.name))
            if not (torch.is_tensor(example) and example.dtype in TORCH_TYPES.values()):
                return None
            self.symbols.bind(example.shape, [Named(f"{node.name}.{axis}") for axis in range(example.ndim)])
            return self.input(node.name, element_type(example.dtype), self.symbols.shape(example))

        self.values[node] = map_aggregate(example_of(node), stand_in)

    def convert_all(self, nodes: Iterable[Node]) -> dict[Node, str]:
        """The result has the nodes that are refused, each with the reason if its operator is known."""
        refusals = {}
        for node in (node for node in nodes if node.op == "call_function"):
            try:
                self.convert(node)
            except Error as error:
                refusals[node] = str(error)
                self.stand_in_for(node)
        return refusals

    def _applied(self, node: Node) -> Any:
        for example in tensors_around(node):
            element_type(example.dtype)
            if example.layout != torch.strided or example.is_nested or example.is_neg():
                raise UnsupportedError("only plain, strided tensors are supported")
        converter, (positional, keywords) = OPERATORS[node.target], _arguments(node)
        if keywords.get("generator"):
            raise UnsupportedError("a generator of its own is not supported")
        call, example = Call(self.builder, self.symbols, node, self.values), example_of(node)
        is_empty = torch.is_tensor(example) and any(type(size) is int and size == 0 for size in example.shape)
        if is_empty and self.symbols.keys() >= set(free_symbols(example.shape)):
            return call.filled(0)
        keywords = {name: keywords[name] for name in _keywords_of(converter.func) if name in keywords}
        positional, keywords = self.argument((positional, keywords), widened=node.target not in MOVING)
        return converter(call, *positional, **keywords)

    def _conformed(self, result: Any, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return tuple(self._conformed(*pair) for pair in zip(result, example, strict=True))
        if isinstance(example, SYMBOLIC):
            self.symbols.define(example, result)
        if not isinstance(example, torch.Tensor):
            return None
        # A size that data decides gets its symbol here.
        if result.rank == example.ndim and any(isinstance(size, torch.SymInt) for size in example.shape):
            self.symbols.bind(example.shape, result.shape)
        is_fixed = all(type(size) is int for size in result.shape)
        if result.rank != example.ndim or (is_fixed and all(type(size) is int for size in example.shape)):
            result = result.reshape(self.symbols.shape(example))
        return result.cast(element_type(example.dtype))
