"""Windows: subscripts that add a term's position to a cell's, as in a convolution or a pooling."""

from math import gcd

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Load, Stage
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import names_in
from ocannlc.formats.ir.indexing.symbolic import is_free

_MOST_TAPS = 12


def windowed_axes(stage: Stage) -> set[AxisName]:
    """The axes in those subscripts that move with a term. A window slides along the result's among them."""
    subscripts = (index.names() for load in stage.loads for index in load.index)
    return {name for names in subscripts if any(other.is_reduced for other in names) for name in names}


@frozen
class Slide:
    """A window that slides down a register tile's rows, so that one vector serves several rows, each at another tap."""

    # The step that loads those vectors, and the reduced axis of the taps.
    load: int
    tap: AxisName
    taps: int
    row_step: int
    tap_step: int

    def place(self, row: int, tap: int) -> int:
        """Which vector a row reads at a tap. It rises with the tap, so going by it keeps each sum's order."""
        return self.row_step * row + self.tap_step * tap

    def distinct(self, rows: int) -> int:
        """How many vectors so many rows read in all."""
        return len({self.place(row, tap) for row in range(rows) for tap in range(self.taps)})


def slide_of(stage: Stage, across: tuple[AxisName, ...], down: tuple[AxisName, ...]) -> Slide | None:
    """For a tile with these axes along its lanes and down its rows."""
    is_plain = not (stage.scatters or stage.limit or stage.span or stage.word_axes or stage.group_steps)
    if not (is_plain and stage.virtual_lanes == 1 and len(down) == 1 and all(name.is_result for name in across)):
        return None
    loads = [(n, step) for n in stage.term_steps if isinstance(step := stage.body[n], Load)]
    by_row = [(n, load) for n, load in loads if down[0] in stage.varies[n]]
    if len(by_row) != 1:
        return None
    number, load = by_row[0]
    window, *others = sorted(load.index, key=lambda index: down[0] not in index.names())
    tap = max(window.names() - {*down}, default=None)
    if not (tap and tap.is_reduced and len(window.names()) == 2 and window.names().isdisjoint(names_in(others))):
        return None
    taps, row_step, tap_step = stage.extents[tap], window.stride(down[0]), window.stride(tap)
    if not (row_step and tap_step) or is_free(taps, row_step, tap_step) or stage.varies[number].isdisjoint(across):
        return None
    unit = gcd(row_step, tap_step) * (1 if tap_step > 0 else -1)
    overlaps = abs(row_step // unit) < taps <= _MOST_TAPS
    return Slide(number, tap, taps, row_step // unit, tap_step // unit) if overlaps else None
