"""Shapes and movement: operators that make, reshape, cut and join tensors."""

from collections.abc import Sequence

from ocannlc.formats.errors import FormatError, ShapeError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size, calc, product
from ocannlc.passes.frontend.building.builder import Builder, UnknownValuesError, Value, loops, require_choice
from ocannlc.passes.frontend.building.folding import in_type
from ocannlc.passes.frontend.compositions.movement import ceiling_quotient, cut, pad_with_own_cells, pieces
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.tensors import element_type

operator("Identity")(lambda x: x)
operator("Size")(lambda x: x.builder.scalar(product(x.shape), DType.I64))
operator("Expand")(lambda x, shape: x.expand(shape.sizes()))


@operator("Constant")
def constant(
    *,
    value: Value | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    builder: Builder,
) -> Value:
    for one, many, dtype in ((value_float, value_floats, DType.F32), (value_int, value_ints, DType.I64)):
        if one is not None:
            return builder.scalar(one, dtype)
        if many is not None:
            return builder.literal(many, dtype)
    if value is None:
        raise FormatError("it has no value")
    return value


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    fill = shape.builder.scalar(0, DType.F32) if value is None else value.reshape(())
    return fill.view(shape.sizes(), ())


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return x.builder.literal(x.shape[start:end])


@operator("Range", ignoring=["stash_type"])
def arange(start: Value, limit: Value, delta: Value) -> Value:
    # PyTorch writes `arange(1.0, 5)` with operands of two types, and means floats.
    dtype = next((value.dtype for value in (start, limit, delta) if value.dtype.is_float), start.dtype)
    start, limit, delta = (value.cast(dtype) for value in (start, limit, delta))
    if delta.cells is None:
        delta = delta.requiring(delta.apply("ne", 0), f"the delta of {delta.builder.site.origin.place} is 0")
    first, last, step = (value.reshape(()).sizes()[0] for value in (start, limit, delta))
    if step == 0:
        raise ShapeError("its delta must not be 0")
    if start.dtype.is_float:
        count = in_type(calc("ceil", calc("div", in_type(last - first, start.dtype), step)), DType.I64)
    else:
        count = -((first - last) // step)
    return start.builder.iota(calc("max", count, 0), start.dtype) * delta.reshape(()) + start.reshape(())


@operator("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = shape.sizes()
    for axis, size in enumerate(sizes):
        if not allowzero and axis < x.rank and (size == 0 or not isinstance(size, int)):
            sizes[axis] = calc("where", calc("eq", size, 0), x.shape[axis], size)
    if shape.cells is None:
        # Any of them may turn out to be -1.
        rest = calc("div", product(x.shape), calc("max", calc("abs", product(tuple(sizes))), 1))
        return x.reshape([calc("where", calc("eq", size, -1), rest, size) for size in sizes])
    if sizes.count(-1) > 1:
        raise ShapeError("only one size may be -1")
    if -1 in sizes:
        others = tuple(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = calc("exactdiv", product(x.shape), product(others))
    return x.reshape(sizes)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(x: Value, given: Value | None = None, *, axes: Sequence[int] | None = None) -> Value:
    axes = axes if given is None else given.integers()
    if axes is not None and not axes and not all(isinstance(size, int) and size != 1 for size in x.shape):
        raise UnsupportedError("ONNX and its runtimes disagree on whether an empty list of axes squeezes any")
    if axes is None:
        if not all(isinstance(size, int) for size in x.shape):
            problem = "without axes, the rank of its result would depend on a size that is not fixed"
            raise UnknownValuesError(problem, x.builder.inputs_behind_sizes())
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    for axis in (chosen := x.axes(axes)):
        if isinstance(size := x.shape[axis], int) and size != 1:
            raise ShapeError(f"the axis {axis} has size {size}, and must have size 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in chosen])


@operator("Unsqueeze")
def unsqueeze(x: Value, given: Value | None = None, *, axes: Sequence[int] = ()) -> Value:
    axes = axes if given is None else given.integers()
    shape = list(x.shape)
    for axis in sorted(x.axes(axes, extra=len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    order = list(reversed(range(x.rank))) if perm is None else x.axes(perm)
    if len(order) != x.rank:
        raise ShapeError(f"perm has {len(order)} axes, and the input has {x.rank}")
    return x.transpose(order)


@operator("Concat")
def concat(*values: Value, axis: int) -> Value:
    return values[0].builder.concat(values, values[0].axis(axis))


@operator("Slice")
def strided_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    def clamped(position: Size, size: Size, least: int, most: Size) -> Size:
        from_start = calc("where", calc("lt", position, 0), position + size, position)
        return calc("min", calc("max", from_start, least), most)

    count = len(starts.sizes())
    chosen = x.axes(range(count) if axes is None else axes.integers())
    strides = [1] * count if steps is None else steps.integers()
    if 0 in strides or not len(chosen) == len(strides) == len(ends.sizes()) == count:
        raise ShapeError("it needs a start, an end and a step other than 0 for each axis")
    cuts = {}
    for axis, start, end, step in zip(chosen, starts.sizes(), ends.sizes(), strides, strict=True):
        size = x.shape[axis]
        most = size if step > 0 else size - 1
        start, end = clamped(start, size, 0, most), clamped(end, size, 0 if step > 0 else -1, most)
        span = end - start if step > 0 else start - end
        cuts[axis] = start, calc("max", ceiling_quotient(span, abs(step)), 0), step
    return cut(x, cuts)


@operator("Split")
def split_axis(
    x: Value,
    given: Value | None = None,
    *,
    outputs: int,
    axis: int = 0,
    split: Sequence[Size] | None = None,
    num_outputs: int | None = None,
) -> list[Value]:
    size = x.shape[axis := x.axis(axis)]
    sizes = split if given is None else given.sizes()
    if (pieces_asked := (num_outputs or outputs) if sizes is None else len(sizes)) != outputs:
        raise ShapeError(f"it cuts {pieces_asked} pieces, and has {outputs} outputs")
    if sizes is None:
        each = ceiling_quotient(size, outputs) if num_outputs else calc("exactdiv", size, outputs)
        sizes = [*[each] * (outputs - 1), size - each * (outputs - 1)]
    return pieces(x, axis, sizes)


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    if len(repeats.sizes()) != x.rank:
        raise ShapeError(f"it needs {x.rank} repeats")
    shape = [size * count for size, count in zip(x.shape, repeats.sizes(), strict=True)]
    wrapped = [i % calc("max", size, 1) for i, size in zip(loops("i", x.rank), x.shape, strict=True)]
    return x.view(shape, wrapped)


@operator("Pad")
def pad(
    x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    require_choice("mode", mode, "constant", "edge", "reflect", "wrap")
    chosen, amounts = x.axes(range(x.rank) if axes is None else axes.integers()), pads.sizes()
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"it needs {2 * len(chosen)} pads")
    padded = list(zip(chosen, amounts, amounts[len(chosen) :], strict=False))
    if mode != "constant":
        for axis, before, after in padded:
            x = x if before == after == 0 else pad_with_own_cells(x, axis, before, after, mode)
        return x
    cuts = {axis: (-before, x.shape[axis] + before + after, 1) for axis, before, after in padded}
    if fill is None or fill.is_zero():
        return cut(x, cuts)
    return cut(x.builder.scalar(True, DType.BOOL).expand(x.shape), cuts).where(cut(x, cuts), fill.reshape(()))


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = x.shape[x.axis(-2) :]
    diagonal = x.builder.iota(columns) - x.builder.iota(rows).reshape([rows, 1])
    offset = x.builder.scalar(0, DType.I64) if k is None else k.reshape(())
    return (offset <= diagonal if upper else diagonal <= offset).where(x, 0)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.of_rank(2).shape
    diagonal = x.builder.iota(columns) - x.builder.iota(rows).along(0, 2)
    return diagonal.apply("eq", k).cast(x.dtype if dtype is None else element_type(dtype))


def _depth_order(mode: str, blocksize: int) -> list[int]:
    """From the axes of [batch, channel, row, row in block, column, column in block] to those with blocks in depth."""
    require_choice("mode", mode, "DCR", "CRD")
    if blocksize < 1:
        raise ShapeError("its blocksize must be at least 1")
    return [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, rows, columns), order = x.of_rank(4).shape, _depth_order(mode, blocksize)
    split = [batch, calc("exactdiv", depth, blocksize**2), rows, blocksize, columns, blocksize]
    blocks = x.reshape([split[axis] for axis in order]).transpose([order.index(axis) for axis in range(6)])
    return blocks.reshape([*split[:2], rows * blocksize, columns * blocksize])


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, *plane), order = x.of_rank(4).shape, _depth_order(mode, blocksize)
    rows, columns = (calc("exactdiv", size, blocksize) for size in plane)
    blocks = x.reshape([batch, channels, rows, blocksize, columns, blocksize]).transpose(order)
    return blocks.reshape([batch, channels * blocksize**2, rows, columns])
