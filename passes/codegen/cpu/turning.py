"""Loads and stores a register tile where memory runs down its rows. Whole vectors move, and shuffles turn them.

A few rows that take turns in memory, as a pixel's colours do, are interleaved. Any others are transposed.
"""

from collections.abc import Callable, Sequence

from ocannlc.formats.ir.indexing.axes import LOOKUP, REDUCED
from ocannlc.formats.ir.indexing.index import Index, axis
from ocannlc.formats.ir.scheduled import MOST_SHUFFLED
from ocannlc.passes.codegen.common.body import COLUMN, LANE, ROW, Point
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.cpu.access import Buffer
from ocannlc.passes.codegen.cpu.shuffling import deinterleaved, interleaved, transposed


def _pieces(address: Index, point: Point, lanes: int) -> tuple[list[Index], int]:
    """The consecutive pieces of memory under this vector in all the tile's rows, and the length of each."""
    rows = point.tile_rows
    if not rows or point.filled == 1 or point.tail is not None or address.stride(COLUMN) in (0, 1):
        return [], 0
    if any(name.kind in (LOOKUP, REDUCED) for name in address.names()):
        return [], 0
    take_turns = (address.stride(ROW), address.stride(COLUMN)) == (1, rows.length)
    if take_turns and rows.length <= MOST_SHUFFLED and rows.length < lanes == point.filled:
        first = address.substitute({**point.at, ROW: rows.start}) + axis(LANE, lanes)
        return [first + number * lanes for number in range(rows.length)], lanes
    if not max(lanes // 4, 2) <= rows.length <= lanes:
        return [], 0
    down = address.substitute({ROW: rows.start + axis(LANE, rows.length)})
    columns = range(point.filled if down.stride(LANE) == 1 else 0)
    return [down.substitute({**point.at, COLUMN: point.at[COLUMN] + lane}) for lane in columns], rows.length


def load_turned(buffer: Buffer, address: Index, point: Point) -> Value | None:
    """One row's vector, or None if memory does not run down the rows."""
    out, rows = buffer.out, point.tile_rows
    starts, length = _pieces(address, point, out.lanes)
    if not (rows and starts):
        return None
    turn = transposed if length == rows.length else deinterleaved
    block = out.once((buffer, *starts), lambda: turn(out, [buffer.load(start, None, length) for start in starts]))
    return block[(point.at[ROW] - rows.start).offset]


def store_turned(buffer: Buffer, address: Index, column: Sequence[Point], value_at: Callable[[Point], Value]) -> bool:
    """Stores one vector of each of a tile's rows, unless memory does not run down those."""
    out = buffer.out
    starts, length = _pieces(address, column[0], out.lanes)
    if starts:
        turn = transposed if length == len(column) else interleaved
        vectors = turn(out, [out.splat(value_at(point), out.lanes) for point in column])
        for start, cells in zip(starts, vectors, strict=False):
            buffer.store(start, cells, length)
    return bool(starts)
