"""Loads and stores at an index expression: one scalar, one vector, a gather, or a transposed block."""

from collections.abc import Sequence
from functools import partial, reduce

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.index import ZERO, Index, axis
from ocannlc.passes.codegen.common.body import LANE
from ocannlc.passes.codegen.cpu.emitter import Emitter, Value, constant, mangled, scalar_type, type_of, vector
from ocannlc.passes.codegen.cpu.functions import convert


def first_lanes(out: Emitter, count: int) -> Value | None:
    """The mask of a vector that is only partly filled."""
    return None if count in (1, out.lanes) else vector(DType.BOOL, [lane < count for lane in range(out.lanes)])


def any_lane(out: Emitter, tests: Sequence[Value]) -> Value:
    """Whether any lane of any of these booleans is true."""
    found = reduce(partial(out.binary, "or"), tests)
    return out.call(f"llvm.vector.reduce.or.v{found.lanes}i1", [found], DType.BOOL, 1) if found.lanes > 1 else found


def all_of(out: Emitter, conditions: Sequence[Value | None]) -> Value | None:
    given = list(filter(None, conditions))
    return reduce(partial(out.binary, "and"), given) if given else None


def _opaque(out: Emitter, mask: Value) -> Value:
    """Under AVX2, LLVM 22 turns a masked load into a plain one if it finds out late that the mask is all false."""
    if mask.text[0] != "%" or "avx2" not in out.cpu.features or "avx512f" in out.cpu.features:
        return mask
    signs = out.convert("sext", mask, BY_NAME[f"i{256 // mask.lanes}"])
    hidden = out.emit(
        f'call {signs.type} asm "", "=x,0"({signs}) nounwind willreturn memory(none)', signs.dtype, mask.lanes
    )
    return out.binary("icmp slt", hidden, 0)


@frozen
class Buffer:
    pointer: str
    dtype: DType
    # The alignment of its cells, if that is less than their size.
    alignment: int = 0

    @property
    def align(self) -> int:
        return self.alignment or self.stored.size

    @property
    def stored(self) -> DType:
        return DType.U8 if self.dtype is DType.BOOL else self.dtype

    def at(self, out: Emitter, address: Index) -> str:
        """A pointer, or a vector of them. The constant comes last, to become the instruction's offset."""
        pointer, kind = self.pointer, "ptr"
        for part in (address - address.offset, ZERO + address.offset):
            if part != ZERO:
                step = out.index(part)
                text = f"getelementptr {scalar_type(self.stored)}, {kind} {pointer}, {step}"
                pointer, kind = out.emit(text, DType.I64).text, f"<{out.lanes} x ptr>" if step.lanes > 1 else kind
        return pointer

    def _masked(self, out: Emitter, verb: str, address: Index, mask: Value | None, value: Value) -> str:
        """A masked load or store if the lanes are consecutive, and otherwise a gather or a scatter."""
        kind, suffix = "ptr", "p0"
        if self._lane_stride(out, address) == 1:
            address = address.substitute({LANE: ZERO})
        else:
            verb, kind, suffix = (
                {"load": "gather", "store": "scatter"}[verb],
                f"<{out.lanes} x ptr>",
                f"v{out.lanes}p0",
            )
        mask = _opaque(out, out.splat(mask or constant(DType.BOOL, True), out.lanes))
        place = [(kind, self.at(out, address)), ("i32", str(self.align)), (mask.type, mask.text)]
        name, cells = f"llvm.masked.{verb}.{mangled(self.stored, out.lanes)}.{suffix}", (value.type, value.text)
        if verb in ("load", "gather"):
            return out.call_text(value.type, name, [*place, cells])
        return out.call_text("void", name, [cells, *place])

    def _lane_stride(self, out: Emitter, address: Index) -> int | None:
        looked_up = any(out.axes[name].lanes > 1 for name in address.names() - {LANE})
        return None if looked_up else address.stride(LANE)

    def _is_strided(self, out: Emitter, stride: int | None) -> bool:
        """Without AVX-512, LLVM takes a gather apart, and by then has forgotten that its lanes are evenly spaced."""
        return stride not in (None, 1) and "avx512f" not in out.cpu.features

    def _plain_load(self, out: Emitter, address: Index, lanes: int) -> Value:
        pointer, stored = self.at(out, address.substitute({LANE: ZERO})), self.stored
        return out.emit(f"load {type_of(stored, lanes)}, ptr {pointer}, align {self.align}", stored, lanes)

    def _plain_store(self, out: Emitter, address: Index, value: Value) -> None:
        out.effect(f"store {value}, ptr {self.at(out, address.substitute({LANE: ZERO}))}, align {self.align}")

    def load(self, out: Emitter, address: Index, guard: Value | None, filled: int) -> Value:
        """The result is zero where the guard fails. Nothing is read there, nor beyond the `filled` lanes."""
        stored, stride, zero = self.stored, self._lane_stride(out, address), constant(self.stored, 0)
        tail = first_lanes(out, filled)
        if stride == 0 and (guard is None or guard.lanes == 1):
            pointer = self.at(out, address)
            if guard is not None:
                # The first cell always exists, and is read in place of one that does not.
                pointer = out.emit(f"select {guard}, ptr {pointer}, ptr {self.pointer}", DType.I64).text
            value = out.emit(f"load {scalar_type(stored)}, ptr {pointer}, align {self.align}", stored)
            value = value if guard is None else out.select(guard, value, zero)
        elif stride == 0:
            assert guard is not None
            anywhere = any_lane(out, [all_of(out, [guard, tail]) or guard])
            value = out.select(guard, convert(out, self.load(out, address, anywhere, 1), stored), zero)
        elif stride == 1 and guard is None and tail is None:
            value = self._plain_load(out, address, out.lanes)
        elif stride == 1 and guard is None and filled.bit_count() == 1:
            short = self._plain_load(out, address, filled)
            value = out.shuffle(short, out.splat(zero, filled), [min(lane, filled) for lane in range(out.lanes)])
        elif guard is None and self._is_strided(out, stride):
            value = out.splat(zero, out.lanes)
            for lane in range(filled):
                cell = self._plain_load(out, address.substitute({LANE: ZERO + lane}), 1)
                value = out.emit(f"insertelement {value}, {cell}, i64 {lane}", stored, out.lanes)
        else:
            text = self._masked(out, "load", address, all_of(out, [guard, tail]), out.splat(zero, out.lanes))
            value = out.emit(text, stored, out.lanes)
        return convert(out, value, self.dtype)

    def load_pairs(self, out: Emitter, address: Index, filled: int) -> Value | None:
        """Each 16-bit cell with the next as one word, if the lanes' words are the same or consecutive."""
        if (stride := self._lane_stride(out, address)) not in (0, 2):
            return None
        words = Buffer(self.at(out, address.substitute({LANE: ZERO})), DType.U32, self.align)
        return words.load(out, axis(LANE, filled) if stride else ZERO, None, filled)

    def store(self, out: Emitter, address: Index, value: Value, filled: int) -> None:
        stride, tail = self._lane_stride(out, address), first_lanes(out, filled)
        value = out.splat(convert(out, value, self.stored), 1 if stride == 0 else out.lanes)
        if stride == 0 or (stride == 1 and tail is None):
            self._plain_store(out, address, value)
        elif stride == 1 and "avx512f" not in out.cpu.features:
            # Without mask registers, a masked store is slower than a few short ones.
            for size in (1 << bit for bit in range(filled.bit_length()) if filled >> bit & 1):
                start = filled & -2 * size
                self._plain_store(out, address + start, out.shuffle(value, value, range(start, start + size)))
        elif self._is_strided(out, stride):
            for lane in range(filled):
                self._plain_store(out, address.substitute({LANE: ZERO + lane}), out.shuffle(value, value, [lane]))
        else:
            out.effect(self._masked(out, "store", address, tail, value))

    def prefetch(self, out: Emitter, address: Index) -> None:
        """Fetches a line into the second-level cache. It cannot fault, so the address may lie past the end."""
        arguments = [("ptr", self.at(out, address)), ("i32", "0"), ("i32", "2"), ("i32", "1")]
        out.effect(out.call_text("void", "llvm.prefetch.p0", arguments))


def transposed(out: Emitter, columns: Sequence[Value]) -> list[Value]:
    """The rows of a square block, by swapping ever smaller blocks across its diagonal."""
    lanes, zero = out.lanes, out.splat(constant(columns[0].dtype, 0), out.lanes)
    rows = [out.splat(column, lanes) for column in columns] + [zero] * (lanes - len(columns))
    size = lanes // 2
    while size:
        for upper in (row for row in range(lanes) if not row & size):
            first, second = rows[upper], rows[upper + size]
            rows[upper] = out.shuffle(first, second, [n + lanes - size if n & size else n for n in range(lanes)])
            rows[upper + size] = out.shuffle(first, second, [n + lanes if n & size else n + size for n in range(lanes)])
        size //= 2
    return rows
