"""Which axes run along the lanes and down a tile, and what each step of a stage costs that way round.

Nothing here knows an operator. An axis gets its part from the reads and the write that use it.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import inf, prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Apply, Dot, Load, Position, Reducing, Stage, Within, indices, reachable
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, Remainder, names_in
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import MOST_SHUFFLED, aligned, lanes_of
from ocannlc.formats.ir.words import BYTES_PER_WORD
from ocannlc.formats.results.choices import Form
from ocannlc.formats.targets.machine import ALIASING_BYTES, CACHE_LINE_BYTES, Cpu
from ocannlc.passes.common.stages import side_by_side
from ocannlc.passes.common.windows import Slide, slide_of
from ocannlc.passes.schedule.dataflow import MOST_CASES, sources_of, unwidened
from ocannlc.passes.schedule.model import MOST_VECTORS, CpuModel, operations
from ocannlc.passes.schedule.search.accesses import (
    Run,
    Storage,
    address_of,
    runs_ending_in,
    stride_along,
    vectors_spanned,
    written_address,
)

# Rows whose terms lie so far apart take a new cache line for each term.
_FAR_ROW_BYTES = 256
# In vector operations: a term of bytes that are multiplied as 16-bit numbers, and converting and adding a group's sum.
_WITHOUT_QUAD_INSTRUCTION, _PER_GROUP = 3, 2
_PER_LANE_GUARD = 4
# What an operation on an address is worth, in loads.
_SCALAR_LOADS = 0.5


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
    # Whether a load or the store runs down the rows, and is turned by shuffles.
    transposes: bool
    # Whether the rows need an address register each, or fall into the same cache sets.
    few_rows: bool
    # Whether they all fall into one.
    aliases: bool
    # How many rows a tile has if it spans the stage's cases, so that choosing among them costs nothing; or else 0.
    cases: int
    # The registers that decoding takes: for each vector of an operand, beside the one that holds it, and in all.
    decoding_registers: tuple[int, int] | None
    # A window whose vectors the rows share, and what loading one of them is worth.
    slide: Slide | None
    sliding_loads: float
    # The panel width that its layouts demand of a tile, if any.
    width: int
    # The panel width of the rows' operand, which a tile's rows must divide.
    height: int

    @property
    def horizontal(self) -> bool:
        """Whether the lanes run along a reduced axis, and so are folded into one number at the end."""
        return bool(self.across) and self.across[0].is_reduced


def _cases(stage: Stage) -> tuple[Run, int]:
    """An axis of an elementwise stage along which guards choose among a few expressions in turn, and their number."""
    if stage.reduce:
        return (), 0
    guards = [step.index for step in stage.body if isinstance(step, Within)]
    for atom in (atom for index in guards if len(index.names()) == 1 for atom in index.atoms()):
        if isinstance(atom, Remainder) and atom.by <= MOST_CASES:
            # The cases may start anywhere and run either way, as those of a delayed or a reversed total do.
            (name,) = atom.of.names()
            if atom.of.stride(name) in (1, -1):
                return ((name,), atom.by) if name.is_result else ((), 0)
    tests, alone = names_in(guards), [name for index in guards if len(index.names()) == 1 for name in index.names()]
    for step in stage.body:
        if not isinstance(step, Within) or len(step.index.names()) > 1:
            # A running total tests its axis for every term.
            tests -= {name for name in names_in(indices(step)) if alone.count(name) < stage.extents.get(name, 0) - 1}
    short = (name for name in sorted(tests) if name.is_result and stage.extents[name] <= MOST_CASES)
    return next((((name,), stage.extents[name]) for name in short), ((), 0))


def _loaded_as_words(stage: Stage, storage: Storage) -> set[int]:
    """The steps that cost nothing where a word's parts lie side by side: their joining, and all loads but one."""

    def address(number: int) -> Index | None:
        load = stage.body[number]
        assert isinstance(load, Load)
        stored_as, shape = storage[load.tensor]
        return None if stored_as.escapes(load.index, shape) else address_of(load, storage)

    applied = ((n, step) for n, step in enumerate(stage.body) if isinstance(step, Apply))
    words = ((n, step.operands) for n, step in applied if step.function in ("pair", "quad"))
    return {free for n, parts in words if side_by_side(stage, parts, address) for free in (n, *parts[1:])}


def _interleaving_shuffles(address: Index, across: Run, down: Run, stage: Stage, lanes: int) -> int:
    """For each vector, if a map's few rows take turns in memory; and otherwise 0."""
    extents = stage.extents
    rows = prod(extents[name] for name in down)
    if stage.reduce or not 1 < rows <= min(MOST_SHUFFLED, lanes - 1):
        return 0
    if (stride_along(address, down, extents), stride_along(address, across, extents)) != (1, rows):
        return 0
    # An even number of rows is halved. Each of an odd number takes from all the vectors.
    halvings = (rows & -rows).bit_length() - 1
    return halvings + (rows >> halvings) - 1


def _decoding_registers(stage: Stage, across: Run, cpu: Cpu) -> tuple[int, int] | None:
    if not (dot := stage.dot) or not (dot.quads or stage.word_axes):
        return None
    # A word stays while its parts are taken, and so do their scale and zero point.
    operands = (operand for operand in dot.operands if not stage.varies[operand].isdisjoint(across))
    held = max((len(sources_of(stage, operand)) for operand in operands), default=0) if stage.word_axes else 0
    constants = 0 if not stage.word_axes else 1 if dot.quads else 2
    if stage.multiplies_nibbles and not cpu.quad_instruction:
        # There is a product, and a vector of ones.
        return held, constants + 3
    if dot.quads and not cpu.quad_instruction:
        # Even and odd bytes are apart on both sides, and there is a product and a mask.
        return held + 1, constants + 4
    return held, constants + 1


def _inner_loop(stage: Stage, across: Run, down: Run, storage: Storage, cpu: Cpu) -> tuple[Slide | None, AxisName]:
    """The window whose taps are unrolled, if any, and the reduced axis along which successive loads move."""
    extents = stage.extents
    looped = [name for name in extents if name.is_reduced and extents[name] > 1 and name not in stage.word_axes]
    slide = slide_of(stage, across, down)
    if not (slide and slide.tap == looped[-1] and 2 * slide.taps <= cpu.registers):
        return None, looped[-1] if looped else AxisName("")
    # Unrolled taps and the loop around them cover a patch, so the shorter of their steps keeps to the same lines.
    data = stage.body[slide.load]
    assert isinstance(data, Load)
    return slide, min(looped[-2:], key=lambda name: abs(address_of(data, storage).stride(name) or inf))


def _row_misses(leap: int, terms: int, model: CpuModel) -> float:
    """In loads, for each term, if the rows' terms lie so many bytes apart."""
    if leap >= ALIASING_BYTES // 2:
        return model.machine.conflicting_row_loads
    if leap < _FAR_ROW_BYTES // 2:
        return 0.0
    # A few near lines are still in the first-level cache when the next tile wants them.
    crowding = min(terms * max(leap / _FAR_ROW_BYTES, 1) * CACHE_LINE_BYTES / model.target.l1_bytes, 1)
    return model.machine.far_row_loads * min(leap / _FAR_ROW_BYTES, 1) * crowding**2


def gather_loads(lanes: int, model: CpuModel) -> float:
    """What a gather or a scatter is worth, in plain loads."""
    return lanes * model.machine.gather_cycles * model.machine.load_ports


def orient(
    stage: Stage, form: Form, width: int, storage: Storage, layout: Layout, model: CpuModel, near: Collection[Ref]
) -> Orientation:
    """Counts each step's loads and operations, by whether a tile repeats them for each row and for each vector.

    `width` is that of the panels which it reads. The `near` tensors are long attention's, of which a task has a few
    rows in its cache.
    """
    across, down = form.across, form.down
    machine, extents, lanes, varies = model.machine, stage.extents, lanes_of(stage, model.target), stage.varies
    slide, innermost = _inner_loop(stage, across, down, storage, model.target)
    sliding_loads = 0.0
    gather = gather_loads(lanes, model)
    inner_loop, epilogue = Work(Repeats(), Repeats()), Work(Repeats(), Repeats())
    transposes = few_rows = aliases = False
    case_axes, cases = _cases(stage)
    cases = cases if down == case_axes else 0
    in_words, terms = _loaded_as_words(stage, storage), {name for name in extents if name.is_reduced}
    decoding = _decoding_registers(stage, across, model.target)
    cells = {name for name, extent in extents.items() if name.is_result and extent > 1}
    positions = [number for number, step in enumerate(stage.body) if isinstance(step, Position)]
    addressing = reachable(stage.body, positions) if stage.dot else ()
    for number, step in enumerate(stage.body):
        if number in in_words or (varies[number] and varies[number].issubset(stage.word_axes)):
            continue
        by_row, by_vector = not varies[number].isdisjoint(down), not varies[number].isdisjoint(across)
        is_in_term, loads = number in stage.term_steps, 0.0
        if isinstance(step, Load):
            address, (stored_as, shape) = address_of(step, storage), storage[step.tensor]
            looked_up = [name.number for name in address.names() if name.is_lookup]
            stride = stride_along(address, across, extents, lanes) if by_vector else 0
            term_stride = address.stride(innermost)
            if number + 1 in in_words and stride == BYTES_PER_WORD // step.dtype.size:
                stride = 1
            inside = not stored_as.escapes(step.index, shape)
            loads = 1.0 if inside else machine.guarded_term_loads if is_in_term else machine.guarded_loads
            if stride not in (0, 1) or any(varies[position] & set(across) for position in looked_up):
                runs_down = by_row and stride_along(address, down, extents, lanes) == 1
                if runs_down and inside and not looked_up and not stage.reduce:
                    # A block that is partly empty takes as many shuffles.
                    rows = prod(extents[name] for name in down)
                    loads, transposes = machine.transposing_loads * aligned(rows, lanes) / rows, True
                    if shuffles := _interleaving_shuffles(address, across, down, stage, lanes):
                        loads = 1 + machine.shuffling_loads * shuffles
                elif (
                    not looked_up
                    and (spanned := vectors_spanned(address, across, extents, lanes) or inf) <= MOST_SHUFFLED
                ):
                    leaps = is_in_term and innermost not in across and abs(term_stride or 0) > lanes * MOST_VECTORS
                    loads = spanned * (loads + machine.shuffling_loads + leaps * machine.strided_loads)
                elif stride is None and not looked_up:
                    loads = gather * machine.irregular_gather
                else:
                    loads = gather
            elif looked_up and stage.dot and by_vector:
                # The terms take rows of a small table in no order, so only where those start matters.
                steps = (address.stride(name) or 0 for name in address.names().difference(across))
                loads += machine.unaligned_loads * any(each % lanes for each in steps)
            elif is_in_term and by_vector and innermost not in across:
                if step.tensor in near and stage.dot:
                    loads += machine.gapped_loads
                elif abs(term_stride or 0) > lanes * MOST_VECTORS:
                    # It is worse if the terms fall into few cache sets, or each into a page of its own.
                    apart = abs(term_stride or 0) * step.dtype.size
                    crowds = stage.dot and (apart > ALIASING_BYTES or not apart % (ALIASING_BYTES // 4))
                    loads += machine.strided_loads * (2 if crowds else 1)
                elif abs(term_stride or 0) > 2 * lanes and not stored_as.width:
                    loads += machine.gapped_loads
                elif (term_stride or 0) % lanes and stage.dot and not stored_as.width:
                    loads += machine.unaligned_loads
            elif is_in_term and by_vector and by_row and stage.dot and not cells <= varies[number]:
                # Each turn of an outer loop streams it from the second-level cache again, unless the first holds it.
                passes_over = prod(shape[n] for n, index in enumerate(step.index) if index.names() & {*terms, *down})
                if passes_over * step.dtype.size > model.target.l1_bytes * machine.l1_share:
                    loads += machine.load_ports * model.target.vector_bytes / machine.l2_bytes_per_cycle
            if is_in_term and by_row:
                row_stride = stride_along(address, down, extents)
                few_rows |= row_stride is None or row_stride * step.dtype.size % (ALIASING_BYTES // 2) == 0
                aliases |= bool(row_stride and row_stride * step.dtype.size % ALIASING_BYTES == 0)
                if term_stride is None and innermost not in across:
                    loads += machine.irregular_loads
                # The rows of a tile lie side by side here, so they share these misses.
                if not by_vector and term_stride:
                    count = prod(extents[name] for name in terms)
                    inner_loop.loads.per_tile += _row_misses(abs(term_stride) * step.dtype.size, count, model)
        arithmetic: float = operations(step) * (2 if isinstance(step, Position) or step.dtype.size == 8 else 1)
        if isinstance(step, Load) and by_vector and len(across) > 1:
            # Each lane's place along the merged axes takes a division, and is then tested.
            escaping = storage[step.tensor][0].escapes(step.index, storage[step.tensor][1])
            arithmetic = _PER_LANE_GUARD * sum(not step.index[n].names().isdisjoint(across) for n in escaping)
        if decoding and isinstance(step, Apply) and step.function == "cast" and step.dtype.is_integer:
            arithmetic = int(stage.body[step.operands[0]].dtype.size != step.dtype.size)
        if isinstance(step, Dot) and step.quads and not model.target.quad_instruction:
            arithmetic = _WITHOUT_QUAD_INSTRUCTION - stage.multiplies_nibbles
        if isinstance(step, Dot) and step.groups:
            arithmetic += _PER_GROUP / prod(extents[name] for name in terms.difference(stage.group_axes))
        if number in addressing and not by_vector:
            # The integer units work it out beside the multiplications.
            arithmetic, loads = 0, loads + arithmetic * _SCALAR_LOADS
        if by_vector and not by_row and unwidened(stage, number) != number:
            # A vector that all rows share is widened beside the multiplications, on other ports.
            arithmetic = 0
        test = stage.body[step.operands[0]] if isinstance(step, Apply) and step.function == "where" else step
        if cases and isinstance(test, Within) and test.index.names() == {*down}:
            arithmetic = 0
        if cases and any(down[0] in names_in(load.index) for load in stage.loads):
            # Each row of a running total adds one term to the last row's.
            arithmetic, loads = arithmetic / cases, loads / cases
        if isinstance(step, Reducing):
            work, by_row, by_vector = inner_loop, True, True
        elif (is_in_term and any(name.is_reduced for name in varies[number])) or number in stage.group_steps:
            work = inner_loop
        elif is_in_term or number in stage.cell_steps:
            work = epilogue
        else:
            continue
        if decoding and work is inner_loop and not isinstance(step, Reducing):
            # What the innermost axes do not change is done once for all their terms.
            last = max((name.number for name in varies[number] if name.is_reduced), default=-1)
            sharing = prod(extents[name] for name in terms if name.number > last)
            arithmetic, loads = arithmetic / sharing, loads / sharing
        work.operations.add(arithmetic, by_row=by_row, by_vector=by_vector)
        work.loads.add(loads, by_row=by_row, by_vector=by_vector)
        if slide and number == slide.load:
            sliding_loads = loads
    pieces, written = 2 if 2 * layout.width == lanes else 1, written_address(stage, layout)
    if stride_along(written, across, extents, lanes // pieces) in (0, 1):
        epilogue.loads.per_register += pieces * machine.load_ports
    elif shuffles := _interleaving_shuffles(written, across, down, stage, lanes):
        epilogue.loads.per_register += machine.load_ports + machine.shuffling_loads * shuffles
        transposes = True
    else:
        epilogue.loads.per_register += gather
    traits = transposes, few_rows, aliases, cases, decoding, slide, sliding_loads, width, form.row_panels
    return Orientation(across, down, lanes, inner_loop, epilogue, *traits)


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
            if (cases := _cases(stage)[0]) and cases[0] in others:
                yield across, cases
            for name in others[-1:] if reduce else [name for name in unit_strided if name in others]:
                yield across, (name,)
                if not reduce:
                    rest = {other: sizes[other] for other in others}
                    *_, down = runs_ending_in(name, rest, addresses, lambda count: count % lanes and count < 4 * lanes)
                    yield across, down
    yield (), tuple(cells[-1:])
