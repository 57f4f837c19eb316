"""Prefetches what a register tile will soon need: the next panel, rows or matrices, and its epilogue's cells."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from math import prod

from ocannlc.formats.ir.affine import reachable
from ocannlc.formats.ir.indexing.axes import GRID, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, flatten, unflatten
from ocannlc.formats.ir.indexing.symbolic import is_free, typical
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.targets.machine import ALIASING_BYTES, CACHE_LINE_BYTES
from ocannlc.passes.codegen.common.body import COLUMN, ROW, Coordinates, Point
from ocannlc.passes.codegen.cpu.body import CpuBody
from ocannlc.passes.common.stages import is_costly

# The shortest prefetch distance, in terms. With fewer, a line would not arrive before it is needed.
_FEWEST_TERMS = 16
_AHEAD_BYTES = 512
# Memory gives one core more if it reads in several places at once.
_STREAMS = 4


class Prefetcher:
    def __init__(self, body: CpuBody) -> None:
        self.body, self.out, self.tiling = body, body.out, body.tiling
        self.terms = {name: body.extents[name] for name in body.reduced if name not in body.stage.word_axes}
        # The tensor and the address of each load whose address is known ahead.
        self.loads = {
            number: (body.loads[number].tensor, read.address)
            for number, read in body.reads.items()
            if not any(name.is_lookup for name in read.address.names())
        }

    def _is_beyond(self, tensor: Ref, cache_bytes: int) -> bool:
        slot = self.body.slots[tensor]
        return not slot.tiled and typical(prod(slot.shape)) * self.body.stage.dtype.size > 2 * cache_bytes

    def _is_worthwhile(self, tensor: Ref) -> bool:
        return self._is_beyond(tensor, self.out.cpu.l1_bytes) and typical(prod(self.terms.values())) >= _FEWEST_TERMS

    def next_tile(self, points: Sequence[Point]) -> None:
        """A map's tile goes through several rows in turns, which the processor's own prefetcher cannot follow."""
        body, rows = self.body, self.tiling.rows
        reads = dict(self.loads.values())
        for tensor, address in (*reads.items(), (body.stage.name, body.written)) if rows > 1 else ():
            if address.stride(COLUMN) == 1 and address.stride(ROW) and self._is_beyond(tensor, self.out.cpu.l2_bytes):
                is_long = typical(body.extents[COLUMN]) * body.stage.dtype.size > 2 * _AHEAD_BYTES
                name, ahead = (COLUMN, _AHEAD_BYTES // body.stage.dtype.size) if is_long else (ROW, rows)
                for point in points:
                    body.buffers[tensor].prefetch(address.substitute({**point.at, name: point.at[name] + ahead}))

    def next_task(self, points: Sequence[Point]) -> None:
        """While a costly map computes, it fetches what the next task will read in its place."""
        body, last = self.body, GRID.axis(len(self.body.job.grid) - 1) if self.body.job.grid else None
        if last is None or not any(map(is_costly, body.steps)):
            return
        fits = typical(prod(body.extents.values())) * body.stage.dtype.size <= self.out.cpu.l2_bytes // 3
        for tensor, address in dict(self.loads.values()).items() if fits else ():
            if address.stride(COLUMN) == 1 and self._is_beyond(tensor, self.out.cpu.l2_bytes):
                for point in points if (ahead := address.stride(last)) else ():
                    body.buffers[tensor].prefetch(address.substitute(point.at) + (ahead or 0))

    def epilogue_cells(self, points: Sequence[Point]) -> None:
        """Before the reduction, fetches what the epilogue reads for each cell, and where it writes."""
        body = self.body
        epilogue = reachable(body.steps, [len(body.steps) - 1], through_reduce=False)
        reads = [self.loads[n] for n in epilogue if n in self.loads and {ROW, COLUMN} <= {*body.varies[n]}]
        for tensor, address in (*reads, (body.stage.name, body.written)):
            buffer = body.buffers[tensor]
            for point in points if self._is_worthwhile(tensor) else ():
                if (point.at[COLUMN] - points[0].at[COLUMN]).offset * buffer.dtype.size % CACHE_LINE_BYTES == 0:
                    buffer.prefetch(address.substitute(point.at))

    def operands(self, corner: Point, at: Coordinates, innermost: AxisName, terms: int) -> None:
        """Fetches ahead in one turn of the micro-kernel's loop, which takes so many terms."""
        if panelled := next((load for load in self.loads.values() if load[0] == self.tiling.prefetch), None):
            self._next_panel(*panelled, corner, at, terms)
        for number in self.body.reduce.operands if terms == self.tiling.unroll else ():
            if number in self.loads and {ROW, COLUMN} & {*self.body.varies[number]} == {ROW}:
                self._next_rows(*self.loads[number], corner, at, innermost)
        for matrix in self._matrices:
            self._next_matrix(*matrix, corner, at, terms)

    @cached_property
    def _matrices(self) -> list[tuple[Ref, Index, int]]:
        """In a batch of small products: each far operand, where its next matrix starts, and how many cells that has."""
        body, found, within = self.body, [], (ROW, COLUMN, *self.body.reduced)
        loops = [*map(GRID.axis, range(len(body.job.grid))), *(name for name in body.outer if body.extents[name] != 1)]
        operands = [self.loads.get(number) for number in body.stage.dot.operands] if body.stage.dot and loops else []
        steps = [(*operand, operand[1].stride(loops[-1])) for operand in operands if operand]
        if len(steps) < 2 or not all(step for *_, step in steps) or is_free(*body.extents.values()):
            return []
        for tensor, address, step in steps:
            start = address.substitute(dict.fromkeys(within, ZERO))
            cells = prod(body.extents[name] for name in within if name in address.names())
            is_dense = not is_free(step or 0) and (address - start).bounds() == (0, cells - 1)
            is_small = cells * body.slots[tensor].dtype.size <= self.out.cpu.l2_bytes // 4
            if (
                is_dense
                and is_small
                and tensor != self.tiling.prefetch
                and self._is_beyond(tensor, self.out.cpu.l2_bytes)
            ):
                found.append((tensor, start + (step or 0), cells))
        return found

    def _next_matrix(self, tensor: Ref, start: Index, cells: int, corner: Point, at: Coordinates, terms: int) -> None:
        """Each register tile fetches its share."""
        assert corner.tile_rows
        buffer, extents = self.body.buffers[tensor], self.body.extents
        tiles = {ROW: (corner.tile_rows.start, self.tiling.rows)}
        tiles[COLUMN] = corner.at[COLUMN], self.tiling.vectors * self.out.lanes
        order = (ROW, COLUMN) if self.tiling.rows_outside else (COLUMN, ROW)
        places = [*(tiles[name][0] // tiles[name][1] for name in order), *(at[name] for name in self.terms)]
        counts = [*(-(-extents[name] // tiles[name][1]) for name in order), *self.terms.values()]
        share = -(-cells // max(prod(counts), 1))
        for offset in range(0, share * terms, CACHE_LINE_BYTES // buffer.dtype.size):
            buffer.prefetch(start.substitute(corner.at) + flatten(places, counts) * share + offset)

    def _next_panel(self, tensor: Ref, address: Index, corner: Point, at: Coordinates, terms: int) -> None:
        """Each block of rows fetches its share. If that is several lines a turn, they are of as many streams."""
        assert corner.tile_rows
        buffer, width, sizes = self.body.buffers[tensor], self.tiling.vectors * self.out.lanes, [*self.terms.values()]
        row_blocks = max(-(-typical(self.body.extents[ROW]) // self.tiling.rows), 1)
        share, term = -(-width // row_blocks), flatten([at[name] for name in self.terms], sizes)
        start = self._following(address.substitute(dict.fromkeys(self.body.reduced, ZERO)), corner.at, width)
        progress = corner.tile_rows.start // self.tiling.rows * prod(sizes) + term
        line = CACHE_LINE_BYTES // buffer.dtype.size
        streams = 1 if is_free(*sizes) else min(max(share * self.tiling.unroll // line, 1), _STREAMS)
        part = -(-share // streams)
        for stream, offset in product(range(streams), range(0, part * terms, line)):
            buffer.prefetch(start + (stream * row_blocks * prod(sizes) + progress) * part + offset)

    def _following(self, panel: Index, at: Coordinates, width: int) -> Index:
        """The panel that this thread reads next: along the columns, then the loops around them, then the next task."""
        body = self.body
        outer = [name for name in body.outer if name in panel.names()]
        counts = [*(body.extents[name] for name in outer), -(-body.extents[COLUMN] // width)]
        tasks = [GRID.axis(n) for n in range(len(body.job.grid)) if GRID.axis(n) in panel.names()]
        next_task = panel.stride(tasks[-1]) if tasks else 0
        if is_free(*counts) or not (outer or next_task):
            return panel.substitute({**at, COLUMN: at[COLUMN] + width})
        following = flatten([*(at[name] for name in outer), at[COLUMN] // width], counts) + 1
        *places, column = unflatten(following % prod(counts), counts)
        within = panel.substitute({**at, **dict(zip(outer, places, strict=True)), COLUMN: column * width})
        return within + following // prod(counts) * (next_task or 0)

    def _next_rows(self, tensor: Ref, address: Index, corner: Point, at: Coordinates, innermost: AxisName) -> None:
        """The turns that share a cache line each fetch some of the rows."""
        assert corner.tile_rows
        buffer, rows, term, unroll = self.body.buffers[tensor], corner.tile_rows, at[innermost], self.tiling.unroll
        line, apart = CACHE_LINE_BYTES // buffer.dtype.size, address.stride(ROW)
        turns, uneven = divmod(line, unroll)
        if uneven or address.stride(innermost) != 1 or typical(self.terms[innermost]) < _FEWEST_TERMS:
            return
        # Rows that share only one or two cache sets are left alone, because fetching more would evict those in use.
        if self._is_worthwhile(tensor) and apart is not None and apart * buffer.dtype.size % (ALIASING_BYTES // 2):
            for row in range(rows.length, 2 * rows.length, turns):
                place = {ROW: rows.start + row + term // unroll % turns, innermost: term // line * line}
                buffer.prefetch(address.substitute({**corner.at, **at, **place}))
