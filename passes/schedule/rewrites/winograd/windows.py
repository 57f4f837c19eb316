"""Finds the products in which taps slide over a signal one cell at a time: convolutions, and both their gradients."""

from collections.abc import Mapping
from itertools import permutations

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Load, Stage
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Axis, axis, extents_of, names_in
from ocannlc.formats.ir.indexing.symbolic import is_plural
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites.products import whole_product


@frozen
class Plain:
    """The axes that no window uses, in their tensors' order. The last of each tensor's runs along the lanes."""

    signal: list[AxisName]
    kernel: list[AxisName]
    result: list[AxisName]
    reduced: list[AxisName]
    # Those of the result that only the kernel has.
    own: list[AxisName]


@frozen
class Correlation:
    """The sum of `signal * kernel`. For each window, the signal is read at `cell + tap`, and the kernel at `tap`."""

    signal: Load
    kernel: Load
    extents: dict[AxisName, int]
    # Each cell's axis, and its tap's.
    windows: dict[AxisName, AxisName]
    plain: Plain


def _plain(signal: Load, kernel: Load, windows: Mapping[AxisName, AxisName]) -> Plain:
    def names(load: Load) -> list[AxisName]:
        atoms = (atom.name for index in load.index for atom in index.atoms() if isinstance(atom, Axis))
        return [name for name in dict.fromkeys(atoms) if name not in windows and name not in windows.values()]

    first, second = names(signal), names(kernel)
    own = [name for name in second if name.is_result and name not in first]
    cells = sorted((name for name in first if name.is_result), key=lambda name: name not in second)
    reduced = [name for name in dict.fromkeys(first + second) if name.is_reduced]
    return Plain(first, sorted(second, key=own.__contains__), cells + own, reduced, own)


def _sliding(signal: Load, kernel: Load, extents: dict[AxisName, int]) -> Correlation:
    windows, flips, of_kernel = {}, {}, names_in(kernel.index)
    for number, index in enumerate(signal.index):
        elsewhere = names_in(signal.index[:number] + signal.index[number + 1 :])
        match sorted(index.names()):
            case [cell, tap] if cell.is_result and tap.is_reduced and elsewhere.isdisjoint((cell, tap)):
                if index.stride(cell) == 1 and index.stride(tap) in (1, -1) and of_kernel & {cell, tap} == {tap}:
                    windows[cell] = tap
                    if index.stride(tap) == -1:
                        flips[tap] = extents[tap] - 1 - axis(tap, extents[tap])
    return Correlation(signal.at(flips), kernel.at(flips), extents, windows, _plain(signal, kernel, windows))


def correlation_in(stage: Stage, stages: Mapping[Ref, Stage]) -> Correlation | None:
    extents = {name: size for name, size in extents_of(RESULT, stage.shape).items() if is_plural(size)}
    if stage.dtype is not DType.F32 or not (product := whole_product(stage, stages)):
        return None
    factors, extents = product.factors, extents | product.reduced
    if names_in(factors[0].index + factors[1].index) != extents.keys():
        return None
    found = (_sliding(signal, kernel, extents) for signal, kernel in permutations(factors))
    return next((correlation for correlation in found if correlation.windows), None)


def correlations(flow: Flow) -> dict[Ref, Correlation]:
    """Those that a call computes. One in chunks goes by the stage that adds them up."""
    constants, readers = flow.constants(), flow.readers()
    visible = {stage.name: stage for stage in flow.stages if not stage.reduce or len(readers[stage.name]) == 1}
    varying = (stage for stage in flow.stages if stage.name not in constants)
    found = {stage.name: each for stage in varying if (each := correlation_in(stage, visible))}
    chunks = {stage.loads[0].tensor for stage in flow.stages if stage.name in found and len(stage.loads) == 1}
    return {name: each for name, each in found.items() if name not in chunks}
