"""Products, normalisations, dropout and losses."""

from collections.abc import Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop, calc
from ocannlc.passes.frontend.onnx.builder import Value, broadcast_at, broadcast_shapes, loops
from ocannlc.passes.frontend.onnx.operators.lookups import gather
from ocannlc.passes.frontend.onnx.operators.reductions import log_of_total
from ocannlc.passes.frontend.onnx.registry import operator, require_choice


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if not a.rank or not b.rank:
        raise ShapeError("its operands need at least one axis")
    batch, k = broadcast_shapes(a.shape[:-2], b.shape[:-2]), Loop("k0")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    index = loops("i", len(batch) + len(rows) + len(columns))
    outer, row, column = (index[: len(batch)], index[len(batch) :][: len(rows)], index[len(batch) + len(rows) :])
    reads = [a.at(*broadcast_at(outer, a.shape[:-2]), *row, k), b.at(*broadcast_at(outer, b.shape[:-2]), k, *column)]
    depth = calc("same", a.shape[-1], b.shape[-min(b.rank, 2)])
    return a.builder.contract((*batch, *rows, *columns), reads, [depth])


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


def _below_peak(x: Value, axes: Sequence[int]) -> Value:
    """A softmax does not depend on the shift, so the shift needs no gradient."""
    return x - x.reduce("max", axes).apply("detach")


def softmax(x: Value, axes: Sequence[int]) -> Value:
    powers = _below_peak(x, axes).apply("exp")
    return powers * (1 / powers.reduce("sum", axes))


def _log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = _below_peak(x, axes)
    return shifted - log_of_total(shifted, axes)


# Before opset 13 they cover every axis from `axis` on.
operator("Softmax")(lambda x, *, axis=1: softmax(x, range(x.axis(axis), x.rank)))
operator("Softmax", since=13)(lambda x, *, axis=-1: softmax(x, [x.axis(axis)]))
operator("LogSoftmax")(lambda x, *, axis=1: _log_softmax(x, range(x.axis(axis), x.rank)))
operator("LogSoftmax", since=13)(lambda x, *, axis=-1: _log_softmax(x, [x.axis(axis)]))


def _standardised(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The result, the mean and the inverse deviation. It takes two passes, so that a large mean does not cancel."""
    mean = x.mean(axes)
    centred = x - mean
    inverse = 1 / ((centred * centred).mean(axes) + epsilon).apply("sqrt")
    return centred * inverse, mean, inverse


def per_channel(values: Value, like: Value) -> Value:
    return values.reshape([like.shape[like.axis(1)], *[1] * (like.rank - 2)])


# `stash_type` is ignored, because 16-bit floats are always computed in f32.
@operator("LayerNormalization", ignoring=["stash_type"])
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Value]:
    normed, mean, inverse = _standardised(x, range(x.axis(axis), x.rank), epsilon)
    result = normed * scale.within(x)
    return [result if bias is None else result + bias.within(x), mean.cast(DType.F32), inverse.cast(DType.F32)]


def inverse_rms(x: Value, axis: int, epsilon: float) -> Value:
    return 1 / ((x * x).mean(range(x.axis(axis), x.rank)) + epsilon).apply("sqrt")


@operator("RMSNormalization", ignoring=["stash_type"])
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    return (x * inverse_rms(x, axis, epsilon)).cast(scale.dtype) * scale.within(x)


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _standardised(x, range(2, x.rank), epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


def _group_standardised(x: Value, groups: int, epsilon: float) -> Value:
    """The result has its channels' axis split into groups."""
    each = calc("exactdiv", x.shape[x.axis(1)], groups)
    grouped = x.reshape([x.shape[0], groups, each, *x.shape[2:]])
    return _standardised(grouped, range(2, grouped.rank), epsilon)[0]


@operator("GroupNormalization")
def group_norm_scaled_by_group(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    normed = _group_standardised(x, num_groups, epsilon)
    return (normed * per_channel(scale, normed) + per_channel(bias, normed)).reshape(x.shape)


@operator("GroupNormalization", since=21, ignoring=["stash_type"])
def group_norm(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    return _group_standardised(x, num_groups, epsilon).reshape(x.shape) * per_channel(scale, x) + per_channel(bias, x)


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


def by_running_statistics(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    """The statistics get no gradient, whatever computes them."""
    mean, variance = mean.apply("detach"), variance.apply("detach")
    factor = scale / (variance + epsilon).apply("sqrt")
    # A vector is a batch with one channel.
    batch = x.along(0, 2) if x.rank == 1 else x
    return ((batch - per_channel(mean, batch)) * per_channel(factor, batch) + per_channel(bias, batch)).reshape(x.shape)


def by_batch_statistics(x: Value, scale: Value, bias: Value, epsilon: float) -> tuple[Value, Value, Value]:
    """The result, and each channel's mean and variance."""
    batch = x.along(0, 2) if x.rank == 1 else x
    axes = [axis for axis in range(batch.rank) if axis != 1]
    centred = batch - (mean := batch.mean(axes))
    variance = (centred * centred).mean(axes)
    factor = per_channel(scale, batch) / (variance + epsilon).apply("sqrt")
    normed = centred * factor + per_channel(bias, batch)
    return normed.reshape(x.shape), mean.reshape(batch.shape[1:2]), variance.reshape(batch.shape[1:2])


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


def dropped(x: Value, rate: Value, *, only_for_grad: bool = False, seed: int | None = None) -> list[Value]:
    """The result and the mask. A training step's held-out evaluation drops nothing."""
    kept = rate.cast(DType.F32) <= x.builder.random(x, only_for_grad=only_for_grad, seed=seed)
    scale = (rate < 1).where(1 / (-rate + 1), 0).cast(x.dtype)
    return [kept.where(x * scale, 0).apply("unless_evaluating", x), kept]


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


def counted_labels(labels: Value, ignore_index: int | None) -> tuple[Value, Value]:
    """Which labels count, and the labels with class 0 in place of the others."""
    if ignore_index is None:
        return labels.builder.scalar(True, DType.BOOL).expand(labels.shape), labels
    counted = labels.apply("ne", ignore_index)
    return counted, counted.where(labels, 0)


def label_weights(counted: Value, labels: Value, class_weights: Value | None, dtype: DType) -> Value:
    return counted.cast(dtype) if class_weights is None else counted.where(gather(class_weights, labels), 0)


def reduced(losses: Value, weights: Value, reduction: str) -> Value:
    require_choice("reduction", reduction, "none", "sum", "mean")
    if reduction == "mean":
        return losses.total() / weights.total()
    return losses.total() if reduction == "sum" else losses


@operator("NegativeLogLikelihoodLoss")
def likelihood_loss(
    x: Value, labels: Value, weights: Value | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Value:
    counted, labels = counted_labels(labels, ignore_index)
    batch, space, index = x.shape[: x.axis(1)], x.shape[2:], loops("i", x.rank)
    classes = labels.reshape([*batch, 1, *space])
    picked = x.builder.gather(classes.shape, x, [index[0], Loop("p0"), *index[2:]], classes.at(*index), wrap=False)
    weights = label_weights(counted, labels, weights, x.dtype)
    return reduced(counted.where(-picked.reshape([*batch, *space]) * weights, 0), weights, reduction)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(
    x: Value, labels: Value, weights: Value | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> list[Value]:
    logs = _log_softmax(x, [x.axis(1)])
    return [likelihood_loss(logs, labels, weights, ignore_index=ignore_index, reduction=reduction), logs]
