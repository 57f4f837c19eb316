"""Convolution and pooling: reductions whose subscripts slide a window over the spatial axes."""

from collections.abc import Sequence

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.passes.frontend.building.builder import Value, loops, require_choice
from ocannlc.passes.frontend.compositions.layers import per_channel
from ocannlc.passes.frontend.compositions.movement import ceiling_quotient


@frozen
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


def windows_of(x: Value, kernel: Sequence[Size], sliding: Sliding) -> list[Window]:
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


def window_subscripts(windows: Sequence[Window], *, padded: bool = False) -> list[Size]:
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
    windows = windows_of(x, _kernel(weights, sliding.kernel_shape), sliding)
    _check_channels(x, weights.shape[1] * sliding.group, sliding.group)
    return windows


def conv(x: Value, weights: Value, bias: Value | None = None, *, sliding: Sliding) -> Value:
    windows, group = convolution_windows(x, weights, sliding), sliding.group
    kernel = [window.kernel for window in windows]
    filters, depth = weights.shape[0], calc("same", weights.shape[1], calc("exactdiv", x.shape[1], group))
    *within, channel = loops("k", len(windows) + 1)
    first = Loop("i1") // calc("exactdiv", filters, group) * depth
    window = x.at(Loop("i0"), first + channel, *window_subscripts(windows))
    shape = [x.shape[0], filters, *(each.count for each in windows)]
    result = x.builder.contract(shape, [window, weights.at(Loop("i1"), channel, *within)], [*kernel, depth])
    return result if bias is None else result + per_channel(bias, result)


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


def pool(x: Value, windows: Sequence[Window], reduction: Reduction, *, padded: bool = False) -> Value:
    shape = [*x.shape[:2], *(window.count for window in windows)]
    read = x.at(Loop("i0"), Loop("i1"), *window_subscripts(windows, padded=padded))
    return x.builder.contract(shape, [read], [window.kernel for window in windows], reduction)


def places_of_maxima(x: Value, maxima: Value, windows: Sequence[Window]) -> Value:
    """Where each window's first maximum lies in its channel's flattened image."""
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
    return places.apply("min", builder.scalar(product(space) - 1, DType.I64))


def average_pool(x: Value, *, sliding: Sliding, count_include_pad: int = 0) -> Value:
    windows = windows_of(x, sliding.kernel_shape, sliding)
    if sliding.ceil_mode and count_include_pad and any(window.dilation > 1 for window in windows):
        raise UnsupportedError("ONNX and its runtimes disagree on ceil_mode with count_include_pad and dilations")
    total = pool(x, windows, "sum")
    if not sliding.ceil_mode and (count_include_pad or all(w.before == w.after == 0 for w in windows)):
        return total / x.builder.scalar(product(tuple(sliding.kernel_shape)), x.dtype)
    sizes = [w.size + w.before + w.after if count_include_pad else w.size for w in windows]
    ones = x.builder.scalar(1, x.dtype).expand([1, 1, *sizes])
    return total / pool(ones, windows, "sum", padded=bool(count_include_pad))


def to_maxima(gradient: Value, x: Value, windows: Sequence[Window]) -> Value:
    """The gradient of a max-pool's input. In each window, the first cell that attains the maximum takes it."""
    builder, taps, kernel = x.builder, range(x.rank, x.rank + len(windows)), [window.kernel for window in windows]
    shape = [*gradient.shape, *kernel]

    def cell(point: Sequence[Size]) -> list[Size]:
        return [*point[:2], *(w.position(point[2 + n], point[taps[n]]) - w.before for n, w in enumerate(windows))]

    terms = builder.contract(shape, [x.at(*cell(loops("i", len(shape))))], (), "max")
    numbers = builder.iota(product(tuple(kernel)), DType.I32).reshape(kernel)
    falls_short = terms < pool(x, windows, "max").along(0, len(shape))
    first = falls_short.where(DType.I32.highest, numbers).reduce("min", taps)
    shares, point = first.apply("eq", numbers).where(gradient.along(0, len(shape)), 0), loops("k", len(shape))
    return builder.spread(x.shape, cell(point), [shares.at(*point)], shape)
