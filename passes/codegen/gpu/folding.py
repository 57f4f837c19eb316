"""Reduces the values that a row of threads holds. The upper half is folded onto the lower until one is left."""

from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.gpu.access import in_shared
from ocannlc.passes.codegen.gpu.body import Evaluator
from ocannlc.passes.codegen.gpu.library import helper
from ocannlc.passes.codegen.gpu.printer import Printer, Value

# How many values a thread folds between two barriers.
_RADIX = 16


def folded(values: Evaluator, parts: Sequence[Value]) -> Value:
    """In one thread's registers."""
    while (half := len(parts) // 2) > 0:
        pairs = zip(parts[:half], parts[half:], strict=False)
        parts = [*(values.p.now(low.dtype, values.combined(low, high)) for low, high in pairs), *parts[2 * half :]]
    return parts[0]


def _exchanged(p: Printer, value: Value, distance: int) -> Value:
    def shuffled(word: str) -> str:
        return p.dialect.shuffle.format(word, distance, warp=p.gpu.warp)

    if value.dtype is DType.F32:
        word = shuffled(f"{helper(p, 'bits_of')}({value})")
        return p.now(DType.F32, f"{helper(p, 'from_bits')}({word})")
    low = p.now(DType.U32, shuffled(f"(u32){value}"))
    if value.dtype.size < 8:
        return p.now(value.dtype, f"({value.dtype}){low}")
    high = p.now(DType.U32, shuffled(f"(u32)((u64){value} >> 32)"))
    return p.now(value.dtype, f"({value.dtype})((u64){high} << 32 | {low})")


def _through_shared(values: Evaluator, own: Sequence[Value], count: int, down: int, apart: int) -> list[Value]:
    """Each row has `count` threads that bring values, `apart` from each other."""
    p, dtype = values.p, own[0].dtype
    cells = in_shared(p, dtype, p.shared(len(own) * down * count * dtype.size))
    row, place, brings = p.thread // apart // count, p.thread // apart % count, (p.thread % apart, 1)
    starts = [(row + number * down) * count for number in range(len(own))]
    with p.when(p.within([brings])):
        cells.store(p, [start + place for start in starts], own)
    p.barrier()
    while count > _RADIX:
        count //= _RADIX
        with p.when(p.within([brings, (place, count)])):
            for first in (start + p.clamped(place, count) for start in starts):
                cells.store(p, [first], [folded(values, cells.load(p, [first + n * count for n in range(_RADIX)]))])
        p.barrier()
    totals = [p.variable(values.start()) for _ in own]
    with p.when(p.within([brings, (place, 1)])):
        for total, start in zip(totals, starts, strict=True):
            p.line(f"{total} = {folded(values, cells.load(p, [start + n for n in range(count)]))};")
    return totals


def across_threads(values: Evaluator, own: Sequence[Value], across: int, down: int) -> Sequence[Value]:
    """Every thread of the block must get here. The first of each row has the results."""
    p, span = values.p, 1
    if p.dialect.shuffle and p.threads % p.gpu.warp == 0 and own[0].dtype is not DType.F64:
        span = min(across, p.gpu.warp)
        for distance in (span >> step for step in range(1, span.bit_length())):
            own = [p.now(value.dtype, values.combined(value, _exchanged(p, value, distance))) for value in own]
    return own if span == across else _through_shared(values, own, across // span, down, span)
