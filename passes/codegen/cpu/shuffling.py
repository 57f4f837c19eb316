"""Moves cells between lanes: to fold vectors, and in place of a gather, which takes a cycle for each lane."""

from collections.abc import Callable, Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.common.values import Value, where
from ocannlc.passes.codegen.cpu.emitter import Emitter, mangled, type_of

LoadVector = Callable[[int, Value | None], Value]
"""Loads the consecutive cells that start so far from the first lane's, under a mask if there is one."""


def folded_lanes(out: Emitter, rows: Sequence[Value], combine: Callable[[Value, Value], Value]) -> list[Value]:
    """Each vector as one number, by folding its upper half onto its lower. Two vectors' halves share an operation."""
    vectors = [*rows, *[rows[-1]] * ((1 << (len(rows) - 1).bit_length()) - len(rows))]
    width = rows[0].lanes
    while half := width // 2:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        lower = [n for n in range(vectors[0].lanes * min(len(vectors), 2)) if n % width < half]
        upper, width = [n + half for n in lower], half
        vectors = [combine(out.shuffle(*pair, lower), out.shuffle(*pair, upper)) for pair in pairs]
    cells = [(vector, lane) for vector in vectors for lane in range(vector.lanes)][: len(rows)]
    return [out.shuffle(vector, vector, [lane]) if vector.lanes > 1 else vector for vector, lane in cells]


def shuffled(out: Emitter, offsets: Sequence[int], guard: Value | None, load: LoadVector) -> Value:
    """Each lane lies at a known offset from the first. Nothing outside their range is read, nor where a guard fails."""
    lanes, least, most = out.lanes, min(offsets), max(offsets)
    starts = [max(min(start, most + 1 - lanes), least) for start in range(least, most + 1, lanes)]
    result, done = None, set[int]()
    for start in starts:
        taken = {lane: at - start for lane, at in enumerate(offsets) if 0 <= at - start < lanes and lane not in done}
        mask = None
        if guard is not None:
            readers = {cell: lane for lane, cell in taken.items()}
            never = out.splat(guard.constant(False), lanes)
            mask = out.shuffle(out.splat(guard, lanes), never, [readers.get(cell, lanes) for cell in range(lanes)])
        elif start + lanes > most + 1:
            mask = out.vector(DType.BOOL, [start + cell <= most for cell in range(lanes)])
        cells = load(start, mask)
        earlier = out.splat(cells.constant(0), lanes) if result is None else result
        result = out.shuffle(cells, earlier, [taken.get(lane, lanes + lane) for lane in range(lanes)])
        done.update(taken)
    assert result is not None
    return result


def transposed(out: Emitter, columns: Sequence[Value]) -> list[Value]:
    """The rows of a square block, by swapping ever smaller blocks across its diagonal."""
    lanes, zero = out.lanes, out.splat(columns[0].constant(0), out.lanes)
    rows = [out.splat(column, lanes) for column in columns] + [zero] * (lanes - len(columns))
    size = lanes // 2
    while size:
        for upper in (row for row in range(lanes) if not row & size):
            first, second = rows[upper], rows[upper + size]
            rows[upper] = out.shuffle(first, second, [n + lanes - size if n & size else n for n in range(lanes)])
            rows[upper + size] = out.shuffle(first, second, [n + lanes if n & size else n + size for n in range(lanes)])
        size //= 2
    return rows


def _picked(out: Emitter, vectors: Sequence[Value], places: Sequence[tuple[int, int]]) -> Value:
    """Each lane takes the cell at its place: a vector's number, and a lane of that."""
    found = out.shuffle(vectors[0], vectors[0], [cell for _, cell in places])
    for number, vector in enumerate(vectors[1:], 1):
        order = [out.lanes + cell if source == number else lane for lane, (source, cell) in enumerate(places)]
        found = out.shuffle(found, vector, order)
    return found


def deinterleaved(out: Emitter, vectors: Sequence[Value]) -> list[Value]:
    """Consecutive vectors whose cells belong to as many rows in turn, as one vector for each row."""
    count, lanes = len(vectors), out.lanes
    if count % 2:
        return [_picked(out, vectors, [divmod(n * count + row, lanes) for n in range(lanes)]) for row in range(count)]
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    even, odd = ([out.shuffle(*pair, range(first, 2 * lanes, 2)) for pair in pairs] for first in (0, 1))
    return [row for pair in zip(deinterleaved(out, even), deinterleaved(out, odd), strict=True) for row in pair]


def interleaved(out: Emitter, rows: Sequence[Value]) -> list[Value]:
    """The inverse of `deinterleaved`."""
    count, lanes = len(rows), out.lanes

    def in_turns(vectors: Sequence[Value]) -> list[Value]:
        places = [(number, lane) for lane in range(lanes) for number in range(len(vectors))]
        return [_picked(out, vectors, places[start : start + lanes]) for start in range(0, len(places), lanes)]

    if count % 2:
        return in_turns(rows)
    pairs = zip(interleaved(out, rows[::2]), interleaved(out, rows[1::2]), strict=True)
    return [vector for pair in pairs for vector in in_turns(pair)]


def can_permute(out: Emitter, dtype: DType) -> bool:
    return dtype.size == 4 and out.lanes * 4 == out.cpu.vector_bytes and "avx2" in out.cpu.features


def _permuting(lanes: int) -> str:
    """Lines that pick the lanes `%places` of the vectors `%low` and `%high`, as `%picked`."""
    words = type_of(DType.I32, lanes)
    if lanes == 16:
        return f"%picked = call {words} @llvm.x86.avx512.vpermi2var.d.512({words} %low, {words} %places, {words} %high)"
    return f"""%first = call {words} @llvm.x86.avx2.permd({words} %low, {words} %places)
  %second = call {words} @llvm.x86.avx2.permd({words} %high, {words} %places)
  %is.low = icmp ult {words} %places, splat (i32 8)
  %picked = select <8 x i1> %is.low, {words} %first, {words} %second"""


def _look_up(lanes: int, extent: int) -> str:
    words, truths, pointers = (type_of(cell, lanes) for cell in (DType.I32, DType.BOOL, "ptr"))
    exists = [", ".join(f"i1 {int(start + lane < extent)}" for lane in range(lanes)) for start in (0, lanes)]
    load = f"call {words} @llvm.masked.load.{mangled(words)}.p0(ptr align 4"
    gather = f"call {words} @llvm.masked.gather.{mangled(words)}.{mangled(pointers)}({pointers} align 4"
    return f"""(ptr %row, i64 %start, {words} %places, i1 %is.near) alwaysinline {{
  %window = getelementptr i32, ptr %row, i64 %start
  br i1 %is.near, label %near, label %far
near:
  %next = getelementptr {words}, ptr %window, i64 1
  %low = {load} %window, {truths} <{exists[0]}>, {words} zeroinitializer)
  %high = {load} %next, {truths} <{exists[1]}>, {words} zeroinitializer)
  {_permuting(lanes)}
  ret {words} %picked
far:
  %cells = getelementptr i32, ptr %window, {words} %places
  %gathered = {gather} %cells, {truths} splat (i1 true), {words} zeroinitializer)
  ret {words} %gathered
}}"""


def looked_up(out: Emitter, row: Value, positions: Value, extent: int, real: Value | None) -> Value:
    """The words of a row at these positions. Where they lie within two vectors, as in resampling, none is gathered."""
    window, places = 2 * out.lanes, positions.convert(DType.I32)
    start = out.shuffle(places, places, [0]).min(extent - window) if extent > window else places.constant(0)
    places = places - start if real is None else where(real, places - start, 0)
    is_far = out.call(f"llvm.vector.reduce.or.v{out.lanes}i1", [out.binary("icmp uge", places, window)], DType.BOOL, 1)
    is_near = is_far.equals(False) if extent > window else is_far.constant(True)
    name, words = f"look_up.{min(extent, window)}", type_of(DType.I32, out.lanes)
    out.define(f"define internal {words} @{name}{_look_up(out.lanes, min(extent, window))}")
    arguments = ", ".join(map(str, (row, start.convert(DType.I64), places, is_near)))
    return out.emit(f"call {words} @{name}({arguments})", DType.I32, out.lanes)
