"""The ways for a block's threads to share a nest. They come in families, each with one shape of tile."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.ir.verifiers.gpu_legality import accumulators, staged_types, work_bytes
from ocannlc.formats.targets.gpu_machines import GpuMachine
from ocannlc.formats.targets.matrix import Instruction
from ocannlc.passes.common import staging

# Threads down and across, and then a thread's rows, vectors and width.
_THREADS = ((16, 16), (8, 16), (16, 8), (8, 8), (32, 4), (4, 32))
_REGISTER_TILES = ((8, 2, 4), (8, 1, 4), (4, 1, 4), (2, 1, 2))
# Warps down and across, and then a warp's rows and columns.
_WARPS = ((2, 2), (2, 4), (4, 2), (4, 1), (1, 4), (2, 1), (1, 1))
_WARP_TILES = ((64, 64), (64, 32), (32, 64), (32, 32), (16, 64), (16, 32), (32, 16), (16, 16), (16, 8))
_GROUPS = ((1, 1), (2, 1), (3, 1))
_GROUP_TILES = (*product([64], (256, 192, 128, 96, 64, 32, 16)), *product([128], (192, 128, 64)))
# For addresses and the like: in a nest that stages nothing, and in a product that does.
_ADDRESS_REGISTERS, _OTHER_REGISTERS = 24, 40
# A register tile reads so many terms of a row at once.
_TERMS_TOGETHER = 4

Passing = tuple[int, ...]
"""For the rows' operand and the columns': the bytes of a cell that pass through registers on their way to a buffer."""


class Leaf(NamedTuple):
    """All that is left to decide for a nest, with what that takes of a unit."""

    rows: int
    vectors: int
    blocking: Blocking
    shared_bytes: int
    registers: int

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns of a block."""
        return self.blocking.tile(Tiling(rows=self.rows, vectors=self.vectors))


class Family(NamedTuple):
    """Leaves that differ only in how deep and how often they stage."""

    height: int
    span: int
    threads: int
    leaves: tuple[Leaf, ...]


class Staged(NamedTuple):
    """The families that a unit can hold, and a leaf of each that it cannot, with the reason."""

    families: tuple[Family, ...] = ()
    refused: tuple[tuple[Leaf, str], ...] = ()


def passing_of(passing: Passing, blocking: Blocking) -> Passing:
    """Even a plain copy passes through registers if it is split."""
    return passing if blocking.pieces == 1 else tuple(size or DType.F32.size for size in passing)


def _staged_registers(stage: Stage, tiling: Tiling, blocking: Blocking, passing: Passing) -> int:
    """An estimate of a thread's 32-bit registers: sums, operands, loads on their way to a buffer, and addresses."""
    size, unit = staged_types(stage, blocking)[0].size, blocking.unit
    cells = (
        [_TERMS_TOGETHER, blocking.width] if not unit else [x.cells for x in unit.operands] if unit.operands else [0, 0]
    )
    held = (tiling.rows * cells[0] + tiling.vectors * cells[1]) * size
    fetched = (-(-outer * blocking.depth // blocking.threads) for outer in blocking.tile(tiling))
    moving = sum(count * each for count, each in zip(fetched, passing_of(passing, blocking), strict=True))
    return accumulators(tiling, blocking) * (2 if size == 8 else 1) + (held + moving) // 4 + _OTHER_REGISTERS


def leaf_of(stage: Stage, tiling: Tiling, blocking: Blocking, passing: Passing = (0, 0)) -> Leaf:
    if blocking.depth:
        registers = _staged_registers(stage, tiling, blocking, passing)
    else:
        registers = _ADDRESS_REGISTERS + 2 * (1 if stage.scatters else tiling.rows) * tiling.vectors * blocking.width
    return Leaf(tiling.rows, tiling.vectors, blocking, work_bytes(stage, tiling, blocking), registers)


def family_of(*leaves: Leaf) -> Family:
    return Family(*leaves[0].tile, leaves[0].blocking.threads, leaves)


def refusal(leaf: Leaf, machine: GpuMachine) -> str | None:
    return room_problem(leaf.blocking.threads, leaf.registers, leaf.shared_bytes, machine)


def room_problem(threads: int, registers: int, shared_bytes: int, machine: GpuMachine) -> str | None:
    gpu = machine.gpu
    if threads > gpu.most_threads:
        return f"it needs {threads} threads, and a block has at most {gpu.most_threads}"
    if registers > (most := min(machine.thread_registers, machine.unit_registers // threads)):
        return f"it needs about {registers} registers, and a thread has {most}"
    if shared_bytes > gpu.shared_bytes:
        return f"it needs {shared_bytes} bytes of shared memory, and a block has {gpu.shared_bytes}"
    return None


def block_sizes(gpu: Gpu, sizes: tuple[int, ...] = (128, 256)) -> list[int]:
    return sorted({min(size, 1 << gpu.most_threads.bit_length() - 1) for size in sizes})


def staged_with(stage: Stage, unit: Instruction | None, passing: Passing, machine: GpuMachine) -> Staged:
    """The ways to stage a product, with this matrix instruction or none. Only the stage's type matters."""
    gpu, families, refused = machine.gpu, [], []
    teams: tuple[tuple[int, int], ...]
    if unit:
        # Swizzling takes less room than padding, and `ldmatrix` makes its addresses cheap.
        base = Blocking(1, instruction=unit.name, swizzled=gpu.backend == "cuda")
        teams, shapes = (_GROUPS, _GROUP_TILES) if unit.reads_shared else (_WARPS, _WARP_TILES)
        tiles = [(rows // unit.rows, columns // unit.columns, 1) for rows, columns in shapes]
        depths = [unit.depth * count for count in ((2, 4, 8) if unit.reads_shared else (1, 2, 4))]
    else:
        base, teams, tiles, depths = Blocking(1), _THREADS, list(_REGISTER_TILES), [8, 16, 32]
    counts = (1, 2, 3, 4, 6)[: 5 if unit and unit.reads_shared else 3 if staging.has_async_copies(gpu) else 2]
    if unit and unit.pieces > 1:
        # Registers hold the next turn, so a third buffer would idle. Deeper turns would lose digits.
        counts, depths = (2,), depths[:2]
    for (down, across), (rows, vectors, width) in product(teams, filter(all, tiles)):
        shaped, tiling = replace(base, across=across, down=down, width=width), Tiling((), vectors, (), rows)
        leaves = [
            leaf_of(stage, tiling, replace(shaped, depth=d, buffers=n), passing) for d, n in product(depths, counts)
        ]
        if legal := [leaf for leaf in leaves if not refusal(leaf, machine)]:
            families.append(family_of(*legal))
        else:
            refused.append((leaves[0], str(refusal(leaves[0], machine))))
    return Staged(tuple(families), tuple(refused))
