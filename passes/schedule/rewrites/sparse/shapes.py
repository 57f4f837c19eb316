"""A convolution's product with a max pool's gradient, seen as sums of blocks, and what those would cost.

Each term multiplies one value by a *block* of the other operand's cells, and the value's tap says where that starts.
The *table* is a copy of that operand with its channels last, so that each row of a block is a run of whole vectors.

- For the weight's gradient, the table is the convolution's input, and the sum runs over the windows.
- For the input's gradient, the table is the weight within a margin of zeros, and the sum runs over its filters. That
  gives each window a *patch* of the input's cells. Neighbouring patches overlap, and are then added.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ocannlc.formats.frozen import frozen, kept
from ocannlc.formats.ir.affine import Load
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import axis, names_in
from ocannlc.formats.ir.indexing.symbolic import is_free, typical
from ocannlc.formats.ir.program import MAX_RANK, Shape
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.targets.description import Machine
from ocannlc.formats.targets.machine import CACHE_LINE_BYTES
from ocannlc.passes.common.reductions import MAX_CHAIN
from ocannlc.passes.schedule.rewrites.sparse.unpooling import Unpooled, Windows
from ocannlc.passes.schedule.rewrites.winograd.windows import Correlation
from ocannlc.passes.schedule.search.accesses import row_multiple

_KERNELS = 2


@frozen
class Side:
    """A pool's windows, and the correlation's axes along the same dimension."""

    pool: Windows
    cell: AxisName
    tap: AxisName


@dataclass(frozen=True)
class SparseProduct:
    found: Correlation
    unpooled: Unpooled
    sides: Sequence[Side]
    # Whether the pool's gradient is the one that slides, which makes this the gradient of the convolution's input.
    has_patches: bool
    machine: Machine

    @property
    def dense(self) -> Load:
        return self.found.kernel if self.has_patches else self.found.signal

    @property
    def lanes(self) -> int:
        return self.machine.cpu.lanes(DType.F32)

    @kept
    def plain(self) -> dict[AxisName, int]:
        """The axes of the pool's gradient that no window uses."""
        used = names_in(self.unpooled.index.values())
        return {name: size for name, size in self.found.extents.items() if name in used}

    @kept
    def shared(self) -> dict[AxisName, int]:
        """Those that the dense operand has too."""
        return {name: size for name, size in self.plain.items() if name in names_in(self.dense.index)}

    @kept
    def channels(self) -> dict[AxisName, int]:
        """The axes that only the dense operand has, and that no window uses."""
        taken = {*self.plain, *self.found.windows, *self.found.windows.values()}
        return {name: size for name, size in self.found.extents.items() if name not in taken}

    @kept
    def width(self) -> int:
        """The table's channels, with their padding."""
        return aligned(count := prod(self.channels.values()), row_multiple(count, self.lanes))

    @kept
    def spans(self) -> list[int]:
        """How many cells one value reaches along each side. A patch is a whole number of strides."""
        extents = self.found.extents
        if self.has_patches:
            return [aligned(extents[side.tap] + side.pool.taps - 1, side.pool.stride) for side in self.sides]
        return [extents[side.cell] for side in self.sides]

    @kept
    def block(self) -> Shape:
        """Its last axis holds the last side and the channels, and fills its vectors so that none needs a mask."""
        return (*self.spans[:-1], aligned(self.spans[-1] * self.width, self.lanes))

    @kept
    def table(self) -> Shape:
        starts = (side.pool.taps if self.has_patches else side.pool.length for side in self.sides)
        rows = (*self.block[:-1], -(-self.block[-1] // self.width))
        return (*self.shared.values(), *(count + row - 1 for count, row in zip(starts, rows, strict=True)), self.width)

    @kept
    def chain(self) -> int:
        """The most terms of one sum. Their part of an input stays in the first cache for the next filter's sum."""
        term_bytes = prod(side.pool.stride for side in self.sides) * self.width * DType.F32.size
        fitting = int(self.machine.cpu.l1_bytes * self.machine.l1_share) // term_bytes
        return MAX_CHAIN if self.has_patches else min(max(fitting, 2), MAX_CHAIN)

    def cycles(self) -> float:
        """Every multiply-add loads a vector of its own, so loads set the pace."""
        machine, cpu = self.machine, self.machine.cpu
        values = prod(map(typical, self.plain.values())) * prod(side.pool.count for side in self.sides)
        vectors, table = prod(self.block) // self.lanes, prod(map(typical, self.table))
        straddling = cpu.vector_bytes / CACHE_LINE_BYTES if self.width % self.lanes else 0
        term = max((1 + straddling) * vectors / machine.load_ports + 1, machine.latency)
        near, far = (cpu.vector_bytes / rate for rate in (machine.l2_bytes_per_cycle, machine.far_bytes_per_cycle))
        if self.has_patches:
            term += vectors * near if table * DType.F32.size > cpu.l1_bytes * machine.l1_share else 0
            stored = (1 + near) / prod(size for name, size in self.plain.items() if name.is_reduced)
        else:
            stored = (1 + far) / self.chain
        each = term * (1 + 2 * machine.load_interference) + 2 * vectors * stored
        return values * each + (table + values) * machine.gather_cycles + _KERNELS * machine.launch_cycles


def _side(pool: Windows, found: Correlation, *, has_patches: bool) -> Side | None:
    for cell, tap in found.windows.items():
        cells, taps = (axis(name, found.extents[name]) for name in (cell, tap))
        if has_patches and pool.place == cells + taps + pool.place.offset:
            return Side(pool, cell, tap)
        if not has_patches and pool.place == taps and pool.length <= found.extents[tap]:
            return Side(pool, cell, tap)
    return None


def sparse_product(
    found: Correlation, unpooled: Unpooled, machine: Machine, *, has_patches: bool
) -> SparseProduct | None:
    """If the pool's windows lie along the correlation's. Only a batch that is not summed over may be free."""
    batch = {name for name in names_in(unpooled.index.values()) if name.is_result}
    if is_free(*(size for name, size in found.extents.items() if name not in batch)):
        return None
    sides = [side for pool in unpooled.windows if (side := _side(pool, found, has_patches=has_patches))]
    if not len(unpooled.windows) == len({side.tap for side in sides}) == len(found.windows):
        return None
    product = SparseProduct(found, unpooled, sides, has_patches, machine)
    is_plain = not any(side.cell in product.plain or side.tap in product.plain for side in sides)
    fits = len(found.extents) + 2 * len(sides) < MAX_RANK
    return product if is_plain and fits and all(name.is_result for name in product.channels) else None
