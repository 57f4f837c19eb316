"""Finds the loads of a max pool's gradient. `grad` writes it as a choice among each window's taps:

chosen[i, t] = where(places[i] == numbers[t], values[i], 0.0)
unpooled[y] = sum(chosen[y // stride - k0, stride * k0 + y % stride])
"""

from collections.abc import Mapping, Sequence
from itertools import product

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Apply, Const, IndexValue, Load, Reduce, Stage
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, axis, flatten, named, names_in
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.program import Shape, Types
from ocannlc.formats.ir.refs import Ref


@frozen
class Windows:
    """A pool's windows along one dimension. The load takes the tap of each that lies at `place`."""

    dimension: int
    count: int
    stride: int
    taps: int
    place: Index

    @property
    def length(self) -> int:
        """The cells that they span."""
        return (self.count - 1) * self.stride + self.taps


@frozen
class Unpooled:
    """Each cell of `values` goes to the tap of its window that `places` numbers, in the order of `windows`."""

    values: Ref
    places: Ref
    # Along the dimensions that are not pooled.
    index: Mapping[int, Index]
    windows: tuple[Windows, ...]


def numbers_its_cells(stage: Stage | None) -> bool:
    if not stage or stage.dtype is not DType.I32 or is_free(*stage.shape):
        return False
    return stage.body == (IndexValue(flatten(axes(RESULT, stage.shape), stage.shape)), Apply(DType.I32, "cast", (0,)))


def _windows(cell: Sequence[Index], shape: Shape, tap: Index, taps: int, shifts: Sequence[Index]) -> Windows | None:
    """The dimension and the stride for which these indices take every tap that lies at one place."""
    for dimension, stride, shift in product(reversed(range(len(cell))), range(1, taps + 1), (ZERO, *shifts)):
        place = cell[dimension] * stride + tap
        is_every_tap = (cell[dimension], tap) == (place // stride - shift, shift * stride + place % stride)
        overlap = shift.bounds()[1] + 1
        if is_every_tap and place.is_linear() and overlap == -(-taps // stride) and not is_free(shape[dimension]):
            return Windows(dimension, shape[dimension], stride, taps, place)
    return None


def _misses_no_window(load: Load, shape: Shape, found: Unpooled) -> bool:
    """Whether the load leaves its tensor only where no window lies. A padded pool's tensor is cropped."""
    lengths = {each.place: each.length for each in found.windows}
    return all(x.is_within(n) or (x in lengths and lengths[x] <= n) for x, n in zip(load.index, shape, strict=True))


def _chosen(load: Load, stages: Mapping[Ref, Stage], types: Types, shifts: Sequence[Index] = ()) -> Unpooled | None:
    """If the load's own tensor is the choice among taps. It is summed over the `shifts`, where windows overlap."""
    match stage := stages.get(load.tensor):
        case Stage(body=(Load() as places, Load() as numbers, test, Load() as values, Const(_, 0), choice)):
            is_choice = (test, choice) == (Apply(DType.BOOL, "eq", (0, 1)), Apply(DType.F32, "where", (2, 3, 4)))
        case _:
            return None
    shape, sides, at = types[values.tensor].shape, types[numbers.tensor].shape, named(RESULT, load.index)
    are_alike = places.index == values.index and types[places.tensor].shape == shape
    if not (is_choice and are_alike and numbers_its_cells(stages.get(numbers.tensor))):
        return None
    cell, taps = values.at(at).index, numbers.at(at).index
    windows = [x for tap in zip(taps, sides, strict=True) if (x := _windows(cell, shape, *tap, shifts))]
    index = {n: x for n, x in enumerate(cell) if all(each.dimension != n for each in windows)}
    if len(index) + len(sides) != len(cell) or names_in(shifts) - names_in(taps):
        return None
    if not names_in(shifts).isdisjoint(names_in([*index.values(), *(each.place for each in windows)])):
        return None
    found = Unpooled(values.tensor, places.tensor, index, tuple(windows))
    has_every_tap = stage.shape == shape + sides and values.index + numbers.index == axes(RESULT, stage.shape)
    return found if has_every_tap or (not shifts and _misses_no_window(load, stage.shape, found)) else None


def unpooled_in(load: Load, stages: Mapping[Ref, Stage], types: Types) -> Unpooled | None:
    at = named(RESULT, load.index)
    match stages.get(load.tensor):
        case Stage(body=(Load() as source,)):
            found = _chosen(source.at(at), stages, types)
        case Stage(body=(Load() as source, Reduce(reduction="sum", limit=None, span=None) as overlaps)) if not is_free(
            *overlaps.extents
        ):
            shifts = [axis(f"shift{n}", count) for n, count in enumerate(overlaps.extents)]
            found = _chosen(source.at(at | named(REDUCED, shifts)), stages, types, shifts)
        case _:
            return _chosen(load, stages, types)
    return found if found and _misses_no_window(load, types[load.tensor].shape, found) else None
