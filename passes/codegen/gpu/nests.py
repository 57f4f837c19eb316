"""The code of every nest that stages nothing: maps, reductions in a thread or a row of threads, and scatters.

A thread's vectors lie a whole row of threads apart, so neighbouring threads touch neighbouring memory. Beyond an edge,
a thread reduces the last row or column again and stores nothing, which keeps every test out of the inner loop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from math import prod

from ocannlc.formats.ir.affine import Scatter
from ocannlc.formats.ir.axes import LOOKUP, RESULT, AxisName
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.index import ZERO, Index, axis, unflatten
from ocannlc.passes.codegen.gpu import functions
from ocannlc.passes.codegen.gpu.body import COLUMN, ROW, Evaluator, Point
from ocannlc.passes.codegen.gpu.folding import across_threads, folded
from ocannlc.passes.codegen.gpu.printer import Value

Spot = tuple[Index, Guard]
"""A row or a column that exists, and the guard under which it is really the thread's."""
Cell = tuple[Point, list[Guard]]


class _Nest:
    def __init__(self, values: Evaluator, blocking: Blocking) -> None:
        self.values, self.p, self.blocking = values, values.p, blocking
        self.tiling, self.extents, self.reduce = values.tiling, values.extents, values.stage.reduce
        self.horizontal = any(name.is_reduced for name in self.tiling.across)
        self.x, self.y = self.p.thread % blocking.across, self.p.thread // blocking.across
        self.height = blocking.down * self.tiling.rows
        self.span = blocking.across * self.tiling.vectors * blocking.width
        runs = {ROW: -(-self.extents[ROW] // self.height), COLUMN: -(-self.extents[COLUMN] // self.span)}
        order = [ROW] if self.horizontal else [ROW, COLUMN] if self.tiling.rows_outside else [COLUMN, ROW]
        outer = [name for name in values.outer if name != RESULT.axis(0) or not values.stage.scatters]
        self.counts = {name: self.extents[name] for name in outer} | {name: runs[name] for name in order}

    def rows(self, tile: Index) -> list[Spot]:
        down, extent = self.blocking.down, self.extents[ROW]
        rows = (tile * self.height + self.y + first for first in range(0, min(self.height, extent), down))
        return [(self.p.clamped(row, extent), (row, extent)) for row in rows]

    def columns(self, start: Index) -> list[Spot]:
        """In the order of their vectors, and without the vectors that no thread has."""
        p, across, width, extent = self.p, self.blocking.across, self.blocking.width, self.extents[COLUMN]
        spots: list[Spot] = []
        for vector in range(self.tiling.vectors):
            first = start + (self.x + vector * across) * width
            if first.bounds()[0] >= extent:
                break
            if extent % width:
                spots += ((p.clamped(first + lane, extent), (first + lane, extent)) for lane in range(width))
            else:
                number = p.clamped(first // width, extent // width)
                spots += ((number * width + lane, (first // width, extent // width)) for lane in range(width))
        return spots

    def each_real(self, cells: Sequence[Cell]) -> Iterator[list[Point]]:
        """Runs of cells, each inside the condition that it is the thread's."""
        tested = [(self.p.within(guards), point) for point, guards in cells]
        for condition, run in groupby(tested, key=lambda pair: pair[0]):
            if condition != "false":
                with self.p.when(condition):
                    yield [point for _, point in run]

    def accumulate(self, totals: Sequence[Value], terms: Sequence[Cell]) -> None:
        p, values, points = self.p, self.values, [point for point, _ in terms]
        operands = [values.values(operand, points) for operand in values.reduce.operands]
        for total, (point, guards), *factors in zip(totals, terms, *operands, strict=True):
            if len(factors) == 2:
                more = functions.multiply_add(p, factors[0], factors[1], total)
            else:
                more = values.combined(total, factors[0])
            condition = " && ".join(filter(None, [p.within(guards), values.counts(point)]))
            p.line(f"if ({condition}) {total} = {more};" if condition else f"{total} = {more};")

    def turns(self, name: AxisName, points: Sequence[Point], count: int, step: int = 1) -> str:
        """How many turns of a loop, each of `step` terms along an axis, the limit leaves to any of these points."""
        p, limit = self.p, self.values.stage.limit
        if not limit:
            return ""
        index = limit.index.substitute(self.values.local)
        inner = index.names() & {*self.values.reduced, *[COLUMN] * self.horizontal}
        if inner - {name} or index.stride(name) not in (0, 1):
            return ""
        most = "0"
        for first, bound in dict.fromkeys(filter(None, (self.values.limit(at.but({name: ZERO})) for at in points))):
            start = p.index(first)
            # The difference is right as an unsigned number, even if it would overflow.
            needed = f"((u64){bound} - (u64)(i64){start} - 1) / {step} + 1" if inner else str(count)
            needed = p.let(DType.U64, f"{start} < {bound} ? {needed} : 0").text
            most = p.let(DType.U64, f"{needed} > {most} ? {needed} : {most}").text
        return p.index(p.axis(f"{most} < {count} ? {most} : {count}", count + 1))

    @contextmanager
    def over(self, names: Sequence[AxisName], points: Sequence[Point]) -> Iterator[dict[AxisName, Index]]:
        with ExitStack() as loops:
            turns = {name: self.turns(name, points, self.extents[name]) for name in names}
            yield {name: loops.enter_context(self.p.loop(self.extents[name], turns[name])) for name in names}

    def in_steps(self, name: AxisName, step: int, points: Sequence[Point]) -> Iterator[tuple[Index, int]]:
        """A loop over the whole steps along an axis and then the rest, each as its start and its length."""
        count, rest = divmod(self.extents[name], step)
        if count:
            with self.p.loop(count, self.turns(name, points, count, step)) as turn:
                yield turn * step, step
        if rest:
            yield ZERO + count * step, rest

    def totals(self, points: Sequence[Point]) -> list[Value]:
        """Each thread takes all the terms of its own cells, in order."""
        values = self.values
        totals = [self.p.variable(values.start()) for _ in points]
        *outer, last = [name for name in values.reduced if self.extents[name] > 1] or values.reduced[:1]
        points = [point.but(dict.fromkeys(values.reduced, ZERO)) for point in points]
        with self.over(outer, points) as at:
            for start, length in self.in_steps(last, self.tiling.unroll, points):
                steps = [[point.but(at | {last: start + n}) for point in points] for n in range(length)]
                for operand in values.reduce.operands:
                    # An operand that is the same across a row is loaded as vectors of terms.
                    if COLUMN not in values.varies[operand] or self.blocking.width == 1:
                        values.values(operand, [point for run in zip(*steps, strict=True) for point in run])
                for step in steps:
                    self.accumulate(totals, [(point, []) for point in step])
        return totals

    def tile(self, at: dict[AxisName, Index]) -> None:
        columns = self.columns(at[COLUMN] * self.span)
        cells = [
            (Point(at | {ROW: row, COLUMN: column}), [is_row, is_column])
            for row, is_row in self.rows(at[ROW])
            for column, is_column in columns
        ]
        if self.reduce:
            with_totals = zip(cells, self.totals([point for point, _ in cells]), strict=True)
            cells = [(Point(point.at, total), guards) for (point, guards), total in with_totals]
        for points in self.each_real(cells):
            self.values.store(points)

    def shared_sums(self, at: dict[AxisName, Index]) -> None:
        """A row of threads deals each sum's terms to its lanes, and then folds them."""
        values, blocking, rows = self.values, self.blocking, self.rows(at[ROW])
        points = [Point(at | {ROW: row}) for row, _ in rows]
        lanes = [[self.p.variable(values.start()) for _ in range(self.span // blocking.across)] for _ in rows]
        with self.over(values.reduced, points) as where:
            for start, _ in self.in_steps(COLUMN, self.span, points):
                columns = self.columns(start)
                terms = [(point.but(where | {COLUMN: n}), [is_term]) for point in points for n, is_term in columns]
                self.accumulate([total for own in lanes for total in own[: len(columns)]], terms)
        totals = across_threads(values, [folded(values, own) for own in lanes], blocking.across, blocking.down)
        cells = [
            (Point(point.at, total), [is_row, (self.x, 1)])
            for point, (_, is_row), total in zip(points, rows, totals, strict=True)
        ]
        for real in self.each_real(cells):
            values.store(real)

    def scatter(self, at: dict[AxisName, Index]) -> None:
        """A cell belongs to one thread, which starts it and then brings it its terms in order."""
        p, values, reduce, down = self.p, self.values, self.values.reduce, self.blocking.down
        assert isinstance(reduce, Scatter)
        height = values.stage.shape[0]
        position = axis(LOOKUP.axis(reduce.into), height)
        chosen = values.written.substitute({RESULT.axis(0): position})
        cells = [
            (Point(at | {COLUMN: column}), [is_column]) for column, is_column in self.columns(at[COLUMN] * self.span)
        ]
        for points in self.each_real([(point, [*guards, *values.exists(point)]) for point, guards in cells]):
            if not values.job.sparse:
                with p.loop(-(-height // down)) as turn, p.when(p.within([(row := turn * down + self.y, height)])):
                    starts = [point.but({RESULT.axis(0): p.clamped(row, height)}) for point in points]
                    addresses = [values.placed(values.written, point) for point in starts]
                    values.result.store(p, addresses, values.values(reduce.onto, starts))
            with self.over(values.reduced, points) as where:
                terms = [point.but(where) for point in points]
                for row, run in groupby(terms, key=lambda term: values.placed(position, term)):
                    together = list(run)
                    with p.when(f"{p.index(row % down)} == {p.index(self.y)}" if down > 1 else ""):
                        addresses = [values.placed(chosen, term) for term in together]
                        pairs = zip(
                            values.result.load(p, addresses), values.values(reduce.operands[0], together), strict=True
                        )
                        values.result.store(p, addresses, [p.now(reduce.dtype, values.combined(*two)) for two in pairs])

    def write(self, tile: Index) -> None:
        at = dict(zip(self.counts, unflatten(tile, list(self.counts.values())), strict=True))
        (self.scatter if self.values.stage.scatters else self.shared_sums if self.horizontal else self.tile)(at)


def plain_nest(values: Evaluator, blocking: Blocking) -> tuple[int, Callable[[Index], None]]:
    nest = _Nest(values, blocking)
    return prod(nest.counts.values()), nest.write
