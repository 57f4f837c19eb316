"""Views: the nodes whose results share their operands' memory."""

import operator

import torch
from torch.fx import Node


def viewed_by(node: Node) -> Node | None:
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if viewed_by(source) else None
    if not isinstance(target := node.target, torch._ops.OpOverload):
        return None
    return source if target.is_view or target is torch.ops.aten._unsafe_view.default else None


def base_of(node: Node) -> Node:
    """The node that owns its memory."""
    while source := viewed_by(node):
        node = source
    return node
