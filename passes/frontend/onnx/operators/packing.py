"""Packed sequences: those whose length or positions only a call decides."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size, calc, product
from ocannlc.formats.tensors.containers import NO_AXIS
from ocannlc.passes.frontend.building.bodies import LoopBuilder
from ocannlc.passes.frontend.building.builder import Builder, UnknownValuesError, Value
from ocannlc.passes.frontend.compositions.lookups import gather
from ocannlc.passes.frontend.compositions.movement import cut
from ocannlc.passes.frontend.onnx.containers import (
    AnySequence,
    AnyValue,
    EachTrip,
    ItemShape,
    OptionalValue,
    PackedSequence,
    TensorSequence,
    form_of,
    packed_sequence,
    require_type,
)


def _is_empty(sequence: AnySequence) -> bool:
    """Whether it is known to be."""
    return isinstance(sequence, TensorSequence) and not sequence.items


def _flat(x: Value) -> Value:
    return x.reshape([product(x.shape)])


def _shared_shape(*sequences: AnySequence) -> ItemShape:
    shapes = []
    for each in sequences:
        shapes += [each.item_shape] if isinstance(each, PackedSequence) else [ItemShape(x.shape) for x in each.items]
    ranks = {len(shape.sizes) for shape in shapes}
    if len(ranks) > 1 or any(shape.has_mixed_ranks for shape in shapes):
        return ItemShape((None,) * max(ranks), has_mixed_ranks=True)
    axes = zip(*(shape.sizes for shape in shapes), strict=True)
    return ItemShape(tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes))


def packed(builder: Builder, sequence: AnySequence, item_shape: ItemShape | None = None) -> PackedSequence:
    """With `item_shape`, it can also hold other items."""
    item_shape = item_shape or _shared_shape(sequence)
    width = len(item_shape.sizes)
    if isinstance(sequence, TensorSequence):
        if sequence.packed:
            return packed(builder, sequence.packed, item_shape)
        items = sequence.items
        cells = builder.concat(list(map(_flat, items)), 0) if items else builder.literal([], sequence.dtype)
        sizes = [size for item in items for size in (*item.shape, *[NO_AXIS] * (width - item.rank))]
        return packed_sequence(cells, builder.literal(sizes).reshape([len(items), width]), item_shape, [sequence])
    shapes = sequence.shapes
    if missing := width - len(sequence.item_shape.sizes):
        shapes = builder.concat([shapes, builder.scalar(NO_AXIS, DType.I64).expand([sequence.length, missing])], 1)
    return replace(sequence, shapes=shapes, item_shape=item_shape)


def of_rows(rows: Value) -> PackedSequence:
    length, *sizes = rows.shape
    shapes = rows.builder.literal(sizes).expand([length, len(sizes)])
    return packed_sequence(_flat(rows), shapes, ItemShape(tuple(sizes)))


def as_rows(sequence: PackedSequence) -> Value | None:
    """The items along a new first axis, if they are known to have one shape."""
    sizes = [size for size in sequence.item_shape.sizes if size is not None]
    return sequence.cells.reshape([sequence.length, *sizes]) if len(sizes) == len(sequence.item_shape.sizes) else None


def chained(builder: Builder, first: AnySequence, second: AnySequence) -> AnySequence:
    require_type(first.dtype, second.dtype)
    if isinstance(first, TensorSequence) and isinstance(second, TensorSequence):
        return TensorSequence(first.dtype, first.items + second.items)
    if _is_empty(first) or _is_empty(second):
        return second if _is_empty(first) else first
    item_shape = _shared_shape(first, second)
    both = [packed(builder, each, item_shape) for each in (first, second)]
    cells, shapes = builder.concat([x.cells for x in both], 0), builder.concat([x.shapes for x in both], 0)
    runs = [run for x in (first, second) for run in (isinstance(x, PackedSequence) and x.runs) or [x]]
    return packed_sequence(cells, shapes, item_shape, runs)


def _measured(count: Value) -> Size:
    """A scalar as the size of an axis, so that all its uses are seen to be equal."""
    return count.builder.iota(count.sizes()[0]).shape[0]


def piece_of(x: Value, axis: int, start: Value, count: Size) -> Value:
    return cut(x, {axis: (calc("max", start.sizes()[0], 0), count, 1)})


def item_at(sequence: PackedSequence, position: Value) -> Value:
    if sequence.item_shape.has_mixed_ranks:
        raise UnknownValuesError("data would decide the rank of its result", position.inputs)
    if rows := as_rows(sequence):
        return gather(rows, position)
    row = gather(sequence.shapes, position)
    sizes = tuple(_measured(row.row(n)) if size is None else size for n, size in enumerate(sequence.item_shape.sizes))
    return piece_of(sequence.cells, 0, gather(sequence.starts, position), product(sizes)).reshape(sizes)


def _start(sequence: PackedSequence, position: Value) -> Value:
    """The first cell of an item, or for the position after the last, the end."""
    builder = position.builder
    return gather(builder.concat([sequence.starts, builder.literal(sequence.cells.shape)], 0), position)


def inserted(sequence: AnySequence, item: Value, position: Value) -> PackedSequence:
    """The position must lie between 0 and the length."""
    builder = item.builder

    def with_end_moved(rows: Value, before: Value, to: Value) -> Value:
        """What `rows` has beyond `before` goes to the place `to`."""
        old, index = builder.scalar(before.shape[0], DType.I64), builder.iota(rows.shape[0])
        added = builder.scalar(rows.shape[0], DType.I64) - old
        return gather(rows, (index < to).where(index, (index < to + added).where(index - to + old, index - added)))

    longer = packed(builder, chained(builder, sequence, TensorSequence(item.dtype, (item,))))
    before = packed(builder, sequence, longer.item_shape)
    cells = with_end_moved(longer.cells, before.cells, _start(before, position))
    return packed_sequence(cells, with_end_moved(longer.shapes, before.shapes, position), longer.item_shape)


def erased(sequence: PackedSequence, position: Value) -> PackedSequence:
    """The position must lie between 0 and the last."""
    builder = position.builder

    def without(rows: Value, start: Value, count: Value) -> Value:
        index = builder.iota(calc("max", rows.shape[0] - count.sizes()[0], 0))
        return gather(rows, (index < start).where(index, index + count))

    start = _start(sequence, position)
    cells = without(sequence.cells, start, _start(sequence, position + 1) - start)
    return packed_sequence(cells, without(sequence.shapes, position, builder.scalar(1, DType.I64)), sequence.item_shape)


def merged(rows: Value, axis: int) -> Value:
    """The rows, joined along one of their own axes."""
    count, *sizes = rows.shape
    return rows.moved(0, axis).reshape([*sizes[:axis], count * sizes[axis], *sizes[axis + 1 :]])


def joined_along(loop: LoopBuilder, piece: Value, axis: int) -> Value:
    """Each trip's piece, joined along an axis."""
    if not loop.changes(piece.shape[axis]):
        return merged(loop.stacked(piece), axis)
    if piece.rank == 1:
        return loop.joined(piece)
    piece = piece.moved(axis, 0)
    # Stacking none of its rows checks that the other sizes agree, and finds them even if there are no trips.
    others = loop.stacked(cut(piece, {0: (0, 0, 1)})).shape[2:]
    length = _measured(loop.stacked(loop.builder.scalar(piece.shape[0], DType.I64)).total())
    return loop.joined(_flat(piece)).reshape([length, *others]).moved(0, axis)


def of_each_trip(loop: LoopBuilder, items: AnySequence) -> AnySequence:
    """The items of all the trips of a loop. This takes linear time."""
    if _is_empty(items):
        return items
    each = packed(loop.builder, items)
    sizes = tuple(None if size is None or loop.changes(size) else size for size in each.item_shape.sizes)
    runs = [EachTrip(loop, items.items[0])] if isinstance(items, TensorSequence) and len(items.items) == 1 else []
    cells, shapes = (joined_along(loop, x, 0) for x in (each.cells, each.shapes))
    return packed_sequence(cells, shapes, each.item_shape._replace(sizes=sizes), runs)


def for_each(builder: Builder, count: Size, make: Callable[[Value], Sequence[Value]]) -> list[EachTrip]:
    """A loop that makes some items for each position."""
    loop = LoopBuilder(builder)
    with loop.inside():
        items = make(loop.trip)
    loop.repeat({}, builder.scalar(count, DType.I64))
    return [EachTrip(loop, item) for item in items]


def _placeholder(like: AnyValue) -> AnyValue:
    if isinstance(like, OptionalValue):
        raise FormatError("an optional cannot hold another")
    if not isinstance(like, Value):
        return TensorSequence(like.dtype)
    return like.builder.scalar(0, like.dtype).expand([size if isinstance(size, int) else 0 for size in like.shape])


def as_optional(builder: Builder, value: AnyValue) -> OptionalValue:
    return value if isinstance(value, OptionalValue) else OptionalValue(builder.scalar(True, DType.BOOL), value)


def widened(builder: Builder, value: AnyValue, other: AnyValue) -> AnyValue:
    """The value, in a form that the other can take too. A branch or a loop needs one form for both."""
    if isinstance(value, OptionalValue) or isinstance(other, OptionalValue):
        own, content = as_optional(builder, value), as_optional(builder, other).content
        if content is None:
            return own if own.content is None else widened(builder, own, _placeholder(own.content))
        return replace(own, content=widened(builder, own.content or _placeholder(content), content))
    if isinstance(value, Value) and isinstance(other, Value):
        return value
    if isinstance(value, Value) or isinstance(other, Value):
        raise FormatError("it gives a tensor in one case, and a sequence in another")
    require_type(value.dtype, other.dtype)
    return value if form_of(value) == form_of(other) else packed(builder, value, _shared_shape(value, other))
