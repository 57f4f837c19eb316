"""The third fusion rule: consecutive stages share outer axes, with their intermediates in scratch.

One pass over the stages keeps the cheapest way to have reached each grid, and so finds where kernels
should end and how their work should be shared among threads.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from math import gcd, prod

from ocannlc.formats.affine import Load
from ocannlc.formats.frozen import frozen
from ocannlc.formats.index import names_in
from ocannlc.formats.legality import MAX_TASKS
from ocannlc.formats.program import Types
from ocannlc.formats.records import Ref
from ocannlc.formats.scheduled import Kernel, Nest, Storage, Tiling, followed_axes
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import L2_BYTES_PER_CYCLE, Model
from ocannlc.passes.schedule.packing import Arranged
from ocannlc.passes.schedule.tiles import best_tiling

Grid = tuple[tuple[int, int], ...]
Bound = tuple[int, ...]

_TASK_CYCLES = 150
# The share of a fetch that arithmetic does not hide, in a nest that has plenty of it.
_EXPOSED = 0.3
# Each separate run of memory starts with a miss that no prefetcher has foreseen.
_PIECE_CYCLES = 30
# The share of a fetch that is saved when the previous task has left the data in the cache.
_KEPT = 0.9


@frozen
class _Part:
    """One task's share of a stage. Each read has its bytes, and the tasks in a row that share them."""

    cycles: float
    tiling: Tiling
    reads: tuple[tuple[int, int], ...]
    written: int
    pieces: int


@dataclass(frozen=True, slots=True)
class _Open:
    """A kernel that may still grow, and all that comes before it."""

    before: "_Open | None"
    grid: Grid
    members: dict[Ref, tuple[Arranged, Bound, _Part]] = field(default_factory=dict)
    # For each task: cycles, bytes touched, and the cycles saved if what tasks share stays in the cache.
    work: float = _TASK_CYCLES
    footprint: int = 0
    saving: float = 0.0
    seen: frozenset[Ref] = frozenset()
    total: float = 0.0


def _granules(nest: Arranged) -> list[int]:
    """For each axis, what a tile must be a multiple of to keep vectors and panels whole, or 0 to stay whole."""
    shape, way, layout = nest.stage.shape, nest.way, nest.layout
    granules = [int(axis > 0 or not nest.stage.scatters) for axis in range(len(shape))]
    across = [int(name[1:]) for name in way.across if name[0] == "i"]
    down, height = [int(name[1:]) for name in way.down], way.lanes if way.transposes else way.height
    for run, width in ((across, way.width or way.lanes), (layout.across, layout.width), (down, height)):
        if run and width:
            step = width // gcd(width, prod(shape[axis] for axis in run[1:]))
            granules[run[0]] *= step // gcd(step, granules[run[0]])
            for axis in run[1:]:
                granules[axis] = 0
    return granules


def _tiles(extent: int, granule: int, threads: int) -> list[int]:
    counts = {threads << shift for shift in range(7)} | {2, 4, extent}
    found = {-(-extent // (count * granule)) * granule for count in counts} if granule else set()
    return sorted((tile for tile in found if tile < extent), reverse=True)


def _grids(nest: Arranged, threads: int) -> Iterator[dict[int, int]]:
    """Tiles by axis: none, one axis, or leading axes taken singly; for a product, also by panels."""
    shape, granules = nest.stage.shape, _granules(nest)
    across = [int(name[1:]) for name in nest.way.across if name[0] == "i"]
    columns = [{axis: tile} for axis in across[:1] for tile in _tiles(shape[axis], granules[axis], threads)]
    yield {}
    yield from columns
    leading: dict[int, int] = {}
    for axis in (axis for axis in range(len(shape)) if axis not in across and shape[axis] > 1 and granules[axis]):
        for tile in _tiles(shape[axis], granules[axis], threads):
            yield leading | {axis: tile}
            if leading and shape[axis] >= threads * tile:
                yield {axis: tile}
            if nest.way.term.loads[2] and nest.way.down and (tile == 1 or tile >= 32):
                yield from (column | leading | {axis: tile} for column in columns)
        if granules[axis] == 1:
            leading[axis] = 1


class _Grouper:
    def __init__(self, flow: Flow, types: Types, model: Model, nests: Sequence[Arranged]) -> None:
        self.flow, self.types, self.model = flow, types, model
        self.targets = {update.tensor: update.weight for update in flow.updates}
        self.results = flow.results()
        names, readers = {nest.stage.name for nest in nests}, flow.readers()
        # For each stage that could live in scratch, the reader after which nothing needs it.
        self.last_reader = {name: readers[name][-1] for name in names - self.results if names.issuperset(readers[name])}
        self.parts: dict[tuple[int, Grid, Bound], _Part] = {}

    def read(self, load: Load, extents: Mapping[str, int], grid: Grid, bound: Bound) -> tuple[int, int]:
        """The bytes that one task reads, and how many tasks in a row read the same."""
        used, kind = names_in(load.index), self.types[load.tensor]
        if any(name[0] == "p" for name in used):
            return min(prod(extents.values()), kind.cells) * kind.dtype.size, 1
        tiled = [(f"i{axis}" in used, extent, tile) for axis, (extent, tile) in zip(bound, grid, strict=True)]
        # Windows overlap, so they read far fewer cells than they have points, though more than their share.
        share = min(1.5 * prod(tile / extent for moves, extent, tile in tiled if moves), 1)
        cells = min(prod(extents[name] for name in used), int(share * kind.cells))
        still = takewhile(lambda axis: not axis[0], reversed(tiled))
        return cells * kind.dtype.size, prod(-(-extent // tile) for _, extent, tile in still)

    def part(self, nest: Arranged, loads: list[Load], grid: Grid, bound: Bound) -> _Part:
        if (key := (nest.signature, grid, bound)) not in self.parts:
            stage = nest.stage
            extents = stage.extents | {f"i{axis}": tile for axis, (_, tile) in zip(bound, grid, strict=True)}
            sizes = [extents[f"i{axis}"] for axis in nest.layout.axes]
            innermost_cut = max((n for n, axis in enumerate(nest.layout.axes) if axis in bound), default=0)
            self.parts[key] = _Part(
                *best_tiling(stage, nest.way, extents, self.model),
                reads=tuple(self.read(load, extents, grid, bound) for load in loads),
                written=prod(sizes) * stage.dtype.size,
                pieces=1 if nest.layout.width else prod(sizes[:innermost_cut]),
            )
        return self.parts[key]

    def bind(self, kernel: _Open, nest: Arranged, loads: list[Load], granules: list[int]) -> Bound | None:
        """The stage's axes that follow the grid, if each task then reads only what it has computed."""
        stage, members = nest.stage, kernel.members
        found = {followed_axes(load, members[load.tensor][1]) for load in loads if load.tensor in members}
        if (weight := self.targets.get(stage.name)) is not None:
            if not self.flow.checks.isdisjoint(members):
                return None
            for reader, theirs, _ in members.values():
                for load in (load for load in reader.stage.loads if load.tensor == weight):
                    dimensions = {index.sole_axis(): n for n, index in enumerate(load.index)}
                    named = {axis.name: n for axis, n in dimensions.items() if axis}
                    found.add(tuple(named.get(f"i{axis}", -1) for axis in theirs))
        if not found:
            chosen: list[int] = []
            for extent, _ in kernel.grid:
                chosen.append(next((n for n, e in enumerate(stage.shape) if e == extent and n not in chosen), -1))
            found.add(tuple(chosen))
        bound = found.pop()
        if found or bound is None or -1 in bound or len(set(bound)) < len(bound):
            return None
        for axis, (extent, tile) in zip(bound, kernel.grid, strict=True):
            if stage.shape[axis] != extent or not granules[axis] or tile % granules[axis]:
                return None
        return bound

    def near(self, size: int) -> float:
        """Cycles to write or read a task's own intermediate."""
        cpu = self.model.cpu
        if size > cpu.l2_bytes // 2:
            return size / self.model.tuning.far_bytes_per_cycle
        return size / L2_BYTES_PER_CYCLE * (0.1 if size <= cpu.l1_bytes // 2 else 0.5 + size / cpu.l2_bytes)

    def far(self, nest: Arranged, size: int, pieces: int = 1) -> float:
        """Cycles to write or read what other kernels see."""
        cycles = size / self.model.tuning.far_bytes_per_cycle + pieces * _PIECE_CYCLES
        return cycles * (_EXPOSED if nest.way.term.loads[2] else 1)

    def extended(self, kernel: _Open, nest: Arranged, loads: list[Load], bound: Bound) -> _Open:
        model, name, part = self.model, nest.stage.name, self.part(nest, loads, kernel.grid, bound)
        tasks = prod(-(-extent // tile) for extent, tile in kernel.grid)
        whole = prod(extent / tile for extent, tile in kernel.grid)
        turns = max(1, whole / model.threads, -(-tasks // model.threads) - (tasks - whole))
        work, saving = kernel.work + part.cycles + self.far(nest, part.written, part.pieces), kernel.saving
        footprint, seen = kernel.footprint + part.written, {*kernel.seen, name}
        for load, (size, sharing) in zip(loads, part.reads, strict=True):
            if load.tensor in seen:
                work += self.near(size)
            else:
                work += self.far(nest, size)
                saving += self.far(nest, size) * (1 - 1 / min(sharing, turns)) * _KEPT
                footprint += size
                seen.add(load.tensor)
        for source in dict.fromkeys(load.tensor for load in loads):
            if source in kernel.members and self.last_reader.get(source) == name:
                producer, _, made = kernel.members[source]
                work -= max(self.far(producer, made.written, made.pieces) - self.near(made.written), 0)
        each = work - saving * min(max(2 - 2 * footprint / model.cpu.l2_bytes, 0), 1)
        parallel = tasks > 1 and model.threads > 1
        total = each * (turns + model.tuning.straggle * parallel) + model.tuning.launch_cycles * parallel
        total += kernel.before.total if kernel.before else 0
        members = kernel.members | {name: (nest, bound, part)}
        model.tally.scored += 1
        return _Open(kernel.before, kernel.grid, members, work, footprint, saving, frozenset(seen), total)

    def cheapest(self, nests: Sequence[Arranged]) -> _Open | None:
        best: _Open | None = None
        growing: list[_Open] = []
        tally = self.model.tally
        for nest in nests:
            loads, granules = nest.stage.loads, _granules(nest)
            options = [(kernel, self.bind(kernel, nest, loads, granules)) for kernel in growing]
            for tiles in _grids(nest, self.model.threads) if nest.stage.type.cells else [{}]:
                grid = tuple((nest.stage.shape[axis], tile) for axis, tile in tiles.items())
                if prod(-(-extent // tile) for extent, tile in grid) <= MAX_TASKS:
                    options.append((_Open(best, grid), tuple(tiles)))
            reached: dict[tuple[Grid, Bound], _Open] = {}
            for kernel, bound in options:
                if bound is None:
                    tally.refuted += 1
                    continue
                grown = self.extended(kernel, nest, loads, bound)
                rival = reached.get(key := (kernel.grid, bound))
                tally.fathomed += rival is not None
                if rival is None or grown.total < rival.total:
                    reached[key] = grown
            tally.expanded += 1
            best = min(reached.values(), key=lambda kernel: kernel.total)
            growing = [kernel for kernel in reached.values() if len(kernel.members) < self.model.tuning.most_nests]
        return best

    def kernel(self, found: _Open, name: str, setup: bool) -> Kernel:
        nests = []
        for tensor, (nest, bound, part) in found.members.items():
            storage = Storage("constant" if setup else "arena", nest.layout)
            if tensor in self.flow.outputs or tensor in self.targets:
                storage = Storage("output" if tensor in self.flow.outputs else "weight", nest.layout)
            elif self.last_reader.get(tensor) in found.members:
                storage = Storage("scratch", nest.layout)
            # The part is shared by equal stages, so the name in its tiling may be another's.
            prefetch = nest.way.prefetch if part.tiling.prefetch and nest.way.prefetch not in found.members else None
            tiling = replace(part.tiling, prefetch=prefetch)
            nests.append(Nest(nest.stage, bound, tiling, storage, self.flow.inlined.get(tensor, ())))
        return Kernel(name, found.grid, tuple(nests), setup)


def group_into_kernels(flow: Flow, nests: Sequence[Arranged], model: Model) -> tuple[tuple[Kernel, ...], float]:
    """The setup kernels and then those of a call, and a call's estimated cycles."""
    constants, types = flow.constants(), flow.types()
    kernels: list[Kernel] = []
    for setup in (True, False):
        chosen = [nest for nest in nests if (nest.stage.name in constants) == setup]
        grouper = _Grouper(flow, types, model, chosen)
        chain = [grouper.cheapest(chosen)]
        cycles = chain[0].total if chain[0] else 0.0
        while chain[-1]:
            chain.append(chain[-1].before)
        for found in filter(None, reversed(chain)):
            kernels.append(grouper.kernel(found, f"k{len(kernels)}_{list(found.members)[-1]}", setup))
    return tuple(kernels), cycles
