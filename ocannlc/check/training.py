"""Checks a program that `grad` has made by routes of its own: finite differences, and the optimizer's formula."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ocannlc.check.comparison import Tolerance, mismatch
from ocannlc.check.gradients import Derivative, Tensors, check_gradients, run_nodes, unrounded, within_bodies
from ocannlc.check.optimizers import MEAN, MOMENTUM, SQUARE, Arrays, after_a_call, states_of_a_run
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError
from ocannlc.formats.ir.program import GRADIENT_SUMS, GRADIENTS, LOSS_WEIGHT, STEP, TRAINING_PREFIX, Role, leaf_types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Entry, Node, Shaped, namer_for
from ocannlc.formats.tensors.weights import Array, values_of
from ocannlc.passes.common.dependence import downstream
from ocannlc.passes.common.values import Builder
from ocannlc.passes.grad.backward import backpropagate
from ocannlc.passes.grad.selection import loss_of
from ocannlc.runtime.program import for_inputs
from ocannlc.runtime.reference.arithmetic import widened

# Of a weight in float64.
_ROUNDOFF = 1e-14


def _derivative(program: Shaped, entry: Entry, settings: Settings, *, is_step: bool) -> Derivative:
    outputs = {port.name: port.tensor for port in entry.outputs}
    own = replace(entry, outputs=tuple(port for port in entry.outputs if not port.name.startswith("grad.")))
    builder = Builder(leaf_types(program.weights, entry.inputs), entry.nodes, namer_for(program))
    forward = builder.needed_by([loss := outputs[loss_of([own], settings)]])
    leaves = {weight.name: weight.tensor for weight in program.weights if weight.trainable and weight.name}
    if is_step:
        # A step does not return its gradients, so the same rules derive them again.
        gradients = {leaf: value.tensor for leaf, value in backpropagate(builder, loss, leaves.values()).items()}
    else:
        named = {weight.name: weight.tensor for weight in program.weights if weight.name}
        leaves = named | {port.name: port.tensor for port in entry.inputs} | leaves
        gradients = {leaf: outputs[f"grad.{name}"] for name, leaf in leaves.items() if f"grad.{name}" in outputs}
    known = {node.name for node in forward}
    backward = [node for node in builder.needed_by(gradients.values()) if node.name not in known]
    return Derivative(forward, backward, loss, gradients, {leaf: name for name, leaf in leaves.items()})


def _evaluate(nodes: Sequence[Node], tensors: Tensors, changed: Collection[Ref] = ()) -> None:
    """Adds to `tensors` the nodes that it lacks, and renews those that depend on the changed ones."""
    stale = downstream(nodes, [*changed, *(node.name for node in nodes if node.name not in tensors)])
    stale |= within_bodies(nodes)
    run_nodes(nodes, tensors, lambda node, known: unrounded(node, known) if node.name in stale else known[node.name])


def _call(entry: Entry, weights: Mapping[str, Ref], state: Arrays, tensors: Tensors) -> Arrays:
    """The weights after a call from this state, and the optimizer's outputs. `tensors` holds the last call's work."""
    changed = {tensor: state[name] for name, tensor in weights.items() if state[name] is not tensors.get(tensor)}
    tensors |= changed
    _evaluate(entry.nodes, tensors, changed)
    updated = {update.weight: update.tensor for update in entry.updates}
    outputs = {port.name: tensors[port.tensor] for port in entry.outputs if port.name.startswith(TRAINING_PREFIX)}
    return outputs | {name: tensors[updated.get(tensor, tensor)] for name, tensor in weights.items()}


def _summed_over_ranks(state: Arrays, settings: Settings) -> Arrays:
    """Sums that should give this rank's own step: all are alike for a mean, and the others add nothing to a sum."""
    ranks = settings.whole("train.replicas") if settings.text("train.reduce") == "mean" else 1
    return state | {name: ranks * value for name, value in state.items() if name.startswith(GRADIENT_SUMS)}


def _check_optimizer(
    program: Shaped, entry: Entry, settings: Settings, derivative: Derivative, tensors: Tensors
) -> None:
    _evaluate([*derivative.forward, *derivative.backward], derived := dict(tensors))
    gradients = {derivative.names[leaf]: derived[gradient] for leaf, gradient in derivative.gradients.items()}
    # A step for several ranks updates in an entry of its own, and its accumulated gradients go by another name.
    update = next((other for other in program.entries if other.role is Role.UPDATE), None)
    weights = {w.name.replace(GRADIENTS, GRADIENT_SUMS): w.tensor for w in program.weights if w.name}
    buffers = [kind + name for kind in (MOMENTUM, MEAN, SQUARE) for name in gradients if kind + name in weights]
    # The formula's constants are rounded to f32, and `1 - beta2**step` magnifies that.
    tolerance = Tolerance(1e-3) if settings.text("train.scalars") == "f32" else Tolerance()
    for state in states_of_a_run(settings, {name: tensors[tensor] for name, tensor in weights.items()}, gradients):
        got = _call(entry, weights, state, tensors)
        wanted = {name: state[name] for name in (*gradients, *buffers, STEP)}
        wanted |= after_a_call(settings, state, gradients, got.get(LOSS_WEIGHT))
        if update and wanted[STEP] > state[STEP]:
            got = _call(update, weights, _summed_over_ranks(got, settings), {})
        for name, value in wanted.items():
            if update and (name.startswith(GRADIENT_SUMS) or name not in got):
                # Its next step's first call overwrites the sums, and only the update gives the rate.
                continue
            # A parameter's own size would hide its change.
            start = state[name] if name in gradients else 0
            noise = _ROUNDOFF * float(np.abs(np.nan_to_num(start)).max(initial=0))
            title = f"the change in {name}" if name in gradients else name
            if problem := mismatch(title, np.asarray(got[name] - start), np.asarray(value - start), tolerance, noise):
                optimizer = settings.text("train.optimizer")
                raise CheckError(f"step {int(state[STEP])} does not follow the formula of {optimizer}: {problem}")


def check_training(program: Shaped, calls: Sequence[tuple[int, Sequence[Array]]], settings: Settings) -> list[str]:
    """`calls` are entries by number, with their inputs. Gives what the program was found to agree with."""
    is_step = any(weight.name == STEP for weight in program.weights)
    weights = {weight.tensor: widened(values_of(weight)) for weight in program.weights}
    for variant, inputs in calls:
        if (entry := for_inputs(program.entries[variant], inputs)).role is not Role.CALL:
            continue
        leaves = weights | {port.tensor: widened(array) for port, array in zip(entry.inputs, inputs, strict=True)}
        check_gradients(derivative := _derivative(program, entry, settings, is_step=is_step), leaves)
        if is_step:
            with np.errstate(all="ignore"):
                _check_optimizer(program, entry, settings, derivative, leaves)
    return ["finite differences", *([f"the formula of {settings.text('train.optimizer')}"] if is_step else [])]
