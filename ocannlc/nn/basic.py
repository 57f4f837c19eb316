"""Dense layers, activations and losses."""

import math
import numbers
import re
from collections.abc import Sequence

import ocannlc as oc
from ocannlc.nn.modes import by_mode, may_train

Width = int | oc.Tensor


def width(x: oc.Tensor) -> oc.Tensor:
    """The number of cells in the output row. Only the size is used, so the sum is never computed."""
    return oc.dim(oc.einsum("..row.. =>", x), "row")


def mean(x: oc.Tensor) -> oc.Tensor:
    """The mean over every axis."""
    total = oc.einsum("..batch..|..input..->..output.. => |->", x)
    return total / (oc.dim(total, "batch") * oc.dim(total, "input") * oc.dim(total, "output"))


def linear(x: oc.Tensor, name: str, output: Width | Sequence[int], *, bias: bool = True) -> oc.Tensor:
    """`w @ x + b`. The weight's input row is inferred from `x`."""

    def sized(suffix: str, input: Sequence[int] | None) -> oc.Tensor:
        if isinstance(output, oc.Tensor):
            return oc.einsum("o => o", oc.param(f"{name}.{suffix}", input=input), dims={"o": output})
        return oc.param(f"{name}.{suffix}", input=input, output=output)

    y = sized("weight", None) @ x
    return y + sized("bias", ()) if bias else y


def tied_width(x: oc.Tensor, parameter: oc.Tensor) -> oc.Tensor:
    """`width(x)`. Using it also gives the parameter exactly x's output row, whatever it is broadcast to."""
    return oc.dim(oc.einsum("..row..; |..input..->..row.. =>", x, parameter), "row")


def linear_like(x: oc.Tensor, name: str, like: oc.Tensor, *, bias: bool = True) -> oc.Tensor:
    """`linear`, to the output row of `like`."""

    def sized(suffix: str, input: Sequence[int] | None) -> oc.Tensor:
        parameter = oc.param(f"{name}.{suffix}", input=input)
        return oc.einsum("..row.. => ..row..", parameter, dims={"row": tied_width(like, parameter)})

    y = sized("weight", None) @ x
    return y + sized("bias", ()) if bias else y


def mlp_layer(x: oc.Tensor, name: str, output: Width) -> oc.Tensor:
    return oc.relu(linear(x, name, output))


def mlp(x: oc.Tensor, name: str, widths: Sequence[Width]) -> oc.Tensor:
    """The last layer is linear."""
    if not isinstance(widths, Sequence) or not widths:
        raise oc.InputError(f"{name} needs a list with a width for each layer, such as [128, 10]; found {widths!r:.60}")
    for layer, hidden in enumerate(widths[:-1]):
        x = mlp_layer(x, f"{name}.{layer}", hidden)
    return linear(x, f"{name}.{len(widths) - 1}", widths[-1])


def embedding(ids: oc.Tensor, table: oc.Tensor) -> oc.Tensor:
    """Rows of a `width->vocabulary` table. `table @ x` then gives the logits of a tied output layer."""
    return oc.gather("|..width..->v; ...|-> => ...|->..width..", table, ids, along="v")


def gelu(x: oc.Tensor, *, approximate: bool = False) -> oc.Tensor:
    """`approximate` is the tanh form, in which `(1 + tanh(u)) / 2` is written as `sigmoid(2u)`."""
    if approximate:
        scale = 2 * math.sqrt(2 / math.pi)
        return x * oc.sigmoid(x * (scale + 0.044715 * scale * (x * x)))
    return 0.5 * x * (1 + oc.erf(x * math.sqrt(0.5)))


def silu(x: oc.Tensor) -> oc.Tensor:
    return x * oc.sigmoid(x)


def dropout(x: oc.Tensor, name: str, rate: float, *, training: bool | None = None) -> oc.Tensor:
    """Each call draws a new mask: the parameter `train.draws.NAME` counts them."""
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < 1):
        raise oc.InputError(f"a dropout rate is at least 0 and below 1, and {name}'s is {rate!r:.60}")
    if not may_train(training) or rate == 0:
        return x
    step = oc.param(f"train.draws.{name}", 0, input=(), output=(), dtype="i64")
    kept = oc.where(oc.random(x, name, step) >= rate, x * (1 / (1 - rate)), 0)
    return by_mode(training, x, kept, {step: step + 1})


def _reducing(over: str | None) -> str:
    """The spec that turns each labelled axis of a slot into a unit, or drops the whole output row."""
    if over is None:
        return "..row.. =>"
    if not isinstance(over, str):
        raise oc.InputError(f'the axes of a softmax are a slot, such as "...c" for the last; found {over!r:.60}')
    label = r"[A-Za-z]\w*" if "," in over else "[A-Za-z]"
    return f"{over} => " + re.sub(rf"(\.\.\w+\.\.)|{label}", lambda found: found[1] or "0", over)


def _below_peak(x: oc.Tensor, over: str | None) -> oc.Tensor:
    """A softmax does not depend on the shift, so the shift needs no gradient."""
    return x - oc.detach(oc.einmax(_reducing(over), x))


def softmax(x: oc.Tensor, over: str | None = None, *, temperature: float = 1.0) -> oc.Tensor:
    """The softmax over the labelled axes of a slot, such as `"t->..."`. The default is the whole output row."""
    if not (isinstance(temperature, numbers.Real) and temperature > 0):
        raise oc.InputError(f"a softmax's temperature is a number above 0; found {temperature!r:.60}")
    powers = oc.exp(_below_peak(x if temperature == 1 else x / temperature, over))
    return powers * (1 / oc.einsum(_reducing(over), powers))


def log_softmax(x: oc.Tensor, over: str | None = None) -> oc.Tensor:
    shifted = _below_peak(x, over)
    return shifted - oc.log(oc.einsum(_reducing(over), oc.exp(shifted)))


def _at_label(scores: oc.Tensor, labels: oc.Tensor) -> oc.Tensor:
    return oc.gather("...|c; ...| => ...|", scores, labels, along="c")


def cross_entropy(logits: oc.Tensor, labels: oc.Tensor, *, ignore_index: int | None = None) -> oc.Tensor:
    """The mean over the batch, for `batch|classes` and `batch|`. A label out of range fails the call.

    Examples whose label is `ignore_index` are left out of the mean.
    """
    if ignore_index is None:
        return -mean(_at_label(log_softmax(logits), labels))
    counts = labels != ignore_index
    losses = oc.where(counts, -_at_label(log_softmax(logits), oc.where(counts, labels, 0)), 0)
    return oc.einsum("...| => |", losses) / oc.einsum("...| => |", oc.cast(counts, losses.dtype))


def accuracy(logits: oc.Tensor, labels: oc.Tensor) -> oc.Tensor:
    """The share of the batch whose label's logit is above all the others. A tie or a NaN counts as wrong."""
    own = _at_label(logits, labels)
    beaten = oc.einsum("c =>", oc.cast(logits < own, "f32"))
    return mean(oc.cast(beaten == oc.dim(beaten, "c") - 1, "f32"))


def one_hot(ids: oc.Tensor, classes: Width) -> oc.Tensor:
    """Adds a last output axis."""
    return oc.cast(oc.einsum("... => ...0", ids) == oc.arange(classes), "f32")
