"""Withdrawn operators. Here too are the forms that others had before opset 11, each in terms of its successor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import product
from ocannlc.passes.frontend.building.builder import Value, require_choice
from ocannlc.passes.frontend.compositions.activations import softplus
from ocannlc.passes.frontend.compositions.layers import per_channel
from ocannlc.passes.frontend.onnx.operators.control import Body, scan
from ocannlc.passes.frontend.onnx.registry import Standard, operator, superseded

Results = Sequence[Value]


def _aligned(
    name: str, a: Value, b: Value, *, standard: Standard, broadcast: int = 0, axis: int | None = None
) -> Results:
    """The second operand's axes start at `axis` of the first."""
    if broadcast and axis is not None and b.rank:
        b = b.along(a.axis(axis), a.rank).within(a)
    return standard(name, a, b)


def _without(
    name: str, dropped: str, /, first: Value, *others: Value, standard: Standard, **attributes: Any
) -> Results:
    return standard(name, first, *others, **{key: value for key, value in attributes.items() if key != dropped})


for _name in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"):
    superseded(_name, _name, by=7)(_aligned)
for _name in ("RNN", "GRU", "LSTM"):
    superseded(_name, _name, "output_sequence", by=7)(_without)
superseded("Gemm", "Gemm", "broadcast", by=7)(_without)


@superseded("PRelu", by=7)
def prelu(x: Value, slope: Value, *, standard: Standard) -> Results:
    """A vector has a slope for each channel."""
    return standard("PRelu", x, slope.along(1, x.rank) if slope.rank == 1 else slope)


@superseded("BatchNormalization", by=9)
def batch_norm(
    x: Value, *weights: Value, standard: Standard, is_test: int = 1, spatial: int = 1, **attributes: Any
) -> Results:
    """Without `spatial`, each cell of an example is a channel. MXNet writes that, and still gives vectors."""
    attributes["training_mode"] = int(not is_test)
    if spatial or weights[0].rank == 1:
        return standard("BatchNormalization", x, *weights, **attributes)
    cells = product(x.shape[1:])
    vectors = [weight.reshape([cells]) for weight in weights]
    normed, *statistics = standard("BatchNormalization", x.reshape([x.shape[0], cells]), *vectors, **attributes)
    return [normed.reshape(x.shape), *(each.reshape(x.shape[1:]) for each in statistics)]


@superseded("Dropout", by=10)
def dropout(x: Value, *, standard: Standard, opset: int, ratio: float = 0.5, is_test: int = 0) -> Results:
    """The mask has the type of the data. Only opset 6 has a training mode."""
    rate, training = x.builder.scalar(ratio, DType.F32), x.builder.scalar(opset < 7 and not is_test, DType.BOOL)
    result, *masks = standard("Dropout", x, rate, training)
    return [result, *(mask.cast(x.dtype) for mask in masks)]


@superseded("Clip", by=11)
def clip(
    x: Value, *, standard: Standard, min: float = -3.4028234663852886e38, max: float = 3.4028234663852886e38
) -> Results:
    return standard("Clip", x, x.builder.scalar(min, x.dtype), x.builder.scalar(max, x.dtype))


@superseded("Pad", by=11)
def pad(x: Value, *, standard: Standard, pads: Sequence[int] = (), mode: str = "constant", value: float = 0) -> Results:
    return standard("Pad", x, x.builder.literal(pads), x.builder.scalar(value, x.dtype) if value else None, mode=mode)


@superseded("Slice", by=10)
def slice_by_attributes(
    x: Value, *, standard: Standard, starts: Sequence[int] = (), ends: Sequence[int] = (), axes: Sequence[int] = ()
) -> Results:
    return standard("Slice", x, *map(x.builder.literal, (starts, ends, axes or range(len(starts)))))


@superseded("TopK", by=10)
def top_k(x: Value, *, standard: Standard, k: int, axis: int = -1) -> Results:
    return standard("TopK", x, x.builder.literal([k]), axis=axis)


@superseded("OneHot", by=11)
def one_hot(indices: Value, depth: Value, values: Value, *, standard: Standard, axis: int = -1) -> Results:
    """A negative index chooses no class."""
    indices = indices.cast(DType.I64)
    return standard("OneHot", (indices < 0).where(DType.I64.highest, indices), depth, values, axis=axis)


@superseded("Scan", by=9)
def batched_scan(
    lengths: Value | None = None, *inputs: Value, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> Results:
    """Every tensor has a leading axis for the batch, so this is a scan of scans."""
    if lengths is not None:
        raise UnsupportedError("sequence_lens is not supported")
    any_scan = partial(scan, builder=inputs[0].builder)

    def example(*operands: Value, on_trial: bool) -> Any:
        return any_scan(*operands, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    return any_scan(*inputs, body=example, num_scan_inputs=len(inputs))


def _resized(standard: Standard, x: Value, scales: Value, mode: str, rounding: str = "floor") -> Value:
    require_choice("mode", mode, "nearest", "linear")
    attributes = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    return standard("Resize", x, None, scales, **attributes)[0]


@superseded("Resize", by=11)
def resize(x: Value, scales: Value, *, standard: Standard, mode: str = "nearest") -> Value:
    """The nearest cell is the next one along an axis that shrinks, and the previous one along an axis that grows."""
    shrunk = _resized(standard, x, scales.apply("min", 1), mode, "ceil")
    return _resized(standard, shrunk, scales.apply("max", 1), mode)


@operator("Upsample")
def upsample(
    x: Value,
    given: Value | None = None,
    *,
    standard: Standard,
    mode: str = "nearest",
    scales: Sequence[float] = (),
    height_scale: float = 1.0,
    width_scale: float = 1.0,
) -> Value:
    """The scales are an input in opset 9, a list in opset 7, and two numbers before that."""
    factors = given or x.builder.literal(scales or [1.0, 1.0, height_scale, width_scale], DType.F32)
    return _resized(standard, x, factors, "linear" if mode == "bilinear" else mode)


@operator("Scatter")
def scatter(x: Value, indices: Value, updates: Value, *, standard: Standard, axis: int = 0) -> Results:
    return standard("ScatterElements", x, indices, updates, axis=axis)


# The rest were experimental. ONNX has dropped their schemas, and ONNX Runtime still runs them.
@operator("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None, *, standard: Standard) -> Results:
    return standard("Slice", x, starts, ends, axes)


@operator("Crop")
def crop(x: Value, *, standard: Standard, border: Sequence[int], scale: Sequence[int] = ()) -> Results:
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ShapeError("its border must have 4 entries, and its scale 2")
    (left, top, right, bottom), (height, width) = border, x.of_rank(4).shape[2:]
    ends = [top + scale[0], left + scale[1]] if scale else [height - bottom, width - right]
    return standard("Slice", x, x.builder.literal([top, left]), x.builder.literal(ends), x.builder.literal([2, 3]))


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    return x * scale + per_channel(x.builder.literal(bias, x.dtype), x) if bias else x * scale


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return (x * beta).apply("tanh") * alpha


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return softplus(x * beta) * alpha
