"""Writes the stages that take a correlation's place.

Each transform is a stage for one window. Its cells along the points' axis are different expressions of the same loads,
so a register tile that spans that axis computes them together.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Load, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, axis, named
from ocannlc.formats.ir.indexing.symbolic import is_plural, surely, typical
from ocannlc.formats.ir.program import Types
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.reductions import MAX_CHAIN, Sum, add_reduction
from ocannlc.passes.common.stages import Stages
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.inlining import inline_views
from ocannlc.passes.schedule.rewrites.winograd.channels import with_signals_turned
from ocannlc.passes.schedule.rewrites.winograd.cuts import DIRECT, Cut, Cuts, cheapest, estimates, name_of
from ocannlc.passes.schedule.rewrites.winograd.matrices import SIZES, Matrix, matrices, rows_times
from ocannlc.passes.schedule.rewrites.winograd.windows import Correlation, correlations

# Gathering magnifies the rounding of a long sum, and most of all after the largest transforms.
_FEW_POINTS, _SHORT_CHAIN = 6**2, 128

Extents = Mapping[AxisName, int]
At = dict[AxisName, Index]
Read = Callable[[BodyBuilder, At], int]
"""Adds a value to a body, given the place along each of the correlation's axes."""


@frozen
class Tensor:
    """A stage, and which of the correlation's axes each of its own stands for."""

    name: Ref
    axes: tuple[AxisName, ...]


@frozen
class Convolution:
    """What its guard needs to know of a rewritten stage."""

    name: Ref
    found: Correlation
    cuts: Sequence[Cut]
    # The products at every point, and the cells that are gathered from those.
    points: Tensor
    tiles: Tensor
    # The entry's, as this rewrite left them. The search may inline any stage, and later rewrites change its axes.
    stages: Mapping[Ref, Stage]
    types: Types

    @property
    def bytes(self) -> int:
        return _transformed_bytes(self.found, self.cuts)


def _transformed_bytes(found: Correlation, cuts: Sequence[Cut]) -> int:
    """Those of the transformed signal and of its products."""
    others = (
        prod(typical(found.extents[name]) for name in names) for names in (found.plain.signal, found.plain.result)
    )
    return prod(cut.points * typical(cut.count) for cut in cuts) * sum(others) * found.signal.dtype.size


def _transformed(read: Read, matrix: Matrix, point: AxisName, along: AxisName, step: int) -> Read:
    """The row `point` of a matrix, times a tile's values."""

    def transformed(body: BodyBuilder, at: At) -> int:
        values = [read(body, at | {along: at[along] * step + offset}) for offset in range(len(matrix[0]))]
        *rows, value = rows_times(body, matrix, values)
        for number in reversed(range(len(rows))):
            value = body.guarded([(at[point] - number, 1)], rows[number], value)
        return value

    return transformed


class _Writer:
    def __init__(self, stages: Stages, stage: Stage, found: Correlation, cuts: Sequence[Cut]) -> None:
        self.stages, self.stage, self.found, self.cuts = stages, stage, found, cuts
        self.matrices = [matrices(cut.cells, cut.taps, scale_taps=not cut.by_taps) for cut in cuts]
        self.origin = dict.fromkeys([*found.extents, *(cut.point for cut in cuts)], ZERO)
        # The new stages that must be stored as they are, in order.
        self.laid_out: list[Tensor] = []

    def _reader(self, tensor: Ref, names: Sequence[AxisName]) -> Read:
        self.laid_out.append(Tensor(tensor, tuple(names)))
        return lambda body, at: self.stages.load(body, tensor, [at[name] for name in names])

    def _stored(self, suffix: str, extents: Extents, read: Read) -> Read:
        names, body = [name for name, extent in extents.items() if is_plural(extent)], BodyBuilder()
        shape = tuple(extents[name] for name in names)
        value = read(body, self.origin | dict(zip(names, axes(RESULT, shape), strict=True)))
        return self._reader(
            self.stages.add(self.stages.fresh(f"{self.stage.name}_{suffix}"), shape, body, value), names
        )

    def _around(self, plain: Sequence[AxisName], windows: Sequence[Extents]) -> dict[AxisName, int]:
        """The plain axes, with the windows' inside all but the last."""
        *outer, last = ((name, self.found.extents[name]) for name in plain)
        return dict([*outer, *(pair for window in windows for pair in window.items()), last])

    def _source(self, load: Load, lengths: Extents) -> Read:
        """Reads an operand, as zero where a last tile reaches past these lengths."""
        shape = self.stages.types[load.tensor].shape

        def is_outside(name: AxisName) -> bool:
            beyond = (index.substitute({name: axis(name, max(SIZES)) + lengths[name]}).bounds() for index in load.index)
            return any(surely(high, -1) or surely(size, low) for (low, high), size in zip(beyond, shape, strict=True))

        def read(body: BodyBuilder, at: At) -> int:
            value = self.stages.load(body, load.tensor, load.at(at).index)
            guards = [(at[name], length) for name, length in lengths.items() if not is_outside(name)]
            return body.guarded(guards, value, body.const(load.dtype, 0))

        return read

    def _spread(self, suffix: str, read: Read, plain: Sequence[AxisName], tiles: Extents, side: int) -> Read:
        """An operand at every point, with the points outermost. `tiles` has its axis and their count for each cut."""
        steps = list(zip(tiles.items(), self.cuts, (each[side] for each in self.matrices), strict=True))
        windows = [{name: (count - 1) * cut.step + len(matrix[0])} for (name, count), cut, matrix in steps]
        for number, ((name, count), cut, matrix) in enumerate(steps):
            windows[number] = {name: count, cut.point: cut.points}
            leading = {each.point: each.points for each in self.cuts if cut is self.cuts[-1]}
            transform = _transformed(read, matrix, cut.point, name, cut.step)
            read = self._stored(suffix, leading | self._around(plain, windows), transform)
        return read

    def _signal(self) -> Read:
        found, cuts, extents = self.found, self.cuts, self.found.extents
        lengths = {cut.cell: extents[cut.cell] + extents[cut.tap] - 1 for cut in cuts}
        read = self._source(found.signal.at({cut.tap: ZERO for cut in cuts}), lengths)
        return self._spread("signal", read, found.plain.signal, {cut.cell: cut.count for cut in cuts}, 0)

    def _kernel(self) -> Read:
        found, cuts = self.found, self.cuts
        read = self._source(found.kernel, {cut.tap: found.extents[cut.tap] for cut in cuts})
        return self._spread("kernel", read, found.plain.kernel, {cut.tap: cut.kernel_tiles for cut in cuts}, 1)

    def _multiplied(self, kernel: Read, signal: Read) -> Read:
        cuts, plain, points = self.cuts, self.found.plain, {cut.point: cut.points for cut in self.cuts}
        cells = points | self._around(
            plain.result, [{cut.cell: cut.count} for cut in cuts if is_plural(cut.result_tiles)]
        )
        terms = {name: self.found.extents[name] for name in plain.reduced}
        terms |= {cut.tap: cut.count for cut in cuts if cut.kernel_tiles > 1}

        def factors(body: BodyBuilder, cell: Sequence[Index], term: Sequence[Index]) -> tuple[int, ...]:
            at = self.origin | dict(zip([*cells, *terms], [*cell, *term], strict=True))
            return signal(body, at | {cut.cell: at[cut.tap] for cut in cuts if cut.by_taps}), kernel(body, at)

        chain = MAX_CHAIN if prod(points.values()) <= _FEW_POINTS else _SHORT_CHAIN
        total = Sum("sum", tuple(terms.values()), factors, along_memory=False, chain=chain)
        name = self.stages.fresh(f"{self.stage.name}_points")
        return self._reader(add_reduction(self.stages, name, tuple(cells.values()), total), [*cells])

    def _gathered(self, read: Read) -> Read:
        """Each points' axis becomes that of a tile's cells."""
        windows = [{cut.cell: cut.result_tiles} for cut in self.cuts]
        for number, cut in enumerate(self.cuts):
            windows[number][cut.point] = cut.cells
            leading = {later.point: later.points for later in self.cuts[number + 1 :]}
            transform = _transformed(read, self.matrices[number][2], cut.point, cut.point, 0)
            read = self._stored("tiles", leading | self._around(self.found.plain.result, windows), transform)
        return read

    def write(self, definitions: Mapping[Ref, Stage]) -> Convolution:
        """The kernel's stages come first, out of the signal's way."""
        stage, body = self.stage, BodyBuilder()
        products = self._multiplied(self._kernel(), self._signal())
        points = self.laid_out[-1]
        read, at = self._gathered(products), named(RESULT, axes(RESULT, stage.shape))
        for cut in self.cuts:
            at |= {cut.cell: at[cut.cell] // cut.cells, cut.point: at[cut.cell] % cut.cells}
        self.stages.add(stage.name, stage.shape, body, read(body, at))
        return Convolution(stage.name, self.found, self.cuts, points, self.laid_out[-1], definitions, self.stages.types)


def _chosen_cuts(flow: Flow, model: CpuModel, name: Ref, found: Correlation, *, is_fixed: bool) -> Cuts:
    cycles = estimates(found, model.machine, is_fixed)
    fitting = [cuts for cuts in cycles if not cuts or _transformed_bytes(found, cuts) <= model.most_winograd_bytes]
    favourite = cuts if (cuts := cheapest(cycles)) in fitting else DIRECT
    named = {name_of(cuts): cuts for cuts in fitting}
    problem = [(axis, typical(size)) for axis, size in found.extents.items()], found.windows, found.plain, is_fixed
    return named[flow.algorithms.choose(name, problem, {n: cycles[x] for n, x in named.items()}, name_of(favourite))]


def with_winograd(flow: Flow) -> Flow:
    """Rewrites each correlation for which Winograd's method is chosen."""
    model = flow.model
    if not (isinstance(model, CpuModel) and model.uses_winograd):
        return flow
    constants, found = flow.constants(), correlations(flow)
    stages, laid_out = Stages(flow.types(), flow.namer), set[Ref]()
    definitions, convolutions = dict[Ref, Stage](), list[Convolution]()
    for stage in flow.stages:
        correlation = found.get(stage.name)
        is_fixed = bool(correlation and correlation.kernel.tensor in constants)
        if correlation and (cuts := _chosen_cuts(flow, model, stage.name, correlation, is_fixed=is_fixed)):
            writer = _Writer(stages, stage, correlation, cuts)
            convolutions.append(writer.write(definitions))
            laid_out.update(tensor.name for tensor in writer.laid_out)
        else:
            stages.made.append(stage)
    if not convolutions:
        return flow
    definitions.update((stage.name, stage) for stage in stages.made)
    flow = replace(flow, laid_out=flow.laid_out | laid_out, convolutions=tuple(convolutions))
    return with_signals_turned(inline_views(flow.with_stages(stages.made)))
