"""A block's threads bring one operand of a product to shared memory, a depth of terms at a time.

The operand is any expression, so a transpose, a window or a prologue needs nothing of its own. Beyond the last row or
column it is that one again or zero, and its sums are never stored. A term that does not count is zero.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, partial
from math import prod

from ocannlc.formats.ir.affine import reachable
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis, names_in, unflatten
from ocannlc.formats.ir.verifiers.gpu_legality import CHUNK, SWIZZLE_BYTES
from ocannlc.passes.codegen.common.body import COLUMN, ROW, Point
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.access import Buffer, in_shared
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.printer import all_of
from ocannlc.passes.common.staging import Operand, Part, copied, limits_terms, operands_of

Spot = tuple[Index, Index]
"""A row or column within the block's tile, and a term within its depth."""


def operands_in(body: GpuBody, blocking: Blocking) -> list[Operand]:
    job = body.job
    part = Part(job.task_extents(), dict(zip(map(RESULT.axis, job.bound), body.origins, strict=True)))
    homes = {tensor: (slot.shape, slot.layout) for tensor, slot in job.slots if not body.buffers[tensor].is_shared}
    return operands_of(job.stage, job.tiling, blocking, part, body.out.gpu, homes)


class Staged:
    """`side` is 0 for the operand of the rows, and 1 for that of the columns.

    With a `start`, it uses the buffers that begin there in shared memory, and otherwise takes new ones.
    """

    def __init__(
        self, body: GpuBody, side: int, operand: Operand, blocking: Blocking, start: int | None = None
    ) -> None:
        self.body, self.out, self.operand, self.tile = body, body.out, operand, operand.tile
        self.step, self.run, self.terms = body.reduce.operands[side], (ROW, COLUMN)[side], prod(body.reduce.extents)
        alignment = SWIZZLE_BYTES if blocking.reads_shared else CHUNK
        self.start = self.out.shared(blocking.buffers * self.tile.bytes, alignment) if start is None else start

    def source_cells(self) -> Hashable | None:
        """If one buffer is a plain copy of the whole operand: what tells it from a copy of other cells."""
        body, tile, copy = self.body, self.tile, copied(self.body.steps, self.step)
        if not copy or copy[1] or (tile.outer, tile.depth) != (body.extents[self.run], self.terms):
            return None
        load, terms = body.loads[copy[0]], [name for name in body.reduced if body.extents[name] > 1]
        if len(terms) != 1 or any(name.is_lookup for name in names_in(load.index)):
            return None
        names = ("line", "along") if tile.terms_inner else ("along", "line")
        at = {self.run: axis(names[0], tile.outer), terms[0]: axis(names[1], tile.depth)}
        return body.buffers[load.tensor].pointer, *(index.substitute(body.local).substitute(at) for index in load.index)

    def fill(self, number: Index) -> None:
        """Brings the whole operand to a buffer, or begins to."""
        at = dict.fromkeys(self.body.extents, ZERO)
        if self.operand.is_async:
            self.copy(at, ZERO, number)
        else:
            for store in self.load(at, ZERO, number):
                store()

    def buffer(self, number: Index) -> Buffer:
        """A buffer gets a pointer of its own, so that the addresses within it are the same at every turn."""
        return in_shared(self.out, self.tile.dtype, self.out.index(number * self.tile.bytes + self.start))

    def address(self, outer: Index, term: Index) -> Index:
        out, tile, chunk_cells = self.out, self.tile, CHUNK // self.tile.dtype.size
        line, along = (outer, term) if tile.terms_inner else (term, outer)
        if not tile.swizzled:
            return line * (tile.chunks * chunk_cells) + along
        (period, phases), chunk = tile.swizzle, along // chunk_cells
        moved = chunk % phases
        if (phase := line // period % phases).terms or phase.offset:
            moved = out.axis(f"{out.index(moved)} ^ {out.index(phase)}", phases)
        return ((chunk // phases * tile.lines + line) * phases + moved) * chunk_cells + along % chunk_cells

    def _groups(self) -> Iterator[tuple[list[Spot], Guard]]:
        """A thread's groups of neighbours, each with the guard that it is in the tile. Neighbouring threads follow."""
        out, tile, width, along_terms = self.out, self.tile, self.operand.width, self.operand.along_terms
        lines, length = (tile.outer, tile.depth) if along_terms else (tile.depth, tile.outer)
        for first in range(0, count := lines * length // width, out.threads):
            line, group = unflatten(out.clamped(out.thread + first, count), (lines, length // width))
            members = (group * width + member for member in range(width))
            yield [(line, x) if along_terms else (x, line) for x in members], (out.thread + first, count)

    def _points(self, at: Mapping[AxisName, Index], start: Index, spots: list[Spot]) -> tuple[list[Point], list[str]]:
        """Where a group is evaluated, and the condition under which each member counts."""
        out, body, along_terms = self.out, self.body, self.operand.along_terms
        widths = (1, len(spots)) if along_terms else (len(spots), 1)
        first_outer, first_term = spots[0]
        firsts, extents = (at[self.run] + first_outer, start + first_term), (body.extents[self.run], self.terms)
        guards = [(first // n, extent // n) for first, extent, n in zip(firsts, extents, widths, strict=True)]
        outer, term = (out.clamped(*guard) * n for guard, n in zip(guards, widths, strict=True))
        points, sizes = [], [body.extents[name] for name in body.reduced]
        for member in range(len(spots)):
            place, own_term = (outer, term + member) if along_terms else (outer + member, term)
            terms = zip(body.reduced, unflatten(own_term, sizes), strict=True)
            points.append(Point({**at, self.run: place, **dict(terms)}))
        exists, is_limited = out.within(guards[1:]), limits_terms(body.stage)
        return points, [all_of(exists, body.counts(point) if is_limited else "") for point in points]

    @cached_property
    def _is_broadcast(self) -> bool:
        """Whether some of its lines or terms are the same cells."""
        stage, tiling = self.body.stage, self.body.tiling
        own = (*(tiling.down if self.run == ROW else tiling.across), *self.body.reduced)
        return any(stage.extents[name] > 1 and name not in stage.varies[self.step] for name in own)

    def _copy(self, point: Point, counts: str, to: str) -> None:
        out, body, copy = self.out, self.body, copied(self.body.steps, self.step)
        assert copy is not None
        load, conditions = copy
        source, (address, guard) = body.buffers[body.loads[load].tensor], body.source(load, point)
        given = all_of(counts, guard, *(body.value(condition, point).text for condition in conditions))
        size = self.operand.width * self.tile.dtype.size
        ptx.copy_async(out, to, source.pointer, out.index(address), size, given, reread=self._is_broadcast)

    def _store(self, buffer: Buffer, spots: list[Spot], points: list[Point], counts: list[str], mine: Guard) -> None:
        out, tile, dtype = self.out, self.tile, self.body.steps[self.step].dtype
        with out.when(out.within([mine])):
            pairs, zero = zip(self.body.values(self.step, points), counts, strict=True), out.constant(dtype, 0)
            cells = [out.now(dtype, f"{holds} ? {value} : {zero}") if holds else value for value, holds in pairs]
            if tile.planes == 1:
                buffer.store([self.address(*spot) for spot in spots], cells)
                return
            for number, words in enumerate(ptx.split_in_pairs(out, cells, tile.planes)):
                buffer.store_pairs(self.address(*spots[0]) + number * tile.plane_cells, words, len(cells))

    def copy(self, at: Mapping[AxisName, Index], start: Index, number: Index) -> None:
        """Begins to copy the terms from `start` to a buffer, without passing through registers."""
        out, buffer = self.out, self.buffer(number)
        for spots, mine in self._groups():
            with out.when(out.within([mine])):
                points, counts = self._points(at, start, spots)
                # Copies bypass the first cache, and all that fetched the last row again would queue for its lines.
                exists = out.within([(at[self.run] + spots[0][0], self.body.extents[self.run])])
                to = f"{buffer.pointer} + {out.index(self.address(*spots[0]))}"
                self._copy(points[0], all_of(exists, counts[0]), to)

    def load(self, at: Mapping[AxisName, Index], start: Index, number: Index) -> list[Callable[[], None]]:
        """Writes only the loads, since a thread waits for one at its first use. The results evaluate and store."""
        body, buffer = self.body, self.buffer(number)
        groups = [(spots, *self._points(at, start, spots), mine) for spots, mine in self._groups()]
        for _, points, _, _ in groups:
            for step in reachable(body.steps, [self.step]):
                if step in body.loads:
                    body.values(step, points)
        return [partial(self._store, buffer, *group) for group in groups]
