"""The state of the backward pass in one body: the gradients so far, and where it finds the forward pass's values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ocannlc.formats.ir.calls import specialised
from ocannlc.formats.ir.control.bodies import Body, Opening, Scope
from ocannlc.formats.ir.indexing.symbolic import Count
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref, rename_refs
from ocannlc.formats.ir.shaped import Node, Reshape
from ocannlc.passes.common.values import Builder, Value


def fitted(value: Value, shape: Shape) -> Value:
    """A size may have one formula inside a body and another outside."""
    return value if value.shape == shape else value.builder.add(Reshape(value.tensor), value.dtype, shape)


@dataclass
class Frame:
    """Every key is a name in the forward pass. `scope` is the body in question, and `scopes` has each node's."""

    builder: Builder
    scopes: Mapping[Ref, Scope]
    scope: Scope = None
    # What stands here for the forward pass's tensors, bodies and decided sizes. Anything else stands for itself.
    tensors: dict[Ref, Ref] = field(default_factory=dict)
    bodies: dict[Ref, Ref] = field(default_factory=dict)
    sizes: dict[str, Count] = field(default_factory=dict)
    gradients: dict[Ref, Value] = field(default_factory=dict)
    # The terms that one run of the body adds to the gradients of tensors outside it.
    outgoing: dict[Ref, list[Value]] = field(default_factory=dict)

    def within(self, forward: Ref, backward: Ref) -> "Frame":
        bodies = self.bodies | {forward: backward}
        return Frame(self.builder, self.scopes, forward, dict(self.tensors), bodies, dict(self.sizes))

    def tensor(self, name: Ref) -> Ref:
        return self.tensors.get(name, name)

    def value(self, name: Ref) -> Value:
        return self.builder.whole(self.tensor(name))

    def node(self, forward: Node) -> Node:
        if not self.scope:
            return forward
        node = specialised(rename_refs(forward, self.tensor), self.sizes)
        # As a number, a loop's body stands for the forward trip. As a place, it stands for the backward body.
        if isinstance(forward.operation, Body) and forward.operation.within:
            return replace(node, operation=replace(forward.operation, within=self.bodies[forward.operation.within]))
        if isinstance(forward.operation, Opening) and isinstance(node.operation, Opening):
            return replace(node, operation=replace(node.operation, body=self.bodies[forward.operation.body]))
        return node

    def add(self, name: Ref, share: Value) -> None:
        share = fitted(share, self.value(name).shape)
        if self.scopes.get(name) != self.scope:
            self.outgoing.setdefault(name, []).append(share)
        else:
            self.gradients[name] = self.gradients[name] + share if name in self.gradients else share

    def zeros(self, name: Ref) -> Value:
        like = self.value(name)
        return self.builder.constant(0, like.dtype.widened, like.shape)
