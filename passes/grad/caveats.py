"""Acts on an imported model's caveats: refuses a gradient that the file cannot give, and says what will be trained."""

import sys
from collections.abc import Iterator, Sequence

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.program import Port, Weight
from ocannlc.formats.ir.shaped import Caveat, Entry, operands
from ocannlc.passes.grad.backward import differentiable, varying_with


def _upstream(entry: Entry, loss: str) -> tuple[set[Ref], set[Ref]]:
    """The tensors that the loss is computed from, and among them those that its gradient flows back to."""
    used = {port.tensor for port in entry.outputs if port.name == loss}
    reached = set(used)
    for node in reversed(entry.nodes):
        if node.name in used:
            used.update(operands(node.operation))
        if node.name in reached:
            reached.update(name for _, name in differentiable(node))
    return used, reached


def _notices(entry: Entry, loss: str, leaves: Sequence[Weight | Port], *, were_chosen: bool) -> Iterator[str]:
    caveats = {node.name: node.operation for node in entry.nodes if isinstance(node.operation, Caveat)}
    if not caveats:
        return
    used, reached = _upstream(entry, loss)
    weights = [leaf for leaf in leaves if isinstance(leaf, Weight) and leaf.tensor in reached]
    trained = reached & varying_with(entry.nodes, (weight.tensor for weight in weights))
    refused = {
        "value": used,
        "gradient": reached & varying_with(entry.nodes, (leaf.tensor for leaf in leaves)),
        # With no --wrt, the user means every parameter, and so also one that the file has lost.
        "parameters": trained if were_chosen else reached,
    }
    for name, caveat in caveats.items():
        if name in refused.get(caveat.occasion, ()):
            raise UnsupportedError(caveat.message)
        if caveat.occasion == "notice" and name in trained and not were_chosen:
            names = ", ".join(weight.name or "" for weight in weights)
            yield f"{caveat.message}, so these {len(weights)} are trained unless --wrt chooses: {names}"


def heed_caveats(entries: Sequence[Entry], loss: str, leaves: Sequence[Weight | Port], *, were_chosen: bool) -> None:
    notices = [notice for entry in entries for notice in _notices(entry, loss, leaves, were_chosen=were_chosen)]
    for notice in dict.fromkeys(notices):
        print(f"ocannlc grad: {notice}", file=sys.stderr)
