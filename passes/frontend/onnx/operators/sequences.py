"""Sequences. Their lengths and positions are known when compiling, so they are lists here and never reach the IR."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from ocannlc.formats.errors import FormatError, ShapeError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.onnx.builder import AnyValue, TensorSequence, Value
from ocannlc.passes.frontend.onnx.operators.movement import pieces, squeeze
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.tensors import element_type

MOST_PIECES = 1024
_OF_A_SEQUENCE = ("SequenceAt", "SequenceInsert", "SequenceErase", "SequenceLength", "ConcatFromSequence")


def check_kinds(node: onnx.NodeProto, inputs: Sequence[AnyValue | None]) -> None:
    """Checks that the node has sequences and tensors each where it takes them."""
    for number, (name, value) in enumerate(zip(node.input, inputs, strict=True)):
        either = node.op_type == "Identity" or (node.op_type == "Loop" and number >= 2)
        listed = node.op_type in _OF_A_SEQUENCE and number == 0
        if value and not either and isinstance(value, TensorSequence) != listed:
            raise FormatError(f"its input {name!r} must be a {'sequence' if listed else 'tensor'}")


def _position(sequence: TensorSequence, position: Value | None, extra: int = 0) -> int:
    """A position counted from the start, or the last one if it is left out. `extra` places lie past the end."""
    count = len(sequence.items)
    last = count if extra else -1
    at = last if position is None else position.integer("its position")
    if not -count <= at < count + extra:
        raise ShapeError(f"there is no position {at} in a sequence of {count}")
    return at + count if at < 0 else at


operator("SequenceLength")(lambda sequence, *, builder: builder.scalar(len(sequence.items), DType.I64))
operator("SequenceAt")(lambda sequence, position: sequence.items[_position(sequence, position)])


@operator("SequenceEmpty")
def empty(*, dtype: int = onnx.TensorProto.FLOAT) -> TensorSequence:
    return TensorSequence(element_type(dtype), ())


@operator("SequenceConstruct")
def construct(*items: Value) -> TensorSequence:
    return TensorSequence(items[0].dtype, items)


@operator("SequenceInsert")
def insert(sequence: TensorSequence, item: Value, position: Value | None = None) -> TensorSequence:
    at = _position(sequence, position, extra=1)
    return replace(sequence, items=(*sequence.items[:at], item, *sequence.items[at:]))


@operator("SequenceErase")
def erase(sequence: TensorSequence, position: Value | None = None) -> TensorSequence:
    at = _position(sequence, position)
    return replace(sequence, items=(*sequence.items[:at], *sequence.items[at + 1 :]))


@operator("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorSequence:
    size = x.shape[axis := x.axis(axis)]
    if split is not None and split.rank:
        return TensorSequence(x.dtype, tuple(pieces(x, axis, split.of_rank(1).sizes("the lengths of its pieces"))))
    if split is not None and not keepdims:
        raise UnsupportedError("ONNX and its runtimes disagree on whether keepdims=0 holds for a scalar split")
    each = 1 if split is None else split.integer("the length of its pieces")
    if each < 1:
        raise ShapeError(f"its pieces cannot have the length {each}")
    if not isinstance(size, int):
        raise UnsupportedError("the length of its sequence would depend on a named size")
    if size > each * MOST_PIECES:
        raise UnsupportedError(f"it cuts more than {MOST_PIECES} pieces")
    items = pieces(x, axis, [min(each, size - start) for start in range(0, size, each)])
    return TensorSequence(x.dtype, tuple(item if keepdims else squeeze(item, axes=[axis]) for item in items))


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Value:
    if not (items := sequence.items):
        raise ShapeError("its sequence is empty")
    axis = items[0].axis(axis, extra=1 if new_axis else 0)
    if new_axis:
        items = tuple(item.reshape([*item.shape[:axis], 1, *item.shape[axis:]]) for item in items)
    return items[0].builder.concat(items, axis)
