"""Selections: operators whose results have as many cells as the data decides."""

from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size, product
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.ordering import sorted_positions


def count_of(mask: Value) -> Size:
    return mask.cast(DType.I64).total().sizes()[0]


def true_positions(mask: Value) -> Value:
    """The positions of a vector's true cells, in order."""
    return sorted_positions(mask, count_of(mask), descending=True)


def subscripts_of(flat: Value, shape: Sequence[Size]) -> Value:
    """For row-major positions in a shape, a row of subscripts for each axis."""
    builder, axes = flat.builder, [axis for axis, size in enumerate(shape) if size != 1]
    rows = [builder.scalar(0, DType.I64).expand(flat.shape)] * len(shape)
    for axis in reversed(axes):
        rows[axis] = flat
        if axis != axes[0]:
            flat = flat / (extent := builder.scalar(shape[axis], DType.I64))
            rows[axis] -= flat * extent
    return builder.stack(rows)


def non_zero(x: Value) -> Value:
    # Exporters write one for each use of a mask, and `shapes` must see that their counts are the same.
    builder, x = x.builder, x.builder.earliest(x)
    flat = true_positions((x if x.dtype is DType.BOOL else x.apply("ne", 0)).reshape([product(x.shape)]))
    if not x.rank:
        return builder.scalar(0, DType.I64).expand([0, *flat.shape])
    return builder.earliest(subscripts_of(flat, x.shape))
