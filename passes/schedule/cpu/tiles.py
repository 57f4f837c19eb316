"""The lowest level of the tree: a nest's register tile and loop order, and what the nest then costs."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import VIRTUAL_LANES, Stage
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.passes.schedule.cpu.orientation import Orientation
from ocannlc.passes.schedule.search.branch_and_bound import Found, Refuted, Strategy, Tally
from ocannlc.passes.schedule.search.model import MOST_VECTORS, Model

_TILE_ENTRY = 12
_NEST_ENTRY = 40
_HORIZONTAL = 10
_MOST_ROWS = 16
_LINE_BYTES = 64
_SPARE_LOAD = 0.5
_L1_SHARE = 0.75
# Cycles for each term of a row that shares its cache set with all the others.
_ALIASING_ROW = 1.07
# Beyond this many operations, a tile's epilogue is emitted as a loop over its rows.
_ROLLED_ABOVE = 200


@frozen
class Tile:
    rows: int
    vectors: int
    rows_outside: bool = True


Mix = tuple[tuple[float, int], ...]
"""Lengths, each with how often it comes."""


class Box(NamedTuple):
    """How many outer cells, rows and vectors a task's part of a nest has.

    The last task along an axis may be shorter. The mixes spread it over the others, so that its edge is paid for.
    """

    outer: int
    rows: int
    vectors: int
    row_mix: Mix
    vector_mix: Mix


def _pieces(mix: Mix, size: int) -> list[tuple[float, int]]:
    cut = ((share * count, length) for share, n in mix for count, length in ((n // size, size), (1, n % size)))
    return [(count, length) for count, length in cut if count and length]


class Tiles:
    """The tiles of one stage, turned one way round. `floor` bounds the stage's cycles, however it is cut into tasks."""

    def __init__(self, stage: Stage, way: Orientation, model: Model) -> None:
        self.stage, self.way, self.model, self.reduce = stage, way, model, stage.reduce
        extents = stage.extents
        looped = [name for name in extents if name not in way.across + way.down]
        self._terms = prod(extents[name] for name in looped if name.is_reduced)
        self._blocks: dict[tuple[int, int], float] = {}
        self._fitting: dict[tuple[int, int], list[Tile]] = {}
        runs = [name for name in looped if name.is_result], way.down, way.across
        self._counts = [prod(extents[name] for name in run) for run in runs]
        self._runs = {name.number: n for n, run in enumerate(runs) for name in run if name.is_result}
        self.whole = self.box((), ())
        self._demanded = self._demanded_vectors()
        self.legal: list[Tile] = []
        self.refuted: list[tuple[Tile, str]] = []
        for tile in self._candidates():
            if reason := self.refusal(tile):
                self.refuted.append((tile, reason))
            else:
                self.legal.append(tile)
        if not self.legal:
            raise Refuted(self.refuted[0][1])
        self.floor = min(map(self.ideal, self.legal))

    def box(self, axes: Shape, sizes: Shape) -> Box:
        """Of a task that has these sizes along these axes."""
        counts, ragged, lanes = self._counts.copy(), {}, self.way.lanes
        for axis, size in zip(axes, sizes, strict=True):
            extent, run = self.stage.shape[axis], self._runs[axis]
            counts[run] = counts[run] // extent * size
            if extent % size:
                ragged[run] = extent, size

        def mix(run: int, unit: int) -> Mix:
            extent, size = ragged.get(run, (1, 1))
            short = size / extent, -(-(counts[run] // size * (extent % size)) // unit)
            return (extent // size * size / extent, -(-counts[run] // unit)), short

        return Box(counts[0], counts[1], -(-counts[2] // lanes), mix(1, 1), mix(2, lanes))

    def _demanded_vectors(self) -> tuple[int, str] | None:
        way = self.way
        if way.width:
            return way.width // way.lanes, f"its operand lies in panels of {way.width}"
        if way.horizontal and self.reduce and self.reduce.dtype.is_float and not self.model.reorder:
            return VIRTUAL_LANES // way.lanes, f"numerics.reorder is false, which fixes {VIRTUAL_LANES} partial sums"
        return None

    def _candidates(self) -> Iterator[Tile]:
        way, whole, reduce = self.way, self.whole, self.reduce
        if way.unrolls_cases:
            yield Tile(whole.rows, self._demanded[0] if self._demanded else 1)
            return
        if way.transposes or self.stage.scatters:
            yield Tile(
                max(min(way.lanes, whole.rows), 1), 1 if way.transposes else max(min(whole.vectors, MOST_VECTORS), 1)
            )
            return
        work = sum((way.term if reduce else way.cell).operations)
        most_rows = 1 if not reduce else 4 if way.horizontal or work > 4 else 8 if way.few_rows else 12
        if self._demanded:
            widths = [self._demanded[0]]
        else:
            most = min(whole.vectors, MOST_VECTORS, max((32 if reduce else 160) // max(int(work), 1), 1))
            widths = [count for count in range(max(most, 1), 0, -1) if count.bit_count() == 1 or not way.horizontal]
        orders = (False, True) if self._restreams() and way.term.loads[2] else (True,)
        for vectors in widths:
            for rows in range(1, max(min(most_rows, whole.rows), 1) + 1):
                yield from (Tile(rows, vectors, order) for order in orders)

    def refusal(self, tile: Tile) -> str | None:
        way, cpu = self.way, self.model.cpu
        if (demanded := self._demanded) and tile.vectors != demanded[0]:
            return f"{demanded[1]}, so a tile has {demanded[0]} vectors"
        if way.height % tile.rows:
            return f"{tile.rows} rows do not divide the panels of {way.height} rows"
        work = sum(way.term.operations)
        spare = (1 if cpu.has_fma else 2) + (4 if work > 2 else 1 if work > 1 else 0)
        needed = (tile.rows + 1) * min(tile.vectors, self.whole.vectors) + spare
        if self.reduce and tile.rows > 1 and needed > cpu.registers:
            return f"it needs {needed} vector registers, and the target has {cpu.registers}"
        return None

    def fitting(self, box: Box) -> list[Tile]:
        """Those that are no larger than a task's part, which would only cut a larger one down to one of these."""
        if (key := (min(box.rows, _MOST_ROWS), min(box.vectors, MOST_VECTORS))) not in self._fitting:
            rows = max(box.rows, min(tile.rows for tile in self.legal))
            vectors = max(box.vectors, min(tile.vectors for tile in self.legal))
            self._fitting[key] = [tile for tile in self.legal if tile.rows <= rows and tile.vectors <= vectors]
        return self._fitting[key]

    def _finish(self, rows: int, vectors: int) -> float:
        operations, loads = self.way.cell.on_tile(rows, vectors)
        slots = operations / self.model.machine.vector_ports, loads / self.model.machine.load_ports
        return max(slots) + 0.3 * min(slots) + (_TILE_ENTRY if self.reduce else 0.5)

    def _block(self, rows: int, vectors: int) -> float:
        """Cycles for one tile. For each of its vectors they never rise as it grows, which the floors rely on."""
        if (rows, vectors) not in self._blocks:
            way, machine, cycles = self.way, self.model.machine, 0.0
            if self.stage.scatters:
                each = sum(way.term.operations) + sum(way.term.loads) + 2 * way.cell.loads[3]
                cycles = vectors * (1 + self._terms * each / self.stage.shape[0])
            elif self.reduce:
                operations, loads = way.term.on_tile(rows, vectors)
                streamed = way.term.loads[2] and vectors * machine.cpu.vector_bytes / machine.l2_bytes_per_cycle
                # A load that no row or vector shares moves whole cache lines, however little of them the tile uses.
                spare = max(min(_LINE_BYTES / machine.cpu.vector_bytes, self.whole.vectors) - vectors, 0)
                loads += way.term.loads[3] * rows * spare * _SPARE_LOAD * (not way.horizontal)
                waits = machine.latency, streamed, way.aliases * rows * _ALIASING_ROW
                step = max(operations / machine.vector_ports, loads / machine.load_ports, *waits)
                cycles = self._terms * (step + 0.1 * loads + 0.1 * streamed)
            if not (way.horizontal or self.stage.scatters):
                cycles += self._finish(rows, vectors)
            self._blocks[rows, vectors] = cycles
        return self._blocks[rows, vectors]

    def _folding(self, rows: int) -> float:
        return self._finish(rows, 1) + rows * _HORIZONTAL if self.way.horizontal else 0.0

    def ideal(self, tile: Tile) -> float:
        """The whole stage, as if the tile divided it evenly and every operand stayed in the cache."""
        box = self.whole
        rows, vectors = max(min(tile.rows, box.rows), 1), max(min(tile.vectors, box.vectors), 1)
        each_row = (self._block(rows, vectors) * box.vectors / vectors + self._folding(rows)) / rows
        return box.outer * box.rows * each_row

    def _restreams(self) -> bool:
        return bool(self.reduce and self.way.down and not self.way.horizontal)

    def _overhead(self, tile: Tile, box: Box) -> float:
        """Entering the nest, and what the loop order pays to fetch an operand again from beyond the cache."""
        if not (self.reduce and self._restreams()):
            return _NEST_ENTRY
        machine = self.model.machine
        if tile.rows_outside:
            size, times = box.vectors * self._terms * machine.cpu.vector_bytes, -(-box.rows // tile.rows)
        else:
            size, times = box.rows * self._terms * self.reduce.dtype.size, -(-box.vectors // tile.vectors)
        spilled = min(max(2 * size / machine.cpu.l2_bytes - 1, 0), 1)
        again = box.outer * size * max(times - 1, 0) * spilled / machine.far_bytes_per_cycle / 2
        # What stays in the first-level cache breaks a tie: all the columns if they fit, and otherwise one panel.
        fits = box.vectors * self._terms * machine.cpu.vector_bytes <= machine.cpu.l1_bytes * _L1_SHARE
        return _NEST_ENTRY + again + (tile.rows_outside != (fits and not self.way.term.loads[3]))

    def cycles(self, tile: Tile, box: Box) -> float:
        total = 0.0
        for row_tiles, rows in _pieces(box.row_mix, tile.rows):
            across = sum(count * self._block(rows, vectors) for count, vectors in _pieces(box.vector_mix, tile.vectors))
            total += row_tiles * (across + self._folding(rows))
        return total * box.outer + self._overhead(tile, box)

    def cheapest(self, box: Box, strategy: Strategy, tally: Tally) -> Found[Tile]:
        def score(tile: Tile, ceiling: float) -> Found[Tile]:
            tally.scored += 1
            return self.cycles(tile, box), tile

        def floor(tile: Tile) -> float:
            """The narrow tiles at the edge count, and the short ones do not."""
            rows = max(min(tile.rows, box.rows), 1)
            across = sum([count * self._block(rows, vectors) for count, vectors in columns[tile.vectors]])
            return box.outer * box.rows * (across + self._folding(rows)) / rows + self._overhead(tile, box)

        tiles = self.fitting(box)
        columns = {vectors: _pieces(box.vector_mix, vectors) for vectors in {tile.vectors for tile in tiles}}
        found = strategy.cheapest([(floor(tile), tile) for tile in tiles], score, tally)
        assert found is not None
        return found

    def _unrolling(self, tile: Tile) -> int:
        stage, way, rows = self.stage, self.way, tile.rows
        name, terms = next(((n, e) for n, e in reversed(stage.extents.items()) if n.is_reduced and e > 1), ("", 1))
        # A window's next term reads what the next row has just read. Unrolled, those values would wait in registers.
        slides = any(name in (used := i.names()) and used & {*way.down} for load in stage.loads for i in load.index)
        if sum(way.term.operations) > 4 or (slides and (rows + 1) * tile.vectors + rows > self.model.cpu.registers):
            return 1
        return terms if terms < 6 else 2 if rows * tile.vectors >= 16 else 4

    def tiling(self, tile: Tile) -> Tiling:
        way, unroll, rolled = self.way, 1, False
        if self.reduce and not (way.horizontal or self.stage.scatters):
            unroll = self._unrolling(tile)
            rolled = tile.rows > 1 and way.cell.on_tile(tile.rows, tile.vectors)[0] > _ROLLED_ABOVE
        return Tiling(way.across, tile.vectors, way.down, tile.rows, tile.rows_outside, unroll, rolled)
