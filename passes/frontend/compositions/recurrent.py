"""Recurrent layers: RNN, GRU and LSTM. All the steps' inputs are multiplied by their weights before the loop.

The directions of a layer share one loop, as the first axis of its state. So two threads can each take one, and keep its
weights in their own caches.
"""

from collections.abc import Callable, Iterator, Sequence

from ocannlc.formats.errors import FormatError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import calc
from ocannlc.passes.frontend.building.bodies import LoopBuilder, row_of
from ocannlc.passes.frontend.building.builder import Value, require_choice
from ocannlc.passes.frontend.compositions.activations import elu, hard_sigmoid, leaky_relu, softplus, softsign
from ocannlc.passes.frontend.compositions.layers import matmul
from ocannlc.passes.frontend.compositions.movement import cut

Activation = tuple[str, tuple[float, ...]]
"""A name in lower case, and its alpha and beta if it has them."""

# name: its usual alpha and beta
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("sigmoid", "tanh", "relu", "softsign", "softplus"), ()),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
}
_COMPOSED: dict[str, Callable[..., Value]] = {
    "softsign": softsign,
    "softplus": softplus,
    "leakyrelu": leaky_relu,
    "elu": elu,
    "hardsigmoid": hard_sigmoid,
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    """Each takes the next alpha and the next beta, if it has any use for them."""
    given = iter(alphas), iter(betas)
    for name in map(str.lower, names):
        require_choice("activation", name, *_ACTIVATIONS)
        yield name, tuple(next(values, usual) for values, usual in zip(given, _ACTIVATIONS[name], strict=False))


def _activated(x: Value, activation: Activation) -> Value:
    match activation:
        case "affine", (alpha, beta):
            return x * alpha + beta
        case "scaledtanh", (alpha, beta):
            return (x * beta).apply("tanh") * alpha
        case "thresholdedrelu", (alpha,):
            return (x > alpha).where(x, 0)
    name, numbers = activation
    if name not in _COMPOSED:
        return x.apply(name)
    return _COMPOSED[name](x, **dict(zip(("alpha", "beta"), numbers, strict=False)))


@frozen
class Layer:
    """Every tensor has the directions first. Gates are numbered in ONNX's order."""

    recurrence: Value
    bias: Value | None
    peepholes: Value | None
    # For each direction.
    activations: Sequence[Sequence[Activation]]
    clip: float | None
    linear_before_reset: bool
    input_forget: bool

    def part(self, gates: Value, gate: int, axis: int = -1) -> Value:
        width = self.recurrence.shape[2]
        return cut(gates, {gates.axis(axis): (gate * width, width, 1)})

    def recurrent(self, hidden: Value, gate: int) -> Value:
        total = matmul(hidden, self.part(self.recurrence, gate, 1).transpose([0, 2, 1]))
        return total if self.bias is None else total + self.part(self.bias, gate)

    def peeping(self, total: Value, cell: Value, gate: int) -> Value:
        return total if self.peepholes is None else total + cell * self.part(self.peepholes, gate)

    def applied(self, x: Value, which: int) -> Value:
        first, *second = dict.fromkeys(own[which] for own in self.activations)
        if not second:
            return _activated(x, first)
        return (x.builder.iota(2).along(0, 3) < 1).where(_activated(x, first), _activated(x, second[0]))

    def activated(self, total: Value, which: int) -> Value:
        return self.applied(total if self.clip is None else total.clamped(-self.clip, self.clip), which)


def rnn_step(layer: Layer, fed: Value, hidden: Value) -> list[Value]:
    return [layer.activated(fed + layer.recurrent(hidden, 0), 0)]


def gru_step(layer: Layer, fed: Value, hidden: Value) -> list[Value]:
    update, reset = (layer.activated(layer.part(fed, gate) + layer.recurrent(hidden, gate), 0) for gate in (0, 1))
    recalled = reset * layer.recurrent(hidden, 2) if layer.linear_before_reset else layer.recurrent(reset * hidden, 2)
    return [(-update + 1) * layer.activated(layer.part(fed, 2) + recalled, 1) + update * hidden]


def lstm_step(layer: Layer, fed: Value, hidden: Value, cell: Value) -> list[Value]:
    def gate(number: int) -> Value:
        return layer.part(fed, number) + layer.recurrent(hidden, number)

    enter = layer.activated(layer.peeping(gate(0), cell, 0), 0)
    forget = 1 - enter if layer.input_forget else layer.activated(layer.peeping(gate(2), cell, 2), 0)
    cell = forget * cell + enter * layer.activated(gate(3), 1)
    return [layer.activated(layer.peeping(gate(1), cell, 1), 0) * layer.applied(cell, 2), cell]


def _over_time(
    step: Callable[..., list[Value]],
    fed: Sequence[Value],
    backwards: Sequence[bool],
    initial: Sequence[Value],
    ends: Value | None,
) -> list[Value]:
    """The hidden states in the order of the trips, and the last of each state."""
    builder, count = fed[0].builder, fed[0].builder.scalar(fed[0].shape[0], DType.I64)

    def advanced(trip: Value, state: Sequence[Value]) -> tuple[Value, list[Value]]:
        after = step(builder.stack([row_of(x, trip, back) for x, back in zip(fed, backwards, strict=True)]), *state)
        if ends is None:
            return after[0], after
        times = builder.stack([count - trip - 1 if back else trip for back in backwards])
        is_within = times.along(0, 3) < ends
        return is_within.where(after[0], 0), [is_within.where(*pair) for pair in zip(after, state, strict=True)]

    if fed[0].shape[0] == 1:
        emitted, after = advanced(builder.scalar(0, DType.I64), initial)
        return [builder.stack([emitted]), *after]
    loop = LoopBuilder(builder)
    state = list(map(loop.carried, initial))
    emitted, after = advanced(loop.trip, state)
    loop.repeat(dict(zip(state, after, strict=True)), count)
    return [loop.stacked(emitted), *map(loop.final, state)]


def recurrent(
    step: Callable[..., list[Value]],
    gates: int,
    states: int,
    usual: Sequence[str],
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    require_choice("direction", direction, "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    builder, count = x.builder, len(backwards)
    functions = list(_activations(activations or [*usual] * count, activation_alpha, activation_beta))
    if len(functions) < len(usual) * count:
        raise FormatError(f"it needs {len(usual)} activations for each direction")
    # Layout 1 swaps the first two axes of the input and of each state.
    batch_axis, width = 0 if layout else 1, recurrence.of_rank(3).shape[2]
    x, depth = x.of_rank(3).moved(batch_axis, 1), gates * calc("same", width, hidden_size or width)
    weights, recurrence = (w.of_shape([count, depth, w.shape[-1]]) for w in (weights.of_rank(3), recurrence))
    fed = [matmul(x, weights.row(n).transpose([1, 0])) for n in range(count)]
    inner_bias = None
    if bias:
        outer_bias, inner_bias = (cut(bias.of_shape([count, 2 * depth]), {1: (n * depth, depth, 1)}) for n in (0, 1))
        # Only a GRU that resets after its product needs the two apart.
        outer_bias = outer_bias if linear_before_reset else outer_bias + inner_bias
        inner_bias = inner_bias.reshape([count, 1, depth]) if linear_before_reset else None
        fed = [total + outer_bias.row(n) for n, total in enumerate(fed)]
    layer = Layer(
        recurrence,
        inner_bias,
        peepholes and peepholes.of_shape([count, 3 * width]).reshape([count, 1, 3 * width]),
        [functions[n * len(usual) :] for n in range(count)],
        clip,
        bool(linear_before_reset),
        bool(input_forget),
    )
    shape, zero = (count, x.shape[1], width), builder.scalar(0, x.dtype)
    initial = [
        s.of_rank(3).moved(batch_axis, 1).of_shape(shape) if s else zero.expand(shape) for s in (hidden, cell)[:states]
    ]
    ends = lengths and lengths.of_shape([x.shape[1]]).cast(DType.I64).along(0, 2)
    trips, *finals = _over_time(lambda *operands: step(layer, *operands), fed, backwards, initial, ends)
    steps = x.shape[0]
    in_time = [
        cut(trips, {0: (steps - 1, steps, -1) if back else (0, steps, 1), 1: (n, 1, 1)})
        for n, back in enumerate(backwards)
    ]
    sequence = builder.concat(in_time, 1)
    return [sequence.moved(2, 0) if layout else sequence, *(final.moved(1, batch_axis) for final in finals)]
