"""The middle of the tree: where kernels end, and how each is cut into tasks.

The cheapest way to run the first n nests is the cheapest of each open kernel that reaches n, after the cheapest way to
reach its start. A kernel is priced only as far as its floor leaves it a chance.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import inf
from typing import Any

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.results.choices import KernelChoice, NestChoice
from ocannlc.passes.schedule.cpu.grids import Bound
from ocannlc.passes.schedule.cpu.pricing import Arranged, Part, Priced
from ocannlc.passes.schedule.cpu.tiles import Tile
from ocannlc.passes.schedule.search.branch_and_bound import Found, Refuted, Strategy, Tally
from ocannlc.passes.schedule.search.model import Model
from ocannlc.passes.schedule.search.sharing import Effects, bounds_under, shared_axes, uneven_cut

_TASK_CYCLES = 150
# The share of a fetch that is saved when the previous task has left the data in the cache.
_KEPT = 0.9


@frozen
class Planned:
    """A kernel. `floor` is its arithmetic alone, spread evenly over the threads."""

    choice: KernelChoice
    nests: tuple[Priced[Any], ...]
    bounds: tuple[Bound, ...]
    scratch: frozenset[Ref]
    tasks: int
    cycles: float
    floor: float


def last_readers(nests: Sequence[Priced[Any]], kept: frozenset[Ref]) -> dict[Ref, int]:
    """For each stage that could live in scratch, the reader after which nothing needs it."""
    made = {nest.name for nest in nests} - kept
    return {tensor: number for number, nest in enumerate(nests) for tensor in nest.reads if tensor in made}


class _Open:
    """A kernel with its start and its grid, priced up to the nest before `done`."""

    def __init__(self, owner: "Grouping", start: int, bounds: Sequence[Bound], sizes: Shape) -> None:
        self.owner, self.start, self.bounds, self.sizes = owner, start, bounds, sizes
        self.done, self.reach = start, start + len(bounds)
        model, shape = owner.model, owner.nests[start].stage.shape
        tasks, whole = 1, 1.0
        for axis, size in zip(bounds[0], sizes, strict=True):
            tasks, whole = tasks * -(-shape[axis] // size), whole * shape[axis] / size
        self.tasks, parallel = tasks, tasks > 1 and model.threads > 1
        self.turns = max(1, whole / model.threads, -(-tasks // model.threads) - (tasks - whole))
        # Kernel cycles for each cycle of a task, and for each cycle of a whole nest.
        self.weight = self.turns + model.machine.straggle * parallel
        self.share = self.weight / whole
        self.launch = model.machine.launch_cycles * parallel
        self.settled = self.launch + self.weight * _TASK_CYCLES
        # For each task: cycles, bytes touched, and the cycles saved if what tasks share stays in the cache.
        self.work, self.footprint, self.saving = float(_TASK_CYCLES), 0.0, 0.0
        self.parts: list[Part] = []
        self.seen: set[Ref] = set()
        # What each intermediate adds to the kernel's cycles, unless its last reader joins.
        self.exposed: dict[Ref, float] = {}

    def take(self, part: Part) -> None:
        owner, nest, write = self.owner, self.owner.nests[self.done], part.write
        model, name = owner.model, nest.name
        for tensor, read in zip(nest.reads, part.reads, strict=True):
            if tensor in self.seen:
                self.work += read.near
                if owner.last_reader.get(tensor) == self.done:
                    self.exposed.pop(tensor, None)
            else:
                self.work += read.far
                self.saving += read.far * (1 - 1 / min(read.sharing, self.turns)) * _KEPT
                self.footprint += read.size
                self.seen.add(tensor)
        self.work += part.cycles + write.far
        held = 0 if name in owner.effects.results else model.byte_price * nest.stage.type.bytes
        if name in owner.last_reader:
            self.work -= (spared := max(write.far - write.near, 0))
            in_scratch = min(model.byte_price * write.size * model.threads, held)
            held, self.exposed[name] = in_scratch, spared * self.weight + held - in_scratch
        self.launch += held
        self.footprint += write.size
        self.seen.add(name)
        self.parts.append(part)
        self.done += 1
        cached = min(max(2 - 2 * self.footprint / model.cpu.l2_bytes, 0), 1)
        self.settled = self.launch + self.weight * (self.work - self.saving * cached)

    def cycles(self, end: int) -> float:
        owner = self.owner
        while self.done < end:
            nest = owner.nests[self.done]
            self.take(part := nest.price.part(self.bounds[self.done - self.start], self.sizes, owner.strategy))
            owner.tallies[nest.name].add(part.tally)
        return self.settled + sum(self.exposed.values())

    def _choice(self, number: int) -> NestChoice:
        nest, tile = self.owner.nests[self.start + number], self.parts[number].tile
        tiling, box = nest.price.tiles.tiling(tile), nest.price.tiles.box(self.bounds[number], self.sizes)
        made_here = any(other.name == nest.panelled for other in self.owner.nests[self.start : self.start + number])
        prefetch = bool(nest.panelled) and not made_here and not (tile.rows_outside and box.rows > tile.rows)
        rest = tile.rows_outside, tiling.unroll, tiling.rolled, prefetch
        return NestChoice(nest.name, nest.form, tile.rows, tile.vectors, *rest)

    def planned(self, end: int, cycles: float, choice: KernelChoice | None = None) -> Planned:
        owner, count = self.owner, end - self.start
        nests, grid = tuple(owner.nests[self.start : end]), tuple(zip(self.bounds[0], self.sizes, strict=True))
        choice = choice or KernelChoice(grid, tuple(map(self._choice, range(count))))
        scratch = frozenset(nest.name for nest in nests if owner.last_reader.get(nest.name, end) < end)
        floor = sum(nest.price.tiles.floor for nest in nests) / owner.model.threads
        return Planned(choice, nests, tuple(self.bounds[:count]), scratch, self.tasks, cycles, floor)


class Grouping:
    """The tree over consecutive nests. `kept` are those that something beyond them reads."""

    def __init__(
        self,
        nests: Sequence[Arranged],
        kept: frozenset[Ref],
        effects: Effects,
        model: Model,
        strategy: Strategy,
        tallies: Mapping[Ref, Tally],
    ) -> None:
        self.nests, self.effects, self.model, self.strategy, self.tallies = nests, effects, model, strategy, tallies
        self.last_reader = last_readers(nests, kept)
        self._rest = self._floors_to(0, len(nests))

    def _floors_to(self, start: int, end: int) -> list[float]:
        """From each of these nests to their end: cycles on one thread, with the bytes that must enter and leave."""
        floors, seen = [], set[Ref]()
        for nest in self.nests[start:end]:
            reads, write = nest.price.compulsory
            floors.append(nest.price.tiles.floor + write * (self.last_reader.get(nest.name, end) >= end))
            for tensor, read in zip(nest.reads, reads, strict=True):
                floors[-1] += read * (tensor not in seen)
                seen.add(tensor)
            seen.add(nest.name)
        return [*accumulate(reversed(floors), initial=0.0)][::-1]

    def floor(self, start: int = 0) -> float:
        """Of the nests from this one on: on one thread, or else on all of them after at least one launch."""
        serial = self._rest[start]
        return min(serial, serial / self.model.threads + self.model.machine.launch_cycles * (start == 0))

    def _legal(self, start: int) -> Iterator[tuple[list[Bound], Shape]]:
        """Each grid of the nest at `start`, with the bound axes of as many nests as can share it."""
        nests, tally = self.nests[start : start + self.strategy.longest_kernel], self.tallies[self.nests[start].name]
        for axes, grids in nests[0].price.grids.items():
            bounds, reason = shared_axes(nests, axes, self.effects)
            tally.refuted += reason is not None
            for sizes in grids:
                count = 1
                while count < len(bounds) and uneven_cut(nests[count], bounds[count], sizes) is None:
                    count += 1
                tally.refuted += count < len(bounds)
                yield bounds[:count], sizes

    def counted(self) -> "Grouping":
        """Settles what is legal, and adds the leaves to the tallies, whether or not any is ever scored."""
        self._starts = [list(self._legal(start)) for start in range(len(self.nests))]
        for start, grids in enumerate(self._starts):
            for bounds, sizes in grids:
                for nest, bound in zip(self.nests[start:], bounds, strict=False):
                    self.tallies[nest.name].leaves += nest.price.leaves(bound, sizes)
        return self

    def cheapest(self, ceiling: float = inf) -> Found[list[tuple[_Open, int, float]]] | None:
        """The kernels, each with its end and its cycles."""
        best: list[Found[tuple[_Open, int, float] | None] | None] = [(0.0, None)]
        opened: list[tuple[float, _Open]] = []
        for end, nest in enumerate(self.nests, 1):
            opened = [pair for pair in opened if pair[1].reach >= end]
            if before := best[-1]:
                opened += [(before[0], _Open(self, end - 1, *grid)) for grid in self._starts[end - 1]]

            def close(pair: tuple[float, _Open], ceiling: float, end: int = end) -> Found[tuple[_Open, int, float]]:
                cycles = pair[1].cycles(end)
                return pair[0] + cycles, (pair[1], end, cycles)

            rest = {start: self._floors_to(start, end) for start in {kernel.start for _, kernel in opened}}
            floors = (cycles + k.settled + k.share * rest[k.start][k.done - k.start] for cycles, k in opened)
            branches = list(zip(floors, opened, strict=True))
            best.append(self.strategy.cheapest(branches, close, self.tallies[nest.name], ceiling - self.floor(end)))
        if (found := best[-1]) is None:
            return None
        kernels, last = [], found[1]
        while last:
            kernels.append(last)
            last = (best[last[0].start] or (0, None))[1]
        return found[0], kernels[::-1]

    def searched(self) -> list[Planned]:
        found = self.counted().cheapest()
        assert found is not None
        return [kernel.planned(end, cycles) for kernel, end, cycles in found[1]]

    def as_one_kernel(self) -> list[Planned]:
        """All the nests under each grid that they can share, the cheapest first."""
        end = len(self.nests)
        kernels = (_Open(self, 0, bounds, sizes) for bounds, sizes in self._legal(0) if len(bounds) == end)
        return sorted((k.planned(end, k.cycles(end)) for k in kernels), key=lambda kernel: kernel.cycles)

    def bounds_under(self, grid: Sequence[tuple[int, int]]) -> list[Bound]:
        """Of every nest, or else `Refuted`."""
        return bounds_under(self.nests, grid, self.effects)

    def as_chosen(self, choice: KernelChoice) -> Planned:
        """All the nests as this one kernel, or else `Refuted`."""
        sizes = tuple(size for _, size in choice.grid)
        kernel = _Open(self, 0, self.bounds_under(choice.grid), sizes)
        for nest, bound, chosen in zip(self.nests, kernel.bounds, choice.nests, strict=True):
            tile = Tile(chosen.rows, chosen.vectors, chosen.rows_outside)
            if reason := nest.price.tiles.refusal(tile):
                raise Refuted(f"{nest.name} cannot have a tile of {tile.rows} rows by {tile.vectors} vectors: {reason}")
            kernel.take(nest.price.part_with(tile, bound, sizes, Tally()))
        return kernel.planned(len(self.nests), kernel.cycles(len(self.nests)), choice)
