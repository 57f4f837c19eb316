"""Loads and stores at an index expression, of one cell or of an aligned vector."""

from collections.abc import Sequence
from dataclasses import replace

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.index import Index
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu.printer import Printer

_VECTOR_BYTES = 16
"""The most that one instruction moves. Every buffer starts at a multiple of it."""


def _is_multiple(index: Index, of: int) -> bool:
    return not index.offset % of and not any(scale % of for _, scale in index.terms)


@frozen
class Buffer:
    out: Printer
    pointer: str
    dtype: DType
    is_shared: bool = False
    # A condition without which stores do nothing.
    writable: str = ""

    def cell(self, address: Index) -> str:
        return f"{self.pointer}[{self.out.index(address)}]"

    def vector(self, address: Index, width: int, *, constant: bool = False) -> str:
        """The cells from an address that is a multiple of `width`."""
        space = self.out.dialect.shared_space if self.is_shared else self.out.dialect.global_space
        kind = f"{space}{'const ' if constant else ''}{self.out.vector_type(self.dtype, width)}"
        return f"*({kind}*)({self.pointer} + {self.out.index(address)})"

    def widest(self, addresses: Sequence[Index]) -> int:
        """How many of these, from the first, one instruction can move."""
        width = 1
        while (
            (more := 2 * width) <= min(len(addresses), _VECTOR_BYTES // self.dtype.size)
            and _is_multiple(addresses[0], more)
            and all(addresses[lane] == addresses[0] + lane for lane in range(width, more))
        ):
            width = more
        return width

    def load(self, addresses: Sequence[Index], guards: Sequence[str] = ()) -> list[Value]:
        """A value is zero where its guard fails, and is not read. Neighbours under one guard are read together."""
        values: list[Value] = []
        out, guards = self.out, guards or [""] * len(addresses)
        while (done := len(values)) < len(addresses):
            guard = guards[done]
            alike = next((n for n in range(done, len(guards)) if guards[n] != guard), len(guards))
            width = self.widest(addresses[done:alike])
            if width == 1:
                cell = self.cell(addresses[done])
                text = f"{guard} ? {cell} : {out.constant(self.dtype, 0)}" if guard else cell
                values.append(out.now(self.dtype, text))
                continue
            kind, cells = out.vector_type(self.dtype, width), self.vector(addresses[done], width, constant=True)
            if guard:
                zeros = out.dialect.pack.format(kind, ", ".join([f"({out.cell_type(self.dtype)})0"] * width))
                name = out.declare(kind, zeros, constant=False)
                out.line(f"if ({guard}) {name} = {cells};")
            else:
                name = out.declare(kind, cells)
            lanes = (out.dialect.lane.format(name, lane) for lane in range(width))
            values += (Value(out, f"({x} != 0)" if self.dtype is DType.BOOL else x, self.dtype) for x in lanes)
        return values

    def store(self, addresses: Sequence[Index], values: Sequence[Value]) -> None:
        out, done, condition = self.out, 0, f"if ({self.writable}) " if self.writable else ""
        while done < len(addresses):
            width = self.widest(addresses[done:])
            if width == 1:
                out.line(f"{condition}{self.cell(addresses[done])} = {values[done]};")
            else:
                lanes = (f"(u8){x}" if self.dtype is DType.BOOL else x.text for x in values[done : done + width])
                packed = out.dialect.pack.format(out.vector_type(self.dtype, width), ", ".join(lanes))
                out.line(f"{condition}{self.vector(addresses[done], width)} = {packed};")
            done += width

    def store_pairs(self, start: Index, words: Sequence[Value], count: int) -> None:
        """Stores so many neighbours of 16 bits, which lie two to a word. Compilers would take the words apart."""
        if count == 1:
            self.store([start], [self.out.now(self.dtype, f"(u16){words[0]}")])
        else:
            as_words = replace(self, pointer=f"((u32*){self.pointer})", dtype=DType.U32)
            as_words.store([start // 2 + number for number in range(len(words))], words)


def in_shared(out: Printer, dtype: DType, offset: int | str) -> Buffer:
    """The cells from a byte of the block's shared memory, which `Printer.shared` gives out."""
    kind = f"{out.dialect.shared_space}{out.cell_type(dtype)}*"
    pointer = out.declare(f"{kind} const", f"({kind})(shared + {offset})", constant=False)
    return Buffer(out, pointer, dtype, is_shared=True)
