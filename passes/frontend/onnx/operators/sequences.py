"""Sequences and optionals. While its length and positions are known when compiling, a sequence is a list."""

from collections.abc import Sequence

import onnx

from ocannlc.formats.errors import FormatError, ShapeError, UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.control.bodies import Entered
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size, calc
from ocannlc.passes.frontend.building.bodies import LoopBuilder, row_of
from ocannlc.passes.frontend.building.builder import Builder, Value
from ocannlc.passes.frontend.building.folding import MAX_KNOWN_CELLS
from ocannlc.passes.frontend.compositions.movement import ceiling_quotient, covered_by, pieces
from ocannlc.passes.frontend.onnx.containers import (
    AnySequence,
    AnyValue,
    EachTrip,
    OptionalValue,
    PackedSequence,
    TensorSequence,
    each_tensor,
)
from ocannlc.passes.frontend.onnx.operators import packing
from ocannlc.passes.frontend.onnx.operators.movement import squeeze, unsqueeze
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.subgraphs import Subgraph, only_tensors
from ocannlc.passes.frontend.onnx.tensors import element_type

MOST_LISTED = 1024
_OF_A_SEQUENCE = (
    *("SequenceAt", "SequenceInsert", "SequenceErase", "SequenceLength"),
    *("ConcatFromSequence", "SequenceMap"),
)
# operator: the first of its inputs that may be of any kind
_OF_ANY_KIND = {
    **dict.fromkeys(("Identity", "Optional", "OptionalHasElement", "OptionalGetElement"), 0),
    "SequenceMap": 1,
    "Loop": 2,
}


def check_kinds(node: onnx.NodeProto, inputs: Sequence[AnyValue | None]) -> None:
    """Checks that the node has sequences and tensors each where it takes them."""
    for number, (name, value) in enumerate(zip(node.input[: _OF_ANY_KIND.get(node.op_type)], inputs, strict=False)):
        listed = node.op_type in _OF_A_SEQUENCE and number == 0
        if value and not isinstance(value, AnySequence if listed else Value):
            raise FormatError(f"its input {name!r} must be a {'sequence' if listed else 'tensor'}")


def _length(sequence: AnySequence) -> Size:
    return len(sequence.items) if isinstance(sequence, TensorSequence) else sequence.length


def _known_position(sequence: TensorSequence, position: Value | None, extra: int = 0) -> int | None:
    """A position counted from the start, or the last one if it is left out. `extra` places lie past the end."""
    count = len(sequence.items)
    at = position.reshape(()).number() if position else -1
    if at is None and not count + extra:
        raise ShapeError("its sequence is empty")
    if at is not None and not -count <= at < count + extra:
        raise ShapeError(f"there is no position {at} in a sequence of {count}")
    return at + count if at is not None and at < 0 else at


def _checked_position(builder: Builder, sequence: AnySequence, position: Value | None, extra: int = 0) -> Value:
    """As `_known_position`, when the call runs."""
    count = builder.scalar(_length(sequence), DType.I64)
    at = position.reshape(()).cast(DType.I64) if position else builder.scalar(-1, DType.I64)
    at = (at < 0).where(at + count, at)
    is_inside = (at > -1).apply("and", at < count + extra)
    return at.requiring(is_inside, f"the position of {builder.site.origin.place} lies outside its sequence")


operator("SequenceLength")(lambda sequence, *, builder: builder.scalar(_length(sequence), DType.I64))


@operator("SequenceEmpty")
def empty(*, dtype: int = onnx.TensorProto.FLOAT) -> TensorSequence:
    return TensorSequence(element_type(dtype))


@operator("SequenceConstruct")
def construct(*items: Value) -> TensorSequence:
    return TensorSequence(items[0].dtype, items)


@operator("SequenceAt")
def item_at(sequence: AnySequence, position: Value) -> Value:
    if isinstance(sequence, TensorSequence) and (at := _known_position(sequence, position)) is not None:
        return sequence.items[at]
    return packing.item_at(packing.packed(position.builder, sequence), position.reshape(()))


@operator("SequenceInsert")
def insert(sequence: AnySequence, item: Value, position: Value | None = None) -> AnySequence:
    builder = item.builder
    if position is None:
        return packing.chained(builder, sequence, construct(item))
    if isinstance(sequence, TensorSequence) and (at := _known_position(sequence, position, extra=1)) is not None:
        return TensorSequence(sequence.dtype, (*sequence.items[:at], item, *sequence.items[at:]))
    return packing.inserted(sequence, item, _checked_position(builder, sequence, position, extra=1))


@operator("SequenceErase")
def erase(sequence: AnySequence, position: Value | None = None, *, builder: Builder) -> AnySequence:
    if isinstance(sequence, TensorSequence) and (at := _known_position(sequence, position)) is not None:
        return TensorSequence(sequence.dtype, (*sequence.items[:at], *sequence.items[at + 1 :]))
    return packing.erased(packing.packed(builder, sequence), _checked_position(builder, sequence, position))


def _only_value(lengths: Value) -> int | None:
    """The number that fills a vector of any length. PyTorch's `repeat_interleave` splits by a vector of ones."""
    match lengths.tensor.node.operation:
        case Entered(_, source):
            return _only_value(lengths.builder.values[source])
        case graph.Contract(_, (graph.Read(source, () | (0,)),), (), _, None):
            return lengths.builder.values[source].number()
    return None


def _equal_pieces(x: Value, axis: int, count: Size, each: Size) -> Value:
    return x.reshape([*x.shape[:axis], count, each, *x.shape[axis + 1 :]]).moved(axis, 0)


def _unequal_pieces(x: Value, axis: int, lengths: Value) -> AnySequence:
    builder, loop = x.builder, LoopBuilder(x.builder)
    start, length = loop.carried(builder.scalar(0, DType.I64)), row_of(lengths, loop.trip)
    piece = packing.piece_of(x, axis, start, length.sizes()[0])
    loop.repeat({start: start + length}, builder.scalar(lengths.shape[0], DType.I64))
    return packing.of_each_trip(loop, construct(piece))


def _split_by_lengths(x: Value, axis: int, lengths: Value) -> AnySequence:
    (count,), lengths = lengths.of_rank(1).shape, lengths.cast(DType.I64)
    if (each := _only_value(lengths)) is not None:
        whole: AnySequence = packing.of_rows(_equal_pieces(x, axis, count, each))
    else:
        whole = _unequal_pieces(covered_by(x, axis, lengths), axis, lengths)
    if not isinstance(count, int) or count > MAX_KNOWN_CELLS:
        return whole
    return TensorSequence(x.dtype, tuple(pieces(x, axis, lengths.sizes())), packing.packed(x.builder, whole))


@operator("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> AnySequence:
    builder, size = x.builder, x.shape[axis := x.axis(axis)]
    if split is not None and split.rank:
        return _split_by_lengths(x, axis, split)
    if split is not None and not keepdims:
        raise UnsupportedError("ONNX and its runtimes disagree on whether keepdims=0 holds for a scalar split")
    step = split.cast(DType.I64) if split else builder.scalar(1, DType.I64)
    if (each := step.number()) is None:
        step = step.requiring(step > 0, f"the pieces of {builder.site.origin.place} must have a length of at least 1")
    elif each < 1:
        raise ShapeError(f"its pieces cannot have the length {each}")
    count = ceiling_quotient(size, step.sizes()[0])
    if each == 1 or (each and isinstance(size, int) and size % each == 0):
        rows = _equal_pieces(x, axis, count, each)
        whole: AnySequence = packing.of_rows(rows if keepdims else squeeze(rows, axes=[axis + 1]))
    else:
        left = builder.scalar(size, DType.I64) - builder.iota(count) * step
        whole = _unequal_pieces(x, axis, left.apply("min", step))
    if not (each and isinstance(size, int)) or size > each * MOST_LISTED:
        return whole
    items = pieces(x, axis, [min(each, size - start) for start in range(0, size, each)])
    items = items if keepdims else [squeeze(item, axes=[axis]) for item in items]
    return TensorSequence(x.dtype, tuple(items), packing.packed(builder, whole))


def _joined(run: AnySequence | EachTrip, axis: int, new_axis: bool) -> list[Value]:
    """Tensors that give the same when they are joined along the axis."""

    def piece(item: Value, leading: int = 0) -> Value:
        return unsqueeze(item, axes=[axis + leading if axis >= 0 else axis]) if new_axis else item

    match run:
        case TensorSequence():
            return list(map(piece, run.items))
        case EachTrip(loop, item):
            return [packing.joined_along(loop, piece(item), item.axis(axis, extra=new_axis))]
        case PackedSequence() if run.runs:
            return [part for inner in run.runs for part in _joined(inner, axis, new_axis)]
    if rows := packing.as_rows(run):
        return [packing.merged(piece(rows, leading=1), rows.axis(axis, extra=new_axis - 1))]
    (each,) = packing.for_each(run.cells.builder, run.length, lambda position: [item_at(run, position)])
    return _joined(each, axis, new_axis)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: AnySequence, *, axis: int, new_axis: int = 0) -> Value:
    if not (parts := _joined(sequence, axis, bool(new_axis))):
        raise ShapeError("its sequence is empty")
    return parts[0].builder.concat(parts, parts[0].axis(axis))


@operator("SequenceMap")
def sequence_map(*inputs: AnyValue, body: Subgraph, builder: Builder) -> list[AnySequence]:
    sequences = [value for value in inputs if isinstance(value, AnySequence)]
    count = _length(sequences[0])
    for other in sequences[1:]:
        count = calc("same", count, _length(other))
    if count == 0:
        return [empty(dtype=port.type.tensor_type.elem_type) for port in body.graph.output]

    def results(position: Value) -> list[Value]:
        return only_tensors(body(*(item_at(x, position) if isinstance(x, AnySequence) else x for x in inputs)))

    if isinstance(count, int) and all(isinstance(sequence, TensorSequence) for sequence in sequences):
        mapped = [results(builder.scalar(position, DType.I64)) for position in range(count)]
        return [construct(*items) for items in zip(*mapped, strict=True)]
    return [packing.of_each_trip(each.loop, construct(each.item)) for each in packing.for_each(builder, count, results)]


@operator("Optional", ignoring=["type"])
def optional(content: AnyValue | None = None, *, builder: Builder) -> OptionalValue:
    if isinstance(content, OptionalValue):
        raise FormatError("an optional cannot hold another")
    return OptionalValue(builder.scalar(content is not None, DType.BOOL), content)


@operator("OptionalHasElement")
def has_element(value: AnyValue | None = None, *, builder: Builder) -> Value:
    return value.present if isinstance(value, OptionalValue) else builder.scalar(value is not None, DType.BOOL)


@operator("OptionalGetElement")
def element_of(value: AnyValue) -> AnyValue:
    if not isinstance(value, OptionalValue):
        return value
    if value.content is None:
        raise ShapeError("its optional is empty")
    if value.present.number():
        return value.content
    message = f"{value.present.builder.site.origin.place} needs an optional that is present"
    return each_tensor(value.content, lambda x: x.requiring(value.present, message))
