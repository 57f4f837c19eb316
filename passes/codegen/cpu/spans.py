"""A reduction's span: a tile takes only the terms that one of its cells needs, and is skipped if none is needed."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from ocannlc.formats.ir.affine import Span
from ocannlc.formats.ir.axes import AxisName
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.index import ZERO, Index, axis
from ocannlc.passes.codegen.cpu.body import COLUMN, ROW, Evaluator, Point
from ocannlc.passes.codegen.cpu.emitter import Carried, Value, mangled


class Spanner:
    """A span only permits skipping, so one that does not suit these loops is passed over."""

    def __init__(self, values: Evaluator, span: Span | None, reduced: Sequence[AxisName]) -> None:
        self.values, self.e, self.ends = values, values.e, (span.first, span.end) if span else ()
        self.index = span.index.substitute(values.local) if span else ZERO
        names = self.index.names()
        taken, rises = names & {*reduced}, all((self.index.stride(name) or 0) > 0 for name in names)
        self.of_cells = bool(span) and rises and not taken
        is_shared = rises and names.isdisjoint((ROW, COLUMN)) and len(taken) == 1
        self.shortened = next((name for name in taken if is_shared and self.index.stride(name) == 1), None)

    def _widest(self, points: Sequence[Point]) -> list[Value]:
        """The least first and the greatest end of these points."""
        e, found = self.e, []
        for number, function in zip(self.ends, ("smin", "smax"), strict=True):
            each = dict.fromkeys(self.values.value(number, point) for point in points)
            value = reduce(partial(e.intrinsic, function), each)
            if value.lanes > 1:
                value = e.call(
                    f"llvm.vector.reduce.{function}.{mangled(value.dtype, value.lanes)}", [value], value.dtype, 1
                )
            found.append(value)
        return found

    def unless_skipped(self, points: Sequence[Point], starts: Carried, totals: Callable[[], Carried]) -> Carried:
        if not self.of_cells:
            return totals()
        e, (first, end), corner = self.e, self._widest(points), points[-1].at
        least = e.index(self.index.substitute(points[0].at))
        most = e.index(self.index.substitute({**corner, COLUMN: corner[COLUMN] + points[-1].filled - 1}))
        meets = e.binary("and", e.binary("icmp sge", most, first), e.binary("icmp slt", least, end))
        return e.loop(1, starts, lambda counter, held: totals(), e.convert("zext", meets, DType.I64))

    def blocks(
        self, points: Sequence[Point], size: int, carried: Carried, body: Callable[[Index, Carried], Carried]
    ) -> Carried:
        """A loop over those whole blocks of the shortened axis that the span touches."""
        assert self.shortened
        e, count = self.e, self.values.extents[self.shortened] // size
        origin = e.index(self.index.substitute({**points[0].at, self.shortened: ZERO}))
        first, end = (e.binary("sub", e.intrinsic("smax", value, origin), origin) for value in self._widest(points))
        first, end = (e.intrinsic("umin", value, count * size) for value in (first, end))
        first, end = e.binary("udiv", first, size), e.binary("udiv", e.binary("add", end, size - 1), size)

        def turn(counter: Index, held: Carried) -> Carried:
            e.axes[name := e.fresh("block")] = e.binary("add", first, e.index(counter))
            return body(axis(name, count) * size, held)

        return e.loop(count, carried, turn, e.binary("sub", end, first))
