"""A training step for several ranks. It is cut in two where their gradients are summed, which the runtime does.

Each variant's entry leaves its gradients in state. One more entry updates the parameters from that state.
"""

from collections.abc import Iterator, Mapping

from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import CALLS, GRADIENTS, LOSS_WEIGHT, RANK, Update, Weight
from ocannlc.formats.ir.shaped import Node, Random
from ocannlc.passes.common.values import Value
from ocannlc.passes.grad.loss_forms import LossForm
from ocannlc.passes.grad.optimizers import DIVISOR, Step


def weighted_mean_of(form: LossForm, settings: Settings) -> Node | None:
    """The loss's division, if the ranks are to count by its divisor. Refuses what one process would not do."""
    if settings.text("train.reduce") == "sum":
        return None
    division, doubt = form.weighted_mean(), ""
    if form.seems_a_sum():
        doubt = "the loss seems to be a sum, and the ranks take the mean of theirs: set train.reduce=sum to add them"
    elif not division and form.has_weighted_mean():
        doubt = "a term of the loss is a weighted mean, and every rank will count equally in it, whatever its weight"
    if doubt and not settings.chosen["train.reduce"].rank:
        raise ConfigError(f"{doubt}; train.reduce=mean says that this is meant")
    return division


def keep_as_a_part(step: Step, nodes: tuple[Node, ...], weighted_mean: Node | None) -> None:
    """Adds the nodes. The ranks take consecutive parts of each draw, as they do of the batch.

    A draw with no step is one of the model's constants, so it is the same on every rank.
    """
    builder = step.builder
    for node in nodes:
        if isinstance(draw := node.operation, Random) and draw.step:
            builder.stem = f"{node.name}_turn"
            turn = builder.whole(draw.step).cast(DType.I64) * step.settings.whole("train.replicas") + step.held(RANK)
            node = Node(node.name, node.dtype, node.shape, Random(draw.key, turn.tensor))
        builder.keep(step.weighted(node) if node is weighted_mean else node)


def _state(step: Step, parameter: Weight) -> Value:
    return step.held(f"{GRADIENTS}{parameter.name}", parameter)


def gradient_updates(step: Step, gradients: Mapping[Weight, Value]) -> Iterator[Update]:
    """The state is declared in the order in which it is written, so that a bucket is complete early."""
    builder, is_first = step.builder, None
    if weight := step.outputs.get(LOSS_WEIGHT):
        gradients = {DIVISOR: weight, **gradients}
    places = {name: number for number, name in enumerate(builder.nodes)}
    if step.settings.whole("train.accumulate") > 1:
        builder.stem, calls = "optimizer", step.held(CALLS)
        is_first = calls.apply("eq", 0)
        yield Update(calls.tensor, (calls + 1).tensor)
    for parameter, gradient in sorted(gradients.items(), key=lambda item: places[item[1].tensor]):
        builder.stem, kept = f"{parameter.tensor}_grad", _state(step, parameter)
        if weight and parameter is not DIVISOR:
            gradient = gradient * weight.cast(gradient.dtype)
        # A scatter would be read back from the state, where the ranks may already be summing it. A copy is not.
        new = is_first.where(gradient, kept + gradient) if is_first else gradient.apply("detach")
        yield Update(kept.tensor, new.tensor)


def apply_summed(step: Step, parameters: list[Weight]) -> None:
    """The optimizer's updates, once the state holds the sum over the step's calls on all the ranks."""
    settings = step.settings
    calls = settings.whole("train.accumulate")
    parts = calls * (settings.whole("train.replicas") if settings.text("train.reduce") == "mean" else 1)
    sums = {parameter: _state(step, parameter).apply("scale_down") for parameter in parameters}
    share = 1 / _state(step, DIVISOR) if f"{GRADIENTS}{LOSS_WEIGHT}" in step.state else None
    step.descend({name: total * (share.cast(total.dtype) if share else 1 / parts) for name, total in sums.items()})
    if calls > 1:
        step.updates.append(Update(step.held(CALLS).tensor, step.builder.constant(0, DType.I64).tensor))
