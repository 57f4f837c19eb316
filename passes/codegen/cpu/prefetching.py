"""Fetches what a tile will soon need while it multiplies: the next panel, the next rows, and its own cells."""

from collections.abc import Mapping, Sequence
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.affine import Load, reachable
from ocannlc.formats.ir.axes import AxisName
from ocannlc.formats.ir.index import ZERO, Index, flatten
from ocannlc.formats.targets.machine import ALIASING_BYTES, CACHE_LINE_BYTES
from ocannlc.passes.codegen.cpu.access import Buffer
from ocannlc.passes.codegen.cpu.body import COLUMN, ROW, Evaluator, Point
from ocannlc.passes.codegen.cpu.jobs import Job

# With fewer terms, a line would not arrive before it is needed.
_FEWEST_TERMS = 16


class Prefetcher:
    def __init__(self, values: Evaluator, job: Job, reduced: Sequence[AxisName]) -> None:
        self.values, self.e, self.stage, self.tiling = values, values.e, job.stage, job.tiling
        self.terms = {name: values.extents[name] for name in reduced}
        self.loads = {
            number: (step, values.reads[number][0])
            for number, step in enumerate(job.stage.body)
            if isinstance(step, Load) and not any(name.is_lookup for name in values.reads[number][0].names())
        }

    def _is_far(self, tensor: Ref) -> bool:
        slot = self.values.slots[tensor]
        is_large = prod(slot.shape) * self.stage.dtype.size > 2 * self.e.cpu.l1_bytes
        return is_large and not slot.tiled and prod(self.terms.values()) >= _FEWEST_TERMS

    def cells(self, points: Sequence[Point]) -> None:
        """Before the reduction: what its epilogue reads for each cell, and where it writes."""
        body, values = self.stage.body, self.values
        later = (n for n in reachable(body, [len(body) - 1], through_reduce=False) if n in self.loads)
        reads = (self.loads[number] for number in later if {ROW, COLUMN} <= {*values.varies[number]})
        places = [(load.tensor, load.dtype, address) for load, address in reads]
        for tensor, dtype, address in (*places, (self.stage.name, self.stage.dtype, values.written)):
            for point in points if self._is_far(tensor) else ():
                if (point.at[COLUMN] - points[0].at[COLUMN]).offset * dtype.size % CACHE_LINE_BYTES == 0:
                    Buffer(f"%{tensor}", dtype).prefetch(self.e, address.substitute(point.at))

    def ahead(self, corner: Point, at: Mapping[AxisName, Index], last: AxisName, steps: int) -> None:
        """At every turn of the innermost loop, which takes so many steps along `last`."""
        panels = [pair for pair in self.loads.values() if pair[0].tensor == self.tiling.prefetch]
        for load, address in panels[:1]:
            self._next_panel(load, address, corner, at, steps)
        for number in self.stage.reduce.operands if self.stage.reduce and steps == self.tiling.unroll else ():
            if number in self.loads and {ROW, COLUMN} & {*self.values.varies[number]} == {ROW}:
                self._next_rows(*self.loads[number], corner, at, last)

    def _next_panel(self, load: Load, address: Index, corner: Point, at: Mapping[AxisName, Index], steps: int) -> None:
        """Each row tile fetches its share."""
        assert corner.block
        width, sizes = self.tiling.vectors * self.e.lanes, list(self.terms.values())
        share = -(-width // -(-self.values.extents[ROW] // self.tiling.rows))
        start = address.substitute({**corner.at, **dict.fromkeys(self.terms, ZERO), COLUMN: corner.at[COLUMN] + width})
        progress = corner.block[0] // self.tiling.rows * prod(sizes) + flatten([at[k] for k in self.terms], sizes)
        for offset in range(0, share * steps, CACHE_LINE_BYTES // load.dtype.size):
            Buffer(f"%{load.tensor}", load.dtype).prefetch(self.e, start + progress * share + offset)

    def _next_rows(
        self, load: Load, address: Index, corner: Point, at: Mapping[AxisName, Index], last: AxisName
    ) -> None:
        """The turns that share a cache line deal out the rows."""
        assert corner.block
        (first, height), line, apart = corner.block, CACHE_LINE_BYTES // load.dtype.size, address.stride(ROW)
        turns, uneven = divmod(line, self.tiling.unroll)
        if uneven or address.stride(last) != 1 or self.terms[last] < _FEWEST_TERMS or not self._is_far(load.tensor):
            return
        # Rows that share only one or two cache sets are left alone, because fetching more would evict those in use.
        if apart is not None and apart * load.dtype.size % (ALIASING_BYTES // 2):
            for row in range(height, 2 * height, turns):
                place = {ROW: first + row + at[last] // self.tiling.unroll % turns, last: at[last] // line * line}
                Buffer(f"%{load.tensor}", load.dtype).prefetch(self.e, address.substitute({**corner.at, **at, **place}))
