"""The gradients of loops and branches.

    for t in range(n):                 for t in range(n):
        h = f(h, xs[t], w)     ->          hs.append(h); h = f(h, xs[t], w)
                                       for t in reversed(range(n)):
                                           dh, dxs[t], dw[t] = df(dh, hs[t], xs[t], w)

A backward body starts with a copy of the forward one, of which only what the gradients read is kept. In a loop, that
copy reads back what the forward trips have stacked. Branches, inner loops, views, and tensors whose sizes the body
decides are computed again.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial, reduce
from math import prod

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.control.bodies import Body, Branch, Carried, Chosen, Entered, Final, Repeat, Scanned, Stacked
from ocannlc.formats.ir.control.regions import Regions
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes
from ocannlc.formats.ir.indexing.symbolic import LARGEST_SIZE, Count, Formula, Symbol, formula, largest, surely, typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Node
from ocannlc.passes.common.values import Builder, Value
from ocannlc.passes.grad.backward_loop import BackwardLoop, TripSums, count_of
from ocannlc.passes.grad.frames import Frame, fitted

_TYPICAL_TRIPS = 64


def _is_worth_saving(node: Node) -> bool:
    match operation := node.operation:
        case shaped.Contract(loops, _, (_,)):
            return not surely(prod(loops), prod(node.shape))
    return isinstance(operation, shaped.Pointwise | shaped.Contract | shaped.Gather | shaped.Scatter | shaped.Sort)


class ControlGradients:
    """`active` are the tensors that get a gradient, and `sweep` takes a frame's gradients back through its body."""

    def __init__(
        self, builder: Builder, regions: Regions, active: Collection[Ref], sweep: Callable[[Frame], None]
    ) -> None:
        self.builder, self.regions, self.active, self.sweep = builder, regions, active, sweep
        # The names of the sizes that the backward pass decides, in order.
        self.new_sizes: list[str] = []

    def size_like(self, like: Symbol) -> Count:
        self.new_sizes.append(self.builder.namer(f"{self.builder.stem}_size") + "#0")
        return formula(replace(like, name=self.new_sizes[-1]))

    def new_size(self, usual: int) -> Count:
        return self.size_like(Symbol("", typical=min(usual, LARGEST_SIZE), decided=1))

    def nodes_within(self, body: Ref) -> Iterator[Node]:
        regions = self.regions
        return (node for node in regions.nodes.values() if body in regions.around(regions.scopes[node.name]))

    def new_body(self, forward: Ref, outer: Frame) -> Body:
        body = self.regions.operations[forward]
        assert isinstance(body, Body)
        return replace(body, within=body.within and outer.bodies[body.within])

    def copy_body(self, frame: Frame, recalled: Callable[[Node], Value | None]) -> None:
        """Gives the frame the forward body's tensors. What is not `recalled` is computed again."""
        assert frame.scope
        for node in self.nodes_within(frame.scope):
            self.builder.stem = f"{node.name}_again"
            frame.sizes |= {symbol.name: self.size_like(symbol) for symbol in self.regions.defines[node.name]}
            if self.regions.scopes[node.name] == frame.scope and (value := recalled(node)):
                frame.tensors[node.name] = value.tensor
                continue
            frame.tensors[node.name] = self.builder.namer(self.builder.stem)
            if isinstance(node.operation, Body):
                frame.bodies[node.name] = frame.tensors[node.name]
            self.builder.keep(frame.node(node))

    def add(self, runner: Node, outer: Frame) -> None:
        """Passes the gradients of a loop's or a branch's results on to what its bodies read."""
        results = self.regions.results[runner.name]
        if given := [(node, outer.gradients.pop(node.name)) for node in results if node.name in outer.gradients]:
            self.builder.stem = f"{runner.name}_grad"
            if isinstance(runner.operation, Repeat):
                _LoopGradients(self, runner.name, runner.operation, outer).add(given)
            elif isinstance(runner.operation, Branch):
                self._branch(runner.operation, given, outer)

    def _side(self, forward: Ref, given: list[tuple[Ref, Value]], outer: Frame) -> tuple[Ref, dict[Ref, Value]]:
        """A backward body, and what it adds to the gradients outside."""
        body = self.builder.add(self.new_body(forward, outer), DType.I64, ())
        frame = outer.within(forward, body.tensor)
        self.copy_body(frame, lambda node: body if node.name == forward else None)
        for source, gradient in given:
            if source in self.active:
                entered = Entered(body.tensor, gradient.tensor)
                frame.add(source, self.builder.add(entered, gradient.dtype, gradient.shape))
        self.sweep(frame)
        return body.tensor, {name: reduce(Value.__add__, terms) for name, terms in frame.outgoing.items()}

    def _branch(self, branch: Branch, given: list[tuple[Node, Value]], outer: Frame) -> None:
        (then, first), (otherwise, second) = (
            self._side(body, [(shaped.operands(node.operation)[side], gradient) for node, gradient in given], outer)
            for side, body in enumerate(bodies.bodies_of(branch), 1)
        )
        runner = self.builder.add(Branch(outer.tensor(branch.condition), then, otherwise), DType.BOOL, ())
        for name in first | second:
            self.builder.stem, zeros = f"{name}_grad", outer.zeros(name)
            chosen = Chosen(runner.tensor, first.get(name, zeros).tensor, second.get(name, zeros).tensor)
            outer.add(name, self.builder.add(chosen, zeros.dtype, zeros.shape))


class _LoopGradients:
    def __init__(self, control: ControlGradients, name: Ref, forward: Repeat, outer: Frame) -> None:
        self.control, self.name, self.forward, self.outer = control, name, forward, outer
        self.builder, self.regions = control.builder, control.regions
        self.inner_sizes = {s for node in control.nodes_within(forward.body) for s in self.regions.defines[node.name]}
        self.loop = BackwardLoop(self.builder, control.new_body(forward.body, outer), self.trips())
        self.frame = outer.within(forward.body, self.loop.trip.tensor)

    def trips(self) -> Count:
        """The number of trips, as a size."""
        for stack, stacked in self.regions.stacks(self.name):
            if not stacked.joined:
                return self.outer.value(stack.name).shape[0]
        count = None if self.forward.condition else self.forward.count
        while count and (node := self.regions.nodes.get(count)):
            match self.outer.node(node).operation:
                case shaped.Constant(int() | Formula() as size):
                    return largest(size, 0)
                case shaped.Reshape() | shaped.Concat([_]):
                    (count,) = shaped.operands(node.operation)
                case _:
                    break
        size = self.control.new_size(_TYPICAL_TRIPS)
        origin = self.regions.origin(self.name)
        self.builder.add(shaped.Measure(self.outer.tensor(self.name), size, origin), DType.I64, ())
        return size

    def varies(self, size: Count | Shape) -> bool:
        return not self.inner_sizes.isdisjoint(decided_in(size))

    def saved(self, value: Value) -> Value:
        stacked = Stacked(self.outer.tensor(self.name), value.tensor)
        return self.loop.row(self.builder.add(stacked, value.dtype, (self.loop.trips, *value.shape)))

    def saved_with_sizes(self, state: Node) -> Value:
        """A state whose size changes is saved end to end."""
        builder, value = self.builder, self.outer.value(state.name)
        for symbol in self.regions.defines[state.name]:
            size = self.saved(count_of(builder, self.outer.sizes.get(symbol.name, formula(symbol))))
            builder.add(shaped.Measure(size.tensor, self.frame.sizes[symbol.name], self.loop.origin), DType.I64, ())
        cells = fitted(value, (prod(value.shape),))
        length = self.control.new_size(typical(self.loop.trips * cells.shape[0]))
        joined = builder.add(Stacked(self.outer.tensor(self.name), cells.tensor, True), value.dtype, (length,))
        return self.loop.piece(joined, self.frame.node(state).shape)

    def recalled(self, node: Node) -> Value | None:
        match node.operation:
            case Body():
                return count_of(self.builder, self.loop.trips) - 1 - self.loop.trip
            case Scanned(_, source, reverse) if self.outer.value(source).shape[0] == self.loop.trips:
                return self.loop.row(self.outer.value(source), reverse=not reverse)
            case Carried() if self.varies(node.shape):
                return self.saved_with_sizes(node)
        is_saved = isinstance(node.operation, Carried | Scanned) or _is_worth_saving(node)
        return self.saved(self.outer.value(node.name)) if is_saved and not self.varies(node.shape) else None

    def state_shape(self, state: Ref) -> Shape:
        """The shape of a carried tensor, with a new size wherever its own changes."""
        sizes = zip(self.regions.nodes[state].shape, self.outer.value(state).shape, strict=True)
        new_size = self.control.new_size
        return tuple(new_size(typical(own)) if self.varies(size) else own for size, own in sizes)

    def state_gradient(self, state: Ref, given: list[tuple[Node, Value]]) -> Value:
        terms = [gradient for node, gradient in given if node.operation == Final(self.name, state)]
        if not terms:
            like, shape = self.outer.value(state), self.state_shape(state)
            # It gives the last sizes.
            self.builder.add(Final(self.outer.tensor(self.name), like.tensor), like.dtype, shape)
            terms = [self.builder.constant(0, like.dtype.widened, shape)]
        total = reduce(Value.__add__, (fitted(term, terms[0].shape) for term in terms))
        return self.loop.carried(total, self.state_shape(state))

    def rows_gradient(self, scanned: Scanned, gradient: Value) -> Value:
        """Rows that no trip has read get zeros."""
        rows, shape = self.loop.stacked(gradient), self.outer.value(scanned.source).shape
        trip, *cell = axes(RESULT, rows.shape)
        row = trip + (shape[0] - self.loop.trips) if scanned.reverse else self.loop.trips - 1 - trip
        return self.builder.reduce([rows], (row, *cell), shape)

    def add(self, given: list[tuple[Node, Value]]) -> None:
        builder, control, frame, loop = self.builder, self.control, self.frame, self.loop
        earlier_sizes = len(control.new_sizes)
        control.copy_body(frame, self.recalled)
        builder.stem = f"{self.name}_grad"
        states = {old: self.state_gradient(old, given) for old, _ in self.forward.carried if old in control.active}
        for old, new in self.forward.carried:
            if old in states and new in control.active:
                frame.add(new, states[old])
        for node, gradient in given:
            if isinstance(stack := node.operation, Stacked):
                shape = frame.value(stack.source).shape
                frame.add(stack.source, loop.piece(gradient, shape) if stack.joined else loop.row(gradient))
        control.sweep(frame)
        for old, state in states.items():
            loop.following[state.tensor] = (frame.gradients.get(old) or frame.zeros(old)).tensor
        sums = TripSums(loop, control.new_sizes[earlier_sizes:], control.new_size)
        shares = [(name, sums.of(terms)) for name, terms in frame.outgoing.items()]
        for node in self.regions.order[self.forward.body]:
            match node.operation:
                case Carried(_, initial) if node.name in states and initial in control.active:
                    shares.append((initial, partial(loop.final, states[node.name], self.outer.value(initial).shape)))
                case Scanned(_, source) as scanned if node.name in frame.gradients:
                    shares.append((source, partial(self.rows_gradient, scanned, frame.gradients[node.name])))
        builder.stem = f"{self.name}_grad"
        loop.close()
        for name, share in shares:
            builder.stem = f"{name}_grad"
            self.outer.add(name, share())
