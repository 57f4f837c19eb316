"""Writes one LLVM function as text. It decides nothing, but never emits the same value twice."""

import re
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.index import ZERO, Axis, Index, Quotient, axis
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.codegen.common.body import LANE, Block

_NAMES = re.compile(r"%v\d+")


def scalar_type(dtype: DType) -> str:
    if dtype.is_float and not dtype.is_narrow:
        return {4: "float", 8: "double"}[dtype.size]
    return "i1" if dtype is DType.BOOL else f"i{8 * dtype.size}"


@cache
def type_of(dtype: DType, lanes: int) -> str:
    return scalar_type(dtype) if lanes == 1 else f"<{lanes} x {scalar_type(dtype)}>"


def half_type(lanes: int) -> str:
    """The type of f16 as an instruction's operand. A `Value` holds its bits, as an integer."""
    return "half" if lanes == 1 else f"<{lanes} x half>"


@cache
def mangled(dtype: DType, lanes: int) -> str:
    """A type as it stands in an intrinsic's name."""
    return (f"v{lanes}" if lanes > 1 else "") + (scalar_type(dtype) if scalar_type(dtype)[0] == "i" else str(dtype))


@frozen
class Value:
    """A scalar, which is the same in every lane, or a vector."""

    text: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Carried = list[Value]
"""The values that one turn of a loop hands to the next. The loop and its body both change the list in place."""


def constant(dtype: DType, number: Number) -> Value:
    number = dtype.convert(number)
    if dtype.is_narrow:
        return Value(str(int.from_bytes(dtype.pack([number]), "little")), dtype)
    if dtype.is_float:
        return Value(f"0x{struct.pack('>d', number).hex()}", dtype)
    return Value(str(number).lower(), dtype)


def vector(dtype: DType, numbers: Sequence[Number]) -> Value:
    return Value(f"<{', '.join(str(constant(dtype, number)) for number in numbers)}>", dtype, len(numbers))


def attributes(cpu: Cpu) -> str:
    bits = 8 * cpu.vector_bytes
    widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    return f'nounwind "no-builtins" "tune-cpu"="{cpu.tune}" {widths}'


class Emitter:
    """`axes` has the value of each variable that an index may name. A vector has `lanes` cells."""

    def __init__(self, cpu: Cpu, lanes: int) -> None:
        self.cpu, self.lanes = cpu, lanes
        self.declarations: dict[str, None] = {}
        self.axes: dict[str, Value] = {LANE: vector(DType.I64, range(lanes))}
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._count = 0
        self._known: dict[Hashable, Value] = {}

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The value made earlier for this key, if that is still in scope."""
        found = self._known.get(key)
        if found is None:
            found = self._known[key] = make()
        return found

    def effect(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def unshared(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        self.effect(f"{(name := self.fresh('%v'))} = {instruction}")
        return Value(name, dtype, lanes)

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        """Loads count as pure too: no turn of a loop reads a cell after writing it."""
        return self.once(instruction, lambda: self.unshared(instruction, dtype, lanes))

    def interleave(self, writers: Iterable[Callable[[], None]]) -> None:
        """Merges straight runs of code by their instructions' depth, since a processor looks ahead only so far."""
        start, ranks, ranked = len(self._lines), dict[str, int](), list[tuple[int, str]]()
        for write in writers:
            write()
            rank = 0
            for line in self._lines[start:]:
                names = _NAMES.findall(line)
                rank = 1 + max([rank, *(ranks.get(name, 0) for name in names)])
                if line.startswith("  %v"):
                    ranks[names[0]] = rank
                ranked.append((rank, line))
            del self._lines[start:]
        self._lines += [line for _, line in sorted(ranked, key=lambda pair: pair[0])]

    def stack_slot(self, kind: str, count: int) -> str:
        self._stack.append(f"  {(name := self.fresh('%stack'))} = alloca {kind}, i64 {count}, align 64")
        return name

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.text[0] != "%":
            return Value(f"splat ({value})", value.dtype, lanes)
        kind = type_of(value.dtype, lanes)
        first = self.emit(f"insertelement {kind} poison, {value}, i64 0", value.dtype, lanes)
        return self.emit(f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer", value.dtype, lanes)

    def alike(self, *values: Value | Number) -> list[Value]:
        """The values, all with one number of lanes. Numbers take the type of the last value."""
        given = [value for value in values if isinstance(value, Value)]
        lanes = max(value.lanes for value in given)
        return [self.splat(v if isinstance(v, Value) else constant(given[-1].dtype, v), lanes) for v in values]

    def binary(self, opcode: str, first: Value | Number, second: Value | Number) -> Value:
        left, right = self.alike(first, second)
        dtype = DType.BOOL if opcode[1:4] == "cmp" else left.dtype
        return self.emit(f"{opcode} {left}, {right.text}", dtype, left.lanes)

    def select(self, condition: Value, chosen: Value | Number, otherwise: Value | Number) -> Value:
        test, first, second = self.alike(condition, chosen, otherwise)
        return self.emit(f"select {test}, {first}, {second}", first.dtype, first.lanes)

    def convert(self, opcode: str, value: Value, dtype: DType) -> Value:
        return self.emit(f"{opcode} {value} to {type_of(dtype, value.lanes)}", dtype, value.lanes)

    def half_bits(self, instruction: str, lanes: int) -> Value:
        """The result of an instruction that gives a `half_type`."""
        half = self.emit(instruction, DType.F16, lanes)
        return self.emit(f"bitcast {half_type(lanes)} {half.text} to {half.type}", DType.F16, lanes)

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        if len(order) == 1:
            return self.emit(f"extractelement {first}, i64 {order[0]}", first.dtype)
        return self.emit(f"shufflevector {first}, {second}, {vector(DType.I32, order)}", first.dtype, len(order))

    def call_text(self, result: str, name: str, arguments: Sequence[tuple[str, str]]) -> str:
        self.declarations[f"declare {result} @{name}({', '.join(kind for kind, _ in arguments)})"] = None
        return f"call {result} @{name}({', '.join(map(' '.join, arguments))})"

    def call(self, name: str, arguments: Sequence[Value], dtype: DType, lanes: int) -> Value:
        typed = [(argument.type, argument.text) for argument in arguments]
        return self.emit(self.call_text(type_of(dtype, lanes), name, typed), dtype, lanes)

    def intrinsic(self, name: str, *operands: Value | Number) -> Value:
        values = self.alike(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        return self.call(f"llvm.{name}.{mangled(dtype, lanes)}", values, dtype, lanes)

    def multiply_add(self, first: Value | Number, second: Value | Number, third: Value | Number) -> Value:
        """It rounds once where the processor can. Only reductions and polynomials may use it."""
        a, b, c = self.alike(first, second, third)
        if not a.dtype.is_float:
            return self.binary("add", self.binary("mul", a, b), c)
        return self.intrinsic("fma", a, b, c) if self.cpu.has_fma else self.binary("fadd", self.binary("fmul", a, b), c)

    def index(self, index: Index) -> Value:
        """Outer loops' terms are added first, so that LLVM can hoist their sum."""
        depths = {name: depth for depth, name in enumerate(self.axes)} | {LANE: len(self.axes)}
        total = None
        for atom, scale in sorted(index.terms, key=lambda t: max(map(depths.__getitem__, Index((t,)).names()))):
            if isinstance(atom, Axis):
                value = self.axes[atom.name]
            else:
                # Made non-negative by whole periods, so that unsigned division rounds down.
                periods = max(-(atom.of.bounds()[0] // atom.by), 0)
                value = self.index(atom.of + periods * atom.by)
                value = self.binary("udiv" if isinstance(atom, Quotient) else "urem", value, atom.by)
                value = self.binary("sub", value, periods) if periods and isinstance(atom, Quotient) else value
            value = value if scale == 1 else self.binary("mul", value, scale)
            total = value if total is None else self.binary("add", total, value)
        if total is None:
            return constant(DType.I64, index.offset)
        return self.binary("add", total, index.offset) if index.offset else total

    def loop(self, count: int, carried: Carried | None = None, most: Value | None = None) -> Iterator[Index]:
        """Writes a loop of `count` turns, or of only `most`, around the body of a `for`. It yields the counter once."""
        if count == 0 or (count == 1 and most is None):
            yield from [ZERO] if count else []
            return
        carried = [] if carried is None else carried
        initial = list(carried)
        label, before = self.fresh("loop"), self._block
        turns = count if most is None else most
        entering = "true" if most is None else self.binary("icmp sgt", most, 0).text
        counter = self.axes[label] = Value(f"%{label}.count", DType.I64)
        current = [Value(self.fresh("%carried"), value.dtype, value.lanes) for value in carried]
        self._lines += [f"  br i1 {entering}, label %{label}, label %{label}.end", f"{label}:"]
        head, self._block = len(self._lines), label
        outside = len(self._known)
        carried[:] = current
        yield axis(label, count)
        results = [self.splat(value, phi.lanes) for value, phi in zip(carried, current, strict=True)]
        following = self.binary("add nuw nsw", counter, 1)
        done = self.binary("icmp eq", following, turns)
        while len(self._known) > outside:
            self._known.popitem()
        del self.axes[label]
        phis = zip((counter, *current), (constant(DType.I64, 0), *initial), (following, *results), strict=True)
        self._lines[head:head] = [
            f"  {phi.text} = phi {phi.type} [{first.text}, %{before}], [{later.text}, %{self._block}]"
            for phi, first, later in phis
        ]
        last, self._block = self._block, f"{label}.end"
        self._lines += [f"  br {done}, label %{self._block}, label %{label}", f"{self._block}:"]
        carried[:] = [
            self.unshared(f"phi {old.type} [{old.text}, %{before}], [{new.text}, %{last}]", old.dtype, old.lanes)
            for old, new in zip(initial, results, strict=True)
        ]

    def blocks(self, extent: int, size: int, carried: Carried | None = None) -> Iterator[Block]:
        """Writes a loop over the whole blocks of an axis, and then the body again for a shorter last block."""
        count, rest = divmod(extent, size)
        for counter in self.loop(count, carried):
            yield Block(counter * size, size)
        if rest:
            yield Block(ZERO + count * size, rest)

    @contextmanager
    def when(self, condition: Value, carried: Carried | None = None) -> Iterator[None]:
        """Writes a branch, as a loop of one turn or none."""
        carried = [] if carried is None else carried
        initial = list(carried)
        for _ in self.loop(1, carried, self.convert("zext", condition, DType.I64)):
            carried[:] = initial
            yield

    def module(self, name: str, parameters: Sequence[str]) -> str:
        head = f"define void @{name}({', '.join(parameters)}) {attributes(self.cpu)} {{"
        return "\n".join([head, "entry:", *self._stack, *self._lines, "  ret void", "}", *self.declarations, ""])
