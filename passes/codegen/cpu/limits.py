"""A reduction's run-time limit: it shortens a loop or skips a tile where it can, and otherwise masks each term."""

from collections.abc import Callable, Sequence

from ocannlc.formats.ir.affine import Limit
from ocannlc.formats.ir.axes import GRID, AxisName
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.index import ZERO
from ocannlc.passes.codegen.cpu.access import any_lane
from ocannlc.passes.codegen.cpu.body import COLUMN, Evaluator, Point
from ocannlc.passes.codegen.cpu.emitter import Value


class Limiter:
    """With no limit, it changes nothing."""

    def __init__(self, values: Evaluator, limit: Limit | None, loops: Sequence[AxisName], horizontal: bool) -> None:
        self.values, self.e = values, values.e
        self.index = limit.index.substitute(values.local) if limit else ZERO
        self.bound: int | None = limit.bound if limit else None
        names = {name for name in self.index.names() if name.kind is not GRID}
        by_term = names & {*loops, *[COLUMN] * horizontal}
        self.shortened = next((n for n in loops if names == {n} and self.index.stride(n) == 1), None)
        self.masks_terms = bool(by_term) and self.shortened is None
        self.masks_cells = self.bound is not None and not by_term

    def _sides(self, point: Point) -> tuple[Value, Value]:
        assert self.bound is not None
        return self.e.index(self.values.placed(self.index, point)), self.values.value(self.bound, point)

    def _holds(self, point: Point) -> Value:
        return self.e.binary("icmp slt", *self._sides(point))

    def turns(self, loop: AxisName) -> Value | None:
        if loop != self.shortened:
            return None
        first, bound = self._sides(Point({loop: ZERO}))
        # The difference is right as an unsigned number, even if it has overflowed.
        room = self.e.binary("sub", self.e.intrinsic("smax", bound, first), first)
        return self.e.intrinsic("umin", room, self.values.extents[loop])

    def of_term(self, point: Point, counted: Value, skipped: Value) -> Value:
        return self.e.select(self._holds(point), counted, skipped) if self.masks_terms else counted

    def of_cells(self, points: Sequence[Point], starts: list[Value], totals: Callable[[], list[Value]]) -> list[Value]:
        """The totals at these points. They are not even begun if all the points lie beyond the limit."""
        if not self.masks_cells:
            return totals()
        e, holds = self.e, [self._holds(point) for point in points]
        found = e.loop(1, starts, lambda counter, held: totals(), e.convert("zext", any_lane(e, holds), DType.I64))
        return [e.select(*each) for each in zip(holds, found, starts, strict=True)]
