"""The terms that a reduction leaves out at run time: those beyond its limit, and those outside its span."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, reduce

from ocannlc.formats.ir.axes import GRID, AxisName
from ocannlc.formats.ir.index import ZERO, axis
from ocannlc.passes.codegen.common.body import COLUMN, ROW, Block, Point
from ocannlc.passes.codegen.cpu.access import any_lane
from ocannlc.passes.codegen.cpu.body import CpuBody
from ocannlc.passes.codegen.cpu.emitter import Carried, Value, mangled


class LimitSkipper:
    """A limit must be kept. It shortens a loop or skips a tile where it can, and otherwise masks each term."""

    def __init__(self, body: CpuBody) -> None:
        self.body, self.out, index = body, body.out, body.limit_index
        names = {name for name in index.names() if name.kind is not GRID}
        self.shortened = next((name for name in body.reduced if names == {name} and index.stride(name) == 1), None)
        self.masks_terms = bool(body.limited_axes) and self.shortened is None
        self.masks_cells = body.stage.limit is not None and not body.limited_axes

    def _counts(self, point: Point) -> Value:
        assert self.body.stage.limit
        index = self.out.index(self.body.placed(self.body.limit_index, point))
        return self.out.binary("icmp slt", index, self.body.value(self.body.stage.limit.bound, point))

    def turns(self, loop: AxisName) -> Value | None:
        """How many turns the limit leaves to a loop, if it shortens that one."""
        if loop != self.shortened or not (limit := self.body.stage.limit):
            return None
        out, point = self.out, Point({loop: ZERO})
        first, bound = out.index(self.body.placed(self.body.limit_index, point)), self.body.value(limit.bound, point)
        # The difference is right as an unsigned number, even if it has overflowed.
        room = out.binary("sub", out.intrinsic("smax", bound, first), first)
        return out.intrinsic("umin", room, self.body.extents[loop])

    def masked(self, point: Point, with_term: Value, without_term: Value) -> Value:
        return self.out.select(self._counts(point), with_term, without_term) if self.masks_terms else with_term

    @contextmanager
    def unless_skipped(self, points: Sequence[Point], accumulators: Carried) -> Iterator[None]:
        """A point beyond the limit keeps its accumulator as it was. If all are beyond it, no term is computed."""
        if not self.masks_cells:
            yield
            return
        counts, before = [self._counts(point) for point in points], list(accumulators)
        with self.out.when(any_lane(self.out, counts), accumulators):
            yield
        accumulators[:] = list(map(self.out.select, counts, accumulators, before))


class SpanSkipper:
    """A span only permits skipping, so one that does not suit these loops is ignored."""

    def __init__(self, body: CpuBody) -> None:
        self.body, self.out, span = body, body.out, body.stage.span
        self.ends = (span.first, span.end) if span else ()
        self.index = span.index.substitute(body.local) if span else ZERO
        names = self.index.names()
        of_terms, rises = names & {*body.reduced}, all((self.index.stride(name) or 0) > 0 for name in names)
        self.skips_tiles = bool(span) and rises and not of_terms
        is_shared = rises and names.isdisjoint((ROW, COLUMN)) and len(of_terms) == 1
        self.shortened = next((name for name in of_terms if is_shared and self.index.stride(name) == 1), None)

    def _widest(self, points: Sequence[Point]) -> list[Value]:
        """The least first and the greatest end of these points' spans."""
        found = []
        for number, function in zip(self.ends, ("smin", "smax"), strict=True):
            each = dict.fromkeys(self.body.value(number, point) for point in points)
            value = reduce(partial(self.out.intrinsic, function), each)
            name = f"llvm.vector.reduce.{function}.{mangled(value.dtype, value.lanes)}"
            found.append(self.out.call(name, [value], value.dtype, 1) if value.lanes > 1 else value)
        return found

    def unless_skipped(self, points: Sequence[Point], accumulators: Carried) -> AbstractContextManager[None]:
        """A tile is skipped if none of its cells is needed."""
        if not self.skips_tiles:
            return nullcontext()
        out, (first, end), corner = self.out, self._widest(points), points[-1].at
        least = out.index(self.index.substitute(points[0].at))
        most = out.index(self.index.substitute({**corner, COLUMN: corner[COLUMN] + points[-1].filled - 1}))
        meets = out.binary("and", out.binary("icmp sge", most, first), out.binary("icmp slt", least, end))
        return out.when(meets, accumulators)

    def blocks(self, points: Sequence[Point], size: int, accumulators: Carried) -> Iterator[Block]:
        """Writes a loop over those whole blocks of the shortened axis that the span touches, and then the rest."""
        assert self.shortened
        out, (count, rest) = self.out, divmod(self.body.extents[self.shortened], size)
        origin = out.index(self.index.substitute({**points[0].at, self.shortened: ZERO}))
        first, end = (out.binary("sub", out.intrinsic("smax", value, origin), origin) for value in self._widest(points))
        first, end = (out.intrinsic("umin", value, count * size) for value in (first, end))
        first, end = out.binary("udiv", first, size), out.binary("udiv", out.binary("add", end, size - 1), size)
        for counter in out.loop(count, accumulators, out.binary("sub", end, first)):
            out.axes[name := out.fresh("block")] = out.binary("add", first, out.index(counter))
            yield Block(axis(name, count) * size, size)
        if rest:
            yield Block(ZERO + count * size, rest)
