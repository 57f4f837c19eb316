"""Chooses what a forward pass saves for its backward pass."""

import operator
from typing import Any

from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from ocannlc.passes.frontend.torch.operators.windows import max_pool_gradient
from ocannlc.passes.frontend.torch.registry import aten


def _forget_places_of_maxima(joint: GraphModule) -> None:
    for rank in (2, 3):
        forward, backward = (getattr(aten, f"max_pool{rank}d_with_indices{end}").default for end in ("", "_backward"))
        for node in joint.graph.find_nodes(op="call_function", target=backward):
            gradient, x, *options, places = node.args
            if places.target is operator.getitem and (pool := places.args[0]).target is forward and pool.args[0] is x:
                with joint.graph.inserting_after(node):
                    shorter = joint.graph.call_function(max_pool_gradient, (gradient, x, rank, *options))
                node.replace_all_uses_with(shorter, propagate_meta=True)
                joint.graph.erase_node(node)


def forward_and_backward(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    """PyTorch's minimum cut computes again what is cheap and fuses."""
    _forget_places_of_maxima(joint)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **keywords)
    return forward, backward
