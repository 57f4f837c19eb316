"""A training step for several ranks. It is cut in two where their gradients are summed, which the runtime does.

Each variant's entry leaves its gradients in state. One more entry updates the parameters from that state.
"""

from collections.abc import Iterator, Mapping

from ocannlc.formats.dtypes import DType
from ocannlc.formats.program import CALLS, GRADIENTS, RANK, Update, Weight
from ocannlc.formats.shaped import Node, Random
from ocannlc.formats.values import Value
from ocannlc.passes.grad.optimizers import Step


def keep_with_own_draws(step: Step, nodes: tuple[Node, ...]) -> None:
    """Adds the nodes. The ranks take consecutive parts of each draw, as they do of the batch.

    A draw with no step is one of the model's constants, so it is the same on every rank.
    """
    builder = step.builder
    for node in nodes:
        if isinstance(draw := node.operation, Random) and draw.step:
            builder.stem = f"{node.name}_turn"
            turn = builder.whole(draw.step).cast(DType.I64) * step.settings.whole("train.replicas") + step.held(RANK)
            node = Node(node.name, node.dtype, node.shape, Random(draw.key, turn.tensor))
        builder.keep(node)


def _state(step: Step, parameter: Weight) -> Value:
    return step.held(f"{GRADIENTS}{parameter.name}", parameter)


def gradient_updates(step: Step, gradients: Mapping[Weight, Value]) -> Iterator[Update]:
    """The state is declared in the order in which it is written, so that a bucket is complete early."""
    builder, is_first = step.builder, None
    places = {name: number for number, name in enumerate(builder.nodes)}
    if step.settings.whole("train.accumulate") > 1:
        builder.stem, calls = "step", step.held(CALLS)
        is_first = calls.apply("eq", 0)
        yield Update(calls.tensor, (calls + 1).tensor)
    for parameter, gradient in sorted(gradients.items(), key=lambda item: places[item[1].tensor]):
        builder.stem, kept = f"d_{parameter.tensor}", _state(step, parameter)
        # A scatter would be read back from the state, where the ranks may already be summing it. A copy is not.
        new = is_first.where(gradient, kept + gradient) if is_first else gradient.apply("detach")
        yield Update(kept.tensor, new.tensor)


def apply_summed(step: Step, parameters: list[Weight]) -> None:
    """The optimizer's updates, once the state holds the sum over the step's calls on all the ranks."""
    settings = step.settings
    calls = settings.whole("train.accumulate")
    parts = calls * (settings.whole("train.replicas") if settings.text("train.reduce") == "mean" else 1)
    sums = {parameter: _state(step, parameter).apply("scale_down") for parameter in parameters}
    step.descend({parameter: total * (1 / parts) for parameter, total in sums.items()})
    if calls > 1:
        step.updates.append(Update(step.held(CALLS).tensor, step.builder.constant(0, DType.I64).tensor))
