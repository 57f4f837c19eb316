"""The forms that `grad` uses in place of an operator's own. Inference never computes them.

Most have the same value, and PyTorch's gradient at a kink or a tie. The others do what PyTorch does in training, where
the exporter has kept that only in its notes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.sizes import product
from ocannlc.passes.frontend.onnx.builder import Value
from ocannlc.passes.frontend.onnx.notes import AtenCall
from ocannlc.passes.frontend.onnx.operators import layers
from ocannlc.passes.frontend.onnx.operators.lookups import gather

_LARGEST_F16 = 65504.0


@dataclass(frozen=True)
class Converted:
    """A node, with what its converter was given and what it made."""

    operator: str
    call: AtenCall
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    results: Sequence[Value]
    # Whether it is a softmax whose rows are replaced by zeros if they are masked whole.
    is_guarded: bool

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int) -> Value:
        value = self.inputs[position]
        assert value is not None
        return value

    @property
    def constant(self) -> Value:
        """The result, with no gradient."""
        return self.results[0].apply("detach")


def _bounded(x: Value, function: str, bound: Value | None, *, passes_at_bound: bool) -> Value:
    """`max` or `min`, except that a tie gives `x` the whole gradient or none, and never half."""
    if bound is None:
        return x
    low, high = (bound, x) if function == "max" else (x, bound)
    return (low <= high if passes_at_bound else low < high).where(x, x.apply("detach").apply(function, bound))


def _clip(node: Converted) -> Value:
    is_clamp = node.call.operator not in ("hardtanh", "relu6")
    raised = _bounded(node.input(0), "max", node.optional(1), passes_at_bound=is_clamp)
    return _bounded(raised, "min", node.optional(2), passes_at_bound=is_clamp)


def _clamp(node: Converted) -> Value | None:
    if not node.call.operator.startswith("clamp"):
        return None
    return _bounded(node.input(0), node.operator.lower(), node.optional(1), passes_at_bound=True)


def _hard_gate(x: Value, alpha: float, beta: float) -> Value:
    """The kinks are found on `x`, because `alpha * x + beta` may round to either side of them."""
    line = x * alpha + beta
    low, high = sorted([-beta / alpha, (1 - beta) / alpha]) if alpha else (0, 0)
    return (x > low).apply("and", x < high).where(line, line.apply("detach").apply("min", 1).apply("max", 0))


def _hard_sigmoid(node: Converted) -> Value:
    return _hard_gate(node.input(0), node.attributes.get("alpha", 0.2), node.attributes.get("beta", 0.5))


def _shared_extreme(node: Converted) -> Value | None:
    """Cells that tie share the gradient, as in `amax`. In `max(dim)`, the first takes it, as in the plain form."""
    x, given = node.input(0), node.optional(1)
    axes = x.axes(node.attributes.get("axes", ()) if given is None else given.integers())
    if node.call.overload == "dim" or "pool" in node.call.operator:
        return None
    if not axes and node.attributes.get("noop_with_empty_axes"):
        return None
    axes = axes or list(range(x.rank))
    extreme = node.constant.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    ties = x.apply("eq", extreme).apply("and", extreme.apply("abs") < math.inf)
    count = ties.cast(x.dtype).reduce("sum", axes).apply("max", 1)
    return (extreme + ties.where(x - extreme, 0).reduce("sum", axes) / count).reshape(node.results[0].shape)


def _softmax(node: Converted) -> Value | None:
    """In attention, a query that may see no key gets zeros, and so no NaN reaches a gradient."""
    is_pytorchs = node.call.operator == "scaled_dot_product_attention"
    if not (node.is_guarded or (is_pytorchs and len(node.call.operands) > 3)):
        return None
    scores = mask = node.input(0)
    axis = scores.axis(node.attributes.get("axis", -1))
    # The mask that was added is smaller than the scores, and `schedule` skips what it hides.
    match scores.tensor.node.operation:
        case graph.Pointwise("add", (_, added)):
            mask = scores.builder.values[added]
            mask = mask.reshape([*[1] * (scores.rank - mask.rank), *mask.shape])
    # PyTorch guards the softmax of a boolean mask alone, and writes that mask with the type's least number.
    hidden = mask.reduce("max", [axis]) <= (-_LARGEST_F16 if is_pytorchs and node.is_guarded else -math.inf)
    return hidden.where(0, layers.softmax(hidden.where(0, scores), [axis]))


def _embedding(node: Converted) -> Value | None:
    """The row at `padding_idx` gets no gradient."""
    if node.call.operator != "embedding" or (padding := node.call.number(2, -1)) < 0:
        return None
    rows = node.results[0]
    return node.input(1).apply("eq", padding).along(0, rows.rank).where(node.constant, rows)


def _smoothed_loss(node: Converted) -> Value | None:
    if node.call.operator != "cross_entropy_loss" or not (smoothing := node.call.number(5)):
        return None
    (loss, logs), labels, class_weights = node.results, node.input(1), node.optional(2)
    counted = labels.apply("ne", node.attributes.get("ignore_index", -100))
    weighted = logs if class_weights is None else logs * layers.per_channel(class_weights, logs)
    uniform = counted.where(-weighted.mean([1], keep=False), 0)
    if (reduction := node.attributes.get("reduction", "mean")) != "none":
        uniform = uniform.reduce("sum", range(uniform.rank), keep=False)
    if reduction == "mean":
        weights = counted.cast(logs.dtype)
        if class_weights is not None:
            weights = counted.where(gather(class_weights, counted.where(labels, 0)), 0)
        uniform = uniform / weights.reduce("sum", range(weights.rank), keep=False)
    return loss * (1 - smoothing) + uniform * smoothing


def _batch_norm(node: Converted) -> Value | None:
    """Normalizes by the batch's statistics, which the running ones follow."""
    if not (node.call.is_training_batch_norm or node.call.overload == "no_stats"):
        return None
    x = node.input(0)
    axes = [axis for axis in range(x.rank) if axis != 1]
    centred = x - (mean := x.mean(axes))
    variance = (centred * centred).mean(axes)
    epsilon: float = node.attributes.get("epsilon", 1e-5)
    factor = layers.per_channel(node.input(1), x) / (variance + epsilon).apply("sqrt")
    normed = centred * factor + layers.per_channel(node.input(2), x)
    if node.call.overload == "no_stats":
        return normed
    count, momentum = x.builder.scalar(product(tuple(x.shape[axis] for axis in axes)), x.dtype), node.call.number(6)
    for running, batch in ((node.input(3), mean), (node.input(4), variance * (count / (count - 1)))):
        if weight := x.builder.weight_behind(running):
            # A module that is called twice updates them twice.
            old = x.builder.trained_state.get(weight, weight).cast(x.dtype)
            new = old * (1 - momentum) + batch.reshape(old.shape) * momentum
            x.builder.trained_state[weight] = new.cast(weight.dtype)
    return normed.apply("unless_evaluating", node.results[0])


def _attention_dropout(node: Converted) -> Value | None:
    if node.call.operator != "scaled_dot_product_attention" or not (rate := node.call.number(4)):
        return None
    x = node.input(0)
    return layers.dropped(x, x.builder.scalar(rate, x.dtype), only_for_grad=True)[0]


RULES: dict[str, Callable[[Converted], Value | None]] = {
    "Clip": _clip,
    "Max": _clamp,
    "Min": _clamp,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda node: node.input(0) * _hard_gate(node.input(0), 1 / 6, 0.5),
    "Sign": lambda node: node.constant,
    "ReduceMax": _shared_extreme,
    "ReduceMin": _shared_extreme,
    "Softmax": _softmax,
    "Identity": lambda node: node.constant if node.call.operator == "detach" else None,
    "Gather": _embedding,
    "SoftmaxCrossEntropyLoss": _smoothed_loss,
    "BatchNormalization": _batch_norm,
    "Dropout": _attention_dropout,
}
