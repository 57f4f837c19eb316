"""Writes the stages that take a product's place: its table, its sums of blocks, and the product from those."""

from collections.abc import Sequence

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, flatten, named, unflatten
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.reductions import Sum, add_reduction
from ocannlc.passes.schedule.rewrites.sparse.operands import Operands, pooled_cell
from ocannlc.passes.schedule.rewrites.sparse.shapes import SparseProduct


def _table(product: SparseProduct, operands: Operands, name: Ref) -> Ref:
    *cell, channel = axes(RESULT, product.table)
    at, body, guards = dict(zip(product.shared, cell, strict=False)), BodyBuilder(), []
    at |= zip(product.channels, unflatten(channel, tuple(product.channels.values())), strict=True)
    for side, row in zip(product.sides, cell[len(product.shared) :], strict=True):
        if product.has_patches:
            # The taps run backwards, after a margin for the pool's.
            taps = product.found.extents[side.tap]
            at[side.tap] = (taps - 1) - (row - (side.pool.taps - 1))
            guards.append((at[side.tap], taps))
        else:
            at |= {side.cell: row, side.tap: ZERO}
    value = operands.stages.load(body, product.dense.tensor, product.dense.at(at).index)
    return operands.stored(f"{name}_table", product.table, body, body.guarded(guards, value, body.const(DType.F32, 0)))


def _blocks(product: SparseProduct, operands: Operands, name: Ref) -> tuple[Ref, list[AxisName]]:
    """The sums, and their axes before a block's own. From here on, a side's `tap` axis counts the pool's windows."""
    stages, sides, table = operands.stages, product.sides, _table(product, operands, name)
    unpooled = operands.without_strays(product.unpooled)
    cells = {name: size for name, size in product.plain.items() if name.is_result}
    terms = {name: size for name, size in product.plain.items() if name.is_reduced}
    windows = {side.tap: side.pool.count for side in sides}
    if product.has_patches:
        cells |= windows
    else:
        terms, unpooled = terms | windows, operands.with_windows_last(unpooled)

    def factors(body: BodyBuilder, cell: Sequence[Index], term: Sequence[Index]) -> tuple[int, int]:
        at = dict(zip([*terms, *cells], [*term, *cell], strict=False))
        pooled = pooled_cell(unpooled, at, [at[side.tap] for side in sides])
        starts = (
            side.pool.taps - 1 - tap if product.has_patches else at[side.tap] * side.pool.stride + tap
            for side, tap in zip(sides, operands.taps(body, unpooled, pooled), strict=True)
        )
        within = (*cell[len(cells) : -1], cell[-1] // product.width)
        rows = (start + row for start, row in zip(starts, within, strict=True))
        index = (*(at[name] for name in product.shared), *rows, cell[-1] % product.width)
        return stages.load(body, unpooled.values, pooled), stages.load(body, table, index)

    total = Sum("sum", tuple(terms.values()), factors, along_memory=False, chain=product.chain)
    return operands.summed(f"{name}_blocks", (*cells.values(), *product.block), total), list(cells)


def write_product(product: SparseProduct, operands: Operands, stage: Stage) -> None:
    """A weight's gradient is a view of its blocks. A cell of the input's is the sum of the patches that cover it."""
    (blocks, outer), sides = _blocks(product, operands, stage.name), product.sides

    def part(body: BodyBuilder, cell: Sequence[Index], shifts: Sequence[Index]) -> tuple[int]:
        at = named(RESULT, cell)
        within = [at[side.cell] for side in sides]
        for number, (side, shift) in enumerate(zip(sides, shifts, strict=False)):
            last_read = within[number] + side.pool.place.offset + product.found.extents[side.tap] - 1
            at[side.tap] = last_read // side.pool.stride - shift
            within[number] = shift * side.pool.stride + last_read % side.pool.stride
        channel = flatten([at[name] for name in product.channels], tuple(product.channels.values()))
        within[-1] = within[-1] * product.width + channel
        return (operands.stages.load(body, blocks, [*(at[name] for name in outer), *within]),)

    overlaps = tuple(span // side.pool.stride for span, side in zip(product.spans, sides, strict=True))
    total = Sum("sum", overlaps if product.has_patches else (), part, along_memory=False)
    add_reduction(operands.stages, stage.name, stage.shape, total)
