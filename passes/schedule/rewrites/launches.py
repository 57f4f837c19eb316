"""Runs a GPU's small kernels side by side, in one launch, where none needs another's result.

Each kernel moves to the earliest launch that follows all that it waits for. So updates and the gradients of weights
ride along with the backward pass, and Q, K and V with each other.
"""

from dataclasses import replace

from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Scheduled
from ocannlc.formats.ir.verifiers.gpu_legality import launch_problem
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.memory.arena import plan_memory
from ocannlc.passes.schedule.model import GpuModel

# A kernel that takes longer than so many launches gains too little to be given another's registers.
_SMALL = 16
# What a kernel writes is held from its launch on, so it moves back by at most so many.
_FARTHEST = 8
# Metal has 31 buffers, and each input and output takes one.
_MOST_KERNELS, _MOST_PORTS = 32, 24


def _fits(launch: list[Kernel], gpu: Gpu, ports: frozenset[Ref], most_cycles: int) -> bool:
    stages = [nest.stage for kernel in launch for nest in kernel.nests]
    touched = {name for stage in stages for name in (stage.name, *(load.tensor for load in stage.loads))}
    is_small = len(launch) <= _MOST_KERNELS and all(kernel.cycles <= most_cycles for kernel in launch)
    return is_small and len(touched & ports) <= _MOST_PORTS and not launch_problem(launch, gpu)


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
        most_cycles = _SMALL * model.machine.launch_cycles
        number = next((n for n in open_ones if _fits([*launches[n], kernel], model.target, ports, most_cycles)), None)
        if number is None:
            number = len(launches)
            launches.append([])
        launches[number].append(replace(kernel, beside=bool(launches[number])))
        written |= dict.fromkeys(names, number)
        read |= {name: max(read.get(name, -1), number) for name in operands}
        checked = checked if flow.checks.isdisjoint(names) else number
    setup = (kernel for kernel in entry.kernels if kernel.setup)
    return plan_memory(replace(entry, kernels=(*setup, *(kernel for launch in launches for kernel in launch))))
