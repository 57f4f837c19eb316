"""Builds a loop that goes back over another's trips, and sums what those trips add to a gradient outside it.

A sum of products is left until after the loop, where it is one large product and not an update in every trip:

    for t: dw += g[t] * h[t]        ->        for t: gs.append(g[t])
                                              dw = dot(gs[k0, i0], hs[k0, i1])

So is a sum of scatters or of padded slices, which would otherwise cost a whole table in every trip.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.control.bodies import Body, Carried, Final, Repeat, Scanned, Stacked
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import LOOKUP, RESULT
from ocannlc.formats.ir.indexing.index import Index, axes, axis, flatten, named
from ocannlc.formats.ir.indexing.symbolic import Count, typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref, rename_refs
from ocannlc.formats.ir.shaped import Access, Contract, Node, Pointwise, Reshape, Scatter
from ocannlc.passes.common.dependence import downstream
from ocannlc.passes.common.values import Builder, Value
from ocannlc.passes.grad.frames import fitted

Later = Callable[[], Value]
"""Gives a result, once the loop is closed."""


def count_of(builder: Builder, size: Count) -> Value:
    return builder.add(shaped.Constant(size), DType.I64, ())


class BackwardLoop:
    def __init__(self, builder: Builder, body: Body, trips: Count) -> None:
        self.builder, self.trips, self.origin = builder, trips, body.origin
        self.trip = builder.add(body, DType.I64, ())
        self.following: dict[Ref, Ref] = {}
        self.runner: Ref

    def carried(self, initial: Value, shape: Shape) -> Value:
        return self.builder.add(Carried(self.trip.tensor, initial.tensor), initial.dtype, shape)

    def row(self, rows: Value, *, reverse: bool = True) -> Value:
        return self.builder.add(Scanned(self.trip.tensor, rows.tensor, reverse), rows.dtype, rows.shape[1:])

    def piece(self, joined: Value, shape: Shape) -> Value:
        """The trip's cells of a vector, to which each forward trip has appended its own."""
        builder, (length,) = self.builder, joined.shape
        end = self.carried(count_of(builder, length), ())
        start = end - count_of(builder, prod(shape))
        self.following[end.tensor] = start.tensor
        positions = builder.add(shaped.Iota(), DType.I64, shape) + start
        cell = Access(joined.tensor, (axis(LOOKUP.axis(0), length),))
        return builder.add(shaped.Gather(cell, positions.access, length, False, self.origin), joined.dtype, shape)

    def close(self) -> None:
        loop = Repeat(self.trip.tensor, tuple(self.following.items()), count_of(self.builder, self.trips).tensor)
        self.runner = self.builder.add(loop, DType.I64, ()).tensor

    def final(self, state: Value, shape: Shape) -> Value:
        return self.builder.add(Final(self.runner, state.tensor), state.dtype, shape)

    def stacked(self, row: Value) -> Value:
        return self.builder.add(Stacked(self.runner, row.tensor), row.dtype, (self.trips, *row.shape))


class TripSums:
    """Sums over the trips of a loop that is not closed yet. `inner_sizes` may differ from trip to trip."""

    def __init__(self, loop: BackwardLoop, inner_sizes: Sequence[str], new_size: Callable[[int], Count]) -> None:
        self.new_size = new_size
        self.loop, self.builder, self.inner_sizes = loop, loop.builder, set(inner_sizes)
        self.inside = downstream(self.builder.nodes.values(), [loop.trip.tensor])

    def of(self, terms: Sequence[Value]) -> Later:
        deferred = [self._deferred(term.tensor) for term in terms]
        parts = [part for part in deferred if part]
        if rest := [term for term, part in zip(terms, deferred, strict=True) if not part]:
            shape = rest[0].shape
            total = self.loop.carried(self.builder.constant(0, rest[0].dtype, shape), shape)
            self.loop.following[total.tensor] = reduce(Value.__add__, rest, total).tensor
            parts.append(partial(self.loop.final, total, shape))
        return lambda: reduce(Value.__add__, (part() for part in parts))

    def _varies(self, record: object) -> bool:
        return any(symbol.name in self.inner_sizes for symbol in decided_in(record))

    def _deferred(self, term: Ref) -> Later | None:
        """The term's sum, if it is better made after the loop."""
        builder, node = self.builder, self.builder.nodes[term]
        sources = shaped.operands(node.operation)
        shapes = tuple(builder.types[source].shape for source in sources)
        if self._varies((node, shapes)):
            match operation := node.operation:
                case Contract(loops, _, (_,), "sum", _, None) if self._varies(operation.result):
                    is_slice = len(loops) <= len(node.shape) and not self._varies(node.shape)
                    return partial(self._slices, node, operation) if is_slice else None
            return None
        match operation := node.operation:
            case Contract(_, _, (_, _), "sum", "mul", None) if self.inside.issuperset(sources):
                return partial(self._product, node, operation)
            case Pointwise("mul", reads) if self.inside.issuperset(sources):
                if all(typical(prod(shape)) < typical(prod(node.shape)) for shape in shapes):
                    return partial(self._product, node, Contract(node.shape, axes(RESULT, node.shape), reads))
            case Scatter(base, reduction="sum") if builder.known(builder.whole(base)) == 0:
                return partial(self._scatter, node, operation)
            case Reshape() | Contract(_, _, (_,), "sum", _, None) if total := self._deferred(sources[0]):
                return partial(self._applied, node, total)
        return None

    def _applied(self, linear: Node, total: Later) -> Value:
        """A linear function of one tensor, applied to that tensor's sum."""
        source = total().tensor
        return self.builder.add(rename_refs(linear.operation, lambda _: source), linear.dtype, linear.shape)

    def _in_trip(self, tensor: Ref, trip: Index, index: Sequence[Index]) -> Access:
        """After the loop, reads the value that a tensor had in a trip."""
        if tensor not in self.inside:
            return Access(tensor, tuple(index))
        match self.builder.nodes[tensor].operation:
            case Scanned(_, rows, reverse):
                return Access(rows, (self.builder.types[rows].shape[0] - 1 - trip if reverse else trip, *index))
        return Access(self.loop.stacked(self.builder.whole(tensor)).tensor, (trip, *index))

    def _product(self, node: Node, product: Contract) -> Value:
        trip, *own = axes(RESULT, loops := (self.loop.trips, *product.loops))

        def moved(index: Sequence[Index]) -> tuple[Index, ...]:
            return tuple(subscript.substitute(named(RESULT, own)) for subscript in index)

        reads = tuple(self._in_trip(read.tensor, trip, moved(read.index)) for read in product.operands)
        return self.builder.add(Contract(loops, moved(product.result), reads), node.dtype, node.shape)

    def _scatter(self, node: Node, scatter: Scatter) -> Value:
        trip = axes(RESULT, loops := (*scatter.loops, self.loop.trips))[-1]
        values, indices = (self._in_trip(read.tensor, trip, read.index) for read in shaped.accesses(scatter))
        return self.builder.add(replace(scatter, loops=loops, values=values, indices=indices), node.dtype, node.shape)

    def _slices(self, node: Node, padding: Contract) -> Value:
        """Each trip lists its cells and their positions. Position 0 takes the cells that lie outside the result."""
        builder, loops, cells = self.builder, padding.loops, prod(node.shape)
        numbers = builder.add(shaped.Iota(), DType.I64, node.shape) + 1
        length = self.new_size(typical(cells))

        def joined(read: Value) -> Access:
            piece = fitted(builder.reduce([read], axes(RESULT, loops), loops), (prod(loops),))
            return builder.add(Stacked(self.loop.runner, piece.tensor, True), piece.dtype, (length,)).access

        values, positions = (
            joined(Value(builder, padding.operands[0], loops)),
            joined(numbers.at(padding.result, loops)),
        )
        zeros = builder.constant(0, node.dtype, (cells + 1,))
        scatter = Scatter(zeros.tensor, (length,), values, positions, "sum", False, self.loop.origin)
        position = flatten(axes(RESULT, node.shape), node.shape) + 1
        total = builder.add(scatter, zeros.dtype, zeros.shape).at([position], node.shape)
        return builder.reduce([total], axes(RESULT, node.shape), node.shape)
