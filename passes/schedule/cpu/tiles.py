"""The lowest level of the search: a nest's register tile and loop order, and what the nest then costs.

A register tile is `rows` by `vectors` accumulators. For each term, a matmul's micro-kernel loads one number for each
row and one vector for each column, and does a multiply-add for each accumulator. So a larger tile loads less for the
same arithmetic, until the registers run out. The cheapest also hides the multiply-add's latency, and divides its task.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ocannlc.formats.ir.affine import VIRTUAL_LANES, Stage, Within
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.memo import remembered
from ocannlc.formats.targets.machine import CACHE_LINE_BYTES
from ocannlc.passes.common.stages import is_costly
from ocannlc.passes.schedule.cpu.orientation import Orientation
from ocannlc.passes.schedule.cpu.tile_sets import Registers, Share, Tile, TileSet, count_fitting
from ocannlc.passes.schedule.model import MOST_VECTORS, CpuModel
from ocannlc.passes.schedule.search.branch_and_bound import Found, Refuted, Strategy, Tally, cached_method

_ROWS, _COLUMNS = 1, 2
# The vectors of one row are unrolled up to so many operations: in a reduction's loop, and in an elementwise stage.
_MOST_LOOP_OPERATIONS, _MOST_MAP_OPERATIONS = 32, 160
# Nor has an elementwise tile more vectors in all its rows. They would spill, and take longer to compile.
_MOST_MAP_VECTORS = 8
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


@remembered
def _mix(cells: int, unit: int, extent: int, size: int) -> Mix:
    """In such units, for a task of so many cells that has `size` of an axis's `extent`."""
    short = size / extent, -(-(cells // size * (extent % size)) // unit)
    return (extent // size * size / extent, -(-cells // unit)), short


@remembered
def _pieces(mix: Mix, size: int) -> Mix:
    """Cuts each length into whole tiles of this size and a shorter edge."""
    cut = ((share * count, length) for share, n in mix for count, length in ((n // size, size), (1, n % size)))
    return tuple([(count, length) for count, length in cut if count and length])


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
        # Whether tiles read an operand again, so that it matters which of their loops is outside.
        self._restreams = bool(self.reduce and orientation.down and not orientation.horizontal)
        runs = [name for name in looped if name.is_result], orientation.down, orientation.across
        # The outer cells, the rows and the columns; and for each axis of the result, which of the three it is part of.
        self._counts = [prod(extents[name] for name in run) for run in runs]
        self._runs = {name.number: n for n, run in enumerate(runs) for name in run if name.is_result}
        self.whole = self.box((), ())
        self.choices = self._choices()
        if not self.choices.legal:
            raise Refuted(self.choices.refuted[0][1])
        # More rows only share more.
        self.floor = min(map(self.ideal, self.choices.tallest))

    def count_fitting(self, axes: Shape, grids: Sequence[Shape]) -> int:
        """The tiles that fit a task, summed over tasks of these sizes."""
        if len(self.choices.legal) == 1:
            return len(grids)
        counts, along = self._counts.copy(), [list[int]() for _ in self._counts]
        for number, axis in enumerate(axes):
            if axis < len(self.stage.shape):
                counts[self._runs[axis]] //= self.stage.shape[axis]
                along[self._runs[axis]].append(number)
        rows, columns = (Share(counts[run], tuple(along[run])) for run in (_ROWS, _COLUMNS))
        return count_fitting(self.choices, rows, columns, self.orientation.lanes, grids)

    def box(self, axes: Shape, sizes: Shape) -> TaskExtent:
        """The part of the nest's cells that a task has, if tasks have these sizes along these axes."""
        if axes and axes[-1] not in range(len(self.stage.shape)):
            return self.box(axes[:-1], sizes[:-1])
        counts, lanes, ragged = self._counts.copy(), self.orientation.lanes, [(1, 1)] * len(self._counts)
        for axis, size in zip(axes, sizes, strict=True):
            run, extent = self._runs[axis], self.stage.shape[axis]
            counts[run] = counts[run] // extent * size
            if extent % size:
                ragged[run] = extent, size
        outer, rows, columns = counts
        mixes = _mix(rows, 1, *ragged[_ROWS]), _mix(columns, lanes, *ragged[_COLUMNS])
        return TaskExtent(outer, rows, -(-columns // lanes), *mixes)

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

    def _widths(self, demanded: tuple[int, str] | None) -> list[int]:
        """The numbers of vectors that a tile may have, the largest first."""
        orientation = self.orientation
        if demanded:
            return [demanded[0]]
        if self.reduce:
            most = _MOST_HORIZONTAL_OPERATIONS if orientation.horizontal else _MOST_LOOP_OPERATIONS
            unrolled = most // max(int(orientation.inner_loop.operations.on_tile()), 1)
        else:
            rows = orientation.cases or 1
            unrolled = _MOST_MAP_OPERATIONS // max(int(orientation.epilogue.operations.on_tile(rows)), 1)
            unrolled = min(unrolled, _MOST_MAP_VECTORS // rows)
        counts = range(max(min(self.whole.vectors, MOST_VECTORS, unrolled), 1), 0, -1)
        # Vectors that run along a reduction are folded in halves.
        return [count for count in counts if count.bit_count() == 1 or not orientation.horizontal]

    def _choices(self) -> TileSet:
        orientation, whole, demanded = self.orientation, self.whole, self._demanded_vectors()
        orders: tuple[bool, ...] = (True,)
        if orientation.cases:
            heights = range(orientation.cases, orientation.cases + 1)
            shapes = [(vectors, heights) for vectors in self._widths(demanded)]
        elif orientation.transposes or self.stage.scatters:
            square = max(min(orientation.lanes, whole.rows), 1)
            vectors = 1 if orientation.transposes else max(min(whole.vectors, MOST_VECTORS), 1)
            shapes = [(vectors, range(square, square + 1))]
        else:
            orders = (False, True) if self._restreams and orientation.inner_loop.loads.per_vector else orders
            shapes = [(n, range(1, max(min(self._most_rows(n), whole.rows), 1) + 1)) for n in self._widths(demanded)]
        registers = Registers(self.model.target.registers, *self._other_registers()) if self.reduce else None
        return TileSet(tuple(shapes), orders, demanded, orientation.height, registers, whole.vectors)

    def _other_registers(self) -> tuple[int, int]:
        """Beside the accumulators and the operand's vectors: how many registers each vector needs, and the tile."""
        work, cpu = self.orientation.inner_loop.operations.on_tile(), self.model.target
        # For the broadcast number, the product if there is no fused multiply-add, and whatever a term computes first.
        spare = (1 if cpu.has_fma else 2) + (4 if work > 2 else 1 if work > 1 else 0)
        # On Arm, LLVM loads the next rows' numbers early.
        spare = max(spare, 3) if cpu.architecture == "aarch64" else spare
        return self.orientation.decoding_registers or (0, spare)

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
        # The rows share their halvings, so each further one adds a single step.
        halvings = max(self.orientation.lanes.bit_length() - 1, 1)
        return self._epilogue_cycles(rows, 1) + self.model.machine.fold_cycles * (1 + (rows - 1) / halvings)

    def ideal(self, tile: Tile) -> float:
        """The whole stage, as if the tile divided it evenly and every operand stayed in the cache."""
        box = self.whole
        rows, vectors = max(min(tile.rows, box.rows), 1), max(min(tile.vectors, box.vectors), 1)
        each_row = (self._tile_cycles(rows, vectors) * box.vectors / vectors + self._folding(rows)) / rows
        return box.outer * box.rows * each_row

    def _overhead(self, tile: Tile, box: TaskExtent) -> float:
        """Entering the nest, and what the loop order pays to fetch an operand again from beyond the cache."""
        machine, cpu = self.model.machine, self.model.machine.cpu
        if not (self.reduce and self._restreams):
            return machine.nest_cycles
        columns_bytes = box.vectors * self._terms * cpu.vector_bytes
        if tile.rows_outside:
            size, times = columns_bytes, -(-box.rows // tile.rows)
        else:
            size, times = box.rows * self._terms * self.reduce.dtype.size, -(-box.vectors // tile.vectors)
        again = 0.0
        if times > 1 and 2 * size > cpu.l2_bytes:
            spilled = min(2 * size / cpu.l2_bytes - 1, 1)
            again = box.outer * size * (times - 1) * spilled / machine.far_bytes_per_cycle / 2
        # What stays in the first-level cache breaks a tie: all the columns if they fit, and otherwise one panel.
        fits = columns_bytes <= cpu.l1_bytes * machine.l1_share
        prefers_rows_outside = fits and not self.orientation.inner_loop.loads.per_register
        return machine.nest_cycles + again + (0 if tile.rows_outside == prefers_rows_outside else 1)

    def cycles(self, tile: Tile, box: TaskExtent) -> float:
        """One task's cycles with this tile, counting the smaller tiles at its edges."""
        total, columns = 0.0, _pieces(box.vector_mix, tile.vectors)
        for row_tiles, rows in _pieces(box.row_mix, tile.rows):
            total += row_tiles * self._row_of_tiles(rows, columns)
        return total * box.outer + self._overhead(tile, box)

    @cached_method
    def _row_of_tiles(self, rows: int, columns: Mix) -> float:
        return sum([count * self._tile_cycles(rows, vectors) for count, vectors in columns]) + self._folding(rows)

    @cached_method
    def cheapest(self, box: TaskExtent, strategy: Strategy) -> tuple[Tile, Tally]:
        tally, branches = Tally(), []

        def score(tile: Tile, ceiling: float) -> Found[Tile]:
            tally.scored += 1
            return self.cycles(tile, box), tile

        for tile in self.choices.fitting(box.rows, box.vectors):
            # A floor counts the narrow tiles at the edge, and not the short ones.
            rows = min(tile.rows, box.rows) or 1
            across = self._row_of_tiles(rows, _pieces(box.vector_mix, tile.vectors))
            branches.append((box.outer * box.rows * across / rows + self._overhead(tile, box), tile))
        found = strategy.cheapest(branches, score, tally)
        assert found is not None
        return found[1], tally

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
