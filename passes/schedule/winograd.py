"""Winograd's convolution: both operands are transformed tile by tile, multiplied point by point, and gathered back.

Each transform is a stage for one window. Its cells along the points' axis are different expressions of the same loads,
so a register tile that spans that axis computes them together. Nothing later knows that there was a convolution.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from ocannlc.formats.affine import Load, Stage
from ocannlc.formats.body import BodyBuilder
from ocannlc.formats.description import Machine
from ocannlc.formats.frozen import frozen
from ocannlc.formats.index import ZERO, Index, axes, axis
from ocannlc.formats.program import MAX_RANK
from ocannlc.formats.records import Ref
from ocannlc.formats.reductions import MAX_CHAIN, Sum, add_reduction
from ocannlc.formats.stages import Stages
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.pricing import EXPOSED
from ocannlc.passes.schedule.toom_cook import SIZES, Matrix, matrices, rows_times
from ocannlc.passes.schedule.windows import Correlation, correlation_in

# Larger tiles lose too many digits. So do long sums of the largest transform's products.
_LONGEST_TILE = 4
_CHAIN_AT_MOST_POINTS = 256
# What each of its points adds to the one cycle that a transform takes to write a vector.
_POINT_CYCLES = 0.35
_KERNELS = 4
# Under two, because a kernel often keeps a transformed tile in the cache.
_ROUND_TRIP = 1.25
# A register tile that is one vector wide loads something for every multiplication.
_ONE_VECTOR = 1.7
# It costs accuracy and memory, so it must be clearly quicker.
_MARGIN = 0.85

At = dict[str, Index]
Read = Callable[[BodyBuilder, At], int]


@frozen
class _Cut:
    """A window in tiles of `cells`, or in blocks of `taps`, with `count` of them."""

    cell: str
    tap: str
    cells: int
    taps: int
    count: int
    # A kernel's gradient has few cells and many taps. Its blocks are added up while they are still transformed.
    by_taps: bool

    @property
    def points(self) -> int:
        return self.cells + self.taps - 1

    @property
    def step(self) -> int:
        return self.taps if self.by_taps else self.cells

    @property
    def tile(self) -> str:
        return self.tap if self.by_taps else self.cell

    @property
    def point(self) -> str:
        return f"{self.cell}'"


def _cuts(cell: str, tap: str, extents: Mapping[str, int]) -> Iterator[_Cut]:
    cells, taps = extents[cell], extents[tap]
    for step in (size + 1 - min(cells, taps) for size in SIZES):
        if 1 < step <= _LONGEST_TILE:
            shape = (cells, step) if taps > cells else (step, taps)
            yield _Cut(cell, tap, *shape, -(-max(cells, taps) // step), taps > cells)


class _Axes:
    """A correlation's axes that no window uses, in the order of their tensors. The last of each runs along the lanes."""

    def __init__(self, found: Correlation) -> None:
        def plain(load: Load) -> list[str]:
            names = (
                name for index in load.index for name in sorted(index.names(), key=lambda n: -(index.stride(n) or 0))
            )
            return [n for n in dict.fromkeys(names) if n not in found.windows and n not in found.windows.values()]

        self.signal, kernel = plain(found.signal), plain(found.kernel)
        self.own = [name for name in kernel if name[0] == "i" and name not in self.signal]
        self.kernel = [*(name for name in kernel if name not in self.own), *self.own]
        self.reduced = [name for name in dict.fromkeys(self.signal + kernel) if name[0] == "k"]
        shared = [name for name in self.signal if name[0] == "i" and name in kernel]
        self.result = [*shared, *(name for name in self.signal if name[0] == "i" and name not in shared), *self.own]


def _cycles(found: Correlation, cuts: Sequence[_Cut], machine: Machine, is_fixed: bool) -> float:
    """An estimate, of the direct sum if there are no cuts."""
    plain, extents, lanes = _Axes(found), found.extents, machine.cpu.lanes(found.signal.dtype)
    moving = machine.cpu.vector_bytes / machine.far_bytes_per_cycle

    def vectors(names: Sequence[str]) -> int:
        return prod(extents[name] for name in names[:-1]) * -(-extents[names[-1]] // lanes)

    def transform(names: Sequence[str], before: Sequence[int], after: Sequence[int]) -> float:
        """The end that the product sees is written to memory, and read again."""
        sizes = (prod(after[: done + 1]) * prod(before[done + 1 :]) for done in range(len(cuts)))
        work = sum(size * (1 + _POINT_CYCLES * cut.points) for size, cut in zip(sizes, cuts, strict=True))
        return vectors(names) * (work + _ROUND_TRIP * moving * max(prod(before), prod(after)))

    cells, taps = ([extents[name] for name in names] for names in (found.windows, found.windows.values()))
    points, blocks, overhead = [prod(cells) * prod(taps)], taps, 0.0
    if cuts:
        points = [cut.count * cut.points for cut in cuts]
        blocks = [cut.points * (cut.count if cut.by_taps else 1) for cut in cuts]
        tiles = [cut.points * (1 if cut.by_taps else cut.count) for cut in cuts]
        overhead = transform(plain.signal, [sum(pair) for pair in zip(cells, taps, strict=True)], points)
        overhead += transform(plain.result, tiles, cells) + _KERNELS * machine.launch_cycles
        overhead += 0 if is_fixed else transform(plain.kernel, taps, blocks)
    terms = vectors(plain.result) * prod(extents[name] for name in plain.reduced) * prod(points)
    arithmetic = terms / machine.vector_ports * (_ONE_VECTOR if extents[plain.own[-1]] <= lanes else 1)
    hidden, exposed = sorted((arithmetic, vectors(plain.kernel) * prod(blocks) * moving))
    return overhead + exposed + EXPOSED * hidden


def _cheapest_cuts(found: Correlation, machine: Machine, is_fixed: bool) -> Sequence[_Cut]:
    plain = _Axes(found)
    if not (plain.own and plain.signal) or len(found.extents) + 2 * len(found.windows) >= MAX_RANK:
        return ()
    choices = product(*(_cuts(*window, found.extents) for window in found.windows.items()))
    cuts = min(choices, key=lambda cuts: _cycles(found, cuts, machine, is_fixed), default=())
    return cuts if _cycles(found, cuts, machine, is_fixed) < _MARGIN * _cycles(found, (), machine, is_fixed) else ()


class _Writer:
    def __init__(self, stages: Stages, name: Ref, found: Correlation, cuts: Sequence[_Cut]) -> None:
        self.stages, self.name, self.found, self.cuts, self.plain = stages, name, found, cuts, _Axes(found)
        self.matrices = [matrices(cut.cells, cut.taps, scale_taps=not cut.by_taps) for cut in cuts]
        self.laid_out: set[Ref] = set()

    def reader(self, tensor: Ref, names: Sequence[str]) -> Read:
        self.laid_out.add(tensor)
        return lambda body, at: self.stages.load(body, tensor, [at.get(name, ZERO) for name in names])

    def stored(self, suffix: str, extents: Mapping[str, int], read: Read) -> Read:
        extents = {name: extent for name, extent in extents.items() if extent > 1}
        body, shape = BodyBuilder(), tuple(extents.values())
        value = read(body, dict.fromkeys(self.all_names(), ZERO) | dict(zip(extents, axes("i", shape), strict=True)))
        return self.reader(self.stages.add(self.stages.fresh(f"{self.name}_{suffix}"), shape, body, value), [*extents])

    def all_names(self) -> list[str]:
        return [*self.found.extents, *(cut.point for cut in self.cuts)]

    def source(self, load: Load, lengths: Mapping[str, int]) -> Read:
        """Zero where a last tile reaches past these lengths."""
        shape = self.stages.types[load.tensor].shape

        def is_outside(name: str) -> bool:
            beyond = (index.substitute({name: axis(name, max(SIZES)) + lengths[name]}).bounds() for index in load.index)
            return any(high < 0 or low >= size for (low, high), size in zip(beyond, shape, strict=True))

        def read(body: BodyBuilder, at: At) -> int:
            value = self.stages.load(body, load.tensor, [index.substitute(at) for index in load.index])
            guards = [(at[name], length) for name, length in lengths.items() if not is_outside(name)]
            return body.guarded(guards, value, body.const(load.dtype, 0))

        return read

    def sized(self, names: Sequence[str], inner: Mapping[str, int]) -> dict[str, int]:
        """The plain axes, with these inside all but the last."""
        extents = self.found.extents
        return {**{name: extents[name] for name in names[:-1]}, **inner, names[-1]: extents[names[-1]]}

    def spread(self, suffix: str, load: Load, plain: Sequence[str], along: Sequence[str], which: int) -> Read:
        """An operand at every point, with the points outermost. `along` has its axis for each window."""
        extents, cuts, is_signal = self.found.extents, self.cuts, which == 0
        lengths = {n: extents[c.tap] + (extents[c.cell] - 1) * is_signal for n, c in zip(along, cuts, strict=True)}
        counts = [cut.count if is_signal or cut.by_taps else 1 for cut in cuts]
        widths = [len(each[which][0]) for each in self.matrices]
        parts = [{n: (count - 1) * c.step + w} for n, c, count, w in zip(along, cuts, counts, widths, strict=True)]
        read = self.source(load, lengths)
        for number, (name, cut) in enumerate(zip(along, cuts, strict=True)):
            parts[number] = {name: counts[number], cut.point: cut.points}
            layout = self.sized(plain, {name: size for part in parts for name, size in part.items()})
            leading = {cut.point: cut.points for cut in cuts} if number == len(cuts) - 1 else {}
            transform = _transform(read, self.matrices[number][which], cut.point, name, cut.step)
            read = self.stored(suffix, leading | layout, transform)
        return read

    def multiplied(self, signal: Read, kernel: Read) -> Read:
        cuts, extents = self.cuts, self.found.extents
        tiles = {cut.cell: cut.count for cut in cuts if not cut.by_taps and cut.count > 1}
        cells = {cut.point: cut.points for cut in cuts} | self.sized(self.plain.result, tiles)
        terms = {name: extents[name] for name in self.plain.reduced} | {c.tap: c.count for c in cuts if c.by_taps}

        def factors(body: BodyBuilder, cell: Sequence[Index], point: Sequence[Index]) -> tuple[int, ...]:
            at = dict(zip([*cells, *terms], [*cell, *point], strict=True))
            return signal(body, at | {cut.cell: at.get(cut.tile, ZERO) for cut in cuts}), kernel(body, at)

        chain = _CHAIN_AT_MOST_POINTS if any(cut.points == max(SIZES) for cut in cuts) else MAX_CHAIN
        total = Sum("sum", tuple(terms.values()), factors, along_memory=False, chain=chain)
        name = add_reduction(self.stages, self.stages.fresh(f"{self.name}_points"), tuple(cells.values()), total)
        return self.reader(name, [*cells])

    def gathered(self, read: Read) -> Read:
        counts = [1 if cut.by_taps else cut.count for cut in self.cuts]
        parts = [{cut.cell: count} for cut, count in zip(self.cuts, counts, strict=True)]
        for number, cut in enumerate(self.cuts):
            parts[number][cut.point] = cut.cells
            layout = self.sized(self.plain.result, {name: size for part in parts for name, size in part.items()})
            leading = {later.point: later.points for later in self.cuts[number + 1 :]}
            read = self.stored(
                "tiles", leading | layout, _transform(read, self.matrices[number][2], cut.point, cut.point, 0)
            )
        return read

    def write(self, stage: Stage) -> None:
        found, cuts = self.found, self.cuts
        signal = replace(
            found.signal, index=tuple(i.substitute({c.tap: ZERO for c in cuts}) for i in found.signal.index)
        )
        kernel = self.spread("kernel", found.kernel, self.plain.kernel, [cut.tap for cut in cuts], 1)
        spread = self.spread("signal", signal, self.plain.signal, [cut.cell for cut in cuts], 0)
        read, body = self.gathered(self.multiplied(spread, kernel)), BodyBuilder()
        at = {f"i{number}": index for number, index in enumerate(axes("i", stage.shape))}
        for cut in cuts:
            at |= {cut.cell: at[cut.cell] // cut.cells, cut.point: at[cut.cell] % cut.cells}
        self.stages.add(stage.name, stage.shape, body, read(body, at))


def _transform(read: Read, matrix: Matrix, point: str, along: str, step: int) -> Read:
    """The row `point` of a matrix, times a tile's values."""

    def transformed(body: BodyBuilder, at: At) -> int:
        values = [read(body, at | {along: at[along] * step + offset}) for offset in range(len(matrix[0]))]
        *rows, value = rows_times(body, matrix, values)
        for number in reversed(range(len(rows))):
            value = body.guarded([(at[point] - number, 1)], rows[number], value)
        return value

    return transformed


def with_winograd(flow: Flow, machine: Machine) -> Flow:
    """Wherever the estimate is clearly in its favour."""
    named, constants, readers = {stage.name: stage for stage in flow.stages}, flow.constants(), flow.readers()
    stages, laid_out = Stages(flow.types(), ()), set[Ref]()
    stages.fresh = flow.namer
    private = {name: stage for name, stage in named.items() if not stage.reduce or len(readers[name]) == 1}
    found = {stage.name: correlation_in(stage, private) for stage in flow.stages if stage.name not in constants}
    chunks = {
        load.tensor
        for name, each in found.items()
        if each and len(named[name].loads) == 1
        for load in named[name].loads
    }
    for stage in flow.stages:
        correlation = None if stage.name in chunks else found.get(stage.name)
        if correlation and (cuts := _cheapest_cuts(correlation, machine, correlation.kernel.tensor in constants)):
            (writer := _Writer(stages, stage.name, correlation, cuts)).write(stage)
            laid_out |= writer.laid_out
        else:
            stages.made.append(stage)
    return replace(flow, laid_out=flow.laid_out | laid_out).with_stages(stages.made) if laid_out else flow
