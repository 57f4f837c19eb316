"""Reads the notes that PyTorch's exporter leaves in a model. They tell what ONNX cannot about training it."""

import ast
import re
from collections.abc import Iterator

import onnx

from ocannlc.formats.frozen import frozen
from ocannlc.passes.frontend.onnx.functions import nodes_within

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FX_NODE = re.compile(r"%(\w+) : [^=]*=[^=]*= call_function\[target=torch\.ops\.([\w.]+)\]\(args = (.*), kwargs = ")


def note(noted: onnx.GraphProto | onnx.NodeProto | onnx.ValueInfoProto, key: str) -> str:
    entries = (entry.value for entry in noted.metadata_props if entry.key == key)
    return next((value for value in entries if isinstance(value, str)), "")


@frozen
class AtenCall:
    """The PyTorch operation that an ONNX node is a part of. All is empty for a node with no note."""

    name: str = ""
    # Such as `max`, with the overload `dim`.
    operator: str = ""
    overload: str = ""
    # As Python text, with `%name` for each tensor.
    arguments: str = ""

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%(\w+)", self.arguments)

    def number(self, position: int, default: float = 0) -> float:
        """The argument at this position, if it is given as a number or a bool."""
        try:
            value = ast.literal_eval(re.sub(r"%\w+", "None", self.arguments))[position]
        except (SyntaxError, ValueError, TypeError, LookupError):
            return default
        return value if isinstance(value, int | float) else default

    @property
    def is_training_batch_norm(self) -> bool:
        """Whether it normalizes by the batch's statistics, and updates running ones."""
        return "batch_norm" in self.operator and self.overload == "default" and self.number(5) is True


def aten_call(node: onnx.NodeProto) -> AtenCall:
    if not (found := _FX_NODE.match(note(node, "pkg.torch.onnx.fx_node"))):
        return AtenCall()
    operator, _, overload = found[2].removeprefix("aten.").partition(".")
    return AtenCall(found[1], operator, overload, found[3])


def targets(graph: onnx.GraphProto, kind: str) -> dict[str, str]:
    """The module's tensors of one kind, such as PARAMETER: from the names that calls use to those in the module."""
    return dict(re.findall(rf"\b(\w+): {kind} target='([^']*)'", note(graph, SIGNATURE)))


def folded_from(noted: onnx.ValueInfoProto) -> list[str]:
    return re.findall(r"'([^']*)'", note(noted, "pkg.onnxscript.optimizer.folded_from"))


def _fixed_in_pytorch(graph: onnx.GraphProto) -> Iterator[str]:
    """An initializer with no note may come from parameters, as a fused bias does, unless it is a scalar."""
    if not note(graph, SIGNATURE):
        return
    parameters = set(targets(graph, "PARAMETER").values())
    notes = {noted.name: noted for noted in (*graph.value_info, *graph.input)}
    for tensor in graph.initializer:
        noted = notes.get(tensor.name, onnx.ValueInfoProto())
        sources = folded_from(noted)
        if kind := note(noted, "pkg.torch.export.graph_signature.InputSpec.kind"):
            fixed = kind != "PARAMETER"
        else:
            fixed = bool(sources or not tensor.dims) and parameters.isdisjoint([tensor.name, *sources])
        if fixed:
            yield tensor.name


def fixed_initializers(graph: onnx.GraphProto) -> set[str]:
    """The initializers that are not for training."""
    batch_norms = (node for node in nodes_within(graph.node) if node.op_type == "BatchNormalization")
    return {*(name for node in batch_norms for name in node.input[3:]), *_fixed_in_pytorch(graph)}
