"""ONNX Runtime's fused layers: what its optimizers write in place of runs of standard operators."""

from collections.abc import Sequence

from ocannlc.formats.errors import FormatError, ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value, require_choice
from ocannlc.passes.frontend.compositions.activations import gelu
from ocannlc.passes.frontend.compositions.layers import inverse_rms, matmul
from ocannlc.passes.frontend.compositions.lookups import gather
from ocannlc.passes.frontend.compositions.windows import Sliding, conv
from ocannlc.passes.frontend.onnx.operators.layers import gemm, layer_norm, rms_norm
from ocannlc.passes.frontend.onnx.registry import Standard, operator

# activation: its attributes, in the order in which a fused node lists them
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias.within(x)


operator("com.microsoft.Gelu")(lambda x: gelu(x))
operator("com.microsoft.BiasGelu")(lambda x, bias: gelu(plus(x, bias)))
operator("com.microsoft.FastGelu")(lambda x, bias=None: gelu(plus(x, bias), approximate="tanh"))


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * (x if alpha == 1 else x * alpha).apply("sigmoid")


@operator("com.microsoft.FusedMatMul")
@operator("com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        x = x.moved(0, x.axis(-2)) if rows_first else x
        return x.moved(x.rank - 1, x.rank - 2) if transposed and x.rank > 1 else x

    result = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return result if alpha == 1 else result * alpha


def _activated(standard: Standard, x: Value, activation: str, attributes: dict[str, float]) -> Value:
    if activation == "Clip":
        return standard("Clip", x, *(x.builder.scalar(bound, x.dtype) for bound in attributes.values()))[0]
    return standard(activation, x, **attributes)[0] if activation else x


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    standard: Standard,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    require_choice("activation", activation, "", *_ACTIVATIONS.keys() - {"Clip"})
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    attributes = {name: value for name in _ACTIVATIONS.get(activation, ()) if (value := given[name]) is not None}
    result = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(standard, result, activation, attributes)


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    standard: Standard,
    sliding: Sliding,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Value:
    require_choice("activation", activation, "", *_ACTIVATIONS)
    if len(activation_params) < len(names := _ACTIVATIONS.get(activation, ())):
        raise FormatError(f"its activation_params must give {activation}'s {' and '.join(names)}")
    result = plus(conv(x, weights, bias, sliding=sliding), residual)
    return _activated(standard, result, activation, dict(zip(names, activation_params, strict=False)))


# ONNX Runtime writes this one in the standard domain.
@operator("SimplifiedLayerNormalization", ignoring=["stash_type"])
def simplified_layer_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> list[Value]:
    return [rms_norm(x, scale, axis=axis, epsilon=epsilon), inverse_rms(x, axis, epsilon).cast(DType.F32)]


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = plus(plus(x, bias), skip)
    return [*layer_norm(total, scale, shift, epsilon=epsilon), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(plus(x, bias), skip)
    result, inverse = simplified_layer_norm(total, scale, epsilon=epsilon)
    return [result, x.builder.scalar(0, DType.F32).expand(inverse.shape), inverse, total]


@operator("com.microsoft.EmbedLayerNormalization", ignoring=["mask_index_type"])
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    """The normalised embeddings, each row's number of tokens, and the embeddings themselves."""
    if not (words and positions and scale and shift):
        raise FormatError("an input that it needs is left out")
    if (segment_ids is None) != (segments is None):
        raise ShapeError("it needs both the segments' ids and their embeddings, or neither")
    batch, length = ids.of_rank(2).shape
    total = plus(gather(words, ids), gather(positions, position_ids or ids.builder.iota(length)))
    if segments and segment_ids:
        total = plus(total, gather(segments, segment_ids))
    if mask is None:
        counts = ids.builder.scalar(0, DType.I32).expand([batch])
    else:
        counts = mask.of_shape(ids.shape).apply("eq", 1).cast(DType.I32).reduce("sum", [1], keep=False)
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], counts, total]
