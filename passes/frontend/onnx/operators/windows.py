"""Convolution and pooling: reductions whose subscripts slide a window over the spatial axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.passes.frontend.onnx.builder import Value, loops
from ocannlc.passes.frontend.onnx.operators.layers import per_channel
from ocannlc.passes.frontend.onnx.operators.lookups import gather, scatter_nd
from ocannlc.passes.frontend.onnx.operators.movement import ceiling_quotient
from ocannlc.passes.frontend.onnx.operators.reductions import root_of_total
from ocannlc.passes.frontend.onnx.registry import operator, require_choice


@dataclass(frozen=True)
class Sliding:
    """The attributes of convolutions and pools. ONNX's checker refuses those that an operator does not have."""

    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    dilations: Sequence[int] = ()
    group: int = 1
    kernel_shape: Sequence[int] = ()
    output_padding: Sequence[int] = ()
    output_shape: Sequence[int] = ()
    pads: Sequence[int] = ()
    strides: Sequence[int] = ()

    def checked(self, rank: int, kernel: Sequence[Size]) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """The pads, strides and dilations, with their defaults."""
        pads, strides, dilations = self.pads or [0] * 2 * rank, self.strides or [1] * rank, self.dilations or [1] * rank
        if not 2 * len(kernel) == len(pads) == 2 * len(strides) == 2 * len(dilations) == 2 * rank > 0:
            raise ShapeError(f"its kernel, pads, strides and dilations must each cover {rank} spatial axes")
        if min(*strides, *dilations, *(size for size in kernel if isinstance(size, int))) < 1:
            raise ShapeError("its kernel's sizes, strides and dilations must be at least 1")
        if min(pads) < 0 or (self.auto_pad == "VALID" and any(pads)):
            raise ShapeError("its pads must not be negative, and must be 0 with auto_pad=VALID")
        require_choice("auto_pad", self.auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        return pads, strides, dilations


@frozen
class Window:
    """How a kernel slides along one spatial axis, and how many positions it takes there."""

    size: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size

    def position(self, place: Size, tap: Size) -> Size:
        """Where a tap of the window at this place lies in the padded input."""
        return self.stride * place + self.dilation * tap


def _first_half(total: Size, *, is_larger: bool) -> Size:
    return (total + 1) // 2 if is_larger else total // 2


def _windows(x: Value, kernel: Sequence[Size], sliding: Sliding) -> list[Window]:
    rank, auto_pad = x.rank - 2, sliding.auto_pad
    pads, strides, dilations = sliding.checked(rank, kernel)
    found = []
    for axis, (size, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        span = dilation * (kernel[axis] - 1) + 1
        before: Size = pads[axis]
        after: Size = pads[rank + axis]
        if auto_pad.startswith("SAME"):
            reach = stride * (ceiling_quotient(size, stride) - 1) + span
            total = calc("max", reach - size, 0)
            before = _first_half(total, is_larger=auto_pad == "SAME_LOWER")
            after = total - before
        room = size + (before + after) - span
        count = room // stride + 1
        if sliding.ceil_mode and auto_pad == "NOTSET":
            # The last window may overhang, but must not start in the padding at the end.
            starts = ceiling_quotient(size + before, stride)
            count = calc("min", ceiling_quotient(room, stride) + 1, starts)
        if sliding.ceil_mode and auto_pad == "VALID" and room % stride != 0:
            raise UnsupportedError("ONNX and its runtimes disagree on ceil_mode with auto_pad=VALID")
        if not auto_pad.startswith("SAME"):
            count = calc("windows", count)
        found.append(Window(size, kernel[axis], stride, dilation, before, after, count))
    return found


def _subscripts(windows: Sequence[Window], *, padded: bool = False) -> list[Size]:
    """Subscripts for result axes from `i2` on, and reduced axes from `k0` on."""
    positions = [window.position(Loop(f"i{n + 2}"), Loop(f"k{n}")) for n, window in enumerate(windows)]
    return positions if padded else [p - w.before for p, w in zip(positions, windows, strict=True)]


def _kernel(weights: Value, kernel_shape: Sequence[int]) -> Sequence[Size]:
    kernel = weights.shape[2:]
    if not kernel_shape:
        return kernel
    pairs = list(zip(kernel, kernel_shape, strict=False))
    if len(kernel) != len(kernel_shape) or any(isinstance(own, int) and own != given for own, given in pairs):
        raise ShapeError(f"kernel_shape={list(kernel_shape)} is not the shape of its weights' spatial axes")
    return tuple(calc("same", *pair) for pair in pairs)


def _check_channels(x: Value, expected: Size, group: int) -> None:
    """Named sizes are checked once they are known."""
    if group < 1:
        raise ShapeError("its group must be at least 1")
    if isinstance(found := x.shape[1], int) and isinstance(expected, int) and found != expected:
        raise ShapeError(f"its input has {found} channels, and its weights with group={group} need {expected}")


def convolution_windows(x: Value, weights: Value, sliding: Sliding) -> list[Window]:
    windows = _windows(x, _kernel(weights, sliding.kernel_shape), sliding)
    _check_channels(x, weights.shape[1] * sliding.group, sliding.group)
    return windows


@operator("Conv")
def conv(x: Value, weights: Value, bias: Value | None = None, *, sliding: Sliding) -> Value:
    windows, group = convolution_windows(x, weights, sliding), sliding.group
    kernel = [window.kernel for window in windows]
    filters, depth = weights.shape[0], calc("same", weights.shape[1], calc("exactdiv", x.shape[1], group))
    *within, channel = loops("k", len(windows) + 1)
    first = Loop("i1") // calc("exactdiv", filters, group) * depth
    window = x.at(Loop("i0"), first + channel, *_subscripts(windows))
    shape = [x.shape[0], filters, *(each.count for each in windows)]
    result = x.builder.contract(shape, [window, weights.at(Loop("i1"), channel, *within)], [*kernel, depth])
    return result if bias is None else result + per_channel(bias, result)


@operator("ConvTranspose")
def conv_transpose(x: Value, weights: Value, bias: Value | None = None, *, sliding: Sliding) -> Value:
    """A convolution's loops, writing where that one reads."""
    kernel, rank, auto_pad = _kernel(weights, sliding.kernel_shape), x.rank - 2, sliding.auto_pad
    group, output_padding, output_shape = sliding.group, sliding.output_padding, sliding.output_shape
    pads, strides, dilations = sliding.checked(rank, kernel)
    if any(given and len(given) != rank for given in (output_padding, output_shape)):
        raise ShapeError(f"its output_padding and output_shape must each cover {rank} spatial axes")
    _check_channels(x, weights.shape[0], group)
    batch, own_group, filter_, *spatial, channel = loops("k", 2 * rank + 4)
    places, taps, sizes, written = spatial[:rank], spatial[rank:], [], []
    for axis, (count, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        extra = output_padding[axis] if output_padding else 0
        reach = dilation * (kernel[axis] - 1) + 1 + extra
        full = stride * (count - 1) + reach
        before: Size = pads[axis]
        size = full - (pads[axis] + pads[rank + axis])
        if auto_pad.startswith("SAME") and not output_shape and calc("lt", reach, stride) is True:
            raise UnsupportedError(f"ONNX and its runtimes disagree on {auto_pad} with a stride longer than the kernel")
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis] if output_shape else count * stride
            before = _first_half(calc("max", full - size, 0), is_larger=auto_pad != "SAME_UPPER")
        sizes.append(size)
        written.append(stride * places[axis] + dilation * taps[axis] - before)
    depth, filters = calc("exactdiv", calc("same", x.shape[1], weights.shape[0]), group), weights.shape[1]
    source, outer = own_group * depth + channel, [x.shape[0], group, filters]
    reads = [x.at(batch, source, *places), weights.at(source, filter_, *taps)]
    over = [*outer, *x.shape[2:], *kernel, depth]
    grouped = x.builder.spread([*outer, *sizes], [batch, own_group, filter_, *written], reads, over)
    result = grouped.reshape([x.shape[0], group * filters, *grouped.shape[3:]])
    return result if bias is None else result + per_channel(bias, result)


@operator("Col2Im")
def columns_to_image(x: Value, image: Value, block: Value, *, sliding: Sliding) -> Value:
    batch, depth, _ = x.of_rank(3).shape
    kernel = tuple(block.sizes())
    shape = [batch, calc("exactdiv", depth, product(kernel)), *image.sizes()]
    windows = _windows(x.builder.scalar(0, x.dtype).expand(shape), kernel, sliding)
    columns = x.reshape([*shape[:2], *kernel, *(window.count for window in windows)])
    point = loops("k", columns.rank)
    taps, places = point[2 : len(shape)], point[len(shape) :]
    written = [w.position(place, tap) - w.before for w, place, tap in zip(windows, places, taps, strict=True)]
    return x.builder.spread(shape, [*point[:2], *written], [columns.at(*point)], columns.shape)


def _pool(x: Value, windows: Sequence[Window], reduction: Reduction, *, padded: bool = False) -> Value:
    shape = [*x.shape[:2], *(window.count for window in windows)]
    read = x.at(Loop("i0"), Loop("i1"), *_subscripts(windows, padded=padded))
    return x.builder.contract(shape, [read], [window.kernel for window in windows], reduction)


def _places_of_maxima(x: Value, maxima: Value, windows: Sequence[Window], *, column_major: bool) -> Value:
    """Where each window's first maximum lies in the flattened input."""
    builder, space, sides = x.builder, x.shape[2:], len(windows)
    index, taps = loops("i", x.rank + sides), range(x.rank, x.rank + sides)
    at = [w.position(index[2 + n], index[taps[n]]) - w.before for n, w in enumerate(windows)]
    shape = [*maxima.shape, *(window.kernel for window in windows)]
    # Cells are numbered from 1, so that the padding reads as 0.
    numbers = (builder.iota(product(space)) + 1).reshape(space).view([1, 1, *shape[2:]], at)
    cells = x.view(shape, [*index[:2], *at])
    attains = cells.apply("eq", maxima.along(0, len(shape))).apply("or", cells.apply("ne", cells))
    places = attains.apply("and", numbers > 0).where(numbers - 1, DType.I64.highest).reduce("min", taps, keep=False)
    # A window that holds only padding points at the last cell.
    places = places.apply("min", builder.scalar(product(space) - 1, DType.I64))
    if column_major:
        by_columns = builder.iota(product(space)).reshape(space[::-1]).transpose(range(sides)[::-1])
        places = gather(by_columns.reshape([product(space)]), places)
    planes = builder.iota(product(x.shape[:2])).reshape(x.shape[:2]).along(0, x.rank)
    return planes * builder.scalar(product(space), DType.I64) + places


@operator("MaxPool")
def max_pool(x: Value, *, sliding: Sliding, outputs: int, storage_order: int = 0) -> list[Value]:
    maxima = _pool(x, windows := _windows(x, sliding.kernel_shape, sliding), "max")
    if outputs == 1:
        return [maxima]
    return [maxima, _places_of_maxima(x, maxima, windows, column_major=bool(storage_order))]


@operator("MaxUnpool")
def max_unpool(x: Value, places: Value, output_shape: Value | None = None, *, sliding: Sliding) -> Value:
    sides, kernel = x.rank - 2, sliding.kernel_shape
    pads, strides, _ = sliding.checked(sides, kernel)
    spans = [strides[n] * (x.shape[2 + n] - 1) + (kernel[n] - pads[n] - pads[sides + n]) for n in range(sides)]
    shape = (*x.shape[:2], *spans) if output_shape is None else tuple(output_shape.of_shape([x.rank]).sizes())
    places = places.of_shape(x.shape).requiring(places > -1, f"{x.builder.site.origin.place} has a negative index")
    zeros = x.builder.scalar(0, x.dtype).expand([product(shape)])
    return scatter_nd(zeros, places.along(0, x.rank + 1), x).reshape(shape)


@operator("AveragePool")
def average_pool(x: Value, *, sliding: Sliding, count_include_pad: int = 0) -> Value:
    windows = _windows(x, sliding.kernel_shape, sliding)
    if sliding.ceil_mode and count_include_pad and any(window.dilation > 1 for window in windows):
        raise UnsupportedError("ONNX and its runtimes disagree on ceil_mode with count_include_pad and dilations")
    total = _pool(x, windows, "sum")
    if not sliding.ceil_mode and (count_include_pad or all(w.before == w.after == 0 for w in windows)):
        return total / x.builder.scalar(product(tuple(sliding.kernel_shape)), x.dtype)
    sizes = [w.size + w.before + w.after if count_include_pad else w.size for w in windows]
    ones = x.builder.scalar(1, x.dtype).expand([1, 1, *sizes])
    return total / _pool(ones, windows, "sum", padded=bool(count_include_pad))


def _norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    if p < 1:
        raise UnsupportedError(f"p={p} is not supported")
    return root_of_total(total(x * x if p == 2 else x.apply("abs").apply("pow", p)), p)


@operator("LpPool")
def lp_pool(x: Value, *, sliding: Sliding, p: int = 2) -> Value:
    windows = _windows(x, sliding.kernel_shape, sliding)
    return _norm(x, p, lambda powers: _pool(powers, windows, "sum"))


operator("GlobalLpPool")(lambda x, *, p=2: _norm(x, p, lambda powers: powers.reduce("sum", range(2, x.rank))))
operator("GlobalAveragePool")(lambda x: x.mean(range(2, x.rank)))
operator("GlobalMaxPool")(lambda x: x.reduce("max", range(2, x.rank)))
