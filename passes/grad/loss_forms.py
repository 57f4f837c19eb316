"""Reads from a loss how the ranks' parts of a batch add up to the whole."""

from collections.abc import Collection, Iterator
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.shaped import Contract, Entry, Node, Pointwise, Reshape, operands


def _function(node: Node) -> str | None:
    return node.operation.function if isinstance(node.operation, Pointwise) else None


def _is_sum(node: Node) -> bool:
    return isinstance(node.operation, Contract) and node.operation.reduction == "sum"


class LossForm:
    def __init__(self, entry: Entry, loss: str, parameters: Collection[Ref]) -> None:
        self._nodes = {node.name: node for node in entry.nodes}
        self._loss = next(port.tensor for port in entry.outputs if port.name == loss)
        self._of_batch, self._trained = {port.tensor for port in entry.inputs}, set(parameters)
        for node in entry.nodes:
            if not self._of_batch.isdisjoint(operands(node.operation)):
                self._of_batch.add(node.name)
            if node.dtype.is_float and not self._trained.isdisjoint(operands(node.operation)):
                self._trained.add(node.name)

    def _is_weighted_mean(self, node: Node) -> bool:
        if _function(node) != "div" or prod(node.shape) != 1:
            return False
        divisor = operands(node.operation)[1]
        return divisor in self._of_batch and divisor not in self._trained

    def _scaled_by(self, node: Node) -> Ref | None:
        """The one number of which this one is a multiple that is the same on every rank."""
        operation, sources = node.operation, operands(node.operation)
        is_copy = isinstance(operation, Contract) and _is_sum(node) and prod(operation.loops) == 1
        varying = [name for name in sources if name in self._of_batch]
        if len(varying) != 1 or (_function(node) == "div" and varying[0] != sources[0]):
            return None
        is_linear = is_copy or isinstance(operation, Reshape) or _function(node) in ("neg", "cast", "mul", "div")
        return varying[0] if is_linear else None

    def weighted_mean(self) -> Node | None:
        """The division, if the loss is a sum over a weight that the batch decides, such as its number of labels."""
        node = self._nodes.get(self._loss)
        while node and not self._is_weighted_mean(node):
            node = self._nodes.get(source) if (source := self._scaled_by(node)) else None
        return node

    def _last_steps(self) -> Iterator[Node]:
        """The single numbers of the batch that lead to the loss, and what is summed to make them."""
        wanted = {self._loss}
        for node in reversed(self._nodes.values()):
            if node.name in wanted and node.name in self._of_batch and node.name in self._trained:
                yield node
                if prod(node.shape) == 1 or _is_sum(node):
                    wanted.update(operands(node.operation))

    def has_weighted_mean(self) -> bool:
        return any(map(self._is_weighted_mean, self._last_steps()))

    def seems_a_sum(self) -> bool:
        """Whether it adds up many numbers, and nothing near that could make a mean of them."""
        steps = list(self._last_steps())
        sums = (node.operation for node in steps if _is_sum(node))
        scales = (node for node in steps if _function(node) in ("mul", "div"))
        may_be_mean = any(not self._of_batch.issuperset(operands(n.operation)) or _function(n) == "div" for n in scales)
        return not may_be_mean and any(isinstance(each, Contract) and prod(each.loops) > 1 for each in sums)
