"""The ways to keep a band in registers, and what each costs."""

from collections.abc import Iterator
from math import prod

from ocannlc.formats.ir.affine import Apply, Load, Step
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.scheduled import Kernel, Nest
from ocannlc.formats.ir.verifiers.gpu_legality import shared_bytes
from ocannlc.formats.ir.verifiers.resident import (
    as_tile,
    axes_of,
    blocking_of,
    has_fixed_operand,
    operands_of,
    staged_bytes,
    suits,
)
from ocannlc.formats.targets.gpu_machines import GpuMachine
from ocannlc.formats.targets.matrix import permitted
from ocannlc.passes.common.running_peak import passes_of
from ocannlc.passes.schedule.gpu.accesses import is_copy
from ocannlc.passes.schedule.gpu.blockings import leaf_of
from ocannlc.passes.schedule.gpu.pricing import SPLIT_OPERATIONS

# Teams of threads down a block, and the fragments of each: where a team is a group of warps, and where it is one.
# Two groups in a block would wait for each other at every turn, so they are quicker as two blocks.
_GROUPS, _WARPS = ((1, 1),), ((2, 1), (4, 1), (4, 2))
_OTHER_REGISTERS = 30


def resident_blockings(gpu: Gpu, *, native: bool) -> Iterator[tuple[int, Blocking]]:
    """Each with a team's fragments."""
    for unit in filter(suits, permitted(gpu, native=native)):
        for teams, rows in _GROUPS if unit.reads_shared else _WARPS:
            # Pieces take three times the room, and a second buffer would leave none for a second block.
            buffers = 1 if unit.pieces > 1 else 2
            yield rows, Blocking(1, teams, buffers=buffers, instruction=unit.name, swizzled=True, resident=True)


def _tile(nest: Nest) -> tuple[int, int]:
    """The columns and the terms of a row. Either may be 0."""
    tile = as_tile(nest)
    assert tile.blocking
    return tile.blocking.tile(tile.tiling)[1] * bool(tile.tiling.across), tile.blocking.depth


def registers(kernel: Kernel) -> int:
    """An estimate for a thread, which has a quarter of two rows of each fragment."""

    pieces = blocking_of(kernel.nests[0])[0].pieces

    def words_in_a_row(loop: list[Nest]) -> int:
        products = [nest for nest in loop if axes_of(nest).is_product]
        held = [_tile(nest) for nest in products if not has_fixed_operand(nest)]
        # Split products run one at a time, each with a second set of sums.
        passing = max((c + pieces * t // 2 for c, t in held), default=0) if pieces > 1 else sum(t // 2 for _, t in held)
        return sum(_tile(nest)[0] for nest in products) + passing

    most = max(map(words_in_a_row, kernel.loops()))
    return kernel.nests[0].tiling.rows * most // 2 + _OTHER_REGISTERS


def _operations(step: Step) -> float:
    """The hardware has `exp` in two, and rounds two cells at once."""
    if isinstance(step, Load):
        return 0
    return {"exp": 4, "cast": 0.5, "div": 8}.get(step.function, 1) if isinstance(step, Apply) else 1


def _turn(loop: list[Nest], machine: GpuMachine) -> tuple[float, float, float]:
    """A unit's cycles for one turn of a block: of its matrix instructions, its other operations, and its fetches."""
    (blocking, unit), tiling = blocking_of(loop[0]), loop[0].tiling
    rows, matrices, others, fetched = blocking.tile(tiling)[0], 0, 0.0, 0
    for nest in (nest for nest in loop if nest.is_per_turn):
        (columns, terms), own, stage = _tile(nest), axes_of(nest), nest.stage
        needed = {RESULT.axis(nest.bound[-1]), *(own.columns or own.terms)}
        steps = (step for step, varies in zip(stage.body, stage.varies, strict=True) if varies >= needed)
        others += rows * (columns or terms) * sum(map(_operations, steps))
        if unit.pieces > 1 and own.is_product and not has_fixed_operand(nest):
            others += rows * (terms * SPLIT_OPERATIONS + columns)
        matrices += rows * columns * terms * len(unit.pairs)
        fetched += columns * terms * unit.types[1].size
    arithmetic = matrices / (machine.group_rate if unit.reads_shared else machine.matrix_rate)
    # Every team reads the whole of each shared operand. A warp's own instruction takes its turn among the others.
    products = max(arithmetic, fetched * blocking.down / machine.shared_rate)
    return products, others / machine.lanes + (0 if unit.reads_shared else arithmetic), fetched / machine.cache_rate


def _computed_cells(nest: Nest) -> int:
    """Those of a shared operand that is more than a copy. A turn then waits for its loads."""
    if not axes_of(nest).is_product:
        return 0
    return 0 if blocking_of(nest)[0].pieces == 1 and is_copy(nest.stage, operands_of(nest)[1]) else prod(_tile(nest))


def resident_cycles(kernel: Kernel, machine: GpuMachine) -> float:
    """A block's stages follow each other, so only other blocks can keep the rest of a unit busy."""
    threads, blocks = kernel.threads, -(-kernel.tasks // machine.units)
    together = machine.blocks_on_a_unit(threads, registers(kernel), staged_bytes(kernel))
    busy = waiting = 0.0
    for loop in (each.nests for each in passes_of(kernel) if each.nests[0].turn):
        turns, (products, others, fetched) = loop[0].stage.shape[0], _turn(loop, machine)
        busy += turns * machine.overlapped(products, others, fetched)
        computed = [cells for nest in loop if (cells := _computed_cells(nest))]
        converting = sum(computed) * machine.fetch_operations / machine.lanes
        busy += turns * converting
        one_turn = (
            products + (others + converting) * machine.slowness(threads) + machine.load_cycles * (1 + len(computed))
        )
        waiting += 2 * machine.load_cycles + turns * one_turn
    return machine.overlapped(blocks * busy, -(-blocks // together) * waiting)


def room_of(kernel: Kernel) -> tuple[int, int, int]:
    """A block's threads, a thread's registers, and the bytes of shared memory, for any kernel."""
    if kernel.is_resident:
        return kernel.threads, registers(kernel), staged_bytes(kernel)
    leaves = (leaf_of(nest.stage, nest.tiling, nest.blocking) for nest in kernel.nests if nest.blocking)
    return kernel.threads, max(leaf.registers for leaf in leaves), shared_bytes(kernel)
