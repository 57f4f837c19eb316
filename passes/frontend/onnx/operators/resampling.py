"""Interpolation. Resize takes one axis at a time, with coordinates in f64, so that ties round as they should."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.passes.frontend.building.builder import Builder, Value, loops, require_choice
from ocannlc.passes.frontend.building.folding import in_type
from ocannlc.passes.frontend.compositions.lookups import gather
from ocannlc.passes.frontend.onnx.registry import operator

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_NEAREST: dict[str, Callable[[Value], Value]] = {
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
    "round_prefer_floor": lambda x: (x - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda x: (x + 0.5).apply("floor"),
}
# With these, a whole scale repeats each cell.
_REPEATING = (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil"))


@frozen
class Stretch:
    """One axis goes from `old` cells to `new`. Its scale is kept as the fraction `over / under`, which is exact."""

    old: Size
    new: Size
    over: Size
    under: Size


def _real(size: Size) -> Size:
    return in_type(size, DType.F64)


def _by_scale(old: Size, scale: Size) -> Stretch:
    if isinstance(scale, float) and not 0 < scale < math.inf:
        raise ShapeError(f"a scale must be positive, and one is {scale:g}")
    new = old if scale == 1 else in_type(in_type(_real(old) * scale, DType.F32), DType.I64)
    return Stretch(old, new, scale, 1)


def _by_sizes(olds: Sequence[Size], news: Sequence[Size], policy: str) -> list[Stretch]:
    require_choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [Stretch(old, new, new, old) for old, new in zip(olds, news, strict=True)]
    ratios = (calc("div", _real(new), _real(old)) for old, new in zip(olds, news, strict=True))
    scale = reduce(lambda a, b: calc("min" if policy == "not_larger" else "max", a, b), ratios)
    return [Stretch(old, in_type(scale * old + 0.5, DType.I64), scale, 1) for old in olds]


def _coordinates(
    builder: Builder, stretch: Stretch, transform: str, region: Sequence[Value], precision: DType
) -> Value:
    """Where each new cell lies among the old ones. Quotients by the scale are rounded to `precision`."""
    sizes = stretch.old, stretch.new, stretch.over, stretch.under
    old, new, over, under = (builder.scalar(size, DType.F64) for size in sizes)
    cell, exact = builder.iota(stretch.new, DType.F64), old * over / under
    start, centre = ((at * under / over).cast(precision).cast(DType.F64) for at in (cell, cell + 0.5))
    match transform:
        case "asymmetric":
            return start
        case "align_corners":
            return (new > 1).where(cell * (old - 1) / (new - 1), 0)
        case "tf_crop_and_resize":
            first, last = region
            spread = cell * (last - first) * (old - 1) / (new - 1) + first * (old - 1)
            return (new > 1).where(spread, (first + last) * (old - 1) * 0.5)
        case "tf_half_pixel_for_nn":
            return centre
        case "pytorch_half_pixel":
            return (new > 1).where(centre - 0.5, 0)
        case "half_pixel_symmetric":
            return old * 0.5 * (-new / exact + 1) + centre - 0.5
    return centre - 0.5


def _cubic(distance: Value, a: float) -> Value:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).where(near, (distance < 2).where(far, 0))


def _take(x: Value, axis: int, positions: Value) -> Value:
    """Positions beyond an edge take the cell at that edge."""
    last = x.builder.scalar(x.shape[axis] - 1, DType.I64)
    return gather(x, positions.cast(DType.I64).clamped(0, last), axis=axis)


def _inside(positions: Value, size: Size) -> Value:
    below = positions < 0
    above = positions > positions.builder.scalar(size - 1, positions.dtype)
    return below.apply("or", above).apply("not")


def _interpolated(x: Value, axis: int, at: Value, cubic: float | None, widening: Size, exclude_outside: bool) -> Value:
    """A filter that is `widening` times as wide as usual, which is how shrinking avoids aliases."""
    builder = x.builder
    reach = in_type(calc("ceil", widening * (1.0 if cubic is None else 2.0)), DType.I64)
    offsets = builder.iota(2 * reach, DType.F64) - builder.scalar(reach - 1, DType.F64)
    taps = at.apply("floor") + offsets.along(0, 2)
    distance = (taps - at).apply("abs") / builder.scalar(widening, DType.F64)
    weights = (-distance + 1).apply("max", 0) if cubic is None else _cubic(distance, cubic)
    if exclude_outside:
        weights = _inside(taps, x.shape[axis]).where(weights, 0)
    weights = (weights / weights.reduce("sum", [0])).cast(x.dtype).along(axis, x.rank + 1)
    # A tap of no weight must not bring in an infinity.
    return weights.apply("eq", 0).where(0, _take(x, axis, taps) * weights).reduce("sum", [axis], keep=False)


@operator("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    require_choice("mode", mode, "nearest", "linear", "cubic")
    require_choice("nearest_mode", nearest_mode, *_NEAREST)
    require_choice("coordinate_transformation_mode", transform := coordinate_transformation_mode, *_TRANSFORMS)
    if mode != "nearest" and not x.dtype.is_float:
        raise UnsupportedError(f"mode={mode} of {x.dtype} is not supported")
    chosen, cropping = x.axes(axes or range(x.rank)), transform == "tf_crop_and_resize"
    factors, targets = ([] if given is None else given.sizes() for given in (scales, sizes))
    if {len(factors), len(targets)} != {0, len(chosen)} or (cropping and roi is None):
        raise ShapeError(f"it needs either {len(chosen)} scales or as many sizes, and a region if it crops")
    if cropping and factors:
        raise UnsupportedError("ONNX and its runtimes disagree on the size of a crop that is given by scales")
    olds = [x.shape[axis] for axis in chosen]
    stretches = list(map(_by_scale, olds, factors)) if factors else _by_sizes(olds, targets, keep_aspect_ratio_policy)
    corners = roi.reshape([2, len(chosen)]).cast(DType.F64) if roi and cropping else None
    # A scale such as 1.1 is a little off in f32, which must not move a choice to the next cell.
    precision = DType.F32 if factors and mode == "nearest" else DType.F64
    inside = x.builder.scalar(True, DType.BOOL)
    # Along the last axis each cell is looked up by itself, so that comes when there are the fewest.
    grows = all(
        isinstance(s.over, int | float) and isinstance(s.under, int | float) and s.over >= s.under for s in stretches
    )
    for n, (axis, stretch) in list(enumerate(zip(chosen, stretches, strict=True)))[:: -1 if grows else 1]:
        if stretch.over == stretch.under and not cropping and transform != "tf_half_pixel_for_nn":
            continue
        region = [corners.row(end).row(n) for end in (0, 1)] if corners else []
        at = _coordinates(x.builder, stretch, transform, region, precision)
        times = calc("div", _real(stretch.over), _real(stretch.under)) if stretch.under else 0
        if cropping:
            inside = inside.apply("and", _inside(at, stretch.old).along(axis, x.rank))
        if mode != "nearest":
            widening = calc("max", calc("div", 1.0, times), 1.0) if antialias else 1.0
            x = _interpolated(x, axis, at, cubic_coeff_a if mode == "cubic" else None, widening, bool(exclude_outside))
        elif (transform, nearest_mode) in _REPEATING and isinstance(times, float) and times >= 1 and times.is_integer():
            index = loops("i", x.rank)
            index[axis] = index[axis] // int(times)
            x = x.view([*x.shape[:axis], stretch.new, *x.shape[axis + 1 :]], index)
        else:
            x = _take(x, axis, _NEAREST[nearest_mode](at))
    return inside.where(x, extrapolation_value) if cropping else x


def _reflected(at: Value, low: float, high: Value) -> Value:
    period = (high - low) * 2
    offset = (at - low).apply("abs").apply("rem", period)
    return (period > 0).where(offset.apply("min", period - offset), 0) + low


def _padded(at: Value, last: Value, margin: float, padding_mode: str) -> Value:
    """Coordinates moved into the image, as the padding says. On an edge they have no gradient, as in PyTorch."""
    at = _reflected(at, -margin, last + margin) if padding_mode == "reflection" else at
    return (at > 0).apply("and", at < last).where(at, at.apply("detach").clamped(0, last))


def _sampled(x: Value, points: Value, mode: str, padding_mode: str, margin: float, *, for_grad: bool) -> Value:
    """Every combination of the axes' taps is a position in the flattened image.

    With `for_grad`, a tap of no weight keeps its slope, so a point exactly on a pixel has the slope to the next one.
    """
    builder, rank, reach = x.builder, x.rank - 2, 2 if mode.endswith("cubic") else 1
    flat, weights = builder.scalar(0, DType.I64), builder.scalar(1, points.dtype)
    for axis, size in enumerate(x.shape[2:]):
        last = builder.scalar(size - 1, points.dtype)
        at = ((points.row(rank - 1 - axis) + 1) * (last + 2 * margin) - 2 * margin) * 0.5
        if for_grad and reach == 1 and padding_mode != "zeros":
            at = _padded(at, last, margin, padding_mode)
        if mode == "nearest":
            taps = at.apply("round")
        else:
            taps = at.apply("floor") + (builder.iota(2 * reach, at.dtype) - (reach - 1)).along(axis, rank + at.rank)
            distance = (taps > at).where(taps - at, at - taps) if for_grad else (taps - at).apply("abs")
            weights = weights * (-distance + 1 if reach == 1 else _cubic(distance, -0.75))
        if padding_mode == "zeros":
            weights = _inside(taps, size).where(weights, 0)
        elif padding_mode == "reflection":
            taps = _reflected(taps, -margin, last + margin)
        flat = flat * builder.scalar(size, DType.I64) + taps.clamped(0, last).cast(DType.I64)
    lead = flat.rank - rank - 1
    index, shape = loops("i", flat.rank + 1), [*flat.shape[: lead + 1], x.shape[1], *flat.shape[lead + 1 :]]
    image = x.reshape([*x.shape[:2], product(x.shape[2:])])
    position = flat.at(*index[: lead + 1], *index[lead + 2 :])
    cells = builder.gather(shape, image, [*index[lead : lead + 2], Loop("p0")], position)
    weights = weights.expand(flat.shape).reshape([*shape[: lead + 1], 1, *shape[lead + 2 :]])
    # A tap of no weight must not bring in an infinity or a NaN.
    unused = weights.apply("eq", 0)
    if for_grad:
        cells = unused.apply("and", (cells.apply("abs") < math.inf).apply("not")).where(0, cells)
        terms = unused.where(cells.apply("detach") * weights.cast(x.dtype), cells * weights.cast(x.dtype))
    else:
        terms = unused.where(0, cells * weights.cast(x.dtype))
    return terms.reduce("sum", range(lead), keep=False)


@operator("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    require_choice("mode", mode, "nearest", "linear", "cubic", "bilinear", "bicubic")
    require_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    if not x.dtype.is_float and mode != "nearest":
        raise UnsupportedError(f"mode={mode} of {x.dtype} is not supported")
    points = grid.of_shape([x.shape[0], *grid.of_rank(x.rank).shape[1:-1], x.rank - x.axis(2)]).moved(x.rank - 1, 0)
    sample = partial(_sampled, x, points, mode, padding_mode, 0.0 if align_corners else 0.5)
    result = sample(for_grad=False)
    return result if mode == "nearest" else result.for_grad(lambda _: sample(for_grad=True))


@operator("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """An axis of one cell lies at 0, as in PyTorch."""
    if len(sizes := size.sizes()) not in (4, 5):
        raise ShapeError(f"its size has {len(sizes)} entries, and must have 4 or 5")
    batch, _, *space = sizes
    rank = len(space)
    columns = theta.of_shape([batch, rank, rank + 1]).moved(2, 0).reshape([rank + 1, batch, *[1] * rank, rank])
    grid = columns.row(rank)
    for axis, count in enumerate(space):
        cells = theta.builder.scalar(count, theta.dtype)
        span = (cells - 1).apply("max", 1) if align_corners else cells
        positions = (theta.builder.iota(count, theta.dtype) * 2 + 1 - cells) / span
        grid = grid + positions.along(axis + 1, rank + 2) * columns.row(rank - 1 - axis)
    return grid
