"""Writes the code of a stage's steps at one point of its nest. A target adds how it loads, stores and indexes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import repeat
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import affine
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import ACCUMULATE, neutral
from ocannlc.formats.ir.indexing.axes import LOOKUP, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, axis, unflatten
from ocannlc.formats.ir.indexing.symbolic import is_free, is_plural, largest
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.codegen.common import functions
from ocannlc.passes.codegen.common.jobs import Job
from ocannlc.passes.codegen.common.values import CodeWriter, Value

ROW, COLUMN = AxisName("m"), AxisName("n")
"""The axes `Tiling.down`, taken as one, and the axes `Tiling.across`, taken as one."""
LANE = AxisName("lane")
"""The axis that runs across a CPU's vector."""

_TRUTHS = ("true", "false")
# Each comparison holds where the difference of its operands, times a sign, is at least so much.
_ORDERS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
_SMALL = 1 << 24

Coordinates = Mapping[AxisName, Index]


@frozen
class Block:
    """A range of rows or columns, whose length is known when the code is written."""

    start: Index
    length: int
    # At the end of a free extent, a block of columns is one vector, and these of its lanes are real.
    tail: Value | None = None


@frozen
class Point:
    """An index for each axis of the nest that a step varies with. Each must lie within its axis when the code runs."""

    at: Coordinates
    # The reduction's result here, once there is one. The steps that follow it are the epilogue.
    total: Value | None = None
    # On a CPU a point is a vector of so many real lanes, from `at[COLUMN]` on.
    filled: int = 1
    # On a CPU, the rows of the point's register tile, if their code is unrolled.
    tile_rows: Block | None = None
    # As `Block.tail`.
    tail: Value | None = None

    def but(self, changed: Coordinates) -> "Point":
        return Point({**self.at, **changed}, self.total, self.filled, self.tile_rows, self.tail)


@frozen
class Access:
    """A cell's address in the nest's axes, and the guards without which it may lie outside its tensor."""

    address: Index
    guards: list[Guard]


class BodyEmitter(ABC):
    """A nest's axes are `ROW`, `COLUMN`, and the stage's others: `outer` ones of the result, and `reduced` ones.

    Their `extents` span one task's part of the stage, which starts at `origins` along the axes of the grid.
    A step is given by its number in the stage's body.
    """

    def __init__(self, out: CodeWriter, job: Job, origins: Sequence[Index]) -> None:
        self.out, self.job, self.origins = out, job, origins
        self.stage, self.tiling, self.steps, self.slots = job.stage, job.tiling, job.stage.body, dict(job.slots)
        self.extents = job.task_extents()
        # Each of the stage's axes, in terms of the nest's.
        self.local = {name: axis(name, extent) for name, extent in self.extents.items()}
        for name, merged in ((ROW, self.tiling.down), (COLUMN, self.tiling.across)):
            sizes = [self.extents.pop(each) for each in merged]
            self.extents[name] = prod(sizes)
            self.local.update(zip(merged, unflatten(axis(name, prod(sizes)), sizes), strict=True))
        # The ends of the stage that a short task reaches beyond, if it runs a whole task's code.
        self.overhangs: list[Guard] = []
        for bound, origin, (extent, _) in zip(job.bound, origins, job.grid, strict=True):
            index = self.local[job.stage.axis(bound)] = self.local[job.stage.axis(bound)] + origin
            if not is_free(extent) and not index.is_within(extent):
                self.overhangs.append((index, extent))
        self.outer = [name for name in map(RESULT.axis, job.result.layout.axes) if name in self.extents]
        self.reduced = [name for name in self.extents if name.is_reduced]
        # Whether the columns are terms of the reduction, so that lanes or threads must be folded at the end.
        self.horizontal = any(name.is_reduced for name in self.tiling.across)
        merged_into = dict.fromkeys(self.tiling.down, ROW) | dict.fromkeys(self.tiling.across, COLUMN)
        # For each step, the axes of the nest that it varies with.
        self.varies = [sorted({merged_into.get(n, n) for n in names}) for names in affine.dependencies(self.steps)]
        self._epilogue: set[int] = set()
        for number, step in enumerate(self.steps):
            if isinstance(step, affine.Reducing) or not self._epilogue.isdisjoint(affine.inputs(step)):
                self._epilogue.add(number)
        self.loads = {number: step for number, step in enumerate(self.steps) if isinstance(step, affine.Load)}
        self.reads = {number: self._access(load.tensor, load.index) for number, load in self.loads.items()}
        self.written = self._access(self.stage.name, axes(RESULT, self.stage.shape)).address
        # Under a run-time limit, a term counts only where this index is below the limit's bound.
        self.limit_index = self.stage.limit.index.substitute(self.local) if self.stage.limit else ZERO
        # The axes of terms that it varies with. If there is none, a cell has all of its terms or none.
        self.limited_axes = self.limit_index.names() & {*self.reduced, *([COLUMN] if self.horizontal else [])}

    @abstractmethod
    def load(self, number: int, point: Point) -> Value: ...

    @abstractmethod
    def index_value(self, index: Index) -> Value: ...

    @abstractmethod
    def within(self, index: Index, extent: int) -> Value:
        """Whether `0 <= index < extent`."""

    @abstractmethod
    def as_index(self, position: Value, extent: int) -> Index:
        """A value that is known to lie in `range(extent)`, as an index."""

    def _access(self, tensor: Ref, index: tuple[Index, ...]) -> Access:
        slot = self.slots[tensor]
        moved, escaping = [part.substitute(self.local) for part in index], slot.layout.escapes(index, slot.shape)
        guards = [
            (moved[dimension], size)
            for dimension, size in enumerate(slot.shape)
            if dimension in escaping or (self.overhangs and dimension not in slot.tiled)
        ]
        for dimension, origin in zip(slot.tiled, self.origins, strict=False):
            moved[dimension] -= origin
        return Access(slot.layout.address(moved, slot.stored_shape), guards)

    def placed(self, index: Index, point: Point) -> Index:
        """An index of the nest's axes at a point, in terms of the code's variables."""
        at = dict(point.at)
        if point.filled > 1:
            at[COLUMN] += axis(LANE, point.filled)
        for name in sorted(name for name in index.names() if name.is_lookup):
            step = self.steps[name.number]
            assert isinstance(step, affine.Position)
            at[name] = self.as_index(self.value(name.number, point), step.extent)
        return index.substitute(at)

    def key(self, number: int, point: Point) -> tuple[object, ...]:
        """Two points have the same key for a step if its value is the same at both."""
        varies, total = self.varies[number], point.total if number in self._epilogue else None
        real_lanes = (point.filled, point.tail) if COLUMN in varies else None
        return number, total, real_lanes, *(point.at[name] for name in varies)

    def value(self, number: int, point: Point) -> Value:
        """A step is computed once for all the rows or columns that share it, which is what makes a register tile."""
        # This recurses along the longest chain of steps, so it avoids the two further frames of `once`.
        key = self.key(number, point)
        found: Value | None = self.out.known.get(key)
        if found is None:
            found = self.out.known[key] = self.compute(number, point)
        return found

    def _as_index(self, number: int) -> Index | None:
        """A step that only adds and subtracts small indices, as an index."""
        match self.steps[number]:
            case affine.IndexValue(index) if not is_free(*index.bounds()) and max(map(abs, index.bounds())) < _SMALL:
                return index
            case affine.Const(DType.I64, int(value)) if abs(value) < _SMALL:
                return ZERO + value
            case affine.Apply(DType.I64, "add" | "sub" as function, (left, right)):
                if (first := self._as_index(left)) is not None and (second := self._as_index(right)) is not None:
                    return first + second if function == "add" else first - second
        return None

    def _gap(self, function: str, operands: tuple[int, ...]) -> Index | None:
        """If this compares two indices, as a mask does: one that is negative just where the comparison fails."""
        if function not in _ORDERS:
            return None
        (sign, least), (first, second) = _ORDERS[function], map(self._as_index, operands)
        return None if first is None or second is None else (first - second) * sign - least

    def compute(self, number: int, point: Point) -> Value:
        match step := self.steps[number]:
            case affine.Const(dtype, value):
                return self.out.constant(dtype, value)
            case affine.Load():
                is_empty = 0 in self.slots[step.tensor].shape
                return self.out.constant(step.dtype, 0) if is_empty else self.load(number, point)
            case affine.IndexValue(index):
                return self.index_value(self.placed(index.substitute(self.local), point))
            case affine.Within(index, extent):
                return self.within(self.placed(index.substitute(self.local), point), extent)
            case affine.Position(operand, extent):
                return self.value(operand, point).max(0).min(extent - 1)
            case affine.Apply(dtype, "cast", (operand,)):
                return functions.cast(self.value(operand, point), dtype)
            case affine.Apply(dtype, "bitcast", (operand,)):
                return self.value(operand, point).reinterpret(dtype)
            case affine.Apply(_, "where", (test, chosen, otherwise)) if self.value(test, point).text in _TRUTHS:
                return self.value(chosen if self.value(test, point).text == "true" else otherwise, point)
            case affine.Apply(_, function, operands) if (gap := self._gap(function, operands)) is not None:
                # This needs no arithmetic in 64 bits.
                return self.within(self.placed(gap.substitute(self.local), point), max(gap.bounds()[1], 0) + 1)
            case affine.Apply(_, function, operands):
                return functions.apply(function, *map(self.value, operands, repeat(point)))
            case affine.Reduce() | affine.Dot() | affine.Scatter():
                assert point.total is not None
                return point.total

    @property
    def reduce(self) -> affine.Reducing:
        assert self.stage.reduce is not None
        return self.stage.reduce

    @property
    def term_loops(self) -> list[AxisName]:
        """The reduced axes that get a loop, with the innermost last."""
        return [name for name in self.reduced if is_plural(self.extents[name])] or self.reduced[:1]

    def neutral(self) -> Value:
        """What an accumulator starts from."""
        return self.out.constant(self.reduce.dtype, neutral(self.reduce.reduction, self.reduce.dtype))

    def combine(self, first: Value, second: Value) -> Value:
        return functions.apply(ACCUMULATE[self.reduce.reduction], first, second)

    def folded(self, parts: Sequence[Value]) -> Value:
        """Reduces partial results. The upper half is folded onto the lower until one is left."""
        while half := len(parts) // 2:
            parts = [*map(self.combine, parts[:half], parts[half:]), *parts[2 * half :]]
        return parts[0]

    def limit_at(self, point: Point) -> tuple[Index, Value]:
        """The term at a point counts only if this index is below this bound."""
        assert self.stage.limit is not None
        return self.placed(self.limit_index, point), self.value(self.stage.limit.bound, point)

    @property
    def scatter_row(self) -> Index:
        """The row of the result that a scatter's term goes to."""
        assert isinstance(self.reduce, affine.Scatter)
        return axis(LOOKUP.axis(self.reduce.into), largest(self.stage.shape[0], 1))

    @property
    def scatter_address(self) -> Index:
        return self.written.substitute({RESULT.axis(0): self.scatter_row})
