"""Turns an address into a pointer that each loop steps on, so that no turn multiplies its counter by a stride.

That is strength reduction. LLVM would first have to work out again how each address moves, which is two fifths of its
time for a nest. Here the address says so.
"""

from functools import partial

from ocannlc.formats.ir.calls import symbols_in
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.index import ZERO, Axis, Index
from ocannlc.formats.ir.indexing.symbolic import terms_of
from ocannlc.passes.codegen.common.body import LANE
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.cpu.emitter import Emitter, type_of


def pointer_at(out: Emitter, start: Value, cell: str, address: Index) -> Value:
    """A pointer, or a vector of them. The constant comes last, to become the instruction's offset."""
    constant = sum(scale for atoms, scale in terms_of(address.offset) if not atoms)
    moving = Index(address.terms, address.offset - constant)
    return _moved(out, _within(out, start, cell, moving, len(out.open_loops)), cell, ZERO + constant)


def _moved(out: Emitter, pointer: Value, cell: str, cells: Index) -> Value:
    if cells is ZERO:
        return pointer
    step = out.index(cells)
    lanes = max(pointer.lanes, step.lanes)
    return out.emit(f"getelementptr {cell}, {pointer}, {step}", DType.I64, lanes, type_of("ptr", lanes))


def _depth(out: Emitter, part: Index) -> int:
    """How many of the open loops lie around the last value that it needs."""
    names = [*part.names(), *(symbol.name for symbol in (symbols_in(part) if out.sizes else ()))]
    return len(out.open_loops) if LANE in names else max([out.depths.get(name, 0) for name in names], default=0)


def _within(out: Emitter, start: Value, cell: str, address: Index, depth: int) -> Value:
    """The pointer in the body of the loop at this depth, which is where code is being written."""
    return out.once((start.text, cell, address), partial(_stepped, out, start, cell, address, depth))


def _stepped(out: Emitter, start: Value, cell: str, address: Index, depth: int) -> Value:
    if not depth or address is ZERO:
        return _moved(out, start, cell, address)
    # Its parts: what is known before the loop, the counter's term, and the rest, which each turn works out.
    loop = out.open_loops[depth - 1]
    stepping = [term for term in address.terms if isinstance(term[0], Axis) and term[0].name == loop.name]
    stride = next((scale for _, scale in stepping if _depth(out, ZERO + scale) < depth), 0)
    outer = tuple(term for term in address.terms if _depth(out, Index((term,))) < depth)
    offset = address.offset if _depth(out, ZERO + address.offset) < depth else 0
    inner = tuple(term for term in address.terms if term not in outer and not (stride and term in stepping))
    with out.before(loop):
        pointer = _within(out, start, cell, Index(outer, offset), depth - 1)
        step = out.constant(DType.I64, stride)
    pointer = out.stepped(loop, pointer, cell, step) if stride else pointer
    return _moved(out, pointer, cell, Index(inner, address.offset - offset))
