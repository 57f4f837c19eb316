"""How a stage's loads move through memory along its axes. That, and no operator's name, gives each axis its part."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod

from ocannlc.formats.ir.affine import Load, Stage, reachable
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, axes, axis, unflatten
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.program import MAX_CELLS, Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.memo import remembered

Run = tuple[AxisName, ...]
"""Axes that are taken as one, from the outermost to the innermost."""
Storage = Mapping[Ref, tuple[Layout, Shape]]
Bound = tuple[int, ...]
"""A nest's axes that follow the axes of its kernel's grid."""

# The candidates for one stage ask the same few questions again and again.
_address = remembered(Layout.address)


@remembered
def _in_groups(address: Index, run: Run, sizes: Shape, group: int) -> Index:
    joined = address.substitute(dict(zip(run, unflatten(axis("n", count := prod(sizes)), sizes), strict=True)))
    position = axis("group", -(-count // group)) * group + axis("member", min(group, count))
    return joined.substitute({AxisName("n"): position})


def stride_along(address: Index, run: Run, extents: Mapping[AxisName, int], group: int = MAX_CELLS) -> int | None:
    """How far an address moves with a run of axes taken as one, within each group of so many steps."""
    if address.names().isdisjoint(run):
        return 0
    if len(run) == 1 and group > 1 and (stride := address.stride(run[0])) is not None:
        return stride
    return _in_groups(address, run, tuple([extents[name] for name in run]), group).stride("member")


def vectors_spanned(address: Index, run: Run, extents: Mapping[AxisName, int], lanes: int) -> int | None:
    """How many vectors of consecutive cells hold one vector's lanes, if that is the same wherever it starts."""
    sizes = tuple([extents[name] for name in run])
    steps = _in_groups(address, run, sizes, lanes).steps_along(AxisName("member"), min(lanes, prod(sizes)))
    return (max(steps) - min(steps)) // lanes + 1 if steps else None


def address_of(load: Load, storage: Storage) -> Index:
    layout, shape = storage[load.tensor]
    return _address(layout, load.index, shape)


def written_address(stage: Stage, layout: Layout) -> Index:
    return _address(layout, axes(RESULT, stage.shape), stage.shape)


def follows_of(stage: Stage) -> list[list[int | None]]:
    """For each load and each of its dimensions, the axis of the result that indexes it just as it is."""
    sole_axes = (map(Index.sole_axis, load.index) for load in stage.loads)
    return [[x.name.number if x and x.name.is_result else None for x in each] for each in sole_axes]


def runs_ending_in(
    last: AxisName, extents: Mapping[AxisName, int], addresses: Sequence[Index], is_short: Callable[[int], object]
) -> Iterator[Run]:
    """The axis alone and then, while its count of cells `is_short`, with those of `extents` around it in memory."""
    run: Run = (last,)
    yield run
    while is_short(count := prod(extents[name] for name in run)):
        around = [name for name in extents if name not in run and any(a.stride(name) == count for a in addresses)]
        if not around:
            return
        yield (run := (around[-1], *run))


def row_multiple(size: int, lanes: int) -> int:
    """A row is padded to whole vectors, unless it would then be twice as long."""
    return lanes if size % lanes and 2 * typical(size) > lanes else 1


def lanes_last(stage: Stage, across: Run, lanes: int = 1) -> Layout:
    """Rows are padded to whole vectors of so many lanes, which keeps them aligned and spares them a mask."""
    inner = [name.number for name in across if name.is_result]
    order = (*(n for n in range(len(stage.shape)) if n not in inner), *inner)
    return Layout(order, multiple=row_multiple(stage.shape[inner[0]], lanes) if len(inner) == 1 else 1)


def in_memory_order(names: Iterable[AxisName], stage: Stage, operand: int, storage: Storage) -> Run:
    """Axes from the outermost to the innermost, in the largest tensor that an operand reads."""
    loads = (step for n in reachable(stage.body, [operand]) if isinstance(step := stage.body[n], Load))
    if (load := max(loads, key=lambda load: typical(prod(storage[load.tensor][1])), default=None)) is None:
        return tuple(names)
    address, names = address_of(load, storage), tuple(names)
    strides = {name: abs(typical(address.stride(name) or 0)) for name in names}
    return tuple(sorted(names, key=lambda name: -strides[name])) if all(strides.values()) else names


def product_runs(stage: Stage, storage: Storage) -> Iterator[tuple[Run, Run]]:
    """For a sum of products: axes that only one operand has for the lanes, and those that it lacks for rows."""
    dot, varies = stage.dot, stage.varies
    if not dot:
        return
    cells = [name for name, extent in stage.extents.items() if name.is_result and extent > 1]
    for operand, other in (dot.operands[::-1], dot.operands):
        own = tuple(name for name in cells if name in varies[operand] - varies[other])
        down = in_memory_order((name for name in cells if name not in varies[operand]), stage, other, storage)
        orders = own, in_memory_order(own, stage, operand, storage)
        for across in dict.fromkeys(order[first:] for order in orders for first in range(len(own))):
            yield across, down
