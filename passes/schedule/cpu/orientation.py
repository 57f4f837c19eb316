"""Which axes run along the lanes and down a tile, and what each step of a stage costs that way round.

Nothing here knows an operator. An axis gets its part from the reads and the write that use it.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import (
    Apply,
    Dot,
    Load,
    Position,
    Reducing,
    Stage,
    Within,
    dependencies,
    indices,
    reachable,
)
from ocannlc.formats.ir.axes import RESULT, AxisName
from ocannlc.formats.ir.index import Index, axes, axis, names_in, unflatten
from ocannlc.formats.ir.layout import Layout
from ocannlc.formats.ir.program import MAX_CELLS, Shape
from ocannlc.formats.ir.scheduled import lanes_of
from ocannlc.passes.schedule.search.model import MOST_VECTORS, Model, operations, unwidened

Run = tuple[AxisName, ...]
Storage = Mapping[Ref, tuple[Layout, Shape]]

_MOST_CASES = 8
# A map's guards mostly leave its inner loop, and a window's cannot.
_GUARDED_LOAD, _GUARDED_TERM = 3.0, 7.0
_SHUFFLED_LOAD = 10
# A vector load whose next step lies far away: the hardware prefetches it late, into few cache sets.
_SCATTERED_LOAD = 5
# One whose next step is near, but perhaps past lines that this tile does not use.
_GAPPED_LOAD = 1
# A tile's rows lie side by side, and each term's are this many bytes on: every term then takes a new cache line,
# and past the second distance those fall into few cache sets.
_FAR_ROWS = ((2048, 10), (256, 4))


@frozen
class Work:
    """Vector operations and loads, by whether they repeat for each row and for each vector of a tile."""

    operations: tuple[float, ...]
    loads: tuple[float, ...]

    def on_tile(self, rows: int, vectors: int) -> tuple[float, float]:
        a, b = self.operations, self.loads
        return (
            a[0] + a[1] * rows + (a[2] + a[3] * rows) * vectors,
            b[0] + b[1] * rows + (b[2] + b[3] * rows) * vectors,
        )


@frozen
class Orientation:
    across: Run
    down: Run
    lanes: int
    # For each term of the reduction, and then for each cell.
    term: Work
    cell: Work
    # Whether a load runs down the rows, and is turned by shuffles in square blocks.
    transposes: bool
    # Whether the rows need an address register each, or fall into the same cache sets.
    few_rows: bool
    # Whether they all fall into one.
    aliases: bool
    # Whether a tile spans the stage's cases, so that choosing among them costs nothing.
    unrolls_cases: bool
    # The panel width that its layouts demand of a tile, if any.
    width: int = 0
    # The panel width of the rows' operand, which a tile's rows must divide.
    height: int = 0

    @property
    def horizontal(self) -> bool:
        return bool(self.across) and self.across[0].is_reduced


@frozen
class Steps:
    """For each step, the axes that it varies with; and the steps that each term needs, and each cell."""

    varies: list[frozenset[AxisName]]
    terms: set[int]
    cells: set[int]
    # A short axis of a map that only chooses among expressions, if there is one.
    cases: Run


_recent: deque[tuple[Stage, Steps]] = deque(maxlen=8)


def _cases(stage: Stage) -> Run:
    if stage.reduce:
        return ()
    tests = {name for step in stage.body if isinstance(step, Within) for name in step.index.names()}
    for step in stage.body:
        if not isinstance(step, Within) or len(step.index.names()) > 1:
            tests -= names_in(indices(step))
    short = (name for name in sorted(tests) if name.is_result and stage.extents[name] <= _MOST_CASES)
    return tuple(short)[:1]


def steps_of(stage: Stage) -> Steps:
    """Remembered by identity, because hashing a stage costs as much as this does."""
    if not (found := next((steps for known, steps in tuple(_recent) if known is stage), None)):
        terms = reachable(stage.body, stage.reduce.operands if stage.reduce else ())
        cells = reachable(stage.body, [len(stage.body) - 1], through_reduce=False)
        _recent.appendleft((stage, found := Steps(dependencies(stage.body), set(terms), set(cells), _cases(stage))))
    return found


# The candidates for one stage ask the same few questions again and again.
_address = lru_cache(maxsize=4096)(Layout.address)


@lru_cache(maxsize=4096)
def _stride(address: Index, run: Run, sizes: Shape, group: int) -> int | None:
    joined = address.substitute(dict(zip(run, unflatten(axis("n", count := prod(sizes)), sizes), strict=True)))
    position = axis("group", -(-count // group)) * group + axis("member", min(group, count))
    return joined.substitute({AxisName("n"): position}).stride("member")


def stride_along(address: Index, run: Run, extents: Mapping[AxisName, int], group: int = MAX_CELLS) -> int | None:
    """How far an address moves with a run of axes taken as one, within each group of so many steps."""
    return _stride(address, run, tuple(extents[name] for name in run), group)


def address_of(load: Load, storage: Storage) -> Index:
    layout, shape = storage[load.tensor]
    return _address(layout, load.index, shape)


def orient(stage: Stage, across: Run, down: Run, storage: Storage, layout: Layout, model: Model) -> Orientation:
    extents, reduce, lanes, steps = stage.extents, stage.reduce, lanes_of(stage, model.cpu), steps_of(stage)
    varies, terms, cells = steps.varies, steps.terms, steps.cells
    innermost = next((name for name in reversed(extents) if name.is_reduced and extents[name] > 1), "")
    gather = lanes * model.machine.gather_cycles * model.machine.load_ports
    counts = [[0.0] * 4 for _ in range(4)]
    transposes = few_rows = aliases = False
    unrolls_cases = bool(down) and down == steps.cases
    for number, step in enumerate(stage.body):
        by_row, by_vector = not varies[number].isdisjoint(down), not varies[number].isdisjoint(across)
        memory = 0.0
        if isinstance(step, Load):
            address = address_of(step, storage)
            looked_up = [name.number for name in address.names() if name.is_lookup]
            stride = stride_along(address, across, extents, lanes) if by_vector else 0
            row_stride = stride_along(address, down, extents) if by_row else 0
            inside = not storage[step.tensor][0].escapes(step.index, storage[step.tensor][1])
            memory = 1.0 if inside else _GUARDED_TERM if number in terms else _GUARDED_LOAD
            if stride not in (0, 1) or any(varies[position] & set(across) for position in looked_up):
                down_memory = by_row and stride_along(address, down, extents, lanes) == 1
                shuffled = down_memory and inside and not looked_up and not reduce
                memory, transposes = (_SHUFFLED_LOAD, True) if shuffled else (gather, transposes)
            elif number in terms and by_vector and innermost not in across:
                apart = abs(address.stride(innermost) or 0)
                if apart > lanes * MOST_VECTORS:
                    memory += _SCATTERED_LOAD
                elif apart > 2 * lanes and not storage[step.tensor][0].width:
                    memory += _GAPPED_LOAD
            if number in terms and by_row:
                few_rows |= row_stride is None or row_stride * step.dtype.size % 2048 == 0
                aliases |= bool(row_stride and row_stride * step.dtype.size % 4096 == 0)
                memory += 4 * (address.stride(innermost) is None and innermost not in across)
                leap = 0 if by_vector else abs(address.stride(innermost) or 0) * step.dtype.size
                counts[1][0] += next((loads for distance, loads in _FAR_ROWS if leap >= distance), 0)
        arithmetic = operations(step) * (2 if isinstance(step, Position) or step.dtype.size == 8 else 1)
        if by_vector and not by_row and unwidened(stage, number) != number:
            # A vector that all rows share is widened beside the multiplications, on other ports.
            arithmetic = 0
        test = stage.body[step.operands[0]] if isinstance(step, Apply) and step.function == "where" else step
        if unrolls_cases and isinstance(test, Within) and test.index.names() == {*down}:
            arithmetic = 0
        in_term = isinstance(step, Reducing) or (number in terms and any(name.is_reduced for name in varies[number]))
        if isinstance(step, Reducing):
            by_row = by_vector = True
        for part, used in ((0, in_term), (2, not in_term and (number in cells or number in terms))):
            counts[part][by_row + 2 * by_vector] += arithmetic * used
            counts[part + 1][by_row + 2 * by_vector] += memory * used
    written = _address(layout, axes(RESULT, stage.shape), stage.shape)
    contiguous = stride_along(written, across, extents, lanes) in (0, 1)
    counts[3][3] += model.machine.load_ports if contiguous else gather
    term, cell = (Work(tuple(counts[part]), tuple(counts[part + 1])) for part in (0, 2))
    return Orientation(across, down, lanes, term, cell, transposes, few_rows, aliases, unrolls_cases)


def _runs_ending_in(
    last: AxisName, addresses: list[Index], extents: Mapping[AxisName, int], lanes: int
) -> Iterator[Run]:
    """The axis alone and then, while vectors are left partly empty, with those around it in memory."""
    run: Run = (last,)
    yield run
    while (count := prod(extents[name] for name in run)) % lanes and count < 16 * lanes:
        around = [
            name
            for name in extents
            if name.kind is last.kind and name not in run and any(a.stride(name) == count for a in addresses)
        ]
        if not around:
            return
        run = (around[-1], *run)
        yield run


def plain_runs(stage: Stage, storage: Storage, layout: Layout, model: Model) -> Iterator[tuple[Run, Run]]:
    """Every `(across, down)` worth a look, with the operands left where they are."""
    extents, reduce, lanes = stage.extents, stage.reduce, lanes_of(stage, model.cpu)
    cells = [name for name, extent in extents.items() if name.is_result and extent > 1]
    reduced = tuple(name for name in extents if name.is_reduced)
    addresses = [address_of(load, storage) for load in stage.loads]
    addresses.append(layout.address(axes(RESULT, stage.shape), stage.shape))
    if stage.scatters:
        yield from ((run, ()) for run in [(), *((name,) for name in cells if name != RESULT.axis(0))])
        return
    for first in reversed(range(len(reduced))):
        if prod(extents[name] for name in reduced[first:]) > 1:
            yield reduced[first:], tuple(cells[-1:])
    unit_strided = [n for n in reversed(cells) if any(stride_along(a, (n,), extents, lanes) == 1 for a in addresses)]
    for last in dict.fromkeys([*cells[-1:], *unit_strided]):
        for across in _runs_ending_in(last, addresses, extents, lanes):
            others = [name for name in cells if name not in across]
            yield across, ()
            if (cases := steps_of(stage).cases) and cases[0] in others:
                yield across, cases
            for name in others[-1:] if reduce else [name for name in unit_strided if name in others]:
                yield across, (name,)
    yield (), tuple(cells[-1:])


def in_memory_order(names: Iterable[AxisName], stage: Stage, operand: int, storage: Storage) -> Run:
    """Axes from the outermost to the innermost, in the largest tensor that an operand reads."""
    loads = (step for n in reachable(stage.body, [operand]) if isinstance(step := stage.body[n], Load))
    if (load := max(loads, key=lambda load: prod(storage[load.tensor][1]), default=None)) is None:
        return tuple(names)
    address, names = address_of(load, storage), tuple(names)
    strides = {name: abs(address.stride(name) or 0) for name in names}
    return tuple(sorted(names, key=lambda name: -strides[name])) if all(strides.values()) else names


def product_runs(stage: Stage, storage: Storage) -> Iterator[tuple[Run, Run]]:
    """For a sum of products: axes that only one operand has for the lanes, and those that it lacks for rows."""
    reduce, varies = stage.reduce, steps_of(stage).varies
    if not isinstance(reduce, Dot):
        return
    cells = [name for name, extent in stage.extents.items() if name.is_result and extent > 1]
    for operand, other in (reduce.operands[::-1], reduce.operands):
        own = tuple(name for name in cells if name in varies[operand] - varies[other])
        down = in_memory_order((name for name in cells if name not in varies[operand]), stage, other, storage)
        orders = own, in_memory_order(own, stage, operand, storage)
        for across in dict.fromkeys(order[first:] for order in orders for first in range(len(own))):
            yield across, down
