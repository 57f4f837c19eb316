"""Which kernels a GPU's nests can form.

A nest alone has a block for each tile. Nests that share a grid save launches and keep their intermediates in shared
memory, but must agree on a block's threads, and may leave units idle. Anything that one block needs of another's ends a
kernel.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.ir.verifiers import gpu_legality
from ocannlc.formats.ir.verifiers.gpu_legality import RIDING
from ocannlc.formats.ir.verifiers.legality import tiling_problem
from ocannlc.formats.results.choices import KernelChoice, NestChoice
from ocannlc.passes.schedule.gpu.blockings import Leaf, block_sizes, family_of, leaf_of, refusal
from ocannlc.passes.schedule.gpu.candidates import Boundary, Fused, Resident, Ridden, choice_of
from ocannlc.passes.schedule.gpu.grids import grids_of
from ocannlc.passes.schedule.gpu.pricing import Assignment, NestCost
from ocannlc.passes.schedule.gpu.resident import resident_blockings
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, cached_method
from ocannlc.passes.schedule.search.fusion import FusionSearch
from ocannlc.passes.schedule.search.nests import (
    FormedNest,
    KernelPlan,
    bounds_under,
    shared_axes,
    tiling_of,
    uneven_cut,
)

_BAND_ROWS = (64, 32, 16, 8, 4)
# The nests of a kernel with riders.
_MOST_RIDING = 4


class GpuFusion(FusionSearch[GpuModel, NestCost]):
    @cached_method
    def boundary(self, start: int, end: int) -> Boundary:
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
        fixed = machine.launch_cycles + held * self.model.byte_price
        return Boundary(machine, fixed, sum(moved.values()) / machine.memory_rate, reads_own)

    @cached_method
    def band_from(self, start: int) -> int:
        """The number of nests in the band that this one starts, if it starts one and they all follow it."""
        bands, first = self.effects.bands, self.nests[start].name
        members = {name for name, band in bands.items() if band.first == first}
        return len(members) if members == {nest.name for nest in self.nests[start : start + len(members)]} else 0

    def _banded(self, start: int) -> Iterator[Fused | Resident]:
        """A block takes some rows of one head, and all their keys in turns."""
        nests = self.nests[start : start + self.band_from(start)]
        band, heads = self.effects.bands[nests[0].name], list[int]()

        def bounds(axes: list[int]) -> list[Bound]:
            return shared_axes(nests, (*axes, band.axis), self.effects)[0]

        for axis, extent in enumerate(nests[0].stage.shape):
            is_free_axis = extent > 1 and axis != band.axis and RESULT.axis(axis) != band.turn
            heads += [axis] if is_free_axis and len(bounds([*heads, axis])) == len(nests) else []
        if len(found := bounds(heads)) < len(nests):
            return
        if resident := list(self._resident(start, found)):
            yield from resident
            return
        for rows, threads in product(_BAND_ROWS, block_sizes(self.model.target)):
            if (kernel := Fused(self, start, found, (*[1] * len(heads), rows), threads)).fits:
                yield kernel

    def _resident(self, start: int, bounds: Sequence[Bound]) -> Iterator[Resident]:
        nests, (*heads, axis) = self.nests[start : start + len(bounds)], bounds[0]
        for rows, blocking in resident_blockings(self.model.target, native=self.model.native):
            if (height := blocking.tile(Tiling(rows=rows))[0]) < nests[0].stage.shape[axis]:
                chosen = tuple(NestChoice(nest.name, nest.form, rows, blocking=blocking) for nest in nests)
                choice = KernelChoice((*((head, 1) for head in heads), (axis, height)), chosen)
                if not (kernel := Resident(self, start, bounds, choice)).problem:
                    yield kernel

    @cached_method
    def _is_one_piece(self, start: int, end: int) -> bool:
        """Whether reads join all these nests. Otherwise they are better side by side, where none waits for another."""
        pieces: list[set[Ref]] = []
        for nest in self.nests[start:end]:
            joined = [piece for piece in pieces if not piece.isdisjoint(nest.reads)]
            pieces = [piece for piece in pieces if piece not in joined] + [{nest.name}.union(*joined)]
        return len(pieces) == 1

    def _can_ride(self, start: int, end: int) -> bool:
        """Whether all these nests can ride on the first."""
        nests, effects = self.nests[start:end], self.effects
        if any(x.name in effects.targets or x.name in effects.bands or self.is_scratch(x, end) for x in nests):
            return False
        stages = [nest.stage for nest in nests]
        return all(gpu_legality.rides_on(stage, stages[:n]) for n, stage in enumerate(stages[1:], 1))

    def _ridden(self, start: int) -> Iterator[Ridden]:
        cost, most = self.nests[start].cost, min(self.strategy.longest_kernel, _MOST_RIDING, len(self.nests) - start)
        for end in range(start + 2, start + most + 1):
            if not (cost.staged.families and self._can_ride(start, end)):
                return
            if (leaf := cost.part(Assignment(), self.strategy).leaf).blocking.depth:
                yield Ridden(self, start, end, leaf)

    def candidates(self, start: int) -> Iterator[Fused | Ridden | Resident]:
        if self.strategy.longest_kernel > 1 and self.band_from(start) and (kernels := list(self._banded(start))):
            yield from kernels
            return
        nests, tally = self.nests[start : start + self.strategy.longest_kernel], self.tallies[self.nests[start].name]
        nests = nests[: next((n for n in range(1, len(nests)) if self.band_from(start + n)), None)]
        most_tensors = self.model.machine.most_tensors
        # OpenCL runs only kernels without barriers side by side.
        keeps_apart = self.model.shares_launches and self.model.target.backend != "opencl"
        yield Fused(self, start, [()], (), 0)
        yield from self._ridden(start)
        for axes, grids in grids_of(nests[0].cost).items() if len(nests) > 1 else ():
            bounds = self.sharing(start, axes)[: len(nests)]
            while len({name for nest in nests[: len(bounds)] for name in (nest.name, *nest.reads)}) > most_tensors:
                bounds.pop()
            for sizes, threads in product(grids, block_sizes(self.model.target)):
                for count in range(2, len(bounds) + 1):
                    kernel = Fused(self, start, bounds[:count], sizes, threads)
                    whole = uneven_cut(nests[count - 1], bounds[count - 1], sizes) is None
                    # A longer kernel has all of this one's scratch.
                    if not (whole and kernel.fits):
                        tally.refuted += 1
                        break
                    if not keeps_apart or self._is_one_piece(start, start + count):
                        yield kernel

    def floor(self, start: int = 0) -> float:
        """The nests' arithmetic on every unit, after at least one launch. A resident band needs less than its nests."""
        machine, nests = self.model.machine, self.nests[start:]
        arithmetic = sum(nest.cost.arithmetic for nest in nests if nest.name not in self.effects.bands)
        return arithmetic / machine.units + (machine.launch_cycles if nests else 0)

    def _checked(self, nest: FormedNest[NestCost], chosen: NestChoice) -> Leaf:
        stage, tiling, blocking, gpu = nest.stage, tiling_of(chosen), chosen.blocking, self.model.target
        if blocking is None:
            raise Refuted(f"{nest.name} needs `threads`")
        problem = tiling_problem(stage, tiling, blocking) or gpu_legality.blocking_problem(stage, tiling, blocking, gpu)
        unit = None if problem else blocking.unit
        if unit and unit.rounds and not self.model.tf32:
            problem = f"{unit.name} needs precision.compute=tf32"
        if not problem and unit and gpu.arch in unit.lossy_on and not self.model.native:
            problem = f"{unit.name} loses digits on {gpu.arch}, so it needs precision.compute=native"
        if not problem and not self.model.reorder and (problem := gpu_legality.order_problem(stage, tiling, blocking)):
            problem = f"numerics.reorder is false, and {problem}"
        if not problem:
            leaf = leaf_of(stage, tiling, blocking, nest.cost.passing)
            problem = refusal(leaf, self.model.machine)
        if problem:
            raise Refuted(f"{nest.name}: {problem}")
        return leaf

    def _as_ridden(self, choice: KernelChoice) -> KernelPlan:
        (first, *riders), end = choice.nests, len(choice.nests)
        leaf = self._checked(self.nests[0], first)
        if choice.grid or not (riders and leaf.blocking.depth and self._can_ride(0, end)):
            raise Refuted(f"maps ride only on a staged product with no task, cell by cell, which {first.name} is not")
        if other := next((x for x in riders if x != NestChoice(x.name, x.form, blocking=RIDING)), None):
            raise Refuted(f"{other.name} must ride on {first.name}, with `threads: [1, 1]` and no tile of its own")
        ridden = Ridden(self, 0, end, leaf)
        return ridden.planned(end, ridden.cycles(end))

    def as_chosen(self, choice: KernelChoice) -> KernelPlan:
        bounds = bounds_under(self.nests, choice.grid, self.effects)
        if any(nest.blocking and nest.blocking.rides for nest in choice.nests):
            return self._as_ridden(choice)
        if any(nest.blocking and nest.blocking.resident for nest in choice.nests):
            if self.band_from(0) != len(self.nests):
                raise Refuted(f"{self.nests[0].name} is resident, and its kernel is not a band of attention")
            if any(nest.blocking and nest.blocking.pieces > 1 for nest in choice.nests) and not self.model.native:
                raise Refuted(f"{self.nests[0].name} is in pieces, so it needs precision.compute=native")
            if problem := (resident := Resident(self, 0, bounds, choice)).problem:
                raise Refuted(problem)
            return resident.planned(len(bounds), resident.cycles(len(bounds)))
        families = [family_of(self._checked(*pair)) for pair in zip(self.nests, choice.nests, strict=True)]
        if len(threads := {family.threads for family in families}) > 1:
            raise Refuted(f"the nests of {self.nests[0].name}'s kernel have {sorted(threads)} threads, and must agree")
        sizes = tuple(size for _, size in choice.grid)
        kernel = Fused(self, 0, bounds, sizes, families[0].threads if sizes or families[1:] else 0)
        cycles = 0.0
        for (nest, assigned), family in zip(kernel.members, families, strict=True):
            if not nest.cost.fitting(family, assigned):
                needed, most = assigned.scratch_bytes + family.leaves[0].shared_bytes, self.model.target.shared_bytes
                problem = f"needs {needed} bytes of shared memory with the scratch, and a block has {most}"
                raise Refuted(f"{nest.name} {problem}")
            cycles += nest.cost.cycles(family, family.leaves[0], assigned)
        return kernel.planned(len(self.nests), kernel.boundary.around(cycles), choice.nests)


def other_blockings(kernel: KernelPlan, number: int) -> tuple[Iterable[NestChoice], Iterable[NestChoice]]:
    """For measured search, the cheapest first: a nest's tile staged in other ways, and the best of each other tile."""
    nest: FormedNest[NestCost] = kernel.nests[number]
    chosen, sizes = kernel.choice.nests[number], tuple(size for _, size in kernel.choice.grid)
    assert chosen.blocking
    if chosen.blocking.resident or chosen.blocking.rides:
        # A band's nests change together, with its grid. A rider has nothing to change.
        return (), ()
    threads = chosen.blocking.threads if sizes or any(x.blocking != RIDING for x in kernel.choice.nests[1:]) else 0
    assigned = Assignment(kernel.bounds[number], sizes, threads)
    staged, tiled = dict[NestChoice, float](), dict[NestChoice, float]()
    for family in nest.cost.families(assigned):
        cycles = {choice_of(nest, leaf): nest.cost.cycles(family, leaf, assigned) for leaf in family.leaves}
        if chosen in cycles:
            staged = {choice: cost for choice, cost in cycles.items() if choice != chosen}
        else:
            tiled[min(cycles, key=cycles.__getitem__)] = min(cycles.values())
    return sorted(staged, key=staged.__getitem__), sorted(tiled, key=tiled.__getitem__)
