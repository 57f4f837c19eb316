"""Fixes each reduction's canonical order, from its reduced extents alone.

A long sum is cut into chunks, each a cell of a stage of partial sums. That keeps it from drifting,
lets threads share it, and blocks a product's operands for the cache. A sum over a free size stays whole.
"""

from collections.abc import Callable, Sequence
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import VIRTUAL_LANES, Dot, IndexValue, Limit, Reduce
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.functions import ACCUMULATE, Reduction, neutral
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import Index, axes
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import Stages

MAX_CHAIN = 1024
"""The most terms that one accumulator takes."""

Terms = Callable[[BodyBuilder, Sequence[Index], Sequence[Index]], tuple[int, ...]]
"""Adds a term's one or two factors to a body, given the cell and the point of the reduced axes."""


@frozen
class Sum:
    """`along_memory`: the last reduced axis is the operands' own last, so it is dealt to virtual lanes."""

    reduction: Reduction
    extents: Shape
    terms: Terms
    along_memory: bool
    limit: Callable[[BodyBuilder, Sequence[Index], Sequence[Index]], Limit] | None = None
    chain: int = MAX_CHAIN

    def is_dealt(self, extents: Shape) -> bool:
        return self.along_memory and bool(extents) and (is_free(extents[-1]) or extents[-1] >= VIRTUAL_LANES)

    def step(self, body: BodyBuilder, cell: Sequence[Index], extents: Shape, point: Sequence[Index]) -> int:
        factors = self.terms(body, cell, point)
        limit, dtype = self.limit(body, cell, point) if self.limit else None, body.steps[factors[0]].dtype
        if prod(extents) == 1:
            term = body.apply("mul", *factors) if len(factors) == 2 else factors[0]
            if limit is None:
                return term
            holds = body.apply("lt", body.add(IndexValue(limit.index)), limit.bound)
            return body.apply("where", holds, term, body.const(dtype, neutral(self.reduction, dtype)))
        lanes = VIRTUAL_LANES if self.is_dealt(extents) else 1
        if len(factors) == 2:
            return body.add(Dot(dtype, (factors[0], factors[1]), extents, lanes, limit))
        return body.add(Reduce(dtype, self.reduction, factors[0], extents, lanes, limit))


def _chunk(extent: int, most: int) -> int:
    """As even a chunk as there is, preferring one that divides the extent."""
    fewest = -(-extent // most)
    even = (size for size in range(extent // fewest, extent // (4 * fewest), -1) if extent % size == 0)
    return next(even, -(-extent // fewest))


def add_reduction(stages: Stages, name: Ref, shape: Shape, total: Sum) -> Ref:
    extents, cell, body = total.extents, axes(RESULT, shape), BodyBuilder()
    limit = total.chain * (4 if total.is_dealt(extents) else 1)
    if is_free(*extents) or prod(extents) <= limit:
        return stages.add(name, shape, body, total.step(body, cell, extents, axes(REDUCED, extents)))

    cut = max(axis for axis in range(len(extents)) if prod(extents[axis:]) > limit)
    outer, inner = extents[:cut], extents[cut + 1 :]
    chunk = _chunk(extents[cut], limit // prod(inner))

    def chunks(count: int, length: int, start: int) -> Sum:
        """Adds the stage of partial results for these chunks, and gives their own reduction."""
        counts, body = (*outer, count), BodyBuilder()
        where, within = axes(RESULT, (*counts, *shape)), axes(REDUCED, (length, *inner))
        point = (*where[:cut], where[cut] * length + within[0] + start, *within[1:])
        partial = total.step(body, where[cut + 1 :], (length, *inner), point)
        tensor = stages.add(stages.fresh(f"{name}_chunks"), (*counts, *shape), body, partial)
        return Sum(total.reduction, counts, lambda b, cell, k: (stages.load(b, tensor, (*k, *cell)),), False)

    count, rest = divmod(extents[cut], chunk)
    if not rest:
        return add_reduction(stages, name, shape, chunks(count, chunk, 0))
    halves = [
        add_reduction(stages, stages.fresh(f"{name}_part"), shape, chunks(*part))
        for part in ((count, chunk, 0), (1, rest, count * chunk))
    ]
    joined = body.apply(ACCUMULATE[total.reduction], *(stages.load(body, half, cell) for half in halves))
    return stages.add(name, shape, body, joined)
