"""Checks what `grad` derived against central differences of the forward pass, in float64.

The reference evaluator runs the backward pass that `grad` wrote, so it cannot tell whether that is the derivative.
Here all the leaves move a little along a random direction, and the loss must change as the gradients predict.

A difference only measures a function that is smooth between its two ends. So:

- whatever passes on no gradient, as `detach`, `floor` and comparisons do, keeps the value that it had before the move,
  and so loops make the same trips, and branches take the same side;
- a function with a kink sees a thousandth of the move, and its response is scaled back up;
- the leaves and detached values are first nudged at random, off any kink that they lie on exactly.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ocannlc.formats.errors import CheckError, InputError
from ocannlc.formats.ir.control.regions import Regions
from ocannlc.formats.ir.data import stream_key
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Contract, Entry, Node, Pointwise, Scatter, operands
from ocannlc.formats.tensors.weights import Array
from ocannlc.passes.common.dependence import downstream
from ocannlc.runtime.reference.control import NodeRunner
from ocannlc.runtime.reference.nodes import evaluate_node

Tensors = dict[Ref, Array]

_STEPWISE, _KINKED = ("detach", "floor", "ceil", "round", "bitcast"), ("relu", "abs", "max", "min", "rem")
_AT_A_KINK = 1e-3
# Of the change that is predicted. The constants in a derivative are rounded to f32.
_RTOL = 1e-5
_LOSS_ROUNDOFF = 1e-15
# A mask of -1e30 would absorb any move that is added to it. This one masks as well.
_DEEPEST_MASK = -1e4
# The relative size of the nudge and of the move. A fault shows in each attempt, and a stray kink in only one.
# The last serves a model that is not finite after any nudge.
_ATTEMPTS = ((1e-2, 1e-6), (1e-3, 1e-7), (1e-2, 1e-5), (0, 1e-6))


@dataclass(frozen=True)
class Derivative:
    """Nodes that compute `loss` and its `gradients`, by leaf. `forward` are those that the loss needs."""

    forward: Sequence[Node]
    backward: Sequence[Node]
    loss: Ref
    gradients: Mapping[Ref, Ref]
    names: Mapping[Ref, str]


def _function(node: Node) -> str:
    return node.operation.function if isinstance(node.operation, Pointwise) else ""


def _has_kinks(node: Node) -> bool:
    is_extreme = isinstance(node.operation, Contract | Scatter) and node.operation.reduction in ("max", "min")
    return is_extreme or _function(node) in _KINKED


def unrounded(node: Node, tensors: Mapping[Ref, Array]) -> Array:
    """The node's value, where a cast to a float loses no digits."""
    is_rounding = _function(node) == "cast" and node.dtype.is_float
    with np.errstate(all="ignore"):
        return evaluate_node(replace(node, dtype=DType.F64) if is_rounding else node, tensors)


def run_nodes(nodes: Sequence[Node], tensors: Tensors, evaluate: Callable[[Node, Mapping[Ref, Array]], Array]) -> None:
    if (entry := Entry("", (), tuple(nodes), ())).has_control:
        NodeRunner(entry, tensors, evaluate).run()
        return
    for node in nodes:
        tensors[node.name] = evaluate(node, tensors)


def within_bodies(nodes: Sequence[Node]) -> set[Ref]:
    entry = Entry("", (), tuple(nodes), ())
    return {name for name, scope in Regions(entry).scopes.items() if scope} if entry.has_control else set()


def _smooth_sources(node: Node) -> tuple[Ref, ...]:
    return operands(node.operation) if node.dtype.is_float and _function(node) not in _STEPWISE else ()


def _nudged(values: Array, size: float, name: str) -> Array:
    """No value changes its sign, so it stays in the domain of `log` and `sqrt`."""
    if not size or values.dtype.kind != "f":
        return values
    noise = size * np.random.default_rng(stream_key(0, f"{name} {size}")).uniform(0.1, 1, values.shape)
    return np.where(values == 0, 10 * noise, values * (1 - noise))


def _shallow(values: Array) -> Array:
    is_deep = (values < _DEEPEST_MASK) & np.isfinite(values) if values.dtype.kind == "f" else np.False_
    return np.where(is_deep, _DEEPEST_MASK, values) if is_deep.any() else values


class _Attempt:
    """The loss and its gradients at one point, which is near the given leaves."""

    def __init__(self, derivative: Derivative, leaves: Tensors, nudge: float, move: float) -> None:
        self.derivative, self.seed = derivative, stream_key(0, f"{nudge} {move}")
        self.varying = varying = downstream(derivative.forward, derivative.gradients, _smooth_sources)
        self.values = {
            name: _nudged(array, nudge, name) if name in varying else _shallow(array) for name, array in leaves.items()
        }
        # For each time that a node ran, its operands and its result.
        self.runs: dict[Ref, list[tuple[Tensors, Array]]] = defaultdict(list)
        # The backward pass may compute a body again, and must then find the same values.
        adjustable = {node.name for node in derivative.forward} - within_bodies(derivative.forward)

        def recorded(node: Node, tensors: Mapping[Ref, Array]) -> Array:
            value, sources = unrounded(node, tensors), operands(node.operation)
            if node.name in adjustable and varying.isdisjoint(sources):
                value = _shallow(value)
            elif node.name in adjustable and _function(node) == "detach":
                value = _nudged(value, nudge / 10, node.name)
            self.runs[node.name].append(({name: tensors[name] for name in sources}, value))
            return value

        run_nodes([*derivative.forward, *derivative.backward], self.values, recorded)
        self.moves, self.predictions, self.spreads = self._direction(move, leaves)

    def _direction(self, size: float, given: Tensors) -> tuple[Tensors, dict[Ref, float], dict[Ref, float]]:
        """For each leaf its move, the predicted change in the loss, and the typical size of such a change."""
        draw, sizes, slopes = np.random.default_rng(self.seed), {}, {}
        for leaf, tensor in self.derivative.gradients.items():
            value = self.values[leaf]
            gradient = self.values[tensor].reshape(value.shape)
            # Where the loss is finite, the gradient has to be.
            usable = np.isfinite(value) & (np.isfinite(gradient) | np.isfinite(self.values[self.derivative.loss]).all())
            sizes[leaf] = np.where(usable, size * np.where(given[leaf] == 0, 1, np.abs(value)), 0)
            slopes[leaf] = np.where(usable, gradient, 0)
        finite_slopes = {leaf: np.where(np.isfinite(slope), slope, 0) for leaf, slope in slopes.items()}
        spreads = {leaf: float(np.linalg.norm(sizes[leaf] * finite_slopes[leaf])) for leaf in sizes}
        # Each leaf gets about the same say, so that a large gradient does not hide a fault in a small one.
        usual = np.median(list(spreads.values()))
        shares = {
            leaf: np.clip(usual / spread, 1e-3, 100) if spread and usual else 1 for leaf, spread in spreads.items()
        }
        moves = {leaf: shares[leaf] * sizes[leaf] * draw.standard_normal(sizes[leaf].shape) for leaf in sizes}
        predictions = {leaf: float(np.sum(moves[leaf] * slopes[leaf])) for leaf in moves}
        return moves, predictions, {leaf: shares[leaf] * spreads[leaf] for leaf in moves}

    def _loss(self, leaves: Sequence[Ref], sign: int) -> Array:
        moved = self.values | {leaf: self.values[leaf] + sign * self.moves[leaf] for leaf in leaves}
        runs = {name: iter(recorded) for name, recorded in self.runs.items()}

        def replayed(node: Node, tensors: Mapping[Ref, Array]) -> Array:
            sources, before = next(runs[node.name])
            if node.name not in self.varying:
                return before
            if not _has_kinks(node):
                return unrounded(node, tensors)
            near = {name: _towards(start, tensors[name], _AT_A_KINK) for name, start in sources.items()}
            return _towards(before, unrounded(node, near), 1 / _AT_A_KINK)

        run_nodes(self.derivative.forward, moved, replayed)
        return moved[self.derivative.loss]

    def changes(self, leaves: Sequence[Ref]) -> tuple[float, float, float]:
        """The measured and the predicted change in the loss when these leaves move, and how far they may differ."""
        start = self.values[self.derivative.loss]
        differences = np.where(np.isfinite(start), self._loss(leaves, 1) - self._loss(leaves, -1), 0) / 2
        # Masked cells do not move, so their size is no excuse. If none moves, the change may be too small for any.
        sizes = np.abs(start[differences != 0]) if differences.any() else np.abs(start[np.isfinite(start)]).min()
        rounding = _LOSS_ROUNDOFF * np.linalg.norm(sizes)
        allowed = _RTOL * np.linalg.norm([self.spreads[leaf] for leaf in leaves]) + rounding
        return float(differences.sum()), sum(self.predictions[leaf] for leaf in leaves), float(allowed)

    def is_possible(self) -> bool:
        return bool(np.isfinite(self.values[self.derivative.loss]).any() and any(map(np.any, self.moves.values())))

    def agrees(self, leaves: Sequence[Ref]) -> bool:
        measured, predicted, allowed = self.changes(leaves)
        return abs(measured - predicted) <= allowed

    def fault(self) -> str:
        """Names one leaf whose gradient is wrong, found by bisection."""
        leaves = list(self.moves)
        while len(leaves) > 1:
            first, second = leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]
            leaves = first if self.agrees(second) else second
        measured, predicted, _ = self.changes(leaves)
        return (
            f"the gradient of {self.derivative.names[leaves[0]]} is wrong: it predicts that a small random move "
            f"changes the loss by {predicted:.6g}, and finite differences give {measured:.6g}"
        )


def _towards(start: Array, end: Array, share: float) -> Array:
    return (
        start
        if end is start or start.dtype.kind != "f"
        else np.where(np.isfinite(start), start + share * (end - start), start)
    )


def check_gradients(derivative: Derivative, leaves: Tensors) -> None:
    """`leaves` are all the weights and inputs, with floats as float64."""
    failed = None
    with np.errstate(all="ignore"):
        for nudge, move in _ATTEMPTS:
            if failed and not nudge:
                break
            try:
                attempt = _Attempt(derivative, leaves, nudge, move)
            except InputError:
                # The nudge has pushed an index out of range.
                continue
            if attempt.is_possible():
                if attempt.agrees(list(derivative.gradients)):
                    return
                failed = failed or attempt
        if failed:
            raise CheckError(failed.fault())
    raise InputError("the loss or every gradient is not finite, so no gradient could be checked; give other inputs")
