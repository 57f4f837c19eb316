"""Turns the plans of an entry's subgraphs into its kernels."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.scheduled import Kernel, Nest, Storage
from ocannlc.formats.results.locks import ChosenBy, Key
from ocannlc.passes.common.stages import renamed
from ocannlc.passes.schedule.cpu.free_axes import for_any_size
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.search.nests import KernelPlan, tiling_of
from ocannlc.passes.schedule.search.planning import Plan, Planner
from ocannlc.passes.schedule.search.subgraphs import Subgraph

MOST_CYCLES = 1 << 62


@frozen
class Solution:
    """The plan that every subgraph with this key follows, in the names of the first one."""

    key: Key
    planner: Planner
    plan: Plan
    chosen_by: ChosenBy
    replayed: bool


@frozen
class Placed:
    """A subgraph of an entry. `names` gives its own name for each of the solution's."""

    subgraph: Subgraph
    solution: Solution
    names: dict[Ref, Ref]

    @staticmethod
    def of(subgraph: Subgraph, solution: Solution) -> "Placed":
        theirs, ours = ((*each.inputs, *each.names) for each in (solution.planner.subgraph, subgraph))
        return Placed(subgraph, solution, dict(zip(theirs, ours, strict=True)))

    def layouts(self) -> dict[Ref, Layout]:
        """The layouts of the stages that it stores."""
        nests = self.solution.plan.arrangement.nests
        return {self.names[nest.name]: nest.cost.layout for nest in nests if nest.name in self.names}

    def claims(self) -> dict[Ref, Layout]:
        return {self.names[name]: layout for name, layout in self.solution.plan.arrangement.claims.items()}


def _nests(kernel: KernelPlan, placed: Placed, names: dict[Ref, Ref], flow: Flow, setup: bool) -> Iterator[Nest]:
    assert flow.unfused
    searched, absorbed = set(placed.subgraph.names), flow.unfused.inlined
    for nest, bound, chosen in zip(kernel.nests, kernel.bounds, kernel.choice.nests, strict=True):
        stage, storage = renamed(nest.stage, names), Storage("constant" if setup else "arena", nest.cost.layout)
        if stage.name in flow.outputs or stage.name in placed.subgraph.effects.targets:
            storage = replace(storage, space="output" if stage.name in flow.outputs else "weight")
        elif nest.name in kernel.scratch:
            storage = replace(storage, space="scratch")
        tiling = tiling_of(chosen, prefetch=names[nest.panelled] if chosen.prefetch and nest.panelled else None)
        sites = [placed.names[site] for site in placed.solution.plan.arrangement.taken.get(nest.name, ())]
        # The parts of a stage that was rewritten after fusion are no sites of the search.
        sites += [name for name in flow.inlined.get(stage.name, ()) if name not in searched]
        inlined = [name for site in sites for name in (*absorbed.get(site, ()), site)]
        turn = flow.bands[stage.name].turn if kernel.takes_turns else None
        yield Nest(stage, bound, tiling, storage, (*inlined, *absorbed.get(stage.name, ())), chosen.blocking, turn)


def _title(nests: Sequence[Nest], reductions: Collection[Ref]) -> Ref:
    """A kernel is named after its largest reduction, which stays whatever is fused before or after it."""
    largest = max(nests, key=lambda nest: typical(prod(nest.stage.extents.values())) if nest.stage.reduce else 0)
    if not largest.stage.reduce:
        return nests[-1].stage.name
    return next((name for name in largest.inlined if name in reductions), largest.stage.name)


def assembled(flow: Flow, subgraphs: Sequence[Placed]) -> tuple[Kernel, ...]:
    """Every subgraph's setup kernels, and then those of a call."""
    namer, used, namings = flow.namer.copy(), set[Ref](), []
    for placed in subgraphs:
        names = dict(placed.names)
        for nest in placed.solution.plan.arrangement.nests:
            # Packs have no name yet, and several subgraphs may each store a stage that the rule inlines.
            stage, dot, suffix = nest.name.partition(".")
            name = Ref(placed.names[Ref(stage)] + dot + suffix)
            names[nest.name] = namer(name) if dot or name in used else name
            used.add(name)
        namings.append(names)
    kernels, titles = list[Kernel](), Namer()
    reductions = {stage.name for placed in subgraphs for stage in placed.subgraph.stages if stage.reduce}
    for setup in (True, False):
        for placed, names in zip(subgraphs, namings, strict=True):
            for kernel in placed.solution.plan.setup if setup else placed.solution.plan.call:
                kernel = for_any_size(kernel, placed.solution.planner.subgraph.effects)
                nests = tuple(_nests(kernel, placed, names, flow, setup))
                grid = tuple((nests[0].stage.shape[axis], size) for axis, size in kernel.choice.grid)
                cycles = min(round(kernel.cycles), MOST_CYCLES)
                threads = nests[0].blocking.threads if nests[0].blocking else 0
                kernels.append(Kernel(str(titles(_title(nests, reductions))), grid, nests, setup, cycles, threads))
    return tuple(kernels)
