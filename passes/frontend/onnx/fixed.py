"""Which float initializers are not for training. ONNX does not say, but their uses and PyTorch's notes do."""

import re
from collections.abc import Iterator

import onnx

from ocannlc.passes.frontend.onnx.functions import nodes_within

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


def _note(noted: onnx.GraphProto | onnx.ValueInfoProto, key: str) -> str:
    return next(
        (entry.value for entry in noted.metadata_props if entry.key == key and isinstance(entry.value, str)), ""
    )


def _fixed_in_pytorch(graph: onnx.GraphProto) -> Iterator[str]:
    """An initializer with no note may come from parameters, as a fused bias does, unless it is a scalar."""
    if not (signature := _note(graph, _SIGNATURE)):
        return
    parameters = set(re.findall(r": PARAMETER target='([^']*)'", signature))
    notes = {noted.name: noted for noted in (*graph.value_info, *graph.input)}
    for tensor in graph.initializer:
        noted = notes.get(tensor.name, onnx.ValueInfoProto())
        sources = re.findall(r"'([^']*)'", _note(noted, _FOLDED_FROM))
        if kind := _note(noted, _KIND):
            fixed = kind != "PARAMETER"
        else:
            fixed = bool(sources or not tensor.dims) and parameters.isdisjoint([tensor.name, *sources])
        if fixed:
            yield tensor.name


def fixed_initializers(graph: onnx.GraphProto) -> set[str]:
    batch_norms = (node for node in nodes_within(graph.node) if node.op_type == "BatchNormalization")
    return {*(name for node in batch_norms for name in node.input[3:]), *_fixed_in_pytorch(graph)}
