"""Convolution and pooling: reductions whose subscripts slide a window over the spatial axes."""

from collections.abc import Callable, Sequence

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.passes.frontend.onnx.builder import Builder, Value, loops
from ocannlc.passes.frontend.onnx.operators.layers import per_channel
from ocannlc.passes.frontend.onnx.operators.movement import ceiling_quotient
from ocannlc.passes.frontend.onnx.operators.reductions import root_of_total
from ocannlc.passes.frontend.onnx.registry import operator, require_choice

Ints = Sequence[int] | None


@frozen
class Window:
    """One spatial axis."""

    size: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size

    def position(self, window: Size, within: Size) -> Size:
        """In the padded input."""
        return _position(self.stride, window, self.dilation, within)


def _position(stride: int, window: Size, dilation: int, within: Size) -> Size:
    return calc("add", calc("mul", stride, window), calc("mul", dilation, within))


def _checked(
    rank: int, kernel: Sequence[Size], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The pads, strides and dilations, with their defaults."""
    pads, strides, dilations = pads or [0] * 2 * rank, strides or [1] * rank, dilations or [1] * rank
    if not 2 * len(kernel) == len(pads) == 2 * len(strides) == 2 * len(dilations) == 2 * rank > 0:
        raise ShapeError(f"its kernel, pads, strides and dilations must each cover {rank} spatial axes")
    if min(*strides, *dilations, *(size for size in kernel if isinstance(size, int))) < 1:
        raise ShapeError("its kernel's sizes, strides and dilations must be at least 1")
    if min(pads) < 0 or (auto_pad == "VALID" and any(pads)):
        raise ShapeError("its pads must not be negative, and must be 0 with auto_pad=VALID")
    require_choice("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return pads, strides, dilations


def _windows(
    x: Value, kernel: Sequence[Size], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil: int = 0
) -> list[Window]:
    rank = x.rank - 2
    pads, strides, dilations = _checked(rank, kernel, auto_pad, pads, strides, dilations)
    found = []
    for axis, (size, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        span = calc("add", calc("mul", dilation, calc("sub", kernel[axis], 1)), 1)
        before: Size = pads[axis]
        after: Size = pads[rank + axis]
        if auto_pad.startswith("SAME"):
            reach = calc("add", calc("mul", stride, calc("sub", ceiling_quotient(size, stride), 1)), span)
            total = calc("max", calc("sub", reach, size), 0)
            before = calc("floordiv", calc("add", total, int(auto_pad == "SAME_LOWER")), 2)
            after = calc("sub", total, before)
        room = calc("sub", calc("add", size, calc("add", before, after)), span)
        count = calc("add", calc("floordiv", room, stride), 1)
        if ceil and auto_pad == "NOTSET":
            # The last window may overhang, but must not start in the padding at the end.
            starts = ceiling_quotient(calc("add", size, before), stride)
            count = calc("min", calc("add", ceiling_quotient(room, stride), 1), starts)
        if ceil and auto_pad == "VALID" and calc("mod", room, stride) != 0:
            raise UnsupportedError("ONNX and its runtimes disagree on ceil_mode with auto_pad=VALID")
        if not auto_pad.startswith("SAME"):
            count = calc("windows", count)
        found.append(Window(size, kernel[axis], stride, dilation, before, after, count))
    return found


def _sliding(windows: Sequence[Window], *, padded: bool = False) -> list[Size]:
    """Subscripts for result axes from `i2` on, and reduced axes from `k0` on."""
    positions = [window.position(Loop(f"i{n + 2}"), Loop(f"k{n}")) for n, window in enumerate(windows)]
    return positions if padded else [calc("sub", p, w.before) for p, w in zip(positions, windows, strict=True)]


def _kernel(weights: Value, kernel_shape: Ints) -> Sequence[Size]:
    kernel = weights.shape[2:]
    if kernel_shape:
        if len(kernel_shape) != len(kernel) or any(
            isinstance(a, int) and a != b for a, b in zip(kernel, kernel_shape, strict=True)
        ):
            raise ShapeError(f"kernel_shape={list(kernel_shape)} is not the shape of its weights' spatial axes")
        kernel = tuple(calc("same", *sizes) for sizes in zip(kernel, kernel_shape, strict=True))
    return kernel


def _check_channels(x: Value, expected: Size, group: int) -> None:
    """Named sizes are checked once they are known."""
    if group < 1:
        raise ShapeError("its group must be at least 1")
    if isinstance(found := x.shape[1], int) and isinstance(expected, int) and found != expected:
        raise ShapeError(f"its input has {found} channels, and its weights with group={group} need {expected}")


@operator("Conv")
def conv(
    builder: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    kernel = _kernel(weights, kernel_shape)
    windows = _windows(x, kernel, auto_pad, pads, strides, dilations)
    _check_channels(x, calc("mul", weights.shape[1], group), group)
    filters, depth = weights.shape[0], calc("same", weights.shape[1], calc("exactdiv", x.shape[1], group))
    *within, channel = loops("k", len(windows) + 1)
    first = calc("mul", calc("floordiv", Loop("i1"), calc("exactdiv", filters, group)), depth)
    reads = [
        x.at(Loop("i0"), calc("add", first, channel), *_sliding(windows)),
        weights.at(Loop("i1"), channel, *within),
    ]
    shape = [x.shape[0], filters, *(window.count for window in windows)]
    result = builder.contract(shape, x.dtype, reads, [*kernel, depth])
    return result if bias is None else result + per_channel(bias, result)


@operator("ConvTranspose")
def conv_transpose(
    builder: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """A convolution's loops, writing where that one reads."""
    kernel, rank = _kernel(weights, kernel_shape), x.rank - 2
    pads, strides, dilations = _checked(rank, kernel, auto_pad, pads, strides, dilations)
    if any(given and len(given) != rank for given in (output_padding, output_shape)):
        raise ShapeError(f"its output_padding and output_shape must each cover {rank} spatial axes")
    _check_channels(x, weights.shape[0], group)
    batch, team, filter_, *spatial, channel = loops("k", 2 * rank + 4)
    sizes, written = [], []
    for axis, (count, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        reach = calc(
            "add", calc("mul", dilation, calc("sub", kernel[axis], 1)), 1 + (output_padding or [0] * rank)[axis]
        )
        full = calc("add", calc("mul", stride, calc("sub", count, 1)), reach)
        before: Size = pads[axis]
        size = calc("sub", full, pads[axis] + pads[rank + axis])
        if auto_pad.startswith("SAME") and not output_shape and calc("lt", reach, stride) is True:
            raise UnsupportedError(f"ONNX and its runtimes disagree on {auto_pad} with a stride longer than the kernel")
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis] if output_shape else calc("mul", count, stride)
            total = calc("max", calc("sub", full, size), 0)
            before = calc("floordiv", calc("add", total, int(auto_pad != "SAME_UPPER")), 2)
        sizes.append(size)
        written.append(calc("sub", _position(stride, spatial[axis], dilation, spatial[rank + axis]), before))
    depth, filters = calc("exactdiv", calc("same", x.shape[1], weights.shape[0]), group), weights.shape[1]
    source = calc("add", calc("mul", team, depth), channel)
    reads = [x.at(batch, source, *spatial[:rank]), weights.at(source, filter_, *spatial[rank:])]
    outer = [x.shape[0], group, filters]
    grouped = builder.spread(
        [*outer, *sizes], [batch, team, filter_, *written], reads, [*outer, *x.shape[2:], *kernel, depth]
    )
    result = grouped.reshape([x.shape[0], calc("mul", group, filters), *grouped.shape[3:]])
    return result if bias is None else result + per_channel(bias, result)


@operator("Col2Im")
def columns_to_image(
    builder: Builder,
    x: Value,
    image: Value,
    block: Value,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    batch, depth, _ = x.of_rank(3).shape
    kernel = tuple(block.sizes())
    shape = [batch, calc("exactdiv", depth, product(kernel)), *image.sizes()]
    windows = _windows(builder.scalar(0, x.dtype).expand(shape), kernel, "NOTSET", pads, strides, dilations)
    columns = x.reshape([*shape[:2], *kernel, *(window.count for window in windows)])
    point = loops("k", columns.rank)
    taps, places = point[2 : len(shape)], point[len(shape) :]
    written = [
        calc("sub", w.position(place, tap), w.before) for w, place, tap in zip(windows, places, taps, strict=True)
    ]
    return builder.spread(shape, [*point[:2], *written], [columns.at(*point)], columns.shape)


def _pool(x: Value, windows: Sequence[Window], reduction: Reduction, *, padded: bool = False) -> Value:
    shape = [*x.shape[:2], *(window.count for window in windows)]
    read = x.at(Loop("i0"), Loop("i1"), *_sliding(windows, padded=padded))
    return x.builder.contract(shape, x.dtype, [read], [window.kernel for window in windows], reduction)


@operator("MaxPool")
def max_pool(
    builder: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    storage_order: int = 0,
) -> Value:
    return _pool(x, _windows(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode), "max")


@operator("AveragePool")
def average_pool(
    builder: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    windows = _windows(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if ceil_mode and count_include_pad and any(window.dilation > 1 for window in windows):
        raise UnsupportedError("ONNX and its runtimes disagree on ceil_mode with count_include_pad and dilations")
    total = _pool(x, windows, "sum")
    if not ceil_mode and (count_include_pad or all(w.before == w.after == 0 for w in windows)):
        return total / builder.scalar(product(tuple(kernel_shape)), x.dtype)
    sizes = [calc("add", w.size, calc("add", w.before, w.after)) if count_include_pad else w.size for w in windows]
    ones = builder.scalar(1, x.dtype).expand([1, 1, *sizes])
    return total / _pool(ones, windows, "sum", padded=bool(count_include_pad))


def _norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    if p < 1:
        raise UnsupportedError(f"p={p} is not supported")
    return root_of_total(total(x * x if p == 2 else x.apply("abs").apply("pow", p)), p)


@operator("LpPool")
def lp_pool(
    builder: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    windows = _windows(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return _norm(x, p, lambda powers: _pool(powers, windows, "sum"))


operator("GlobalLpPool")(lambda builder, x, *, p=2: _norm(x, p, lambda powers: powers.reduce("sum", range(2, x.rank))))
operator("GlobalAveragePool")(lambda builder, x: x.mean(range(2, x.rank)))
operator("GlobalMaxPool")(lambda builder, x: x.reduce("max", range(2, x.rank)))
