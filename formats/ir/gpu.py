"""What a schedule and an object hold for a GPU, beyond what they hold for a CPU.

A kernel is launched as blocks of `Kernel.threads` threads, and a block runs one tile of a nest at a time. A kernel with
one nest and no grid has a block for each tile. Otherwise a block is a task of the grid, or the only one: it runs every
tile of the task's part of each nest, with a barrier after each nest, and scratch is its shared memory.
Maps may *ride* on a staged product that has no grid: each thread computes them for the cells that it holds.
Kernels that run side by side share a launch, and each has a range of its blocks.
"""

from typing import TYPE_CHECKING, Literal

from ocannlc.formats.frozen import frozen

if TYPE_CHECKING:
    from ocannlc.formats.ir.scheduled import Tiling
    from ocannlc.formats.targets.matrix import Instruction

Backend = Literal["opencl", "cuda", "hip", "metal"]


@frozen
class Gpu:
    """The limits that code may rely on. `arch` is `sm_90`, `gfx1100` and the like, or `generic` for OpenCL."""

    backend: Backend
    arch: str
    warp: int
    most_threads: int
    shared_bytes: int
    has_f64: bool


@frozen
class Blocking:
    """How a block's threads share a nest, whose `Tiling` says which axes run `across` and `down`.

    The threads form `down` rows of `across`, and each has `Tiling.rows` by `Tiling.vectors` vectors of `width` cells.
    Axes in neither run give more tiles. If `Tiling.across` are reduced axes, a row of threads shares each sum.

    A scatter's rows are dealt to the `down` threads of `Tiling.rows` blocks.

    A product with a `depth` stages that many terms of both operands in shared memory at a time, in one of `buffers`.
    With an `instruction`, `down` and `across` count warps, and a warp has `Tiling.rows` by `Tiling.vectors` fragments.
    """

    across: int
    down: int = 1
    width: int = 1
    depth: int = 0
    buffers: int = 1
    instruction: str = ""
    # Whether the rows in shared memory are swizzled. Otherwise they are padded.
    swizzled: bool = False
    # Whether its kernel's scratch stays in registers. The tile then follows from the grid: see `verifiers.resident`.
    resident: bool = False
    # Whether it is a map that rides on its kernel's product. It then has that one's threads and tiles.
    rides: bool = False

    @property
    def unit(self) -> "Instruction | None":
        """The matrix instruction that `instruction` names."""
        if not self.instruction:
            return None
        from ocannlc.formats.targets.matrix import INSTRUCTIONS

        return INSTRUCTIONS[self.instruction]

    @property
    def reads_shared(self) -> bool:
        """Whether its instruction reads shared memory itself, and runs in the background."""
        return (unit := self.unit) is not None and unit.reads_shared

    @property
    def pieces(self) -> int:
        """Into how many its instruction splits each cell of an operand."""
        return unit.pieces if (unit := self.unit) else 1

    @property
    def threads(self) -> int:
        return self.down * self.across * (unit.warp if (unit := self.unit) else 1)

    def tile(self, tiling: "Tiling") -> tuple[int, int]:
        """The rows and columns of the result that a block computes at a time."""
        rows, columns = (unit.rows, unit.columns) if (unit := self.unit) else (1, self.width)
        return self.down * tiling.rows * rows, self.across * tiling.vectors * columns


@frozen
class Launch:
    """One kernel of a plan. It takes a pointer for each of the `arguments`, a space and a place in that.

    The place is an offset in bytes or, for a port, its number among the inputs and then the outputs. No kernel writes a
    weight while a check of its entry holds a fault, so a whole call can be queued before any check is read.

    OpenCL cannot point into a buffer, so there an argument is two parameters: a buffer, and a `ulong` offset in bytes.
    """

    symbol: str
    blocks: int
    threads: int
    # Shared memory that the launch must supply, beyond what the code declares.
    shared_bytes: int
    arguments: tuple[tuple[Literal["weight", "constant", "arena", "port"], int], ...]
    # Whether it may start before the launch ahead of it has ended, because its code waits for that.
    overlaps: bool = False
