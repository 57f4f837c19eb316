"""Walks an ONNX graph, and converts each node through the table of operators."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ocannlc.formats import graph
from ocannlc.formats.data import Inline
from ocannlc.formats.errors import Error, FormatError, InputError, UnsupportedError, suggestion
from ocannlc.formats.files import reading
from ocannlc.formats.graph import Origin
from ocannlc.formats.rows import Dim
from ocannlc.formats.sizes import Extent, Named, calc
from ocannlc.lang.tensor import Tensor, cast, make
from ocannlc.passes.frontend.onnx import arithmetic, layers, movement, windows
from ocannlc.passes.frontend.onnx.builder import Builder, Value
from ocannlc.passes.frontend.onnx.folding import MAX_KNOWN_CELLS, as_cells
from ocannlc.passes.frontend.onnx.narrow import in_f32
from ocannlc.passes.frontend.onnx.refusals import STANDARD_DOMAINS, Refusals
from ocannlc.passes.frontend.onnx.registry import FIRST_OPSET, OPERATORS, converter_for
from ocannlc.passes.frontend.onnx.tensors import TensorReader, element_type

__all__ = ["OPERATORS", "OPERATOR_MODULES", "import_model"]

OPERATOR_MODULES = (arithmetic, layers, movement, windows)


def _load(source: object) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(source, onnx.ModelProto):
        return source, None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected tensors by name, a path or an onnx.ModelProto; found {source!r:.60}")
    with reading(source) as file:
        try:
            model = onnx.ModelProto.FromString(file.read())
        except DecodeError:
            model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise FormatError(f"{source} is damaged, or not an ONNX model")
    return model, Path(source)


def _names(model: onnx.ModelProto) -> Iterator[str | bytes]:
    """Protobuf gives bytes for a string that is not UTF-8."""
    tensors = list(model.graph.initializer)
    for node in model.graph.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
        tensors += (attribute.t for attribute in node.attribute if attribute.HasField("t"))
    for tensor in tensors:
        yield tensor.name
        yield from (text for entry in tensor.external_data for text in (entry.key, entry.value))
    for port in (*model.graph.input, *model.graph.output):
        yield from (port.name, *(dim.dim_param for dim in port.type.tensor_type.shape.dim))


def _opset(model: onnx.ModelProto) -> int:
    opset = max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)
    if opset > (last := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"the model has opset {opset}; opsets {FIRST_OPSET} to {last} are supported")
    return max(int(opset), 0)


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self.opset = _opset(model)
        self.reader = TensorReader(path)
        self.builder = Builder()
        self.values: dict[str, Value] = {}
        self.context = onnx.checker.C.CheckerContext()
        self.context.ir_version = min(max(model.ir_version, 0), onnx.IR_VERSION)
        self.context.opset_imports = {"": self.opset}
        self.statistics = {
            name for node in model.graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]
        }

    def constant(self, tensor: onnx.TensorProto, name: str | None) -> Value:
        """Float initializers are weights. Small tensors of other kinds fold into the program."""
        dtype, shape, data = element_type(tensor.data_type), tuple(tensor.dims), self.reader.data(tensor)
        cells = None
        if isinstance(data, Inline) and prod(shape) <= MAX_KNOWN_CELLS:
            cells = as_cells(np.frombuffer(data.cells, dtype.numpy).tolist(), shape)
            if not (name and dtype.is_float and cells.size):
                return self.builder.add(graph.Literal(tuple(cells.flat), shape), dtype, shape)
        trainable = bool(name) and dtype.is_float and name not in self.statistics
        param = graph.Param(name, data, (), tuple(map(Dim, shape)), trainable, explicit=True)
        return self.builder.adopt(make(param, dtype, (), self.builder.origin, "constant"), shape, cells)

    def input(self, declared: onnx.ValueInfoProto, given: Tensor | None) -> Value:
        kind = declared.type.tensor_type
        if not kind.HasField("shape"):
            raise UnsupportedError("it is not a tensor of known rank")
        dtype, origin = element_type(kind.elem_type), Origin(f"the ONNX input {declared.name}")
        sizes = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else Named(dim.dim_param or f"{declared.name}.{axis}")
            for axis, dim in enumerate(kind.shape.dim)
        )
        if given is None:
            operation = graph.Input(declared.name, output=tuple(map(Dim, sizes)), explicit=True)
            return self.builder.adopt(make(operation, dtype, (), origin), sizes)
        given = cast(given, dtype)
        shape = tuple(
            calc("same", size, Extent(given.ref, axis)) if isinstance(size, int) else Extent(given.ref, axis)
            for axis, size in enumerate(sizes)
        )
        adapter = make(graph.Reshape(given.ref, shape, len(shape)), dtype, (given,), origin)
        own = [size if isinstance(size, int) else Extent(adapter.ref, axis) for axis, size in enumerate(sizes)]
        return self.builder.adopt(adapter, own)

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.constant(value, None)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise FormatError(f"{name!r} is not an input, an initializer or an earlier node's output")
        return self.values[name]

    def output(self, declared: onnx.ValueInfoProto) -> Tensor:
        """Its declared shape is not checked, because exporters leave stale ones, and runtimes accept them."""
        value, code = self.value(declared.name), declared.type.tensor_type.elem_type
        if code and (dtype := element_type(code)) is not value.dtype:
            raise FormatError(f"the output {declared.name!r} is declared as {dtype}, and is {value.dtype}")
        return value.tensor

    def check(self, node: onnx.NodeProto) -> None:
        # The checker knows the standard domain only as "", and would look for external data in the working directory.
        if node.domain or any(attribute.t.external_data for attribute in node.attribute):
            node = copy(node)
            node.domain = ""
            for attribute in node.attribute:
                if attribute.t.external_data:
                    attribute.t.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1)))
        try:
            onnx.checker.check_node(node, self.context)
        except onnx.checker.ValidationError as error:
            raise FormatError(str(error).splitlines()[0]) from None

    def convert(self, node: onnx.NodeProto) -> None:
        self.check(node)
        converter = converter_for(node.op_type, self.opset)
        signature = inspect.getfullargspec(converter)
        if unknown := [attribute.name for attribute in node.attribute if attribute.name not in signature.kwonlyargs]:
            raise UnsupportedError(f"its attribute {', '.join(unknown)} is not supported")
        required = len(node.input) if signature.varargs else len(signature.args) - len(signature.defaults or ()) - 1
        if not all(node.input[:required]):
            raise FormatError("an input that it needs is left out")
        keywords = {attribute.name: self.attribute(attribute) for attribute in node.attribute}
        if "outputs" in signature.kwonlyargs:
            keywords["outputs"] = len(node.output)

        def results(inputs: Sequence[Value | None]) -> Sequence[Value]:
            made = converter(self.builder, *inputs, **keywords)
            return [made] if isinstance(made, Value) else made

        inputs = [self.value(name) if name else None for name in node.input]
        self.values.update(zip(node.output, in_f32(node.op_type, inputs, results), strict=False))


def import_model(source: object, given: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The model's outputs and its inputs. `given` supplies some inputs, in place of new ones."""
    model, path = _load(source)
    if damaged := next((name for name in _names(model) if isinstance(name, bytes)), None):
        raise FormatError(f"{path or 'the model'} is damaged: the name {damaged!r:.80} is not UTF-8")
    importer = _Importer(model, path)
    builder, values, refusals = importer.builder, importer.values, Refusals(importer.opset)
    if model.graph.sparse_initializer:
        refusals.add("the model", "sparse initializers are not supported")
    builder.origin, builder.hint = Origin("the ONNX initializers"), "constant"
    for tensor in model.graph.initializer:
        with refusals.noting(f"the initializer {tensor.name}"):
            values[tensor.name] = importer.constant(tensor, tensor.name)
    initialized = {tensor.name for tensor in model.graph.initializer}
    declared = {entry.name: entry for entry in model.graph.input if entry.name not in initialized}
    for name in given:
        if name not in declared:
            raise InputError(f"the model has no input {name!r}{suggestion(name, declared)}")
    for name, entry in declared.items():
        with refusals.noting(f"the input {name}"):
            values[name] = importer.input(entry, given.get(name))
    inputs = [values[name].tensor for name in declared if name in values]
    for node in model.graph.node:
        place = f"the {node.op_type} node {node.name or ', '.join(node.output[:1])}"
        builder.origin, builder.hint = Origin(place), node.op_type.lower()
        if not refusals.admits(node, place):
            continue
        try:
            with refusals.noting(place):
                importer.convert(node)
        except Error as error:
            # After a refusal, a node may fail only for want of the refused one's outputs.
            if not refusals:
                raise type(error)(f"{place}: {error}") from None
    if refusals:
        raise refusals.error()
    return {output.name: importer.output(output) for output in model.graph.output}, inputs
