"""ONNX Runtime's quantized layers: what its quantizers and its optimizer write."""

from collections.abc import Sequence
from functools import partial

from ocannlc.formats.errors import FormatError, ShapeError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop
from ocannlc.passes.frontend.building.builder import Value, loops, require_choice
from ocannlc.passes.frontend.compositions.layers import matmul, softmax
from ocannlc.passes.frontend.compositions.lookups import gather
from ocannlc.passes.frontend.compositions.recurrent import Layer, lstm_step, recurrent
from ocannlc.passes.frontend.compositions.windows import Sliding, average_pool
from ocannlc.passes.frontend.onnx.operators.fused import plus
from ocannlc.passes.frontend.onnx.operators.fused_attention import projected_attention
from ocannlc.passes.frontend.onnx.operators.quantization import (
    dequantize,
    dynamic_parameters,
    dynamic_quantize,
    integer_matmul,
    quantize,
    quantized_conv,
)
from ocannlc.passes.frontend.onnx.registry import Standard, operator
from ocannlc.passes.frontend.onnx.short_integers import unpacked

_LARGEST_CODE = 127
# The `accuracy_level` that asks for 8-bit activations.
_IN_BYTES = 4

operator("com.microsoft.QuantizeLinear")(quantize)
operator("com.microsoft.DequantizeLinear")(dequantize)


def _requantized(x: Value, scale: Value | None, zero: Value | None, like: Value) -> Value:
    if scale is None:
        raise FormatError("an input that it needs is left out")
    return quantize(x, scale, zero or x.builder.scalar(0, like.dtype))


@operator("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = integer_matmul(a, b, a_zero, b_zero).cast(DType.F32)
    return plus(total * (a_scale * b_scale), bias).reshape(total.shape)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None) -> Value:
    codes, scale, zero = dynamic_quantize(a)
    return integer_matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (x.of_rank(2).transpose([1, 0]) if turned else x for x, turned in ((a, transA), (b, transB)))
    result = plus(integer_matmul(a, b, a_zero, b_zero), bias).cast(DType.F32) * (a_scale * b_scale * alpha)
    return result if scale is None else _requantized(result, scale, zero, a)


def _channels_first(x: Value, channels_last: int) -> Value:
    return x.moved(x.rank - 1, 1) if channels_last else x


def _channels_back(x: Value, channels_last: int) -> Value:
    return x.moved(1, x.rank - 1) if channels_last else x


@operator("com.microsoft.QLinearConv")
def quantized_conv_either_way(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    sliding: Sliding,
    channels_last: int = 0,
) -> Value:
    rest = x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero, bias
    return _channels_back(quantized_conv(_channels_first(x, channels_last), *rest, sliding=sliding), channels_last)


@operator("com.microsoft.QLinearAdd", "add")
@operator("com.microsoft.QLinearMul", "mul")
def quantized_arithmetic(
    function: str,
    a: Value,
    a_scale: Value,
    a_zero: Value | None = None,
    b: Value | None = None,
    b_scale: Value | None = None,
    b_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    if b is None or b_scale is None:
        raise FormatError("an input that it needs is left out")
    return _requantized(dequantize(a, a_scale, a_zero).apply(function, dequantize(b, b_scale, b_zero)), scale, zero, a)


@operator("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(
    x: Value, x_scale: Value, x_zero: Value | None = None, scale: Value | None = None, zero: Value | None = None
) -> Value:
    return _requantized(dequantize(x, x_scale, x_zero).apply("sigmoid"), scale, zero, x)


@operator("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    standard: Standard,
    alpha: float = 0.01,
) -> Value:
    return _requantized(standard("LeakyRelu", dequantize(x, x_scale, x_zero), alpha=alpha)[0], scale, zero, x)


@operator("com.microsoft.QLinearSoftmax")
def quantized_softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    **attributes: int,
) -> Value:
    """Its attribute `opset` says whether it covers one axis, or all from that one on."""
    is_one_axis = attributes.get("opset", 13) >= 13
    axis = x.axis(attributes.get("axis", -1 if is_one_axis else 1))
    shares = softmax(dequantize(x, x_scale, x_zero), [axis] if is_one_axis else range(axis, x.rank))
    return _requantized(shares, scale, zero, x)


@operator("com.microsoft.QLinearAveragePool")
def quantized_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    sliding: Sliding,
    channels_last: int = 0,
    count_include_pad: int = 0,
) -> Value:
    image = dequantize(_channels_first(x, channels_last), x_scale, x_zero)
    means = average_pool(image, sliding=sliding, count_include_pad=count_include_pad)
    return _channels_back(_requantized(means, scale, zero, x), channels_last)


@operator("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize(dequantize(x, x_scale, x_zero).mean(space), scale, zero)


@operator("com.microsoft.QLinearConcat")
def quantized_concat(scale: Value, zero: Value, *parts: Value, axis: int) -> Value:
    if not parts or len(parts) % 3:
        raise FormatError("each of its tensors needs a scale and a zero point")
    joined = [quantize(dequantize(*parts[n : n + 3]), scale, zero) for n in range(0, len(parts), 3)]
    return scale.builder.concat(joined, parts[0].axis(axis))


@operator("com.microsoft.QLinearWhere")
def quantized_where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    return quantize(condition.where(dequantize(x, x_scale, x_zero), dequantize(y, y_scale, y_zero)), scale, zero)


@operator("com.microsoft.QAttention", only={"do_rotary": 0, "past_present_share_buffer": 0})
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Value]:
    return projected_attention(
        dequantize(x, x_scale, x_zero),
        dequantize(weights, weights_scale, weights_zero),
        bias,
        mask,
        past,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        outputs=outputs,
    )


def _dynamically_rounded(x: Value, axes: Sequence[int]) -> Value:
    """Quantized by its range along these axes, and back."""
    scale, zero = dynamic_parameters(x, axes)
    codes = ((x / scale).apply("round") + zero.cast(DType.F32)).cast(DType.U8)
    return (codes.cast(DType.I32) - zero.cast(DType.I32)).cast(DType.F32) * scale


def _quantized_lstm_step(layer: Layer, fed: Value, hidden: Value, cell: Value) -> list[Value]:
    return lstm_step(layer, fed, _dynamically_rounded(hidden, [1, 2]), cell)


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    *others: Value | None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> list[Value]:
    """Its weights are transposed, and have scales for each direction or for each column too."""

    def decoded(codes: Value, scale: Value | None, zero: Value | None) -> Value:
        if scale is None or zero is None:
            raise FormatError("an input that it needs is left out")
        scale, zero = (each.reshape([codes.shape[0], 1, *(each.shape[1:] or [1])]) for each in (scale, zero))
        return ((codes.of_rank(3).cast(DType.I32) - zero.cast(DType.I32)).cast(DType.F32) * scale).transpose([0, 2, 1])

    if len(others) != 9:
        raise FormatError("it needs 12 inputs")
    layer = partial(recurrent, _quantized_lstm_step, 4, 2, ["sigmoid", "tanh", "tanh"])
    return layer(
        _dynamically_rounded(x, range(x.rank)),
        decoded(weights, *others[5:7]),
        decoded(recurrence, *others[7:]),
        *others[:5],
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )


def _rounded_in_blocks(x: Value, blocks: int, size: int) -> Value:
    """To i8 and back, with a scale for each block of its last axis."""
    cut = x.reshape([*x.shape[:-1], blocks, size])
    peaks = cut.apply("abs").reduce("max", [x.rank])
    codes = (cut * (_LARGEST_CODE / peaks)).apply("round").cast(DType.I8).reshape(x.shape)
    return dequantize(codes, (peaks / _LARGEST_CODE).reshape(peaks.shape[:-1]), axis=-1, block_size=size)


def _unpacked_rows(packed: Value, bits: int, rows: int, columns: int) -> Value:
    """Each row starts at a whole byte."""
    return unpacked(packed.reshape([rows, -(-columns * bits // 8)]), bits, [rows, columns], loops("i", 2))


@operator("com.microsoft.MatMulNBits", only={"weight_prepacked": 0})
def blocked_matmul(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    order: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    require_choice("bits", bits, 2, 4, 8)
    if min(K, N, block_size) < 1 or block_size * bits % 8:
        raise ShapeError("its K, N and block_size must be positive, and a block must fill whole bytes")
    if order is not None:
        raise UnsupportedError("its input g_idx is not supported")
    blocks = -(-K // block_size)
    codes = _unpacked_rows(packed, bits, N, blocks * block_size).view([N, K], loops("i", 2))
    in_blocks = partial(Value.view, shape=[N, K], subscripts=[Loop("i0"), Loop("i1") // block_size])
    if zeros and zeros.dtype.is_float:
        steps = codes.cast(DType.F32) - in_blocks(zeros.reshape([N, blocks]))
    else:
        zero = in_blocks(_unpacked_rows(zeros, bits, N, blocks)) if zeros else a.builder.scalar(1 << bits - 1, DType.U8)
        steps = (codes.cast(DType.I32) - zero.cast(DType.I32)).cast(DType.F32)
    if accuracy_level == _IN_BYTES and K % block_size == 0:
        a = _rounded_in_blocks(a, blocks, block_size)
    return plus(matmul(a, (steps * in_blocks(scales.reshape([N, blocks]))).transpose([1, 0])), bias)


@operator("com.microsoft.GatherBlockQuantized")
def blocked_gather(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if table.dtype is DType.U8 and table not in table.builder.bits:
        require_choice("bits", bits, 2, 4, 8)
        place = loops("i", table.rank)
        table = unpacked(table, bits, [*table.shape[:-1], table.shape[-1] * (8 // bits)], place)
        middle = table.builder.scalar(1 << bits - 1, DType.U8).expand(scales.shape)
        zeros = unpacked(zeros, bits, scales.shape, place) if zeros else middle
    return gather(
        dequantize(table, scales, zeros, axis=quantize_axis, block_size=block_size), indices, axis=gather_axis
    )
