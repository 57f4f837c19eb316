"""Searches one subgraph: its sites in turn, under each its stages' forms in order, and under those its kernels."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from typing import Any

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.results.choices import Form, KernelChoice
from ocannlc.passes.schedule.dataflow import Band
from ocannlc.passes.schedule.model import CostModel, GpuModel
from ocannlc.passes.schedule.search.branch_and_bound import Best, Refuted, Tally
from ocannlc.passes.schedule.search.forms import FormRanking, FormSearch, LayoutContext, Proposal
from ocannlc.passes.schedule.search.fusion import FusionSearch, Kernels
from ocannlc.passes.schedule.search.nests import AnyNest, KernelPlan
from ocannlc.passes.schedule.search.sites import Sites
from ocannlc.passes.schedule.search.subgraphs import Subgraph

# Packs this close together run one after the other, so that a kernel can start after both.
_HOIST_OVER = 8


@frozen
class Arrangement:
    """A subgraph with everything decided but its kernels."""

    inlined: frozenset[Ref]
    # The forms that were given, and need not be their stages' cheapest.
    pinned: Mapping[Ref, Form]
    # The nests that run once, when the weights are loaded; and those of each call.
    setup: list[AnyNest]
    call: list[AnyNest]
    # The layouts that it has chosen for weights.
    claims: dict[Ref, Layout]
    # For each stored stage, the sites that are inlined in it, and how its forms compared if they were searched.
    taken: dict[Ref, tuple[Ref, ...]]
    rankings: dict[Ref, FormRanking]

    @property
    def nests(self) -> list[AnyNest]:
        return self.setup + self.call


@frozen
class Plan:
    """A subgraph with everything decided."""

    arrangement: Arrangement
    setup: tuple[KernelPlan, ...]
    call: tuple[KernelPlan, ...]

    @property
    def cycles(self) -> float:
        return sum(kernel.cycles for kernel in self.call)


def _with_packs_hoisted(
    groups: Iterable[Sequence[AnyNest]], laid_out: Collection[Ref], bands: Mapping[Ref, Band]
) -> list[AnyNest]:
    """The nests in running order. Each group is a stage's packs, and then the stage.

    What is made only to be packed is packed at once, and the packs of a band come before it.
    """
    order: list[AnyNest] = []
    last = -_HOIST_OVER
    for *packs, nest in groups:
        if band := bands.get(nest.name):
            start = next((n for n, made in enumerate(order) if made.name == band.first), len(order))
            # Rematerialization may have put a pack's operand within the band.
            reads = {tensor for pack in packs for tensor in pack.reads}
            start = max([start, *(n + 1 for n, made in enumerate(order) if made.name in reads)])
            order[start:start], last = packs, -_HOIST_OVER
            order.append(nest)
            continue
        for pack in packs:
            if sources := [n for n, made in enumerate(order) if pack.reads == (made.name,) and made.name in laid_out]:
                order.insert(sources[0] + 1, pack)
                continue
            near = len(order) - last < _HOIST_OVER and not any(n.name in pack.reads for n in order[last + 1 :])
            last = last + 1 if near and pack.name.endswith(".pack") else len(order)
            order.insert(last, pack)
        last = -_HOIST_OVER if nest.form.row_panels else last
        order.append(nest)
    return order


def _common(first: Iterable[AnyNest], second: Iterable[AnyNest]) -> int:
    """How many nests two lists start with alike."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0].name == pair[1].name and pair[0].cost is pair[1].cost, pairs))


class Planner:
    """The search of one subgraph. `layouts` has each input's, or None for a weight that is still to be laid out."""

    def __init__(self, subgraph: Subgraph, layouts: Mapping[Ref, Layout | None], forms: FormSearch[Any]) -> None:
        self.subgraph, self.layouts, self.forms = subgraph, layouts, forms
        self.model: CostModel = forms.model
        self.strategy, self.sites = forms.strategy, Sites(subgraph, reuse=forms.reuse)
        self.tallies = defaultdict[Ref, Tally](Tally)
        # For each site that was tried the other way: the reason against it, or the floor and the cycles of each way.
        self.trials: dict[Ref, str | tuple[float, dict[bool, float]]] = {}

    def arranged(self, inlined: frozenset[Ref], forms: Mapping[Ref, Form]) -> Arrangement:
        """Gives each stored stage its form, in running order: the one in `forms`, or else its cheapest."""
        subgraph, effects = self.subgraph, self.subgraph.effects
        storage = {
            name: (self.layouts[name] or subgraph.layouts.get(name) or row_major(len(kind.shape)), kind.shape)
            for name, kind in subgraph.inputs.items()
        }
        unclaimed = {name for name, layout in self.layouts.items() if layout is None}
        made, constants, groups = Arrangement(inlined, forms, [], [], {}, {}, {}), set(subgraph.constants), []
        for stage, taken in self.sites.fused(inlined):
            if overwritten := effects.targets.get(stage.name):
                layout: Layout | None = storage[overwritten][0]
            elif stage.name in effects.results:
                layout = row_major(len(stage.shape))
            else:
                layout = subgraph.layouts.get(stage.name)
            read = {load.tensor: storage[load.tensor] for load in stage.loads}
            band = effects.bands.get(stage.name)
            context = LayoutContext(
                read,
                layout,
                constants=frozenset(read.keys() & constants),
                weights=frozenset(read.keys() & subgraph.weights),
                unclaimed=frozenset(read.keys() & unclaimed - {overwritten}),
                margins=subgraph.margins.get(stage.name, ()),
                band_axis=band.axis if band else None,
                turn=band.turn if band else None,
                in_band=frozenset(
                    n for n in read if band and n in effects.bands and effects.bands[n].first == band.first
                ),
            )
            try:
                formed, ranking = self.forms.formed(stage, context, forms, self.tallies[stage.name])
            except Refuted as reason:
                raise Refuted(f"{stage.name}: {reason}") from None
            storage.update((name, (panels, storage[name][1])) for name, panels in formed.claims)
            storage[stage.name] = formed.nests[-1].cost.layout, stage.shape
            # A map is right and about as quick with any layout, so it leaves the choice to a later product.
            for name in unclaimed.intersection([*(read if stage.reduce else ()), overwritten]):
                made.claims[name] = storage[name][0]
                unclaimed.remove(name)
            constants.update(pack.name for pack in formed.nests[:-1] if pack.is_constant(constants))
            made.taken[stage.name] = taken
            if ranking:
                made.rankings[stage.name] = ranking
            groups.append(formed.nests)
        made.setup.extend(nest for nests in groups for nest in nests if nest.name in constants)
        varying = ([nest for nest in nests if nest.name not in constants] for nests in groups)
        made.call.extend(_with_packs_hoisted(filter(None, varying), subgraph.laid_out, effects.bands))
        return made

    def fusion(self, arrangement: Arrangement, nests: Sequence[AnyNest]) -> FusionSearch[Any, Any]:
        inside, effects = {nest.name for nest in nests}, self.subgraph.effects
        kept = effects.kept.union(*(nest.reads for nest in arrangement.nests if nest.name not in inside))
        return self.forms.fusion(nests, replace(effects, kept=kept), self.model, self.strategy, self.tallies)

    def completed(self, arrangement: Arrangement, kernels: Iterable[KernelChoice] = ()) -> Plan:
        """The plan with these kernels wherever their nests follow each other, and the cheapest ones between them."""
        chosen = {kernel.nests[0].name: kernel for kernel in kernels}

        def planned(nests: list[AnyNest]) -> Iterator[KernelPlan]:
            names, done = [nest.name for nest in nests], 0
            for at, name in enumerate(names):
                choice = chosen.get(name)
                if choice and at >= done and names[at : at + len(choice.nests)] == [n.name for n in choice.nests]:
                    yield from self.fusion(arrangement, nests[done:at]).searched()
                    done = at + len(choice.nests)
                    yield self.fusion(arrangement, nests[at:done]).as_chosen(choice)
            yield from self.fusion(arrangement, nests[done:]).searched()

        return Plan(arrangement, tuple(planned(arrangement.setup)), tuple(planned(arrangement.call)))

    def _compared(self, ways: Mapping[bool, Arrangement], tally: Tally) -> tuple[bool, float, dict[bool, float]]:
        """Judges two ways by the cheapest kernels for the run of nests in which they differ.

        It gives the winner, the loser's floor, and the cycles of those that were worked out.
        """
        first, second = (way.call for way in ways.values())
        start = _common(first, second)
        rest = _common(reversed(first[start:]), reversed(second[start:]))
        # A change of form alone pays by what it lets the neighbours fuse.
        if ways[False].inlined == ways[True].inlined:
            start, rest = 0, 0
        # On a GPU, a stored map may ride on the product before it.
        start = max(start - 1, 0) if isinstance(self.model, GpuModel) else start
        searches = {key: Kernels(self.fusion(x, x.call[start : len(x.call) - rest])) for key, x in ways.items()}
        cycles: dict[bool, float] = {}

        def solve(way: bool, ceiling: float) -> Best[bool]:
            if (found := searches[way].cheapest(ceiling)) is None:
                return None
            cycles[way] = found
            return found, way

        found = self.strategy.cheapest([(searches[key].floor(), key) for key in ways], solve, tally)
        assert found is not None
        return found[1], searches[not found[1]].floor(), cycles

    def _revisited(self, current: Arrangement, site: Ref) -> Arrangement:
        """The site either way."""
        try:
            other = self.arranged(self.sites.flipped(current.inlined, site), current.pinned)
        except Refuted as reason:
            self.tallies[site].refuted += 1
            self.trials[site] = str(reason)
            return current
        ways = {site in way.inlined: way for way in (current, other)}
        is_inlined, floor, cycles = self._compared(ways, self.tallies[site])
        self.trials[site] = floor, cycles
        return ways[is_inlined]

    def _weighed(self, current: Arrangement, propose: Proposal) -> Arrangement:
        """With all the forms that a proposal leads to, or with none. The first one's stage gets the tally."""
        other, present = current, {nest.name for nest in current.call}
        # A pack that the proposal itself brings in is its price, and leads to no further forms.
        while forms := propose([nest for nest in other.call if nest.name in present], other.rankings):
            other = self.arranged(other.inlined, {**other.pinned, **forms})
        if other is current:
            return current
        first = next(name for name in other.pinned if name not in current.pinned)
        return other if self._compared({False: current, True: other}, self.tallies[first])[0] else current

    def searched(self) -> Plan:
        """Starts from what `fuse` inlined, tries other forms and each open site, and then finds the kernels."""
        arrangement = self.arranged(self.subgraph.inlined, {})
        if not self.strategy.revisits_sites:
            return self.completed(arrangement)
        arrangement = reduce(self._weighed, self.forms.proposals, arrangement)
        packed = {name for nest in arrangement.call if nest.name not in arrangement.taken for name in nest.reads}
        scattering = {nest.name for nest in arrangement.call if self.forms.scatters_lanes(nest)}
        arrangement = reduce(self._revisited, self.sites.open(packed, scattering), arrangement)
        if arrangement.inlined != self.subgraph.inlined:
            arrangement = reduce(self._weighed, self.forms.proposals, arrangement)
        return self.completed(arrangement)
