"""Convolutions, pooling, and networks of them."""

import numbers
from collections.abc import Sequence

import ocannlc as oc
from ocannlc.nn.basic import linear, mlp
from ocannlc.nn.normalisation import batch_norm2d


def _windows(stride: int, padded: bool) -> str:
    """A padded window keeps `size / stride` cells. A valid one must end exactly at the edge."""
    if not isinstance(stride, numbers.Integral) or stride < 1:
        raise oc.InputError(f"a stride is one whole number of at least 1, for both directions; found {stride!r:.60}")
    kind = "=+" if padded else "<+"
    return f"{stride}*y{kind}p, {stride}*x{kind}q"


def conv2d(
    x: oc.Tensor, name: str, channels: int, kernel: int = 3, *, stride: int = 1, padded: bool = True, bias: bool = True
) -> oc.Tensor:
    """The weight is `p,q,in->channels`, and the bias has one cell for each channel."""
    spec = f"{_windows(stride, padded)}, ..i..; |p, q, ..i.. -> ..o.. => y, x, ..o.."
    y = oc.einsum(spec, x, oc.param(f"{name}.weight", output=channels), dims={"p": kernel, "q": kernel})
    return y + oc.param(f"{name}.bias", 0.0, input=(), output=channels) if bias else y


def depthwise_separable_conv2d(
    x: oc.Tensor, name: str, channels: int, kernel: int = 3, *, stride: int = 1, padded: bool = True
) -> oc.Tensor:
    """One window for each channel, and then a 1x1 convolution."""
    weight = oc.param(f"{name}.depthwise.weight", input=(kernel, kernel))
    y = oc.einsum(f"{_windows(stride, padded)}, c; |p, q -> c => y, x, c", x, weight)
    return conv2d(y, f"{name}.pointwise", channels, 1)


def max_pool2d(x: oc.Tensor, window: int = 2, *, stride: int | None = None, padded: bool = False) -> oc.Tensor:
    spec = f"{_windows(window if stride is None else stride, padded)}, ..c.. => y, x, ..c.."
    return oc.einmax(spec, x, dims={"p": window, "q": window})


def avg_pool2d(x: oc.Tensor, window: int = 2, *, stride: int | None = None, padded: bool = False) -> oc.Tensor:
    spec = f"{_windows(window if stride is None else stride, padded)}, ..c.. => y, x, ..c.."
    return oc.einsum(spec, x, dims={"p": window, "q": window}) / window**2


def global_avg_pool2d(x: oc.Tensor) -> oc.Tensor:
    total = oc.einsum("h, w, ..c.. => 0, 0, ..c..", x)
    return total / (oc.dim(total, "h") * oc.dim(total, "w"))


def conv_bn_relu(
    x: oc.Tensor, name: str, channels: int, kernel: int = 3, *, stride: int = 1, training: bool | None = None
) -> oc.Tensor:
    y = conv2d(x, f"{name}.conv", channels, kernel, stride=stride, bias=False)
    return oc.relu(batch_norm2d(y, f"{name}.norm", training=training))


def resnet_block(
    x: oc.Tensor, name: str, channels: int, *, stride: int = 1, project: bool = False, training: bool | None = None
) -> oc.Tensor:
    """The shortcut is a 1x1 convolution if there is a stride. Ask for it with `project` to change channels."""
    y = conv_bn_relu(x, f"{name}.first", channels, stride=stride, training=training)
    y = batch_norm2d(conv2d(y, f"{name}.second.conv", channels, bias=False), f"{name}.second.norm", training=training)
    if project or stride > 1:
        x = conv2d(x, f"{name}.shortcut.conv", channels, 1, stride=stride, bias=False)
        x = batch_norm2d(x, f"{name}.shortcut.norm", training=training)
    return oc.relu(x + y)


def vgg_block(x: oc.Tensor, name: str, channels: int, layers: int = 2, *, training: bool | None = None) -> oc.Tensor:
    for layer in range(layers):
        x = conv_bn_relu(x, f"{name}.{layer}", channels, training=training)
    return max_pool2d(x)


def lenet(
    x: oc.Tensor, name: str, channels: Sequence[int] = (6, 16), widths: Sequence[int] = (120, 84, 10)
) -> oc.Tensor:
    """Nothing is flattened: the first dense layer's input row is inferred as height, width and channels."""
    for layer, count in enumerate(channels):
        x = max_pool2d(oc.relu(conv2d(x, f"{name}.conv{layer}", count, 5, padded=False)))
    return mlp(x, f"{name}.dense", widths)


def mobile_cnn(
    x: oc.Tensor,
    name: str,
    classes: int,
    stages: Sequence[tuple[int, int]] = ((64, 1), (128, 2), (128, 1), (256, 2)),
    *,
    stem: int = 32,
    training: bool | None = None,
) -> oc.Tensor:
    """`stages` gives the channels and the stride of each separable convolution."""
    x = conv_bn_relu(x, f"{name}.stem", stem, stride=2, training=training)
    for stage, (channels, stride) in enumerate(stages):
        x = depthwise_separable_conv2d(x, f"{name}.{stage}", channels, stride=stride)
        x = oc.relu(batch_norm2d(x, f"{name}.{stage}.norm", training=training))
    return linear(oc.einsum("00c => c", global_avg_pool2d(x)), f"{name}.classifier", classes)
