"""A model's inputs and outputs that are sequences or optionals. Each is several ports, which are tensors."""

from collections.abc import Iterable, Mapping

import onnx
from onnx.helper import make_tensor_value_info, make_value_info

from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.containers import CELLS, PRESENT, SHAPES
from ocannlc.passes.frontend.building.builder import Builder, Value
from ocannlc.passes.frontend.onnx.containers import (
    AnyValue,
    ItemShape,
    OptionalValue,
    TensorSequence,
    cell_counts,
    packed_sequence,
)
from ocannlc.passes.frontend.onnx.operators.packing import as_optional, packed
from ocannlc.passes.frontend.onnx.operators.sequences import element_of
from ocannlc.passes.frontend.onnx.tensors import element_type


def _content(port: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """An optional's content. Its sizes are its own, because an absent one has none that could equal another input's."""
    content = make_value_info(port.name, port.type.optional_type.elem_type)
    for dim in content.type.tensor_type.shape.dim:
        dim.ClearField("dim_param")
    return content


def _is_sequence(port: onnx.ValueInfoProto) -> bool:
    return bool(port.type.sequence_type.elem_type.HasField("tensor_type"))


def tensor_ports(port: onnx.ValueInfoProto) -> list[onnx.ValueInfoProto]:
    if port.type.HasField("optional_type"):
        return [make_tensor_value_info(port.name + PRESENT, onnx.TensorProto.BOOL, []), *tensor_ports(_content(port))]
    if not _is_sequence(port):
        return [port]
    item = port.type.sequence_type.elem_type.tensor_type
    table = [None, len(item.shape.dim)] if item.HasField("shape") else None
    return [
        make_tensor_value_info(port.name + CELLS, item.elem_type, [None]),
        make_tensor_value_info(port.name + SHAPES, onnx.TensorProto.INT64, table),
    ]


def all_tensor_ports(ports: Iterable[onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
    return [part for port in ports for part in tensor_ports(port)]


def assembled(port: onnx.ValueInfoProto, tensors: Mapping[str, Value]) -> AnyValue:
    """An input, from the values of its ports."""
    if port.type.HasField("optional_type"):
        return OptionalValue(tensors[port.name + PRESENT], assembled(_content(port), tensors))
    if not _is_sequence(port):
        return tensors[port.name]
    cells, shapes = tensors[port.name + CELLS].of_rank(1), tensors[port.name + SHAPES].of_rank(2)
    builder, (length, rank) = cells.builder, shapes.shape
    assert isinstance(rank, int)
    dims = port.type.sequence_type.elem_type.tensor_type.shape.dim
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in dims] or [None] * rank
    declared = builder.literal([size or -1 for size in sizes])
    shown = ", ".join(str(size or "?") for size in sizes)
    fits = (declared < 0).where(shapes > -1, shapes.apply("eq", declared))
    shapes = shapes.requiring(fits, f"each item of the input {port.name} must have the shape [{shown}]")
    is_whole = cell_counts(shapes).total().apply("eq", builder.scalar(cells.shape[0], DType.I64))
    cells = cells.requiring(is_whole, f"{port.name}{CELLS} must have as many cells as {port.name}{SHAPES} describes")
    if length == 0 and cells.shape == (0,):
        return TensorSequence(cells.dtype)
    return packed_sequence(cells, shapes, ItemShape(tuple(sizes)))


def taken_apart(builder: Builder, port: onnx.ValueInfoProto, value: AnyValue) -> dict[str, Value]:
    """The ports of an output. Its declared shape is not checked, because exporters leave stale ones."""
    kind = port.type.WhichOneof("value")
    if kind == "optional_type" or (kind is None and isinstance(value, OptionalValue)):
        optional = as_optional(builder, value)
        content = taken_apart(builder, _content(port), optional.content) if optional.content else {}
        return {port.name + PRESENT: optional.present} | content
    value = element_of(value)
    assert not isinstance(value, OptionalValue)
    own = "tensor_type" if isinstance(value, Value) else "sequence_type"
    if kind not in (None, own):
        declared, found = (name.removesuffix("_type") for name in (kind, own))
        raise FormatError(f"the output {port.name!r} is declared as a {declared}, and is a {found}")
    code = port.type.tensor_type.elem_type or port.type.sequence_type.elem_type.tensor_type.elem_type
    if code and (dtype := element_type(code)) is not value.dtype:
        raise FormatError(f"the output {port.name!r} is declared as {dtype}, and is {value.dtype}")
    if isinstance(value, Value):
        return {port.name: value}
    sequence = packed(builder, value)
    return {port.name + CELLS: sequence.cells, port.name + SHAPES: sequence.shapes}
