"""From the tensors that a model returns to a graph."""

from collections.abc import Iterable, Mapping

from ocannlc.formats.codec.records import Namer, Ref, rename_refs
from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.graph import Graph, Input, Node, Param
from ocannlc.formats.ir.program import Update
from ocannlc.lang.tensor import Tensor

Outputs = Mapping[str, Tensor] | Tensor


def _by_name(outputs: object) -> Mapping[str, Tensor]:
    if isinstance(outputs, Tensor):
        return {"out": outputs}
    if not isinstance(outputs, Mapping) or not outputs:
        raise InputError(f'a model is its outputs by name, such as {{"y": y}}; found {outputs!r:.60}')
    for name, tensor in outputs.items():
        if not (isinstance(name, str) and name and isinstance(tensor, Tensor)):
            raise InputError(f"each output is a name and a tensor; found {name!r:.60}: {tensor!r:.60}")
    return outputs


def _reach(roots: Iterable[Tensor]) -> tuple[list[Node], dict[Ref, Ref]]:
    """The nodes in creation order, and each updated parameter's new value."""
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
    nodes = {tensor.serial: tensor.node for tensor in seen.values()}
    return [nodes[serial] for serial in sorted(nodes)], updates


def _names(nodes: list[Node]) -> dict[Ref, Ref]:
    """Names that depend on the model alone, and not on what else this process has built."""
    namer, names = Namer(), {}
    claimed: dict[tuple[type, str], Node] = {}
    for position, node in enumerate(nodes):
        operation = node.operation
        if isinstance(operation, Input | Param) and operation.name:
            if (first := claimed.setdefault((type(operation), operation.name), node)) is not node:
                raise InputError(
                    f"two {'inputs' if isinstance(operation, Input) else 'parameters'} are named "
                    f"{operation.name!r}, at {first.origin.place} and {node.origin.place}; "
                    "to share one, make it once and use that tensor twice"
                )
            names[node.name] = namer(operation.name)
        else:
            names[node.name] = namer(f"{node.name.rpartition('_')[0]}{position}")
    return names


def collect(outputs: object, inputs: Iterable[Tensor] = ()) -> Graph:
    """The graph of these outputs. `inputs` are kept even if no output needs them."""
    named = _by_name(outputs)
    nodes, updates = _reach([*named.values(), *inputs])
    names = _names(nodes)
    return Graph(
        tuple(Node(names[n.name], n.dtype, rename_refs(n.operation, names.__getitem__), n.origin) for n in nodes),
        tuple((name, names[tensor.ref]) for name, tensor in named.items()),
        tuple(Update(names[node.name], names[updates[node.name]]) for node in nodes if node.name in updates),
    )
