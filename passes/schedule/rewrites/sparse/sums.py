"""Rewrites each sum of a max pool's gradient, and each product with it for which the sparse algorithm is chosen."""

from collections.abc import Sequence
from dataclasses import replace

from ocannlc.formats.ir.affine import Load, Reduce, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import Index, named, names_in
from ocannlc.formats.ir.indexing.symbolic import surely, typical
from ocannlc.passes.common.reductions import Sum, add_reduction
from ocannlc.passes.common.stages import Stages
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.inlining import inline_views
from ocannlc.passes.schedule.rewrites.sparse.operands import Operands, pooled_cell
from ocannlc.passes.schedule.rewrites.sparse.products import write_product
from ocannlc.passes.schedule.rewrites.sparse.shapes import SparseProduct, sparse_product
from ocannlc.passes.schedule.rewrites.sparse.unpooling import numbers_its_cells, unpooled_in
from ocannlc.passes.schedule.rewrites.unchunking import of_chunks
from ocannlc.passes.schedule.rewrites.winograd.cuts import DIRECT, estimates
from ocannlc.passes.schedule.rewrites.winograd.windows import Correlation, correlations


class _Rewriter:
    def __init__(self, flow: Flow, model: CpuModel) -> None:
        self.model, self.algorithms = model, flow.algorithms
        self.definitions = {stage.name: stage for stage in flow.stages}
        self.stages = Stages(flow.types(), flow.namer)
        self.operands = Operands(self.stages)

    def write_total(self, stage: Stage) -> bool:
        """A sum over whole windows, as for a bias, is that of their values."""
        match (of_chunks(stage, self.definitions) or stage).body:
            case Load() as load, Reduce(reduction="sum", limit=None, span=None) as reduce:
                found = unpooled_in(load, self.definitions, self.stages.types)
            case _:
                return False
        if not found:
            return False
        terms = {x.name: side for side in found.windows if (x := side.place.sole_axis()) and x.name.is_reduced}
        if len(terms) < len(found.windows) or not names_in(found.index.values()).isdisjoint(terms):
            return False
        if not all(surely(side.length, reduce.extents[name.number]) for name, side in terms.items()):
            return False
        unpooled, extents = self.operands.without_strays(found), list(reduce.extents)
        for name, side in terms.items():
            extents[name.number] = side.count

        def value(body: BodyBuilder, cell: Sequence[Index], term: Sequence[Index]) -> tuple[int]:
            at = named(RESULT, cell) | named(REDUCED, term)
            return (self.stages.load(body, unpooled.values, pooled_cell(unpooled, at, [at[name] for name in terms])),)

        add_reduction(self.stages, stage.name, stage.shape, Sum("sum", tuple(extents), value, along_memory=False))
        return True

    def _is_chosen(self, stage: Stage, product: SparseProduct) -> bool:
        found = product.found
        dense = estimates(found, self.model.machine, is_fixed=False)
        cycles = {"dense": min(dense.values()) if self.model.uses_winograd else dense[DIRECT]}
        cycles["sparse"] = product.cycles()
        problem = [(name, typical(size)) for name, size in found.extents.items()], product.sides
        return self.algorithms.choose(stage.name, problem, cycles, min(cycles, key=cycles.__getitem__)) == "sparse"

    def write_product(self, stage: Stage, found: Correlation) -> bool:
        for load, has_patches in ((found.kernel, False), (found.signal, True)):
            unpooled = unpooled_in(load, self.definitions, self.stages.types)
            product = unpooled and sparse_product(found, unpooled, self.model.machine, has_patches=has_patches)
            if product and self._is_chosen(stage, product):
                write_product(product, self.operands, stage)
                return True
        return False


def with_sparse_gradients(flow: Flow) -> Flow:
    model = flow.model
    if not (
        isinstance(model, CpuModel) and model.reorder and flow.updates and any(map(numbers_its_cells, flow.stages))
    ):
        return flow
    # Blocks take memory that nothing can recompute.
    rewriter, found = _Rewriter(flow, model), correlations(flow) if model.budget is None else {}
    for stage in flow.stages:
        is_product = stage.name in found and rewriter.write_product(stage, found[stage.name])
        if not (is_product or rewriter.write_total(stage)):
            rewriter.stages.made.append(stage)
    if tuple(rewriter.stages.made) == flow.stages:
        return flow
    flow = replace(flow, laid_out=flow.laid_out | rewriter.operands.laid_out)
    return inline_views(flow.with_stages(rewriter.stages.made))
