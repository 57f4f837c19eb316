"""Convolution and pooling, and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size, product
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.compositions import windows
from ocannlc.passes.frontend.compositions.adjoints import pulled_back
from ocannlc.passes.frontend.compositions.lookups import scatter_elements
from ocannlc.passes.frontend.compositions.windows import Sliding
from ocannlc.passes.frontend.torch.registry import OPERATORS, Call, aten, operator


def _for_each_axis(sizes: Sequence[Size] | int, rank: int) -> list[int]:
    """One number serves all of the axes."""
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    if not all(isinstance(size, int) for size in given):
        raise UnsupportedError("windows that depend on a free size are not supported")
    return [size for size in given if isinstance(size, int)] * (rank if len(given) == 1 else 1)


def _sliding(rank: int, strides: Any, pads: Any, dilations: Any = 1, **others: Any) -> Sliding:
    strides, pads, dilations = (_for_each_axis(sizes, rank) for sizes in (strides, pads, dilations))
    return Sliding(strides=strides, pads=pads * 2, dilations=dilations, **others)


@operator("convolution")
def _convolution(call: Call, x: Value, weights: Value, bias: Value | None, *options: Any) -> Value:
    strides, pads, dilations, is_transposed, extra, groups = options
    rank, (groups,) = x.rank - 2, _for_each_axis([groups], 1)
    sliding = _sliding(rank, strides, pads, dilations, group=groups, output_padding=_for_each_axis(extra, rank))
    return (windows.conv_transpose if is_transposed else windows.conv)(x, weights, bias, sliding=sliding)


@operator("convolution_backward")
def _convolution_backward(call: Call, gradient: Value, x: Value, weights: Value, _: Any, *options: Any) -> list[Value]:
    of_bias = gradient.reduce("sum", [0, *range(2, gradient.rank)], keep=False)
    return [*pulled_back(lambda a, b: _convolution(call, a, b, None, *options[:-1]), gradient, x, weights), of_bias]


def _batched(x: Value, rank: int) -> Value:
    return x if x.rank == rank + 2 else x.reshape([1, *x.shape])


def _pooling(rank: int, kernel: Any, strides: Any, pads: Any, dilations: Any, ceil_mode: bool) -> Sliding:
    kernel = _for_each_axis(kernel, rank)
    return _sliding(rank, strides or kernel, pads, dilations, kernel_shape=kernel, ceil_mode=ceil_mode)


def _max_pool(rank: int, call: Call, x: Value, *options: Any) -> list[Value]:
    x, sliding = _batched(x, rank), _pooling(rank, *options)
    maxima = windows.pool(x, found := windows.windows_of(x, sliding.kernel_shape, sliding), "max")
    return [maxima, windows.places_of_maxima(x, maxima, found)]


def _max_pool_backward(rank: int, call: Call, gradient: Value, x: Value, *options: Any) -> Value:
    lines, places = x.shape[: x.rank - rank], options[-1]
    flat = [each.reshape([*lines, product(each.shape[len(lines) :])]) for each in (places, gradient)]
    zeros = call.filled(0, [*lines, product(x.shape[len(lines) :])])
    return scatter_elements(zeros, *flat, axis=-1, reduction="add").reshape(x.shape)


def max_pool_gradient(gradient: Any, x: Any, rank: int, *options: Any) -> Any:
    """PyTorch's own needs the place of each maximum, in 64 bits. This finds them again, so that none is kept."""
    places = getattr(aten, f"max_pool{rank}d_with_indices")(x, *options)[1]
    return getattr(aten, f"max_pool{rank}d_with_indices_backward")(gradient, x, *options, places)


def _max_pool_gradient(call: Call, gradient: Value, x: Value, rank: int, *options: Any) -> Value:
    x, sliding = _batched(x, rank), _pooling(rank, *options)
    return windows.to_maxima(_batched(gradient, rank), x, windows.windows_of(x, sliding.kernel_shape, sliding))


OPERATORS[max_pool_gradient] = partial(_max_pool_gradient)


def _average_pool(rank: int, call: Call, x: Value, kernel: Any, strides: Any, pads: Any, *options: Any) -> Value:
    ceil_mode, counts_padding, divisor = options
    x, sliding = _batched(x, rank), _pooling(rank, kernel, strides, pads, 1, ceil_mode)
    if divisor is None:
        return windows.average_pool(x, sliding=sliding, count_include_pad=counts_padding)
    return windows.pool(x, windows.windows_of(x, sliding.kernel_shape, sliding), "sum") / call.operand(divisor)


def _adaptive_windows(call: Call, old: Size, new: Size) -> Value:
    """For each new cell and each old one, whether the first's window holds the second."""
    cell, source = call.builder.iota(new).along(0, 2), call.builder.iota(old)
    old_count, new_count = call.operand(old, DType.I64), call.operand(new, DType.I64)
    return (cell * old_count < (source + 1) * new_count).apply("and", source * new_count < (cell + 1) * old_count)


def _adaptive_average(rank: int, call: Call, x: Value, sizes: Sequence[Size]) -> Value:
    """One axis at a time. A window that varies is a mask over the whole axis."""
    for axis, new in enumerate(sizes, x.rank - rank):
        old, index = x.shape[axis], loops("i", x.rank + 1)
        if isinstance(old, int) and isinstance(new, int) and old % new == 0:
            x = x.reshape([*x.shape[:axis], new, old // new, *x.shape[axis + 1 :]]).mean([axis + 1], keep=False)
            continue
        holds = _adaptive_windows(call, old, new)
        each = x.view([*x.shape[:axis], new, *x.shape[axis:]], [*index[:axis], *index[axis + 1 :]])
        counts = holds.cast(x.dtype).reduce("sum", [1], keep=False).along(axis, x.rank)
        x = holds.along(axis, x.rank + 1).where(each, 0).reduce("sum", [axis + 1], keep=False) / counts
    return x


def _adaptive_maximum(rank: int, call: Call, x: Value, sizes: Sequence[Size]) -> list[Value]:
    """From the last axis back, so that the place is that of the first maximum in row-major order."""
    space = x.shape[x.rank - rank :]
    places = call.builder.iota(product(space)).reshape(space).expand(x.shape)
    for axis, new in reversed(list(enumerate(sizes, x.rank - rank))):
        holds = _adaptive_windows(call, x.shape[axis], new).along(axis, x.rank + 1)
        each, places = (part.reshape([*x.shape[:axis], 1, *x.shape[axis:]]) for part in (x, places))
        maxima = holds.where(each, x.dtype.lowest).reduce("max", [axis + 1])
        attains = holds.apply("and", each.apply("eq", maxima).apply("or", each.apply("ne", each)))
        places = attains.where(places, DType.I64.highest).reduce("min", [axis + 1], keep=False)
        x = maxima.reshape(places.shape)
    return [x, places]


def _backward_of(
    forward: Callable[..., Value], rank: int, call: Call, gradient: Value, x: Value, *options: Any
) -> Value:
    """For an average, which is linear. An adaptive one is given no options, since the gradient shows its sizes."""
    return pulled_back(lambda own: forward(rank, call, own, *options or [gradient.shape[-rank:]]), gradient, x)[0]


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices", _rank)(_max_pool)
    operator(f"adaptive_max_pool{_rank}d", _rank)(_adaptive_maximum)
    operator(f"max_pool{_rank}d_with_indices_backward adaptive_max_pool{_rank}d_backward", _rank)(_max_pool_backward)
    for _name, _forward in ((f"avg_pool{_rank}d", _average_pool), (f"_adaptive_avg_pool{_rank}d", _adaptive_average)):
        operator(_name, _rank)(_forward)
        operator(f"{_name}_backward", _forward, _rank)(_backward_of)
