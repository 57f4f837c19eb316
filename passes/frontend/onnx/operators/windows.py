"""Convolution and pooling."""

from collections.abc import Callable

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import calc, product
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.compositions.lookups import gather
from ocannlc.passes.frontend.compositions.reductions import root_of_total
from ocannlc.passes.frontend.compositions.windows import (
    Sliding,
    average_pool,
    conv,
    conv_transpose,
    places_of_maxima,
    pool,
    windows_of,
)
from ocannlc.passes.frontend.onnx.operators.lookups import scatter_nd
from ocannlc.passes.frontend.onnx.registry import operator

operator("Conv")(conv)
operator("ConvTranspose")(conv_transpose)


@operator("Col2Im")
def columns_to_image(x: Value, image: Value, block: Value, *, sliding: Sliding) -> Value:
    batch, depth, _ = x.of_rank(3).shape
    kernel = tuple(block.sizes())
    shape = [batch, calc("exactdiv", depth, product(kernel)), *image.sizes()]
    windows = windows_of(x.builder.scalar(0, x.dtype).expand(shape), kernel, sliding)
    columns = x.reshape([*shape[:2], *kernel, *(window.count for window in windows)])
    point = loops("k", columns.rank)
    taps, places = point[2 : len(shape)], point[len(shape) :]
    written = [w.position(place, tap) - w.before for w, place, tap in zip(windows, places, taps, strict=True)]
    return x.builder.spread(shape, [*point[:2], *written], [columns.at(*point)], columns.shape)


@operator("MaxPool")
def max_pool(x: Value, *, sliding: Sliding, outputs: int, storage_order: int = 0) -> list[Value]:
    maxima = pool(x, windows := windows_of(x, sliding.kernel_shape, sliding), "max")
    if outputs == 1:
        return [maxima]
    builder, space, places = x.builder, x.shape[2:], places_of_maxima(x, maxima, windows)
    if storage_order:
        by_columns = builder.iota(product(space)).reshape(space[::-1]).transpose(range(len(space))[::-1])
        places = gather(by_columns.reshape([product(space)]), places)
    planes = builder.iota(product(x.shape[:2])).reshape(x.shape[:2]).along(0, x.rank)
    return [maxima, planes * builder.scalar(product(space), DType.I64) + places]


@operator("MaxUnpool")
def max_unpool(x: Value, places: Value, output_shape: Value | None = None, *, sliding: Sliding) -> Value:
    sides, kernel = x.rank - 2, sliding.kernel_shape
    pads, strides, _ = sliding.checked(sides, kernel)
    spans = [strides[n] * (x.shape[2 + n] - 1) + (kernel[n] - pads[n] - pads[sides + n]) for n in range(sides)]
    shape = (*x.shape[:2], *spans) if output_shape is None else tuple(output_shape.of_shape([x.rank]).sizes())
    places = places.of_shape(x.shape).requiring(places > -1, f"{x.builder.site.origin.place} has a negative index")
    zeros = x.builder.scalar(0, x.dtype).expand([product(shape)])
    return scatter_nd(zeros, places.along(0, x.rank + 1), x).reshape(shape)


operator("AveragePool")(average_pool)


def _norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    if p < 1:
        raise UnsupportedError(f"p={p} is not supported")
    return root_of_total(total(x * x if p == 2 else x.apply("abs").apply("pow", p)), p)


@operator("LpPool")
def lp_pool(x: Value, *, sliding: Sliding, p: int = 2) -> Value:
    windows = windows_of(x, sliding.kernel_shape, sliding)
    return _norm(x, p, lambda powers: pool(powers, windows, "sum"))


operator("GlobalLpPool")(lambda x, *, p=2: _norm(x, p, lambda powers: powers.reduce("sum", range(2, x.rank))))
operator("GlobalAveragePool")(lambda x: x.mean(range(2, x.rank)))
operator("GlobalMaxPool")(lambda x: x.reduce("max", range(2, x.rank)))
