"""Runs of nodes that spell out an operator, and lose accuracy that the operator keeps."""

from collections.abc import Iterable, Iterator
from copy import deepcopy

import onnx

from ocannlc.passes.frontend.onnx.refusals import STANDARD_DOMAINS


def with_idioms_joined(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[onnx.NodeProto, onnx.NodeProto]]:
    """Each node as written, and as it is converted. Log of ReduceSum of Exp becomes ReduceLogSumExp."""
    makers: dict[str, onnx.NodeProto] = {}

    def maker(node: onnx.NodeProto | None, operator: str) -> onnx.NodeProto | None:
        found = makers.get(node.input[0]) if node and node.input else None
        return found if found and found.op_type == operator else None

    for node in nodes:
        joined = node
        if node.domain in STANDARD_DOMAINS:
            total = maker(node, "ReduceSum") if node.op_type == "Log" else None
            if total and (powers := maker(total, "Exp")) and powers.input:
                joined = deepcopy(total)
                joined.op_type, joined.input[0] = "ReduceLogSumExp", powers.input[0]
            makers.update(dict.fromkeys(node.output, node))
        yield node, joined
