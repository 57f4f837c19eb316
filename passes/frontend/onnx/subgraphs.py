"""The bodies of If, Loop, Scan and SequenceMap, as their converters get them."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from ocannlc.formats.errors import FormatError
from ocannlc.formats.frozen import frozen
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.onnx.containers import AnyValue
from ocannlc.passes.frontend.onnx.functions import nodes_within, outputs_within, subgraphs


@frozen
class Subgraph:
    """A call converts it for some inputs. It reads outer names through `entered`, and `on_trial` notes no refusal."""

    graph: onnx.GraphProto
    convert: Callable[..., list[AnyValue]]

    def __call__(self, *inputs: AnyValue, **options: Any) -> list[AnyValue]:
        return self.convert(self.graph, *inputs, **options)


def only_tensors(results: Sequence[AnyValue]) -> list[Value]:
    tensors = [result for result in results if isinstance(result, Value)]
    if len(tensors) < len(results):
        raise FormatError("its body gives a sequence or an optional where it must give a tensor")
    return tensors


def _read_within(node: onnx.NodeProto) -> list[str]:
    """The names that a node's subgraphs read."""
    bodies = subgraphs(node)
    inputs = [name for body in bodies for inner in nodes_within(body.node) for name in inner.input]
    return inputs + [name for body in bodies for name in outputs_within(body)]


def _longer(node: onnx.NodeProto, name: str) -> str | None:
    """The node's output that is this sequence with any more items at its end, if that is all it does with it."""
    if node.op_type == "If":
        for number, result in enumerate(node.output):
            if all(_is_appended_to(body, name, number) for body in subgraphs(node)):
                return str(result)
    if (inputs := list(node.input)).count(name) != 1 or name in _read_within(node):
        return None
    if node.op_type == "Loop":
        state = inputs.index(name) - 2
        is_kept = 0 <= state < len(node.output) and all(only_appends(body, state) for body in subgraphs(node))
        return str(node.output[state]) if is_kept else None
    is_append = node.op_type in ("Identity", "SequenceInsert") and inputs[0] == name and not any(inputs[2:])
    return str(node.output[0]) if is_append and node.output else None


def _is_appended_to(body: onnx.GraphProto, name: str, output: int) -> bool:
    outputs = [port.name for port in body.output]
    reads = [{*node.input, *_read_within(node)} for node in body.node]
    for node, read in zip(body.node, reads, strict=True):
        if name in read:
            is_read_again = name in outputs or sum(name in other for other in reads) > 1
            if is_read_again or not (longer := _longer(node, name)):
                return False
            name = longer
    return outputs[output : output + 1] == [name] and outputs.count(name) == 1


def only_appends(body: onnx.GraphProto, state: int) -> bool:
    """Whether a Loop's body does nothing with a part of its state but add items to its end."""
    return state + 2 < len(body.input) and _is_appended_to(body, body.input[state + 2].name, state + 1)
