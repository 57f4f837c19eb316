"""The top of the tree: each stage of a subgraph is a site, either inlined into its readers or stored.

What inlining costs, and whether it is legal, follows from the loads' index expressions and the extents of their axes.
An inlined stage keeps its guards, and an inlined reduction its loops.
"""

from collections.abc import Collection, Iterator
from heapq import nlargest
from math import prod

from ocannlc.formats.ir.affine import MAX_STEPS, Stage, indices, reads_other_cells
from ocannlc.formats.ir.indexing.index import names_in
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.rewrites.inlining import STORE, Inliner, cell_cost, evaluations
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, cached_method
from ocannlc.passes.schedule.search.subgraphs import Subgraph

# The rule's choice stands if the other takes this many times the operations, or if so little of the work is at stake.
_DECISIVE = 3
_SLIGHT = 0.002
# An epilogue with so many operations may be better run in vectors of its own.
_COSTLY = 16
# Trying a site arranges its subgraph again. The sites tried, times the subgraph's steps, stay below this.
_EFFORT = 3000


class Sites:
    def __init__(self, subgraph: Subgraph, *, reuse: int) -> None:
        self.subgraph, self.reuse = subgraph, reuse
        self.stages = {stage.name: stage for stage in subgraph.stages}
        self.readers: dict[Ref, list[Stage]] = {name: [] for name in self.stages}
        for stage in subgraph.stages:
            for name in self.stages.keys() & {load.tensor for load in stage.loads}:
                self.readers[name].append(stage)
        self._types = subgraph.inputs | {stage.name: stage.type for stage in subgraph.stages}

    def refusal(self, name: Ref) -> str | None:
        """Why this site cannot be inlined, whatever else is."""
        effects = self.subgraph.effects
        if name in effects.results:
            return "it is a result"
        if name in effects.kept:
            return "a later subgraph reads it"
        if name in effects.bands:
            return "it is a step of long attention"
        if name in self.subgraph.laid_out:
            return "a rewrite has laid it out, as for Winograd's convolution"
        return "it is a scatter" if self.stages[name].scatters else None

    def _stake(self, stage: Stage, work: float, is_packed: bool, scattering: Collection[Ref]) -> float:
        """The operations that depend on this site, or 0 if counting them settles it."""
        types, readers, cells = self._types, self.readers[stage.name], typical(stage.type.cells)
        counts = [evaluations(r, (load for load in r.loads if load.tensor == stage.name)) for r in readers]
        if stage.reduce:
            if stage.name not in self.subgraph.inlined:
                is_open = sum(counts) <= cells and not any(reader.reduce for reader in readers)
            else:
                is_open = stage.virtual_lanes > 1 and any(cell_cost(reader, types) >= _COSTLY for reader in readers)
                is_open |= any(reader.name in scattering for reader in readers)
            return typical(prod(stage.extents.values())) if is_open else 0
        # An operand that is packed anyway would be computed only once, by its pack.
        times = sum(
            min(count / self.reuse, cells if is_packed else count) if r.dot else count
            for r, count in zip(readers, counts, strict=True)
        )
        cost = cell_cost(stage, types)
        least, most = sorted((times * cost, cells * (cost + STORE) + times))
        hosts = any(load.tensor in self.subgraph.inlined and self.stages[load.tensor].reduce for load in stage.loads)
        return most if not hosts and _SLIGHT * work <= most <= _DECISIVE * least + STORE * cells else 0

    def open(self, packed: Collection[Ref], scattering: Collection[Ref]) -> list[Ref]:
        """The sites to try the other way, in order. `packed` are the tensors that packs read.

        `scattering` are the stages whose epilogues move single lanes, where a map of its own could turn whole vectors.
        """
        varying = [stage for stage in self.subgraph.stages if stage.name not in self.subgraph.constants]
        work = sum(typical(prod(stage.extents.values())) for stage in varying)
        sites = (stage for stage in varying if not self.refusal(stage.name))
        stakes = {s.name: self._stake(s, work, s.name in packed, scattering) for s in sites}
        count = max(_EFFORT // sum(len(stage.body) for stage in self.subgraph.stages), 1)
        highest = nlargest(count, stakes, key=stakes.__getitem__)
        return [name for name, stake in stakes.items() if stake and name in highest]

    def flipped(self, inlined: frozenset[Ref], name: Ref) -> frozenset[Ref]:
        """A map that is inlined stops being the epilogue of a reduction."""
        if name in inlined:
            return inlined - {name}
        return inlined - {n for n in self._taken(self.stages[name], inlined) if self.stages[n].reduce} | {name}

    def _taken(self, stage: Stage, inlined: frozenset[Ref]) -> Iterator[Ref]:
        """The sites that become part of a stage, readers before their producers."""
        wanted = {load.tensor for load in stage.loads} & inlined
        for name in reversed(self.stages) if wanted else ():
            if name in wanted:
                wanted |= {load.tensor for load in self.stages[name].loads} & inlined
                yield name

    @cached_method
    def _grown(self, name: Ref, taken: tuple[Ref, ...]) -> Stage:
        stage = self.stages[name]
        inliner, reduces = Inliner(stage), stage.reduce is not None
        is_the_rule = self.subgraph.inlined.issuperset(taken)
        for producer in map(self.stages.__getitem__, taken):
            loads, refused = inliner.loads[producer.name].values(), f"{producer.name} cannot be inlined in {stage.name}"
            if producer.reduce:
                if reduces or len(loads) > 1:
                    raise Refuted(f"{refused}, which would then have two reductions")
                if indices(producer.reduce) and any(n.is_lookup for load in loads for n in names_in(load.index)):
                    raise Refuted(f"{refused}, because its limit or span would depend on a looked-up index")
                reduces = True
            if not inliner.has_room(producer, 2 * MAX_STEPS):
                raise Refuted(f"{refused}, which would then have over {MAX_STEPS} steps")
            if not (is_the_rule or inliner.keeps_indices_small(producer)):
                raise Refuted(f"{refused}, whose indices would grow too large")
            inliner.take(producer)
        if len((grown := inliner.finished()).body) > MAX_STEPS:
            raise Refuted(f"{stage.name} would have over {MAX_STEPS} steps with {', '.join(taken)} inlined")
        return grown

    def fused(self, inlined: frozenset[Ref]) -> list[tuple[Stage, tuple[Ref, ...]]]:
        """Each stored stage with the sites that it has taken in, producers first; or else `Refuted`."""
        found, overwritten = [], set[Ref]()
        for name, stage in self.stages.items():
            if name in inlined:
                if reason := self.refusal(name):
                    raise Refuted(f"{name} cannot be inlined: {reason}")
                continue
            taken = tuple(self._taken(stage, inlined))
            stage, weight = self._grown(name, taken), self.subgraph.effects.targets.get(name)
            found.append((stage, taken[::-1]))
            late = [load.tensor for load in stage.loads if load.tensor in overwritten]
            if late or (weight and reads_other_cells(stage, weight)):
                raise Refuted(f"{name} would read {late[0] if late else weight} after its update has begun")
            overwritten.update([weight] if weight else ())
        return found
