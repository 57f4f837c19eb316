"""Evaluates a stage's expression at one row and one vector of a tile."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Load
from ocannlc.formats.ir.axes import GRID, LOOKUP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.index import ZERO, Index, axes, axis, names_in, unflatten
from ocannlc.passes.codegen.cpu import functions, products
from ocannlc.passes.codegen.cpu.access import Buffer, all_of, first_lanes, transposed, within
from ocannlc.passes.codegen.cpu.emitter import LANE, Emitter, Value, constant
from ocannlc.passes.codegen.cpu.jobs import Job

ROW, COLUMN = AxisName("m"), AxisName("n")
"""The tiling's runs of axes, each taken as one."""


@frozen
class Point:
    """A value for each of the nest's axes. The column is that of the first lane, and `filled` lanes are real."""

    at: Mapping[AxisName, Index]
    filled: int = 1
    # The tile's first row and its height, where its rows are unrolled.
    block: tuple[Index, int] | None = None
    total: Value | None = None

    def but(self, values: Mapping[AxisName, Index]) -> "Point":
        return Point({**self.at, **values}, self.filled, self.block, self.total)


class Evaluator:
    def __init__(self, e: Emitter, job: Job) -> None:
        self.e, self.body, self.slots = e, job.stage.body, dict(job.slots)
        stage, tiling = job.stage, job.tiling
        self.extents = stage.extents
        # Where the task's tile starts along each axis of the grid.
        self.origins: list[Index] = []
        for number, (bound, (extent, tile), last) in enumerate(zip(job.bound, job.grid, job.ragged, strict=True)):
            e.axes[GRID.axis(number)] = Value(f"%g{number}", DType.I64)
            self.origins.append((ZERO + extent // tile if last else axis(GRID.axis(number), extent // tile)) * tile)
            self.extents[RESULT.axis(bound)] = extent % tile if last else tile
        self.local = {name: axis(name, extent) for name, extent in self.extents.items()}
        for name, run in ((ROW, tiling.down), (COLUMN, tiling.across)):
            sizes = [self.extents.pop(each) for each in run]
            self.extents[name] = prod(sizes)
            self.local.update(zip(run, unflatten(axis(name, prod(sizes)), sizes), strict=True))
        for bound, origin in zip(job.bound, self.origins, strict=True):
            self.local[RESULT.axis(bound)] += origin
        runs = dict.fromkeys(tiling.down, ROW) | dict.fromkeys(tiling.across, COLUMN)
        self.varies = [sorted({runs.get(name, name) for name in names}) for names in affine.dependencies(self.body)]
        self.after_reduce: set[int] = set()
        for number, step in enumerate(self.body):
            if isinstance(step, affine.Reducing) or not self.after_reduce.isdisjoint(affine.inputs(step)):
                self.after_reduce.add(number)
        self.reads = {n: self.locate(s.tensor, s.index) for n, s in enumerate(self.body) if isinstance(s, Load)}
        self.result = Buffer(f"%{stage.name}", stage.dtype)
        self.written, _ = self.locate(stage.name, axes(RESULT, stage.shape))
        layout, self._name = self.slots[stage.name].layout, stage.name
        is_even = all(
            RESULT.axis(n) not in tiling.across or tile % e.lanes == 0
            for n, (_, tile) in zip(job.bound, job.grid, strict=True)
        )
        padded = layout.across or layout.order[-1:] * (layout.multiple > 1)
        self._ends_in_padding = is_even and tiling.across == tuple(RESULT.axis(n) for n in padded)
        self._blocks: dict[Value, list[Value]] = {}

    def locate(self, tensor: Ref, index: tuple[Index, ...]) -> tuple[Index, list[Guard]]:
        """A cell's address in the nest's own axes, and the guards that it needs."""
        slot = self.slots[tensor]
        moved = [part.substitute(self.local) for part in index]
        guards = [(moved[number], slot.shape[number]) for number in slot.layout.escapes(index, slot.shape)]
        for dimension, origin in zip(slot.tiled, self.origins, strict=False):
            moved[dimension] -= origin
        return slot.layout.address(moved, slot.stored_shape), guards

    def placed(self, index: Index, point: Point) -> Index:
        """An index at a point, in terms of loop counters, positions and the lane."""
        values = dict(point.at)
        if COLUMN in values:
            values[COLUMN] += axis(LANE, point.filled)
        for name in (name for name in index.names() if name.is_lookup):
            step, position = self.body[name.number], self.value(name.number, point)
            assert isinstance(step, affine.Position)
            self.e.axes[position.text] = position
            values[name] = axis(position.text, step.extent)
        return index.substitute(values)

    def _turned(self, buffer: Buffer, address: Index, point: Point) -> Value | None:
        """A load that runs down the tile's rows, as a row of its transposed block."""
        e, stride = self.e, address.stride(COLUMN)
        if not point.block or point.filled == 1 or stride in (0, 1):
            return None
        first, height = point.block
        if not e.lanes // 2 <= height <= e.lanes or any(name.kind in (LOOKUP, REDUCED) for name in names_in([address])):
            return None
        down = address.substitute({ROW: first + axis(LANE, height)})
        if down.stride(LANE) != 1:
            return None
        starts = [down.substitute({**point.at, COLUMN: point.at[COLUMN] + lane}) for lane in range(point.filled)]

        def block() -> Value:
            rows = transposed(e, [buffer.load(e, start, None, height) for start in starts])
            self._blocks[token := Value(e.fresh("block"), buffer.dtype)] = rows
            return token

        return self._blocks[e.once((buffer, *starts), block)][(point.at[ROW] - first).offset]

    def _is_padded(self, tensor: Ref, address: Index, point: Point) -> bool:
        """Whether a short vector starts a whole one in memory, which is quicker to move and needs no mask."""
        slot, lanes = self.slots[tensor], self.e.lanes
        if not 1 < point.filled < lanes or not slot.shape or slot.layout.physical_shape(slot.stored_shape)[-1] % lanes:
            return False
        if any(name.is_lookup for name in address.names()):
            return False
        whole = self.placed(address, replace(point, filled=lanes))
        return whole.stride(LANE) == 1 and whole.substitute({LANE: ZERO}) % lanes == ZERO

    def _load(self, number: int, load: Load, point: Point) -> Value:
        e, (address, guards) = self.e, self.reads[number]
        if 0 in self.slots[load.tensor].shape:
            return constant(load.dtype, 0)
        buffer = Buffer(f"%{load.tensor}", load.dtype)
        if not guards and (turned := self._turned(buffer, address, point)):
            return turned
        if not guards and self._is_padded(load.tensor, address, point):
            point = replace(point, filled=e.lanes)
        placed = [(self.placed(index, point), size) for index, size in guards]
        guard = all_of(e, [within(e, index, size) for index, size in placed if not index.is_within(size)])
        return buffer.load(e, self.placed(address, point), guard, point.filled)

    def _pair(self, low: int, high: int, point: Point) -> Value:
        """One load, where the two values lie side by side."""
        first, second = self.body[low], self.body[high]
        if isinstance(first, Load) and isinstance(second, Load) and first.tensor == second.tensor:
            (address, guards), (following, more_guards) = self.reads[low], self.reads[high]
            if not guards and not more_guards and following == address + 1:
                buffer = Buffer(f"%{first.tensor}", first.dtype)
                if words := buffer.load_pairs(self.e, self.placed(address, point), point.filled):
                    return words
        return products.pair(self.e, self.value(low, point), self.value(high, point))

    def _compute(self, number: int, point: Point) -> Value:
        e, step = self.e, self.body[number]
        match step:
            case affine.Const(dtype, value):
                return constant(dtype, value) if value == value else functions.exact_nan(e, dtype)
            case Load():
                return self._load(number, step, point)
            case affine.IndexValue(index):
                return e.index(self.placed(index.substitute(self.local), point))
            case affine.Within(index, extent):
                return within(e, self.placed(index.substitute(self.local), point), extent)
            case affine.Position(operand, extent):
                return e.intrinsic("smin", e.intrinsic("smax", self.value(operand, point), 0), extent - 1)
            case affine.Apply(_, "pair", (low, high)):
                return self._pair(low, high, point)
            case affine.Apply(dtype, function, operands):
                return functions.apply(e, function, [self.value(operand, point) for operand in operands], dtype)
            case affine.Reduce() | affine.Dot() | affine.Scatter():
                assert point.total is not None
                return point.total

    def value(self, number: int, point: Point) -> Value:
        """Computed once for all the rows or vectors that share it, which is what makes a register tile."""
        varies = self.varies[number]
        total = point.total if number in self.after_reduce else None
        key = number, total, point.filled * (COLUMN in varies), *(point.at[name] for name in varies)
        return self.e.once(key, lambda: self._compute(number, point))

    def store(self, point: Point) -> None:
        value = self.value(len(self.body) - 1, point)
        if self._ends_in_padding and self._is_padded(self._name, self.written, point):
            # Left as it is, the padding might hold subnormals, which would slow whoever loads it.
            zero = constant(value.dtype, 0)
            value = self.e.select(first_lanes(self.e, point.filled) or constant(DType.BOOL, True), value, zero)
            point = replace(point, filled=self.e.lanes)
        self.result.store(self.e, self.placed(self.written, point), value, point.filled)
