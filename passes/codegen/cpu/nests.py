"""The one nest generator for CPUs: loops around a register tile, for any stage.

A matmul `c[m, n] = relu(sum(a[m, k] * b[k, n]))`, with a register tile of 6 rows by 2 vectors of 8 lanes, becomes

    for each block of 6 rows, and each block of 16 columns:                    tiles
        acc[0..5][0..1] = 0
        for k:                                                                 micro_kernel
            acc[i][j] = fma(a[m + i, k], b[k, n + 8 * j ...], acc[i][j])       12 times, unrolled
        c[m + i, n + 8 * j ...] = relu(acc[i][j])                              epilogue

Nothing here knows that it is a matmul. `BodyEmitter.value` computes a step once for all the points that share it, so
the 12 multiply-adds get 6 broadcasts of `a` and 2 vector loads of `b`. A convolution, a pooling and a map differ only
in what their points share. An edge is a smaller tile and a short vector. Along a free size, the code has tiles of a few
heights to pick among, and masks its last vector.

A Python `for` over `Emitter.loop` or `Emitter.blocks` writes a loop. Any other `for` unrolls one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, product
from math import prod

from ocannlc.formats.ir.affine import Dot, Groups, Scatter, inputs
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis
from ocannlc.formats.ir.indexing.layout import row_major
from ocannlc.formats.ir.indexing.symbolic import is_free, smallest, typical
from ocannlc.formats.ir.scheduled import aligned, lanes_of
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.codegen.common.body import COLUMN, LANE, ROW, Block, Point
from ocannlc.passes.codegen.common.jobs import Job, task_length
from ocannlc.passes.codegen.common.values import Value, fma, where
from ocannlc.passes.codegen.cpu import products
from ocannlc.passes.codegen.cpu.access import Buffer, Parked, across_lanes, first_lanes
from ocannlc.passes.codegen.cpu.accumulating import Accumulator
from ocannlc.passes.codegen.cpu.body import CpuBody
from ocannlc.passes.codegen.cpu.emitter import Carried
from ocannlc.passes.codegen.cpu.functions import CpuEmitter
from ocannlc.passes.codegen.cpu.margins import clear_margins, clear_padding
from ocannlc.passes.codegen.cpu.prefetching import Prefetcher
from ocannlc.passes.codegen.cpu.shuffling import folded_lanes
from ocannlc.passes.codegen.cpu.skipping import BorderSkipper, HiddenSkipper, LimitSkipper, SpanSkipper, store_all
from ocannlc.passes.codegen.cpu.turning import store_turned
from ocannlc.passes.common.reductions import MAX_CHAIN
from ocannlc.passes.common.stages import is_costly
from ocannlc.passes.common.windows import Slide, slide_of, windowed_axes

# How many vectors' epilogues or costly terms are interleaved, to hide their latencies.
_INTERLEAVED = 4

Counters = dict[AxisName, Index]
"""The counter of each loop that is open."""


def nest_module(name: str, job: Job, cpu: Cpu) -> str:
    """A function of the slots' addresses, the task's place and lengths on the grid, and the free sizes."""
    body = CpuBody(CpuEmitter(cpu, lanes_of(job.stage, cpu)), job)
    clear_margins(body)
    if job.stage.type.cells:
        clear_padding(body)
    if job.stage.type.cells and job.stage.scatters:
        _Nest(body).scatter()
    elif job.stage.type.cells:
        _Nest(body).outer_loops()
    pointer = "ptr" if job.in_place else "ptr noalias"
    parameters = [f"{pointer} %{slot}" for slot, _ in job.slots] + [f"i64 %g{n}" for n in range(len(job.grid))]
    parameters += [f"i64 {task_length(n)}" for n, (extent, _) in enumerate(job.grid) if is_free(extent)]
    parameters += [f"i64 %free{n}" for n in range(len(job.symbols))]
    return body.out.module(name, parameters)


def _inner_axes(body: CpuBody) -> list[AxisName]:
    """The axes outside the register tile that loop within the outer one of its own two loops."""
    if body.horizontal:
        # They go on along the rows in memory, as the chunks of a sum do, so each row is read as one stream.
        rows = [(read.address, abs(read.address.stride(ROW) or 0)) for read in body.reads.values()]
        rows = [(address, apart) for address, apart in rows if address.stride(COLUMN) and not is_free(apart)]
        steps = ((name, abs(address.stride(name) or 0), apart) for name in body.outer for address, apart in rows)
        return list(dict.fromkeys(name for name, step, apart in steps if not is_free(step) and 0 < step < apart))
    # A window slides along them, while a panel of columns is still in the cache.
    windowed = windowed_axes(body.stage)
    return [name for name in body.outer if name in windowed and not body.tiling.rows_outside]


class _Nest:
    """The methods run from the outermost loops to the innermost."""

    def __init__(self, body: CpuBody) -> None:
        self.body, self.out, self.tiling, self.extents = body, body.out, body.tiling, body.extents
        self.tile_width = self.tiling.vectors * self.out.lanes
        self.limit, self.span, self.prefetcher = LimitSkipper(body), SpanSkipper(body), Prefetcher(body)
        self.hidden, self.borders = HiddenSkipper(body), BorderSkipper(body)
        self.accumulator = Accumulator(body) if body.job.accumulates else None
        self.inner = _inner_axes(body)
        self.has_costly_terms = any(is_costly(body.steps[number]) for number in body.stage.term_steps)
        # The step that says which cells of a conditional stage are needed.
        self.condition = inputs(body.steps[-1])[0] if self.tiling.conditional else None

    def outer_loops(self) -> None:
        names = [name for name in self.body.outer if name not in self.inner]
        # A condition is tested as far out as it can be, so that one test skips many register tiles.
        tested = [] if self.condition is None else self.body.varies[self.condition]
        is_hoisted = set(tested) <= set(names)
        depth = max((names.index(name) + 1 for name in tested if is_hoisted), default=0)
        for outermost in self.loops(names[:depth], {}):
            with self.if_needed([Point(outermost)]) if is_hoisted else nullcontext():
                for at in self.loops(names[depth:], outermost):
                    self.tiles(at)

    def tiles(self, at: Counters) -> None:
        row_blocks = partial(self.out.blocks, self.extents[ROW], self.tiling.rows, by_halves=True)
        column_blocks = partial(self.out.vectors, self.extents[COLUMN], self.tile_width)
        if self.accumulator:
            cells = (self.points(at, r, c) for r in self.out.blocks(self.extents[ROW], 1) for c in column_blocks())
            self.accumulator.begin(at, chain.from_iterable(cells))
        if self.body.horizontal:
            for rows in row_blocks():
                for place in self.loops(self.inner, at):
                    self.horizontal_tile(place, rows)
        elif self.tiling.rows_outside:
            for rows in row_blocks():
                for columns in column_blocks():
                    self.register_tile(at, rows, columns)
        else:
            for columns in column_blocks():
                for window in self.loops(self.inner, at):
                    for rows in row_blocks():
                        self.register_tile(window, rows, columns)

    def register_tile(self, at: Counters, rows: Block, columns: Block) -> None:
        points = self.points(at, rows, columns)
        if self.accumulator:
            with self.accumulator.unless_skipped(points):
                self.prefetcher.epilogue_cells(points)
                self.accumulator.add(points, self.micro_kernel(points))
            return
        with self.hidden.unless_skipped(points), self.if_needed(points):
            if not self.body.stage.reduce:
                self.prefetcher.next_tile(points)
                self.prefetcher.next_task(points)
                self.epilogue(self.without_turned(points, rows))
                return
            self.prefetcher.epilogue_cells(points)
            totals = self.micro_kernel(points)
            if self.tiling.rolled and rows.length > 1:
                self.rolled_epilogue(at, rows, columns, totals)
                return
            points = [replace(point, total=total) for point, total in zip(points, totals, strict=True)]
            self.epilogue(self.without_turned(points, rows))

    def without_turned(self, points: list[Point], rows: Block) -> list[Point]:
        """Stores the vectors whose memory runs down the tile's rows, and gives the others."""
        body, vectors = self.body, len(points) // rows.length
        result = partial(body.value, len(body.steps) - 1)
        turned = [store_turned(body.result, body.written, points[first::vectors], result) for first in range(vectors)]
        return [point for number, point in enumerate(points) if not turned[number % vectors]]

    def micro_kernel(self, points: list[Point]) -> list[Value]:
        """The reduction at each point, with its accumulator in a register throughout."""
        accumulators, start = self.neutrals(points), dict.fromkeys(self.body.reduced, ZERO)
        if isinstance(dot := self.body.reduce, Dot) and dot.groups:
            return self.sum_of_groups(points, dot.groups, start)
        with (
            self.limit.unless_skipped(points, accumulators),
            self.span.unless_skipped(points, accumulators),
            self.borders.unless_skipped(None, points, start, accumulators),
        ):
            self.add_terms(points, self.body.term_loops, start, accumulators)
        return accumulators

    def sum_of_groups(self, points: list[Point], groups: Groups, start: Counters) -> list[Value]:
        """The registers hold one group's integer sums, and the totals wait on the stack."""
        body, out, outer = self.body, self.out, self.body.stage.group_axes
        totals = [Parked(out, zero) for zero in self.neutrals(points)]
        for at in self.loops(outer, start):
            group = [point.but(at) for point in points]
            sums = [out.splat(body.value(groups.start, p), total.lanes) for p, total in zip(group, totals, strict=True)]
            self.add_terms(points, [name for name in body.term_loops if name not in outer], at, sums)
            for point, total, whole in zip(group, totals, sums, strict=True):
                total.store(fma(whole.convert(DType.F32), body.value(groups.scale, point), total.load()))
        return [total.load() for total in totals]

    def add_terms(self, points: list[Point], names: list[AxisName], start: Counters, accumulators: Carried) -> None:
        """Writes the loops along these reduced axes. Those within a word are unrolled, so that shifts are constants."""
        unrolled = self.body.stage.word_axes
        places = product(*(range(self.extents[name]) for name in unrolled))
        parts = [{name: ZERO + n for name, n in zip(unrolled, place, strict=True)} for place in places]
        # Arm broadcasts from registers, and LLVM would fill those with the numbers of all the rows at once.
        between_barriers = 2 * self.tiling.vectors if self.out.cpu.architecture == "aarch64" else len(points)
        slide = slide_of(self.body.stage, self.tiling.across, self.tiling.down)
        for terms in self.turns(points, [name for name in names if name not in unrolled], start, accumulators):
            if slide and slide.tap == names[-1] and len(terms) == slide.taps:
                self.add_window(slide, points, terms, accumulators)
                continue
            for at, part in product(terms, parts):
                for number, point in enumerate(self.with_terms_interleaved([p.but(at | part) for p in points])):
                    accumulators[number] = self.accumulate(accumulators[number], point)
                    if (number + 1) % between_barriers == 0 or number + 1 == len(points):
                        self.out.barrier(accumulators)
                # A window's next term reads what another row has just read. To keep that would spill a full tile.
                if self.tiling.rows > 1 and not unrolled:
                    self.out.forget_loads()

    def add_window(self, slide: Slide, points: list[Point], taps: list[Counters], accumulators: Carried) -> None:
        """Loads each vector of the data once, for every row that reads it. The weights wait in registers."""
        assert points[0].tile_rows
        vectors = len(points) // points[0].tile_rows.length
        readers = defaultdict[tuple[int, int], list[tuple[int, Counters]]](list)
        for number, (tap, at) in product(range(len(points)), enumerate(taps)):
            row, vector = divmod(number, vectors)
            readers[vector, slide.place(row, tap)].append((number, at))
        for place in sorted(readers):
            for number, at in readers[place]:
                accumulators[number] = self.accumulate(accumulators[number], points[number].but(at))
            self.out.barrier(accumulators[number] for number, _ in readers[place])

    def turns(
        self, points: list[Point], names: list[AxisName], start: Counters, accumulators: Carried
    ) -> Iterator[list[Counters]]:
        """Writes the loops of terms, and yields the terms that one turn of the innermost takes."""
        if not names:
            yield [start]
            return
        *outer, innermost = names
        for at in self.term_loops(outer, points, start, accumulators, self.extents[innermost]):
            for terms in self.term_blocks(innermost, points, accumulators):
                self.prefetcher.operands(points[0], at | {innermost: terms.start}, innermost, terms.length)
                yield [at | {innermost: terms.start + term} for term in range(terms.length)]

    def term_loops(
        self, names: Sequence[AxisName], points: list[Point], at: Counters, accumulators: Carried, innermost: int
    ) -> Iterator[Counters]:
        """Writes the loops around a reduction's innermost one. If a long sum is whole, these too go in runs."""
        if not names:
            yield at
            return
        (name, *inner), out = names, self.out
        is_long = is_free(*(extents := self.body.reduce.extents)) or prod(extents) > MAX_CHAIN
        if self.tiling.run and is_long and self.limit.shortened not in names:
            terms = max(typical(innermost * prod(self.extents[other] for other in inner)), 1)
            runs = self.runs(self.extents[name], max(self.tiling.run // terms, 1), 1, accumulators)
            counters: Iterable[Index] = (run.start + n for run in runs for n in out.loop(run.length, accumulators))
        else:
            counters = out.loop(self.extents[name], accumulators, self.limit.turns(name))
        for place in (at | {name: counter} for counter in counters):
            with self.borders.unless_skipped(name, points, place, accumulators):
                yield from self.term_loops(inner, points, place, accumulators, innermost)

    def term_blocks(self, name: AxisName, points: list[Point], accumulators: Carried) -> Iterator[Block]:
        """Writes the innermost loop, and yields the terms that one turn of it takes."""
        out, extent, unroll = self.out, self.extents[name], self.tiling.unroll
        if (most := self.limit.turns(name)) is not None:
            yield from (Block(term, 1) for term in out.loop(extent, accumulators, most))
            return
        needed = self.span.terms(points) if name == self.span.shortened else Block(ZERO, extent)
        for run in self.runs(needed.length, self.tiling.run, unroll, accumulators):
            for terms in out.blocks(run.length, unroll, accumulators):
                yield Block(needed.start + run.start + terms.start, terms.length)

    def runs(self, extent: int, most: int, step: int, accumulators: Carried) -> Iterator[Block]:
        """Each run of terms is summed from zero, and then added to the earlier ones, which loses fewer digits."""
        out = self.out
        if not most or (not is_free(extent) and extent <= most):
            yield Block(ZERO, extent)
            return

        def of_free_extent(length: int) -> Iterator[Block]:
            for run in out.loop(-(-extent // length)):
                left = out.constant(DType.I64, extent) - out.index(run * length)
                yield Block(run * length, out.as_size(left.min(length), 1, length))

        if is_free(extent):
            runs = of_free_extent(aligned(most, step))
        else:
            count = -(-extent // most)
            runs = out.blocks(extent, aligned(-(-extent // count), step))
        # The earlier runs' sums wait in memory. Left to choose, LLVM may spill the accumulators in their place.
        earlier = [Parked(out, total) for total in accumulators]
        for run in runs:
            accumulators[:] = [out.splat(self.body.neutral(), total.lanes) for total in earlier]
            yield run
            for total, more in zip(earlier, accumulators, strict=True):
                total.store(self.body.combine(total.load(), more))
        accumulators[:] = [total.load() for total in earlier]

    def with_terms_interleaved(self, points: Sequence[Point]) -> Iterator[Point]:
        """Yields each point. Terms that are long chains, such as powers, are first computed for a few at a time."""
        body = self.body
        for start in range(0, len(points), _INTERLEAVED):
            some = points[start : start + _INTERLEAVED]
            if self.has_costly_terms:
                self.out.interleave(partial(body.value, term, point) for point in some for term in body.reduce.operands)
            yield from some

    def accumulate(self, accumulator: Value, point: Point) -> Value:
        reduce = self.body.reduce
        factors = [self.body.value(operand, point) for operand in reduce.operands]
        if isinstance(reduce, Dot):
            more = products.multiply_add(self.out, self.body.stage, factors[0], factors[1], accumulator)
        else:
            more = self.body.combine(accumulator, factors[0])
        return self.limit.masked(point, more, accumulator)

    def epilogue(self, points: Sequence[Point]) -> None:
        """The steps after the reduction, or all of them if there is none, and the stores."""
        for start in range(0, len(points), _INTERLEAVED):
            store_all(self.body, points[start : start + _INTERLEAVED])

    def rolled_epilogue(self, at: Counters, rows: Block, columns: Block, totals: list[Value]) -> None:
        """The totals pass through the stack to a loop over the rows, so that a long epilogue is written only once."""
        out, dtype, vectors = self.out, self.body.reduce.dtype, len(totals) // rows.length
        cells, lane = len(totals) * out.lanes, axis(LANE, out.lanes)
        spilled = Buffer(out, out.stack_slot(dtype, cells), dtype, cells)
        for number, total in enumerate(totals):
            spilled.store((lane if total.lanes > 1 else ZERO) + number * out.lanes, total, total.lanes)
        for some in out.blocks(rows.length, max(_INTERLEAVED // vectors, 1)):
            points = []
            for number, point in enumerate(self.points(at, Block(rows.start + some.start, some.length), columns)):
                address = (some.start * vectors + number) * out.lanes + (lane if point.filled > 1 else ZERO)
                points.append(replace(point, total=spilled.load(address, None, out.lanes), tile_rows=None))
            self.epilogue(points)

    def horizontal_tile(self, at: Counters, rows: Block) -> None:
        """A tile whose lanes run along the reduction. Each row's are folded in halves at the end."""
        out, body, vectors = self.out, self.body, self.tiling.vectors
        cells = [Point(at | {ROW: rows.start + row}) for row in range(rows.length)]
        neutral, length = body.neutral(), self.extents[COLUMN]
        is_short = not is_free(length) and length < out.lanes
        if is_short and body.reduce.reduction == "sum" and neutral.dtype is DType.F32:
            # LLVM would zero the last lanes with `vexpand`, which waits for its own last result.
            neutral = out.hidden_constant(DType.F32, 0.0)
        accumulators = [out.splat(neutral, out.lanes)] * (rows.length * vectors)
        with self.limit.unless_skipped([cell for cell in cells for _ in range(vectors)], accumulators):
            turns = -(-self.extents[COLUMN] // self.tile_width)
            for here in self.term_loops(body.reduced, cells, at, accumulators, turns):
                for first, terms in self.term_vectors([cell.but(here) for cell in cells], accumulators):
                    used = -(-terms.length // out.lanes)
                    points = [replace(point, tile_rows=None) for point in self.points(here, rows, terms)]
                    for number, point in enumerate(self.with_terms_interleaved(points)):
                        slot, filled = number // used * vectors + first + number % used, point.filled
                        more = self.accumulate(accumulators[slot], point)
                        real = first_lanes(out, filled) if filled > 1 else out.axes[LANE].equals(0)
                        real = real if point.tail is None else point.tail
                        accumulators[slot] = more if real is None else where(real, more, accumulators[slot])
        totals = [body.folded(accumulators[row * vectors : (row + 1) * vectors]) for row in range(rows.length)]
        for cell, total in zip(cells, folded_lanes(out, totals, body.combine), strict=True):
            body.store(replace(cell, total=total))

    def term_vectors(self, cells: list[Point], accumulators: Carried) -> Iterator[tuple[int, Block]]:
        """Writes the loop along a horizontal tile's terms. It yields those of one turn, and their first accumulator."""
        out, width = self.out, self.tile_width
        needed = self.span.terms(cells) if self.span.shortened == COLUMN else Block(ZERO, self.extents[COLUMN])
        if not is_free(needed.length):
            yield from ((0, terms) for terms in out.blocks(needed.length, width, accumulators))
            return
        for part in self.runs(needed.length, self.tiling.run * width, width, accumulators):
            run = Block(needed.start + part.start, part.length)
            for counter in out.loop(run.length // width, accumulators):
                yield 0, Block(run.start + counter * width, width)
            start, left = out.end_of_blocks(run.length, width)
            for vector in range(self.tiling.vectors):
                with out.when(left > (skipped := vector * out.lanes), accumulators):
                    yield vector, Block(run.start + start + skipped, out.lanes, out.lanes_below(left - skipped))

    def scatter(self) -> None:
        """Copies the task's part of the base, and then brings each term to its row, in order."""
        out, body, scatter = self.out, self.body, self.body.reduce
        assert isinstance(scatter, Scatter)

        def row_points(names: Sequence[AxisName]) -> Iterator[Point]:
            for at in self.loops(names, {}):
                for columns in out.vectors(self.extents[COLUMN], self.tile_width):
                    yield from self.points(at, Block(ZERO, 1), columns)

        whole, row = body.job.result, RESULT.axis(0)
        height, first = self.extents[row], body.local[row].substitute({row: ZERO})
        is_one_piece = not body.job.grid or (body.job.bound == (0,) and whole.layout == row_major(len(whole.shape)))
        base, is_dense = body.reads.get(scatter.onto), whole.cells == prod(whole.shape) and not whole.tiled
        lies_alike = base and not base.guards and base.address == body.written
        if not body.job.sparse and is_one_piece and is_dense and lies_alike:
            # Short rows would each take a vector.
            width = prod(whole.shape[1:])
            for cells in out.vectors(height * width if body.job.grid else whole.cells, out.lanes):
                address = first * width + cells.start + axis(LANE, cells.length)
                copied = body.buffers[body.loads[scatter.onto].tensor].load(address, cells.tail, cells.length)
                body.result.store(address, copied, cells.length, cells.tail)
        elif not body.job.sparse:
            for point in row_points(body.outer):
                address = body.placed(body.written, point)
                body.result.store(address, body.value(scatter.onto, point), point.filled, point.tail)
        # The check of the indices fails a call that has no row to write to, but it may run later.
        for _ in out.loop(smallest(body.stage.shape[0], 1)):
            for at in self.loops([*(name for name in body.outer if name != row), *body.reduced], {}):
                for columns in out.vectors(self.extents[COLUMN], self.tile_width):
                    points = self.points(at, Block(ZERO, 1), columns)
                    with self._if_own_row(points[0], first):
                        for point in points:
                            address = body.placed(body.written.substitute({row: body.scatter_row - first}), point)
                            total = self.accumulate(body.result.load(address, point.tail, point.filled), point)
                            body.result.store(address, total, point.filled, point.tail)

    def _if_own_row(self, point: Point, first: Index) -> AbstractContextManager[None]:
        """Tasks that share out a scatter's rows each look at every term."""
        if 0 not in self.body.job.bound:
            return nullcontext()
        row = self.body.placed(self.body.scatter_row, point) - first
        return self.out.when(self.body.within(row, self.extents[RESULT.axis(0)]))

    def loops(self, names: Sequence[AxisName], at: Counters, carried: Carried | None = None) -> Iterator[Counters]:
        """Writes a loop along each axis, one within the other."""
        if not names:
            yield at
            return
        for counter in self.out.loop(self.extents[names[0]], carried, self.limit.turns(names[0])):
            yield from self.loops(names[1:], at | {names[0]: counter}, carried)

    def points(self, at: Counters, rows: Block, columns: Block) -> list[Point]:
        """The vectors of a register tile, row by row."""
        vectors = [(n, min(self.out.lanes, columns.length - n)) for n in range(0, columns.length, self.out.lanes)]
        return [
            Point(at | {ROW: rows.start + row, COLUMN: columns.start + n}, None, filled, rows, columns.tail)
            for row in range(rows.length)
            for n, filled in vectors
        ]

    def neutrals(self, points: Sequence[Point]) -> list[Value]:
        return [self.out.splat(self.body.neutral(), self.out.lanes if point.filled > 1 else 1) for point in points]

    def if_needed(self, points: Sequence[Point]) -> AbstractContextManager[None]:
        """Skips a part of a conditional stage if its condition is false at all these points."""
        if self.condition is None:
            return nullcontext()
        tests = dict.fromkeys(self.body.value(self.condition, point) for point in points)
        return self.out.when(across_lanes(self.out, "or", list(tests)))
