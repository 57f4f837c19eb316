"""A GPU's candidate kernels.

A nest alone has a block for each tile. Nests that share a grid save launches and keep their intermediates in shared
memory, but must agree on a block's threads, and may leave units idle. Anything that one block needs of another's ends a
kernel.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product
from math import inf, prod
from operator import itemgetter

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir import gpu_legality
from ocannlc.formats.ir.legality import tiling_problem
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import Tiling, aligned, tiles_of
from ocannlc.formats.results.choices import KernelChoice, NestChoice
from ocannlc.passes.schedule.gpu.blockings import Leaf, block_sizes, family_of, leaf_of, refusal
from ocannlc.passes.schedule.gpu.grids import grids_of
from ocannlc.passes.schedule.gpu.pricing import UNROLL, Assignment, NestCost
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.branch_and_bound import Refuted
from ocannlc.passes.schedule.search.fusion import FusionSearch
from ocannlc.passes.schedule.search.model import GpuModel
from ocannlc.passes.schedule.search.nests import FormedNest, KernelPlan
from ocannlc.passes.schedule.search.sharing import bounds_under, shared_axes, uneven_cut

# Scratch is priced in steps of this many bytes, so that kernels which differ a little share their nests' searches.
_SCRATCH_STEP = 2048

_grids_of = lru_cache(maxsize=256)(grids_of)


class _Candidate:
    """A kernel with all decided but its blockings. With no `threads` it is one nest, with a block for each tile."""

    def __init__(self, owner: "GpuFusion", start: int, bounds: Sequence[Bound], sizes: Shape, threads: int) -> None:
        self.owner, self.start, end = owner, start, start + len(bounds)
        self.nests, self.ends = tuple(owner.nests[start:end]), range(end, end + 1)
        self.fixed_cycles, reads_own = owner.boundary(start, end)
        scratch = 0
        for nest, bound in zip(self.nests, bounds, strict=True):
            if owner.is_scratch(nest, end):
                cut = dict(zip(bound, sizes, strict=True))
                cells = prod([cut.get(axis, size) for axis, size in enumerate(nest.stage.shape)])
                scratch += aligned(cells * nest.stage.dtype.size)
        scratch = aligned(scratch, _SCRATCH_STEP)
        self.assignments = [
            Assignment(bound, sizes, threads, scratch, near) for bound, near in zip(bounds, reads_own, strict=True)
        ]
        self.members = list(zip(self.nests, self.assignments, strict=True))

    def count_leaves(self) -> None:
        for nest, assigned in self.members:
            self.owner.tallies[nest.name].leaves += nest.cost.leaves(assigned)

    def floor(self, end: int) -> float:
        tasks, units = self.nests[0].cost.box(self.assignments[0]).tasks, self.owner.model.machine.units
        share = -(-tasks // units) / tasks if self.assignments[0].threads else 1 / units
        return self.fixed_cycles + share * sum(nest.cost.arithmetic for nest in self.nests)

    def cycles(self, end: int, ceiling: float = inf) -> float:
        cycles = self.fixed_cycles
        for nest, assigned in self.members:
            if cycles > ceiling:
                return inf
            part = nest.cost.part(assigned, self.owner.strategy)
            self.owner.tallies[nest.name].add(part.tally)
            cycles += part.cycles
        return cycles

    def planned(self, end: int, cycles: float, chosen: Sequence[NestChoice] = ()) -> KernelPlan:
        owner, nests, first = self.owner, self.nests, self.assignments[0]
        chosen = chosen or [
            choice_of(nest, nest.cost.part(assigned, owner.strategy).leaf) for nest, assigned in self.members
        ]
        assert chosen[0].blocking
        if first.threads:
            blocks = nests[0].cost.box(first).tasks
        else:
            blocks = tiles_of(nests[0].stage, _tiling(chosen[0]), chosen[0].blocking)
        choice = KernelChoice(tuple(zip(first.bound, first.sizes, strict=True)), tuple(chosen))
        scratch = frozenset(nest.name for nest in nests if owner.is_scratch(nest, end))
        floor = sum(nest.cost.arithmetic for nest in nests) / owner.model.machine.units
        return KernelPlan(
            choice, nests, tuple(assigned.bound for assigned in self.assignments), scratch, blocks, cycles, floor
        )


class GpuFusion(FusionSearch[GpuModel, NestCost]):
    @cached_property
    def _boundaries(self) -> dict[tuple[int, int], tuple[float, list[bool]]]:
        return {}

    def boundary(self, start: int, end: int) -> tuple[float, list[bool]]:
        """The cycles of a kernel's launch and of the bytes that cross its ends; and which nests read only its own."""
        if (start, end) not in self._boundaries:
            machine, moved, made, reads_own, held = self.model.machine, dict[Ref, int](), set[Ref](), [], 0
            for nest in self.nests[start:end]:
                reads_own.append(made.issuperset(nest.reads))
                for tensor, size in zip(nest.reads, nest.cost.fetched, strict=True):
                    if tensor not in made:
                        moved[tensor] = max(moved.get(tensor, 0), size)
                if not self.is_scratch(nest, end):
                    moved[nest.name] = nest.stage.type.bytes
                    held += 0 if nest.name in self.effects.results else nest.stage.type.bytes
                made.add(nest.name)
            cycles = machine.launch_cycles + sum(moved.values()) / machine.memory_rate
            self._boundaries[start, end] = cycles + held * self.model.byte_price, reads_own
        return self._boundaries[start, end]

    def candidates(self, start: int) -> Iterator[_Candidate]:
        nests, tally = self.nests[start : start + self.strategy.longest_kernel], self.tallies[self.nests[start].name]
        most_tensors = self.model.machine.most_tensors
        yield _Candidate(self, start, [()], (), 0)
        for axes, grids in _grids_of(nests[0].cost).items() if len(nests) > 1 else ():
            bounds, reason = shared_axes(nests, axes, self.effects)
            while len({name for nest in nests[: len(bounds)] for name in (nest.name, *nest.reads)}) > most_tensors:
                bounds.pop()
            tally.refuted += reason is not None
            for sizes, threads in product(grids, block_sizes(self.model.target)):
                for count in range(2, len(bounds) + 1):
                    kernel = _Candidate(self, start, bounds[:count], sizes, threads)
                    whole = uneven_cut(nests[count - 1], bounds[count - 1], sizes) is None
                    # A longer kernel has all of this one's scratch.
                    if not (whole and all(nest.cost.leaves(assigned) for nest, assigned in kernel.members)):
                        tally.refuted += 1
                        break
                    yield kernel

    def floor(self, start: int = 0) -> float:
        """The nests' arithmetic on every unit, after at least one launch."""
        machine, nests = self.model.machine, self.nests[start:]
        return sum(nest.cost.arithmetic for nest in nests) / machine.units + (machine.launch_cycles if nests else 0)

    def _checked(self, nest: FormedNest[NestCost], chosen: NestChoice) -> Leaf:
        stage, tiling, blocking = nest.stage, _tiling(chosen), chosen.blocking
        if blocking is None:
            raise Refuted(f"{nest.name} needs `threads`")
        problem = tiling_problem(stage, tiling) or gpu_legality.blocking_problem(
            stage, tiling, blocking, self.model.target
        )
        if not problem and (unit := blocking.unit) and unit.rounds and not self.model.tf32:
            problem = f"{unit.name} needs precision.compute=tf32"
        if not problem and not self.model.reorder and (problem := gpu_legality.order_problem(stage, tiling, blocking)):
            problem = f"numerics.reorder is false, and {problem}"
        if problem := problem or refusal(leaf_of(stage, tiling, blocking), self.model.machine):
            raise Refuted(f"{nest.name}: {problem}")
        return leaf_of(stage, tiling, blocking)

    def as_chosen(self, choice: KernelChoice) -> KernelPlan:
        bounds = bounds_under(self.nests, choice.grid, self.effects)
        families = [family_of(self._checked(*pair)) for pair in zip(self.nests, choice.nests, strict=True)]
        if len(threads := {family.threads for family in families}) > 1:
            raise Refuted(f"the nests of {self.nests[0].name}'s kernel have {sorted(threads)} threads, and must agree")
        sizes = tuple(size for _, size in choice.grid)
        kernel = _Candidate(self, 0, bounds, sizes, families[0].threads if sizes or families[1:] else 0)
        cycles = 0.0
        for (nest, assigned), family in zip(kernel.members, families, strict=True):
            if not nest.cost.fitting(family, assigned):
                needed, most = assigned.scratch_bytes + family.leaves[0].shared_bytes, self.model.target.shared_bytes
                raise Refuted(
                    f"{nest.name} needs {needed} bytes of shared memory with the scratch, and a block has {most}"
                )
            cycles += nest.cost.cycles(family, family.leaves[0], assigned)
        return kernel.planned(len(self.nests), kernel.fixed_cycles + cycles, choice.nests)


def _tiling(chosen: NestChoice) -> Tiling:
    return Tiling(chosen.form.across, chosen.vectors, chosen.form.down, chosen.rows, unroll=chosen.unroll)


def choice_of(nest: FormedNest[NestCost], leaf: Leaf) -> NestChoice:
    unroll = UNROLL if nest.stage.reduce and not nest.stage.scatters and not leaf.blocking.depth else 1
    return NestChoice(nest.name, nest.form, leaf.rows, leaf.vectors, True, unroll, False, False, leaf.blocking)


def other_blockings(kernel: KernelPlan, number: int) -> tuple[Iterator[NestChoice], Iterator[NestChoice]]:
    """For measured search, the cheapest first: a nest's tile staged in other ways, and the best of each other tile."""
    nest: FormedNest[NestCost] = kernel.nests[number]
    chosen, sizes = kernel.choice.nests[number], tuple(size for _, size in kernel.choice.grid)
    assert chosen.blocking
    threads = chosen.blocking.threads if sizes or kernel.nests[1:] else 0
    assigned = Assignment(kernel.bounds[number], sizes, threads)
    staged, tiled = list[tuple[float, NestChoice]](), list[tuple[float, NestChoice]]()
    for family in nest.cost.families(assigned):
        priced = [(nest.cost.cycles(family, leaf, assigned), choice_of(nest, leaf)) for leaf in family.leaves]
        if any(choice == chosen for _, choice in priced):
            staged = [pair for pair in priced if pair[1] != chosen]
        else:
            tiled.append(min(priced, key=itemgetter(0)))
    return map(itemgetter(1), sorted(staged, key=itemgetter(0))), map(itemgetter(1), sorted(tiled, key=itemgetter(0)))
