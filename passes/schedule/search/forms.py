"""The form level of the search: which axes of a stage run across the lanes and down its tile, and so its layout.

A target lists the forms, builds each, and says what it costs. Stages that differ only in their tensors' names, as a
model's layers do, share one search.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, Generic

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Dot, Load, Stage
from ocannlc.formats.ir.indexing.axes import REDUCED, AxisName
from ocannlc.formats.ir.indexing.index import axes, extents_of
from ocannlc.formats.ir.indexing.layout import Layout, Margins
from ocannlc.formats.ir.indexing.symbolic import is_plural, typical
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.results.choices import Form
from ocannlc.passes.schedule.dataflow import unwidened
from ocannlc.passes.schedule.rewrites.splitting import with_loops
from ocannlc.passes.schedule.search.accesses import Storage, in_memory_order
from ocannlc.passes.schedule.search.branch_and_bound import Best, Refuted, Strategy, Tally
from ocannlc.passes.schedule.search.fusion import FusionSearch, Model
from ocannlc.passes.schedule.search.nests import AnyNest
from ocannlc.passes.schedule.search.scouts import Reports

# A floor within this factor of the least may well belong to the cheapest form.
_CLOSE = 1.05

Costing = Callable[[float], float | None]
"""Gives the cycles of a form's cheapest completion, or perhaps None if they pass the ceiling that it is given."""


@frozen
class LayoutContext:
    """What a stage finds: how its operands lie, and its own layout if that is fixed."""

    storage: Storage
    layout: Layout | None
    # Of its operands: those that are the same in every call, the weights, and those whose layout it may still choose.
    constants: frozenset[Ref]
    weights: frozenset[Ref]
    unclaimed: frozenset[Ref]
    margins: Margins = ()
    # In a band: its axis that tasks cut, and its operands from the same band.
    band_axis: int | None = None
    in_band: frozenset[Ref] = frozenset()
    turn: AxisName | None = None

    def key(self) -> tuple[object, ...]:
        """All of the context but the tensors' names."""
        roles = self.constants, self.weights, self.unclaimed, self.in_band
        operands = ((*stored, *(name in role for role in roles)) for name, stored in self.storage.items())
        return self.layout, self.margins, self.band_axis, self.turn, *operands


@frozen
class FormedStage:
    """A stage's packs and then itself. `claims` are layouts for its weights."""

    nests: tuple[AnyNest, ...]
    claims: tuple[tuple[Ref, Layout], ...] = ()


@frozen
class FormRanking:
    """The outcome of the search among one stage's forms."""

    chosen: Form
    floors: dict[Form, float]
    refuted: dict[Form, str]
    # Whether the form also decides the layout of the result.
    lays_out: bool


Proposal = Callable[[Sequence[AnyNest], Mapping[Ref, FormRanking]], Mapping[Ref, Form]]
"""Gives other forms for some nests that have a ranking. It is asked again, with those pinned, until it has none."""


def summed_in_order(stage: Stage, order: Sequence[AxisName]) -> Stage:
    """The stage with these reduced axes from the outermost to the innermost."""
    sizes = tuple(stage.extents[name] for name in order)
    return with_loops(stage, REDUCED, sizes, dict(zip(order, axes(REDUCED, sizes), strict=True)))


def _summed_along_memory(stage: Stage, storage: Storage, adaptable: Collection[Ref]) -> Stage:
    """A product with its reduced axes in the order of its largest operand's memory, the `adaptable` ones aside."""
    reduce = stage.reduce
    if not isinstance(reduce, Dot) or len(reduce.extents) < 2 or reduce.lanes > 1:
        return stage
    sources = {operand: stage.body[unwidened(stage, operand)] for operand in reduce.operands}
    direct = {n: step for n, step in sources.items() if isinstance(step, Load) and step.tensor not in adaptable}
    if not direct:
        return stage
    largest = max(direct, key=lambda n: typical(prod(storage[direct[n].tensor][1])))
    plural = (name for name, extent in extents_of(REDUCED, reduce.extents).items() if is_plural(extent))
    order = in_memory_order(plural, stage, largest, storage)
    return summed_in_order(stage, order) if order else stage


def cost_key(stage: Stage, storage: Storage, layout: Layout) -> tuple[object, ...]:
    """A key that is equal for nests that cost the same in the same form."""
    return stage.signature, layout, *(storage[load.tensor] for load in stage.loads)


class FormSearch(ABC, Generic[Model]):
    """One target's levels of the search: forms here, and below them its `fusion`."""

    fusion: type[FusionSearch[Model, Any]]
    # About how often a tile uses each value of a product's operand.
    reuse: int
    proposals: Sequence[Proposal] = ()

    def __init__(self, model: Model, strategy: Strategy) -> None:
        self.model: Model = model
        self.strategy = strategy
        self._rankings: dict[tuple[object, ...], FormRanking] = {}
        self.reports = Reports()
        self._formed: dict[tuple[object, ...], tuple[FormedStage, FormRanking | None]] = {}
        # Nests that differ only in their tensors' names share one of the target's `NestCost`s.
        self.costs: dict[tuple[object, ...], Any] = {}

    @abstractmethod
    def candidates(self, stage: Stage, context: LayoutContext) -> Iterator[Form]:
        """The forms that are worth a look. The earlier wins a tie."""

    @abstractmethod
    def built(self, stage: Stage, form: Form, context: LayoutContext, pinned: Mapping[Ref, Form]) -> FormedStage:
        """The stage in this form, or else `Refuted`. `pinned` may have forms for its packs."""

    @abstractmethod
    def costed(self, formed: FormedStage, context: LayoutContext, tally: Tally) -> tuple[float, Costing]:
        """The floor of this form and the way to its cost, when the stage and its packs run alone."""

    def refinements(self, formed: FormedStage, behind: float) -> Sequence[Form]:
        """More forms, which only building this one shows to be worth a look. They must make up for `behind` cycles."""
        return ()

    def scatters_lanes(self, nest: AnyNest) -> bool:
        """Whether it is a product whose epilogue loads or stores a vector's lanes one by one."""
        return False

    def _ranked(self, stage: Stage, context: LayoutContext) -> tuple[FormRanking, Tally]:
        floors, costings, refuted, tally = dict[Form, float](), dict[Form, Costing](), dict[Form, str](), Tally()

        def looked_at(forms: Iterable[Form]) -> dict[Form, FormedStage]:
            legal = {}
            for form in dict.fromkeys(forms):
                try:
                    formed = self.built(stage, form, context, {})
                    floors[form], costings[form] = self.costed(formed, context, tally)
                    legal[form] = formed
                except Refuted as reason:
                    refuted[form] = str(reason)
            return legal

        first = looked_at(self.candidates(stage, context))
        for form, formed in first.items():
            # The floor of a copy is far below its cost, so forms with more copies are no measure.
            least = min(floors[other] for other in first if len(first[other].nests) <= len(formed.nests))
            looked_at(self.refinements(formed, behind=floors[form] - _CLOSE * least))
        tally.refuted += len(refuted)

        def solve(form: Form, ceiling: float) -> Best[Form]:
            return None if (cycles := costings[form](ceiling)) is None else (cycles, form)

        branches = [(floors[form], form) for form in floors]
        if not (found := branches and self.strategy.cheapest(branches, solve, tally)):
            reasons = "; ".join(dict.fromkeys(refuted.values()))
            raise UnsupportedError(f"{stage.name} cannot run on this {self.model.target.backend} target: {reasons}")
        return FormRanking(found[1], floors, refuted, lays_out=context.layout is None), tally

    def formed(
        self, stage: Stage, context: LayoutContext, pinned: Mapping[Ref, Form], tally: Tally
    ) -> tuple[FormedStage, FormRanking | None]:
        """The stage in its pinned form if it has one, which may be `Refuted`; and otherwise in its cheapest."""
        pins: list[Form | None] = [pinned.get(Ref(f"{stage.name}{suffix}")) for suffix in ("", ".pack", ".rows")]
        if (key := (stage.name, stage.signature, *context.storage, *context.key(), *pins)) not in self._formed:
            if self.model.reorder:
                stage = _summed_along_memory(stage, context.storage, context.constants | context.weights)
            form, ranking = pins[0], None
            if form is None:
                if (problem := (stage.signature, *context.key())) not in self._rankings:
                    self._rankings[problem], counts = self.reports.answer(
                        problem, partial(self._ranked, stage, context)
                    )
                    tally.add(counts)
                ranking = self._rankings[problem]
                form = ranking.chosen
            self._formed[key] = self.built(stage, form, context, pinned), ranking
        return self._formed[key]
