"""Loads and stores at an index expression: one scalar, one vector, a gather, or a transposed block."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from math import gcd

from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, Terms, axis
from ocannlc.formats.ir.indexing.symbolic import Count, is_free, typical
from ocannlc.formats.ir.scheduled import MOST_SHUFFLED
from ocannlc.formats.memo import remembered
from ocannlc.formats.targets.machine import PAGE_BYTES
from ocannlc.passes.codegen.common.body import LANE
from ocannlc.passes.codegen.common.values import Value, primitive, where
from ocannlc.passes.codegen.cpu.emitter import Emitter, mangled, type_of
from ocannlc.passes.codegen.cpu.pointers import pointer_at
from ocannlc.passes.codegen.cpu.shuffling import can_permute, looked_up, shuffled


def first_lanes(out: Emitter, count: int) -> Value | None:
    """The mask of a vector that is only partly filled."""
    return None if count in (1, out.lanes) else out.vector(DType.BOOL, [lane < count for lane in range(out.lanes)])


def across_lanes(out: Emitter, function: str, values: Sequence[Value]) -> Value:
    """The `or`, or the signed `min` or `max`, of all the lanes of all these values."""
    found = reduce(partial(primitive, function), values)
    name = f"llvm.vector.reduce.{function if function == 'or' else 's' + function}.{mangled(found.type)}"
    return out.call(name, [found], found.dtype, 1) if found.lanes > 1 else found


def all_of(conditions: Sequence[Value | None]) -> Value | None:
    """None stands for a condition that always holds."""
    given = [condition for condition in conditions if condition is not None]
    return reduce(partial(primitive, "and"), given) if given else None


def _opaque(out: Emitter, mask: Value) -> Value:
    """Under AVX2, LLVM 22 turns a masked load into a plain one if it finds out late that the mask is all false."""
    if mask.text[0] != "%" or "avx2" not in out.cpu.features or "avx512f" in out.cpu.features:
        return mask
    signs = out.cast("sext", mask, BY_NAME[f"i{256 // mask.lanes}"])
    hidden = f'call {signs.type} asm "", "=x,0"({signs}) nounwind willreturn memory(none)'
    return out.emit(hidden, signs.dtype, mask.lanes) < 0


@remembered
def _at_lane(terms: Terms, lane: int) -> Index:
    return Index(terms).substitute({LANE: ZERO + lane})


class Buffer:
    """So many `cells` at a named pointer. `alignment` is theirs, if that is less than their size."""

    def __init__(
        self, out: Emitter, pointer: str, dtype: DType, cells: Count, alignment: int = 0, is_written: bool = True
    ) -> None:
        self.cells, self.is_written = cells, is_written
        self.out, self.pointer, self.dtype = out, out.value(pointer, DType.I64, kind="ptr"), dtype
        self.stored = DType.U8 if dtype is DType.BOOL else dtype
        self.align = alignment or self.stored.size
        self._cell, self._zero = type_of(self.stored), out.constant(self.stored, 0)

    def _at(self, address: Index) -> Value:
        return pointer_at(self.out, self.pointer, self._cell, address.terms, address.offset)

    def _strays(self, address: Index) -> bool:
        """Whether it goes far beyond the cells, as when it reads one part of a concatenation."""
        low, high = map(typical, address.bounds())
        return max(-low, high - typical(self.cells)) * self.stored.size > PAGE_BYTES

    def _masked(self, verb: str, address: Index, mask: Value | None, value: Value) -> str:
        """A masked load or store if the lanes are consecutive, and otherwise a gather or a scatter."""
        out, is_load = self.out, verb == "load"
        if self._lane_stride(address) == 1:
            pointer = self._of_lane(address, 0)
            if mask is not None and self._strays(address):
                # With no lane set, it takes hundreds of cycles where its address is not mapped.
                pointer = where(across_lanes(out, "or", [mask]), pointer, self.pointer)
        else:
            pointer, verb = self._at(address), "gather" if is_load else "scatter"
        mask = _opaque(out, out.splat(out.constant(DType.BOOL, True) if mask is None else mask, out.lanes))
        place = [pointer, out.constant(DType.I32, self.align), mask]
        name = f"llvm.masked.{verb}.{mangled(value.type)}.{mangled(place[0].type)}"
        if is_load:
            return out.call_text(value.type, name, [*place, value])
        return out.call_text("void", name, [value, *place])

    def _positions(self, address: Index) -> list[AxisName]:
        """The variables of an address that each lane has looked up for itself."""
        return [name for name in address.names() if name != LANE and self.out.axes[name].lanes > 1]

    def _lane_stride(self, address: Index) -> int | None:
        return None if self._positions(address) else address.stride(LANE)

    def _is_strided(self, stride: int | None) -> bool:
        """Without AVX-512, LLVM takes a gather apart, and by then has forgotten that its lanes are evenly spaced."""
        return stride not in (None, 1) and "avx512f" not in self.out.cpu.features

    def _consecutive(self, address: Index, filled: int) -> int:
        """The longest runs, of a power of two, into which the lanes fall so that each is consecutive in memory."""
        steps = () if self._positions(address) else address.steps_along(LANE, filled) or ()
        breaks = [lane for lane, (before, step) in enumerate(pairwise(steps), 1) if step != before + 1]
        return gcd(self.out.lanes, filled, *breaks) if steps else 1

    def _of_lane(self, address: Index, lane: int) -> Value:
        first, offset = _at_lane(address.terms, lane), address.offset
        return pointer_at(self.out, self.pointer, self._cell, first.terms, first.offset + offset)

    def _plain_load(self, pointer: Value, lanes: int) -> Value:
        return self._loaded(f"load {type_of(self.stored, lanes)}, {pointer}, align {self.align}", lanes)

    def _loaded(self, instruction: str, lanes: int) -> Value:
        value = self.out.loaded(instruction, self.stored, lanes)
        return self.out.pinned(value) if self.is_written else value

    def _plain_store(self, pointer: Value, value: Value) -> None:
        self.out.effect(f"store {value}, {pointer}, align {self.align}")

    def load(self, address: Index, guard: Value | None, filled: int) -> Value:
        """The result is zero where the guard fails. Nothing is read there, nor beyond the `filled` lanes."""
        out, stride = self.out, self._lane_stride(address)
        tail, zero = first_lanes(out, filled), self._zero
        if stride == 0 and guard is None:
            value = self._plain_load(self._at(address), 1)
        elif stride == 0 and guard is not None:
            anywhere = guard
            if guard.lanes > 1:
                anywhere = across_lanes(out, "or", [guard if tail is None else guard & tail])
            # The first cell is read in place of one that does not exist, unless a free size may leave it out too.
            spare = out.zeros() if out.sizes else self.pointer
            value = where(anywhere, self._plain_load(where(anywhere, self._at(address), spare), 1), zero)
            if guard.lanes > 1:
                value = where(guard, value, zero)
        elif stride == 1 and guard is not None and guard.lanes == 1 and tail is None:
            value = self._plain_load(where(guard, self._of_lane(address, 0), out.zeros()), out.lanes)
        elif stride == 1 and guard is None and tail is None:
            value = self._plain_load(self._of_lane(address, 0), out.lanes)
        elif stride == 1 and guard is None and filled.bit_count() == 1:
            short = self._plain_load(self._of_lane(address, 0), filled)
            value = out.shuffle(short, out.splat(zero, filled), [min(lane, filled) for lane in range(out.lanes)])
        elif stride != 1 and (near := self._load_near(address, guard, filled)) is not None:
            value = near
        elif guard is None and self._is_strided(stride):
            value = out.splat(zero, out.lanes)
            for lane in range(filled):
                value = out.inserted(value, self._plain_load(self._of_lane(address, lane), 1), lane)
        else:
            text = self._masked("load", address, all_of([guard, tail]), out.splat(zero, out.lanes))
            value = self._loaded(text, out.lanes)
        return value.convert(self.dtype)

    def _load_near(self, address: Index, guard: Value | None, filled: int) -> Value | None:
        """Lanes at known offsets within a few vectors, or at looked-up positions along a row."""
        out, zero = self.out, self.out.splat(self._zero, self.out.lanes)

        def vector(start: int, mask: Value | None) -> Value:
            first = address.substitute({LANE: ZERO}) + start
            if mask is None:
                return self._plain_load(self._at(first), out.lanes)
            return self._loaded(self._masked("load", first + axis(LANE, out.lanes), mask, zero), out.lanes)

        if not (positions := self._positions(address)):
            offsets = address.steps_along(LANE, filled)
            if not offsets or max(offsets) - min(offsets) >= MOST_SHUFFLED * out.lanes:
                return None
            # Lanes that share a cell need not share a guard.
            return None if guard is not None and len(set(offsets)) < filled else shuffled(out, offsets, guard, vector)
        if len(positions) > 1 or LANE in address.names() or address.stride(positions[0]) != 1 or guard is not None:
            return None
        extent = (address - (row := address.substitute({positions[0]: ZERO}))).bounds()[1] + 1
        if is_free(extent) or extent >= 1 << 31 or self.align != 4 or not can_permute(out, self.stored):
            return None
        words = looked_up(out, self._at(row), out.axes[positions[0]], extent, first_lanes(out, filled))
        return (out.pinned(words) if self.is_written else words).reinterpret(self.stored)

    def load_words(self, address: Index, filled: int) -> Value | None:
        """The word that starts at each cell, if the lanes' words are the same or consecutive."""
        if (stride := self._lane_stride(address)) not in (0, 4 // self.dtype.size):
            return None
        words = Buffer(self.out, self._of_lane(address, 0).text, DType.U32, filled, self.align, self.is_written)
        return words.load(axis(LANE, filled) if stride else ZERO, None, filled)

    def store(self, address: Index, value: Value, filled: int, mask: Value | None = None) -> None:
        """Only the `filled` lanes are written, or those of a mask, whose first lane is true."""
        out, stride, tail = self.out, self._lane_stride(address), first_lanes(self.out, filled)
        value = out.splat(value.convert(self.stored), 1 if stride == 0 else out.lanes)
        if mask is not None and stride != 0:
            out.effect(self._masked("store", address, mask, value))
        elif stride == 0 or (stride == 1 and tail is None):
            self._plain_store(self._of_lane(address, 0), value)
        elif stride == 1 and "avx512f" not in out.cpu.features:
            # Without mask registers, a masked store is slower than a few short ones.
            for size in (1 << bit for bit in range(filled.bit_length()) if filled >> bit & 1):
                start = filled & -2 * size
                part = out.shuffle(value, value, range(start, start + size))
                self._plain_store(self._of_lane(address, start), part)
        elif stride is None and (run := self._consecutive(address, filled)) > 1:
            for start in range(0, filled, run):
                self._plain_store(self._of_lane(address, start), out.shuffle(value, value, range(start, start + run)))
        elif self._is_strided(stride):
            for lane in range(filled):
                cell = out.shuffle(value, value, [lane])
                self._plain_store(self._of_lane(address, lane), cell)
        else:
            out.effect(self._masked("store", address, tail, value))

    def prefetch(self, address: Index) -> None:
        """Fetches a line into the second-level cache. It cannot fault, so the address may lie past the end."""
        options = [self.out.constant(DType.I32, number) for number in (0, 2, 1)]
        self.out.effect(self.out.call_text("void", "llvm.prefetch.p0", [self._at(address), *options]))


class Parked:
    """A value that is kept on the stack, and that LLVM may not move to a register."""

    def __init__(self, out: Emitter, value: Value) -> None:
        self.out, self.dtype, self.lanes = out, value.dtype, value.lanes
        self.pointer = out.stack_slot(value.dtype, value.lanes)
        self.store(value)

    def store(self, value: Value) -> None:
        self.out.effect(f"store volatile {self.out.splat(value, self.lanes)}, ptr {self.pointer}, align 64")

    def load(self) -> Value:
        text = f"load volatile {type_of(self.dtype, self.lanes)}, ptr {self.pointer}, align 64"
        return self.out.unshared(text, self.dtype, self.lanes)
