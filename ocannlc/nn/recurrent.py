"""Recurrent layers, with PyTorch's gates, parameter names and states."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial

import ocannlc as oc
from ocannlc.nn import basic

State = tuple[oc.Tensor, ...]
# From what the input and the hidden state add to the gates, and the state, to the next state.
Cell = Callable[[Sequence[oc.Tensor], Sequence[oc.Tensor], State], State]


def _lstm_cell(fed: Sequence[oc.Tensor], recalled: Sequence[oc.Tensor], state: State) -> State:
    enter, forget, candidate, output = (a + b for a, b in zip(fed, recalled, strict=True))
    cell = oc.sigmoid(forget) * state[1] + oc.sigmoid(enter) * oc.tanh(candidate)
    return oc.sigmoid(output) * oc.tanh(cell), cell


def _gru_cell(fed: Sequence[oc.Tensor], recalled: Sequence[oc.Tensor], state: State) -> State:
    reset, update = oc.sigmoid(fed[0] + recalled[0]), oc.sigmoid(fed[1] + recalled[1])
    return ((1 - update) * oc.tanh(fed[2] + reset * recalled[2]) + update * state[0],)


def _split(x: oc.Tensor, gates: int, hidden: int) -> list[oc.Tensor]:
    parts = ((gate * hidden, "h", (gates - 1 - gate) * hidden) for gate in range(gates))
    return [oc.einsum(f"{'^'.join(str(part) for part in own if part)} => h", x) for own in parts]


def _joined(slot: str, parts: Sequence[oc.Tensor]) -> oc.Tensor:
    """The parts, end to end along the axis that is written `{}` in the slot."""
    labels = [f"p{number}" for number in range(len(parts))]
    spec = f"{'; '.join(map(slot.format, labels))} => {slot.format('^'.join(labels))}"
    return oc.concat(spec, *parts) if len(parts) > 1 else parts[0]


def _one_direction(
    cell: Cell,
    gates: int,
    x: oc.Tensor,
    name: str,
    suffix: str,
    hidden: int,
    initial: Sequence[oc.Tensor | float],
    is_within: oc.Tensor | None,
    bias: bool,
) -> tuple[State, oc.Tensor]:
    """Here the position is the first batch axis. All the inputs are multiplied by their weights before the loop."""
    start = oc.uniform(-1 / math.sqrt(hidden), 1 / math.sqrt(hidden))

    def linear(y: oc.Tensor, kind: str, input: int | None) -> oc.Tensor:
        y = oc.param(f"{name}.weight_{kind}_{suffix}", start, input=input, output=gates * hidden) @ y
        return y + oc.param(f"{name}.bias_{kind}_{suffix}", start, input=(), output=gates * hidden) if bias else y

    def step(state: State, row: tuple[oc.Tensor, oc.Tensor | None]) -> tuple[State, oc.Tensor]:
        fed, counts = row
        after = cell(_split(fed, gates, hidden), _split(linear(state[0], "hh", hidden), gates, hidden), state)
        if counts is None:
            return after, after[0]
        return tuple(map(partial(oc.where, counts), after, state)), oc.where(counts, after[0], 0)

    return oc.scan(step, tuple(initial), (linear(x, "ih", None), is_within), reverse=suffix.endswith("reverse"))


def _layers(
    cell: Cell,
    gates: int,
    x: oc.Tensor,
    name: str,
    hidden: int,
    initial: Sequence[oc.Tensor | None],
    layers: int,
    bidirectional: bool,
    lengths: oc.Tensor | None,
    bias: bool,
    dropout: float,
    training: bool | None,
) -> tuple[oc.Tensor, State]:
    for what, number in (("hidden size", hidden), ("number of layers", layers)):
        if not isinstance(number, numbers.Integral) or number < 1:
            raise oc.InputError(f"the {what} of {name} is a whole number of at least 1; found {number!r:.60}")
    directions = ("", "_reverse") if bidirectional else ("",)
    sizes = {"s": layers * len(directions), "h": hidden}
    initial = [None if state is None else oc.einsum("s...|->h => s...|->h", state, dims=sizes) for state in initial]
    x, finals = oc.einsum("..b..,t|->..o.. => t,..b..|->..o..", x), list[State]()
    is_within = None
    if lengths is not None:
        positions = oc.arange(oc.dim(oc.einsum("t...|... =>", x), "t"))
        is_within = oc.einsum("..b..|->t => t,..b..|->", positions < lengths)
        # Padding may hold anything, and must not reach the weights' gradients.
        x = oc.where(is_within, x, 0)
    for layer in range(layers):
        x, outputs = basic.dropout(x, f"{name}.{layer}", dropout, training=training) if layer else x, []
        for direction in directions:
            own = [0.0 if s is None else oc.einsum(f"{len(finals)},...|->h => ...|->h", s) for s in initial]
            final, output = _one_direction(cell, gates, x, name, f"l{layer}{direction}", hidden, own, is_within, bias)
            finals.append(final)
            outputs.append(output)
        x = _joined("...|->{},", outputs)
    stacked = ([oc.einsum("...|->h => 0...|->h", final[part]) for final in finals] for part in range(len(initial)))
    return oc.einsum("t,..b..|->h => ..b..,t|->h", x), tuple(_joined("{},...|->h", parts) for parts in stacked)


def lstm(
    x: oc.Tensor,
    name: str,
    hidden: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    state: tuple[oc.Tensor, oc.Tensor] | None = None,
    lengths: oc.Tensor | None = None,
    bias: bool = True,
    dropout: float = 0.0,
    training: bool | None = None,
) -> tuple[oc.Tensor, tuple[oc.Tensor, oc.Tensor]]:
    """The last layer's outputs, and the final `(h, c)`. A state is `layers * directions,batch|hidden`."""
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise oc.InputError(f"the state of {name} is a pair of tensors, (h, c); found {state!r:.60}")
    options = layers, bidirectional, lengths, bias, dropout, training
    y, (h, c) = _layers(_lstm_cell, 4, x, name, hidden, state or (None, None), *options)
    return y, (h, c)


def gru(
    x: oc.Tensor,
    name: str,
    hidden: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    state: oc.Tensor | None = None,
    lengths: oc.Tensor | None = None,
    bias: bool = True,
    dropout: float = 0.0,
    training: bool | None = None,
) -> tuple[oc.Tensor, oc.Tensor]:
    """The last layer's outputs, and the final state, which is `layers * directions,batch|hidden`."""
    y, (h,) = _layers(_gru_cell, 3, x, name, hidden, [state], layers, bidirectional, lengths, bias, dropout, training)
    return y, h
