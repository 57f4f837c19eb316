"""The reference evaluator: NumPy in float64. It shares no code with the generator, which it checks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.ir.program import fault
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.reference.arithmetic import widened
from ocannlc.runtime.reference.nodes import evaluate_node
from ocannlc.runtime.reference.stages import evaluate_stage

Item = TypeVar("Item", shaped.Node, affine.Stage)


class _Tensors(dict[Ref, Array]):
    """Weights are widened as they are read, so that no second copy of the model is kept."""

    def __init__(self, leaves: Mapping[Ref, Array]) -> None:
        self.leaves = leaves

    def __missing__(self, name: Ref) -> Array:
        return widened(self.leaves[name])


def _evaluate_all(
    items: Sequence[Item],
    reads: Callable[[Item], Iterable[Ref]],
    evaluate: Callable[[Item, Mapping[Ref, Array]], Array],
    tensors: _Tensors,
    kept: Iterable[Ref],
) -> None:
    uses = Counter([*kept, *(name for item in items for name in reads(item))])
    for item in items:
        tensors[item.name] = evaluate(item, tensors)
        for name in reads(item):
            uses[name] -= 1
            if not uses[name]:
                tensors.pop(name, None)


def evaluate(
    entry: shaped.Entry | affine.Entry, weights: dict[Ref, Array], inputs: Sequence[Array]
) -> dict[str, Array]:
    """One call. Updates replace their weights in `weights`."""
    tensors = _Tensors(weights | {port.tensor: array for port, array in zip(entry.inputs, inputs, strict=True)})
    with np.errstate(all="ignore"):
        if isinstance(entry, shaped.Entry):
            kept = [port.tensor for port in entry.outputs] + [update.tensor for update in entry.updates]
            _evaluate_all(entry.nodes, lambda n: shaped.operands(n.operation), evaluate_node, tensors, kept)
        else:
            _evaluate_all(entry.stages, lambda s: (x.tensor for x in s.loads), evaluate_stage, tensors, entry.results)
            for check in entry.checks:
                if (offender := int(tensors[check.tensor])) != affine.NO_FAULT:
                    raise fault(check.message, offender)
        weights.update({u.weight: tensors[u.tensor].astype(weights[u.weight].dtype) for u in entry.updates})
        return {
            port.name: tensors[port.tensor].astype(port.dtype.numpy, order="C").reshape(port.shape)
            for port in entry.outputs
        }
