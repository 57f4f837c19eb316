"""Reads an ONNX model, and makes its inputs, weights and outputs."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import onnx
from google.protobuf.message import DecodeError

from ocannlc.formats.errors import FormatError, InputError, UnsupportedError, suggestion
from ocannlc.formats.files import reading
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.graph import Origin
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.rows import Dim
from ocannlc.formats.ir.sizes import Extent, Named, calc
from ocannlc.lang.call_sites import CallSite
from ocannlc.lang.tensor import Tensor, cast, make
from ocannlc.passes.frontend.building.builder import Builder, Value
from ocannlc.passes.frontend.onnx.functions import nodes_within
from ocannlc.passes.frontend.onnx.ports import all_tensor_ports, assembled, taken_apart, tensor_ports
from ocannlc.passes.frontend.onnx.refusals import Refusals, functions_of, place_of
from ocannlc.passes.frontend.onnx.scopes import Conversion, Scope, standard_opset
from ocannlc.passes.frontend.onnx.short_integers import as_short
from ocannlc.passes.frontend.onnx.tensors import SHORT_INTEGERS, element_type
from ocannlc.passes.frontend.onnx.wire import without_large_data
from ocannlc.passes.frontend.selection import Selection

# What exporters write for a size that has no name. Axes that share such a word need not be equal.
_ANONYMOUS = re.compile(r"[\W_]*|-\d+|none|null|unk|unknown", re.IGNORECASE)


def _load(source: object) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(source, onnx.ModelProto):
        return source, None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected tensors by name, a path or an onnx.ModelProto; found {source!r:.60}")
    with reading(source) as file:
        is_mappable = os.path.isfile(source) and os.fstat(file.fileno()).st_size
        try:
            model = onnx.ModelProto.FromString(without_large_data(file) if is_mappable else file.read())
        except DecodeError:
            model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise FormatError(f"{source} is damaged, or not an ONNX model")
    return model, Path(source)


def _names(model: onnx.ModelProto) -> Iterator[str | bytes]:
    """Every name in the model. Protobuf gives bytes for a string that is not UTF-8."""
    tensors = list(model.graph.initializer)
    for node in nodes_within([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
        tensors += (attribute.t for attribute in node.attribute if attribute.HasField("t"))
    for tensor in tensors:
        yield tensor.name
        yield from (text for entry in tensor.external_data for text in (entry.key, entry.value))
    for port in (*model.graph.input, *model.graph.output):
        yield from (port.name, *(dim.dim_param for dim in port.type.tensor_type.shape.dim))


def declared_sizes(declared: onnx.ValueInfoProto) -> tuple[int | Named, ...] | None:
    """The sizes of an input or an output, or None if even its rank is open."""
    if not declared.type.HasField("tensor_type"):
        raise UnsupportedError("it is not a tensor")
    if not declared.type.tensor_type.HasField("shape"):
        return None
    sizes: list[int | Named] = []
    for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
        name = f"{declared.name}.{axis}" if _ANONYMOUS.fullmatch(dim.dim_param.strip()) else dim.dim_param
        sizes.append(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else Named(name.strip()))
    return tuple(sizes)


def _input(builder: Builder, declared: onnx.ValueInfoProto, given: Tensor | None, bound: Shape | None) -> Value:
    sizes = declared_sizes(declared) if bound is None else bound
    if sizes is None:
        raise UnsupportedError("it is not a tensor of known rank")
    dtype = element_type(declared.type.tensor_type.elem_type)
    site = CallSite(Origin(f"the ONNX input {declared.name}"))
    if given is None:
        operation = graph.Input(declared.name, output=tuple(map(Dim, sizes)), explicit=True)
        value = builder.adopt(make(operation, dtype, (), site), sizes, inputs=frozenset([declared.name]))
        return as_short(value, SHORT_INTEGERS.get(declared.type.tensor_type.elem_type), f"the input {declared.name}")
    given = cast(given, dtype)
    shape = tuple(
        calc("same", size, Extent(given.ref, axis)) if isinstance(size, int) else Extent(given.ref, axis)
        for axis, size in enumerate(sizes)
    )
    adapter = make(graph.Reshape(given.ref, shape, len(shape)), dtype, (given,), site)
    own = [size if isinstance(size, int) else Extent(adapter.ref, axis) for axis, size in enumerate(sizes)]
    return builder.adopt(adapter, own)


def _fixed(declared: onnx.ValueInfoProto, selection: Selection) -> onnx.TensorProto:
    sizes, dtype = declared_sizes(declared), element_type(declared.type.tensor_type.elem_type)
    cells = selection.cells(declared.name, dtype, None if sizes is None else tuple(map(Dim, sizes)))
    return onnx.numpy_helper.from_array(cells, declared.name)


def _selected_part(
    whole: onnx.GraphProto, selection: Selection
) -> tuple[Sequence[onnx.NodeProto], Sequence[onnx.ValueInfoProto], set[str]]:
    """The nodes that the chosen outputs need, those outputs, and the inputs and initializers that are left out.

    The other nodes are never looked at, so they may be unsupported. Any node's result can be an output.
    """
    outputs = {port.name: port for port in whole.output}
    results = [name for node in whole.node for name in node.output if name in selection.outputs]
    selection.check_names([port.name for port in all_tensor_ports(whole.input)], [*outputs, *results])
    if not selection.outputs:
        return whole.node, whole.output, set()
    needed, nodes = set(selection.outputs), []
    for node in reversed(whole.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(name for inner in nodes_within([node]) for name in inner.input if name)
    chosen = [outputs.get(name, onnx.ValueInfoProto(name=name)) for name in selection.outputs]
    leaves = {port.name for port in whole.input} | {tensor.name for tensor in whole.initializer}
    return nodes[::-1], chosen, leaves - needed


def import_model(
    source: object,
    given: Mapping[str, Tensor],
    selection: Selection,
    shapes: Mapping[str, Shape] = MappingProxyType({}),
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The model's outputs and its inputs.

    `given` supplies some inputs, in place of new ones. `shapes` replaces the declared shapes of others.
    An input that has such a shape, or is fixed, ignores its initializer.
    """
    model, path = _load(source)
    if damaged := next((name for name in _names(model) if isinstance(name, bytes)), None):
        raise FormatError(f"{path or 'the model'} is damaged: the name {damaged!r:.80} is not UTF-8")
    conversion = Conversion(model, path)
    scope = Scope(conversion, standard_opset(model.opset_import), {}, caveats=conversion.caveats)
    builder, values, refusals = conversion.builder, scope.values, conversion.refusals
    if model.graph.sparse_initializer:
        refusals.add("the model", "sparse initializers are not supported")
    builder.site = CallSite(Origin("the ONNX initializers"))
    ports = {port.name: port for port in all_tensor_ports(model.graph.input)}
    nodes, outputs, unneeded = _selected_part(model.graph, selection)
    unneeded |= {part.name for port in model.graph.input if port.name in unneeded for part in tensor_ports(port)}
    replaced = {*shapes, *selection.fixed}
    for tensor in model.graph.initializer:
        if tensor.name not in replaced and tensor.name not in unneeded:
            with refusals.noting(f"the initializer {tensor.name}"):
                scope.define(tensor.name, conversion.constant(tensor, tensor.name))
    for name in selection.fixed:
        scope.define(name, conversion.constant(_fixed(ports[name], selection), None))
    constants = {tensor.name for tensor in model.graph.initializer if tensor.name not in shapes} | {*selection.fixed}
    declared = {name: port for name, port in ports.items() if name not in constants and name not in unneeded}
    for name in given:
        if name not in declared:
            raise InputError(f"the model has no input {name!r}{suggestion(name, declared)}")
    for name, entry in declared.items():
        with refusals.noting(f"the input {name}"):
            values[name] = _input(builder, entry, given.get(name), shapes.get(name))
    inputs = [value.tensor for name in declared if isinstance(value := values.get(name), Value)]
    tensors = {name: value for name in ports if isinstance(value := values.get(name), Value)}
    for port in model.graph.input:
        if all(part.name in tensors for part in tensor_ports(port)):
            builder.site = CallSite(Origin(f"the ONNX input {port.name}"))
            values[port.name] = assembled(port, tensors)
    scope.convert(nodes)
    if refusals:
        raise refusals.error()
    results: dict[str, Value] = {}
    for port in outputs:
        builder.site = CallSite(Origin(f"the ONNX output {port.name}"))
        results |= taken_apart(builder, port, scope.value(port.name))
    updates = builder.updates()
    return {name: replace(value.tensor, updates=updates) for name, value in results.items()}, inputs


def survey(model: onnx.ModelProto) -> None:
    """Refuses what no inputs could make acceptable. It leaves subgraphs, because a branch may never be taken."""
    refusals, opset = Refusals(functions_of(model)), standard_opset(model.opset_import)
    for port in all_tensor_ports(model.graph.input):
        with refusals.noting(f"the input {port.name}"):
            declared_sizes(port)
            element_type(port.type.tensor_type.elem_type)
    for port in all_tensor_ports(model.graph.output):
        if port.type.WhichOneof("value") not in (None, "tensor_type"):
            refusals.add(f"the output {port.name}", "it is not a tensor")
    for tensor in model.graph.initializer:
        with refusals.noting(f"the initializer {tensor.name}"):
            element_type(tensor.data_type)
    for node in model.graph.node:
        refusals.survey(node, opset, place_of(node), place_of(node), branches=False)
    if refusals:
        raise refusals.error()
