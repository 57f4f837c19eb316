"""Writes one kernel in a C-family dialect: named values that are computed once, indices, loops and shared memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby
from textwrap import indent
from typing import TypeVar

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.body import Guard
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.indexing.index import ZERO, Axis, Index, Quotient, axis
from ocannlc.passes.codegen.common.values import CodeWriter, Value
from ocannlc.passes.codegen.gpu.dialects import DIALECTS

T = TypeVar("T")

_INT_LIMIT = 1 << 31
_SHARED_ALIGNMENT = 16
_NATIVE = {
    **{f"i{8 << n}": name for n, name in enumerate(("char", "short", "int", "long"))},
    **{f"u{8 << n}": name for n, name in enumerate(("uchar", "ushort", "uint", "ulong"))},
    "f32": "float",
    "f64": "double",
}
# name: (the result's type, the operand's type)
_BUILTINS = {
    "bits_of": ("u32", "f32"),
    "from_bits": ("f32", "u32"),
    "from_wide_bits": ("f64", "u64"),
    "from_f16": ("f32", "u16"),
    "to_f16": ("u16", "f32"),
    "to_bf16": ("u16", "f32"),
}


def all_of(*conditions: str) -> str:
    return " && ".join(filter(None, conditions))


def _fits_int(index: Index) -> bool:
    """Whether every partial sum of an index fits in an i32."""
    sizes = (max(map(abs, Index((term,)).bounds())) + abs(term[1]) for term in index.terms)
    return sum(sizes) + abs(index.offset) < _INT_LIMIT


class Printer(CodeWriter):
    """`thread` is a thread's number in its block. `definitions` go before the kernels, which share them."""

    converts_f16, underflow_is_slow = True, False

    def __init__(self, gpu: Gpu, definitions: dict[str, str], threads: int, scratch_bytes: int = 0) -> None:
        super().__init__()
        self.gpu, self.dialect, self.threads = gpu, DIALECTS[gpu.backend], threads
        self.thread, self.definitions = axis("tid", threads), definitions
        self.shared_bytes = self._shared_end = self._scratch_bytes = scratch_bytes
        self._depth, self.rounds_to_bf16 = 1, "to_bf16" in self.dialect.bodies

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def define(self, name: str, text: str) -> str:
        self.definitions.setdefault(name, text)
        return name

    def helper(self, name: str, result: str, parameters: str, body: str) -> str:
        """Defines a function that kernels may call."""
        return self.define(name, f"{self.dialect.helper} {result} {name}({parameters}) {{\n{indent(body, '  ')}\n}}")

    def builtin(self, name: str, operand: object) -> str:
        """A call of one of the conversions that each dialect spells in its own way."""
        result, parameter = _BUILTINS[name]
        return f"{self.helper(name, result, f'{parameter} x', self.dialect.bodies[name])}({operand})"

    def type(self, dtype: DType) -> str:
        if dtype is DType.F64:
            if not self.gpu.has_f64:
                problem = f"the program computes in f64, which this {self.gpu.backend} device does not have"
                raise UnsupportedError(f"{problem}; an optimizer needs none with --set train.scalars=f32 on `grad`")
            # Only where it is used, so that other programs run on any device.
            self.define("f64", self.dialect.f64)
        return f"u{8 * dtype.size}" if dtype.is_narrow else str(dtype)

    def cell_type(self, dtype: DType) -> str:
        """The type in which memory holds a value."""
        return "u8" if dtype is DType.BOOL else self.type(dtype)

    def vector_type(self, dtype: DType, width: int) -> str:
        cell = self.cell_type(dtype)
        fields = {"cell": cell, "native": _NATIVE[cell], "width": width, "bytes": width * dtype.size}
        return self.define(name := f"{cell}x{width}", self.dialect.vector.format(name=name, **fields))

    def declare(self, kind: str, text: str, *, constant: bool = True) -> str:
        self.line(f"{'const ' if constant else ''}{kind} {(name := self.fresh('v'))} = {text};")
        return name

    def let(self, dtype: DType, text: str) -> Value:
        """Names an expression that has the same value wherever it is in scope, unless it has a name already."""
        return self.once((dtype, text), lambda: self.now(dtype, text))

    def now(self, dtype: DType, text: str) -> Value:
        """Names the present value of an expression of variables or memory, which may change."""
        return Value(self, self.declare(self.type(dtype), text), dtype)

    def variable(self, start: Value) -> Value:
        """Declares a variable. Read it with `now` before it goes into a `let`."""
        return Value(self, self.declare(self.type(start.dtype), start.text, constant=False), start.dtype)

    def constant(self, dtype: DType, number: Number) -> Value:
        number, kind = dtype.convert(number), self.type(dtype)
        if dtype is DType.BOOL:
            return Value(self, str(number).lower(), dtype)
        bits = int.from_bytes(dtype.pack([number]), "little")
        if dtype.is_narrow or dtype.is_integer:
            text = str(number) if dtype.is_integer and abs(number) < _INT_LIMIT else hex(bits)
            return Value(self, text if dtype is DType.I32 and number >= 0 else f"(({kind}){text})", dtype)
        if not math.isfinite(number):
            return Value(self, self.builtin("from_bits" if dtype is DType.F32 else "from_wide_bits", hex(bits)), dtype)
        # Nine digits name any f32.
        text = f"{float(f'{number:.9g}')!r}f" if dtype is DType.F32 else repr(number)
        return Value(self, f"({text})" if text[0] == "-" else text, dtype)

    def index(self, index: Index) -> str:
        """An expression in 32 bits if they hold it. All but its constant is shared with its neighbours."""
        if not index.terms:
            return str(index.offset) if index.offset >= 0 else f"({index.offset})"
        narrow = _fits_int(index)
        if narrow and (sole := (index - index.offset).sole_axis()):
            varying = str(sole.name)
        else:
            varying = self._sum(index - index.offset, DType.I32 if narrow else DType.I64)
        return f"({varying} {'-' if index.offset < 0 else '+'} {abs(index.offset)})" if index.offset else varying

    def _sum(self, index: Index, dtype: DType) -> str:
        text = ""
        for atom, scale in index.terms:
            if isinstance(atom, Axis):
                term = str(atom.name)
            else:
                # C rounds towards zero, so the dividend is first made positive.
                lift = max(-(atom.of.bounds()[0] // atom.by), 0)
                dividend, divides = atom.of + lift * atom.by, isinstance(atom, Quotient)
                bits = 32 if _fits_int(dividend) and atom.by < _INT_LIMIT else 64
                term = f"(i{bits})((u{bits}){self.index(dividend)} {'/' if divides else '%'} (u{bits}){atom.by})"
                term += f" - {lift}" if divides and lift else ""
                term = self.let(DType.I32 if bits == 32 else DType.I64, term).text
            term = f"(i64){term}" if dtype is DType.I64 else term
            text += f" {'-' if scale < 0 else '+'} {term}" + (f" * {abs(scale)}" if abs(scale) > 1 else "")
        return self.let(dtype, text[3:] if text[1] == "+" else f"-{text[3:]}").text

    def axis(self, text: str, extent: int) -> Index:
        """An expression that is known to lie in `range(extent)`, as an index."""
        dtype = DType.I32 if extent < _INT_LIMIT else DType.I64
        return axis(self.let(dtype, f"({dtype})({text})").text, extent) if extent > 1 else ZERO

    def clamped(self, index: Index, extent: int) -> Index:
        """`min(index, extent - 1)`, for an index that is not negative."""
        if index.is_within(extent):
            return index
        if extent == 1 or index.bounds()[0] >= extent - 1:
            return ZERO + (extent - 1)
        text = self.index(index)
        return self.axis(f"{text} < {extent} ? {text} : {extent - 1}", extent)

    def within(self, guards: Sequence[Guard]) -> str:
        """The condition that each index is in the range of its extent, or nothing if that always holds."""
        tests = []
        for index, extent in dict.fromkeys(guards):
            # The lanes of an aligned vector then have the same test, and can be moved together.
            if (step := math.gcd(extent, *(scale for _, scale in index.terms))) > 1:
                index, extent = index // step, extent // step
            low, high = index.bounds()
            if high < 0 or low >= extent:
                return "false"
            tests += [f"{self.index(index)} >= 0"] if low < 0 else []
            tests += [f"{self.index(index)} < {extent}"] if high >= extent else []
        return " && ".join(tests)

    @contextmanager
    def scope(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        with self.inner_scope():
            yield
        self._depth -= 1
        self.line("}")

    def when(self, condition: str) -> AbstractContextManager[None]:
        """Writes an `if`. An empty condition always holds."""
        return self.scope(f"if ({condition})") if condition else nullcontext()

    def runs_within(self, guarded: Sequence[tuple[T, Sequence[Guard]]]) -> Iterator[list[T]]:
        """Yields each run of items whose guards make the same condition, inside an `if` of that condition."""
        tested = [(self.within(guards), item) for item, guards in guarded]
        for condition, run in groupby(tested, key=lambda pair: pair[0]):
            if condition != "false":
                with self.when(condition):
                    yield [item for _, item in run]

    @contextmanager
    def loop(self, count: int, most: str = "", *, unroll: int = 0) -> Iterator[Index]:
        """`most` is a number of turns that is known only at run time, and is at most `count`."""
        if count == 1 and not most:
            yield ZERO
            return
        name, kind = self.fresh("v"), "i32" if count < _INT_LIMIT else "i64"
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        with self.scope(f"for ({kind} {name} = 0; {name} < {most or count}; ++{name})"):
            yield axis(name, count)

    def barrier(self, only_shared: bool = True) -> None:
        if self.dialect.counted_barrier and not self.threads % self.gpu.warp:
            self.line(self.dialect.counted_barrier.format(self.threads))
        else:
            self.line(self.dialect.barrier if only_shared else self.dialect.global_barrier)

    def shared(self, size: int, alignment: int = _SHARED_ALIGNMENT) -> int:
        """Where this many bytes start in the array `shared`."""
        start = -(-self._shared_end // alignment) * alignment
        self._shared_end = start + size
        self.shared_bytes = max(self.shared_bytes, self._shared_end)
        return start

    @contextmanager
    def own_shared(self) -> Iterator[None]:
        """The shared memory that is given out within it is free afterwards."""
        yield
        self._shared_end = self._scratch_bytes
