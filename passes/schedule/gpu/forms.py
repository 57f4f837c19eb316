"""A GPU's forms: which axes neighbouring threads run along, and so a stage's layout.

Each form is judged by the cheapest kernel for the stage alone. Staging does a pack's work, so nothing is copied.
"""

from collections.abc import Iterator, Mapping
from functools import partial

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.layout import row_major
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.ir.verifiers import gpu_legality
from ocannlc.formats.ir.verifiers.legality import tiling_problem
from ocannlc.formats.results.choices import Form
from ocannlc.formats.targets.matrix import takes, usable
from ocannlc.passes.schedule.gpu.blockings import Passing, Staged, staged_with
from ocannlc.passes.schedule.gpu.kernels import GpuFusion
from ocannlc.passes.schedule.gpu.pricing import Assignment, NestCost, TaskCost
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.search.accesses import (
    Run,
    address_of,
    lanes_last,
    product_runs,
    runs_ending_in,
    written_address,
)
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, Strategy, Tally
from ocannlc.passes.schedule.search.forms import Costing, FormedStage, FormSearch, LayoutContext, cost_key
from ocannlc.passes.schedule.search.nests import FormedNest

# A form cannot see its readers, who mostly expect the stage's own order of axes. Another must gain this much.
_TURNED = 1.2
# Axes are taken as one while a run is shorter than this, or leaves part of a warp empty.
_SHORT_RUN = 1024


class GpuForms(FormSearch[GpuModel]):
    fusion = GpuFusion
    # A whole block uses each value that it stages.
    reuse = 128

    def __init__(self, model: GpuModel, strategy: Strategy) -> None:
        super().__init__(model, strategy)
        self._stagings: dict[tuple[object, ...], Staged] = {}

    def _staged(self, stage: Stage, form: Form, passing: Passing) -> Staged:
        """The ways to stage with the narrowest matrix instructions that take the operands, and with none."""
        reduce, tiling, gpu = stage.reduce, Tiling(form.across, 1, form.down), self.model.target
        probe = Blocking(1, depth=1)
        if not (reduce and form.across and form.down) or gpu_legality.product_problem(stage, tiling, probe, gpu):
            return Staged()
        if not self.model.reorder and gpu_legality.order_problem(stage, tiling, probe):
            return Staged()
        operands, known = (
            gpu_legality.sides(stage, tiling) or (),
            usable(stage, gpu, tf32=self.model.tf32, native=self.model.native),
        )
        units = [unit for unit in known if self.model.reorder and takes(unit, stage, operands)]
        units = [unit for unit in units if unit.types == units[0].types]
        if (key := (reduce.dtype, passing, *(unit.name for unit in units))) not in self._stagings:
            ways = [staged_with(stage, unit, passing, self.model.machine) for unit in (*units, None)]
            families = tuple(family for way in ways for family in way.families)
            self._stagings[key] = Staged(families, next((way.refused for way in ways if way.refused), ()))
        return self._stagings[key]

    def built(self, stage: Stage, form: Form, context: LayoutContext, pinned: Mapping[Ref, Form]) -> FormedStage:
        reduce, tiling = stage.reduce, Tiling(form.across, 1, form.down)
        if form != Form(form.across, form.down):
            raise Refuted("a GPU has no panels")
        if context.turn in form.across:
            raise Refuted(f"a block takes {context.turn} in turns")
        if problem := tiling_problem(stage, tiling):
            raise Refuted(problem)
        ordered = reduce and reduce.dtype.is_float and not self.model.reorder
        dealt = stage.virtual_lanes if ordered and stage.virtual_lanes > 1 else 0
        if ordered and (problem := gpu_legality.order_problem(stage, tiling, Blocking(dealt or 1))):
            raise Refuted(f"numerics.reorder is false, and {problem}")
        layout = context.layout or lanes_last(stage, form.across)
        if (key := (*cost_key(stage, context.storage, layout), form)) not in self.costs:
            staged = partial(self._staged, stage, form)
            self.costs[key] = NestCost(stage, form, layout, context.storage, self.model, staged, dealt)
        return FormedStage((FormedNest(stage, form, self.costs[key]),))

    def candidates(self, stage: Stage, context: LayoutContext) -> Iterator[Form]:
        """The result's own innermost axis comes first, and so wins a tie."""
        extents, layout = stage.extents, context.layout or row_major(len(stage.shape))
        cells = [RESULT.axis(n) for n in layout.order if stage.shape[n] != 1 and (n or not stage.scatters)]
        reduced = tuple(name for name in extents if name.is_reduced)
        addresses = [written_address(stage, layout), *(address_of(load, context.storage) for load in stage.loads)]

        def is_short(count: int) -> bool:
            return count < _SHORT_RUN and (count % self.model.target.warp > 0 or stage.scatters)

        def rest(across: Run) -> Run:
            return () if stage.scatters else tuple(name for name in cells if name not in across)

        products = [Form(*runs) for runs in product_runs(stage, context.storage)]
        yield from sorted(products, key=lambda form: form.across[-1:] != tuple(cells[-1:]))
        contiguous = [name for name in reversed(cells) if any(address.stride(name) == 1 for address in addresses)]
        for last in [*cells[-1:], *contiguous]:
            alone, *longer = runs_ending_in(last, {name: extents[name] for name in cells}, addresses, is_short)
            yield Form(alone, rest(alone))
            yield from (Form(alone, (name,)) for name in contiguous if name != last and not stage.reduce)
            yield from (Form(across, rest(across)) for across in longer)
        yield from [] if cells else [Form()]
        for first in () if stage.scatters else reversed(range(len(reduced))):
            yield Form(reduced[first:], rest(()))

    def costed(self, formed: FormedStage, context: LayoutContext, tally: Tally) -> tuple[float, Costing]:
        (nest,), alone = formed.nests, Assignment()
        if not (leaves := nest.cost.leaves(alone)):
            raise Refuted(f"a block of {self.model.target.arch} is too small for it")
        tally.leaves += leaves
        order = [axis for axis in nest.cost.layout.order if nest.stage.shape[axis] > 1]
        weight = _TURNED if not context.layout and order != sorted(order) else 1.0

        def costing(ceiling: float) -> float:
            part: TaskCost = nest.cost.part(alone, self.strategy)
            tally.add(part.tally)
            return weight * part.cycles

        return weight * nest.cost.floor(alone), costing
