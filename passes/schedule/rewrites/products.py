"""Sees a product as the model wrote it, before `lower` cut its sum into chunks and padded its operands."""

from collections.abc import Mapping
from itertools import permutations

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Dot, Load, Reduce, Stage, indices
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis, named
from ocannlc.formats.ir.indexing.symbolic import is_plural, surely
from ocannlc.formats.ir.program import MAX_RANK
from ocannlc.formats.ir.refs import Ref


@frozen
class WholeProduct:
    """The sum of two loads' products over these reduced axes. A load may lie outside its tensor."""

    factors: list[Load]
    reduced: dict[AxisName, int]


def _factors(stage: Stage, stages: Mapping[Ref, Stage], extents: dict[AxisName, int]) -> list[Load] | None:
    """The two loads of a plain sum of products, even one in chunks. Its reduced axes are added to `extents`."""
    *loads, total = stage.body
    if not (isinstance(total, Reduce | Dot) and total.reduction == "sum"):
        return None
    # The limit on axes keeps each stage of a long chain of sums from looking through all those before it.
    if indices(total) or not all(isinstance(load, Load) for load in loads) or len(extents) >= MAX_RANK:
        return None
    names = [REDUCED.axis(len(extents) + number) for number in range(len(total.extents))]
    extents.update(zip(names, total.extents, strict=True))
    factors = [load.at(named(REDUCED, map(axis, names, total.extents))) for load in stage.loads]
    if isinstance(total, Dot):
        return factors if len(factors) == 2 and total.products_per_term == 1 else None
    (part,) = factors
    if (chunks := stages.get(part.tensor)) is None or not all(map(Index.is_within, part.index, chunks.shape)):
        return None
    inner = _factors(chunks, stages, extents)
    return inner and [load.at(named(RESULT, part.index)) for load in inner]


def _rejoined(loads: list[Load], extents: dict[AxisName, int]) -> list[Load]:
    """The loads, with two reduced axes merged wherever they count as one, as a chunk's number and its terms do."""
    for outer, inner in permutations(
        [name for name, extent in extents.items() if name.is_reduced and is_plural(extent)], 2
    ):
        joined = [x.at({outer: ZERO, inner: axis(inner, extents[outer] * extents[inner])}) for x in loads]
        apart = {inner: axis(outer, extents[outer]) * extents[inner] + axis(inner, extents[inner])}
        if all(whole.at(apart) == load for whole, load in zip(joined, loads, strict=True)):
            extents[inner] *= extents.pop(outer)
            return _rejoined(joined, extents)
    return loads


def _unpadded(load: Load, stages: Mapping[Ref, Stage]) -> Load:
    """The same load from the tensor itself, if this one reads a padded copy, which may skip cells."""
    match stages.get(load.tensor):
        case Stage(shape=shape, body=(Load() as source,)) if all(map(Index.is_within, load.index, shape)):
            if all(index.is_linear() and all(surely(1, scale) for _, scale in index.terms) for index in source.index):
                return source.at(named(RESULT, load.index))
    return load


def whole_product(stage: Stage, stages: Mapping[Ref, Stage]) -> WholeProduct | None:
    reduced: dict[AxisName, int] = {}
    if not stage.type.cells or not (factors := _factors(stage, stages, reduced)):
        return None
    factors = [_unpadded(load, stages) for load in _rejoined(factors, reduced)]
    return WholeProduct(factors, {name: size for name, size in reduced.items() if is_plural(size)})
