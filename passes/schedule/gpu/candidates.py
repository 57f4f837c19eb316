"""The three kinds of kernel that a GPU's search weighs, each with its price."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod
from typing import TYPE_CHECKING, NamedTuple, Self

from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import Kernel, Nest, Storage, aligned, tiles_of
from ocannlc.formats.ir.verifiers.gpu_legality import RIDING
from ocannlc.formats.ir.verifiers.resident import resident_problem
from ocannlc.formats.results.choices import KernelChoice, NestChoice
from ocannlc.formats.targets.gpu_machines import GpuMachine
from ocannlc.passes.schedule.gpu.blockings import Leaf, family_of, room_problem
from ocannlc.passes.schedule.gpu.pricing import UNROLL, Assignment, NestCost
from ocannlc.passes.schedule.gpu.resident import resident_cycles, room_of
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.nests import (
    FormedNest,
    KernelPlan,
    count_tasks,
    tiling_of,
)

if TYPE_CHECKING:
    from ocannlc.passes.schedule.gpu.kernels import GpuFusion

# Scratch is priced in steps of this many bytes, so that kernels which differ a little share their nests' searches.
_SCRATCH_STEP = 2048


def choice_of(nest: FormedNest[NestCost], leaf: Leaf) -> NestChoice:
    unroll = UNROLL if nest.stage.reduce and not leaf.blocking.depth else 1
    return NestChoice(nest.name, nest.form, leaf.rows, leaf.vectors, unroll=unroll, blocking=leaf.blocking)


class Boundary(NamedTuple):
    """The cycles of a kernel's launch and of the bytes that cross its ends; and which nests read only its own."""

    machine: GpuMachine
    fixed: float
    traffic: float
    reads_own: list[bool]

    def around(self, work: float) -> float:
        return self.fixed + self.machine.overlapped(self.traffic, work)


class Fused:
    """A kernel with all decided but its blockings. With no `threads` it is one nest, with a block for each tile."""

    def __init__(self, owner: "GpuFusion", start: int, bounds: Sequence[Bound], sizes: Shape, threads: int) -> None:
        self.owner, self.start, end = owner, start, start + len(bounds)
        self.nests, self.bounds, self.ends = tuple(owner.nests[start:end]), tuple(bounds), range(end, end + 1)
        self.boundary = owner.boundary(start, end)
        self.grid, self.takes_turns = tuple(zip(bounds[0], sizes, strict=True)), owner.band_from(start) == len(bounds)
        cuts, scratch = [dict(zip(bound, sizes, strict=True)) for bound in bounds], 0
        for nest, cut in zip(self.nests, cuts, strict=True):
            # A turn is priced as a task of its own.
            cut |= {0: 1} if self.takes_turns and owner.effects.bands[nest.name].turn == RESULT.axis(0) else {}
            if owner.is_scratch(nest, end):
                cells = prod([cut.get(axis, size) for axis, size in enumerate(nest.stage.shape)])
                scratch += aligned(cells * nest.stage.dtype.size)
        scratch, pairs = aligned(scratch, _SCRATCH_STEP), zip(cuts, self.boundary.reads_own, strict=True)
        assignments = [Assignment(tuple(cut), tuple(cut.values()), threads, scratch, near) for cut, near in pairs]
        self.first, self.members = assignments[0], list(zip(self.nests, assignments, strict=True))

    @property
    def fits(self) -> bool:
        return all(nest.cost.leaves(assigned) for nest, assigned in self.members)

    def priced(self) -> list[Self]:
        return [self]

    def count_leaves(self) -> None:
        for nest, assigned in self.members:
            self.owner.tallies[nest.name].leaves += nest.cost.leaves(assigned)

    def floor(self, end: int) -> float:
        tasks, units = self.nests[0].cost.box(self.first).tasks, self.owner.model.machine.units
        share = -(-tasks // units) / tasks if self.first.threads and not self.takes_turns else 1 / units
        return self.boundary.around(share * sum(nest.cost.arithmetic for nest in self.nests))

    def cycles(self, end: int, ceiling: float = inf) -> float:
        cycles = 0.0
        for nest, assigned in self.members:
            if self.boundary.around(cycles) > ceiling:
                return inf
            part = nest.cost.part(assigned, self.owner.strategy)
            self.owner.tallies[nest.name].add(part.tally)
            cycles += part.cycles
        return self.boundary.around(cycles)

    def planned(self, end: int, cycles: float, chosen: Sequence[NestChoice] = ()) -> KernelPlan:
        owner, nests, first = self.owner, self.nests, self.first
        chosen = chosen or [choice_of(nest, nest.cost.part(at, owner.strategy).leaf) for nest, at in self.members]
        assert chosen[0].blocking
        if first.threads:
            blocks = count_tasks(nests[0].stage.shape, self.grid)
        else:
            blocks = tiles_of(nests[0].stage, tiling_of(chosen[0]), chosen[0].blocking)
        choice = KernelChoice(self.grid, tuple(chosen))
        scratch = frozenset(nest.name for nest in nests if owner.is_scratch(nest, end))
        floor = sum(nest.cost.arithmetic for nest in nests) / owner.model.machine.units
        return KernelPlan(choice, nests, self.bounds, scratch, blocks, cycles, floor, self.takes_turns)


class Ridden:
    """A product with a block for each tile, and the maps that ride on it. `leaf` stages it."""

    def __init__(self, owner: "GpuFusion", start: int, end: int, leaf: Leaf) -> None:
        self.owner, self.start, self.ends, self.leaf = owner, start, range(end, end + 1), leaf
        self.nests, self.boundary = tuple(owner.nests[start:end]), owner.boundary(start, end)

    def priced(self) -> list[Self]:
        return [self]

    def count_leaves(self) -> None:
        self.owner.tallies[self.nests[-1].name].leaves += 1

    def floor(self, end: int) -> float:
        return self.boundary.around(self.nests[0].cost.arithmetic / self.boundary.machine.units)

    def _tiles(self) -> int:
        return tiles_of(self.nests[0].stage, tiling_of(choice_of(self.nests[0], self.leaf)), self.leaf.blocking)

    def cycles(self, end: int, ceiling: float = inf) -> float:
        (first, *riders), names = self.nests, {nest.name for nest in self.nests}
        self.owner.tallies[riders[-1].name].scored += 1
        cells = -(-self._tiles() // self.boundary.machine.units) * prod(self.leaf.tile)
        riding = sum(nest.cost.riding(first.form, tuple(name in names for name in nest.reads)) for nest in riders)
        return self.boundary.around(first.cost.cycles(family_of(self.leaf), self.leaf, Assignment()) + cells * riding)

    def planned(self, end: int, cycles: float) -> KernelPlan:
        (first, *riders), floor = self.nests, self.nests[0].cost.arithmetic / self.boundary.machine.units
        chosen = (choice_of(first, self.leaf), *(NestChoice(x.name, x.form, blocking=RIDING) for x in riders))
        bounds = ((),) * len(chosen)
        return KernelPlan(KernelChoice((), chosen), self.nests, bounds, frozenset(), self._tiles(), cycles, floor)


class Resident:
    """A whole band that stays in registers, with all decided. `problem` says why it cannot."""

    def __init__(self, owner: "GpuFusion", start: int, bounds: Sequence[Bound], choice: KernelChoice) -> None:
        self.owner, self.start, end = owner, start, start + len(bounds)
        self.nests, self.bounds, self.ends = tuple(owner.nests[start:end]), tuple(bounds), range(end, end + 1)
        self.choice, self.scratch = choice, frozenset(x.name for x in self.nests if owner.is_scratch(x, end))
        nests = tuple(map(self._scheduled, self.nests, bounds, choice.nests))
        grid = tuple((nests[0].stage.shape[axis], size) for axis, size in choice.grid)
        self.kernel = Kernel("", grid, nests, threads=nests[0].blocking.threads if nests[0].blocking else 0)

    def _scheduled(self, nest: FormedNest[NestCost], bound: Bound, chosen: NestChoice) -> Nest:
        effects = self.owner.effects
        storage = Storage("weight" if nest.name in effects.targets else "arena", nest.cost.layout)
        storage = replace(storage, space="scratch") if nest.name in self.scratch else storage
        return Nest(nest.stage, bound, tiling_of(chosen), storage, (), chosen.blocking, effects.bands[nest.name].turn)

    @property
    def problem(self) -> str | None:
        kernel, machine = self.kernel, self.owner.model.machine
        if problem := resident_problem(kernel, machine.gpu):
            return problem
        return room_problem(*room_of(kernel), machine)

    def priced(self) -> list[Self]:
        return [self]

    def count_leaves(self) -> None:
        self.owner.tallies[self.nests[0].name].leaves += 1

    def floor(self, end: int) -> float:
        return self.owner.boundary(self.start, end).around(0)

    def cycles(self, end: int, ceiling: float = inf) -> float:
        self.owner.tallies[self.nests[0].name].scored += 1
        return self.owner.boundary(self.start, end).around(resident_cycles(self.kernel, self.owner.model.machine))

    def planned(self, end: int, cycles: float) -> KernelPlan:
        floor = self.floor(end)
        return KernelPlan(self.choice, self.nests, self.bounds, self.scratch, self.kernel.tasks, cycles, floor, True)
