"""How long a staged product's tile takes: as one of many on a unit, and alone."""

from typing import NamedTuple

from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.targets.gpu_machines import GpuMachine
from ocannlc.passes.common.staging import lag_of


class StagedWork(NamedTuple):
    """A unit's cycles for one term of a tile, by what is kept busy; and for the tile's epilogue and stores."""

    products: float
    # The operations that bring operands to shared memory.
    copies: float
    lines: float
    fetched: float
    epilogue: float
    stores: float

    def busy(self, terms: int, near: bool, blocking: Blocking, machine: GpuMachine) -> float:
        arithmetic = max(self.products, self.copies) if blocking.reads_shared else self.products + self.copies
        looping = terms * machine.overlapped(arithmetic, self.lines, 0 if near else self.fetched)
        return max(looping, self.stores) + self.epilogue

    def for_a_term_alone(self, blocking: Blocking, machine: GpuMachine) -> float:
        slowness = machine.slowness(blocking.threads)
        if blocking.reads_shared:
            return max(self.products, self.copies * slowness, self.lines if blocking.pieces > 1 else 0)
        # A warp's products do not wait for each other, so one warp to a scheduler is enough.
        return self.products * max(slowness / machine.issue_cycles, 1) + self.copies * slowness

    def alone(self, terms: int, load: int, through_registers: bool, blocking: Blocking, machine: GpuMachine) -> float:
        """From a block's start to its end, if nothing else runs on its unit."""
        turns, lag, slowness = terms // blocking.depth, lag_of(blocking), machine.slowness(blocking.threads)
        # Unless a turn's products run on into the next, the pipe drains at each barrier.
        barriers = turns * (1 + blocking.reads_shared - lag)
        computing = terms * self.for_a_term_alone(blocking, machine) + barriers * machine.barrier_cycles
        # With more buffers, later terms are on their way while these are summed. Registers hold only one turn's.
        ahead = min(blocking.buffers - 1 - lag, 1 if through_registers else turns)
        fetching = max(turns - max(ahead, 1), 0) * load / max(ahead, 1) + (terms * self.copies if ahead < 2 else 0)
        looping = machine.overlapped(computing, fetching) if blocking.buffers > 1 else computing + fetching
        return load + looping + machine.overlapped(self.epilogue * slowness, self.stores)
