"""Reads from a loss how the ranks' parts of a batch add up to the whole."""

from collections.abc import Collection, Iterator
from math import prod

from ocannlc.formats.ir.indexing.symbolic import is_plural
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Contract, Entry, Node, Reshape
from ocannlc.passes.common.dependence import downstream, function_of, of_decided_size, sources_of, upstream

# With all but one operand fixed, a weighted mean of their results is their result on that operand's weighted mean.
_AFFINE = ("neg", "cast", "add", "sub", "mul", "div")


def _is_sum(node: Node) -> bool:
    return isinstance(node.operation, Contract) and node.operation.reduction == "sum"


class LossForm:
    def __init__(self, entry: Entry, loss: str, parameters: Collection[Ref]) -> None:
        self._nodes = {node.name: node for node in entry.nodes}
        self._loss = next(port.tensor for port in entry.outputs if port.name == loss)
        self._of_batch = downstream(entry.nodes, [*(p.tensor for p in entry.inputs), *of_decided_size(entry.nodes)])
        self._trained = downstream(entry.nodes, parameters, lambda n: sources_of(n) if n.dtype.is_float else ())

    def _is_weighted_mean(self, node: Node) -> bool:
        if function_of(node) != "div" or prod(node.shape) != 1:
            return False
        divisor = sources_of(node)[1]
        return divisor in self._of_batch and divisor not in self._trained

    def _affine_in(self, node: Node) -> Ref | None:
        """The one number of the batch that the node scales or shifts, by an amount that all ranks share."""
        operation, sources = node.operation, sources_of(node)
        is_copy = isinstance(operation, Contract) and _is_sum(node) and prod(operation.loops) == 1
        varying = [name for name in sources if name in self._of_batch]
        if len(varying) != 1 or (function_of(node) == "div" and varying[0] != sources[0]):
            return None
        return varying[0] if is_copy or isinstance(operation, Reshape) or function_of(node) in _AFFINE else None

    def weighted_mean(self) -> Node | None:
        """The division, if the loss is a sum over a weight that the batch decides, such as its number of labels."""
        node = self._nodes.get(self._loss)
        while node and not self._is_weighted_mean(node):
            node = self._nodes.get(source) if (source := self._affine_in(node)) else None
        return node

    def _last_steps(self) -> Iterator[Node]:
        """The single numbers of the batch that lead to the loss, and what is summed to make them."""
        varying = self._of_batch & self._trained

        def terms(node: Node) -> tuple[Ref, ...]:
            return sources_of(node) if node.name in varying and (prod(node.shape) == 1 or _is_sum(node)) else ()

        wanted = varying & upstream(self._nodes.values(), [self._loss], terms)
        return (node for node in self._nodes.values() if node.name in wanted)

    def has_weighted_mean(self) -> bool:
        return any(map(self._is_weighted_mean, self._last_steps()))

    def seems_a_sum(self) -> bool:
        """Whether it adds up many numbers, and nothing near that could make a mean of them."""
        steps = list(self._last_steps())
        sums = (node.operation for node in steps if _is_sum(node))
        by_a_constant = (n for n in steps if function_of(n) == "mul" and not self._of_batch.issuperset(sources_of(n)))
        may_be_mean = any(by_a_constant) or any(function_of(node) == "div" for node in steps)
        return not may_be_mean and any(isinstance(each, Contract) and is_plural(prod(each.loops)) for each in sums)
