"""Makes an exported program functional. What that would forget of training is written into its graph first."""

import warnings
from collections.abc import Iterator
from copy import copy, deepcopy

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from ocannlc.formats.errors import UnsupportedError
from ocannlc.passes.frontend.torch.conversion import is_converted
from ocannlc.passes.frontend.torch.decompositions import decompositions
from ocannlc.passes.frontend.torch.operators.draws import unless_evaluating
from ocannlc.passes.frontend.torch.registry import aten, example_of
from ocannlc.passes.frontend.torch.views import base_of

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def _graphs(module: GraphModule) -> Iterator[GraphModule]:
    return (each for each in module.modules() if isinstance(each, GraphModule))


def _blocks_without_gradients(graph: Graph) -> list[Node]:
    blocks = graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_set_grad_enabled)
    return [block for block in blocks if not block.args[0]]


def changes_an_activation_unseen(program: ExportedProgram) -> bool:
    """Whether a `no_grad` block changes one in place. Its gradient would then be that of its earlier value."""
    for module in _graphs(program.graph_module):
        for block in _blocks_without_gradients(module.graph):
            inner = module.get_submodule(block.args[1].target).graph
            outside = dict(zip(inner.find_nodes(op="placeholder"), block.args[2:], strict=True))
            changes = (node for node in inner.nodes if getattr(getattr(node.target, "_schema", None), "is_mutable", 0))
            changed = (outside.get(base_of(node.args[0])) for node in changes if isinstance(node.args[0], Node))
            if any(source and base_of(source).op != "placeholder" for source in changed):
                return True
    return False


def _detach_results_of_blocks(graph: Graph) -> None:
    for result in (user for block in _blocks_without_gradients(graph) for user in list(block.users)):
        if torch.is_tensor(example_of(result)):
            with graph.inserting_after(result):
                detached = graph.call_function(aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            result.replace_all_uses_with(detached, lambda user, own=detached: user is not own)


def _mark_dropouts(graph: Graph) -> None:
    """Most become plain draws and products, which a held-out evaluation could not tell from any others."""
    for name, suffix in ((name, suffix) for name in _DROPOUTS for suffix in ("", "_")):
        for node in graph.find_nodes(op="call_function", target=getattr(aten, name + suffix).default):
            x = node.args[0]
            with graph.inserting_before(node):
                made = [graph.call_function(getattr(aten, name).default, node.args, node.kwargs)]
                made.append(graph.call_function(unless_evaluating, (made[-1], x)))
                made += [graph.call_function(aten.copy_.default, (x, made[-1]))] if suffix else []
            for each in made:
                each.meta = dict(node.meta)
            node.replace_all_uses_with(made[-1])
            graph.erase_node(node)


def functional(program: ExportedProgram) -> ExportedProgram:
    """A copy that changes no tensor in place, and has only the core operators."""
    program = copy(program)
    program._graph_module = deepcopy(program.graph_module)
    for module in _graphs(program.graph_module):
        _detach_results_of_blocks(module.graph)
        _mark_dropouts(module.graph)
        module.recompile()
    table = {**torch.export.default_decompositions().materialize(), **decompositions()}
    try:
        with warnings.catch_warnings(action="ignore"):
            decomposed = program.run_decompositions({each: table[each] for each in table if not is_converted(each)})
    except (AssertionError, RuntimeError) as error:
        hint = "a module that changes a buffer, such as batch norm, must have only one name"
        raise UnsupportedError(f"PyTorch cannot make the program functional ({hint}): {error}") from None
    decomposed._guards_code = program._guards_code
    return decomposed
