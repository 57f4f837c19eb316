"""Regions and deformed windows: operators that sample an image at places which other tensors give."""

import math
from collections.abc import Callable, Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size, calc, product
from ocannlc.passes.frontend.building.bodies import LoopBuilder, row_of
from ocannlc.passes.frontend.building.builder import Value, loops, require_choice
from ocannlc.passes.frontend.compositions.layers import per_channel
from ocannlc.passes.frontend.compositions.lookups import gather
from ocannlc.passes.frontend.compositions.windows import Sliding, convolution_windows
from ocannlc.passes.frontend.onnx.registry import operator


def _channels_last(x: Value) -> Value:
    """A row of channels for each pixel of each image."""
    return x.moved(1, x.rank - 1).reshape([product((x.shape[0], *x.shape[2:])), x.shape[1]])


def _pixels(table: Value, space: Sequence[Size], images: Value, coordinates: Sequence[Value]) -> Value:
    """The channels at each place, along a new last axis. A place beyond an edge takes the pixel at that edge."""
    position = images
    for coordinate, size in zip(coordinates, space, strict=True):
        extent = table.builder.scalar(size, DType.I64)
        position = position * extent + coordinate.cast(DType.I64).clamped(0, extent - 1)
    return gather(table, position)


def _neighbours(at: Value, axis: int) -> tuple[Value, Value]:
    """The two cells around each coordinate and their linear weights, along an axis where `at` has size 1."""
    is_upper, lower = (at.builder.iota(2) > 0).along(axis, at.rank), at.apply("floor")
    return is_upper.where(lower + 1, lower), is_upper.where(at - lower, 1 - (at - lower))


def _with_channels(value: Value) -> Value:
    return value.along(0, value.rank + 1)


def _checked_images(x: Value, images: Value) -> Value:
    images = images.cast(DType.I64)
    exists = (images > -1).apply("and", images < x.builder.scalar(x.shape[0], DType.I64))
    message = f"{x.builder.site.origin.place} has a box of an image that is not in the batch"
    return images.requiring(exists, message)


def _largest(counts: Value) -> Size:
    """One size that has room for each of the counts."""
    most = counts.cast(DType.I64).reduce("max", range(counts.rank), keep=False).apply("max", 1)
    return most.sizes("the sizes of its boxes")[0]


def _box_by_box(pool: Callable[[Value, Value, Value], Value], table: Value, boxes: Value, images: Value) -> Value:
    """Pools in a loop, where each box has its own number of samples. A gradient takes them all at once."""
    builder, count, loop = table.builder, boxes.shape[0], LoopBuilder(table.builder)
    # A view would be made anew in each trip.
    stored = loop.carried(table)
    with loop.inside():
        box, image = (row_of(each.reshape([count, 1, *each.shape[1:]]), loop.trip) for each in (boxes, images))
        pooled = pool(stored, box, image).row(0)
    loop.repeat({stored: stored}, builder.scalar(count, DType.I64))
    return loop.stacked(pooled).for_grad(lambda _: pool(table, boxes, images))


@operator("RoiAlign", "output_half_pixel")
@operator("RoiAlign", "half_pixel", since=16)
def roi_align(
    default_transform: str,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """The terms have an axis for the boxes, and then three for each side: its bins, their samples, and two pixels."""
    transform = coordinate_transformation_mode or default_transform
    require_choice("coordinate_transformation_mode", transform, "half_pixel", "output_half_pixel")
    require_choice("mode", mode, "avg", "max")
    if min(output_height, output_width) < 1 or sampling_ratio < 0:
        raise ShapeError("its output's sizes must be at least 1, and its sampling_ratio must not be negative")
    builder, rank, is_centred = x.builder, 7, transform == "half_pixel"

    def pool(table: Value, boxes: Value, images: Value) -> Value:
        corners = boxes.moved(1, 0) * spatial_scale - (0.5 if is_centred else 0)
        coordinates, weights, count = [], builder.scalar(1, x.dtype), builder.scalar(1, x.dtype)
        counts = is_inside = builder.scalar(True, DType.BOOL)
        for side, (size, bins) in enumerate(zip(x.shape[2:], (output_height, output_width), strict=True)):
            start, end = (corners.row(corner - side).along(0, rank) for corner in (1, 3))
            span = (end - start if is_centred else (end - start).apply("max", 1)) / bins
            samples = builder.scalar(sampling_ratio, x.dtype).along(0, rank) if sampling_ratio else span.apply("ceil")
            # Every box gets as many samples as the largest needs, and those past its own number do not count.
            axis = 1 + 3 * side
            sample = builder.iota(sampling_ratio or _largest(samples), x.dtype).along(axis + 1, rank)
            counts, samples = counts.apply("and", sample < samples), samples.apply("max", 1)
            at = start + builder.iota(bins, x.dtype).along(axis, rank) * span + (sample + 0.5) * span / samples
            extent = builder.scalar(size, x.dtype)
            is_inside = is_inside.apply("and", (-at <= 1).apply("and", at <= extent))
            cells, shares = _neighbours(at.clamped(0, extent - 1), axis + 2)
            coordinates.append(cells)
            weights, count = weights * shares, count * samples
        terms = _pixels(table, x.shape[2:], images.along(0, rank), coordinates) * _with_channels(weights)
        terms, within_bin = _with_channels(is_inside.apply("and", counts)).where(terms, 0), [2, 3, 5, 6]
        if mode == "avg":
            pooled = terms.reduce("sum", within_bin) / _with_channels(count)
        else:
            # ONNX takes the largest of the weighted pixels, and not of the interpolated samples.
            counts = _with_channels(counts)
            pooled = counts.reduce("max", within_bin).where(counts.where(terms, -math.inf).reduce("max", within_bin), 0)
        return pooled.reshape([boxes.shape[0], output_height, output_width, x.shape[1]]).moved(3, 1)

    boxes = boxes.of_shape([images.of_rank(1).shape[0], 4])
    return _box_by_box(pool, _channels_last(x.of_rank(4)), boxes, _checked_images(x, images))


@operator("MaxRoiPool")
def max_roi_pool(x: Value, boxes: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    """The terms have an axis for the boxes, and then two for each side: its bins, and their pixels."""
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ShapeError("its pooled_shape must be two sizes of at least 1")
    builder, rank, boxes = x.builder, 5, boxes.of_shape([boxes.of_rank(2).shape[0], 5])

    def pool(table: Value, boxes: Value, images: Value) -> Value:
        columns = boxes.moved(1, 0)
        corners = ((columns * spatial_scale).apply("abs") + 0.5).apply("floor")
        corners = (columns < 0).where(-corners, corners)
        coordinates, counts = [], builder.scalar(True, DType.BOOL)
        for side, (size, bins) in enumerate(zip(x.shape[2:], pooled_shape, strict=True)):
            start, end = (corners.row(corner - side).along(0, rank) for corner in (2, 4))
            span, extent = (end - start + 1).apply("max", 1) / bins, builder.scalar(size, x.dtype)
            number = builder.iota(bins, x.dtype).along(1 + 2 * side, rank)
            first = (start + (number * span).apply("floor")).clamped(0, extent)
            stop = (start + ((number + 1) * span).apply("ceil")).clamped(0, extent)
            coordinates.append(first + builder.iota(_largest(stop - first), x.dtype).along(2 + 2 * side, rank))
            counts = counts.apply("and", coordinates[-1] < stop)
        pixels, counts = _pixels(table, x.shape[2:], images.along(0, rank), coordinates), _with_channels(counts)
        largest = counts.where(pixels, -math.inf).reduce("max", [2, 4], keep=False)
        return counts.reduce("max", [2, 4], keep=False).where(largest, 0).moved(3, 1)

    return _box_by_box(pool, _channels_last(x.of_rank(4)), boxes, _checked_images(x, boxes.moved(1, 0).row(0)))


@operator("DeformConv")
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    sliding: Sliding,
    offset_group: int = 1,
) -> Value:
    """Samples every window, with each group of offsets as an image of its own, and then multiplies by the weights."""
    if offset_group < 1:
        raise ShapeError("its offset_group must be at least 1")
    builder, windows = x.builder, convolution_windows(x, weights, sliding)
    kernel, places, sides = tuple(w.kernel for w in windows), tuple(w.count for w in windows), len(windows)
    (batch, channels, *space), taps = x.shape, product(kernel)
    images, depth = batch * offset_group, calc("exactdiv", channels, offset_group)
    offsets = offsets.of_shape([batch, offset_group * taps * sides, *places])
    offsets = offsets.reshape([images, *kernel, sides, *places]).moved(1 + sides, 0)
    # The terms have an axis of two pixels for each side, and then the axes of the offsets.
    rank, coordinates, is_inside = 3 * sides + 1, [], builder.scalar(True, DType.BOOL)
    shares = builder.scalar(1, x.dtype)
    if mask is not None:
        shares = mask.of_shape([batch, offset_group * taps, *places]).reshape(offsets.shape[1:])
    for side, window in enumerate(windows):
        tap = builder.iota(window.kernel, x.dtype).along(side, 2 * sides) * window.dilation
        place = builder.iota(window.count, x.dtype).along(side, sides) * window.stride
        at = tap + place - builder.scalar(window.before, x.dtype) + offsets.row(side)
        cells, linear = _neighbours(at.reshape([*[1] * sides, *at.shape]), side)
        is_inside = is_inside.apply("and", (cells > -1).apply("and", cells < builder.scalar(window.size, x.dtype)))
        coordinates.append(cells)
        shares = shares * linear
    table = _channels_last(x.reshape([images, depth, *space]))
    pixels = _pixels(table, space, builder.iota(images).along(sides, rank), coordinates)
    samples = _with_channels(is_inside).where(pixels * _with_channels(shares), 0).reduce("sum", range(sides))
    samples = samples.reshape([batch, offset_group, taps, product(places), depth]).transpose([0, 1, 4, 2, 3])
    group, (filters, per_group, *_) = sliding.group, weights.shape
    columns = samples.reshape([batch, group, per_group, taps, *places])
    kernels = weights.reshape([group, calc("exactdiv", filters, group), per_group, taps])
    (image, own_group, filter_, *cell), point = loops("i", sides + 3), loops("k", 2)
    reads = [columns.at(image, own_group, *point, *cell), kernels.at(own_group, filter_, *point)]
    result = builder.contract([batch, *kernels.shape[:2], *places], reads, [per_group, taps])
    result = result.reshape([batch, filters, *places])
    return result if bias is None else result + per_channel(bias, result)
