"""The level above kernels on a GPU: which axes neighbouring threads run along, and so a stage's layout.

Each form is judged by the cheapest kernel for the stage alone. Staging does a pack's work, so nothing is copied.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir import gpu_legality, staging
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.axes import RESULT, AxisName
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.index import axes
from ocannlc.formats.ir.layout import row_major
from ocannlc.formats.ir.legality import tiling_problem
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.results.choices import Form
from ocannlc.formats.targets.matrix import takes, usable
from ocannlc.passes.schedule.cpu.forms import Formed, Former, Situation, Verdict, lanes_last
from ocannlc.passes.schedule.cpu.orientation import Run, address_of, product_runs
from ocannlc.passes.schedule.cpu.pricing import Priced
from ocannlc.passes.schedule.gpu.blockings import Staged, staged_with
from ocannlc.passes.schedule.gpu.kernels import Grouping
from ocannlc.passes.schedule.gpu.pricing import Price, Seat
from ocannlc.passes.schedule.search.branch_and_bound import Found, Refuted, Strategy, Tally
from ocannlc.passes.schedule.search.model import Model
from ocannlc.passes.schedule.search.sharing import Effects
from ocannlc.passes.schedule.search.trees import Tree

# A form cannot see its readers, who mostly expect the stage's own order of axes. Another must gain this much.
_TURNED = 1.2
# Axes are taken as one while a run is shorter than this, or leaves part of a warp empty.
_SHORT_RUN = 1024


class GpuFormer(Former):
    # A whole block uses each value that it stages.
    reuse = 128

    def __init__(self, model: Model, strategy: Strategy) -> None:
        super().__init__(model, strategy)
        assert model.gpu
        self.machine = model.gpu
        self._block_prices: dict[tuple[object, ...], Price] = {}
        self._stagings: dict[tuple[DType, str], Staged] = {}

    def grouping(
        self, nests: Sequence[Priced[Any]], kept: frozenset[Ref], effects: Effects, tallies: Mapping[Ref, Tally]
    ) -> Tree:
        return Grouping(nests, kept, effects, self.model, self.strategy, tallies)

    def _staged(self, stage: Stage, form: Form) -> Staged:
        """With the narrowest matrix instruction that takes the operands this way round, and with none."""
        reduce, tiling, gpu = stage.reduce, Tiling(form.across, 1, form.down), self.machine.gpu
        probe = Blocking(1, depth=1)
        if not (reduce and form.across and form.down) or staging.product_problem(stage, tiling, probe, gpu):
            return Staged()
        if not self.model.reorder and gpu_legality.order_problem(stage, tiling, probe):
            return Staged()
        operands, known = staging.sides(stage, tiling) or (), usable(stage, gpu, tf32=self.model.tf32)
        unit = next((unit for unit in known if self.model.reorder and takes(unit, stage, operands)), None)
        if (key := (reduce.dtype, unit.name if unit else "")) not in self._stagings:
            matrix, plain = (
                staged_with(stage, unit, self.machine) if unit else Staged(),
                staged_with(stage, None, self.machine),
            )
            self._stagings[key] = Staged(matrix.families + plain.families, matrix.refused or plain.refused)
        return self._stagings[key]

    def _built(self, stage: Stage, form: Form, situation: Situation, pinned: Mapping[Ref, Form]) -> Formed:
        reduce, tiling = stage.reduce, Tiling(form.across, 1, form.down)
        if form != Form(form.across, form.down):
            raise Refuted("a GPU has no panels")
        if problem := tiling_problem(stage, tiling):
            raise Refuted(problem)
        ordered = reduce and reduce.dtype.is_float and not self.model.reorder
        dealt = stage.virtual_lanes if ordered and stage.virtual_lanes > 1 else 0
        if ordered and (problem := gpu_legality.order_problem(stage, tiling, Blocking(dealt or 1))):
            raise Refuted(f"numerics.reorder is false, and {problem}")
        layout = situation.layout or lanes_last(stage, form.across)
        if (key := (*self._key(stage, situation.storage, layout), form)) not in self._block_prices:
            staged = self._staged(stage, form)
            self._block_prices[key] = Price(stage, form, layout, situation.storage, self.machine, staged, dealt)
        reads = tuple(load.tensor for load in stage.loads)
        return Formed((Priced(stage, form, self._block_prices[key], reads, None),), frozenset(), ())

    def _forms(self, stage: Stage, situation: Situation) -> Iterator[Form]:
        """The result's own innermost axis comes first, and so wins a tie."""
        extents, layout = stage.extents, situation.layout or row_major(len(stage.shape))
        cells = [RESULT.axis(n) for n in layout.order if stage.shape[n] != 1 and (n or not stage.scatters)]
        reduced = tuple(name for name in extents if name.is_reduced)
        addresses = [layout.address(axes(RESULT, stage.shape), stage.shape)]
        addresses += [address_of(load, situation.storage) for load in stage.loads]

        def rest(across: tuple[AxisName, ...]) -> tuple[AxisName, ...]:
            return () if stage.scatters else tuple(name for name in cells if name not in across)

        products = [Form(*runs) for runs in product_runs(stage, situation.storage)]
        yield from sorted(products, key=lambda form: form.across[-1:] != tuple(cells[-1:]))
        contiguous = [name for name in reversed(cells) if any(address.stride(name) == 1 for address in addresses)]
        for last in [*cells[-1:], *contiguous]:
            across: Run = (last,)
            count = extents[last]
            yield Form(across, rest(across))
            yield from (Form(across, (name,)) for name in contiguous if name != last and not stage.reduce)
            while count < _SHORT_RUN and (count % self.machine.gpu.warp or stage.scatters):
                if not (
                    around := [n for n in cells if n not in across and any(a.stride(n) == count for a in addresses)]
                ):
                    break
                across, count = (around[-1], *across), count * extents[around[-1]]
                yield Form(across, rest(across))
        yield from [] if cells else [Form()]
        for first in () if stage.scatters else reversed(range(len(reduced))):
            yield Form(reduced[first:], rest(()))

    def _searched(self, stage: Stage, situation: Situation, tally: Tally) -> Verdict:
        verdict, branches, alone = Verdict(Form(), {}), [], Seat()
        for form in dict.fromkeys(self._forms(stage, situation)):
            try:
                price: Price = self._built(stage, form, situation, {}).nests[0].price
            except Refuted as reason:
                verdict.refuted[form] = str(reason)
                continue
            if not (leaves := price.leaves(alone)):
                verdict.refuted[form] = "a block is too small for it"
                continue
            order = [axis for axis in price.layout.order if stage.shape[axis] > 1]
            weight = _TURNED if not situation.layout and order != sorted(order) else 1.0
            verdict.floors[form] = weight * price.floor(alone)
            branches.append((verdict.floors[form], (weight, price)))
            tally.leaves += leaves
        tally.refuted += len(verdict.refuted)

        def solve(branch: tuple[float, Price], ceiling: float) -> Found[Form]:
            weight, price = branch
            tally.add((part := price.part(alone, self.strategy)).tally)
            return weight * part.cycles, price.form

        if not (found := branches and self.strategy.cheapest(branches, solve, tally)):
            reasons = "; ".join(dict.fromkeys(verdict.refuted.values()))
            raise UnsupportedError(f"{stage.name} cannot run on {self.machine.gpu.arch}: {reasons}")
        return replace(verdict, chosen=found[1])
