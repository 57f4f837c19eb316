"""From the tensors that a model returns to a graph."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.graph import Graph, Node, naming_problem
from ocannlc.formats.ir.program import Update
from ocannlc.formats.ir.refs import Namer, Ref, rename_refs
from ocannlc.lang.calls import counts_draws
from ocannlc.lang.naming import stable_names
from ocannlc.lang.tensor import Body, Tensor, require_visible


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
        pending += [tensor.body.opening] if tensor.body else []
        for state, value in tensor.updates:
            if value.body and not counts_draws(state):
                raise InputError(f"{value.node.origin.place} updates a parameter in the function of {value.body.call}")
            if updates.setdefault(state.ref, value.ref) != value.ref:
                raise InputError(f"the parameter from {state.node.origin.place} is updated twice")
            pending += (state, value)
    by_serial = {tensor.serial: tensor for tensor in seen.values()}
    return [by_serial[serial] for serial in sorted(by_serial)], updates


def _must_enter(source: Tensor, branch: Body) -> bool:
    """Numbers and sizes stay as they are, so that passes still know their values."""
    is_inside = source.body and branch in source.body.around()
    return not (is_inside or isinstance(source.node.operation, graph.Literal | graph.AsSize) or counts_draws(source))


def _named_nodes(tensors: Sequence[Tensor], names: dict[Ref, Ref]) -> Iterator[Node]:
    """What a branch computes reads the tensors outside it through `Entered`, so that it runs only if it is taken."""
    namer, entered = Namer(names.values()), dict[tuple[Body, Ref], Ref]()
    for tensor in tensors:
        node, routed = tensor.node, dict[Ref, Ref]()
        branch = next((body for body in tensor.body.around() if body.is_branch), None) if tensor.body else None
        if branch and not isinstance(node.operation, bodies.Control):
            read = graph.operands(node.operation)
            for source in (s for s in tensor.sources if s.ref in read and _must_enter(s, branch)):
                if (key := (branch, source.ref)) not in entered:
                    entered[key] = namer(f"{names[source.ref]}_entered")
                    entry = bodies.Entered(names[branch.opening.ref], names[source.ref])
                    yield Node(entered[key], source.dtype, entry, source.node.origin)
                routed[names[source.ref]] = entered[key]
        operation = plain = rename_refs(node.operation, names.__getitem__)
        if routed:
            operation = rename_refs(plain, lambda name: routed.get(name, name))  # noqa: B023
            if isinstance(operation, graph.Einsum) and isinstance(plain, graph.Einsum):
                operation = replace(operation, dims=plain.dims)
        yield Node(names[node.name], node.dtype, operation, node.origin)


def collect(outputs: object, inputs: Iterable[Tensor] = ()) -> Graph:
    """The graph of these outputs. `inputs` are kept even if no output needs them."""
    named = _by_name(outputs)
    for output in named.values():
        require_visible(output)
    tensors, updates = _reach([*named.values(), *inputs])
    nodes, names = [tensor.node for tensor in tensors], stable_names(tensors)
    if problem := naming_problem(nodes):
        raise InputError(f"{problem}; to share one, make it once and use that tensor twice")
    return Graph(
        tuple(_named_nodes(tensors, names)),
        tuple((name, names[tensor.ref]) for name, tensor in named.items()),
        tuple(Update(names[node.name], names[updates[node.name]]) for node in nodes if node.name in updates),
    )
