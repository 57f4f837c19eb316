"""The one nest generator for CPUs: loops around a register tile, for any stage.

A product, a convolution, a pooling and a plain map differ only in which values their rows and
vectors share. Sizes are static, so an edge is a smaller tile and a short vector, never a scalar loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ocannlc.formats.ir.affine import Apply, Dot, Scatter, inputs
from ocannlc.formats.ir.axes import LOOKUP, RESULT, AxisName
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import ACCUMULATE, neutral
from ocannlc.formats.ir.index import ZERO, Index, axis
from ocannlc.formats.ir.scheduled import lanes_of
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.codegen.cpu import functions, products
from ocannlc.passes.codegen.cpu.access import Buffer, any_lane, first_lanes
from ocannlc.passes.codegen.cpu.body import COLUMN, ROW, Evaluator, Point
from ocannlc.passes.codegen.cpu.emitter import LANE, Carried, Emitter, Value, constant, scalar_type
from ocannlc.passes.codegen.cpu.jobs import Job
from ocannlc.passes.codegen.cpu.limits import Limiter
from ocannlc.passes.codegen.cpu.margins import clear_margins
from ocannlc.passes.codegen.cpu.prefetching import Prefetcher
from ocannlc.passes.codegen.cpu.spans import Spanner

_SIDE_BY_SIDE = 4


class _Nest:
    def __init__(self, job: Job, cpu: Cpu) -> None:
        self.stage, self.tiling, self.reduce = job.stage, job.tiling, job.stage.reduce
        self.e = Emitter(cpu, lanes_of(job.stage, cpu))
        self.values = Evaluator(self.e, job)
        self.extents = self.values.extents
        order = [RESULT.axis(number) for number in job.slots[-1][1].layout.axes]
        self.outer = [name for name in order if name in self.extents]
        self.reduced = [name for name, extent in self.extents.items() if name.is_reduced]
        self.horizontal = any(name.is_reduced for name in self.tiling.across)
        # Each step of these reads most of a window again, so within a panel that is still in the first-level cache.
        windows = [index.names() for load in job.stage.loads for index in load.index if len(index.names()) > 1]
        slid = {name for names in windows if not names.isdisjoint(self.reduced) for name in names}
        self.sliding = [] if self.tiling.rows_outside or self.horizontal else [n for n in self.outer if n in slid]
        self.limit = Limiter(self.values, self.stage.limit, self.reduced, self.horizontal)
        self.span = Spanner(self.values, self.stage.span, self.reduced)
        term = self.stage.body[self.reduce.operands[0]] if self.reduce and self.reduce.reduction == "max" else None
        self.is_largest_size = isinstance(term, Apply) and term.function == "abs" and term.dtype.is_float
        self.condition = inputs(self.stage.body[-1])[0] if self.tiling.conditional else 0
        self.fetch = Prefetcher(self.values, job, self.reduced)

    def blocks(
        self, extent: int, size: int, carried: Carried, body: Callable[[Index, int, Carried], Carried]
    ) -> Carried:
        """Calls `body(start, length, carried)` in a loop over the whole blocks, and then for the rest."""
        count, rest = divmod(extent, size)
        carried = self.e.loop(count, carried, lambda counter, held: body(counter * size, size, held))
        return body(ZERO + count * size, rest, carried) if rest else carried

    def each_block(self, extent: int, size: int, body: Callable[[Index, int], None]) -> None:
        def carrying_nothing(start: Index, length: int, held: Carried) -> Carried:
            body(start, length)
            return held

        self.blocks(extent, size, [], carrying_nothing)

    def over(
        self,
        names: Sequence[AxisName],
        at: dict[AxisName, Index],
        carried: Carried,
        body: Callable[[dict[AxisName, Index], Carried], Carried],
    ) -> Carried:
        if not names:
            return body(at, carried)
        name, inner = names[0], names[1:]
        most = self.limit.turns(name)
        return self.e.loop(
            self.extents[name], carried, lambda n, held: self.over(inner, at | {name: n}, held, body), most
        )

    def points(self, at: dict[AxisName, Index], row: Index, height: int, column: Index, width: int) -> list[Point]:
        lanes = self.e.lanes
        return [
            Point(at | {ROW: row + down, COLUMN: column + across}, min(lanes, width - across), (row, height))
            for down in range(height)
            for across in range(0, width, lanes)
        ]

    def accumulate(self, total: Value, point: Point) -> Value:
        assert self.reduce is not None
        factors = [self.values.value(operand, point) for operand in self.reduce.operands]
        if isinstance(self.reduce, Dot):
            more = products.multiply_add(self.e, self.reduce.arithmetic, factors[0], factors[1], total)
        else:
            more = self.combine(total, *factors)
        return self.limit.of_term(point, more, total)

    def combine(self, first: Value, second: Value) -> Value:
        assert self.reduce is not None
        if first.dtype is DType.F16 and self.reduce.reduction == "sum":
            return products.add_halves(self.e, first, second)
        if self.is_largest_size:
            return functions.larger_size(self.e, first, second)
        return functions.apply(self.e, ACCUMULATE[self.reduce.reduction], [first, second], first.dtype)

    def start(self, lanes: int) -> Value:
        assert self.reduce is not None
        return self.e.splat(constant(self.reduce.dtype, neutral(self.reduce.reduction, self.reduce.dtype)), lanes)

    def totals(self, points: list[Point]) -> Carried:
        """The reduction at each point, with the accumulators in registers throughout."""
        *outer, last = [name for name in self.reduced if self.extents[name] > 1] or self.reduced[:1]

        def innermost(at: dict[AxisName, Index], carried: Carried) -> Carried:
            def steps(start: Index, count: int, held: Carried) -> Carried:
                self.fetch.ahead(points[0], at | {last: start}, last, count)
                for step in range(count):
                    here = at | {last: start + step}
                    held = [self.accumulate(total, point.but(here)) for total, point in zip(held, points, strict=True)]
                return held

            if most := self.limit.turns(last):
                return self.e.loop(self.extents[last], carried, lambda start, held: steps(start, 1, held), most)
            extent, unroll = self.extents[last], self.tiling.unroll
            if last == self.span.shortened:
                carried = self.span.blocks(points, unroll, carried, lambda start, held: steps(start, unroll, held))
                return steps(ZERO + extent - extent % unroll, extent % unroll, carried)
            if not 0 < self.tiling.run < extent:
                return self.blocks(extent, unroll, carried, steps)

            def run(first: Index, length: int, held: Carried) -> Carried:
                parts = self.blocks(length, unroll, starts, lambda start, *rest: steps(first + start, *rest))
                return list(map(self.combine, held, parts))

            runs = -(-extent // self.tiling.run)
            return self.blocks(extent, -(-extent // (runs * unroll)) * unroll, carried, run)

        starts = [self.start(self.e.lanes if point.filled > 1 else 1) for point in points]
        whole = partial(self.over, outer, dict.fromkeys(self.reduced, ZERO), starts, innermost)
        return self.limit.of_cells(points, starts, partial(self.span.unless_skipped, points, starts, whole))

    def store(self, points: Sequence[Point]) -> None:
        for start in range(0, len(points), _SIDE_BY_SIDE):
            self.e.side_by_side(partial(self.values.store, point) for point in points[start : start + _SIDE_BY_SIDE])

    def if_needed(self, points: Sequence[Point], compute: Callable[[], object]) -> Carried:
        """Computes a part of a conditional stage, unless its condition is false at all these points."""
        e, tests = self.e, dict.fromkeys(self.values.value(self.condition, point) for point in points)

        def once(_: Index, carried: Carried) -> Carried:
            compute()
            return carried

        return e.loop(1, [], once, e.convert("zext", any_lane(e, list(tests)), DType.I64))

    def tile(self, at: dict[AxisName, Index], row: Index, height: int, column: Index, width: int) -> None:
        compute = partial(self.computed_tile, at, row, height, column, width)
        if self.tiling.conditional:
            self.if_needed(self.points(at, row, height, column, width), compute)
        else:
            compute()

    def computed_tile(self, at: dict[AxisName, Index], row: Index, height: int, column: Index, width: int) -> None:
        e, points = self.e, self.points(at, row, height, column, width)
        if not self.reduce:
            self.store(points)
            return
        self.fetch.cells(points)
        totals = self.totals(points)
        if not self.tiling.rolled or height == 1:
            self.store([replace(point, total=total) for point, total in zip(points, totals, strict=True)])
            return
        vectors, lane = len(points) // height, axis(LANE, e.lanes)
        spill = Buffer(e.stack_slot(scalar_type(self.reduce.dtype), len(points) * e.lanes), self.reduce.dtype)
        for number, total in enumerate(totals):
            spill.store(e, (lane if total.lanes > 1 else ZERO) + number * e.lanes, total, total.lanes)

        def finish_rows(down: Index, count: int) -> None:
            finished = []
            for number, point in enumerate(self.points(at, row + down, count, column, width)):
                place = (down * vectors + number) * e.lanes + (lane if point.filled > 1 else ZERO)
                finished.append(replace(point, block=None, total=spill.load(e, place, None, e.lanes)))
            self.store(finished)

        self.each_block(height, max(_SIDE_BY_SIDE // vectors, 1), finish_rows)

    def horizontal_tile(self, at: dict[AxisName, Index], row: Index, height: int) -> None:
        """Rows whose lanes run along the reduction, and are folded in halves at the end."""
        e, vectors = self.e, self.tiling.vectors

        def along(where: dict[AxisName, Index], carried: Carried) -> Carried:
            def step(column: Index, width: int, held: Carried) -> Carried:
                held, used = list(held), -(-width // e.lanes)
                for number, point in enumerate(self.points(where, row, height, column, width)):
                    slot = number // used * vectors + number % used
                    total = self.accumulate(held[slot], replace(point, block=None))
                    real = first_lanes(e, point.filled) if point.filled > 1 else e.binary("icmp eq", e.axes[LANE], 0)
                    held[slot] = total if real is None else e.select(real, total, held[slot])
                return held

            return self.blocks(self.extents[COLUMN], vectors * e.lanes, carried, step)

        starts = [self.start(e.lanes)] * (height * vectors)
        rows = [Point(at | {ROW: row + down}) for down in range(height) for _ in range(vectors)]
        totals = self.limit.of_cells(rows, starts, lambda: self.over(self.reduced, at, starts, along))
        for down in range(height):
            parts = totals[down * vectors : (down + 1) * vectors]
            while len(parts) > 1:
                parts = list(map(self.combine, parts[: len(parts) // 2], parts[len(parts) // 2 :]))
            (total,) = parts
            while (half := total.lanes // 2) > 0:
                total = self.combine(*(e.shuffle(total, total, range(n, n + half)) for n in (0, half)))
            self.values.store(Point(at | {ROW: row + down}, total=total))

    def scatter(self, *, sparse: bool) -> None:
        """Starts the task's part of the result, and then brings each term to its row, in order."""
        e, values, reduce = self.e, self.values, self.reduce
        assert isinstance(reduce, Scatter)

        def along_row(action: Callable[[Point], None]) -> Callable[[dict[AxisName, Index], Carried], Carried]:
            def row(at: dict[AxisName, Index], carried: Carried) -> Carried:
                def vectors(column: Index, width: int) -> None:
                    for point in self.points(at, ZERO, 1, column, width):
                        action(point)

                self.each_block(self.extents[COLUMN], self.tiling.vectors * e.lanes, vectors)
                return carried

            return row

        def start(point: Point) -> None:
            values.result.store(e, values.placed(values.written, point), values.value(reduce.onto, point), point.filled)

        def add(point: Point) -> None:
            chosen = values.written.substitute({RESULT.axis(0): axis(LOOKUP.axis(reduce.into), self.stage.shape[0])})
            address, filled = values.placed(chosen, point), point.filled
            values.result.store(
                e, address, self.accumulate(values.result.load(e, address, None, filled), point), filled
            )

        if not sparse:
            self.over(self.outer, {}, [], along_row(start))
        self.over([*(name for name in self.outer if name != RESULT.axis(0)), *self.reduced], {}, [], along_row(add))

    def tiles(self, at: dict[AxisName, Index], carried: Carried) -> Carried:
        rows, columns = (
            (self.extents[ROW], self.tiling.rows),
            (self.extents[COLUMN], self.tiling.vectors * self.e.lanes),
        )
        each = self.each_block
        if self.horizontal:
            each(*rows, lambda row, height: self.horizontal_tile(at, row, height))
        elif self.tiling.rows_outside:
            each(*rows, lambda row, height: each(*columns, lambda col, width: self.tile(at, row, height, col, width)))
        else:

            def panel(column: Index, width: int) -> None:
                def strip(where: dict[AxisName, Index], held: Carried) -> Carried:
                    each(*rows, lambda row, height: self.tile(where, row, height, column, width))
                    return held

                self.over(self.sliding, at, [], strip)

            each(*columns, panel)
        return carried

    def cells(self) -> None:
        loops = [name for name in self.outer if name not in self.sliding]
        tested = self.values.varies[self.condition]
        if not self.tiling.conditional or not set(tested) <= set(loops):
            self.over(loops, {}, [], self.tiles)
            return
        # The condition is tested as far out as it can be, so that one test skips many register tiles.
        depth = max((loops.index(name) + 1 for name in tested), default=0)

        def inner_loops(at: dict[AxisName, Index], _: Carried) -> Carried:
            return self.if_needed([Point(at)], partial(self.over, loops[depth:], at, [], self.tiles))

        self.over(loops[:depth], {}, [], inner_loops)


def nest_module(name: str, job: Job, cpu: Cpu) -> str:
    """A function of the slots' addresses, and then the task's place along each axis of the grid."""
    nest = _Nest(job, cpu)
    clear_margins(nest.values, job)
    if job.stage.type.cells and job.stage.scatters:
        nest.scatter(sparse=job.sparse)
    elif job.stage.type.cells:
        nest.cells()
    pointer = "ptr" if job.in_place else "ptr noalias"
    parameters = [f"{pointer} %{slot}" for slot, _ in job.slots] + [f"i64 %g{n}" for n in range(len(job.grid))]
    return nest.e.module(name, parameters)
