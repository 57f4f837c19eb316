"""The forms that `grad` uses in place of an operator's own. Inference never computes them.

Most have the same value, and PyTorch's gradient at a kink or a tie. The others do what PyTorch does in training, where
the exporter has kept that only in its notes. A rule takes the converted node and its inputs, and gives the form, or
None if the operator's own will do.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.sizes import product
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions import layers
from ocannlc.passes.frontend.compositions.kinks import bounded, shared_extreme
from ocannlc.passes.frontend.onnx.notes import AtenCall

_LARGEST_F16 = 65504.0


@frozen
class Converted:
    """A node, with the attributes that its converter was given and the results that it made."""

    operator: str
    call: AtenCall
    attributes: Mapping[str, Any]
    results: Sequence[Value]
    # Whether it is a softmax whose rows are replaced by zeros if they are masked whole.
    is_guarded: bool

    @property
    def constant(self) -> Value:
        """The result, with no gradient."""
        return self.results[0].apply("detach")


def _clip(node: Converted, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    is_clamp = node.call.operator not in ("hardtanh", "relu6")
    return bounded(bounded(x, "max", low, passes_at_bound=is_clamp), "min", high, passes_at_bound=is_clamp)


def _clamp(node: Converted, x: Value, bound: Value | None = None, *others: Value) -> Value | None:
    is_clamp = node.call.operator.startswith("clamp")
    return bounded(x, node.operator.lower(), bound, passes_at_bound=True) if is_clamp else None


def _hard_gate(x: Value, alpha: float, beta: float) -> Value:
    """The kinks are found on `x`, because `alpha * x + beta` may round to either side of them."""
    line = x * alpha + beta
    low, high = sorted([-beta / alpha, (1 - beta) / alpha]) if alpha else (0, 0)
    return (x > low).apply("and", x < high).where(line, line.apply("detach").clamped(0, 1))


def _shared_extreme(node: Converted, x: Value, given: Value | None = None) -> Value | None:
    """In `max(dim)`, the first of the cells that tie takes the gradient, as in the plain form."""
    axes = x.axes(node.attributes["axes"] if given is None else given.integers())
    reduces_nothing = not axes and node.attributes["noop_with_empty_axes"]
    if reduces_nothing or node.call.overload == "dim" or "pool" in node.call.operator:
        return None
    return shared_extreme(x, node.results[0], axes or range(x.rank))


def _softmax(node: Converted, scores: Value) -> Value | None:
    """In attention, a query that may see no key gets zeros, and so no NaN reaches a gradient."""
    is_pytorchs = node.call.operator == "scaled_dot_product_attention"
    if not (node.is_guarded or (is_pytorchs and len(node.call.operands) > 3)):
        return None
    mask, axis = scores, scores.axis(node.attributes["axis"])
    # The mask that was added is smaller than the scores, and `schedule` skips what it hides.
    match scores.tensor.node.operation:
        case graph.Pointwise("add", (_, added)):
            mask = scores.builder.values[added]
            mask = mask.reshape([*[1] * (scores.rank - mask.rank), *mask.shape])
    # PyTorch guards the softmax of a boolean mask alone, and writes that mask with the type's least number.
    hidden = mask.reduce("max", [axis]) <= (-_LARGEST_F16 if is_pytorchs and node.is_guarded else -math.inf)
    return hidden.where(0, layers.softmax(hidden.where(0, scores), [axis]))


def _embedding(node: Converted, table: Value, indices: Value) -> Value | None:
    """The row at `padding_idx` gets no gradient."""
    if node.call.operator != "embedding" or (padding := node.call.number(2, -1)) < 0:
        return None
    rows = node.results[0]
    return indices.apply("eq", padding).along(0, rows.rank).where(node.constant, rows)


def _smoothed_loss(node: Converted, scores: Value, labels: Value, class_weights: Value | None = None) -> Value | None:
    """Mixes in the loss against a uniform distribution."""
    if node.call.operator != "cross_entropy_loss" or not (smoothing := node.call.number(5)):
        return None
    (loss, logs), (counted, labels) = node.results, layers.counted_labels(labels, node.attributes["ignore_index"])
    weighted = logs if class_weights is None else logs * layers.per_channel(class_weights, logs)
    weights = layers.label_weights(counted, labels, class_weights, logs.dtype)
    uniform = layers.reduced(counted.where(-weighted.mean([1], keep=False), 0), weights, node.attributes["reduction"])
    return loss * (1 - smoothing) + uniform * smoothing


def _batch_norm(node: Converted, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> Value | None:
    """Normalizes by the batch's statistics, which the running ones follow. A held-out evaluation uses those."""
    is_in_file = len(node.results) > 1
    if not (is_in_file or node.call.is_training_batch_norm or node.call.overload == "no_stats"):
        return None
    normed, own_mean, own_variance = layers.by_batch_statistics(x, scale, bias, epsilon := node.attributes["epsilon"])
    if node.call.overload == "no_stats":
        return normed
    rate = 1 - node.attributes["momentum"]
    if node.call.is_training_batch_norm:
        # PyTorch's running variance is unbiased, and ONNX's is not.
        count, rate = x.builder.scalar(product((x.shape[0], *x.shape[2:])), x.dtype), node.call.number(6)
        own_variance = own_variance * (count / (count - 1))
    for running, own in ((mean, own_mean), (variance, own_variance)):
        if weight := x.builder.weight_behind(running):
            # A module that is called twice updates them twice.
            old = x.builder.trained_state.get(weight, weight).cast(x.dtype)
            x.builder.trained_state[weight] = (old * (1 - rate) + own.reshape(old.shape) * rate).cast(weight.dtype)
    # PyTorch gives constants as the statistics of a module that tracks none.
    if is_in_file and not x.builder.weight_behind(mean):
        return None
    evaluated = layers.by_running_statistics(x, scale, bias, mean, variance, epsilon) if is_in_file else node.results[0]
    return normed.apply("unless_evaluating", evaluated)


def _attention_dropout(node: Converted, x: Value, *others: Value | None) -> Value | None:
    if node.call.operator != "scaled_dot_product_attention" or not (rate := node.call.number(4)):
        return None
    return layers.dropped(x, x.builder.scalar(rate, x.dtype), only_for_grad=True)[0]


RULES: dict[str, Callable[..., Value | None]] = {
    "Clip": _clip,
    "Max": _clamp,
    "Min": _clamp,
    "HardSigmoid": lambda node, x: _hard_gate(x, **node.attributes),
    "HardSwish": lambda node, x: x * _hard_gate(x, 1 / 6, 0.5),
    "Sign": lambda node, x: node.constant,
    "ReduceMax": _shared_extreme,
    "ReduceMin": _shared_extreme,
    "Softmax": _softmax,
    "Identity": lambda node, x: node.constant if node.call.operator == "detach" else None,
    "Gather": _embedding,
    "SoftmaxCrossEntropyLoss": _smoothed_loss,
    "BatchNormalization": _batch_norm,
    "Dropout": _attention_dropout,
}
