"""Finds the products in which taps slide over a signal one cell at a time: convolutions, and both their gradients."""

from collections.abc import Mapping
from itertools import permutations

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Dot, Load, Reduce, Stage, indices
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Axis, Index, axis, extents_of, named, names_in
from ocannlc.formats.ir.indexing.symbolic import is_plural
from ocannlc.formats.ir.program import MAX_RANK
from ocannlc.formats.ir.refs import Ref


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


def _factors(stage: Stage, stages: Mapping[Ref, Stage], extents: dict[AxisName, int]) -> list[Load] | None:
    """The two loads of a plain sum of products, even one in chunks. Its reduced axes are added to `extents`."""
    *loads, total = stage.body
    if not (isinstance(total, Reduce | Dot) and total.reduction == "sum" and total.dtype is DType.F32):
        return None
    # The limit on axes keeps each stage of a long chain of sums from looking through all those before it.
    if indices(total) or not all(isinstance(load, Load) for load in loads) or len(extents) >= MAX_RANK:
        return None
    names = [REDUCED.axis(len(extents) + number) for number in range(len(total.extents))]
    extents.update(zip(names, total.extents, strict=True))
    factors = [load.at(named(REDUCED, map(axis, names, total.extents))) for load in stage.loads]
    if isinstance(total, Dot):
        return factors if len(factors) == 2 and not total.pairs else None
    (part,) = factors
    if (chunks := stages.get(part.tensor)) is None or not all(map(Index.is_within, part.index, chunks.shape)):
        return None
    inner = _factors(chunks, stages, extents)
    return inner and [load.at(named(RESULT, part.index)) for load in inner]


def _rejoined(loads: list[Load], extents: dict[AxisName, int]) -> list[Load]:
    """The loads, with two reduced axes merged wherever they count as one, as a chunk's number and its terms do."""
    for outer, inner in permutations(
        [name for name, extent in extents.items() if name.is_reduced and is_plural(extent)], 2
    ):
        steps = [(index.stride(outer), index.stride(inner)) for load in loads for index in load.index]
        if all(small is not None and large == small * extents[inner] for large, small in steps):
            extents[inner] *= extents.pop(outer)
            return _rejoined([x.at({outer: ZERO, inner: axis(inner, extents[inner])}) for x in loads], extents)
    return loads


def _unpadded(load: Load, stages: Mapping[Ref, Stage]) -> Load:
    """The same load from the tensor itself, if this one reads a padded copy."""
    match stages.get(load.tensor):
        case Stage(shape=shape, body=(Load() as source,)) if all(map(Index.is_within, load.index, shape)):
            if all(index.is_linear() and all(scale == 1 for _, scale in index.terms) for index in source.index):
                return source.at(named(RESULT, load.index))
    return load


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
    reduced: dict[AxisName, int] = {}
    if not stage.type.cells or not (factors := _factors(stage, stages, reduced)):
        return None
    factors = [_unpadded(load, stages) for load in _rejoined(factors, reduced)]
    extents.update((name, size) for name, size in reduced.items() if is_plural(size))
    if names_in(factors[0].index + factors[1].index) != extents.keys():
        return None
    found = (_sliding(signal, kernel, extents) for signal, kernel in permutations(factors))
    return next((correlation for correlation in found if correlation.windows), None)
