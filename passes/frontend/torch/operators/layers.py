"""Products and normalisations."""

from collections.abc import Callable, Sequence
from typing import Any

from ocannlc.formats.ir.sizes import Size, product
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions import layers
from ocannlc.passes.frontend.compositions.kinks import with_slopes
from ocannlc.passes.frontend.torch.registry import Call, Operand, operator, with_an_axis

operator("mm.default bmm.default mv dot matmul.default")(lambda call, a, b: layers.matmul(a, b))
operator("_int_mm")(lambda call, a, b: layers.matmul(call.operand(a), call.operand(b)))


@operator("addmm.default baddbmm.default")
def _product_and_sum(call: Call, added: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    result = layers.matmul(a, b)
    result = result if alpha == 1 else result * call.operand(alpha)
    return result if beta == 0 else result + (added if beta == 1 else added * call.operand(beta))


@operator("addbmm.default")
def _summed_products(call: Call, added: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    depth = a.shape[0] * a.shape[2]
    a, b = a.moved(0, 1).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]])
    return _product_and_sum(call, added, a, b, beta=beta, alpha=alpha)


@operator("linear.default")
def _linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    result = layers.matmul(x, weight.moved(0, weight.rank - 1))
    return result + bias if bias else result


@operator("_softmax", layers.softmax)
@operator("_log_softmax", layers.log_softmax)
def _softmax(function: Callable[[Value, list[int]], Value], call: Call, x: Value, axis: int, _: bool) -> Value:
    x = with_an_axis(call.operand(x))
    return function(x, [x.axis(axis)])


def _affine(normed: Value, scale: Value | None, bias: Value | None) -> Value:
    scaled = normed * scale.cast(normed.dtype) if scale else normed
    return scaled + bias.cast(normed.dtype) if bias else scaled


@operator("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Sequence[Size], scale: Value | None, bias: Value | None, epsilon: float
) -> list[Value]:
    normed, mean, inverse = layers.standardised(x, range(x.rank - len(shape), x.rank), epsilon)
    return [_affine(normed, scale, bias), mean, inverse]


@operator("native_group_norm")
def _group_norm(call: Call, x: Value, scale: Value | None, bias: Value | None, *sizes_and_epsilon: Any) -> list[Value]:
    *_, groups, epsilon = sizes_and_epsilon
    normed, mean, inverse = layers.group_standardised(x, groups, epsilon)
    scale, bias = (given and layers.per_channel(given, x) for given in (scale, bias))
    return [_affine(normed.reshape(x.shape), scale, bias), mean, inverse]


@operator("binary_cross_entropy.default")
def _binary_cross_entropy(call: Call, chance: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    """PyTorch bounds the logarithms, and the slope's divisor."""
    is_a_chance = (chance < 0).apply("or", chance > 1).apply("not")
    chance = chance.requiring(is_a_chance, "binary_cross_entropy needs its input between 0 and 1")
    hit, miss = (log.apply("max", -100) for log in (chance.apply("log"), (-chance).apply("log1p")))
    slope = (chance - target) / ((1 - chance) * chance).apply("max", 1e-12)
    losses = with_slopes((target - 1) * miss - target * hit, (chance, slope), (target, miss - hit))
    losses = losses * weight if weight else losses
    return [losses, losses.mean(range(losses.rank)), losses.total()][reduction]


@operator("_weight_norm_interface_backward")
def _weight_norm_backward(
    call: Call, gradient: Value, direction: Value, length: Value, norm: Value, axis: int
) -> list[Value]:
    others = [other for other in range(direction.rank) if other != direction.axis(axis)]
    of_length = (gradient * direction).reduce("sum", others) / norm
    return [length / norm * (gradient - direction * (of_length / norm)), of_length]


@operator("_native_batch_norm_legit_functional")
def _batch_norm(
    call: Call,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: Operand,
    epsilon: float,
) -> list[Value | None]:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    scale, bias = (
        call.operand(given) if given else call.filled(n, x.shape[1:2]) for given, n in ((scale, 1), (bias, 0))
    )
    evaluated = layers.by_running_statistics(x, scale, bias, mean, variance, epsilon) if mean and variance else None
    if not training:
        return [evaluated, call.filled(0, [0]), call.filled(0, [0]), mean, variance]
    normed, own_mean, own_variance = layers.by_batch_statistics(x, scale, bias, epsilon)
    saved = [own_mean, 1 / (own_variance + epsilon).apply("sqrt")]
    if not (evaluated and mean and variance):
        return [normed, *saved]
    count, rate = call.operand(product((x.shape[0], *x.shape[2:]))), call.operand(momentum)
    pairs = (mean, own_mean), (variance, own_variance * (count / (count - 1)))
    running = [(call.operand(old) * (1 - rate) + own * rate).apply("detach") for old, own in pairs]
    return [normed.apply("unless_evaluating", evaluated), *saved, *running]


@operator("_native_batch_norm_legit_no_training")
def _batch_norm_in_evaluation(call: Call, *operands: Any) -> list[Value | None]:
    x, scale, bias, mean, variance, momentum, epsilon = operands
    return _batch_norm(call, x, scale, bias, mean, variance, False, momentum, epsilon)[:3]


@operator("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(call: Call, *operands: Any) -> list[Value | None]:
    x, scale, bias, training, momentum, epsilon = operands
    return _batch_norm(call, x, scale, bias, None, None, training, momentum, epsilon)
