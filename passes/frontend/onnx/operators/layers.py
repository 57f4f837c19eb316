"""Products, normalisations, dropout and losses."""

from collections.abc import Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop
from ocannlc.passes.frontend.building.builder import Value, loops, require_choice
from ocannlc.passes.frontend.compositions.layers import (
    by_batch_statistics,
    by_running_statistics,
    dropped,
    group_standardised,
    inverse_rms,
    likelihood_loss,
    log_softmax,
    matmul,
    per_channel,
    softmax,
    standardised,
)
from ocannlc.passes.frontend.onnx.registry import operator

operator("MatMul")(matmul)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.rank != 2:
        raise ShapeError("its second operand must be a matrix")
    a = a.transpose([*range(a.rank - 2), a.axis(-1), a.axis(-2)]) if transA and a.rank > 1 else a
    result = matmul(a, b.transpose([1, 0]) if transB else b)
    result = result if alpha == 1 else result * alpha
    return result if c is None or beta == 0 else result + (c if beta == 1 else c * beta).within(result)


# Before opset 13 they cover every axis from `axis` on.
operator("Softmax")(lambda x, *, axis=1: softmax(x, range(x.axis(axis), x.rank)))
operator("Softmax", since=13)(lambda x, *, axis=-1: softmax(x, [x.axis(axis)]))
operator("LogSoftmax")(lambda x, *, axis=1: log_softmax(x, range(x.axis(axis), x.rank)))
operator("LogSoftmax", since=13)(lambda x, *, axis=-1: log_softmax(x, [x.axis(axis)]))


# `stash_type` is ignored, because 16-bit floats are always computed in f32.
@operator("LayerNormalization", ignoring=["stash_type"])
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Value]:
    normed, mean, inverse = standardised(x, range(x.axis(axis), x.rank), epsilon)
    result = normed * scale.within(x)
    return [result if bias is None else result + bias.within(x), mean.cast(DType.F32), inverse.cast(DType.F32)]


@operator("RMSNormalization", ignoring=["stash_type"])
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    return (x * inverse_rms(x, axis, epsilon)).cast(scale.dtype) * scale.within(x)


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return standardised(x, range(2, x.rank), epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


@operator("GroupNormalization")
def group_norm_scaled_by_group(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    normed = group_standardised(x, num_groups, epsilon)[0]
    return (normed * per_channel(scale, normed) + per_channel(bias, normed)).reshape(x.shape)


@operator("GroupNormalization", since=21, ignoring=["stash_type"])
def group_norm(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    return group_standardised(x, num_groups, epsilon)[0].reshape(x.shape) * per_channel(scale, x) + per_channel(bias, x)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    chosen = x.axes(axes) or range(x.rank)
    centred = x - x.mean(chosen)
    return centred / ((centred * centred).mean(chosen).apply("sqrt") + epsilon)


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require_choice("p", p, 1, 2)
    total = (x * x if p == 2 else x.apply("abs")).reduce("sum", [x.axis(axis)])
    total = total.apply("eq", 0).where(1, total)
    return x / (total.apply("sqrt") if p == 2 else total)


@operator("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    if size < 1:
        raise ShapeError("its size must be at least 1")
    index = loops("i", x.rank)
    index[x.axis(1)] = Loop("i1") + (Loop("k0") - (size - 1) // 2)
    squares = x.builder.contract(x.shape, [(x * x).at(*index)], [size])
    return x / (squares * (alpha / size) + bias).apply("pow", beta)


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    """Before opset 14, more outputs than one are what ask for training mode."""
    if outputs == 1 and not training_mode:
        return [by_running_statistics(x, scale, bias, mean, variance, epsilon)]
    normed, own_mean, own_variance = by_batch_statistics(x, scale, bias, epsilon)
    pairs = (mean, own_mean), (variance, own_variance)
    running = [(old * momentum + own.cast(old.dtype) * (1 - momentum)).apply("detach") for old, own in pairs]
    return [normed, *running, own_mean, 1 / (own_variance + epsilon).apply("sqrt")]


@operator("Dropout")
def dropout(
    x: Value, rate: Value | None = None, training: Value | None = None, *, ratio: float = 0.5, seed: int | None = None
) -> list[Value]:
    rate = x.builder.scalar(ratio, DType.F32) if rate is None else rate.reshape(())
    if training is None or any(value.cells is not None and not value.cells.any() for value in (training, rate)):
        return [x, x.builder.scalar(True, DType.BOOL).expand(x.shape)]
    rate = x.builder.frozen(rate)
    is_training = training.cells is not None and training.cells.item() is True
    return dropped(x, rate if is_training else training.reshape(()).where(rate, 0), seed=seed)


operator("NegativeLogLikelihoodLoss")(likelihood_loss)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(
    x: Value, labels: Value, weights: Value | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> list[Value]:
    logs = log_softmax(x, [x.axis(1)])
    return [likelihood_loss(logs, labels, weights, ignore_index=ignore_index, reduction=reduction), logs]
