"""Loads and stores at an index expression: one scalar, one vector, a gather, or a transposed block."""

from collections.abc import Sequence
from functools import partial, reduce

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.index import ZERO, Index, axis
from ocannlc.passes.codegen.cpu.emitter import LANE, Emitter, Value, constant, mangled, scalar_type, type_of, vector
from ocannlc.passes.codegen.cpu.functions import cast


def first_lanes(e: Emitter, count: int) -> Value | None:
    """The mask of a vector that is only partly filled."""
    return None if count in (1, e.lanes) else vector(DType.BOOL, [lane < count for lane in range(e.lanes)])


def within(e: Emitter, index: Index, extent: int) -> Value:
    if index.is_within(extent):
        return constant(DType.BOOL, True)
    value = e.index(index)
    if value.lanes > 1 and max(*map(abs, index.bounds()), extent) < 1 << 30:
        value = cast(e, value, DType.I32)
    return e.binary("icmp ult", value, extent)


def any_lane(e: Emitter, tests: Sequence[Value]) -> Value:
    """Whether any lane of any of these booleans is true."""
    found = reduce(partial(e.binary, "or"), tests)
    return e.call(f"llvm.vector.reduce.or.v{found.lanes}i1", [found], DType.BOOL, 1) if found.lanes > 1 else found


def all_of(e: Emitter, conditions: Sequence[Value | None]) -> Value | None:
    found = None
    for condition in filter(None, conditions):
        found = condition if found is None else e.binary("and", found, condition)
    return found


def _opaque(e: Emitter, mask: Value) -> Value:
    """Under AVX2, LLVM 22 turns a masked load into a plain one if it finds out late that the mask is all false."""
    if mask.text[0] != "%" or "avx2" not in e.cpu.features or "avx512f" in e.cpu.features:
        return mask
    signs = e.convert("sext", mask, BY_NAME[f"i{256 // mask.lanes}"])
    hidden = e.emit(
        f'call {signs.type} asm "", "=x,0"({signs}) nounwind willreturn memory(none)', signs.dtype, mask.lanes
    )
    return e.binary("icmp slt", hidden, 0)


@frozen
class Buffer:
    pointer: str
    dtype: DType
    # Of its cells, if that is less than their size.
    alignment: int = 0

    @property
    def align(self) -> int:
        return self.alignment or self.stored.size

    @property
    def stored(self) -> DType:
        return DType.U8 if self.dtype is DType.BOOL else self.dtype

    def at(self, e: Emitter, address: Index) -> str:
        """A pointer, or a vector of them. The constant comes last, to become the instruction's offset."""
        pointer, kind = self.pointer, "ptr"
        for part in (address - address.offset, ZERO + address.offset):
            if part != ZERO:
                step = e.index(part)
                text = f"getelementptr {scalar_type(self.stored)}, {kind} {pointer}, {step}"
                pointer, kind = e.emit(text, DType.I64).text, f"<{e.lanes} x ptr>" if step.lanes > 1 else kind
        return pointer

    def _masked(self, e: Emitter, verb: str, address: Index, mask: Value | None, value: Value) -> str:
        """A masked load or store if the lanes are consecutive, and otherwise a gather or a scatter."""
        kind, suffix = "ptr", "p0"
        if self._lane_stride(e, address) == 1:
            address = address.substitute({LANE: ZERO})
        else:
            verb, kind, suffix = ({"load": "gather", "store": "scatter"}[verb], f"<{e.lanes} x ptr>", f"v{e.lanes}p0")
        mask = _opaque(e, e.splat(mask or constant(DType.BOOL, True), e.lanes))
        place = [(kind, self.at(e, address)), ("i32", str(self.align)), (mask.type, mask.text)]
        name, cells = f"llvm.masked.{verb}.{mangled(self.stored, e.lanes)}.{suffix}", (value.type, value.text)
        if verb in ("load", "gather"):
            return e.call_text(value.type, name, [*place, cells])
        return e.call_text("void", name, [cells, *place])

    def _lane_stride(self, e: Emitter, address: Index) -> int | None:
        looked_up = any(e.axes[name].lanes > 1 for name in address.names() - {LANE})
        return None if looked_up else address.stride(LANE)

    def _is_strided(self, e: Emitter, stride: int | None) -> bool:
        """Without AVX-512, LLVM takes a gather apart, and by then has forgotten that its lanes are evenly spaced."""
        return stride not in (None, 1) and "avx512f" not in e.cpu.features

    def _plain_load(self, e: Emitter, address: Index, lanes: int) -> Value:
        pointer, stored = self.at(e, address.substitute({LANE: ZERO})), self.stored
        return e.emit(f"load {type_of(stored, lanes)}, ptr {pointer}, align {self.align}", stored, lanes)

    def _plain_store(self, e: Emitter, address: Index, value: Value) -> None:
        e.effect(f"store {value}, ptr {self.at(e, address.substitute({LANE: ZERO}))}, align {self.align}")

    def load(self, e: Emitter, address: Index, guard: Value | None, filled: int) -> Value:
        """Zero where the guard fails. Nothing is read there, nor in the lanes beyond those that are filled."""
        stored, stride, zero = self.stored, self._lane_stride(e, address), constant(self.stored, 0)
        tail = first_lanes(e, filled)
        if stride == 0 and (guard is None or guard.lanes == 1):
            pointer = self.at(e, address)
            if guard is not None:
                # The first cell always exists, and is read in place of one that does not.
                pointer = e.emit(f"select {guard}, ptr {pointer}, ptr {self.pointer}", DType.I64).text
            value = e.emit(f"load {scalar_type(stored)}, ptr {pointer}, align {self.align}", stored)
            value = value if guard is None else e.select(guard, value, zero)
        elif stride == 0:
            assert guard is not None
            anywhere = e.call(f"llvm.vector.reduce.or.v{e.lanes}i1", [all_of(e, [guard, tail]) or guard], DType.BOOL, 1)
            value = e.select(guard, cast(e, self.load(e, address, anywhere, 1), stored), zero)
        elif stride == 1 and guard is None and tail is None:
            value = self._plain_load(e, address, e.lanes)
        elif stride == 1 and guard is None and filled.bit_count() == 1:
            short = self._plain_load(e, address, filled)
            value = e.shuffle(short, e.splat(zero, filled), [min(lane, filled) for lane in range(e.lanes)])
        elif guard is None and self._is_strided(e, stride):
            value = e.splat(zero, e.lanes)
            for lane in range(filled):
                cell = self._plain_load(e, address.substitute({LANE: ZERO + lane}), 1)
                value = e.emit(f"insertelement {value}, {cell}, i64 {lane}", stored, e.lanes)
        else:
            text = self._masked(e, "load", address, all_of(e, [guard, tail]), e.splat(zero, e.lanes))
            value = e.emit(text, stored, e.lanes)
        return cast(e, value, self.dtype)

    def load_pairs(self, e: Emitter, address: Index, filled: int) -> Value | None:
        """Each 16-bit cell with the next as one word, if the lanes' words are the same or consecutive."""
        if (stride := self._lane_stride(e, address)) not in (0, 2):
            return None
        words = Buffer(self.at(e, address.substitute({LANE: ZERO})), DType.U32, self.align)
        return words.load(e, axis(LANE, filled) if stride else ZERO, None, filled)

    def store(self, e: Emitter, address: Index, value: Value, filled: int) -> None:
        stride, tail = self._lane_stride(e, address), first_lanes(e, filled)
        value = e.splat(cast(e, value, self.stored), 1 if stride == 0 else e.lanes)
        if stride == 0 or (stride == 1 and tail is None):
            self._plain_store(e, address, value)
        elif stride == 1 and "avx512f" not in e.cpu.features:
            # Without mask registers, a masked store is slower than a few short ones.
            for size in (1 << bit for bit in range(filled.bit_length()) if filled >> bit & 1):
                start = filled & -2 * size
                self._plain_store(e, address + start, e.shuffle(value, value, range(start, start + size)))
        elif self._is_strided(e, stride):
            for lane in range(filled):
                self._plain_store(e, address.substitute({LANE: ZERO + lane}), e.shuffle(value, value, [lane]))
        else:
            e.effect(self._masked(e, "store", address, tail, value))

    def prefetch(self, e: Emitter, address: Index) -> None:
        """Into the second-level cache. It cannot fault, so the address may lie past the end."""
        arguments = [("ptr", self.at(e, address)), ("i32", "0"), ("i32", "2"), ("i32", "1")]
        e.effect(e.call_text("void", "llvm.prefetch.p0", arguments))


def transposed(e: Emitter, columns: Sequence[Value]) -> list[Value]:
    """The rows of a square block, by swapping ever smaller blocks across its diagonal."""
    lanes, zero = e.lanes, e.splat(constant(columns[0].dtype, 0), e.lanes)
    rows = [e.splat(column, lanes) for column in columns] + [zero] * (lanes - len(columns))
    size = lanes // 2
    while size:
        for upper in (row for row in range(lanes) if not row & size):
            first, second = rows[upper], rows[upper + size]
            rows[upper] = e.shuffle(first, second, [n + lanes - size if n & size else n for n in range(lanes)])
            rows[upper + size] = e.shuffle(first, second, [n + lanes if n & size else n + size for n in range(lanes)])
        size //= 2
    return rows
