"""`grad`: adds gradients to a shaped program, or makes each of its calls a training step."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import InputError, listed
from ocannlc.formats.ir.program import Port, Requirement, Role, Weight, leaf_types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Entry, Node, Pointwise, Shaped, namer_for
from ocannlc.passes.common.modes import for_gradients, for_inference, for_training, without_caveats
from ocannlc.passes.common.values import Builder, Value
from ocannlc.passes.grad.backward import backpropagate
from ocannlc.passes.grad.caveats import heed_caveats
from ocannlc.passes.grad.loss_forms import LossForm
from ocannlc.passes.grad.optimizers import Step, check_settings, with_masters
from ocannlc.passes.grad.replicas import apply_summed, gradient_updates, keep_as_a_part, weighted_mean_of
from ocannlc.passes.grad.selection import chosen_leaves, loss_of


def _refuse_taken(kind: str, wanted: Iterable[str], taken: Iterable[str | None]) -> None:
    if clashing := set(wanted).intersection(taken):
        raise InputError(f"`grad` needs the name {min(clashing)}, and the model has {kind} of that name")


def _extended(entry: Entry, builder: Builder, outputs: Sequence[Port]) -> Entry:
    _refuse_taken("an output", (port.name for port in outputs), (port.name for port in entry.outputs))
    entry = replace(entry, outputs=(*entry.outputs, *outputs))
    results = [*(port.tensor for port in entry.outputs), *(update.tensor for update in entry.updates)]
    return replace(entry, nodes=builder.needed_by(results))


def _stepping(entry: Entry, step: Step) -> Entry:
    ports = [Port(name, value.tensor, value.dtype, (), "|->") for name, value in step.outputs.items()]
    return _extended(replace(entry, updates=(*entry.updates, *step.updates)), step.builder, ports)


def _evaluating(node: Node) -> Node:
    if isinstance(choice := node.operation, Pointwise) and choice.function == "unless_evaluating":
        return replace(node, operation=Pointwise("detach", choice.operands[1:]))
    return node


class _Differentiation:
    """What the entries of one program share while each gets its gradients."""

    def __init__(self, program: Shaped, settings: Settings, loss: str, leaves: Sequence[Weight | Port]) -> None:
        self.program, self.settings, self.loss, self.leaves = program, settings, loss, leaves
        self.namer = namer_for(program)
        self.state: dict[str, Weight] = {}
        self.reached: set[Ref] = set()

    def builder(self, entry: Entry, nodes: Iterable[Node]) -> Builder:
        return Builder(leaf_types(self.program.weights, entry.inputs), nodes, self.namer)

    def gradients(self, entry: Entry, builder: Builder) -> dict[Ref, Value]:
        (loss,) = (port.tensor for port in entry.outputs if port.name == self.loss)
        if not (found := backpropagate(builder, loss, (leaf.tensor for leaf in self.leaves))):
            names = listed([leaf.name or "" for leaf in self.leaves])
            raise InputError(f"there is nothing to train: no gradient of {self.loss} reaches {names}")
        self.reached.update(found)
        return found

    def by_weight(self, gradients: Mapping[Ref, Value]) -> dict[Weight, Value]:
        return {weight: gradients[weight.tensor] for weight in self.program.weights if weight.tensor in gradients}

    def with_gradients(self, entry: Entry) -> Entry:
        builder = self.builder(entry, entry.nodes)
        gradients, ports = self.gradients(entry, builder), []
        inputs = {port.tensor: port for port in entry.inputs}
        for leaf in (inputs.get(leaf.tensor, leaf) for leaf in self.leaves):
            gradient = gradients.get(leaf.tensor) or builder.constant(0, leaf.dtype, leaf.shape)
            ports.append(Port(f"grad.{leaf.name}", gradient.cast(leaf.dtype).tensor, leaf.dtype, leaf.shape, leaf.rows))
        return _extended(entry, builder, ports)

    def training_step(self, entry: Entry) -> Entry:
        """On several ranks it only leaves its gradients in state, for `replica_update`."""
        step = Step(self.builder(entry, ()), self.settings, self.state)
        form = LossForm(entry, self.loss, [leaf.tensor for leaf in self.leaves])
        if self.settings.whole("train.replicas") > 1:
            keep_as_a_part(step, entry.nodes, weighted_mean_of(form, self.settings))
            step.updates += gradient_updates(step, self.by_weight(self.gradients(entry, step.builder)))
        else:
            division = form.weighted_mean() if self.settings.whole("train.accumulate") > 1 else None
            for node in entry.nodes:
                step.builder.keep(step.weighted(node) if node is division else node)
            step.apply(self.by_weight(self.gradients(entry, step.builder)))
        return _stepping(entry, step)

    def replica_update(self) -> Entry:
        entry = Entry("train.update", (), (), (), role=Role.UPDATE)
        step = Step(self.builder(entry, ()), self.settings, self.state)
        apply_summed(step, [weight for weight in self.program.weights if weight.tensor in self.reached])
        return _stepping(entry, step)

    def evaluation(self, entry: Entry, needs: tuple[Requirement, ...]) -> Entry:
        """`needs` are the model's own, without those of training."""
        entry = replace(entry, requirements=needs)
        builder = self.builder(entry, map(_evaluating, entry.nodes))
        return _extended(replace(entry, name=f"{entry.name} evaluation", updates=(), role=Role.EVALUATION), builder, ())


def differentiate(program: Shaped, settings: Settings, patterns: Sequence[str]) -> Shaped:
    """`patterns` choose the leaves. Afterwards, the trainable weights are just those that get a gradient."""
    trains, program = settings.text("train.optimizer") != "none", for_gradients(program)
    needs = [entry.requirements for entry in program.entries]
    program = for_training(program) if trains else for_inference(program)
    loss, leaves = loss_of(program.entries, settings), chosen_leaves(program, patterns, with_inputs=not trains)
    notices = [n for entry in program.entries for n in heed_caveats(entry, loss, leaves, were_chosen=bool(patterns))]
    for notice in dict.fromkeys(notices):
        print(f"ocannlc grad: {notice}", file=sys.stderr)
    program = without_caveats(program)
    if trains:
        program = with_masters(program, {leaf.tensor for leaf in leaves})
    # The leaves are chosen again, because a master weight is another tensor.
    work = _Differentiation(program, settings, loss, chosen_leaves(program, patterns, with_inputs=not trains))
    if trains:
        check_settings(settings)
        entries = tuple(map(work.training_step, program.entries))
        if settings.whole("train.replicas") > 1:
            entries += (work.replica_update(),)
        entries += tuple(map(work.evaluation, program.entries, needs))
    else:
        entries = tuple(map(work.with_gradients, program.entries))
    _refuse_taken("a parameter", work.state, (weight.name for weight in program.weights))
    weights = (replace(weight, trainable=weight.tensor in work.reached) for weight in program.weights)
    return Shaped((*weights, *work.state.values()), entries)
