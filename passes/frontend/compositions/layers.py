"""Products, normalisations, dropout and losses."""

from collections.abc import Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop, calc
from ocannlc.passes.frontend.building.builder import Value, broadcast_at, broadcast_shapes, loops, require_choice
from ocannlc.passes.frontend.compositions.lookups import gather
from ocannlc.passes.frontend.compositions.reductions import log_of_total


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


def _below_peak(x: Value, axes: Sequence[int]) -> Value:
    """A softmax does not depend on the shift, so the shift needs no gradient."""
    return x - x.reduce("max", axes).apply("detach")


def softmax(x: Value, axes: Sequence[int]) -> Value:
    powers = _below_peak(x, axes).apply("exp")
    return powers * (1 / powers.reduce("sum", axes))


def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = _below_peak(x, axes)
    return shifted - log_of_total(shifted, axes)


def standardised(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The result, the mean and the inverse deviation. It takes two passes, so that a large mean does not cancel."""
    mean = x.mean(axes)
    centred = x - mean
    inverse = 1 / ((centred * centred).mean(axes) + epsilon).apply("sqrt")
    return centred * inverse, mean, inverse


def per_channel(values: Value, like: Value) -> Value:
    return values.reshape([like.shape[like.axis(1)], *[1] * (like.rank - 2)])


def inverse_rms(x: Value, axis: int, epsilon: float) -> Value:
    return 1 / ((x * x).mean(range(x.axis(axis), x.rank)) + epsilon).apply("sqrt")


def group_standardised(x: Value, groups: int, epsilon: float) -> tuple[Value, Value, Value]:
    """As `standardised`. The results have their channels' axis split into groups."""
    each = calc("exactdiv", x.shape[x.axis(1)], groups)
    grouped = x.reshape([x.shape[0], groups, each, *x.shape[2:]])
    return standardised(grouped, range(2, grouped.rank), epsilon)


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


def dropped(x: Value, rate: Value, *, only_for_grad: bool = False, seed: int | None = None) -> list[Value]:
    """The result and the mask. A training step's held-out evaluation drops nothing."""
    kept = rate.cast(DType.F32) <= x.builder.random(x, only_for_grad=only_for_grad, seed=seed)
    scale = (rate < 1).where(1 / (-rate + 1), 0).cast(x.dtype)
    return [kept.where(x * scale, 0).apply("unless_evaluating", x), kept]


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


def likelihood_loss(
    x: Value, labels: Value, weights: Value | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Value:
    counted, labels = counted_labels(labels, ignore_index)
    batch, space, index = x.shape[: x.axis(1)], x.shape[2:], loops("i", x.rank)
    classes = labels.reshape([*batch, 1, *space])
    picked = x.builder.gather(classes.shape, x, [index[0], Loop("p0"), *index[2:]], classes.at(*index), wrap=False)
    weights = label_weights(counted, labels, weights, x.dtype)
    return reduced(counted.where(-picked.reshape([*batch, *space]) * weights, 0), weights, reduction)
