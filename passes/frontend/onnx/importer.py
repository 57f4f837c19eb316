"""Walks an ONNX graph, and converts each node through the table of operators."""

import inspect
import os
from collections import Counter
from collections.abc import Mapping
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
from ocannlc.passes.frontend.onnx.registry import FIRST_OPSET, OPERATORS, converter_for
from ocannlc.passes.frontend.onnx.tensors import TensorReader, element_type

__all__ = ["OPERATOR_MODULES", "import_model"]

OPERATOR_MODULES = (arithmetic, layers, movement, windows)
_STANDARD = ("", "ai.onnx")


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


def _opset(model: onnx.ModelProto) -> int:
    """The standard opset. Whatever operators are missing are reported together."""
    opset = max((entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=0)
    missing = Counter(
        node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
        for node in model.graph.node
        if node.domain not in _STANDARD or node.op_type not in OPERATORS
    )
    if missing:
        listed = (name if count == 1 else f"{name} ({count} nodes)" for name, count in sorted(missing.items()))
        raise UnsupportedError(f"the model uses operators that are not supported: {', '.join(listed)}")
    last, used = onnx.defs.onnx_opset_version(), {node.op_type for node in model.graph.node}
    # An older model is welcome if none of its operators has changed since.
    first = max(
        (onnx.defs.get_schema(name, FIRST_OPSET).since_version for name in used if onnx.defs.has(name, FIRST_OPSET)),
        default=1,
    )
    if not first <= opset <= last:
        raise UnsupportedError(f"the model has opset {opset}; opsets {FIRST_OPSET} to {last} are supported")
    if model.graph.sparse_initializer:
        raise UnsupportedError("sparse initializers are not supported")
    return int(opset)


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self.opset = _opset(model)
        self.reader = TensorReader(path)
        self.builder = Builder()
        self.values: dict[str, Value] = {}
        self.context = onnx.checker.C.CheckerContext()
        self.context.ir_version = min(model.ir_version, onnx.IR_VERSION)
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
            raise UnsupportedError(f"the input {declared.name!r} is not a tensor of known rank")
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

    def convert(self, node: onnx.NodeProto) -> None:
        try:
            # The checker would look for external data in the working directory.
            if not node.domain and not any(attribute.t.external_data for attribute in node.attribute):
                onnx.checker.check_node(node, self.context)
        except onnx.checker.ValidationError as error:
            raise FormatError(str(error).splitlines()[0]) from None
        converter = converter_for(node.op_type, max(self.opset, FIRST_OPSET))
        accepted = inspect.getfullargspec(converter).kwonlyargs
        if unknown := [attribute.name for attribute in node.attribute if attribute.name not in accepted]:
            raise UnsupportedError(f"its attribute {', '.join(unknown)} is not supported")
        keywords = {attribute.name: self.attribute(attribute) for attribute in node.attribute}
        if "outputs" in accepted:
            keywords["outputs"] = len(node.output)
        made = converter(self.builder, *(self.value(name) if name else None for name in node.input), **keywords)
        results = [made] if isinstance(made, Value) else made
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"only its first {len(results)} outputs are supported")
        self.values.update(zip(node.output, results, strict=False))


def import_model(source: object, given: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The model's outputs and its inputs. `given` supplies some inputs, in place of new ones."""
    model, path = _load(source)
    importer = _Importer(model, path)
    builder, values = importer.builder, importer.values
    builder.origin, builder.hint = Origin("the ONNX initializers"), "constant"
    for tensor in model.graph.initializer:
        values[tensor.name] = importer.constant(tensor, tensor.name)
    declared = [declared for declared in model.graph.input if declared.name not in values]
    for name in given:
        if name not in (names := [entry.name for entry in declared]):
            raise InputError(f"the model has no input {name!r}{suggestion(name, names)}")
    values.update((entry.name, importer.input(entry, given.get(entry.name))) for entry in declared)
    inputs = [values[entry.name].tensor for entry in declared]
    for node in model.graph.node:
        builder.origin = Origin(f"the {node.op_type} node {node.name or ', '.join(node.output[:1])}")
        builder.hint = node.op_type.lower()
        try:
            importer.convert(node)
        except Error as error:
            raise type(error)(f"{builder.origin.place}: {error}") from None
    return {output.name: importer.output(output) for output in model.graph.output}, inputs
