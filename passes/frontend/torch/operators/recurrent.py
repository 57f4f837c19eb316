"""Recurrent layers, as `torch.export` keeps them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ocannlc.formats.errors import UnsupportedError
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.layers import dropped
from ocannlc.passes.frontend.compositions.movement import cut
from ocannlc.passes.frontend.compositions.recurrent import gru_step, lstm_step, recurrent, rnn_step
from ocannlc.passes.frontend.torch.registry import Call, operator


@dataclass(frozen=True)
class _Kind:
    step: Callable[..., list[Value]]
    # PyTorch's number for each of the composition's gates.
    gates: Sequence[int]
    activations: Sequence[str]

    def reordered(self, stacked: Value) -> Value:
        width = stacked.shape[0] // len(self.gates)
        return stacked.builder.concat([cut(stacked, {0: (gate * width, width, 1)}) for gate in self.gates], 0)


@operator("lstm.input", _Kind(lstm_step, (0, 3, 1, 2), ("sigmoid", "tanh", "tanh")))
@operator("gru.input", _Kind(gru_step, (1, 0, 2), ("sigmoid", "tanh")))
@operator("rnn_tanh.input", _Kind(rnn_step, (0,), ("tanh",)))
@operator("rnn_relu.input", _Kind(rnn_step, (0,), ("relu",)))
def _layers(
    kind: _Kind,
    call: Call,
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    rate: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    builder, directions, each = call.builder, 1 + is_bidirectional, 4 if has_biases else 2
    if len(parameters) != layers * directions * each:
        raise UnsupportedError("proj_size is not supported")
    states, finals = [initial] if isinstance(initial, Value) else initial, []
    x = x.moved(1, 0) if batch_first else x
    for layer in range(layers):
        own = [kind.reordered(given) for given in parameters[layer * directions * each :][: directions * each]]
        weights, recurrence, *biases = (builder.stack(own[n::each]) for n in range(each))
        sequence, *last = recurrent(
            *(kind.step, len(kind.gates), len(states), kind.activations),
            dropped(x, call.operand(rate))[0] if layer and rate and training else x,
            weights,
            recurrence,
            builder.concat(biases, 1) if biases else None,
            None,
            *(cut(state, {0: (layer * directions, directions, 1)}) for state in states),
            direction="bidirectional" if is_bidirectional else "forward",
            linear_before_reset=kind.step is gru_step,
        )
        x = sequence.moved(1, 2).reshape([*x.shape[:2], directions * recurrence.shape[2]])
        finals.append(last)
    return [x.moved(0, 1) if batch_first else x, *(builder.concat(parts, 0) for parts in zip(*finals, strict=True))]
