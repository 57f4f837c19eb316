"""The code of a product whose operands pass through shared memory: a pipeline of buffers around a tile of sums.

With several buffers, a turn waits for its own, starts to fill the one that the turn before has read, and then computes.
So it needs one barrier, and its loads are in flight during its arithmetic.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import gcd, prod

from ocannlc.formats.ir.axes import RESULT, AxisName
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.index import ZERO, Index, axis, unflatten
from ocannlc.formats.ir.staging import (
    Part,
    as_staged,
    block_threads,
    block_tile,
    instruction_of,
    limits_terms,
    operands_of,
)
from ocannlc.passes.codegen.gpu import functions, ptx
from ocannlc.passes.codegen.gpu.access import Buffer
from ocannlc.passes.codegen.gpu.body import COLUMN, ROW, Evaluator, Point
from ocannlc.passes.codegen.gpu.fragments import Run, WarpTile
from ocannlc.passes.codegen.gpu.staging import Staged, all_of

_MOST_UNROLLED = 16


class _ThreadTile:
    """With no instruction. A thread's vectors lie a row of threads apart, and it takes the terms in order."""

    def __init__(self, values: Evaluator, blocking: Blocking) -> None:
        p, tiling, across, down, width = values.p, values.tiling, blocking.across, blocking.down, blocking.width
        self.p, self.depth, self.width = p, blocking.depth, width
        x, y, height = p.thread % across, p.clamped(p.thread // across, down), gcd(tiling.rows, 4)
        self.rows = [(y + n // height * down) * height + n % height for n in range(tiling.rows)]
        self.columns = [(x + n // width * across) * width + n % width for n in range(tiling.vectors * width)]
        self.sums = [[p.variable(values.start()) for _ in self.columns] for _ in self.rows]

    def _add(self, operands: Sequence[Staged], buffers: Sequence[Buffer], term: Index) -> None:
        a, b = (
            buffer.load(self.p, [staged.address(outer, term) for outer in places])
            for staged, buffer, places in zip(operands, buffers, (self.rows, self.columns), strict=True)
        )
        for first, sums in zip(a, self.sums, strict=True):
            for second, total in zip(b, sums, strict=True):
                self.p.line(f"{total} = {functions.multiply_add(self.p, first, second, total)};")

    def accumulate(self, operands: Sequence[Staged], buffers: Sequence[Buffer], left: str) -> None:
        """It stops at the last of the terms that are `left`, because adding a zero could change the sign of one."""
        p, depth = self.p, self.depth
        with p.when(left and f"{left} >= {depth}"), p.loop(depth, unroll=min(depth, _MOST_UNROLLED)) as term:
            self._add(operands, buffers, term)
        if left:
            with p.scope("else"), p.loop(depth, left, unroll=1) as term:
                self._add(operands, buffers, term)

    def runs(self) -> Iterator[Run]:
        for row, sums in zip(self.rows, self.sums, strict=True):
            for first in range(0, len(sums), self.width):
                yield row, self.columns[first], sums[first : first + self.width]


class _Product:
    def __init__(self, given: Evaluator, blocking: Blocking) -> None:
        job, stage = given.job, as_staged(given.stage, given.tiling, blocking)
        self.values = values = Evaluator(given.p, replace(job, stage=stage), given.buffers, given.origins)
        self.p, self.blocking, extents = values.p, blocking, stage.extents
        for bound, (extent, tile), last in zip(job.bound, job.grid, job.ragged, strict=True):
            extents[RESULT.axis(bound)] = extent % tile if last else tile
        part = Part(
            extents, {RESULT.axis(bound): origin for bound, origin in zip(job.bound, given.origins, strict=True)}
        )
        homes = {tensor: (slot.shape, slot.layout) for tensor, slot in job.slots if not slot.tiled}
        self.operands = operands_of(stage, job.tiling, blocking, part, self.p.gpu, homes)
        self.terms = prod(values.reduce.extents)
        self.sizes = dict(zip((ROW, COLUMN), block_tile(job.tiling, blocking), strict=True))
        self.counts = {name: values.extents[name] for name in values.outer}
        for name in (ROW, COLUMN) if job.tiling.rows_outside else (COLUMN, ROW):
            self.counts[name] = -(-values.extents[name] // self.sizes[name])

    def _needed(self, at: Mapping[AxisName, Index]) -> Index:
        """How many terms, from the first, a run-time limit leaves to any cell of the tile."""
        p, values, everything = self.p, self.values, ZERO + self.terms
        if not values.stage.limit:
            return everything
        index = values.stage.limit.index.substitute(values.local)
        slowest = next((name for name in values.reduced if values.extents[name] > 1), values.reduced[0])
        rises = all(
            (stride := index.stride(name)) is not None and stride >= 0 for name in (ROW, COLUMN, *values.reduced)
        )
        limit = values.limit(Point({**at, **dict.fromkeys(values.reduced, ZERO)}))
        if not rises or not limit:
            return everything
        first, bound, needed, extent = p.index(limit[0]), limit[1], str(self.terms), values.extents[slowest]
        if index.stride(slowest) == 1:
            # The difference is right as an unsigned number, even if it would overflow.
            room = p.let(DType.U64, f"(u64){bound} - (u64)(i64){first}")
            needed = f"({room} < {extent} ? {room} : {extent}) * {self.terms // extent}"
        return p.axis(f"{first} < {bound} ? {needed} : 0", self.terms + 1)

    def _pipeline(self, at: Mapping[AxisName, Index], tile: _ThreadTile | WarpTile, working: str) -> None:
        p, depth, buffers = self.p, self.blocking.depth, self.blocking.buffers
        operands = [
            Staged(self.values, side, operand, buffers, self.terms) for side, operand in enumerate(self.operands)
        ]
        needed, turns, ahead = self._needed(at), -(-self.terms // depth), buffers - 1
        copied = [staged for staged in operands if staged.operand.is_async]

        def load(turn: Index, buffer: Index) -> list[Callable[[], None]]:
            """Even beyond the last turn: under a condition, compilers would move the loads down to their stores."""
            loaded = (staged for staged in operands if staged not in copied and turn.bounds()[0] < turns)
            return [store for staged in loaded for store in staged.load(at, p.clamped(turn, turns) * depth, buffer)]

        def copy(turn: Index, buffer: Index) -> None:
            if not copied:
                return
            if (wanted := p.within([(needed - turn * depth - 1, self.terms)])) != "false":
                with p.when(wanted):
                    for staged in copied:
                        staged.copy(at, p.clamped(turn, turns) * depth, buffer)
            # Even if it is empty, so that the groups can be counted.
            ptx.commit_copies(p)

        def fill(turn: Index, buffer: Index) -> None:
            copy(turn, buffer)
            for store in load(turn, buffer):
                store()

        def wait(pending: int) -> None:
            if copied:
                ptx.wait_for_copies(p, pending)
            p.barrier()

        def compute(turn: Index, buffer: Index) -> None:
            left = p.index(needed - turn * depth) if needed.terms or self.terms % depth else ""
            with p.when(working):
                tile.accumulate(operands, [staged.buffer(buffer) for staged in operands], left)

        for early in range(ahead):
            fill(ZERO + early, ZERO + early)
        most = p.index((needed + (depth - 1)) // depth) if needed.terms else ""
        last = p.variable(p.constant(DType.I32, ahead))
        with p.loop(turns, most, unroll=1) as turn:
            if not ahead:
                fill(turn, ZERO)
                wait(0)
                compute(turn, ZERO)
                p.barrier()
                return
            # The buffers go round by counting, which is cheaper than a remainder.
            free = axis(p.now(DType.I32, last.text).text, buffers)
            p.line(f"{last} = {last} == {ahead} ? 0 : {last} + 1;")
            stores = load(turn + ahead, free)
            wait(ahead - 1)
            copy(turn + ahead, free)
            compute(turn, axis(last.text, buffers))
            for store in stores:
                store()

    def _store(self, at: Mapping[AxisName, Index], run: Run, working: str) -> None:
        p, values, rows, columns = self.p, self.values, self.values.extents[ROW], self.values.extents[COLUMN]
        row, column, sums = at[ROW] + run[0], at[COLUMN] + run[1], run[2]
        width = gcd(len(sums), columns)
        for first in range(0, len(sums), width):
            group = (column + first) // width
            if (exists := p.within([(row, rows), (group, columns // width)])) == "false":
                continue
            with p.when(all_of(working, exists)):
                here, start, points = {**at, ROW: p.clamped(row, rows)}, p.clamped(group, columns // width) * width, []
                for member, total in enumerate(sums[first : first + width]):
                    point = Point(here | {COLUMN: start + member})
                    if not limits_terms(values.stage) and (counts := values.counts(point)):
                        total = p.now(total.dtype, f"{counts} ? {total} : {values.start()}")
                    points.append(Point(point.at, total))
                values.store(points)

    def write(self, number: Index) -> None:
        p, blocking, unit = self.p, self.blocking, instruction_of(self.blocking)
        places = zip(self.counts, unflatten(number, list(self.counts.values())), strict=True)
        at = {name: place * self.sizes.get(name, 1) for name, place in places}
        tile = WarpTile(self.values, blocking, unit) if unit else _ThreadTile(self.values, blocking)
        # A block may have more threads than this nest has sums for. They help to fetch.
        working = p.within([(p.thread, block_threads(blocking))])
        self._pipeline(at, tile, working)
        for run in tile.runs():
            self._store(at, run, working)


def staged_product(values: Evaluator, blocking: Blocking) -> tuple[int, Callable[[Index], None]]:
    product = _Product(values, blocking)
    return prod(product.counts.values()), product.write
