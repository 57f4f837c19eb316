"""A block's threads bring one operand of a product to shared memory, a depth of terms at a time.

The operand is any expression, so a transpose, a window or a prologue needs nothing of its own. Beyond the last row or
column that one is fetched again, and its sums are never stored. A term that does not count is zero.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from ocannlc.formats.ir.affine import Apply, Load, inputs, reachable
from ocannlc.formats.ir.axes import AxisName
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.index import Index, unflatten
from ocannlc.formats.ir.staging import CHUNK, Operand, copied, limits_terms
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.access import Buffer, in_shared
from ocannlc.passes.codegen.gpu.body import COLUMN, ROW, Evaluator, Point
from ocannlc.passes.codegen.gpu.printer import Value

Spot = tuple[Index, Index]
"""A row or column within the block's tile, and a term within its depth."""


def all_of(*conditions: str) -> str:
    return " && ".join(filter(None, conditions))


class Staged:
    """`side` is 0 for the operand of the rows, and 1 for that of the columns."""

    def __init__(self, values: Evaluator, side: int, operand: Operand, buffers: int, terms: int) -> None:
        self.values, self.p, self.operand, self.tile, self.terms = values, values.p, operand, operand.tile, terms
        self.step, self.run = values.reduce.operands[side], (ROW, COLUMN)[side]
        self.start = self.p.shared(buffers * self.tile.bytes)

    def buffer(self, number: Index) -> Buffer:
        """With a pointer of its own, the addresses within it are the same at every turn."""
        return in_shared(self.p, self.tile.dtype, self.p.index(number * self.tile.bytes + self.start))

    def address(self, outer: Index, term: Index) -> Index:
        p, tile, chunk_cells = self.p, self.tile, CHUNK // self.tile.dtype.size
        line, along = (outer, term) if tile.terms_inner else (term, outer)
        period, phases = tile.swizzle
        if (phase := line // period % phases).terms or phase.offset:
            chunk = along // chunk_cells
            moved = p.axis(f"{p.index(chunk % phases)} ^ {p.index(phase)}", phases)
            along = (chunk // phases * phases + moved) * chunk_cells + along % chunk_cells
        return line * (tile.chunks * chunk_cells) + along

    def _groups(self) -> Iterator[tuple[list[Spot], Guard]]:
        """A thread's groups of neighbours, each with the guard that it is in the tile. Neighbouring threads follow."""
        p, tile, width, along_terms = self.p, self.tile, self.operand.width, self.operand.along_terms
        lines, length = (tile.outer, tile.depth) if along_terms else (tile.depth, tile.outer)
        for first in range(0, count := lines * length // width, p.threads):
            line, group = unflatten(p.clamped(p.thread + first, count), (lines, length // width))
            members = (group * width + member for member in range(width))
            yield [(line, x) if along_terms else (x, line) for x in members], (p.thread + first, count)

    def _points(self, at: Mapping[AxisName, Index], start: Index, spots: list[Spot]) -> tuple[list[Point], list[str]]:
        """Where a group is evaluated, and the condition under which each member counts."""
        p, values, along_terms = self.p, self.values, self.operand.along_terms
        widths = (1, len(spots)) if along_terms else (len(spots), 1)
        firsts, extents = (at[self.run] + spots[0][0], start + spots[0][1]), (values.extents[self.run], self.terms)
        guards = [(first // n, extent // n) for first, extent, n in zip(firsts, extents, widths, strict=True)]
        outer, term = (p.clamped(*guard) * n for guard, n in zip(guards, widths, strict=True))
        points, sizes = [], [values.extents[name] for name in values.reduced]
        for member in range(len(spots)):
            terms = zip(values.reduced, unflatten(term + member * along_terms, sizes), strict=True)
            points.append(Point({**at, self.run: outer + member * (not along_terms), **dict(terms)}))
        exists, is_limited = p.within(guards[1:]), limits_terms(values.stage)
        return points, [all_of(exists, values.counts(point) if is_limited else "") for point in points]

    def _copy(self, point: Point, counts: str, to: str) -> None:
        p, values, copy = self.p, self.values, copied(self.values.body, self.step)
        assert copy is not None
        source, address, guard = values.source(copy[0], point)
        given = all_of(counts, guard, *(values.value(condition, point).text for condition in copy[1]))
        ptx.copy_async(p, to, source.pointer, p.index(address), self.operand.width * self.tile.dtype.size, given)

    def _evaluated(self, points: list[Point]) -> list[Value]:
        p, step, body = self.p, self.values.body[self.step], self.values.body
        rounds = isinstance(step, Apply) and step.function == "cast" and body[step.operands[0]].dtype is DType.F32
        if rounds and p.gpu.backend == "cuda" and step.dtype.size == 2 and len(points) > 1:
            return ptx.rounded_in_pairs(p, self.values.values(inputs(step)[0], points), step.dtype)
        return self.values.values(self.step, points)

    def _store(
        self, buffer: Buffer, spots: list[Spot], points: list[Point], counts: list[AxisName], mine: Guard
    ) -> None:
        p, dtype = self.p, self.tile.dtype
        with p.when(p.within([mine])):
            pairs, zero = zip(self._evaluated(points), counts, strict=True), p.constant(dtype, 0)
            cells = [p.now(dtype, f"{holds} ? {value} : {zero}") if holds else value for value, holds in pairs]
            buffer.store(p, [self.address(*spot) for spot in spots], cells)

    def copy(self, at: Mapping[AxisName, Index], start: Index, number: Index) -> None:
        """Begins to copy the terms from `start` to a buffer, without passing through registers."""
        p, buffer = self.p, self.buffer(number)
        for spots, mine in self._groups():
            with p.when(p.within([mine])):
                points, counts = self._points(at, start, spots)
                self._copy(points[0], counts[0], f"{buffer.pointer} + {p.index(self.address(*spots[0]))}")

    def load(self, at: Mapping[AxisName, Index], start: Index, number: Index) -> list[Callable[[], None]]:
        """Only the loads, because a thread waits for one where it first uses it. Gives what evaluates and stores."""
        values, buffer = self.values, self.buffer(number)
        groups = [(spots, *self._points(at, start, spots), mine) for spots, mine in self._groups()]
        for _, points, _, _ in groups:
            for step in reachable(values.body, [self.step]):
                if isinstance(values.body[step], Load):
                    values.values(step, points)
        return [partial(self._store, buffer, *group) for group in groups]
