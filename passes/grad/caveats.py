"""Acts on an imported model's caveats: refuses a gradient that the file cannot give, and says what will be trained."""

from collections.abc import Iterator, Sequence

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.program import Port, Weight
from ocannlc.formats.ir.shaped import Caveat, Entry
from ocannlc.passes.common.dependence import downstream, upstream
from ocannlc.passes.grad.backward import gradient_sources


def heed_caveats(entry: Entry, loss: str, leaves: Sequence[Weight | Port], *, were_chosen: bool) -> Iterator[str]:
    """Raises the first refusal that applies, and gives the notices that do."""
    caveats = {node.name: node.operation for node in entry.nodes if isinstance(node.operation, Caveat)}
    if not caveats:
        return
    losses = [port.tensor for port in entry.outputs if port.name == loss]
    reached = upstream(entry.nodes, losses, gradient_sources)
    weights = [leaf for leaf in leaves if isinstance(leaf, Weight) and leaf.tensor in reached]
    trained = reached & downstream(entry.nodes, (weight.tensor for weight in weights), gradient_sources)
    refused = {
        "value": upstream(entry.nodes, losses),
        "gradient": reached & downstream(entry.nodes, (leaf.tensor for leaf in leaves), gradient_sources),
        # With no --wrt, the user means every parameter, and so also one that the file has lost.
        "parameters": trained if were_chosen else reached,
    }
    for name, caveat in caveats.items():
        if name in refused.get(caveat.occasion, ()):
            raise UnsupportedError(caveat.message)
        if caveat.occasion == "notice" and name in trained and not were_chosen:
            names = ", ".join(weight.name or "" for weight in weights)
            yield f"{caveat.message}, so these {len(weights)} are trained unless --wrt chooses: {names}"
