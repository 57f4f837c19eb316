"""A thread's share of each nest of a resident kernel. Four neighbouring lanes share a row, in pairs of columns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, cycle, product

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.index import ZERO, Index
from ocannlc.formats.ir.scheduled import Kernel, Nest, aligned
from ocannlc.formats.ir.verifiers.resident import as_tile, axes_of, blocking_of
from ocannlc.passes.codegen.common.body import COLUMN, ROW, Point
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.folding import exchanged
from ocannlc.passes.codegen.gpu.fragments import Words
from ocannlc.passes.codegen.gpu.functions import GpuPrinter
from ocannlc.passes.codegen.gpu.nests import Cell, Spot

Held = list[list[Value]]
"""For each of a thread's rows, the values of its columns."""
BodyOf = Callable[[Nest, Sequence[Index]], GpuBody]
"""Takes a nest and, if it is computed for each turn, the turn."""

_LANES_IN_A_ROW = 4


class ResidentNests:
    def __init__(self, out: GpuPrinter, kernel: Kernel, body_of: BodyOf) -> None:
        self.out, self._body_of = out, body_of
        self.blocking, self.unit = blocking_of(kernel.nests[0])
        thread, unit, fragments = out.thread, self.unit, kernel.nests[0].tiling.rows
        top = thread // unit.warp * (fragments * unit.rows) + thread % unit.warp // 32 * 16 + thread % 32 // 4
        self._rows = [top + number * unit.rows + half for number in range(fragments) for half in (0, 8)]
        # By the pointers of the stages' buffers.
        self._held: dict[str, Held] = {}

    def body(self, nest: Nest, turn: Index = ZERO) -> GpuBody:
        return self._body_of(as_tile(nest), [turn] if nest.is_per_turn else [])

    @contextmanager
    def _scoped(self, nest: Nest, turn: Index = ZERO) -> Iterator[GpuBody]:
        """What a body knows of its stage and of the held ones is true only for now."""
        with self.out.scope():
            yield self.body(nest, turn)

    def _columns(self, extent: int) -> list[Spot]:
        """Pairs stay together where they can, so that they are loaded and stored as one."""
        out, width, left = self.out, 2 - extent % 2, self.out.thread % _LANES_IN_A_ROW * 2
        own = (left + first + second for first in range(0, aligned(extent, self.unit.depth), 8) for second in (0, 1))
        return [
            (out.clamped(x // width, extent // width) * width + x % width, (x // width, extent // width)) for x in own
        ]

    def _cells(self, nest: Nest, body: GpuBody, *, of_terms: bool) -> list[list[Cell]]:
        """For each row, along the columns or the terms. The body learns what it reads there of the held stages."""
        out, own, height = self.out, axes_of(nest), body.extents[ROW]
        name, run = (own.terms[0], own.terms) if of_terms else (COLUMN, own.columns)
        spots = self._columns(nest.stage.extents[run[0]]) if run else [(ZERO, (ZERO, 1))]
        first = dict.fromkeys(body.extents, ZERO)
        cells = [
            [(Point(first | {ROW: out.clamped(row, height), name: x}), [(row, height), guard]) for x, guard in spots]
            for row in self._rows
        ]
        for number, load in body.loads.items():
            held = self._held.get(body.buffers[load.tensor].pointer)
            if held and (len(held[0]) == 1 or name in body.varies[number]):
                for line, values in zip(cells, held, strict=True):
                    for (point, _), value in zip(line, cycle(values)):
                        # Cells beyond an edge may have the point of the last real one, which comes before them.
                        out.known.setdefault(body.key(number, point), value)
        return cells

    def _variables(self, start: Value, count: int) -> Held:
        return [[self.out.variable(start) for _ in range(count)] for _ in self._rows]

    def hold(self, nest: Nest, start: Value) -> Held:
        """Variables, one for each row, that readers take for the nest's cells until it is finished."""
        held = self._held[self.body(nest).result.pointer] = self._variables(start, 1)
        return held

    def finish(self, nest: Nest, turn: Index = ZERO, totals: Held | None = None) -> None:
        """Computes a stage's last step, given its reduction if it has one, and stores it unless it is scratch."""
        out, tiling = self.out, as_tile(nest).tiling
        held = self._variables(out.constant(nest.stage.dtype, 0), 2 * tiling.vectors if tiling.across else 1)
        with self._scoped(nest, turn) as body:
            cells = list(chain(*self._cells(nest, body, of_terms=False)))
            if totals:
                cells = [(Point(x.at, total), guards) for (x, guards), total in zip(cells, chain(*totals), strict=True)]
            for variable, value in zip(
                chain(*held), body.values(len(body.steps) - 1, [x for x, _ in cells]), strict=True
            ):
                out.line(f"{variable} = {value};")
            if nest.storage.space != "scratch":
                is_first_lane = [] if tiling.across else [(out.thread % _LANES_IN_A_ROW, 1)]
                for points in out.runs_within([(point, guards + is_first_lane) for point, guards in cells]):
                    body.store(points)
            self._held[body.result.pointer] = held

    def empty_totals(self, nest: Nest) -> Held:
        """For a reduction that has one cell in each row."""
        return self._variables(self.body(nest).neutral(), 1)

    def accumulate(self, nest: Nest, turn: Index, totals: Held) -> None:
        """Each thread takes in its own terms of its rows."""
        with self._scoped(nest, turn) as body:
            for line, (total,) in zip(self._cells(nest, body, of_terms=True), totals, strict=True):
                operands = [body.values(step, [point for point, _ in line]) for step in body.reduce.operands]
                for (_, (_, is_term)), *factors in zip(line, *operands, strict=True):
                    with self.out.when(self.out.within([is_term])):
                        self.out.line(f"{total} = {body.accumulated(total, *factors)};")

    def fold(self, nest: Nest, totals: Held) -> None:
        """Gives each of a row's lanes the total of them all."""
        with self._scoped(nest) as body:
            for (total,), distance in product(totals, (1, 2)):
                self.out.line(f"{total} = {body.accumulated(total, exchanged(self.out, total, distance))};")

    def compute(self, nest: Nest, turn: Index = ZERO) -> None:
        """Any nest but a product, a total or a total's part."""
        totals = self.empty_totals(nest) if nest.stage.reduce else None
        if totals:
            self.accumulate(nest, turn, totals)
            self.fold(nest, totals)
        self.finish(nest, turn, totals)

    def _words(self, values: Sequence[Value]) -> list[list[Value]]:
        """For each piece, two cells to a word."""
        if self.unit.pieces > 1:
            return ptx.split_in_pairs(self.out, values, self.unit.pieces)
        pairs = zip(values[::2], values[1::2], strict=True)
        return [[self.out.now(DType.U32, f"(u32){low} | (u32){high} << 16") for low, high in pairs]]

    def own_operand(self, nest: Nest, turn: Index) -> list[Words]:
        """The pieces of a product's operand of the rows, as the instruction takes them. An unreal term is zero."""
        out, count = self.out, blocking_of(as_tile(nest))[0].depth // 8
        pieces = [self._variables(out.constant(DType.U32, 0), count) for _ in range(self.unit.pieces)]
        with self._scoped(nest, turn) as body:
            for line, *own in zip(self._cells(nest, body, of_terms=True), *pieces, strict=True):
                values = body.values(body.reduce.operands[0], [point for point, _ in line])
                tests = zip((out.within([is_term]) for _, (_, is_term) in line), values, strict=True)
                terms = [out.now(x.dtype, f"{test} ? {x} : 0") if test else x for test, x in tests]
                for variable, word in zip(chain(*own), chain(*self._words(terms)), strict=True):
                    out.line(f"{variable} = {word};")
        return [_as_fragments(words) for words in pieces]


def _as_fragments(words: Held) -> Words:
    fragments = list(zip(words[::2], words[1::2], strict=True))
    return [[[x[n], y[n], x[n + 1], y[n + 1]] for x, y in fragments] for n in range(0, len(words[0]), 2)]
