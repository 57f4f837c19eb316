"""Writes one LLVM function as text: instructions on scalars and vectors, indices, and loops."""

import math
import operator
import re
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from typing import Any

from ocannlc.formats.ir.dtypes import BY_NAME, DType, Number
from ocannlc.formats.ir.indexing.index import ZERO, Axis, Index, Quotient, axis
from ocannlc.formats.ir.indexing.symbolic import Atom, Count, Floor, Formula, Symbol, formula, is_free, surely
from ocannlc.formats.memo import remembered
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.codegen.common.body import LANE, Block
from ocannlc.passes.codegen.common.values import CodeWriter, Value, typed

Carried = list[Value]
"""The values that one turn of a loop hands to the next. The loop and its body both change the list in place."""

_NAMES = re.compile(r"%v\d+")
_ANY_NAME = re.compile(r"%[\w.]+")
_LANES = operator.attrgetter("lanes")
_CELLS = {DType.F32: "float", DType.F64: "double", DType.BOOL: "i1"}
_MANGLED_CELLS = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


@cache
def type_of(cell: DType | str, lanes: int = 1) -> str:
    """A cell is one of the IR's types, or one that only LLVM has, such as `ptr` or `half`."""
    if isinstance(cell, DType):
        cell = _CELLS.get(cell, f"i{8 * cell.size}")
    return cell if lanes == 1 else f"<{lanes} x {cell}>"


@cache
def mangled(kind: str) -> str:
    """A type as it stands in an intrinsic's name: `<8 x float>` is `v8f32`."""
    lanes, _, cell = kind.strip("<>").rpartition(" x ")
    return (f"v{lanes}" if lanes else "") + _MANGLED_CELLS.get(cell, cell)


@remembered
def _literal(dtype: DType, number: Number, sign: float) -> str:
    number = dtype.convert(number)
    if dtype.is_narrow:
        return str(int.from_bytes(dtype.pack([number]), "little"))
    return f"0x{struct.pack('>d', number).hex()}" if dtype.is_float else str(number).lower()


def attributes(cpu: Cpu) -> str:
    bits = 8 * cpu.vector_bytes
    widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    return f'nounwind "no-builtins" "tune-cpu"="{cpu.tune}" {widths}'


@dataclass
class OpenLoop:
    """A loop whose body is being written. Code can still be added before it."""

    name: str
    lines_before: list[str] = field(default_factory=list)
    known_before: dict[Hashable, Any] = field(default_factory=dict)
    # The pointers that it steps on, by their first values, the types of their cells, and their steps.
    pointers: dict[tuple[Value, str, Value], Value] = field(default_factory=dict)


class Emitter(CodeWriter):
    """`axes` has the value of each variable that an index may name. A vector has `lanes` cells.

    Where a method takes a `kind`, that is the result's type in LLVM, if it is not the usual one of its `dtype`.
    """

    underflow_is_slow = True

    def __init__(self, cpu: Cpu, lanes: int) -> None:
        super().__init__()
        self.cpu, self.lanes, self.converts_f16 = cpu, lanes, not {"f16c", "neon"}.isdisjoint(cpu.features)
        self.axes: dict[str, Value] = {LANE: self.vector(DType.I64, range(lanes))}
        # The value of each free size, by its name.
        self.sizes: dict[str, Value] = {}
        # The loops around the code that is being written, branches aside; and how many lay around each name's value.
        self.open_loops: list[OpenLoop] = []
        self.depths: dict[str, int] = {}
        self._declarations: dict[str, None] = {}
        self._stack: list[str] = []
        self._block = "entry"
        # The values that depend on nothing but their operands, and the number of loops that have been written.
        self._movable: set[str] = set()
        self._loops = 0
        self._forgettings = 0

    def value(self, text: str, dtype: DType, lanes: int = 1, kind: str = "") -> Value:
        return Value(self, text, dtype, lanes, kind or type_of(dtype, lanes))

    def constant(self, dtype: DType, number: Number) -> Value:
        if isinstance(number, Formula):
            return self.once(number, partial(self._polynomial, number)).convert(dtype)
        # 0.0 equals -0.0, so the sign is part of the question.
        return Value(self, _literal(dtype, number, math.copysign(1, number)), dtype, 1, type_of(dtype))

    def _polynomial(self, size: Formula) -> Value:
        products = (
            reduce(operator.mul, map(self._atom, atoms), self.constant(DType.I64, scale)) for atoms, scale in size.terms
        )
        return reduce(operator.add, products)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            return self.sizes[atom.name]
        of = self.constant(DType.I64, atom.of)
        return self._divided(of, atom.by, surely(0, atom.of))[0] if isinstance(atom, Floor) else of.max(0)

    def _divided(self, value: Value, by: Count, is_natural: bool) -> tuple[Value, Value]:
        """The quotient, rounded down, and the remainder. A divisor below 1 counts as 1."""
        divisor = self.constant(DType.I64, by) if surely(1, by) else self.constant(DType.I64, by).max(1)
        if value.lanes > 1 and is_free(by):
            return self._divided_as_floats(value, divisor)
        if is_natural:
            return self.binary("udiv", value, divisor), self.binary("urem", value, divisor)
        # The complement of a negative number is not negative, and its quotient is the complement of the one wanted.
        sign = self.binary("ashr", value, 63)
        quotient = self.binary("xor", self.binary("udiv", self.binary("xor", value, sign), divisor), sign)
        return quotient, value - quotient * divisor

    def _divided_as_floats(self, value: Value, divisor: Value) -> tuple[Value, Value]:
        """No processor divides a vector of integers. Below 2^50, the quotient of floats is off by at most one."""
        near = self.cast("fptosi", value.convert(DType.F64) / divisor.convert(DType.F64), DType.I64)
        rest = value - near * divisor
        quotient = near + (rest >= divisor).convert(DType.I64) - (rest < 0).convert(DType.I64)
        return quotient, value - quotient * divisor

    def as_size(self, value: Value, least: int, most: int) -> Count:
        """A value that is known to lie in this range, as a free size."""
        self.sizes[name := self.fresh("%size")] = value
        self.depths[name] = len(self.open_loops)
        return formula(Symbol(name, least, most, most))

    def as_index(self, value: Value, extent: Count) -> Index:
        """A value that is known to lie in `range(extent)`, as an index."""
        self.axes[value.text] = value
        self.depths.setdefault(value.text, len(self.open_loops))
        return axis(value.text, extent)

    def vector(self, dtype: DType, numbers: Sequence[int]) -> Value:
        cells = ", ".join(f"{type_of(dtype)} {number}".lower() for number in numbers)
        return self.value(f"<{cells}>", dtype, len(numbers))

    def effect(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def hidden_constant(self, dtype: DType, number: float) -> Value:
        """A float of whose bits LLVM knows nothing."""
        bits = self.constant(DType.U64, int.from_bytes(dtype.pack([number]), "little"))
        word = self.emit(f'call i64 asm "", "=r,0"({bits}) nounwind willreturn memory(none)', DType.U64)
        return self.cast("bitcast", word.convert(BY_NAME[f"u{8 * dtype.size}"]), dtype)

    def barrier(self, totals: Iterable[Value]) -> None:
        """These are complete before any later load. A full register tile would spill if LLVM loaded operands early."""
        held = [total for total in totals if total.lanes * total.dtype.size == self.cpu.vector_bytes]
        registers = ",".join("w" if self.cpu.architecture == "aarch64" else "v" for _ in held)
        self.effect(f'call void asm sideeffect "", "{registers}"({", ".join(map(str, held))}) nounwind')

    def unshared(self, instruction: str, dtype: DType, lanes: int, kind: str = "") -> Value:
        self.lines.append(f"  {(name := self.fresh('%v'))} = {instruction}")
        return Value(self, name, dtype, lanes, kind or type_of(dtype, lanes))

    def emit(self, instruction: str, dtype: DType, lanes: int = 1, kind: str = "") -> Value:
        found: Value | None = self.known.get(instruction)
        if found is None:
            found = self.known[instruction] = self.unshared(instruction, dtype, lanes, kind)
            self._movable.add(found.text)
        return found

    def loaded(self, instruction: str, dtype: DType, lanes: int) -> Value:
        """A load is shared as arithmetic is, for no turn of a loop reads a cell after writing it."""
        value: Value | None = self.known.get(key := (self._forgettings, instruction))
        if value is None:
            value = self.known[key] = self.unshared(instruction, dtype, lanes)
        self._movable.add(value.text)
        return value

    def forget_loads(self) -> None:
        """Later code loads the same cells again, so that no register has to hold them meanwhile."""
        self._forgettings += 1

    def pinned(self, value: Value) -> Value:
        """A load of memory that the function writes stays in its loop."""
        self._movable.discard(value.text)
        return value

    def _invariants(self, start: int, varying: set[str]) -> list[str]:
        """Takes out of the lines from `start` on those that no turn of their loop changes."""
        hoisted, staying = [], []
        for line in self.lines[start:]:
            names = _ANY_NAME.findall(line)
            if line.startswith("  %") and names[0] in self._movable and varying.isdisjoint(names):
                hoisted.append(line)
            else:
                staying.append(line)
                varying.update(names[:1] if line.startswith("  %") else ())
        self.lines[start:] = staying
        return hoisted

    def interleave(self, writers: Iterable[Callable[[], object]]) -> None:
        """Merges straight runs of code by their instructions' depth, since a processor looks ahead only so far."""
        start, ranks, ranked = len(self.lines), dict[str, int](), list[tuple[int, str]]()
        for write in writers:
            write()
            rank = 0
            for line in self.lines[start:]:
                names = _NAMES.findall(line)
                rank = 1 + max([rank, *(ranks.get(name, 0) for name in names)])
                if line.startswith("  %v"):
                    ranks[names[0]] = rank
                ranked.append((rank, line))
            del self.lines[start:]
        self.lines += [line for _, line in sorted(ranked, key=lambda pair: pair[0])]

    def stack_slot(self, dtype: DType, count: int) -> str:
        self._stack.append(f"  {(name := self.fresh('%stack'))} = alloca {type_of(dtype)}, i64 {count}, align 64")
        return name

    def zeros(self) -> Value:
        """The address of a vector of zeros, of any type."""
        self._declarations[f"@zeros = private constant [{8 * self.lanes} x i8] zeroinitializer, align 64"] = None
        return self.value("@zeros", DType.I64, kind="ptr")

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.text[0] != "%":
            return self.value(f"splat ({value})", value.dtype, lanes)
        kind = type_of(value.dtype, lanes)
        first = self.emit(f"insertelement {kind} poison, {value}, i64 0", value.dtype, lanes)
        return self.emit(f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer", value.dtype, lanes)

    def alike(self, *values: Value) -> list[Value]:
        """The values, all with one number of lanes."""
        lanes = max(map(_LANES, values))
        return [value if value.lanes == lanes else self.splat(value, lanes) for value in values]

    def binary(self, opcode: str, first: Value, second: Value | Number) -> Value:
        left, right = first, second if isinstance(second, Value) else self.constant(first.dtype, second)
        if left.lanes != right.lanes:
            left, right = self.alike(left, right)
        dtype, kind = (DType.BOOL, "") if opcode.startswith(("icmp", "fcmp")) else (left.dtype, left.type)
        return self.emit(f"{opcode} {left}, {right.text}", dtype, left.lanes, kind)

    def cast(self, opcode: str, value: Value, dtype: DType, kind: str = "") -> Value:
        return self.emit(f"{opcode} {value} to {kind or type_of(dtype, value.lanes)}", dtype, value.lanes, kind)

    def as_half(self, bits: Value) -> Value:
        """An f16 as an instruction's operand. Otherwise it is held as an integer, which `reinterpret` gives back."""
        return self.cast("bitcast", bits, DType.F16, type_of("half", bits.lanes))

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        if len(order) == 1:
            return self.emit(f"extractelement {first}, i64 {order[0]}", first.dtype)
        return self.emit(f"shufflevector {first}, {second}, {self.vector(DType.I32, order)}", first.dtype, len(order))

    def inserted(self, vector: Value, cell: Value, lane: int) -> Value:
        return self.emit(f"insertelement {vector}, {cell}, i64 {lane}", vector.dtype, vector.lanes)

    def define(self, function: str) -> None:
        """Adds a function's text to the module, once."""
        self._declarations[function] = None

    def call_text(self, result: str, name: str, arguments: Sequence[Value]) -> str:
        self._declarations[f"declare {result} @{name}({', '.join(argument.type for argument in arguments)})"] = None
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, arguments: Sequence[Value], dtype: DType, lanes: int, kind: str = "") -> Value:
        return self.emit(self.call_text(kind or type_of(dtype, lanes), name, arguments), dtype, lanes, kind)

    def intrinsic(self, name: str, *operands: Value | Number) -> Value:
        first, *others = self.alike(*typed(*operands))
        return self.call(f"llvm.{name}.{mangled(first.type)}", [first, *others], first.dtype, first.lanes, first.type)

    def index(self, index: Index) -> Value:
        return self.once(index, lambda: self._sum(index)) if index.terms else self.constant(DType.I64, index.offset)

    def _sum(self, index: Index) -> Value:
        """Outer loops' terms are added first, so that LLVM can hoist their sum."""
        depths = {name: depth for depth, name in enumerate(self.axes)} | {LANE: len(self.axes)}
        # A number that is divided by a free size belongs to no loop.
        depth = {term: max((depths[name] for name in Index((term,)).names()), default=-1) for term in index.terms}
        total = None
        for atom, scale in sorted(index.terms, key=depth.__getitem__):
            if isinstance(atom, Axis):
                value = self.axes[atom.name]
            elif is_free(atom.by, atom.of.bounds()[0]):
                quotient, remainder = self._divided(self.index(atom.of), atom.by, surely(0, atom.of.bounds()[0]))
                value = quotient if isinstance(atom, Quotient) else remainder
            else:
                # Made non-negative by whole periods, so that unsigned division rounds down.
                periods = max(-(atom.of.bounds()[0] // atom.by), 0)
                value = self.index(dividend := atom.of + periods * atom.by)
                if value.lanes > 1 and all(surely(n, (1 << 31) - 1) for n in (dividend.bounds()[1], atom.by)):
                    # LLVM divides 64-bit lanes one by one.
                    value = value.convert(DType.I32)
                value = self.binary("udiv" if isinstance(atom, Quotient) else "urem", value, atom.by).convert(DType.I64)
                value = value - periods if periods and isinstance(atom, Quotient) else value
            value = value if scale == 1 else value * scale
            total = value if total is None else total + value
        assert total is not None
        return total + index.offset if index.offset else total

    @contextmanager
    def before(self, loop: OpenLoop) -> Iterator[None]:
        """Writes code that runs once as the loop is entered, and that needs nothing from within it."""
        inside, self.lines, self.known = (self.lines, self.known), loop.lines_before, loop.known_before
        yield
        self.lines, self.known = inside

    def stepped(self, loop: OpenLoop, first: Value, cell: str, step: Value) -> Value:
        """A pointer that moves by so many cells with each turn."""
        return loop.pointers.setdefault(
            (first, cell, step), self.value(self.fresh("%pointer"), first.dtype, first.lanes, first.type)
        )

    def loop(self, count: int, carried: Carried | None = None, most: Value | None = None) -> Iterator[Index]:
        """Writes a loop of `count` turns, or of only `most`, around the body of a `for`. It yields the counter once."""
        if most is None and is_free(count):
            most = self.constant(DType.I64, count)
        if count == 0 or (count == 1 and most is None):
            yield from [ZERO] if count else []
            return
        carried = [] if carried is None else carried
        initial = list(carried)
        label, before = self.fresh("loop"), self._block
        entering = "true" if most is None else (most > 0).text
        counter = self.axes[label] = self.value(f"%{label}.count", DType.I64)
        current = [self.value(self.fresh("%carried"), old.dtype, old.lanes, old.type) for old in carried]
        self.lines += [f"  br i1 {entering}, label %{label}.start, label %{label}.end", f"{label}.start:"]
        head, self._block, loops, movable = len(self.lines), label, self._loops, self._movable
        self._movable, around, loop = set(), self.open_loops, OpenLoop(label)
        self.open_loops = around if count == 1 else [*around, loop]
        self.depths[label] = len(self.open_loops)
        carried[:] = current
        with self.inner_scope():
            yield axis(label, count)
            results = [self.splat(value, phi.lanes) for value, phi in zip(carried, current, strict=True)]
            following = self.binary("add nuw nsw", counter, 1)
            # LLVM would not see that a branch never turns again, and would spill what it hoists out of it.
            done = self.constant(DType.BOOL, True) if count == 1 else following.equals(count if most is None else most)
        del self.axes[label]
        self.open_loops = around
        phis = list(zip((counter, *current), (counter.constant(0), *initial), (following, *results), strict=True))
        for (first, cell, step), pointer in loop.pointers.items():
            phis.append((pointer, first, self.unshared(f"getelementptr {cell}, {pointer}, {step}", DType.I64, 1)))
        # Out of an outer loop, values would only wait in the registers that the inner one needs.
        is_innermost = count != 1 and self._loops == loops
        hoisted = self._invariants(head, {phi.text for phi, _, _ in phis}) if is_innermost else []
        self._loops, self._movable = self._loops + (count != 1), movable
        self.lines[head:head] = [*loop.lines_before, *hoisted, f"  br label %{label}", f"{label}:"] + [
            f"  {phi.text} = phi {phi.type} [{first.text}, %{label}.start], [{later.text}, %{self._block}]"
            for phi, first, later in phis
        ]
        last, self._block = self._block, f"{label}.end"
        self.lines += [f"  br {done}, label %{self._block}, label %{label}", f"{self._block}:"]
        carried[:] = [
            self.unshared(f"phi {old.type} [{old.text}, %{before}], [{new.text}, %{last}]", old.dtype, old.lanes)
            for old, new in zip(initial, results, strict=True)
        ]

    def blocks(
        self, extent: Count, size: int, carried: Carried | None = None, *, by_halves: bool = False
    ) -> Iterator[Block]:
        """Writes a loop over the whole blocks of an axis, and then the body again for what is left.

        Of a fixed extent, that is one shorter block. Of a free one, it is single cells or, `by_halves`, a block for
        each bit of their number.
        """
        count, rest = divmod(extent, size)
        for counter in self.loop(count, carried):
            yield Block(counter * size, size)
        if not is_free(rest):
            yield from [Block(ZERO + count * size, rest)] if rest else []
            return
        start, left = self.end_of_blocks(extent, size)
        if not by_halves:
            yield from (Block(start + cell, 1) for cell in self.loop(size - 1, carried, left))
            return
        for length in (1 << bit for bit in reversed(range((size - 1).bit_length()))):
            if not surely(extent, length - 1):
                with self.when((left & length) > 0, carried):
                    yield Block(start + self.as_index(left & -2 * length, size - length), length)

    def end_of_blocks(self, extent: Count, size: int) -> tuple[Index, Value]:
        """Where the whole blocks of a free extent end, and how many cells are left."""
        count, left = self._divided(self.constant(DType.I64, extent), size, is_natural=True)
        return self.as_index(count, extent // size + 1) * size, left

    def vectors(self, extent: Count, width: int) -> Iterator[Block]:
        """Like `blocks`, along the lanes. What is left of a free extent is single, masked vectors."""
        if not is_free(extent % width):
            yield from self.blocks(extent, width)
            return
        yield from (Block(counter * width, width) for counter in self.loop(extent // width))
        start, left = self.end_of_blocks(extent, width)
        vectors_left = self.binary("udiv", left + (self.lanes - 1), self.lanes)
        for vector in self.loop(width // self.lanes, most=vectors_left):
            tail = self.lanes_below(left - self.index(vector) * self.lanes)
            yield Block(start + vector * self.lanes, self.lanes, tail)

    def lanes_below(self, count: Value) -> Value:
        return self.vector(DType.I32, range(self.lanes)) < count.convert(DType.I32)

    @contextmanager
    def when(self, condition: Value, carried: Carried | None = None) -> Iterator[None]:
        """Writes a branch, as a loop of one turn or none."""
        carried = [] if carried is None else carried
        initial = list(carried)
        for _ in self.loop(1, carried, condition.convert(DType.I64)):
            carried[:] = initial
            yield

    def module(self, name: str, parameters: Sequence[str]) -> str:
        self.axes.clear()
        head = f"define void @{name}({', '.join(parameters)}) {attributes(self.cpu)} {{"
        return "\n".join([head, "entry:", *self._stack, *self.finish(), "  ret void", "}", *self._declarations, ""])
