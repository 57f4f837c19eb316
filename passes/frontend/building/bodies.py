"""Builds loops and branches. What is computed from a body's own values lies within it, and the rest outside."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.refs import refs_in
from ocannlc.formats.ir.sizes import Extent, Inner, Size
from ocannlc.lang.tensor import lies_within, make
from ocannlc.passes.frontend.building.builder import Builder, Value


def _added(builder: Builder, operation: bodies.Control, dtype: DType, shape: Sequence[Size | None] = ()) -> Value:
    """Of `shape`, only the numbers are kept. `shapes` finds the other sizes, and may let data decide them."""
    sources = [builder.values[name] for name in refs_in(operation)]
    if problem := graph.type_problem(operation, dtype, [source.dtype for source in sources]):
        raise InputError(problem)
    tensor = make(operation, dtype, [source.tensor for source in sources], builder.site)
    sizes = [size if isinstance(size, int) else Extent(tensor.ref, axis) for axis, size in enumerate(shape)]
    return builder.adopt(tensor, sizes, inputs=frozenset[str]().union(*(source.inputs for source in sources)))


def _opened(builder: Builder) -> Value:
    within = builder.bodies[-1].tensor.ref if builder.bodies else None
    return _added(builder, bodies.Body(builder.site.origin.place, within, explicit=True), DType.I64)


@contextmanager
def _inside(body: Value) -> Iterator[None]:
    body.builder.bodies.append(body)
    try:
        yield
    finally:
        body.builder.bodies.pop()


def row_of(source: Value, trip: Value, reverse: bool = False) -> Value:
    """The row for a trip, which is a loop's own or else a known number. The source lies outside that loop."""
    if trip.cells is not None:
        return source.row(source.shape[0] - 1 - trip.cells.item() if reverse else trip.cells.item())
    operation = bodies.Scanned(trip.tensor.ref, source.tensor.ref, reverse)
    return _added(source.builder, operation, source.dtype, source.shape[1:])


class LoopBuilder:
    """Make its carried values, compute `with loop.inside()`, call `repeat`, and then take the results."""

    def __init__(self, builder: Builder, inputs: frozenset[str] = frozenset()) -> None:
        """`inputs` are those of the model that decide its trips."""
        self.builder, self.trip = builder, builder.adopt(_opened(builder).tensor, (), inputs=inputs)
        self.trips: Value
        self.rows: Size | None = None

    def inside(self) -> AbstractContextManager[None]:
        return _inside(self.trip)

    def changes(self, size: Size) -> bool:
        """Whether a size may differ from trip to trip."""
        return any(lies_within(self.builder.values[name].tensor, self.trip.tensor) for name in refs_in(size))

    def carried(self, initial: Value, changing: Collection[int] = ()) -> Value:
        """An axis whose size is a number must keep it, unless it is listed as `changing`."""
        shape = [None if axis in changing else size for axis, size in enumerate(initial.shape)]
        return _added(self.builder, bodies.Carried(self.trip.tensor.ref, initial.tensor.ref), initial.dtype, shape)

    def repeat(self, following: Mapping[Value, Value], count: Value | None, condition: Value | None = None) -> None:
        """`following` has each carried value's next. `count` is an i64 scalar, and `condition` a carried bool."""
        carried = tuple((old.tensor.ref, new.of_rank(old.rank).tensor.ref) for old, new in following.items())
        refs = (value.tensor.ref if value else None for value in (count, condition))
        self.trips = _added(self.builder, bodies.Repeat(self.trip.tensor.ref, carried, *refs), DType.I64)
        if count and not condition and count.cells is not None and isinstance(rows := count.cells.item(), int):
            self.rows = max(rows, 0)

    def final(self, carried: Value) -> Value:
        return _added(
            self.builder, bodies.Final(self.trips.tensor.ref, carried.tensor.ref), carried.dtype, carried.shape
        )

    def stacked(self, row: Value) -> Value:
        operation = bodies.Stacked(self.trips.tensor.ref, row.tensor.ref)
        return _added(self.builder, operation, row.dtype, [self.rows, *row.shape])

    def joined(self, piece: Value) -> Value:
        """Each trip's vector, end to end. Their lengths may differ."""
        operation = bodies.Stacked(self.trips.tensor.ref, piece.of_rank(1).tensor.ref, joined=True)
        return _added(self.builder, operation, piece.dtype, [None])


class Side:
    """One body of a branch. It must read what is outside through `entered`."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.body = builder, _opened(builder)
        self._entered: dict[Value, Value] = {}

    def inside(self) -> AbstractContextManager[None]:
        return _inside(self.body)

    def entered(self, value: Value) -> Value:
        if value not in self._entered:
            self._entered[value] = self._enter(value)
        return self._entered[value]

    def _enter(self, value: Value) -> Value:
        body = self.body.tensor.ref
        if isinstance(value.tensor.node.operation, graph.Param):
            return value
        if value.cells is None:
            return _added(self.builder, bodies.Entered(body, value.tensor.ref), value.dtype, value.shape)
        cells = [cell if isinstance(cell, int | float) else Inner(cell, body) for cell in value.cells.flat]
        if cells == list(value.cells.flat):
            return value
        return self.builder.add(graph.Literal(tuple(cells), value.cells.shape), value.dtype, value.shape)


def chooser(condition: Value, then: Side, otherwise: Side) -> Callable[[Value, Value], Value]:
    """Runs one side. The function that it gives takes a value from each side, and gives the one that was computed."""
    builder = condition.builder
    operation = bodies.Branch(condition.tensor.ref, then.body.tensor.ref, otherwise.body.tensor.ref)
    branch = _added(builder, operation, DType.BOOL)

    def chosen(first: Value, second: Value) -> Value:
        shape = [a if a == b else None for a, b in zip(first.shape, second.of_rank(first.rank).shape, strict=True)]
        return _added(
            builder, bodies.Chosen(branch.tensor.ref, first.tensor.ref, second.tensor.ref), first.dtype, shape
        )

    return chosen
