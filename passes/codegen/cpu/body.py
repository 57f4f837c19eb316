"""A stage's steps on a CPU, where a point of the nest is one vector in one row of a register tile."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ocannlc.formats.ir.affine import Apply, Const
from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.indexing.axes import GRID, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis
from ocannlc.formats.ir.indexing.symbolic import is_free, surely
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.codegen.common.body import LANE, BodyEmitter, Point
from ocannlc.passes.codegen.common.jobs import Job, task_length
from ocannlc.passes.codegen.common.values import Value, where
from ocannlc.passes.codegen.cpu.access import Buffer, all_of, first_lanes
from ocannlc.passes.codegen.cpu.emitter import Emitter
from ocannlc.passes.codegen.cpu.turning import load_turned
from ocannlc.passes.common.stages import side_by_side


class CpuBody(BodyEmitter):
    out: Emitter

    def __init__(self, out: Emitter, job: Job) -> None:
        origins = []
        for number, ((extent, tile), is_short) in enumerate(zip(job.grid, job.ragged, strict=True)):
            out.axes[GRID.axis(number)] = out.value(f"%g{number}", DType.I64)
            if is_free(extent):
                out.sizes[task_length(number)] = out.value(task_length(number), DType.I64)
                origins.append(axis(GRID.axis(number), -(-extent // job.granules[number])) * job.granules[number])
            else:
                origins.append((ZERO + extent // tile if is_short else axis(GRID.axis(number), extent // tile)) * tile)
        out.sizes.update((symbol.name, out.value(f"%free{n}", DType.I64)) for n, symbol in enumerate(job.symbols))
        super().__init__(out, job, origins)
        self.buffers = {
            name: Buffer(out, f"%{name}", slot.dtype, slot.cells, is_written=job.in_place or name == job.stage.name)
            for name, slot in job.slots
        }
        self.result = self.buffers[job.stage.name]
        across, layout = job.tiling.across, job.result.layout
        tasks_have_whole_vectors = all(
            RESULT.axis(bound) not in across or tile % out.lanes == 0
            for bound, (_, tile) in zip(job.bound, job.grid, strict=True)
        )
        self.padded = layout.across or (layout.order[-1:] if layout.multiple > 1 else ())
        self.ends_in_padding = tasks_have_whole_vectors and across == tuple(map(RESULT.axis, self.padded))

    def index_value(self, index: Index) -> Value:
        return self.out.index(index)

    def within(self, index: Index, extent: int) -> Value:
        if index.is_within(extent):
            return self.out.constant(DType.BOOL, True)
        if surely(index.bounds()[1], -1) or surely(extent, index.bounds()[0]):
            return self.out.constant(DType.BOOL, False)
        value = self.out.index(index)
        sizes = (*index.bounds(), extent)
        if value.lanes > 1 and not is_free(*sizes) and max(map(abs, sizes)) < 1 << 30:
            value = value.convert(DType.I32)
        return self.out.binary("icmp ult", value, extent)

    def as_index(self, position: Value, extent: int) -> Index:
        return self.out.as_index(position, extent)

    def compute(self, number: int, point: Point) -> Value:
        match self.steps[number]:
            case Const(dtype, value) if math.isnan(value):
                # Its bits are hidden from LLVM, to which one NaN is as good as another.
                return self.out.hidden_constant(dtype, math.nan)
            case Apply(dtype, "pair" | "quad", parts):
                return self._word(parts, point).reinterpret(dtype)
            case Apply(DType.F32, "cast", (code,)) if (looked_up := self._nibble_as_float(code, point)) is not None:
                return looked_up
        return super().compute(number, point)

    def _nibble_as_float(self, code: int, point: Point, zero: int = 0) -> Value | None:
        """With 16 lanes, one permutation looks up what a mask, a subtraction and a conversion would compute."""
        match self.steps[code] if self.out.cpu.vector_bytes == 64 else None:
            case Apply(DType.I32, "sub", (inner, known)) if isinstance(step := self.steps[known], Const):
                is_small = isinstance(step.value, int) and abs(step.value) < 256
                return self._nibble_as_float(inner, point, zero + int(step.value)) if is_small else None
            case Apply(DType.I32, "cast", (inner,)):
                return self._nibble_as_float(inner, point, zero)
            case Apply(DType.I32 | DType.U32 as dtype, "nibble", (words, part)):
                if (places := self.value(words, point) >> (self.value(part, point) & 7) * 4).lanes == 16:
                    codes = [n - 16 if dtype.is_signed and n > 7 else n for n in range(16)]
                    cells = ", ".join(str(self.out.constant(DType.F32, n - zero)) for n in codes)
                    table = self.out.value(f"<{cells}>", DType.F32, 16)
                    return self.out.call("llvm.x86.avx512.permvar.sf.512", [table, places], DType.F32, 16)
        return None

    def combine(self, first: Value, second: Value) -> Value:
        reduction, term = self.reduce.reduction, self.steps[self.reduce.operands[0]]
        if reduction == "sum" and first.dtype is DType.F16:
            return (self.out.as_half(first) + self.out.as_half(second)).reinterpret(DType.F16)
        if reduction == "max" and isinstance(term, Apply) and term.function == "abs" and term.dtype.is_float:
            # This is one instruction: the bits of absolute values are in order as integers, with NaN on top.
            word = BY_NAME[f"i{8 * first.dtype.size}"]
            return first.reinterpret(word).max(second.reinterpret(word)).reinterpret(first.dtype)
        return super().combine(first, second)

    def load(self, number: int, point: Point) -> Value:
        out, tensor, read = self.out, self.loads[number].tensor, self.reads[number]
        if not read.guards and (row := load_turned(self.buffers[tensor], read.address, point)) is not None:
            return row
        if not read.guards and self._is_padded(tensor, read.address, point):
            point = replace(point, filled=out.lanes, tail=None)
        guards = [(self.placed(index, point), size) for index, size in read.guards]
        inside = all_of([self.within(index, size) for index, size in guards if not index.is_within(size)])
        address = self.placed(read.address, point)
        inside = all_of([inside, point.tail]) if LANE in address.names() else inside
        return self.buffers[tensor].load(address, inside, point.filled)

    def _word(self, parts: Sequence[int], point: Point) -> Value:
        """A u32 of narrow values. It is one load if they lie side by side."""
        if point.tail is None and (tensor := side_by_side(self.stage, parts, self._plain_address)):
            address = self.placed(self.reads[parts[0]].address, point)
            if (loaded := self.buffers[tensor].load_words(address, point.filled)) is not None:
                return loaded
        bits = 32 // len(parts)
        cells = (self.value(part, point).reinterpret(BY_NAME[f"u{bits}"]).convert(DType.U32) for part in parts)
        return reduce(operator.or_, (cell << bits * number for number, cell in enumerate(cells)))

    def _plain_address(self, load: int) -> Index | None:
        return None if self.reads[load].guards else self.reads[load].address

    def _is_padded(self, tensor: Ref, address: Index, point: Point) -> bool:
        """Whether a short vector starts a whole one in memory, which is quicker to move and needs no mask."""
        slot, lanes = self.slots[tensor], self.out.lanes
        is_short = point.tail is not None or 1 < point.filled < lanes
        if not is_short or not slot.shape or slot.layout.physical_shape(slot.stored_shape)[-1] % lanes:
            return False
        if any(name.is_lookup for name in address.names()):
            return False
        whole = self.placed(address, replace(point, filled=lanes))
        return whole.stride(LANE) == 1 and whole.substitute({LANE: ZERO}) % lanes == ZERO

    def store(self, point: Point, known: Value | None = None) -> None:
        """Computes the stage's last step, unless that is known, and stores it."""
        out, value = self.out, self.value(len(self.steps) - 1, point) if known is None else known
        real = first_lanes(out, point.filled) if point.tail is None else point.tail
        if real is not None and self.ends_in_padding and self._is_padded(self.stage.name, self.written, point):
            # Left as it is, the padding might hold subnormals, which would slow whoever loads it.
            value, point = where(real, value, 0), replace(point, filled=out.lanes, tail=None)
        self.result.store(self.placed(self.written, point), value, point.filled, point.tail)
