"""Selections: operators whose results have as many cells as the data decides."""

import math

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import calc, product
from ocannlc.passes.frontend.building.bodies import LoopBuilder, row_of
from ocannlc.passes.frontend.building.builder import Value, require_choice
from ocannlc.passes.frontend.compositions.lookups import gather
from ocannlc.passes.frontend.compositions.movement import cut
from ocannlc.passes.frontend.compositions.ordering import SUMS, sorted_positions
from ocannlc.passes.frontend.compositions.selecting import count_of, non_zero, subscripts_of, true_positions
from ocannlc.passes.frontend.onnx.registry import operator

operator("NonZero")(non_zero)


def _with_axis(x: Value, axis: int | None) -> tuple[Value, int]:
    """With no axis, an operator works on the flattened tensor."""
    return (x.reshape([product(x.shape)]), 0) if axis is None else (x, x.axis(axis))


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = _with_axis(x, axis)
    length = calc("min", condition.of_rank(1).shape[0], x.shape[axis])
    mask = condition if length == condition.shape[0] else cut(condition, {0: (0, length, 1)})
    return gather(x, x.builder.earliest(true_positions(mask)), axis=axis)


def _ascending(x: Value) -> Value:
    """The positions that sort a vector. Those that sort a permutation are its inverse."""
    return sorted_positions(x, x.shape[0])


def _dictionary_order(rows: Value) -> Value:
    """The positions that sort a matrix's rows. It sorts by each column in turn, from the last."""
    builder, (count, width) = rows.builder, rows.shape
    if width == 1:
        return _ascending(rows.reshape([count]))
    loop = LoopBuilder(builder)
    order = loop.carried(builder.iota(count))
    with loop.inside():
        column = row_of(rows.moved(1, 0), loop.trip, reverse=True)
        refined = gather(order, _ascending(gather(column, order)))
    loop.repeat({order: refined}, builder.scalar(width, DType.I64))
    return loop.final(order)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    """Sorting makes a run of each distinct slice, which starts with its first occurrence. All NaNs count as equal."""
    builder, (x, axis) = x.builder, _with_axis(x, axis)
    count, *rest = (slices := x.moved(axis, 0)).shape
    order = _dictionary_order(rows := slices.reshape([count, product(tuple(rest))]))
    before = cut(rows := gather(rows, order), {0: (-1, count, 1)})
    differs = rows.apply("ne", before).apply("and", rows.apply("eq", rows).apply("or", before.apply("eq", before)))
    starts_run = differs.reduce("max", [1], keep=False).apply("or", builder.iota(count) < 1)
    starts = true_positions(starts_run)
    # A read past the last start gives 0.
    ends = cut(starts, {0: (1, starts.shape[0], 1)})
    firsts, counts = gather(order, starts), (ends > 0).where(ends, builder.scalar(count, DType.I64)) - starts
    inverse = gather(SUMS.along(starts_run.cast(DType.I64), 0) - 1, _ascending(order))
    if not sorted:
        runs = _ascending(firsts)
        firsts, counts, inverse = gather(firsts, runs), gather(counts, runs), gather(_ascending(runs), inverse)
    return [gather(x, firsts, axis=axis), firsts, inverse, counts]


def _corners(boxes: Value, are_centred: bool) -> Value:
    """A box is a column of four numbers. In the result they are its two lower edges, and then its two upper ones."""
    first, second = (cut(boxes, {0: (start, 2, 1)}) for start in (0, 2))
    if are_centred:
        return boxes.builder.concat([first - second / 2, first + second / 2], 0)
    return boxes.builder.concat([first.apply("min", second), first.apply("max", second)], 0)


def _intersection_over_union(a: Value, b: Value) -> Value:
    def area(box: Value) -> Value:
        return (box.row(2) - box.row(0)) * (box.row(3) - box.row(1))

    height, width = (a.row(n + 2).apply("min", b.row(n + 2)) - a.row(n).apply("max", b.row(n)) for n in (0, 1))
    shared = height.apply("max", 0) * width.apply("max", 0)
    return shared / (area(a) + area(b) - shared)


def _unsuppressed(corners: Value, most: Value, threshold: Value) -> Value:
    """The positions of the boxes that are kept. Each trip keeps the first that is left, and drops those it overlaps."""
    builder, loop, count = corners.builder, LoopBuilder(corners.builder), corners.shape[1]
    gone = builder.scalar(DType.I32.highest, DType.I32)
    left, first = loop.carried(builder.iota(count, DType.I32)), loop.carried(builder.scalar(0, DType.I32))
    any_left = loop.carried(builder.scalar(count, DType.I64) > 0)
    with loop.inside():
        overlaps = _intersection_over_union(gather(corners, first, axis=1), corners) > threshold
        still_left = overlaps.apply("or", left.apply("eq", first)).where(gone, left)
        following = still_left.reduce("min", [0], keep=False)
    loop.repeat({left: still_left, first: following, any_left: following < gone}, most, any_left)
    return loop.stacked(first)


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """A loop over the classes of each image, which looks only at the boxes that score above the threshold."""
    require_choice("center_point_box", center_point_box, 0, 1)
    builder, (images, classes, count) = boxes.builder, scores.of_rank(3).shape
    columns = boxes.of_shape([images, count, 4]).reshape([images * count, 4]).moved(1, 0)
    overlap = iou_threshold.reshape(()) if iou_threshold else builder.scalar(0, boxes.dtype)
    is_share = (-overlap <= 0).apply("and", overlap <= 1)
    most = most.reshape(()) if most else builder.scalar(0, DType.I64)
    most = most.requiring(is_share, f"{builder.site.origin.place} needs an iou_threshold between 0 and 1")
    loop, length = LoopBuilder(builder), builder.scalar(count, DType.I64)
    with loop.inside():
        line, candidates = row_of(scores.reshape([images * classes, count]), loop.trip), count
        if score_threshold:
            passes = line > score_threshold.reshape(())
            line, candidates = passes.where(line, -math.inf), count_of(passes)
        order = sorted_positions(line, candidates, descending=True)
        image = loop.trip / builder.scalar(classes, DType.I64)
        corners = _corners(gather(columns, image * length + order, axis=1), bool(center_point_box))
        kept = loop.trip * length + gather(order, _unsuppressed(corners, most, overlap))
    loop.repeat({}, builder.scalar(images * classes, DType.I64))
    return subscripts_of(loop.joined(kept), scores.shape).moved(1, 0)
