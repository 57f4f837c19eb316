"""Selections: operators whose results have as many cells as the data decides."""

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop, product
from ocannlc.passes.frontend.onnx.builder import Value
from ocannlc.passes.frontend.onnx.operators.movement import cut
from ocannlc.passes.frontend.onnx.operators.ordering import SUMS
from ocannlc.passes.frontend.onnx.registry import operator


def true_positions(mask: Value) -> Value:
    """The positions of a vector's true cells, in order. Each goes to the place that a running count gives it."""
    builder, (length,) = mask.builder, mask.shape
    ones = mask.cast(DType.I64)
    (count,) = builder.iota(ones.total().sizes()[0]).shape
    # The false cells all go to one place past the end.
    places = mask.where(SUMS.along(ones, 0) - 1, builder.scalar(count, DType.I64))
    base, each = builder.scalar(0, DType.I64).expand([count + 1]), Loop("k0")
    scatter = graph.Scatter(base.shape, base.tensor.ref, builder.iota(length).at(each), places.at(each), (length,))
    return cut(builder.add(scatter, DType.I64, base.shape), {0: (0, count, 1)})


@operator("NonZero")
def non_zero(x: Value) -> Value:
    # Exporters write one for each use of a mask, and `shapes` must see that their counts are the same.
    builder, x = x.builder, x.builder.earliest(x)
    flat = true_positions((x if x.dtype is DType.BOOL else x.apply("ne", 0)).reshape([product(x.shape)]))
    if not x.rank:
        return builder.scalar(0, DType.I64).expand([0, *flat.shape])
    subscripts = []
    for size in reversed(x.shape[1:]):
        extent = builder.scalar(size, DType.I64)
        subscripts.append(flat.apply("rem", extent))
        flat = flat / extent
    return builder.earliest(builder.stack([flat, *reversed(subscripts)]))
