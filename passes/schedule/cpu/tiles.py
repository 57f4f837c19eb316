"""The lowest level of the search: a nest's register tile and loop order, and what the nest then costs.

A register tile is `rows` by `vectors` accumulators. For each term, a matmul's micro-kernel loads one number for each
row and one vector for each column, and does a multiply-add for each accumulator. So a larger tile loads less for the
same arithmetic, until the registers run out. The cheapest also hides the multiply-add's latency, and divides its task.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from ocannlc.formats.ir.affine import VIRTUAL_LANES, Stage, Within
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.targets.machine import CACHE_LINE_BYTES
from ocannlc.passes.common.stages import is_costly
from ocannlc.passes.schedule.cpu.orientation import Orientation
from ocannlc.passes.schedule.model import MOST_VECTORS, CpuModel
from ocannlc.passes.schedule.search.branch_and_bound import Found, Refuted, Strategy, Tally, cached_method

_ROWS, _COLUMNS = 1, 2
_MOST_ROWS = 16
# The vectors of one row are unrolled up to so many operations: in a reduction's loop, and in an elementwise stage.
_MOST_LOOP_OPERATIONS, _MOST_MAP_OPERATIONS = 32, 160
# A tile whose lanes run along the reduction may spend so many on its rows or on its vectors.
_MOST_HORIZONTAL_OPERATIONS = 128
# About how many terms a processor looks ahead, to overlap their chains of operations.
_OVERLAPPING_TERMS = 5
# A dot product of bf16 pairs takes so many times as long as a multiply-add to give its result.
_PAIR_LATENCY = 1.5
# A loop of so few terms is unrolled whole.
_FEW_TERMS = 5
_SLIDING_REGISTERS = 3
# Beyond this many operations, a tile's epilogue is emitted as a loop over its rows.
_ROLLED_ABOVE = 200


class Tile(NamedTuple):
    """With `rows_outside`, each tile of rows visits every column. Otherwise each panel of columns visits every row."""

    rows: int
    vectors: int
    rows_outside: bool = True


Mix = tuple[tuple[float, int], ...]
"""Pairs of how often a length comes, and that length."""


class TaskExtent(NamedTuple):
    """How many outer cells, rows and vectors a task's part of a nest has.

    The last task along an axis may be shorter. The mixes spread it over the others, so that its edge is paid for.
    """

    outer: int
    rows: int
    vectors: int
    row_mix: Mix
    vector_mix: Mix


def _pieces(mix: Mix, size: int) -> list[tuple[float, int]]:
    """Cuts each length into whole tiles of this size and a shorter edge."""
    cut = ((share * count, length) for share, n in mix for count, length in ((n // size, size), (1, n % size)))
    return [(count, length) for count, length in cut if count and length]


class RegisterTiles:
    """The tiles of one stage in one orientation. `floor` bounds the stage's cycles, however it is cut into tasks."""

    def __init__(self, stage: Stage, orientation: Orientation, model: CpuModel) -> None:
        self.stage, self.orientation, self.model, self.reduce = stage, orientation, model, stage.reduce
        extents = stage.extents
        looped = [name for name in extents if name not in orientation.across + orientation.down]
        self._terms = prod(extents[name] for name in looped if name.is_reduced)
        # The operations that start each cycle, in the inner loop and in the epilogue.
        costly = {number for number, step in enumerate(stage.body) if is_costly(step)}
        ports, slowed = model.machine.vector_ports, model.machine.vector_ports / model.machine.chain_slowdown
        self._term_ports = slowed if costly.intersection(stage.term_steps) else ports
        self._epilogue_ports = slowed if costly.difference(stage.term_steps) else ports
        self._fitting: dict[tuple[int, int], list[Tile]] = {}
        # Whether tiles read an operand again, so that it matters which of their loops is outside.
        self._restreams = bool(self.reduce and orientation.down and not orientation.horizontal)
        runs = [name for name in looped if name.is_result], orientation.down, orientation.across
        # The outer cells, the rows and the columns; and for each axis of the result, which of the three it is part of.
        self._counts = [prod(extents[name] for name in run) for run in runs]
        self._runs = {name.number: n for n, run in enumerate(runs) for name in run if name.is_result}
        self.whole = self.box((), ())
        self._demanded, self._registers = self._demanded_vectors(), self._other_registers()
        reasons = [(tile, self.refusal(tile)) for tile in self._candidates()]
        self.legal = [tile for tile, reason in reasons if not reason]
        self.refuted = [(tile, reason) for tile, reason in reasons if reason]
        if not self.legal:
            raise Refuted(self.refuted[0][1])
        # More rows only share more, and they are listed last.
        self.floor = min(map(self.ideal, {tile.vectors: tile for tile in self.legal}.values()))

    def _counts_of(self, axes: Shape, sizes: Shape) -> list[int]:
        counts = self._counts.copy()
        for axis, size in zip(axes, sizes, strict=True):
            counts[self._runs[axis]] = counts[self._runs[axis]] // self.stage.shape[axis] * size
        return counts

    def count_fitting(self, axes: Shape, grids: Sequence[Shape]) -> int:
        """The tiles that fit a task, summed over tasks of these sizes."""
        if len(self.legal) == 1:
            return len(grids)
        axes = tuple([axis for axis in axes if axis < len(self.stage.shape)])
        _, rows, columns = ([count] * len(grids) for count in self._counts_of(axes, (1,) * len(axes)))
        for axis, sizes in zip(axes, zip(*grids, strict=True), strict=False):
            rows = list(map(mul, rows, sizes)) if self._runs[axis] == _ROWS else rows
            columns = list(map(mul, columns, sizes)) if self._runs[axis] == _COLUMNS else columns
        lanes = self.orientation.lanes
        return sum([len(self._no_larger_than(r, -(-c // lanes))) for r, c in zip(rows, columns, strict=True)])

    def box(self, axes: Shape, sizes: Shape) -> TaskExtent:
        """The part of the nest's cells that a task has, if tasks have these sizes along these axes."""
        if axes and axes[-1] not in range(len(self.stage.shape)):
            return self.box(axes[:-1], sizes[:-1])
        counts, lanes, shape = self._counts_of(axes, sizes), self.orientation.lanes, self.stage.shape
        ragged = {self._runs[n]: (shape[n], size) for n, size in zip(axes, sizes, strict=True) if shape[n] % size}

        def mix(run: int, unit: int) -> Mix:
            extent, size = ragged.get(run, (1, 1))
            short = size / extent, -(-(counts[run] // size * (extent % size)) // unit)
            return (extent // size * size / extent, -(-counts[run] // unit)), short

        return TaskExtent(counts[0], counts[_ROWS], -(-counts[_COLUMNS] // lanes), mix(_ROWS, 1), mix(_COLUMNS, lanes))

    def _demanded_vectors(self) -> tuple[int, str] | None:
        """The width that a tile must have, if any, and the reason."""
        orientation = self.orientation
        if orientation.width:
            return orientation.width // orientation.lanes, f"its operand lies in panels of {orientation.width}"
        if orientation.horizontal and self.reduce and self.reduce.dtype.is_float and not self.model.reorder:
            reason = f"numerics.reorder is false, which fixes {VIRTUAL_LANES} partial sums"
            return VIRTUAL_LANES // orientation.lanes, reason
        return None

    def _work_of_term(self) -> float:
        """Its operations, except for decoding that the rows share."""
        work = self.orientation.inner_loop.operations
        return work.per_register + work.per_row if self.orientation.decoding_registers else work.on_tile()

    def _most_rows(self, vectors: int) -> int:
        if not self.reduce:
            return 1
        # Rows that are folded at the end, or that compute much for each term, need registers of their own.
        if self.orientation.horizontal:
            return min(_MOST_HORIZONTAL_OPERATIONS // (vectors * max(int(self._work_of_term()), 1)), 4)
        most = 4 if self._work_of_term() > 4 else 8 if self.orientation.few_rows else 12
        return min(most, self._most_sliding_rows(vectors)) if self.orientation.slide else most

    def _most_sliding_rows(self, vectors: int) -> int:
        """Each tap's weight takes a register, and so do the data and what shuffles it."""
        slide = self.orientation.slide
        return (self.model.target.registers - slide.taps - _SLIDING_REGISTERS) // vectors if slide else 0

    def _widths(self) -> list[int]:
        """The numbers of vectors that a tile may have, the largest first."""
        orientation = self.orientation
        if self._demanded:
            return [self._demanded[0]]
        if self.reduce:
            most = _MOST_HORIZONTAL_OPERATIONS if orientation.horizontal else _MOST_LOOP_OPERATIONS
            unrolled = most // max(int(orientation.inner_loop.operations.on_tile()), 1)
        else:
            unrolled = _MOST_MAP_OPERATIONS // max(
                int(orientation.epilogue.operations.on_tile(orientation.cases or 1)), 1
            )
        counts = range(max(min(self.whole.vectors, MOST_VECTORS, unrolled), 1), 0, -1)
        # Vectors that run along a reduction are folded in halves.
        return [count for count in counts if count.bit_count() == 1 or not orientation.horizontal]

    def _candidates(self) -> Iterator[Tile]:
        orientation, whole = self.orientation, self.whole
        square = max(min(orientation.lanes, whole.rows), 1)
        if orientation.cases:
            yield from (Tile(orientation.cases, vectors) for vectors in self._widths())
        elif orientation.transposes:
            yield Tile(square, 1)
        elif self.stage.scatters:
            yield Tile(square, max(min(whole.vectors, MOST_VECTORS), 1))
        else:
            orders = (False, True) if self._restreams and orientation.inner_loop.loads.per_vector else (True,)
            for vectors in self._widths():
                heights = range(1, max(min(self._most_rows(vectors), whole.rows), 1) + 1)
                yield from (Tile(rows, vectors, order) for rows, order in product(heights, orders))

    def _other_registers(self) -> tuple[int, int]:
        """Beside the accumulators and the operand's vectors: how many registers each vector needs, and the tile."""
        work, cpu = self.orientation.inner_loop.operations.on_tile(), self.model.target
        # For the broadcast number, the product if there is no fused multiply-add, and whatever a term computes first.
        spare = (1 if cpu.has_fma else 2) + (4 if work > 2 else 1 if work > 1 else 0)
        # On Arm, LLVM loads the next rows' numbers early.
        spare = max(spare, 3) if cpu.architecture == "aarch64" else spare
        return self.orientation.decoding_registers or (0, spare)

    def refusal(self, tile: Tile) -> str | None:
        """Why a tile is not legal. It needs an accumulator for each row and vector, and a row of operand vectors."""
        orientation, cpu = self.orientation, self.model.target
        if (demanded := self._demanded) and tile.vectors != demanded[0]:
            return f"{demanded[1]}, so a tile has {demanded[0]} vectors"
        if orientation.height % tile.rows:
            return f"{tile.rows} rows do not divide the panels of {orientation.height} rows"
        held, spare = self._registers
        needed = (tile.rows + 1 + held) * min(tile.vectors, self.whole.vectors) + spare
        if self.reduce and tile.rows > 1 and needed > cpu.registers:
            return f"it needs {needed} vector registers, and the target has {cpu.registers}"
        return None

    def fitting(self, box: TaskExtent) -> list[Tile]:
        """The legal tiles no larger than a task's part, which would only cut a larger one down to one of these."""
        return self._no_larger_than(box.rows, box.vectors)

    def _no_larger_than(self, rows: int, vectors: int) -> list[Tile]:
        if (key := (min(rows, _MOST_ROWS), min(vectors, MOST_VECTORS))) not in self._fitting:
            rows = max(rows, min(tile.rows for tile in self.legal))
            vectors = max(vectors, min(tile.vectors for tile in self.legal))
            self._fitting[key] = [tile for tile in self.legal if tile.rows <= rows and tile.vectors <= vectors]
        return self._fitting[key]

    def _epilogue_cycles(self, rows: int, vectors: int) -> float:
        work, machine = self.orientation.epilogue, self.model.machine
        arithmetic = work.operations.on_tile(rows, vectors) / self._epilogue_ports
        memory = work.loads.on_tile(rows, vectors) / machine.load_ports
        fixed = machine.tile_cycles if self.reduce else machine.map_tile_cycles
        return max(arithmetic, memory) + machine.epilogue_interference * min(arithmetic, memory) + fixed

    def _term_cycles(self, rows: int, vectors: int) -> float:
        """One turn of the micro-kernel: it is as slow as the slowest of the things that go on side by side."""
        work, machine, vector_bytes = self.orientation.inner_loop, self.model.machine, self.model.target.vector_bytes
        loads = work.loads.on_tile(rows, vectors)
        if slide := self.orientation.slide:
            loads -= self.orientation.sliding_loads * (rows - slide.distinct(rows) / slide.taps) * vectors
        if not self.orientation.horizontal:
            # A load that no row or vector shares moves whole cache lines, however little of them the tile uses.
            unused = max(min(CACHE_LINE_BYTES / vector_bytes, self.whole.vectors) - vectors, 0)
            loads += work.loads.per_register * rows * unused * machine.unused_line_loads
        arithmetic = work.operations.on_tile(rows, vectors) / self._term_ports
        streaming = vectors * vector_bytes / machine.l2_bytes_per_cycle if work.loads.per_vector else 0.0
        aliasing = rows * machine.aliasing_cycles if self.orientation.aliases else 0.0
        latency = machine.latency * (_PAIR_LATENCY if self.stage.dot and self.stage.dot.pairs else 1)
        chain = latency * max(work.operations.per_register / _OVERLAPPING_TERMS, 1)
        slowest = max(arithmetic, loads / machine.load_ports, chain, streaming, aliasing)
        return slowest + machine.load_interference * loads + machine.load_interference * streaming

    @cached_method
    def _tile_cycles(self, rows: int, vectors: int) -> float:
        """A tile's cycles. For each of its vectors they never rise as it grows, which the floors rely on."""
        orientation = self.orientation
        if self.stage.scatters:
            each = orientation.inner_loop.operations.on_tile() + orientation.inner_loop.loads.on_tile()
            each += 2 * orientation.epilogue.loads.per_register
            return vectors * (1 + self._terms * each / self.stage.shape[0])
        summing = self._terms * self._term_cycles(rows, vectors) if self.reduce else 0.0
        return summing if orientation.horizontal else summing + self._epilogue_cycles(rows, vectors)

    def _folding(self, rows: int) -> float:
        """Where the lanes run along the reduction, each row's are folded into one number before the epilogue."""
        if not self.orientation.horizontal:
            return 0.0
        return self._epilogue_cycles(rows, 1) + rows * self.model.machine.fold_cycles

    def ideal(self, tile: Tile) -> float:
        """The whole stage, as if the tile divided it evenly and every operand stayed in the cache."""
        box = self.whole
        rows, vectors = max(min(tile.rows, box.rows), 1), max(min(tile.vectors, box.vectors), 1)
        each_row = (self._tile_cycles(rows, vectors) * box.vectors / vectors + self._folding(rows)) / rows
        return box.outer * box.rows * each_row

    def _overhead(self, tile: Tile, box: TaskExtent) -> float:
        """Entering the nest, and what the loop order pays to fetch an operand again from beyond the cache."""
        machine = self.model.machine
        if not (self.reduce and self._restreams):
            return machine.nest_cycles
        if tile.rows_outside:
            size, times = box.vectors * self._terms * machine.cpu.vector_bytes, -(-box.rows // tile.rows)
        else:
            size, times = box.rows * self._terms * self.reduce.dtype.size, -(-box.vectors // tile.vectors)
        spilled = min(max(2 * size / machine.cpu.l2_bytes - 1, 0), 1)
        again = box.outer * size * max(times - 1, 0) * spilled / machine.far_bytes_per_cycle / 2
        # What stays in the first-level cache breaks a tie: all the columns if they fit, and otherwise one panel.
        fits = box.vectors * self._terms * machine.cpu.vector_bytes <= machine.cpu.l1_bytes * machine.l1_share
        prefers_rows_outside = fits and not self.orientation.inner_loop.loads.per_register
        return machine.nest_cycles + again + (0 if tile.rows_outside == prefers_rows_outside else 1)

    def cycles(self, tile: Tile, box: TaskExtent) -> float:
        """One task's cycles with this tile, counting the smaller tiles at its edges."""
        total, columns = 0.0, _pieces(box.vector_mix, tile.vectors)
        for row_tiles, rows in _pieces(box.row_mix, tile.rows):
            across = sum(count * self._tile_cycles(rows, vectors) for count, vectors in columns)
            total += row_tiles * (across + self._folding(rows))
        return total * box.outer + self._overhead(tile, box)

    def cheapest(self, box: TaskExtent, strategy: Strategy, tally: Tally) -> Found[Tile]:
        def score(tile: Tile, ceiling: float) -> Found[Tile]:
            tally.scored += 1
            return self.cycles(tile, box), tile

        def floor(tile: Tile) -> float:
            """The narrow tiles at the edge count, and the short ones do not."""
            rows = max(min(tile.rows, box.rows), 1)
            across = sum([count * self._tile_cycles(rows, vectors) for count, vectors in columns[tile.vectors]])
            return box.outer * box.rows * (across + self._folding(rows)) / rows + self._overhead(tile, box)

        tiles = self.fitting(box)
        columns = {vectors: _pieces(box.vector_mix, vectors) for vectors in {tile.vectors for tile in tiles}}
        found = strategy.cheapest([(floor(tile), tile) for tile in tiles], score, tally)
        assert found is not None
        return found

    def loops(self, tile: Tile) -> tuple[int, bool]:
        """How many terms each turn of the micro-kernel takes, and whether the epilogue is a loop over the rows."""
        stage, orientation, rows = self.stage, self.orientation, tile.rows
        if not self.reduce or orientation.horizontal or stage.scatters:
            return 1, False
        rolled = rows > 1 and orientation.epilogue.operations.on_tile(rows, tile.vectors) > _ROLLED_ABOVE
        if stage.word_axes:
            return 1, rolled
        if orientation.slide and 1 < rows <= self._most_sliding_rows(tile.vectors):
            return orientation.slide.taps, rolled
        name, terms = next(((n, e) for n, e in reversed(stage.extents.items()) if n.is_reduced and e > 1), ("", 1))
        guards = (step.index.names() for step in stage.body if isinstance(step, Within))
        if rows == 1 and terms <= _FEW_TERMS and any(name in used and len(used) > 1 for used in guards):
            # Its guards become constants, and its terms share their loads.
            return terms, rolled
        if orientation.inner_loop.operations.on_tile() > 4:
            return 1, rolled
        return terms if terms <= _FEW_TERMS else 2 if rows * tile.vectors >= 16 else 4, rolled
