"""Cuts a graph into segments, which are compiled, and the nodes between them, which PyTorch runs.

A view or a number costs nothing, so it belongs to neither side: each side that needs it makes it. So a segment gives
whole tensors, and a result that should be a view of another is one.
"""

import operator
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ocannlc.formats.config.settings import Settings
from ocannlc.passes.frontend.torch.conversion import CHECKS, Conversion, is_number, tensors_around
from ocannlc.passes.frontend.torch.registry import aten, example_of
from ocannlc.passes.frontend.torch.symbols import expression_of
from ocannlc.passes.frontend.torch.views import viewed_by
from ocannlc.torch_backend.calling import CompiledSegment
from ocannlc.torch_backend.translation import Segment, symbols_in

_CONVERTS = "ocannlc_converts"


def _is_bookkeeping(node: Node) -> bool:
    """PyTorch computes no tensor for it."""
    return is_number(node) or node.target in CHECKS or node.target is operator.getitem or bool(viewed_by(node))


def mark_what_converts(graph: Graph, device: torch.device) -> dict[Node, str]:
    """Tries each node. The result has those that are lacking, each with the reason if there is one to give."""
    trial, calls = Conversion(), [node for node in graph.nodes if node.op == "call_function"]
    for node in graph.nodes:
        if node.op != "call_function":
            trial.stand_in_for(node)
    refusals = trial.convert_all(calls)
    elsewhere = (node for node in calls if any(x.device != device for x in tensors_around(node)))
    refusals |= dict.fromkeys(elsewhere, f"it is not on {device}")
    for node in calls:
        source = node.args[0] if node.target is operator.getitem else None
        is_for_python = node.target in CHECKS or node.target is aten._local_scalar_dense.default
        node.meta[_CONVERTS] = not (node in refusals or is_for_python) and (
            source is None or source.meta.get(_CONVERTS)
        )
    return {node: reason for node, reason in refusals.items() if not _is_bookkeeping(node)}


def _is_shared(node: Node) -> bool:
    return bool(node.meta.get(_CONVERTS) and (is_number(node) or viewed_by(node)))


def _is_needed_outside(node: Node, members: set[Node]) -> bool:
    return any(_is_needed_outside(user, members) if _is_shared(user) else user not in members for user in node.users)


def _segment(members: list[Node], numbers: dict[Any, Node]) -> Segment:
    """`numbers` has a node for each symbol that is known by now."""
    nodes, inputs = dict[Node, None](), dict[Node, None]()

    def take(node: Node) -> None:
        for source in node.all_input_nodes:
            if not (source in nodes or is_number(source)):
                take(source) if _is_shared(source) else inputs.setdefault(source)
        nodes[node] = None

    for member in members:
        take(member)
    within = set(members)
    outputs = [node for node in members if torch.is_tensor(example_of(node)) and _is_needed_outside(node, within)]
    shown = {expression_of(size) for node in inputs for size in example_of(node).shape}
    around = [*nodes, *(source for node in nodes for source in node.all_input_nodes)]
    hidden = [numbers[symbol] for symbol in symbols_in(around) if symbol not in shown and symbol in numbers]
    return Segment(list(inputs), hidden, list(nodes), outputs)


class _Assembly:
    def __init__(self, settings: Settings, packs_weights: bool) -> None:
        self.settings, self.packs_weights = settings, packs_weights
        self.graph, self.copies = Graph(), dict[Node, Node]()
        self.waiting: list[Node] = []
        self.numbers: dict[Any, Node] = {}
        self.segments: dict[str, CompiledSegment] = {}

    def copy_of(self, node: Node) -> Node | None:
        """A result that an operator leaves out is None."""
        if node not in self.copies and _is_shared(node):
            self.copies[node] = self.graph.node_copy(node, self.copy_of)
        return self.copies.get(node)

    def _can_be_copied(self, node: Node) -> bool:
        return node in self.copies or (_is_shared(node) and all(map(self._can_be_copied, node.all_input_nodes)))

    def close_segment(self) -> None:
        known = {symbol: node for symbol, node in self.numbers.items() if self._can_be_copied(node)}
        segment, self.waiting = _segment(self.waiting, known), []
        if segment.outputs:
            name = f"segment{len(self.segments)}"
            self.segments[name] = CompiledSegment(segment, self.settings, packs_weights=self.packs_weights)
            results = self.graph.call_module(name, tuple(map(self.copy_of, [*segment.tensors, *segment.numbers])))
            for position, node in enumerate(segment.outputs):
                self.copies[node] = self.graph.call_function(operator.getitem, (results, position))

    def add(self, node: Node) -> None:
        # A truth that was read from a tensor is an equation in a symbol of its own.
        if is_number(node) and ((number := expression_of(example_of(node))).is_Symbol or not _is_shared(node)):
            self.numbers = dict.fromkeys(number.free_symbols, node) | self.numbers
        if node.meta.get(_CONVERTS):
            self.waiting += [] if _is_shared(node) else [node]
            return
        if node.op not in ("placeholder", "get_attr") and not all(map(self._can_be_copied, node.all_input_nodes)):
            self.close_segment()
        self.copies[node] = self.graph.node_copy(node, self.copy_of)


def with_segments(module: GraphModule, settings: Settings, *, packs_weights: bool) -> GraphModule:
    """The graph's nodes must have been marked."""
    assembly = _Assembly(settings, packs_weights)
    for node in module.graph.nodes:
        assembly.add(node)
    attributes = {node.target: attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
    return GraphModule(attributes | assembly.segments, assembly.graph)
