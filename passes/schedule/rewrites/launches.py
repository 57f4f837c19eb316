"""Runs a GPU's small kernels side by side, in one launch, where none needs another's result.

Each kernel moves to the earliest launch that follows all that it waits for. So updates and the gradients of weights
ride along with the backward pass, and Q, K and V with each other.
"""

from dataclasses import replace

from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Scheduled
from ocannlc.formats.ir.verifiers.gpu_legality import has_barriers, launch_problem
from ocannlc.formats.targets.gpu_machines import GpuMachine
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.gpu.resident import room_of
from ocannlc.passes.schedule.memory.arena import plan_memory
from ocannlc.passes.schedule.model import GpuModel

# A kernel that takes longer than so many launches gains too little to be given another's registers.
_SMALL = 32
# With half as many blocks on a unit, a kernel is taken to run this much longer.
_CROWDING = 0.3
# What a kernel writes is held from its launch on, so it moves back by at most so many.
_FARTHEST = 8
# Metal has 31 buffers, and each input and output takes one.
_MOST_KERNELS, _MOST_PORTS = 32, 24


def _lost_cycles(launch: list[Kernel], machine: GpuMachine) -> float:
    """Every block takes the room of the largest, so the others' kernels have fewer on a unit at once."""
    needs = [room_of(kernel) for kernel in launch]
    threads, together = max(need[0] for need in needs), machine.blocks_on_a_unit(*map(max, *needs))
    lost = 0.0
    for kernel, need in zip(launch, needs, strict=True):
        alone = min(machine.blocks_on_a_unit(*need), -(-kernel.tasks // machine.units))
        shared = together * (1 if has_barriers(kernel, machine.gpu) else threads // kernel.threads)
        lost += max(kernel.cycles - machine.launch_cycles, 0) * max(alone / shared - 1, 0) * _CROWDING
    return lost


def _fits(launch: list[Kernel], machine: GpuMachine, ports: frozenset[Ref]) -> bool:
    stages = [nest.stage for kernel in launch for nest in kernel.nests]
    touched = {name for stage in stages for name in (stage.name, *(load.tensor for load in stage.loads))}
    is_small = len(launch) <= _MOST_KERNELS and all(x.cycles <= _SMALL * machine.launch_cycles for x in launch)
    if not is_small or len(touched & ports) > _MOST_PORTS or launch_problem(launch, machine.gpu):
        return False
    return _lost_cycles(launch, machine) <= (len(launch) - 1) * (machine.launch_cycles + 2 * machine.load_cycles)


def side_by_side(entry: Entry, flow: Flow, program: Scheduled) -> Entry:
    if not (isinstance(model := flow.model, GpuModel) and model.shares_launches):
        return entry
    ports, targets = (
        frozenset(port.tensor for port in entry.inputs + entry.outputs),
        {u.tensor: u.weight for u in entry.updates},
    )
    launches: list[list[Kernel]] = []
    # The number of the launch that writes each stage, of the last that reads each tensor, and of the last check's.
    written, read, checked = dict[Ref, int](), dict[Ref, int](), -1
    for kernel in (kernel for kernel in entry.kernels if not kernel.setup):
        names, operands = [n.stage.name for n in kernel.nests], [x.tensor for n in kernel.nests for x in n.stage.loads]
        awaited = [written.get(name, -1) for name in operands]
        awaited += [max(read.get(targets[name], -1), checked) for name in names if name in targets]
        # Checks keep their order, so that the same fault is reported.
        awaited += [checked - 1 for name in names if name in flow.checks]
        open_ones = range(max(max(awaited, default=-1) + 1, len(launches) - _FARTHEST, 0), len(launches))
        number = next((n for n in open_ones if _fits([*launches[n], kernel], model.machine, ports)), None)
        if number is None:
            number = len(launches)
            launches.append([])
        launches[number].append(replace(kernel, beside=bool(launches[number])))
        written |= dict.fromkeys(names, number)
        read |= {name: max(read.get(name, -1), number) for name in operands}
        checked = checked if flow.checks.isdisjoint(names) else number
    setup = (kernel for kernel in entry.kernels if kernel.setup)
    return plan_memory(replace(entry, kernels=(*setup, *(kernel for launch in launches for kernel in launch))))
