"""A nest whose terms the grid cuts. Each tile of the grid adds its terms to what the earlier ones have stored."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import ZERO
from ocannlc.formats.ir.scheduled import keeps_to_moving_span
from ocannlc.passes.codegen.common.body import Coordinates, Point
from ocannlc.passes.codegen.common.values import Value, where
from ocannlc.passes.codegen.cpu.body import CpuBody
from ocannlc.passes.codegen.cpu.skipping import extremes, overlaps


class Accumulator:
    def __init__(self, body: CpuBody) -> None:
        self.body, self.out = body, body.out
        self.span = body.stage.span if keeps_to_moving_span(body.stage, body.tiling) else None
        self.index = self.span.index.substitute(body.local) if self.span else ZERO
        # The first and the end of the cells that these terms reach.
        self.reach: list[Value] = []

    def begin(self, at: Coordinates, cells: Iterable[Point]) -> None:
        """Before one matrix's register tiles. The first terms clear it, in the loops that `cells` writes."""
        body, out = self.body, self.out
        with out.when(out.index(body.origins[-1]).equals(0)):
            for point in cells:
                body.store(point, out.constant(DType.F32, 0))
        if self.span:
            self.reach = [out.constant(DType.I64, DType.I64.highest), out.constant(DType.I64, 0)]
            self._widen(at, body.reduced)

    def _widen(self, at: Coordinates, terms: Sequence[AxisName]) -> None:
        assert self.span
        if terms:
            for term in self.out.loop(self.body.extents[terms[0]], self.reach):
                self._widen({**at, terms[0]: term}, terms[1:])
            return
        first, end = (self.body.value(step, Point(at)) for step in (self.span.first, self.span.end))
        self.reach[:] = self.reach[0].min(first), self.reach[1].max(end)

    def unless_skipped(self, points: Sequence[Point]) -> AbstractContextManager[None]:
        if not (self.span and self.index.is_linear()):
            return nullcontext()
        return self.out.when(overlaps(self.out, self.index, points, *self.reach))

    def add(self, points: Sequence[Point], totals: Sequence[Value]) -> None:
        """Beyond the reach, an operand may never have been written. So a tile across its edge adds only within it."""

        def store(is_masked: bool) -> None:
            for point, total in zip(points, totals, strict=True):
                before = body.result.load(body.placed(body.written, point), point.tail, point.filled)
                place = out.index(body.placed(self.index, point))
                added = where((place >= self.reach[0]) & (place < self.reach[1]), total, 0) if is_masked else total
                body.store(point, before + added)

        body, out = self.body, self.out
        if not (self.span and self.index.is_linear()):
            return store(is_masked=bool(self.span))
        least, most = extremes(out, self.index, points)
        with out.when(is_inside := (least >= self.reach[0]) & (most < self.reach[1])):
            store(is_masked=False)
        with out.when(is_inside.equals(False)):
            store(is_masked=True)
