"""The code of every nest that stages nothing: maps, reductions in a thread or a row of threads, and scatters.

A thread's vectors lie a whole row of threads apart, so neighbouring threads touch neighbouring memory. Beyond an edge,
a thread reduces the last row or column again and stores nothing, which keeps every test out of the inner loop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from math import prod

from ocannlc.formats.ir.affine import Scatter
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis, unflatten
from ocannlc.passes.codegen.common.body import COLUMN, ROW, Block, Point
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.folding import across_threads
from ocannlc.passes.codegen.gpu.printer import all_of
from ocannlc.passes.common.staging import takes_ballots

_BALLOTS_TOGETHER = 8

Spot = tuple[Index, Guard]
"""A row or a column that exists, and the guard under which it is really the thread's."""
Cell = tuple[Point, list[Guard]]
"""A point that exists, and the guards under which it is really the thread's."""


class PlainNest:
    """`counts` has the number of a block's tiles along each axis, and `write` writes the code for one tile."""

    def __init__(self, body: GpuBody, blocking: Blocking) -> None:
        self.body, self.out, self.blocking = body, body.out, blocking
        self.tiling, self.extents = body.tiling, body.extents
        self.thread_row, self.thread_column = self.out.thread // blocking.across, self.out.thread % blocking.across
        self.height = blocking.down * self.tiling.rows
        self.width = blocking.across * self.tiling.vectors * blocking.width
        self.counts = body.tile_counts(self.height, self.width)
        self.counts |= {ROW: self.tiling.rows} if body.stage.scatters else {}

    def rows(self, tile: Index) -> list[Spot]:
        down, extent = self.blocking.down, self.extents[ROW]
        rows = (tile * self.height + self.thread_row + first for first in range(0, min(self.height, extent), down))
        return [(self.out.clamped(row, extent), (row, extent)) for row in rows]

    def columns(self, start: Index) -> list[Spot]:
        """The thread's columns, in the order of their vectors, less the vectors that no thread has."""
        out, across, width, extent = self.out, self.blocking.across, self.blocking.width, self.extents[COLUMN]
        spots: list[Spot] = []
        for vector in range(self.tiling.vectors):
            first = start + (self.thread_column + vector * across) * width
            if first.bounds()[0] >= extent:
                break
            if extent % width:
                spots += ((out.clamped(first + lane, extent), (first + lane, extent)) for lane in range(width))
            else:
                number = out.clamped(first // width, extent // width)
                spots += ((number * width + lane, (first // width, extent // width)) for lane in range(width))
        return spots

    def accumulate(self, totals: Sequence[Value], terms: Sequence[Cell]) -> None:
        out, body, points = self.out, self.body, [point for point, _ in terms]
        operands = [body.values(operand, points) for operand in body.reduce.operands]
        for total, (point, guards), *factors in zip(totals, terms, *operands, strict=True):
            more, condition = body.accumulated(total, *factors), all_of(out.within(guards), body.counts(point))
            out.line(f"if ({condition}) {total} = {more};" if condition else f"{total} = {more};")

    def turns(self, name: AxisName, points: Sequence[Point], count: int, step: int = 1) -> str:
        """How many turns of a loop, each of `step` terms along an axis, the limit leaves to any of these points."""
        out, body, inner = self.out, self.body, self.body.limited_axes
        if not body.stage.limit or inner - {name} or body.limit_index.stride(name) not in (0, 1):
            return ""
        most = "0"
        for first, bound in dict.fromkeys(body.limit_at(point.but({name: ZERO})) for point in points):
            start = out.index(first)
            # The difference is right as an unsigned number, even if it would overflow.
            needed = f"((u64){bound} - (u64)(i64){start} - 1) / {step} + 1" if inner else str(count)
            needed = out.let(DType.U64, f"{start} < {bound} ? {needed} : 0").text
            most = out.let(DType.U64, f"{needed} > {most} ? {needed} : {most}").text
        return out.index(out.axis(f"{most} < {count} ? {most} : {count}", count + 1))

    @contextmanager
    def loops(self, names: Sequence[AxisName], points: Sequence[Point]) -> Iterator[dict[AxisName, Index]]:
        with ExitStack() as loops:
            turns = {name: self.turns(name, points, self.extents[name]) for name in names}
            yield {name: loops.enter_context(self.out.loop(self.extents[name], turns[name])) for name in names}

    def blocks(self, name: AxisName, step: int, points: Sequence[Point]) -> Iterator[Block]:
        """Writes a loop over the whole blocks of terms along an axis, and then the rest."""
        count, rest = divmod(self.extents[name], step)
        if count:
            with self.out.loop(count, self.turns(name, points, count, step)) as turn:
                yield Block(turn * step, step)
        if rest:
            yield Block(ZERO + count * step, rest)

    def micro_kernel(self, points: Sequence[Point]) -> list[Value]:
        """Each thread takes all the terms of its own cells, in order."""
        body = self.body
        totals = [self.out.variable(body.neutral()) for _ in points]
        *outer, last = body.term_loops
        points = [point.but(dict.fromkeys(body.reduced, ZERO)) for point in points]
        with self.loops(outer, points) as at:
            for terms in self.blocks(last, self.tiling.unroll, points):
                steps = [[point.but(at | {last: terms.start + n}) for point in points] for n in range(terms.length)]
                for operand in body.reduce.operands:
                    # An operand that is the same across a row is loaded as vectors of terms.
                    if COLUMN not in body.varies[operand] or self.blocking.width == 1:
                        body.values(operand, [point for run in zip(*steps, strict=True) for point in run])
                for step in steps:
                    self.accumulate(totals, [(point, []) for point in step])
        return totals

    def register_tile(self, at: dict[AxisName, Index]) -> None:
        columns = self.columns(at[COLUMN] * self.width)
        cells = [
            (Point(at | {ROW: row, COLUMN: column}), [is_row, is_column])
            for row, is_row in self.rows(at[ROW])
            for column, is_column in columns
        ]
        if self.body.stage.reduce:
            with_totals = zip(cells, self.micro_kernel([point for point, _ in cells]), strict=True)
            cells = [(Point(point.at, total), guards) for (point, guards), total in with_totals]
        for points in self.out.runs_within(cells):
            self.body.store(points)

    def shared_sums(self, at: dict[AxisName, Index]) -> None:
        """A row of threads deals each sum's terms to its lanes, and then folds them."""
        body, blocking, rows = self.body, self.blocking, self.rows(at[ROW])
        points = [Point(at | {ROW: row}) for row, _ in rows]
        lanes = [[self.out.variable(body.neutral()) for _ in range(self.width // blocking.across)] for _ in rows]
        with self.loops(body.reduced, points) as counters:
            for block in self.blocks(COLUMN, self.width, points):
                columns = self.columns(block.start)
                terms = [(point.but(counters | {COLUMN: n}), [is_term]) for point in points for n, is_term in columns]
                self.accumulate([total for own in lanes for total in own[: len(columns)]], terms)
        totals = across_threads(body, [body.folded(own) for own in lanes], blocking.across, blocking.down)
        cells = [
            (Point(point.at, total), [is_row, (self.thread_column, 1)])
            for point, (_, is_row), total in zip(points, rows, totals, strict=True)
        ]
        for real in self.out.runs_within(cells):
            body.store(real)

    def terms_in_order(self, points: Sequence[Point]) -> Iterator[list[Point]]:
        """Writes loops over all of a scatter's terms, and gives these points at each."""
        body, (*outer, last) = self.body, self.body.reduced
        assert isinstance(body.reduce, Scatter)
        with self.loops(outer, points) as counters:
            for block in self.blocks(last, self.tiling.unroll, points):
                steps = [[p.but(counters | {last: block.start + n}) for p in points] for n in range(block.length)]
                # The rows of several terms are on their way together.
                body.values(body.reduce.into, [term for terms in steps for term in terms])
                yield from steps

    def terms_by_ballot(self, point: Point, is_own: Callable[[Point], str]) -> Iterator[dict[AxisName, Index]]:
        """Each lane of a warp looks at another term's row. The warp then takes its own terms, in order."""
        out, body, warp = self.out, self.body, self.out.gpu.warp
        extents = [body.extents[name] for name in body.reduced]
        count, step = prod(extents), warp * _BALLOTS_TOGETHER

        def at(term: Index) -> dict[AxisName, Index]:
            return dict(zip(body.reduced, unflatten(out.clamped(term, count), extents), strict=True))

        with out.loop(-(-count // step), unroll=1) as turn:
            # A bit for each of a lane's terms, so that their loads are on their way together.
            terms = [turn * step + first + self.thread_column for first in range(0, min(step, count), warp)]
            tests = (all_of(out.within([(term, count)]), is_own(point.but(at(term)))) or "true" for term in terms)
            own = out.now(DType.U32, " | ".join(f"(u32)({test}) << {n}" for n, test in enumerate(tests)))
            with out.when(out.dialect.ballot.format(own)), out.loop(len(terms), unroll=1) as number:
                lanes = out.variable(out.now(DType.U32, out.dialect.ballot.format(f"{own} >> {out.index(number)} & 1")))
                with out.scope(f"for (; {lanes}; {lanes} &= {lanes} - 1)"):
                    lane = axis(out.now(DType.I32, out.dialect.lowest_bit.format(lanes)).text, warp)
                    yield at(turn * step + number * warp + lane)

    def scatter(self, at: dict[AxisName, Index]) -> None:
        """A cell belongs to one thread, which starts it and then brings it its terms in order.

        Every row of threads looks at each term's row, but only the row's owner touches memory for it.
        """
        out, body, reduce = self.out, self.body, self.body.reduce
        assert isinstance(reduce, Scatter)
        height, columns = body.stage.shape[0], self.columns(at[COLUMN] * self.width)
        owners, owner = self.height, at[ROW] * self.blocking.down + self.thread_row
        points = [Point(at | {ROW: ZERO, COLUMN: column}) for column, _ in columns]
        cells = [(point, [guard, *body.exists(point)]) for point, (_, guard) in zip(points, columns, strict=True)]

        def is_own(term: Point) -> str:
            return (
                f"{out.index(body.placed(body.scatter_row, term) % owners)} == {out.index(owner)}" if owners > 1 else ""
            )

        def add(terms: list[Point]) -> None:
            addresses = [body.placed(body.scatter_address, term) for term in terms]
            added = map(body.combine, body.result.load(addresses), body.values(reduce.term, terms))
            body.result.store(addresses, list(added))

        for real in () if body.job.sparse else out.runs_within(cells):
            with out.loop(-(-height // owners)) as turn, out.when(out.within([(row := turn * owners + owner, height)])):
                starts = [point.but({RESULT.axis(0): out.clamped(row, height)}) for point in real]
                body.result.store([body.placed(body.written, x) for x in starts], body.values(reduce.onto, starts))
        if takes_ballots(body.stage, self.tiling, self.blocking, out.gpu):
            for term in self.terms_by_ballot(points[0], is_own):
                for real in out.runs_within(cells):
                    add([point.but(term) for point in real])
            return
        for real in out.runs_within(cells):
            for terms in self.terms_in_order(real):
                for condition, run in groupby(
                    terms, key=lambda term: (body.placed(body.scatter_row, term), is_own(term))
                ):
                    together = list(run)
                    with out.when(condition[1]):
                        add(together)

    def write(self, at: dict[AxisName, Index]) -> None:
        if self.body.stage.scatters:
            self.scatter(at)
        elif self.body.horizontal:
            self.shared_sums(at)
        else:
            self.register_tile(at)
