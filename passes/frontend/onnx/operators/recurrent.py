"""Recurrent layers: RNN, GRU and LSTM, unrolled. All the steps' inputs are multiplied by their weights at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.sizes import calc
from ocannlc.passes.frontend.onnx.builder import Value
from ocannlc.passes.frontend.onnx.operators.control import unrolled
from ocannlc.passes.frontend.onnx.operators.layers import matmul
from ocannlc.passes.frontend.onnx.operators.movement import cut
from ocannlc.passes.frontend.onnx.registry import operator, require_choice

_ACTIVATIONS = ("sigmoid", "tanh", "relu")


@dataclass(frozen=True)
class Direction:
    """One direction's weights. Gates are numbered in ONNX's order."""

    recurrence: Value
    bias: Value | None
    peepholes: Value | None
    activations: Sequence[str]
    clip: float | None
    linear_before_reset: bool

    def part(self, gates: Value, gate: int, axis: int = -1) -> Value:
        width = self.recurrence.shape[1]
        return cut(gates, {gates.axis(axis): (gate * width, width, 1)})

    def recurrent(self, hidden: Value, gate: int) -> Value:
        total = matmul(hidden, self.part(self.recurrence, gate, 0).transpose([1, 0]))
        return total if self.bias is None else total + self.part(self.bias, gate)

    def peeping(self, total: Value, cell: Value, gate: int) -> Value:
        return total if self.peepholes is None else total + cell * self.part(self.peepholes, gate)

    def activated(self, total: Value, which: int) -> Value:
        total = total if self.clip is None else total.clamped(-self.clip, self.clip)
        return total.apply(self.activations[which])


def _rnn_step(d: Direction, fed: Value, hidden: Value) -> list[Value]:
    return [d.activated(fed + d.recurrent(hidden, 0), 0)]


def _gru_step(d: Direction, fed: Value, hidden: Value) -> list[Value]:
    update, reset = (d.activated(d.part(fed, gate) + d.recurrent(hidden, gate), 0) for gate in (0, 1))
    recalled = reset * d.recurrent(hidden, 2) if d.linear_before_reset else d.recurrent(reset * hidden, 2)
    return [(-update + 1) * d.activated(d.part(fed, 2) + recalled, 1) + update * hidden]


def _lstm_step(d: Direction, fed: Value, hidden: Value, cell: Value) -> list[Value]:
    enter, leave, forget, new = (d.part(fed, gate) + d.recurrent(hidden, gate) for gate in range(4))
    kept = d.activated(d.peeping(forget, cell, 2), 0) * cell
    cell = kept + d.activated(d.peeping(enter, cell, 0), 0) * d.activated(new, 1)
    return [d.activated(d.peeping(leave, cell, 1), 0) * cell.apply(d.activations[2]), cell]


# Each has its step, its numbers of gates and of states, and its usual activations.
@operator("RNN", _rnn_step, 1, 1, ["tanh"])
@operator("GRU", _gru_step, 3, 1, ["sigmoid", "tanh"])
@operator("LSTM", _lstm_step, 4, 2, ["sigmoid", "tanh", "tanh"])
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
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    require_choice("direction", direction, "forward", "reverse", "bidirectional")
    require_choice("input_forget", input_forget, 0)
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions = [function.lower() for function in activations or [*usual] * len(backwards)]
    for function in functions:
        require_choice("activation", function, *_ACTIVATIONS)
    if len(functions) < len(usual) * len(backwards):
        raise FormatError(f"it needs {len(usual)} activations for each direction")
    # Layout 1 swaps the first two axes of the input and of each state.
    batch_axis, width = 0 if layout else 1, recurrence.of_rank(3).shape[2]
    x, depth = x.of_rank(3).moved(batch_axis, 1), gates * calc("same", width, hidden_size or width)
    weights, recurrence = (w.of_shape([len(backwards), depth, w.shape[-1]]) for w in (weights.of_rank(3), recurrence))
    halves = bias and bias.of_shape([len(backwards), 2 * depth]).reshape([len(backwards), 2, depth])
    peepholes = peepholes and peepholes.of_shape([len(backwards), 3 * width])
    shape, zero = (len(backwards), x.shape[1], width), x.builder.scalar(0, x.dtype)
    initial = [
        s.of_rank(3).moved(batch_axis, 1).of_shape(shape) if s else zero.expand(shape) for s in (hidden, cell)[:states]
    ]
    ends = lengths and lengths.of_shape([x.shape[1]]).along(0, 2)
    results = []
    for n, back in enumerate(backwards):
        own = Direction(
            recurrence.row(n),
            halves and halves.row(n).row(1),
            peepholes and peepholes.row(n),
            functions[n * len(usual) :],
            clip,
            bool(linear_before_reset),
        )
        fed = matmul(x, weights.row(n).transpose([1, 0]))
        fed = fed if halves is None else fed + halves.row(n).row(0)
        state, emitted = [value.row(n) for value in initial], {}
        for time in unrolled(x.shape[0])[:: -1 if back else 1]:
            after = step(own, fed.row(time), *state)
            emitted[time] = (ends > time).where(after[0], 0) if ends else after[0]
            state = [(ends > time).where(*pair) for pair in zip(after, state, strict=True)] if ends else after
        results.append([x.builder.stack([emitted[time] for time in sorted(emitted)]), *state])
    sequence, *finals = map(x.builder.stack, zip(*results, strict=True))
    order = [2, 1, 0, 3] if layout else [1, 0, 2, 3]
    return [sequence.transpose(order), *(final.moved(1, batch_axis) for final in finals)]
