"""Which register tiles a nest may have. Most of a program's nests share a few such sets, so each is sifted once."""

from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from ocannlc.formats.frozen import interned, kept
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.memo import remembered
from ocannlc.passes.schedule.model import MOST_VECTORS

_MOST_ROWS = 16


class Tile(NamedTuple):
    """With `rows_outside`, each tile of rows visits every column. Otherwise each panel of columns visits every row."""

    rows: int
    vectors: int
    rows_outside: bool = True


class Registers(NamedTuple):
    """Those of the target; and beside the accumulators and the operand, those that each vector needs, and the tile."""

    available: int
    held: int
    spare: int


class Share(NamedTuple):
    """A task's rows or columns: so many for each cell that it has along these axes of the grid."""

    each: int
    along: tuple[int, ...]


@interned
class TileSet:
    # The candidates: each number of vectors with its numbers of rows, and the values of `rows_outside`.
    shapes: tuple[tuple[int, range], ...]
    orders: tuple[bool, ...]
    # The vectors that a tile must have, if any, and the reason.
    demanded: tuple[int, str] | None
    # The panel width of the rows' operand.
    height: int
    # None for a map, whose values do not all wait at once.
    registers: Registers | None
    # The vectors in a whole row of the nest.
    row_vectors: int

    def refusal(self, tile: Tile) -> str | None:
        """Why a tile is not legal. It needs an accumulator for each row and vector, and a row of operand vectors."""
        if (demanded := self.demanded) and tile.vectors != demanded[0]:
            return f"{demanded[1]}, so a tile has {demanded[0]} vectors"
        if self.height % tile.rows:
            return f"{tile.rows} rows do not divide the panels of {self.height} rows"
        if (registers := self.registers) and tile.rows > 1:
            needed = (tile.rows + 1 + registers.held) * min(tile.vectors, self.row_vectors) + registers.spare
            if needed > registers.available:
                return f"it needs {needed} vector registers, and the target has {registers.available}"
        return None

    @kept
    def _reasons(self) -> dict[Tile, str | None]:
        tiles = (
            Tile(rows, vectors, order)
            for vectors, heights in self.shapes
            for rows, order in product(heights, self.orders)
        )
        return {tile: self.refusal(tile) for tile in tiles}

    @kept
    def legal(self) -> list[Tile]:
        return [tile for tile, reason in self._reasons.items() if not reason]

    @kept
    def refuted(self) -> list[tuple[Tile, str]]:
        return [(tile, reason) for tile, reason in self._reasons.items() if reason]

    @kept
    def tallest(self) -> Iterable[Tile]:
        """Of each width."""
        return {tile.vectors: tile for tile in self.legal}.values()

    def fitting(self, rows: int, vectors: int) -> Sequence[Tile]:
        """The legal tiles no larger than a task's part, which would only cut a larger one down to one of these."""
        return _no_larger_than(self, min(rows, _MOST_ROWS), min(vectors, MOST_VECTORS))


@remembered
def _no_larger_than(tiles: TileSet, rows: int, vectors: int) -> list[Tile]:
    rows = max(rows, min(tile.rows for tile in tiles.legal))
    vectors = max(vectors, min(tile.vectors for tile in tiles.legal))
    return [tile for tile in tiles.legal if tile.rows <= rows and tile.vectors <= vectors]


@remembered
def count_fitting(tiles: TileSet, rows: Share, columns: Share, lanes: int, grids: Sequence[Shape]) -> int:
    """The tiles that fit a task, summed over tasks of these sizes."""

    def of_task(count: Share, sizes: Shape) -> int:
        return count.each * prod(map(sizes.__getitem__, count.along))

    return sum(len(tiles.fitting(of_task(rows, sizes), -(-of_task(columns, sizes) // lanes))) for sizes in grids)
