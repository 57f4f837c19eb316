"""GPU descriptions: the limits that code relies on, and the rates that the cost model uses.

Those of sm_90, and the defaults that all share, were fitted to 2,129 blockings of 22 products on an H100. The rest are
vendors' nominal figures for one typical card of each architecture.
"""

from dataclasses import replace

from ocannlc.formats.errors import ConfigError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.gpu import Backend, Gpu

_K = 1 << 10


@frozen
class GpuMachine:
    """A unit runs whole blocks: it is an SM, a CU or a core. Rates are for each cycle."""

    gpu: Gpu
    units: int
    # What the blocks that are resident on a unit share.
    unit_threads: int
    unit_shared_bytes: int
    # A unit's f32 multiply-adds, and those of its matrix instructions on 16-bit operands.
    lanes: int
    matrix_rate: int
    # The whole device's bytes from memory.
    memory_rate: int
    # The multiply-adds of an instruction that reads shared memory itself.
    group_rate: int = 0
    unit_blocks: int = 16
    unit_registers: int = 64 * _K
    thread_registers: int = 255
    # A unit's bytes from the last cache and to it, and from its shared memory or first cache.
    cache_rate: int = 64
    store_rate: int = 20
    shared_rate: int = 128
    # The fewest bytes that an access to memory moves.
    sector_bytes: int = 32
    load_cycles: int = 500
    barrier_cycles: int = 30
    launch_cycles: int = 3000
    # That a kernel of several nests may touch. Metal has 31 buffers, and some are kept for checks.
    most_tensors: int = 24
    # The turns of a loop whose loads are on their way together.
    turns_in_flight: int = 8
    # The share of the shorter of a unit's work and its waiting that the longer does not hide.
    unhidden: float = 0.2
    # For a thread to find its cells; and to address, load and stage a vector or a lone cell.
    index_operations: int = 12
    fetch_operations: int = 16
    # How much longer a matrix instruction's product takes if a turn has less than a cache line of each row.
    short_line_cost: float = 1.2
    # A unit issues for so many warps at once, and a warp's next operation waits for about so many cycles.
    issuing_warps: int = 4
    issue_cycles: int = 2

    def overlapped(self, *cycles: float) -> float:
        """The time of things that go on side by side."""
        return max(cycles) * (1 - self.unhidden) + sum(cycles) * self.unhidden

    def blocks_on_a_unit(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks it holds at once."""
        by_registers, by_bytes = (
            self.unit_registers // (threads * registers),
            self.unit_shared_bytes // max(shared_bytes, 1),
        )
        return max(min(self.unit_blocks, self.unit_threads // threads, by_registers, by_bytes), 1)

    def slowness(self, threads: int) -> float:
        """How many times longer a lone block's operations take than on a full unit."""
        return max(self.issue_cycles * self.issuing_warps / -(-threads // self.gpu.warp), 1)


def _nvidia(arch: str, units: int, threads: int, shared: int, lanes: int, matrix: int, memory: int) -> GpuMachine:
    # The driver keeps 1 KiB of each block's shared memory.
    gpu = Gpu("cuda", arch, 32, 1024, (shared - 1) * _K, True)
    return GpuMachine(gpu, units, threads, shared * _K, lanes, matrix, memory)


def _amd(arch: str, warp: int, units: int, threads: int, matrix: int, memory: int) -> GpuMachine:
    return GpuMachine(Gpu("hip", arch, warp, 1024, 64 * _K, True), units, threads, 64 * _K, 64, matrix, memory)


MACHINES = (
    GpuMachine(Gpu("opencl", "generic", 32, 256, 32 * _K, True), 32, 1024, 64 * _K, 64, 0, 256, thread_registers=128),
    _nvidia("sm_80", 108, 2048, 164, 64, 1024, 1100),
    _nvidia("sm_86", 82, 1536, 100, 128, 256, 550),
    _nvidia("sm_89", 128, 1536, 100, 128, 256, 400),
    replace(_nvidia("sm_90", 132, 2048, 228, 128, 1400, 1700), group_rate=2048, launch_cycles=1400),
    _nvidia("sm_120", 170, 1536, 100, 128, 256, 750),
    _amd("gfx90a", 64, 104, 2048, 512, 940),
    _amd("gfx942", 64, 304, 2048, 1024, 2500),
    _amd("gfx1100", 32, 96, 1024, 256, 400),
    GpuMachine(
        Gpu("metal", "apple7", 32, 1024, 32 * _K, False), 16, 1024, 64 * _K, 128, 128, 160, thread_registers=128
    ),
)


def machines_of(backend: Backend) -> dict[str, GpuMachine]:
    return {machine.gpu.arch: machine for machine in MACHINES if machine.gpu.backend == backend}


def named_machine(backend: Backend, arch: str) -> GpuMachine:
    if arch not in (known := machines_of(backend)):
        raise ConfigError(
            f"gpu.arch is {arch!r}, which the {backend} back end does not know; choose from {', '.join(known)}, "
            "or leave it at auto on a machine that has the device"
        )
    return known[arch]


def machine_like(gpu: Gpu) -> GpuMachine:
    """A device's own limits, with the rates of the description whose name starts the most like its."""
    known = machines_of(gpu.backend)
    starts = (gpu.arch[:length] for length in range(len(gpu.arch), -1, -1))
    like = next(known[arch] for start in starts for arch in known if arch.startswith(start))
    shared, threads = max(like.unit_shared_bytes, gpu.shared_bytes), max(like.unit_threads, gpu.most_threads)
    return replace(like, gpu=gpu, unit_shared_bytes=shared, unit_threads=threads)
