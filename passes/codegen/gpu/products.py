"""The code of a product whose operands pass through shared memory: a pipeline of buffers around a tile of sums.

With several buffers, a turn waits for its own, starts to fill the one that the turn before has read, and then computes.
So it needs one barrier, and its loads are in flight during its arithmetic.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import gcd, prod

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis
from ocannlc.passes.codegen.common.body import COLUMN, ROW, Point
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.access import Buffer
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.fragments import Run, WarpTile
from ocannlc.passes.codegen.gpu.printer import all_of
from ocannlc.passes.codegen.gpu.staging import Staged
from ocannlc.passes.common.staging import Part, limits_terms, operands_of

_MOST_UNROLLED = 16


class _ThreadTile:
    """A thread's register tile, with no matrix instruction. Its vectors lie a row of threads apart."""

    def __init__(self, body: GpuBody, blocking: Blocking) -> None:
        out, tiling, across, down, width = body.out, body.tiling, blocking.across, blocking.down, blocking.width
        self.body, self.out, self.depth, self.width = body, out, blocking.depth, width
        x, y, height = out.thread % across, out.clamped(out.thread // across, down), gcd(tiling.rows, 4)
        self.rows = [(y + n // height * down) * height + n % height for n in range(tiling.rows)]
        self.columns = [(x + n // width * across) * width + n % width for n in range(tiling.vectors * width)]
        self.sums = [[out.variable(body.neutral()) for _ in self.columns] for _ in self.rows]

    def _add(self, operands: Sequence[Staged], buffers: Sequence[Buffer], term: Index) -> None:
        a, b = (
            buffer.load([staged.address(outer, term) for outer in places])
            for staged, buffer, places in zip(operands, buffers, (self.rows, self.columns), strict=True)
        )
        for first, sums in zip(a, self.sums, strict=True):
            for second, total in zip(b, sums, strict=True):
                self.out.line(f"{total} = {self.body.accumulated(total, first, second)};")

    def accumulate(self, operands: Sequence[Staged], buffers: Sequence[Buffer], left: str) -> None:
        """It stops at the last of the terms that are `left`, because adding a zero could change the sign of one."""
        out, depth = self.out, self.depth
        with out.when(left and f"{left} >= {depth}"), out.loop(depth, unroll=min(depth, _MOST_UNROLLED)) as term:
            self._add(operands, buffers, term)
        if left:
            with out.scope("else"), out.loop(depth, left, unroll=1) as term:
                self._add(operands, buffers, term)

    def runs(self) -> Iterator[Run]:
        for row, sums in zip(self.rows, self.sums, strict=True):
            for first in range(0, len(sums), self.width):
                yield Run(row, self.columns[first], sums[first : first + self.width])


class StagedProduct:
    """`counts` has the number of a block's tiles along each axis, and `write` writes the code for one tile."""

    def __init__(self, body: GpuBody, blocking: Blocking) -> None:
        self.body, self.out, self.blocking, job = body, body.out, blocking, body.job
        part = Part(job.task_extents(), dict(zip(map(RESULT.axis, job.bound), body.origins, strict=True)))
        homes = {tensor: (slot.shape, slot.layout) for tensor, slot in job.slots if not slot.tiled}
        self.operands = operands_of(job.stage, job.tiling, blocking, part, self.out.gpu, homes)
        self.terms = prod(body.reduce.extents)
        self.sizes = dict(zip((ROW, COLUMN), blocking.tile(job.tiling), strict=True))
        self.counts = body.tile_counts(self.sizes[ROW], self.sizes[COLUMN])

    def _needed(self, at: Mapping[AxisName, Index]) -> Index:
        """How many terms, from the first, a run-time limit leaves to any cell of the tile."""
        out, body, everything = self.out, self.body, ZERO + self.terms
        if not body.stage.limit:
            return everything
        index, slowest = body.limit_index, body.term_loops[0]
        if any((stride := index.stride(name)) is None or stride < 0 for name in (ROW, COLUMN, *body.reduced)):
            return everything
        start, bound = body.limit_at(Point({**at, **dict.fromkeys(body.reduced, ZERO)}))
        first, needed, extent = out.index(start), str(self.terms), body.extents[slowest]
        if index.stride(slowest) == 1:
            # The difference is right as an unsigned number, even if it would overflow.
            room = out.let(DType.U64, f"(u64){bound} - (u64)(i64){first}")
            needed = f"({room} < {extent} ? {room} : {extent}) * {self.terms // extent}"
        return out.axis(f"{first} < {bound} ? {needed} : 0", self.terms + 1)

    def _pipeline(self, at: Mapping[AxisName, Index], tile: _ThreadTile | WarpTile, working: str) -> None:
        out, depth, buffers = self.out, self.blocking.depth, self.blocking.buffers
        operands = [Staged(self.body, side, operand, buffers, self.terms) for side, operand in enumerate(self.operands)]
        needed, turns, ahead = self._needed(at), -(-self.terms // depth), buffers - 1
        copied = [staged for staged in operands if staged.operand.is_async]

        def load(turn: Index, buffer: Index) -> list[Callable[[], None]]:
            """It loads even beyond the last turn: under a condition, compilers would move loads down to stores."""
            loaded = (staged for staged in operands if staged not in copied and turn.bounds()[0] < turns)
            return [store for staged in loaded for store in staged.load(at, out.clamped(turn, turns) * depth, buffer)]

        def copy(turn: Index, buffer: Index) -> None:
            if not copied:
                return
            if (wanted := out.within([(needed - turn * depth - 1, self.terms)])) != "false":
                with out.when(wanted):
                    for staged in copied:
                        staged.copy(at, out.clamped(turn, turns) * depth, buffer)
            # Even an empty group is committed, so that the groups can be counted.
            ptx.commit_copies(out)

        def fill(turn: Index, buffer: Index) -> None:
            copy(turn, buffer)
            for store in load(turn, buffer):
                store()

        def wait(pending: int) -> None:
            if copied:
                ptx.wait_for_copies(out, pending)
            out.barrier()

        def compute(turn: Index, buffer: Index) -> None:
            left = out.index(needed - turn * depth) if needed.terms or self.terms % depth else ""
            with out.when(working):
                tile.accumulate(operands, [staged.buffer(buffer) for staged in operands], left)

        for early in range(ahead):
            fill(ZERO + early, ZERO + early)
        most = out.index((needed + (depth - 1)) // depth) if needed.terms else ""
        last = out.variable(out.constant(DType.I32, ahead))
        with out.loop(turns, most, unroll=1) as turn:
            if not ahead:
                fill(turn, ZERO)
                wait(0)
                compute(turn, ZERO)
                out.barrier()
                return
            # The buffers go round by counting, which is cheaper than a remainder.
            free = axis(out.now(DType.I32, last.text).text, buffers)
            out.line(f"{last} = {last} == {ahead} ? 0 : {last} + 1;")
            stores = load(turn + ahead, free)
            wait(ahead - 1)
            copy(turn + ahead, free)
            compute(turn, axis(last.text, buffers))
            for store in stores:
                store()

    def _store(self, at: Mapping[AxisName, Index], run: Run, working: str) -> None:
        out, body, rows, columns = self.out, self.body, self.body.extents[ROW], self.body.extents[COLUMN]
        row, column, sums = at[ROW] + run.row, at[COLUMN] + run.column, run.accumulators
        width = gcd(len(sums), columns)
        for first in range(0, len(sums), width):
            group = (column + first) // width
            if (exists := out.within([(row, rows), (group, columns // width)])) == "false":
                continue
            with out.when(all_of(working, exists)):
                here, points = {**at, ROW: out.clamped(row, rows)}, []
                start = out.clamped(group, columns // width) * width
                for member, total in enumerate(sums[first : first + width]):
                    point = Point(here | {COLUMN: start + member})
                    if not limits_terms(body.stage) and (counts := body.counts(point)):
                        total = out.now(total.dtype, f"{counts} ? {total} : {body.neutral()}")
                    points.append(Point(point.at, total))
                body.store(points)

    def write(self, tile_numbers: dict[AxisName, Index]) -> None:
        out, blocking, unit = self.out, self.blocking, self.blocking.unit
        at = {name: number * self.sizes.get(name, 1) for name, number in tile_numbers.items()}
        tile = WarpTile(self.body, blocking, unit) if unit else _ThreadTile(self.body, blocking)
        # A block may have more threads than this nest has sums for. They help to fetch.
        working = out.within([(out.thread, blocking.threads)])
        self._pipeline(at, tile, working)
        for run in tile.runs():
            self._store(at, run, working)
