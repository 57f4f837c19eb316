"""Evaluates a stage's steps at the points of a nest, for one thread."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Load
from ocannlc.formats.ir.axes import RESULT, AxisName
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import ACCUMULATE, neutral
from ocannlc.formats.ir.index import Index, axes, axis, unflatten
from ocannlc.passes.codegen.cpu.jobs import Job
from ocannlc.passes.codegen.gpu import functions
from ocannlc.passes.codegen.gpu.access import Buffer
from ocannlc.passes.codegen.gpu.printer import Printer, Value

ROW, COLUMN = AxisName("m"), AxisName("n")
"""The tiling's runs of axes, each taken as one."""


@frozen
class Point:
    """An index for each axis of the nest that a step varies with, and the reduction's total once there is one.

    Each index must lie within its axis when the code runs: clamp it, or evaluate it under a condition.
    """

    at: Mapping[AxisName, Index]
    total: Value | None = None

    def but(self, values: Mapping[AxisName, Index]) -> "Point":
        return Point({**self.at, **values}, self.total)


class Evaluator:
    """`extents` has the nest's axes: `ROW`, `COLUMN`, and the stage's others, of which `outer` are the result's.

    They span the task's part of the stage, which starts at `origins` along the axes of the grid.
    """

    def __init__(self, p: Printer, job: Job, buffers: Mapping[Ref, Buffer], origins: Sequence[Index]) -> None:
        self.p, self.job, self.buffers, self.origins = p, job, buffers, origins
        self.stage, self.tiling, self.body, self.slots = job.stage, job.tiling, job.stage.body, dict(job.slots)
        self.extents = self.stage.extents
        for bound, (extent, tile), last in zip(job.bound, job.grid, job.ragged, strict=True):
            self.extents[RESULT.axis(bound)] = extent % tile if last else tile
        # The stage's axes in terms of the nest's.
        self.local = {name: axis(name, extent) for name, extent in self.extents.items()}
        for name, run in ((ROW, self.tiling.down), (COLUMN, self.tiling.across)):
            sizes = [self.extents.pop(each) for each in run]
            self.extents[name] = prod(sizes)
            self.local.update(zip(run, unflatten(axis(name, prod(sizes)), sizes), strict=True))
        for bound, origin in zip(job.bound, origins, strict=True):
            self.local[RESULT.axis(bound)] += origin
        # The ends of the stage that the task may reach beyond. There it reads zeros, and writes only its scratch.
        ends = (
            (self.local[RESULT.axis(bound)], extent) for bound, (extent, _) in zip(job.bound, job.grid, strict=True)
        )
        self._ends = [(index, extent) for index, extent in ends if not index.is_within(extent)]
        self.outer = [RESULT.axis(n) for n in self.slots[self.stage.name].layout.axes if RESULT.axis(n) in self.extents]
        self.reduced = [name for name in self.extents if name.is_reduced]
        runs = dict.fromkeys(self.tiling.down, ROW) | dict.fromkeys(self.tiling.across, COLUMN)
        self.varies = [sorted({runs.get(name, name) for name in names}) for names in affine.dependencies(self.body)]
        self._after_reduce: set[int] = set()
        for number, step in enumerate(self.body):
            if isinstance(step, affine.Reducing) or not self._after_reduce.isdisjoint(affine.inputs(step)):
                self._after_reduce.add(number)
        self.reads = {n: self.locate(s.tensor, s.index) for n, s in enumerate(self.body) if isinstance(s, Load)}
        self.result = buffers[self.stage.name]
        self.written, _ = self.locate(self.stage.name, axes(RESULT, self.stage.shape))

    def locate(self, tensor: Ref, index: tuple[Index, ...]) -> tuple[Index, list[Guard]]:
        """A cell's address in the nest's own axes, and the guards that it needs."""
        slot = self.slots[tensor]
        moved = [part.substitute(self.local) for part in index]
        guards = [
            (new, size)
            for dimension, (old, new, size) in enumerate(zip(index, moved, slot.shape, strict=True))
            if not old.is_within(size) or (self._ends and dimension not in slot.tiled)
        ]
        for dimension, origin in zip(slot.tiled, self.origins, strict=False):
            moved[dimension] -= origin
        return slot.layout.address(moved, slot.stored_shape), guards

    def placed(self, index: Index, point: Point) -> Index:
        """An index of the nest's axes at a point, in terms of the kernel's variables."""
        values = dict(point.at)
        for name in sorted(name for name in index.names() if name.is_lookup):
            step = self.body[name.number]
            assert isinstance(step, affine.Position)
            values[name] = self.p.axis(self.value(name.number, point).text, step.extent)
        return index.substitute(values)

    def source(self, number: int, point: Point) -> tuple[Buffer, Index, str]:
        """Where a load reads, and the condition under which it does. An empty one always holds."""
        load, (address, guards) = self.body[number], self.reads[number]
        assert isinstance(load, Load)
        guard = self.p.within([(self.placed(index, point), size) for index, size in guards])
        return self.buffers[load.tensor], self.placed(address, point), guard

    def _loads(self, number: int, load: Load, points: Sequence[Point]) -> list[Value]:
        if 0 in self.slots[load.tensor].shape:
            return [self.p.constant(load.dtype, 0)] * len(points)
        buffers, addresses, guards = zip(*(self.source(number, point) for point in points), strict=True)
        return list(buffers[0].load(self.p, addresses, guards))

    def _compute(self, number: int, point: Point) -> Value:
        p, step = self.p, self.body[number]
        match step:
            case affine.Const(dtype, value):
                return p.constant(dtype, value)
            case Load():
                return self._loads(number, step, [point])[0]
            case affine.IndexValue(index):
                return p.let(DType.I64, p.index(self.placed(index.substitute(self.local), point)))
            case affine.Within(index, extent):
                return p.let(
                    DType.BOOL, p.within([(self.placed(index.substitute(self.local), point), extent)]) or "true"
                )
            case affine.Position(operand, extent):
                given = self.value(operand, point)
                return p.let(DType.I64, f"{given} < 0 ? 0 : {given} < {extent} ? {given} : {extent - 1}")
            case affine.Apply(dtype, function, operands):
                return functions.apply(p, function, [self.value(operand, point) for operand in operands], dtype)
            case affine.Reduce() | affine.Dot() | affine.Scatter():
                assert point.total is not None
                return p.now(step.dtype, point.total.text)

    def _key(self, number: int, point: Point) -> tuple[object, ...]:
        total = point.total if number in self._after_reduce else None
        return number, total, *(point.at[name] for name in self.varies[number])

    def value(self, number: int, point: Point) -> Value:
        """Computed once for all the points in scope that share it, which is what makes a register tile."""
        return self.p.once(self._key(number, point), lambda: self._compute(number, point))

    def values(self, number: int, points: Sequence[Point]) -> list[Value]:
        """A step at several points. Where those that follow each other read neighbouring cells, a vector is loaded."""
        for needed in affine.reachable(self.body, [number], through_reduce=False):
            if isinstance(load := self.body[needed], Load):
                keyed = {self._key(needed, point): point for point in points}
                missing = {key: point for key, point in keyed.items() if not self.p.knows(key)}
                loaded = self._loads(needed, load, list(missing.values())) if missing else []
                for key, value in zip(missing, loaded, strict=True):
                    self.p.remember(key, value)
        return [self.value(number, point) for point in points]

    def store(self, points: Sequence[Point]) -> None:
        """The stage's last step. Everything is read before anything is written, so the loads can overlap."""
        values = self.values(len(self.body) - 1, points)
        conditions = [self.p.within(self.exists(point)) for point in points]
        for condition, run in groupby(range(len(points)), key=conditions.__getitem__):
            cells = list(run)
            with self.p.when(condition):
                addresses = [self.placed(self.written, points[n]) for n in cells]
                self.result.store(self.p, addresses, [values[n] for n in cells])

    def exists(self, point: Point) -> list[Guard]:
        """The guards under which the result has a cell at a point of the task."""
        in_scratch = self.slots[self.stage.name].tiled
        return [] if in_scratch else [(self.placed(index, point), extent) for index, extent in self._ends]

    @property
    def reduce(self) -> affine.Reducing:
        assert self.stage.reduce is not None
        return self.stage.reduce

    def start(self) -> Value:
        """What the reduction gives for no terms."""
        return self.p.constant(self.reduce.dtype, neutral(self.reduce.reduction, self.reduce.dtype))

    def combined(self, first: Value, second: Value) -> str:
        return functions.expression(self.p, ACCUMULATE[self.reduce.reduction], [first, second])

    def limit(self, point: Point) -> tuple[Index, Value] | None:
        """A term counts only if this index is below this value."""
        if not (limit := self.stage.limit):
            return None
        return self.placed(limit.index.substitute(self.local), point), self.value(limit.bound, point)

    def counts(self, point: Point) -> str:
        """The condition under which the term at a point counts, or nothing if there is no limit."""
        return f"{self.p.index(limit[0])} < {limit[1]}" if (limit := self.limit(point)) else ""
