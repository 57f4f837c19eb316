"""Which axes run along the lanes and down a tile, and what each step of a stage costs that way round.

Nothing here knows an operator. An axis gets its part from the reads and the write that use it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Apply, Load, Position, Reducing, Stage, Within, indices
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import names_in
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.scheduled import lanes_of
from ocannlc.formats.targets.machine import ALIASING_BYTES
from ocannlc.passes.schedule.dataflow import unwidened
from ocannlc.passes.schedule.model import MOST_VECTORS, CpuModel, operations
from ocannlc.passes.schedule.search.accesses import (
    Run,
    Storage,
    address_of,
    runs_ending_in,
    stride_along,
    written_address,
)

_MOST_CASES = 8
# Rows whose terms lie so far apart take a new cache line for each term.
_FAR_ROW_BYTES = 256


@dataclass(slots=True)
class Repeats:
    """An amount of work in a register tile, by how often it is repeated. What rows or vectors share is done once."""

    per_tile: float = 0.0
    per_row: float = 0.0
    per_vector: float = 0.0
    # For each row and each vector.
    per_register: float = 0.0

    def add(self, amount: float, *, by_row: bool, by_vector: bool) -> None:
        if by_row and by_vector:
            self.per_register += amount
        elif by_row:
            self.per_row += amount
        elif by_vector:
            self.per_vector += amount
        else:
            self.per_tile += amount

    def on_tile(self, rows: int = 1, vectors: int = 1) -> float:
        return self.per_tile + self.per_row * rows + (self.per_vector + self.per_register * rows) * vectors


@frozen
class Work:
    """Vector operations, and loads. A slow load counts as several."""

    operations: Repeats
    loads: Repeats


@frozen
class Orientation:
    """A stage seen with some axes across the lanes and some down a tile's rows: the work that this leaves."""

    across: Run
    down: Run
    lanes: int
    # For each term of the reduction, and then once for each cell.
    inner_loop: Work
    epilogue: Work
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
        """Whether the lanes run along a reduced axis, and so are folded into one number at the end."""
        return bool(self.across) and self.across[0].is_reduced


def _cases(stage: Stage) -> Run:
    """A short axis of an elementwise stage that only chooses among expressions, if there is one."""
    if stage.reduce:
        return ()
    tests = {name for step in stage.body if isinstance(step, Within) for name in step.index.names()}
    for step in stage.body:
        if not isinstance(step, Within) or len(step.index.names()) > 1:
            tests -= names_in(indices(step))
    short = (name for name in sorted(tests) if name.is_result and stage.extents[name] <= _MOST_CASES)
    return tuple(short)[:1]


def orient(stage: Stage, across: Run, down: Run, storage: Storage, layout: Layout, model: CpuModel) -> Orientation:
    """Counts each step's loads and operations, by whether a tile repeats them for each row and for each vector."""
    machine, extents, lanes, varies = model.machine, stage.extents, lanes_of(stage, model.target), stage.varies
    innermost = next((name for name in reversed(extents) if name.is_reduced and extents[name] > 1), "")
    gather = lanes * machine.gather_cycles * machine.load_ports
    inner_loop, epilogue = Work(Repeats(), Repeats()), Work(Repeats(), Repeats())
    transposes = few_rows = aliases = False
    unrolls_cases = bool(down) and down == _cases(stage)
    for number, step in enumerate(stage.body):
        by_row, by_vector = not varies[number].isdisjoint(down), not varies[number].isdisjoint(across)
        is_in_term, loads = number in stage.term_steps, 0.0
        if isinstance(step, Load):
            address, (stored_as, shape) = address_of(step, storage), storage[step.tensor]
            looked_up = [name.number for name in address.names() if name.is_lookup]
            stride = stride_along(address, across, extents, lanes) if by_vector else 0
            term_stride = address.stride(innermost)
            inside = not stored_as.escapes(step.index, shape)
            loads = 1.0 if inside else machine.guarded_term_loads if is_in_term else machine.guarded_loads
            if stride not in (0, 1) or any(varies[position] & set(across) for position in looked_up):
                runs_down = by_row and stride_along(address, down, extents, lanes) == 1
                if runs_down and inside and not looked_up and not stage.reduce:
                    loads, transposes = machine.transposing_loads, True
                elif stride is None and not looked_up:
                    loads = gather * machine.irregular_gather
                else:
                    loads = gather
            elif is_in_term and by_vector and innermost not in across:
                if abs(term_stride or 0) > lanes * MOST_VECTORS:
                    loads += machine.strided_loads
                elif abs(term_stride or 0) > 2 * lanes and not stored_as.width:
                    loads += machine.gapped_loads
            if is_in_term and by_row:
                row_stride = stride_along(address, down, extents)
                few_rows |= row_stride is None or row_stride * step.dtype.size % (ALIASING_BYTES // 2) == 0
                aliases |= bool(row_stride and row_stride * step.dtype.size % ALIASING_BYTES == 0)
                if term_stride is None and innermost not in across:
                    loads += machine.irregular_loads
                # The rows of a tile lie side by side here, so they share these misses.
                leap = 0 if by_vector else abs(term_stride or 0) * step.dtype.size
                if leap >= ALIASING_BYTES // 2:
                    inner_loop.loads.per_tile += machine.conflicting_row_loads
                elif leap >= _FAR_ROW_BYTES:
                    inner_loop.loads.per_tile += machine.far_row_loads
        arithmetic = operations(step) * (2 if isinstance(step, Position) or step.dtype.size == 8 else 1)
        if by_vector and not by_row and unwidened(stage, number) != number:
            # A vector that all rows share is widened beside the multiplications, on other ports.
            arithmetic = 0
        test = stage.body[step.operands[0]] if isinstance(step, Apply) and step.function == "where" else step
        if unrolls_cases and isinstance(test, Within) and test.index.names() == {*down}:
            arithmetic = 0
        if isinstance(step, Reducing):
            work, by_row, by_vector = inner_loop, True, True
        elif is_in_term and any(name.is_reduced for name in varies[number]):
            work = inner_loop
        elif is_in_term or number in stage.cell_steps:
            work = epilogue
        else:
            continue
        work.operations.add(arithmetic, by_row=by_row, by_vector=by_vector)
        work.loads.add(loads, by_row=by_row, by_vector=by_vector)
    is_contiguous = stride_along(written_address(stage, layout), across, extents, lanes) in (0, 1)
    epilogue.loads.per_register += machine.load_ports if is_contiguous else gather
    return Orientation(across, down, lanes, inner_loop, epilogue, transposes, few_rows, aliases, unrolls_cases)


def plain_runs(stage: Stage, storage: Storage, layout: Layout, model: CpuModel) -> Iterator[tuple[Run, Run]]:
    """Every `(across, down)` worth a look, with the operands left where they are."""
    extents, reduce, lanes = stage.extents, stage.reduce, lanes_of(stage, model.target)
    sizes = {name: extent for name, extent in extents.items() if name.is_result and extent > 1}
    cells, reduced = list(sizes), tuple(name for name in extents if name.is_reduced)
    addresses = [*(address_of(load, storage) for load in stage.loads), written_address(stage, layout)]
    if stage.scatters:
        yield from ((run, ()) for run in [(), *((name,) for name in cells if name != RESULT.axis(0))])
        return
    for first in reversed(range(len(reduced))):
        if prod(extents[name] for name in reduced[first:]) > 1:
            yield reduced[first:], tuple(cells[-1:])
    unit_strided = [n for n in reversed(cells) if any(stride_along(a, (n,), extents, lanes) == 1 for a in addresses)]
    for last in dict.fromkeys([*cells[-1:], *unit_strided]):
        for across in runs_ending_in(last, sizes, addresses, lambda count: count % lanes and count < 16 * lanes):
            others = [name for name in cells if name not in across]
            yield across, ()
            if (cases := _cases(stage)) and cases[0] in others:
                yield across, cases
            for name in others[-1:] if reduce else [name for name in unit_strided if name in others]:
                yield across, (name,)
    yield (), tuple(cells[-1:])
