"""Recognises how exporters spell things: runs of nodes that mean one operator, and attributes that mean nothing."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

import onnx

from ocannlc.passes.frontend.onnx.functions import subgraphs
from ocannlc.passes.frontend.onnx.refusals import STANDARD_DOMAINS, operator_name

# For these, an empty attribute is a value and not a way to leave it out.
_EMPTY_MATTERS = ("Constant", "Einsum", "Squeeze")


def _is_empty(attribute: onnx.AttributeProto) -> bool:
    kinds = attribute.STRING, attribute.STRINGS, attribute.INTS, attribute.FLOATS
    given = attribute.s or attribute.strings or attribute.ints or attribute.floats or attribute.ref_attr_name
    return attribute.type in kinds and not given


def _without_empty_attributes(node: onnx.NodeProto) -> onnx.NodeProto:
    """Some converters write `auto_pad=""` or an empty list to mean the default."""
    # A copy of a subgraph would lose the names of its weights.
    if node.op_type in _EMPTY_MATTERS or subgraphs(node) or not any(map(_is_empty, node.attribute)):
        return node
    cleaned = deepcopy(node)
    cleaned.ClearField("attribute")
    cleaned.attribute.extend(attribute for attribute in node.attribute if not _is_empty(attribute))
    return cleaned


def attention_softmaxes(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The tensors whose NaNs are replaced, which is how PyTorch makes zeros of a softmax that is masked whole."""
    tested = {node.output[0]: node.input[0] for node in nodes if node.op_type == "IsNaN" and node.input and node.output}
    choices = (node.input for node in nodes if node.op_type == "Where" and len(node.input) == 3)
    return {otherwise for test, _, otherwise in choices if tested.get(test) == otherwise}


def with_idioms_joined(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[onnx.NodeProto, onnx.NodeProto]]:
    """Each node as written, and as it is converted, with its name in the table of operators.

    Log of ReduceSum of Exp becomes ReduceLogSumExp.
    """
    makers: dict[str, onnx.NodeProto] = {}

    def maker(node: onnx.NodeProto | None, operator: str) -> onnx.NodeProto | None:
        found = makers.get(node.input[0]) if node and node.input else None
        return found if found and found.op_type == operator else None

    for node in nodes:
        joined = node
        if node.domain in STANDARD_DOMAINS:
            node = joined = _without_empty_attributes(node)
            total = maker(node, "ReduceSum") if node.op_type == "Log" else None
            if total and (powers := maker(total, "Exp")) and powers.input:
                joined = deepcopy(total)
                joined.op_type, joined.input[0] = "ReduceLogSumExp", powers.input[0]
            makers.update(dict.fromkeys(node.output, node))
        else:
            joined = deepcopy(node)
            joined.op_type = operator_name(node)
        yield node, joined
