"""Evaluates a training step on held-out data, with the result of one batch that held all the examples.

An output that is linear in its sums over the batch, as a plain mean is, is the mean of the batches' outputs.
Any other is not: a mean under `ignore_index` divides one sum by another, and an RMSE takes a sum's root.
For those, the forward pass is compiled again, cut at each sum over the batch:

    total = sum(losses); count = sum(counted)    ->    outputs: total, count, loss
    loss = total / count                               loss = input("total") / input("count")

The sums are averaged over the batches and then fed back. A sum that reads another, as a variance reads a mean,
takes one more pass over the data.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from ocannlc import driver
from ocannlc.formats.codec.records import Namer, Ref
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.data import Inline
from ocannlc.formats.ir.program import Port, Role
from ocannlc.formats.ir.shaped import Contract, Entry, Node, Pointwise, Reshape, Shaped, namer_for, operands
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.weights import Array
from ocannlc.passes.grad.loss_forms import LossForm
from ocannlc.passes.lower import lower
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.train.batches import Examples

_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _function(node: Node) -> str | None:
    return node.operation.function if isinstance(node.operation, Pointwise) else None


def _reduction(node: Node) -> str:
    return node.operation.reduction if isinstance(node.operation, Contract) else "sum"


def _is_linear(node: Node, varying: Collection[Ref]) -> bool:
    """Whether the node is a linear function of those of its operands that vary with the batch."""
    sources = operands(node.operation)
    factors = [position for position, source in enumerate(sources) if source in varying]
    if _function(node) == "div":
        return node.dtype.is_float and factors == [0]
    if _function(node) == "mul" or isinstance(node.operation, Contract):
        return len(factors) == 1 and _reduction(node) == "sum"
    if _function(node) == "cast":
        return node.dtype.is_float
    return isinstance(node.operation, Reshape) or _function(node) in ("add", "sub", "neg", "detach")


def _needed(nodes: Collection[Node], results: Collection[Ref]) -> list[Node]:
    wanted, found = set(results), []
    for node in reversed(list(nodes)):
        if node.name in wanted:
            wanted.update(operands(node.operation))
            found.append(node)
    return found[::-1]


def _terms_of_weighted_means(entry: Entry, outputs: list[Port], trained: list[Ref]) -> Iterator[Ref]:
    for port in outputs:
        if division := LossForm(entry, port.name, trained).weighted_mean():
            total, divisor = operands(division.operation)
            if any(isinstance(node.operation, Contract) for node in _needed(entry.nodes, [divisor])):
                yield from (total, divisor)


def _port_name(node: Node) -> str:
    return f"train.batch_sum.{node.name}"


class _BatchSums:
    """An entry's sums, maxima and minima over the batch: the first single floats that are made from its examples."""

    def __init__(self, entry: Entry, outputs: list[Port], examples: Examples, trained: list[Ref]) -> None:
        self.entry, self.outputs = entry, outputs
        self.nodes = _needed(entry.nodes, [port.tensor for port in outputs])
        if examples.batch > 1:
            candidates = {node.name for node in self.nodes if node.dtype.is_float and prod(node.shape) == 1}
        else:
            # Shapes then cannot tell a sum over the batch from one within the example.
            candidates = set(_terms_of_weighted_means(entry, outputs, trained))
        self.sums: list[Node] = []
        self.per_example = {port.tensor for port in entry.inputs if port.name in examples.drawn}
        # For each tensor that depends on sums, the most of them on a path to it.
        self.depths: dict[Ref, int] = {}
        self.is_linear = True
        for node in self.nodes:
            sources = operands(node.operation)
            depth = max((self.depths.get(source, 0) for source in sources), default=0)
            if self.per_example.isdisjoint(sources):
                self.is_linear &= depth == 0 or _is_linear(node, self.depths)
            elif node.name in candidates and _reduction(node) in _COMBINE:
                self.sums.append(node)
                self.is_linear &= depth == 0 and _reduction(node) == "sum"
                depth += 1
            else:
                self.per_example.add(node.name)
            if depth:
                self.depths[node.name] = depth

    def _divisors(self) -> set[Ref]:
        found = set()
        for node in reversed(self.nodes):
            if _function(node) == "div":
                found.add(operands(node.operation)[1])
            elif node.name in found and (_function(node) == "cast" or isinstance(node.operation, Reshape)):
                found.update(operands(node.operation))
        return found

    def _without_floor(self, node: Node) -> Node:
        """A divisor `max(count, 1)` guards against an empty batch. It must not raise a mean count that is below 1."""
        if not (isinstance(node.operation, Pointwise) and node.operation.function == "max"):
            return node
        is_of_sums = node.name not in self.per_example or (node.dtype.is_integer and prod(node.shape) == 1)
        varying = [a for a in node.operation.operands if a.tensor in self.depths or a.tensor in self.per_example]
        return replace(node, operation=Pointwise("detach", (*varying,))) if is_of_sums and len(varying) == 1 else node

    def cut(self, namer: Namer) -> Entry:
        """The entry with each sum as an output, and an input of the same name in its place."""
        nodes, inputs, outputs = [], list(self.entry.inputs), list(self.outputs)
        sums, divisors = {node.name for node in self.sums}, self._divisors()
        for node in self.nodes:
            if node.name in sums:
                nodes.append(own := replace(node, name=namer(node.name)))
                inputs.append(Port(_port_name(node), node.name, node.dtype, node.shape, "|->"))
                outputs.append(Port(_port_name(node), own.name, node.dtype, node.shape, "|->"))
            else:
                nodes.append(self._without_floor(node) if node.name in divisors else node)
        return Entry("main", tuple(inputs), tuple(nodes), tuple(outputs))


def _compiled(entry: Entry, step: CompiledProgram, settings: Settings) -> CompiledProgram:
    """The entry, with the step's weights. Their types are final, so this skips the part of `lower` that sets them."""
    used = {source for node in entry.nodes for source in operands(node.operation)} | {p.tensor for p in entry.outputs}
    weights = tuple(
        replace(weight, data=Inline(step.read_weight(weight).tobytes()), given_as=None, scale=None)
        for weight in step.declared_weights
        if weight.tensor in used
    )
    search = replace(settings.chosen["schedule.search"], value="model")
    settings = replace(settings, chosen={**settings.chosen, "schedule.search": search})
    lowered = Unit(lower(Shaped(weights, (entry,))), ("frontend", "shapes", "lower"), (), source=(entry,))
    return driver.native(driver.codegen(driver.schedule(lowered, settings), settings), settings)


class HeldOut:
    def __init__(self, step: CompiledProgram, path: PathLike, settings: Settings) -> None:
        self.step, self.examples = step, Examples(step, path, settings.cache)
        inputs = step.entries[self.examples.variant].inputs
        entry = next(entry for entry in step.entries if entry.role is Role.EVALUATION and entry.inputs == inputs)
        outputs = [port for port in entry.outputs if port.dtype.is_float and prod(port.shape) == 1]
        self.names = [port.name for port in outputs]
        self.cut: CompiledProgram | None = None
        # An object that was made from affine text has no shaped source to look into.
        if isinstance(entry, Entry):
            trained = [weight.tensor for weight in step.declared_weights if weight.trainable]
            self.found = _BatchSums(entry, outputs, self.examples, trained)
            if not self.found.is_linear:
                namer = namer_for(Shaped(tuple(step.declared_weights), (entry,)))
                self.cut = _compiled(self.found.cut(namer), step, settings)

    def _call(self, rows: Array, sums: Mapping[str, Array]) -> dict[str, Array]:
        batch = self.examples.at(rows)
        return self.cut(**batch, **sums) if self.cut else self.step.evaluate(**batch)

    def _over_the_data(self, reductions: Mapping[str, str], sums: Mapping[str, Array]) -> dict[str, Array]:
        """These outputs, reduced over the batches. A sum is scaled to the size of one batch."""
        batch, count, totals = self.examples.batch, self.examples.count, dict[str, Array]()
        for start in range(0, count, batch):
            outputs = self._call(np.minimum(np.arange(start, start + batch), count - 1), sums)
            for name, reduction in reductions.items():
                own = outputs[name].astype(np.float64)
                totals[name] = _COMBINE[reduction](totals[name], own) if name in totals else own
        # Copies of the last example filled the last batch, and are taken away again.
        copies = -count % batch
        alone = self._call(np.full(batch, count - 1), sums) if copies else {}
        for name in (name for name, reduction in reductions.items() if reduction == "sum"):
            extra = alone[name].astype(np.float64) * copies / batch if copies else 0
            totals[name] = (totals[name] - np.where(np.isfinite(extra), extra, 0)) * batch / count
        return totals

    def _whole_sums(self, cut: CompiledProgram) -> dict[str, Array]:
        in_step = {weight.tensor: weight for weight in self.step.declared_weights}
        cut.write_weights([(weight, self.step.read_weight(in_step[weight.tensor])) for weight in cut.declared_weights])
        depths, nodes = self.found.depths, self.found.sums
        sums: dict[str, Array] = {_port_name(node): np.ones(node.shape) for node in nodes}
        for depth in range(1, max(depths.values()) + 1):
            due = {_port_name(node): _reduction(node) for node in nodes if depths[node.name] == depth}
            sums |= self._over_the_data(due, sums)
        return sums

    def evaluate(self) -> dict[str, float]:
        """The value of each output that is one float."""
        sums = self._whole_sums(self.cut) if self.cut else {}
        if self.cut and self.found.per_example.isdisjoint(port.tensor for port in self.found.outputs):
            # They depend on the sums alone, so any batch will do.
            outputs = self._call(np.zeros(self.examples.batch, int), sums)
        else:
            outputs = self._over_the_data(dict.fromkeys(self.names, "sum"), sums)
        return {name: float(outputs[name].item()) for name in self.names}
