"""From the tensors that a model returns to a graph."""

from collections.abc import Iterable, Mapping

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.graph import Graph, Node, naming_problem
from ocannlc.formats.ir.program import Update
from ocannlc.formats.ir.refs import Ref, rename_refs
from ocannlc.lang.naming import stable_names
from ocannlc.lang.tensor import Tensor


def _by_name(outputs: object) -> Mapping[str, Tensor]:
    if isinstance(outputs, Tensor):
        return {"out": outputs}
    if not isinstance(outputs, Mapping) or not outputs:
        raise InputError(f'a model is its outputs by name, such as {{"y": y}}; found {outputs!r:.60}')
    for name, tensor in outputs.items():
        if not (isinstance(name, str) and name and isinstance(tensor, Tensor)):
            raise InputError(f"each output is a name and a tensor; found {name!r:.60}: {tensor!r:.60}")
    return outputs


def _reach(roots: Iterable[Tensor]) -> tuple[list[Tensor], dict[Ref, Ref]]:
    """The tensors in creation order, and each updated parameter's new value."""
    # By identity, because `with_updates` makes copies of one tensor that carry different updates.
    seen: dict[int, Tensor] = {}
    updates: dict[Ref, Ref] = {}
    pending = list(roots)
    while pending:
        if id(tensor := pending.pop()) in seen:
            continue
        seen[id(tensor)] = tensor
        pending.extend(tensor.sources)
        for state, value in tensor.updates:
            if updates.setdefault(state.ref, value.ref) != value.ref:
                raise InputError(f"the parameter from {state.node.origin.place} is updated twice")
            pending += (state, value)
    by_serial = {tensor.serial: tensor for tensor in seen.values()}
    return [by_serial[serial] for serial in sorted(by_serial)], updates


def collect(outputs: object, inputs: Iterable[Tensor] = ()) -> Graph:
    """The graph of these outputs. `inputs` are kept even if no output needs them."""
    named = _by_name(outputs)
    tensors, updates = _reach([*named.values(), *inputs])
    nodes, names = [tensor.node for tensor in tensors], stable_names(tensors)
    if problem := naming_problem(nodes):
        raise InputError(f"{problem}; to share one, make it once and use that tensor twice")
    return Graph(
        tuple(Node(names[n.name], n.dtype, rename_refs(n.operation, names.__getitem__), n.origin) for n in nodes),
        tuple((name, names[tensor.ref]) for name, tensor in named.items()),
        tuple(Update(names[node.name], names[updates[node.name]]) for node in nodes if node.name in updates),
    )
