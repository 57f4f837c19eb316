"""Function bodies: those of a model, and those by which ONNX defines some of its operators."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

import numpy as np
import onnx

from ocannlc.formats.errors import FormatError
from ocannlc.passes.frontend.building.builder import Value

# The operators whose bodies lose no accuracy. Softplus's overflows, for one, so it has a converter.
EXPANDED = frozenset(
    {
        *("Attention", "CausalConvWithState", "LinearAttention", "RotaryEmbedding"),
        *("GeGLU", "Shrink", "SwiGLU", "Swish", "ThresholdedRelu"),
        *("BlackmanWindow", "HammingWindow", "HannWindow"),
        *("CenterCropPad", "GroupedMatMul"),
        *("Pack", "Unpack"),
    }
)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nodes_within(graph.node)


def outputs_within(body: onnx.GraphProto) -> Iterator[str]:
    """The outputs of a subgraph and of those within it, any of which may be a name from outside."""
    inner = (attribute.g for node in nodes_within(body.node) for attribute in node.attribute if attribute.HasField("g"))
    return (port.name for graph in (body, *inner) for port in graph.output)


def _type(value: Value | None) -> bytes:
    if value is None:
        return b""
    shape = [size if isinstance(size, int) else None for size in value.shape]
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype.numpy))
    return bytes(onnx.helper.make_tensor_type_proto(code, shape).SerializeToString())


def standard_body(node: onnx.NodeProto, opset: int, inputs: Sequence[Value | None]) -> onnx.FunctionProto:
    schema = onnx.defs.get_schema(node.op_type, opset)
    tailored = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = tailored or schema.function_opset_versions  # type: ignore[attr-defined]
    version = max((version for version in versions if version <= opset), default=min(versions))
    if tailored:
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        try:
            text = build(version, node.SerializeToString(), list(map(_type, inputs)))
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise FormatError(str(error)) from None
    else:
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise FormatError("its inputs and attributes do not fit together")
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function


def specialised(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The body's nodes, with the call's attributes in place of references, and without the inputs that it omits."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    omitted = set(function.input) - {own for own, name in zip(function.input, call.input, strict=False) if name}
    body = [deepcopy(node) for node in function.node]
    for node in nodes_within(body):
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return body
