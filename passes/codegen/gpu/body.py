"""A stage's steps on a GPU, where a point of the nest is one cell of one thread."""

from collections.abc import Mapping, Sequence

from ocannlc.formats.ir.affine import Apply, Reducing, inputs, reachable
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import ACCUMULATE
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.codegen.common.body import COLUMN, ROW, BodyEmitter, Point
from ocannlc.passes.codegen.common.jobs import Job
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.access import Buffer
from ocannlc.passes.codegen.gpu.functions import GpuPrinter


class GpuBody(BodyEmitter):
    """A condition is an expression in C, and an empty one always holds."""

    out: GpuPrinter

    def __init__(self, out: GpuPrinter, job: Job, buffers: Mapping[Ref, Buffer], origins: Sequence[Index]) -> None:
        super().__init__(out, job, origins)
        self.buffers, self.result = buffers, buffers[job.stage.name]

    def key(self, number: int, point: Point) -> tuple[object, ...]:
        """Several bodies share a scope where maps ride on a product."""
        return self.result.pointer, *super().key(number, point)

    def index_value(self, index: Index) -> Value:
        return self.out.let(DType.I64, self.out.index(index))

    def within(self, index: Index, extent: int) -> Value:
        return self.out.let(DType.BOOL, self.out.within([(index, extent)]) or "true")

    def as_index(self, position: Value, extent: int) -> Index:
        return self.out.axis(position.text, extent)

    def compute(self, number: int, point: Point) -> Value:
        value = super().compute(number, point)
        # An accumulator is a variable, so the epilogue takes a copy of it.
        return self.out.now(value.dtype, value.text) if isinstance(self.steps[number], Reducing) else value

    def tile_counts(self, height: int, width: int) -> dict[AxisName, int]:
        """How many of a block's tiles there are along each axis, outermost first."""
        sizes = {name: 1 for name in self.outer if name != RESULT.axis(0) or not self.stage.scatters}
        order = [ROW] if self.horizontal else [ROW, COLUMN] if self.tiling.rows_outside else [COLUMN, ROW]
        sizes |= {name: height if name == ROW else width for name in order}
        return {name: -(-self.extents[name] // size) for name, size in sizes.items()}

    def source(self, number: int, point: Point) -> tuple[Index, str]:
        """The address that a load reads, and the condition under which it does."""
        read = self.reads[number]
        condition = self.out.within([(self.placed(index, point), size) for index, size in read.guards])
        return self.placed(read.address, point), condition

    def _load_together(self, number: int, points: Sequence[Point]) -> list[Value]:
        addresses, conditions = zip(*(self.source(number, point) for point in points), strict=True)
        return self.buffers[self.loads[number].tensor].load(addresses, conditions)

    def load(self, number: int, point: Point) -> Value:
        return self._load_together(number, [point])[0]

    def values(self, number: int, points: Sequence[Point]) -> list[Value]:
        """A step at several points. Where those that follow each other read neighbouring cells, a vector is loaded."""
        steps = reachable(self.steps, [number], through_reduce=False)
        loads = (n for n in steps if n in self.loads and 0 not in self.slots[self.loads[n].tensor].shape)
        for needed in (*loads, *filter(self._rounds_in_pairs, steps)):
            keyed = {self.key(needed, point): point for point in points}
            if missing := {key: point for key, point in keyed.items() if key not in self.out.known}:
                together = self._load_together if needed in self.loads else self._round_together
                # An odd one out is rounded alone.
                self.out.known.update(zip(missing, together(needed, [*missing.values()]), strict=False))
        return [self.value(number, point) for point in points]

    def _rounds_in_pairs(self, number: int) -> bool:
        match self.steps[number]:
            case Apply(DType.F16 | DType.BF16, "cast", (operand,)):
                return bool(self.out.hardware) and self.steps[operand].dtype is DType.F32
        return False

    def _round_together(self, number: int, points: Sequence[Point]) -> list[Value]:
        step = self.steps[number]
        return ptx.rounded_in_pairs(self.out, [self.value(inputs(step)[0], point) for point in points], step.dtype)

    def store(self, points: Sequence[Point]) -> None:
        """Computes the stage's last step, and stores it. All is read before any is written, so the loads overlap."""
        values = self.values(len(self.steps) - 1, points)
        for run in self.out.runs_within([(n, self.exists(point)) for n, point in enumerate(points)]):
            self.result.store([self.placed(self.written, points[n]) for n in run], [values[n] for n in run])

    def exists(self, point: Point) -> list[Guard]:
        """The guards under which the result has a cell at a point. Scratch has the whole tile's."""
        return [] if self.job.result.tiled else [(self.placed(index, point), size) for index, size in self.overhangs]

    def accumulated(self, accumulator: Value, *factors: Value) -> str:
        """An expression for an accumulator with one more term, or with one more product of two factors."""
        if len(factors) == 2:
            return self.out.expression("fma", [*factors, accumulator])
        return self.out.expression(ACCUMULATE[self.reduce.reduction], [accumulator, *factors])

    def counts(self, point: Point) -> str:
        """The condition under which a run-time limit lets the term at a point count."""
        if not self.stage.limit:
            return ""
        index, bound = self.limit_at(point)
        return f"{self.out.index(index)} < {bound}"
