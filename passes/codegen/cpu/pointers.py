"""Turns an address into a pointer that each loop steps on, so that no turn multiplies its counter by a stride.

That is strength reduction. LLVM would first have to work out again how each address moves, which is two fifths of its
time for a nest. Here the address says so.
"""

from itertools import repeat

from ocannlc.formats.ir.calls import symbols_in
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.index import Axis, Index, Terms
from ocannlc.formats.ir.indexing.symbolic import Count, constant_of
from ocannlc.formats.memo import remembered
from ocannlc.passes.codegen.common.body import LANE
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.cpu.emitter import Emitter, type_of


def pointer_at(out: Emitter, start: Value, cell: str, terms: Terms, offset: Count) -> Value:
    """A pointer, or a vector of them. The constant comes last, to become the instruction's offset."""
    constant = constant_of(offset)
    pointer = _within(out, start, cell, terms, offset - constant, len(out.open_loops))
    if not constant:
        return pointer
    step = out.constant(DType.I64, constant)
    return out.emit(f"getelementptr {cell}, {pointer}, {step}", DType.I64, pointer.lanes, pointer.type)


def _moved(out: Emitter, pointer: Value, cell: str, terms: Terms, offset: Count) -> Value:
    if not (terms or offset):
        return pointer
    step = out.index(Index(terms, offset))
    lanes = max(pointer.lanes, step.lanes)
    return out.emit(f"getelementptr {cell}, {pointer}, {step}", DType.I64, lanes, type_of("ptr", lanes))


@remembered
def _variables(terms: Terms, size: Count) -> tuple[str, ...]:
    """The axes and the free sizes in them."""
    part = Index(terms, size)
    return *part.names(), *(symbol.name for symbol in symbols_in(part))


def _depth(out: Emitter, terms: Terms = (), size: Count = 0) -> int:
    """How many of the open loops lie around the last value that these terms and this size need."""
    names = _variables(terms, size)
    return len(out.open_loops) if LANE in names else max(map(out.depths.get, names, repeat(0)), default=0)


def _within(out: Emitter, start: Value, cell: str, terms: Terms, offset: Count, depth: int) -> Value:
    """The pointer in the body of the loop at this depth, which is where code is being written."""
    found: Value | None = out.known.get(key := (start.text, cell, terms, offset))
    if found is None:
        found = out.known[key] = _stepped(out, start, cell, terms, offset, depth)
    return found


def _stepped(out: Emitter, start: Value, cell: str, terms: Terms, offset: Count, depth: int) -> Value:
    if not (depth and (terms or offset)):
        return _moved(out, start, cell, terms, offset)
    # Its parts: what is known before the loop, the counter's term, and the rest, which each turn works out.
    loop, outer, stride, inner = out.open_loops[depth - 1], [], 0, []
    for term in terms:
        atom, scale = term
        if _depth(out, (term,)) < depth:
            outer.append(term)
        elif isinstance(atom, Axis) and atom.name == loop.name and _depth(out, size=scale) < depth:
            stride = scale
        else:
            inner.append(term)
    early = offset if _depth(out, size=offset) < depth else 0
    with out.before(loop):
        pointer = _within(out, start, cell, tuple(outer), early, depth - 1)
        step = out.constant(DType.I64, stride)
    pointer = out.stepped(loop, pointer, cell, step) if stride else pointer
    return _moved(out, pointer, cell, tuple(inner), offset - early)
