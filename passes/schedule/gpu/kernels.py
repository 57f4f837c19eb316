"""The middle of the tree on a GPU: where kernels end.

A nest alone has a block for each tile. Nests that share a grid save launches and keep their intermediates in shared
memory, but must agree on a block's threads, and may leave units idle. Anything that one block needs of another's ends a
kernel. The first n nests cost their cheapest last kernel, after the cheapest way to reach its start.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import inf, prod
from operator import itemgetter
from typing import NamedTuple

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir import gpu_legality, staging
from ocannlc.formats.ir.legality import tiling_problem
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import Tiling, aligned, tiles_of
from ocannlc.formats.results.choices import KernelChoice, NestChoice
from ocannlc.formats.targets.gpu_machines import GpuMachine
from ocannlc.passes.schedule.cpu.grids import Bound
from ocannlc.passes.schedule.cpu.kernels import Planned, last_readers
from ocannlc.passes.schedule.cpu.pricing import Priced
from ocannlc.passes.schedule.gpu.blockings import Leaf, block_sizes, family_of, leaf_of, refusal
from ocannlc.passes.schedule.gpu.grids import grids_of
from ocannlc.passes.schedule.gpu.pricing import UNROLL, Price, Seat
from ocannlc.passes.schedule.search.branch_and_bound import Found, Refuted, Strategy, Tally
from ocannlc.passes.schedule.search.model import Model
from ocannlc.passes.schedule.search.sharing import Effects, bounds_under, shared_axes, uneven_cut

# Scratch is priced in steps of this many bytes, so that kernels which differ a little share their nests' searches.
_SCRATCH_STEP = 2048

_grids_of = lru_cache(maxsize=256)(grids_of)


class Candidate(NamedTuple):
    """A kernel with all decided but its blockings. `fixed` is its launch and the bytes that cross its ends."""

    start: int
    seats: tuple[Seat, ...]
    fixed: float
    floor: float


class Grouping:
    """The tree over consecutive nests. `kept` are those that something beyond them reads."""

    def __init__(
        self,
        nests: Sequence[Priced[Price]],
        kept: frozenset[Ref],
        effects: Effects,
        model: Model,
        strategy: Strategy,
        tallies: Mapping[Ref, Tally],
    ) -> None:
        assert model.gpu
        self.nests, self.effects, self.model, self.strategy, self.tallies = nests, effects, model, strategy, tallies
        self.machine: GpuMachine = model.gpu
        self.last_reader = last_readers(nests, kept)
        self._fixed: dict[tuple[int, int], tuple[float, list[bool]]] = {}

    def _is_scratch(self, nest: Priced[Price], end: int) -> bool:
        return self.last_reader.get(nest.name, end) < end

    def _ends(self, start: int, end: int) -> tuple[float, list[bool]]:
        """A kernel's fixed cycles, and which of its nests read only what it has made."""
        if (start, end) not in self._fixed:
            moved, made, near, held = dict[Ref, int](), set[Ref](), [], 0
            for nest in self.nests[start:end]:
                near.append(made.issuperset(nest.reads))
                for tensor, size in zip(nest.reads, nest.price.fetched, strict=True):
                    moved.update({} if tensor in made else {tensor: max(moved.get(tensor, 0), size)})
                if not self._is_scratch(nest, end):
                    moved[nest.name] = nest.stage.type.bytes
                    held += nest.stage.type.bytes * (nest.name not in self.effects.results)
                made.add(nest.name)
            cycles = self.machine.launch_cycles + sum(moved.values()) / self.machine.memory_rate
            self._fixed[start, end] = cycles + held * self.model.byte_price, near
        return self._fixed[start, end]

    def _candidate(self, start: int, bounds: Sequence[Bound], sizes: Shape, threads: int) -> Candidate:
        end, scratch, units = start + len(bounds), 0, self.machine.units
        nests, (fixed, near) = self.nests[start:end], self._ends(start, end)
        for nest, bound in zip(nests, bounds, strict=True):
            if self._is_scratch(nest, end):
                cut = dict(zip(bound, sizes, strict=True))
                scratch += aligned(
                    prod([cut.get(*axis) for axis in enumerate(nest.stage.shape)]) * nest.stage.dtype.size
                )
        scratch = aligned(scratch, _SCRATCH_STEP)
        seats = tuple(Seat(bound, sizes, threads, scratch, made) for bound, made in zip(bounds, near, strict=True))
        tasks = nests[0].price.box(seats[0]).tasks
        share = -(-tasks // units) / tasks if threads else 1 / units
        return Candidate(start, seats, fixed, fixed + share * sum(nest.price.arithmetic for nest in nests))

    def _members(self, kernel: Candidate) -> Iterator[tuple[Priced[Price], Seat]]:
        return zip(self.nests[kernel.start :], kernel.seats, strict=False)

    def _legal(self, start: int) -> Iterator[Candidate]:
        """Each kernel that starts with this nest."""
        nests, tally = self.nests[start : start + self.strategy.longest_kernel], self.tallies[self.nests[start].name]
        most_tensors = self.machine.most_tensors
        yield self._candidate(start, [()], (), 0)
        for axes, grids in _grids_of(nests[0].price).items() if len(nests) > 1 else ():
            bounds, reason = shared_axes(nests, axes, self.effects)
            while len({name for nest in nests[: len(bounds)] for name in (nest.name, *nest.reads)}) > most_tensors:
                bounds.pop()
            tally.refuted += reason is not None
            for sizes, threads in ((sizes, threads) for sizes in grids for threads in block_sizes(self.machine.gpu)):
                for count in range(2, len(bounds) + 1):
                    kernel = self._candidate(start, bounds[:count], sizes, threads)
                    whole = uneven_cut(nests[count - 1], bounds[count - 1], sizes) is None
                    # A longer kernel has all of this one's scratch.
                    if not (whole and all(nest.price.leaves(seat) for nest, seat in self._members(kernel))):
                        tally.refuted += 1
                        break
                    yield kernel

    def counted(self) -> "Grouping":
        """Settles what is legal, and adds the leaves to the tallies, whether or not any is ever scored."""
        self._ending: list[list[Candidate]] = [[] for _ in self.nests]
        for kernel in (kernel for start in range(len(self.nests)) for kernel in self._legal(start)):
            self._ending[kernel.start + len(kernel.seats) - 1].append(kernel)
            for nest, seat in self._members(kernel):
                self.tallies[nest.name].leaves += nest.price.leaves(seat)
        return self

    def floor(self, start: int = 0) -> float:
        """Of the nests from this one on: their arithmetic on every unit, after at least one launch."""
        arithmetic = sum(nest.price.arithmetic for nest in self.nests[start:]) / self.machine.units
        return arithmetic + self.machine.launch_cycles * (start < len(self.nests))

    def _cycles(self, kernel: Candidate, ceiling: float = inf) -> float | None:
        """Its nests are priced only while it has a chance."""
        cycles = kernel.fixed
        for nest, seat in self._members(kernel):
            if cycles > ceiling:
                return None
            part = nest.price.part(seat, self.strategy)
            self.tallies[nest.name].add(part.tally)
            cycles += part.cycles
        return cycles

    def cheapest(self, ceiling: float = inf) -> Found[list[Candidate]] | None:
        best: list[Found[list[Candidate]] | None] = [(0.0, [])]

        def close(branch: tuple[Found[list[Candidate]], Candidate], ceiling: float) -> Found[list[Candidate]] | None:
            (before, kernels), kernel = branch
            # The slack keeps a tie, which sums in another order could lose.
            cycles = self._cycles(kernel, ceiling - before + 1)
            return None if cycles is None else (before + cycles, [*kernels, kernel])

        for end, (nest, kernels) in enumerate(zip(self.nests, self._ending, strict=True), 1):
            branches = [(before[0] + k.floor, (before, k)) for k in kernels if (before := best[k.start])]
            best.append(self.strategy.cheapest(branches, close, self.tallies[nest.name], ceiling - self.floor(end)))
        return best[-1]

    def _planned(self, kernel: Candidate, choices: Sequence[NestChoice], cycles: float) -> Planned:
        end, first, chosen = kernel.start + len(kernel.seats), kernel.seats[0], choices[0]
        nests, grid = tuple(self.nests[kernel.start : end]), tuple(zip(first.bound, first.sizes, strict=True))
        assert chosen.blocking
        blocks = (
            nests[0].price.box(first).tasks
            if first.threads
            else tiles_of(nests[0].stage, _tiling(chosen), chosen.blocking)
        )
        scratch = frozenset(nest.name for nest in nests if self._is_scratch(nest, end))
        floor = sum(nest.price.arithmetic for nest in nests) / self.machine.units
        bounds = tuple(seat.bound for seat in kernel.seats)
        return Planned(KernelChoice(grid, tuple(choices)), nests, bounds, scratch, blocks, cycles, floor)

    def _at_its_best(self, kernel: Candidate) -> Planned:
        parts = [(nest, nest.price.part(seat, self.strategy)) for nest, seat in self._members(kernel)]
        choices = [choice_of(nest, part.leaf) for nest, part in parts]
        return self._planned(kernel, choices, kernel.fixed + sum(part.cycles for _, part in parts))

    def searched(self) -> list[Planned]:
        found = self.counted().cheapest()
        assert found is not None
        return [self._at_its_best(kernel) for kernel in found[1]]

    def as_one_kernel(self) -> list[Planned]:
        """All the nests under each grid that they can share, the cheapest first."""
        kernels = (self._at_its_best(kernel) for kernel in self._legal(0) if len(kernel.seats) == len(self.nests))
        return sorted(kernels, key=lambda kernel: kernel.cycles)

    def bounds_under(self, grid: Sequence[tuple[int, int]]) -> list[Bound]:
        """Of every nest, or else `Refuted`."""
        return bounds_under(self.nests, grid, self.effects)

    def _checked(self, nest: Priced[Price], chosen: NestChoice) -> Leaf:
        stage, tiling, blocking = nest.stage, _tiling(chosen), chosen.blocking
        if blocking is None:
            raise Refuted(f"{nest.name} needs `threads`")
        problem = tiling_problem(stage, tiling) or gpu_legality.blocking_problem(
            stage, tiling, blocking, self.machine.gpu
        )
        if not problem and (unit := staging.instruction_of(blocking)) and unit.rounds and not self.model.tf32:
            problem = f"{unit.name} needs precision.compute=tf32"
        if not problem and not self.model.reorder and (problem := gpu_legality.order_problem(stage, tiling, blocking)):
            problem = f"numerics.reorder is false, and {problem}"
        if problem := problem or refusal(leaf_of(stage, tiling, blocking), self.machine):
            raise Refuted(f"{nest.name}: {problem}")
        return leaf_of(stage, tiling, blocking)

    def as_chosen(self, choice: KernelChoice) -> Planned:
        """All the nests as this one kernel, or else `Refuted`."""
        bounds = self.bounds_under(choice.grid)
        families = [family_of(self._checked(*pair)) for pair in zip(self.nests, choice.nests, strict=True)]
        if len(threads := {family.threads for family in families}) > 1:
            raise Refuted(f"the nests of {self.nests[0].name}'s kernel have {sorted(threads)} threads, and must agree")
        sizes = tuple(size for _, size in choice.grid)
        kernel = self._candidate(0, bounds, sizes, families[0].threads * bool(sizes or families[1:]))
        cycles = 0.0
        for (nest, seat), family in zip(self._members(kernel), families, strict=True):
            if not nest.price.fitting(family, seat):
                needed, most = seat.scratch_bytes + family.leaves[0].shared_bytes, self.machine.gpu.shared_bytes
                raise Refuted(
                    f"{nest.name} needs {needed} bytes of shared memory with the scratch, and a block has {most}"
                )
            cycles += nest.price.cycles(family, family.leaves[0], seat)
        return self._planned(kernel, choice.nests, kernel.fixed + cycles)


def _tiling(chosen: NestChoice) -> Tiling:
    return Tiling(chosen.form.across, chosen.vectors, chosen.form.down, chosen.rows, unroll=chosen.unroll)


def choice_of(nest: Priced[Price], leaf: Leaf) -> NestChoice:
    unroll = UNROLL if nest.stage.reduce and not nest.stage.scatters and not leaf.blocking.depth else 1
    return NestChoice(nest.name, nest.form, leaf.rows, leaf.vectors, True, unroll, False, False, leaf.blocking)


def other_blockings(kernel: Planned, number: int) -> tuple[Iterator[NestChoice], Iterator[NestChoice]]:
    """For measured search, the cheapest first: a nest's tile staged in other ways, and the best of each other tile."""
    nest: Priced[Price] = kernel.nests[number]
    chosen, sizes = kernel.choice.nests[number], tuple(size for _, size in kernel.choice.grid)
    assert chosen.blocking
    seat = Seat(kernel.bounds[number], sizes, staging.block_threads(chosen.blocking) * bool(sizes or kernel.nests[1:]))
    staged, tiled = list[tuple[float, NestChoice]](), list[tuple[float, NestChoice]]()
    for family in nest.price.families(seat):
        priced = [(nest.price.cycles(family, leaf, seat), choice_of(nest, leaf)) for leaf in family.leaves]
        if any(choice == chosen for _, choice in priced):
            staged = [pair for pair in priced if pair[1] != chosen]
        else:
            tiled.append(min(priced, key=itemgetter(0)))
    return map(itemgetter(1), sorted(staged, key=itemgetter(0))), map(itemgetter(1), sorted(tiled, key=itemgetter(0)))
