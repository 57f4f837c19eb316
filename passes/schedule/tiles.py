"""Chooses a nest's register tile and loop order, and says what the nest then costs."""

from collections.abc import Iterator, Mapping
from math import prod

from ocannlc.formats.affine import VIRTUAL_LANES, Stage
from ocannlc.formats.frozen import frozen
from ocannlc.formats.scheduled import Tiling
from ocannlc.passes.schedule.model import L2_BYTES_PER_CYCLE, LATENCY, PORTS, Model
from ocannlc.passes.schedule.orientation import Orientation

_TILE_ENTRY = 12
_NEST_ENTRY = 40
_HORIZONTAL = 10
# Beyond this many operations, a tile's epilogue is emitted as a loop over its rows.
_ROLLED_ABOVE = 200


@frozen
class _Box:
    """How many there are of a nest's outer cells, rows, vectors, and terms for each accumulator."""

    outer: int
    rows: int
    vectors: int
    terms: int


def _box(way: Orientation, extents: Mapping[str, int]) -> _Box:
    def count(prefix: str) -> int:
        return prod(e for name, e in extents.items() if name[0] == prefix and name not in way.across + way.down)

    rows, columns = (prod(extents[name] for name in run) for run in (way.down, way.across))
    return _Box(count("i"), rows, -(-columns // way.lanes), count("k"))


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    return [(number, length) for number, length in ((count // size, size), (1, count % size)) if number and length]


def _shapes(stage: Stage, way: Orientation, box: _Box, model: Model) -> Iterator[tuple[int, int]]:
    """Every `(rows, vectors)` whose accumulators and operands stay in registers."""
    reduce = stage.reduce
    work = sum((way.term if reduce else way.cell).operations)
    if way.transposes:
        yield min(way.lanes, box.rows), 1
        return
    most_rows = 1 if not reduce else 4 if way.horizontal or work > 4 else 8 if way.few_rows else 14
    if way.width:
        widths = [way.width // way.lanes]
    elif way.horizontal and reduce and reduce.dtype.is_float and not model.reorder:
        widths = [VIRTUAL_LANES // way.lanes]
    else:
        most = min(box.vectors, model.tuning.most_vectors, max(32 // max(int(work), 1), 1))
        widths = [count for count in range(max(most, 1), 0, -1) if count.bit_count() == 1 or not way.horizontal]
    for vectors in widths:
        for rows in range(1, max(min(most_rows, box.rows), 1) + 1):
            if way.height % rows:
                continue
            spare = (1 if model.cpu.has_fma else 2) + (4 if work > 2 else 0)
            if rows == 1 or (rows + 1) * min(vectors, box.vectors) + spare <= model.cpu.registers:
                yield rows, vectors
            else:
                model.tally.refuted += 1


def _arithmetic(stage: Stage, way: Orientation, box: _Box, rows: int, vectors: int, model: Model) -> float:
    total, reduce = 0.0, stage.reduce
    for row_tiles, height in _pieces(box.rows, rows):
        finish = 0.0
        for vector_tiles, width in _pieces(box.vectors, vectors):
            if reduce:
                operations, loads = way.term.on_tile(height, width)
                streamed = way.term.loads[2] and width * model.cpu.vector_bytes / L2_BYTES_PER_CYCLE
                step = max(operations / PORTS, loads / PORTS, LATENCY, streamed) + 0.1 * loads + 0.1 * streamed
                total += row_tiles * vector_tiles * box.terms * step
            operations, loads = way.cell.on_tile(height, 1 if way.horizontal else width)
            each = (max(operations, loads) + 0.3 * min(operations, loads)) / PORTS + (_TILE_ENTRY if reduce else 0.5)
            finish = each + height * _HORIZONTAL if way.horizontal else finish + vector_tiles * each
        total += row_tiles * finish
    return total * box.outer


def _restreaming(
    stage: Stage, way: Orientation, box: _Box, rows: int, vectors: int, model: Model
) -> tuple[float, bool]:
    """What the better loop order pays to fetch an operand again from beyond the cache, and that order."""
    if not stage.reduce or way.horizontal or not way.down:
        return 0.0, True
    row_bytes = box.rows * box.terms * stage.reduce.dtype.size
    panel_bytes = box.vectors * box.terms * model.cpu.vector_bytes

    def again(size: int, times: int) -> float:
        spilled = min(max(2 * size / model.cpu.l2_bytes - 1, 0), 1)
        return box.outer * size * (times - 1) * spilled / model.tuning.far_bytes_per_cycle / 2

    by_panels, by_rows = (again(row_bytes, -(-box.vectors // vectors)), again(panel_bytes, -(-box.rows // rows)))
    return (by_rows, True) if by_rows < by_panels or not way.term.loads[2] else (by_panels, False)


def _unrolling(stage: Stage, way: Orientation, rows: int, vectors: int, model: Model) -> int:
    name, terms = next(((n, e) for n, e in reversed(stage.extents.items()) if n[0] == "k" and e > 1), ("", 1))
    # A window's next term reads what the next row has just read. Unrolled, those values would wait in registers.
    slides = any(name in (used := i.names()) and used & {*way.down} for load in stage.loads for i in load.index)
    if sum(way.term.operations) > 4 or (slides and (rows + 1) * vectors + rows > model.cpu.registers):
        return 1
    return terms if terms < 6 else 2 if rows * vectors >= 16 else 4


def best_tiling(stage: Stage, way: Orientation, task: Mapping[str, int] | None, model: Model) -> tuple[float, Tiling]:
    """The cheapest tiling of the part of a stage that has these extents, and its cycles.

    With no extents it is the whole stage, which is taken to be cut later into tasks that fit the cache.
    """
    box, scored = _box(way, stage.extents if task is None else task), []
    if stage.scatters:
        vectors = min(box.vectors, model.tuning.most_vectors)
        each = sum(way.term.operations) + sum(way.term.loads) + 2 * way.cell.loads[3]
        return box.outer * box.vectors * (1 + box.terms * each / stage.shape[0]), Tiling(way.across, max(vectors, 1))
    for rows, vectors in _shapes(stage, way, box, model):
        traffic, rows_outside = (0.0, True) if task is None else _restreaming(stage, way, box, rows, vectors, model)
        scored.append((_arithmetic(stage, way, box, rows, vectors, model) + traffic, rows, vectors, rows_outside))
    model.tally.scored += len(scored)
    cycles, rows, vectors, rows_outside = min(scored, key=lambda candidate: candidate[0])
    unroll, rolled = 1, False
    if stage.reduce and not way.horizontal:
        unroll = _unrolling(stage, way, rows, vectors, model)
        rolled = rows > 1 and way.cell.on_tile(rows, vectors)[0] > _ROLLED_ABOVE
    prefetch = None if rows_outside and box.rows > rows else way.prefetch
    return cycles + _NEST_ENTRY, Tiling(way.across, vectors, way.down, rows, rows_outside, unroll, rolled, prefetch)
