"""The code of a product whose operands pass through shared memory: a pipeline of buffers around a tile of sums.

With several buffers, a turn waits for its own, starts to fill the one that the turn before has read, and then computes.
So it needs one barrier, and its loads are in flight during its arithmetic.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import gcd, prod

from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis
from ocannlc.passes.codegen.common.body import COLUMN, ROW, Point
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.access import Buffer
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.fragments import GroupTile, Run, WarpTile, tile_for
from ocannlc.passes.codegen.gpu.staging import Staged, operands_in
from ocannlc.passes.common.staging import Operand, lag_of, limits_terms

_MOST_UNROLLED = 16
# The cells whose epilogues load together, before any of them stores.
_STORED_TOGETHER = 32


class _ThreadTile:
    """A thread's register tile, with no matrix instruction. Its vectors lie a row of threads apart."""

    def __init__(self, body: GpuBody, blocking: Blocking, operands: Sequence[Operand]) -> None:
        out, tiling, across, down = body.out, body.tiling, blocking.across, blocking.down
        self.body, self.out, self.depth = body, out, blocking.depth
        # Where a chunk holds terms, neighbouring threads take neighbouring lines, which lie in other banks.
        sizes = zip(operands, (gcd(tiling.rows, 4), blocking.width), strict=True)
        height, self.width = (1 if operand.tile.terms_inner else size for operand, size in sizes)
        self.together = max(operand.width if operand.tile.terms_inner else 1 for operand in operands)
        x, y, width = out.thread % across, out.clamped(out.thread // across, down), self.width
        self.rows = [(y + n // height * down) * height + n % height for n in range(tiling.rows)]
        self.columns = [(x + n // width * across) * width + n % width for n in range(tiling.vectors * blocking.width)]
        self.sums = [[out.variable(body.neutral()) for _ in self.columns] for _ in self.rows]

    def _add(self, operands: Sequence[Staged], buffers: Sequence[Buffer], terms: Sequence[Index]) -> None:
        def by_term(staged: Staged, buffer: Buffer, places: Sequence[Index]) -> Iterable[Sequence[Value]]:
            if staged.tile.terms_inner:
                return zip(*(buffer.load([staged.address(x, term) for term in terms]) for x in places), strict=True)
            return (buffer.load([staged.address(x, term) for x in places]) for term in terms)

        for a, b in zip(*map(by_term, operands, buffers, (self.rows, self.columns)), strict=True):
            for first, sums in zip(a, self.sums, strict=True):
                for second, total in zip(b, sums, strict=True):
                    self.out.line(f"{total} = {self.body.accumulated(total, first, second)};")

    def accumulate(self, operands: Sequence[Staged], buffers: Sequence[Buffer], left: str) -> None:
        """It stops at the last of the terms that are `left`, because adding a zero could change the sign of one."""
        out, depth, together = self.out, self.depth, self.together
        unroll = min(depth, _MOST_UNROLLED) // together
        with out.when(left and f"{left} >= {depth}"), out.loop(depth // together, unroll=unroll) as group:
            self._add(operands, buffers, [group * together + term for term in range(together)])
        if left:
            with out.scope("else"), out.loop(depth, left, unroll=1) as term:
                self._add(operands, buffers, [term])

    def runs(self) -> Iterator[Run]:
        for row, sums in zip(self.rows, self.sums, strict=True):
            for first in range(0, len(sums), self.width):
                yield Run(row, self.columns[first], sums[first : first + self.width])


class StagedProduct:
    """`counts` has the number of a block's tiles along each axis, and `write` writes the code for one tile."""

    def __init__(self, body: GpuBody, blocking: Blocking, riders: Sequence[GpuBody]) -> None:
        self.body, self.out, self.blocking, self.riders, job = body, body.out, blocking, riders, body.job
        self.operands, self.terms = operands_in(body, blocking), prod(body.reduce.extents)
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

    def _pipeline(self, at: Mapping[AxisName, Index], tile: _ThreadTile | WarpTile) -> None:
        out, depth, buffers = self.out, self.blocking.depth, self.blocking.buffers
        operands = [Staged(self.body, side, x, self.blocking) for side, x in enumerate(self.operands)]
        needed, turns, lag = self._needed(at), -(-self.terms // depth), lag_of(self.blocking)
        ahead = buffers - 1 - lag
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
            if isinstance(tile, GroupTile):
                ptx.publish_shared(out)
            out.barrier()

        def settle(pending: int) -> None:
            if isinstance(tile, WarpTile):
                tile.settle(pending)

        def compute(turn: Index, buffer: Index) -> None:
            filled = [staged.buffer(buffer) for staged in operands]
            if isinstance(tile, WarpTile):
                # The terms beyond the last are zeros, which it adds.
                tile.accumulate(operands, filled)
            else:
                is_ragged = needed.terms or self.terms % depth
                tile.accumulate(operands, filled, out.index(needed - turn * depth) if is_ragged else "")

        for early in range(ahead):
            fill(ZERO + early, ZERO + early)
        most = out.index((needed + (depth - 1)) // depth) if needed.terms else ""
        free, full = (out.variable(out.constant(DType.I32, first)) for first in (ahead, 0))
        with out.loop(turns, most, unroll=1) as turn:
            if not ahead:
                fill(turn, ZERO)
                wait(0)
                compute(turn, ZERO)
                settle(0)
                out.barrier()
                return
            to_fill, to_sum = (axis(out.now(DType.I32, each.text).text, buffers) for each in (free, full))
            for counter in (free, full):
                # The buffers go round by counting, which is cheaper than a remainder.
                out.line(f"{counter} = {counter} == {buffers - 1} ? 0 : {counter} + 1;")
            stores = load(turn + ahead, to_fill)
            wait(ahead - 1)
            if isinstance(tile, GroupTile):
                # The copies are issued while it runs in the background.
                compute(turn, to_sum)
                copy(turn + ahead, to_fill)
            else:
                copy(turn + ahead, to_fill)
                compute(turn, to_sum)
            for store in stores:
                store()
            settle(lag)
        if lag:
            settle(0)

    def _cells(self, at: Mapping[AxisName, Index], run: Run) -> Iterator[tuple[Point, list[Guard]]]:
        """Each with the guards under which the result has it."""
        out, body, rows, columns = self.out, self.body, self.body.extents[ROW], self.body.extents[COLUMN]
        row, column, width = at[ROW] + run.row, at[COLUMN] + run.column, gcd(len(run.accumulators), columns)
        for number, total in enumerate(run.accumulators):
            group = (column + number // width * width) // width
            start = out.clamped(group, columns // width) * width
            point = Point({**at, ROW: out.clamped(row, rows), COLUMN: start + number % width})
            if not limits_terms(body.stage) and (counts := body.counts(point)):
                total = out.now(total.dtype, f"{counts} ? {total} : {body.neutral()}")
            yield Point(point.at, total), [(row, rows), (group, columns // width)]

    def _compute_riders(self, points: Sequence[Point]) -> None:
        """Each takes the earlier stages from registers."""
        made = [self.body]
        for rider in self.riders:
            for (number, load), source in product(rider.loads.items(), made):
                if rider.buffers[load.tensor].pointer == source.result.pointer:
                    held = source.values(len(source.steps) - 1, points)
                    self.out.known.update(zip((rider.key(number, point) for point in points), held, strict=True))
            rider.values(len(rider.steps) - 1, points)
            made.append(rider)

    def write(self, tile_numbers: dict[AxisName, Index]) -> None:
        out, blocking, unit = self.out, self.blocking, self.blocking.unit
        at = {name: number * self.sizes.get(name, 1) for name, number in tile_numbers.items()}
        tile = tile_for(self.body, blocking, unit) if unit else _ThreadTile(self.body, blocking, self.operands)
        self._pipeline(at, tile)
        cells = (cell for run in tile.runs() for cell in self._cells(at, run))
        while together := list(islice(cells, _STORED_TOGETHER)):
            if not self.body.job.in_place:
                # Every point exists, so the loads need not wait in turn behind the guards.
                self.body.values(len(self.body.steps) - 1, [point for point, _ in together])
            self._compute_riders([point for point, _ in together])
            for points in out.runs_within(together):
                for body in (self.body, *self.riders):
                    body.store(points)
