"""The reference evaluator: NumPy in float64. It shares no code with the generator, which it checks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.ir.calls import specialised
from ocannlc.formats.ir.program import fault
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.reference.arithmetic import widened
from ocannlc.runtime.reference.control import NodeRunner, StatementRunner
from ocannlc.runtime.reference.nodes import evaluate_node, evaluator_of
from ocannlc.runtime.reference.stages import evaluate_stage

Item = shaped.Node | affine.Stage


def items_of(entry: shaped.Entry | affine.Entry) -> Sequence[Item]:
    return entry.nodes if isinstance(entry, shaped.Entry) else entry.stages


def reads(item: Item) -> tuple[Ref, ...]:
    if isinstance(item, shaped.Node):
        return shaped.operands(item.operation)
    return tuple(load.tensor for load in item.loads)


def evaluate_item(item: Item, tensors: Mapping[Ref, Array]) -> Array:
    return evaluate_node(item, tensors) if isinstance(item, shaped.Node) else evaluate_stage(item, tensors)


class _Tensors(dict[Ref, Array]):
    """Weights are widened as they are read, so that no second copy of the model is kept."""

    def __init__(self, leaves: Mapping[Ref, Array]) -> None:
        self.leaves = leaves

    def __missing__(self, name: Ref) -> Array:
        return widened(self.leaves[name])


def _fill(entry: shaped.Entry | affine.Entry, tensors: _Tensors) -> None:
    """Computes an entry that has no control, and keeps each tensor only while it is needed."""
    items, checks = items_of(entry), entry.checks if isinstance(entry, affine.Entry) else ()
    uses = Counter(name for item in items for name in reads(item))
    uses.update(result.tensor for group in (entry.outputs, entry.updates, checks) for result in group)
    evaluate: Callable[..., Array] = evaluator_of(entry) if isinstance(entry, shaped.Entry) else evaluate_stage
    for item in items:
        tensors[item.name] = evaluate(item, tensors)
        for name in reads(item):
            uses[name] -= 1
            if not uses[name]:
                tensors.pop(name, None)
    for check in checks:
        if (offender := int(tensors[check.tensor])) != affine.NO_FAULT:
            raise fault(check.message, offender)


def _outputs(
    entry: shaped.Entry | affine.Entry,
    inputs: Sequence[Array],
    weights: dict[Ref, Array],
    blocks: Sequence[affine.Entry] = (),
) -> list[Array]:
    tensors = _Tensors(weights | {port.tensor: array for port, array in zip(entry.inputs, inputs, strict=True)})
    sizes: Mapping[str, int] = {}
    if not entry.has_control:
        _fill(entry, tensors)
    elif isinstance(entry, shaped.Entry):
        (runner := NodeRunner(entry, tensors, evaluator_of(entry))).run()
        sizes = runner.sizes
    else:
        statements = StatementRunner(
            {block.name: block for block in blocks}, tensors, partial(_outputs, weights=weights)
        )
        statements.run(entry.control)
        sizes = statements.sizes
    weights.update({u.weight: tensors[u.tensor].astype(weights[u.weight].dtype) for u in entry.updates})
    return [tensors[port.tensor].reshape(specialised(port.shape, sizes)) for port in entry.outputs]


def evaluate(
    entry: shaped.Entry | affine.Entry,
    weights: dict[Ref, Array],
    inputs: Sequence[Array],
    blocks: Sequence[affine.Entry] = (),
) -> dict[str, Array]:
    """One call. Updates replace their weights in `weights`. The entry and its blocks are at the call's sizes."""
    with np.errstate(all="ignore"):
        found = zip(entry.outputs, _outputs(entry, inputs, weights, blocks), strict=True)
        return {port.name: cells.astype(port.dtype.numpy, order="C") for port, cells in found}
