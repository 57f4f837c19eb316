"""Layer, RMS and batch normalisation."""

import ocannlc as oc
from ocannlc.nn.basic import tied_width
from ocannlc.nn.modes import by_mode, may_train


def _row_mean(x: oc.Tensor, y: oc.Tensor | None = None) -> oc.Tensor:
    """The mean of `x`, or of `x * y`, over the output row."""
    total = oc.einsum("..row.. =>", x) if y is None else oc.einsum("..row..; ..row.. =>", x, y)
    return total / oc.dim(total, "row")


def _scaled(x: oc.Tensor, weight: oc.Tensor, **dims: oc.Tensor) -> oc.Tensor:
    # A spec and not `*`, so that the weight gets exactly this row, whatever x is later broadcast to.
    return oc.einsum("..row..; |->..row.. => ..row..", x, weight, dims=dims)


def layer_norm(x: oc.Tensor, name: str, *, eps: float = 1e-5) -> oc.Tensor:
    centred = x - _row_mean(x)
    normed = centred * oc.rsqrt(_row_mean(centred, centred) + eps)
    weight, bias = oc.param(f"{name}.weight", 1.0), oc.param(f"{name}.bias", 0.0, input=())
    return _scaled(normed, weight, row=tied_width(normed, bias)) + bias


def rms_norm(x: oc.Tensor, name: str, *, eps: float = 1e-5) -> oc.Tensor:
    return _scaled(x * oc.rsqrt(_row_mean(x, x) + eps), oc.param(f"{name}.weight", 1.0))


def _less_one(count: oc.Tensor) -> oc.Tensor:
    """`count - 1` as a size, so that `shapes` refuses a count of 1, which has no unbiased variance."""
    label = "values_per_channel_less_one"
    return oc.dim(oc.einsum(f"=> {label},", 0.0, dims={label: count - 1}), label)


def batch_norm1d(
    x: oc.Tensor, name: str, *, training: bool | None = None, eps: float = 1e-5, momentum: float = 0.1
) -> oc.Tensor:
    """Normalises each channel, the last output axis. In training, each call also updates the running statistics."""
    slot = "..batch..|->..space..,c"
    total = oc.einsum(f"{slot} => |->c", x)

    def per_channel(suffix: str, start: float, trainable: bool) -> tuple[oc.Tensor, oc.Tensor]:
        weight = oc.param(f"{name}.{suffix}", start, trainable=trainable)
        return weight, oc.einsum("|->c => |->c", weight, dims={"c": oc.dim(total, "c")})

    (_, gamma), (_, beta) = per_channel("weight", 1.0, True), per_channel("bias", 0.0, True)
    running_mean, mean = per_channel("running_mean", 0.0, False)
    running_variance, variance = per_channel("running_var", 1.0, False)
    settled = (x - mean) * (gamma * oc.rsqrt(variance + eps)) + beta
    if not may_train(training):
        return settled

    count = oc.dim(total, "batch") * oc.dim(total, "space")
    batch_mean = total / count
    centred = x - batch_mean
    squares = oc.einsum(f"{slot}; {slot} => |->c", centred, centred)
    trained = centred * (gamma * oc.rsqrt(squares / count + eps)) + beta
    # Inference may have one value for each channel, so by default it is left to `grad` to refuse that.
    unbiased = squares / (_less_one(count) if training else count - 1)
    updates = {
        running_mean: (1 - momentum) * mean + momentum * batch_mean,
        running_variance: (1 - momentum) * variance + momentum * unbiased,
    }
    return by_mode(training, settled, trained, updates)


def batch_norm2d(
    x: oc.Tensor, name: str, *, training: bool | None = None, eps: float = 1e-5, momentum: float = 0.1
) -> oc.Tensor:
    """`batch_norm1d`, for images only."""
    return batch_norm1d(oc.einsum("hwc => hwc", x), name, training=training, eps=eps, momentum=momentum)
