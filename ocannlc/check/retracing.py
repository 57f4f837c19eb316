"""Follows a native call on the reference evaluator, going on from each value that the call stored.

So a tensor differs only by what happened since the stored tensors that it was made from, however deep it lies.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir import shaped
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.reference import Item, evaluate_item, reads
from ocannlc.runtime.reference.arithmetic import widened

_ONE = Ref("1")


@dataclass(frozen=True)
class Value:
    """A tensor in float64, and as it comes out when every step is rounded to its own type."""

    exact: Array
    rounded: Array

    @staticmethod
    def of(array: Array) -> "Value":
        return Value(widened(array), array)


def _evaluate_rounded(item: Item, tensors: Mapping[Ref, Array]) -> Array:
    if (
        isinstance(item, shaped.Node)
        and isinstance(operation := item.operation, shaped.Contract)
        and (operation.reduction, len(operation.operands), item.dtype.is_float) == ("sum", 1, True)
    ):
        # Only a product accumulates in its operands' type.
        product = replace(operation, operands=(*operation.operands, shaped.Access(_ONE, ())), combine="mul")
        item, tensors = replace(item, operation=product), {**tensors, _ONE: np.ones((), item.dtype.numpy)}
    return evaluate_item(item, tensors).astype(item.dtype.numpy, copy=False)


def retrace(
    items: Mapping[Ref, Item], leaf: Callable[[Ref], Array], stored: Mapping[Ref, Array]
) -> Iterator[tuple[Ref, Value]]:
    """Each tensor, as computed from the leaves and from the stored tensors before it."""
    uses = Counter(name for item in items.values() for name in set(reads(item)))
    live: dict[Ref, Value] = {}
    for item in items.values():
        operands = {name: live[name] if name in items else Value.of(leaf(name)) for name in set(reads(item))}
        with np.errstate(all="ignore"):
            exact = evaluate_item(item, {name: value.exact for name, value in operands.items()})
            rounded = _evaluate_rounded(item, {name: value.rounded for name, value in operands.items()})
        yield item.name, (value := Value(exact, rounded))
        live[item.name] = Value.of(stored[item.name].reshape(item.shape)) if item.name in stored else value
        uses.subtract(operands.keys())
        for name in (item.name, *operands):
            if not uses[name]:
                live.pop(name, None)
