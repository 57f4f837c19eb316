"""The work that a nest leaves out at run time: terms beyond a limit, a span or a border, and powers that vanish."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from ocannlc.formats.ir.affine import Apply
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import GRID, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index
from ocannlc.formats.ir.indexing.symbolic import LARGEST_SIZE
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Border, keeps_to_span
from ocannlc.passes.codegen.common.body import COLUMN, ROW, Block, Coordinates, Point
from ocannlc.passes.codegen.common.elementary import EXP_IS_NORMAL_WITHIN, EXP_VANISHES_BELOW, normal_exp
from ocannlc.passes.codegen.common.values import Value, primitive, where
from ocannlc.passes.codegen.cpu.access import across_lanes, all_of, first_lanes
from ocannlc.passes.codegen.cpu.body import CpuBody
from ocannlc.passes.codegen.cpu.emitter import Carried, Emitter


class LimitSkipper:
    """A limit must be kept. It shortens a loop or skips a tile where it can, and otherwise masks each term."""

    def __init__(self, body: CpuBody) -> None:
        self.body, self.out, index = body, body.out, body.limit_index
        names = {name for name in index.names() if name.kind is not GRID}
        self.shortened = next((name for name in body.reduced if names == {name} and index.stride(name) == 1), None)
        self.masks_terms = bool(body.limited_axes) and self.shortened is None
        self.masks_cells = body.stage.limit is not None and not body.limited_axes

    def _counts(self, point: Point) -> Value:
        index, bound = self.body.limit_at(point)
        return self.out.index(index) < bound

    def turns(self, loop: AxisName) -> Value | None:
        """How many turns the limit leaves to a loop, if it shortens that one."""
        if loop != self.shortened:
            return None
        index, bound = self.body.limit_at(Point({loop: ZERO}))
        first = self.out.index(index)
        # The difference is right as an unsigned number, even if it has overflowed.
        return self.out.intrinsic("umin", bound.max(first) - first, self.body.extents[loop])

    def masked(self, point: Point, with_term: Value, without_term: Value) -> Value:
        return where(self._counts(point), with_term, without_term) if self.masks_terms else with_term

    @contextmanager
    def unless_skipped(self, points: Sequence[Point], accumulators: Carried) -> Iterator[None]:
        """A point beyond the limit keeps its accumulator as it was. If all are beyond it, no term is computed."""
        if not self.masks_cells:
            yield
            return
        counts, before = [self._counts(point) for point in points], list(accumulators)
        with self.out.when(across_lanes(self.out, "or", counts), accumulators):
            yield
        accumulators[:] = list(map(where, counts, accumulators, before))


class SpanSkipper:
    """A span only permits skipping, so one that does not suit these loops is ignored."""

    def __init__(self, body: CpuBody) -> None:
        self.body, self.out, span = body, body.out, None if body.stage.span_moves else body.stage.span
        self.ends = (span.first, span.end) if span else ()
        self.index = span.index.substitute(body.local) if span else ZERO
        names = self.index.names()
        of_terms, rises = names & {*body.reduced}, all((self.index.stride(name) or 0) > 0 for name in names)
        self.skips_tiles = bool(span) and rises and not of_terms
        is_shared = rises and names.isdisjoint((ROW, COLUMN)) and len(of_terms) == 1
        self.shortened = next((name for name in of_terms if is_shared and self.index.stride(name) == 1), None)
        if body.horizontal and keeps_to_span(body.stage, body.tiling):
            self.shortened, self.skips_tiles = COLUMN, False

    def _widest(self, points: Sequence[Point]) -> list[Value]:
        """The least first and the greatest end of these points' spans."""

        def end_at(point: Point, number: int, idle: int) -> Value:
            value = self.body.value(number, point)
            real = first_lanes(self.out, point.filled) if point.tail is None else point.tail
            return value if real is None or value.lanes == 1 else where(real, value, idle)

        return [
            across_lanes(self.out, function, list(dict.fromkeys(end_at(point, number, idle) for point in points)))
            for number, function, idle in zip(self.ends, ("min", "max"), (LARGEST_SIZE, 0), strict=True)
        ]

    def unless_skipped(self, points: Sequence[Point], accumulators: Carried) -> AbstractContextManager[None]:
        """A tile is skipped if none of its cells is needed."""
        if not self.skips_tiles:
            return nullcontext()
        return self.out.when(overlaps(self.out, self.index, points, *self._widest(points)), accumulators)

    def terms(self, points: Sequence[Point]) -> Block:
        """The part of the shortened axis that the spans of these points touch."""
        assert self.shortened
        out, extent = self.out, self.body.extents[self.shortened]
        origin = out.index(self.index.substitute({**points[0].at, self.shortened: ZERO}))
        first, end = (out.intrinsic("umin", value.max(origin) - origin, extent) for value in self._widest(points))
        return Block(out.as_index(first, extent), out.as_size(end.max(first) - first, 0, LARGEST_SIZE))


class BorderSkipper:
    """Skips the terms at which all the rows of a register tile lie beyond a border, as far out as it can tell."""

    def __init__(self, body: CpuBody) -> None:
        self.body, self.out = body, body.out
        self.borders = defaultdict[AxisName | None, list[tuple[Border, Index]]](list)
        for border in body.tiling.borders:
            index = border.subscript(body.stage).substitute(body.local)
            loop = next((name for name in reversed(body.reduced) if name in index.names()), None)
            self.borders[loop].append((border, index))

    def unless_skipped(
        self, loop: AxisName | None, points: Sequence[Point], terms: Coordinates, accumulators: Carried
    ) -> AbstractContextManager[None]:
        """For a turn of this loop of terms, or with None, for them all."""
        out, tests, first_term = self.out, [], dict.fromkeys(self.body.reduced, ZERO)
        for border, index in self.borders[loop]:
            of_cell = index.substitute(first_term)
            places = [out.index(place) for place in dict.fromkeys(of_cell.substitute(point.at) for point in points)]
            least, most = (across_lanes(out, function, places) for function in ("min", "max"))
            moved = out.index((index - of_cell).substitute(terms))
            tests += [most + moved >= border.first, least + moved < border.end]
        return nullcontext() if (is_needed := all_of(tests)) is None else out.when(is_needed, accumulators)


class HiddenSkipper:
    """Skips the tiles that lie outside `Tiling.needed`, whose ends it finds as the nest starts."""

    def __init__(self, body: CpuBody) -> None:
        self.body, self.out, needed = body, body.out, body.tiling.needed
        self.index = body.local[needed.axis] if needed else ZERO
        self.ends = [self._extreme("min", needed.first), self._extreme("max", needed.end)] if needed else []

    def _extreme(self, function: str, tensor: Ref) -> Value:
        body, slot, extents = self.body, self.body.slots[tensor], self.body.job.task_extents()
        found = [self.out.constant(DType.I32, DType.I32.highest if function == "min" else 0)]

        def visit(at: list[Index]) -> None:
            if len(at) == len(slot.shape):
                cell = body.buffers[tensor].load(slot.layout.address(at, slot.stored_shape), None, 1)
                found[0] = primitive(function, found[0], cell)
            elif slot.shape[len(at)] == 1:
                visit([*at, ZERO])
            else:
                start = body.origins[body.job.bound.index(len(at))] if len(at) in body.job.bound else ZERO
                for step in self.out.loop(extents[RESULT.axis(len(at))], found):
                    visit([*at, start + step])

        visit([])
        return found[0].convert(DType.I64)

    def unless_skipped(self, points: Sequence[Point]) -> AbstractContextManager[None]:
        if not (self.ends and self.index.is_linear()):
            return nullcontext()
        return self.out.when(overlaps(self.out, self.index, points, *self.ends))


def extremes(out: Emitter, index: Index, points: Sequence[Point]) -> tuple[Value, Value]:
    """The least and the greatest value within a tile, of an index that rises along every axis."""
    corner = {**points[-1].at, COLUMN: points[-1].at[COLUMN] + points[-1].filled - 1}
    return out.index(index.substitute(points[0].at)), out.index(index.substitute(corner))


def overlaps(out: Emitter, index: Index, points: Sequence[Point], first: Value, end: Value) -> Value:
    """Whether such an index enters this range within a tile."""
    least, most = extremes(out, index, points)
    return (most >= first) & (least < end)


def store_all(body: CpuBody, points: Sequence[Point]) -> None:
    """A stage that ends in `exp` takes short cuts where all the powers are normal, or zero, as under a mask."""
    last, out = body.steps[-1], body.out

    def store(value_at: Callable[[Point], Value | None] = lambda point: None) -> None:
        out.interleave(partial(lambda point: body.store(point, value_at(point)), point) for point in points)

    if not (isinstance(last, Apply) and last.function == "exp" and last.dtype is DType.F32 and len(points) > 1):
        store()
        return
    exponent_at = partial(body.value, last.operands[0])
    exponents = list(map(exponent_at, points))

    def any_not_below(limit: float, values: Iterable[Value]) -> Value:
        """NaN counts. `exp` makes the same comparison, so it is made once."""
        return across_lanes(out, "or", [(x < limit).equals(False) for x in values])

    rest: AbstractContextManager[None] = nullcontext()
    if not out.scales(exponents[0]):
        is_extreme = any_not_below(EXP_IS_NORMAL_WITHIN, map(abs, exponents))
        with out.when(is_extreme.equals(False)):
            store(lambda point: normal_exp(exponent_at(point)))
        rest = out.when(is_extreme)
    with rest:
        with out.when(is_needed := any_not_below(EXP_VANISHES_BELOW, exponents)):
            store()
        with out.when(is_needed.equals(False)):
            store(lambda point: out.constant(DType.F32, 0))
