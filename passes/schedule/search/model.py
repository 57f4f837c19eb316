"""The cost model's inputs. Costs are in cycles of one core."""

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Apply, Const, Load, Position, Reducing, Stage, Step
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.targets.description import Machine
from ocannlc.formats.targets.gpu_machines import GpuMachine
from ocannlc.formats.targets.machine import Cpu

# The widest register tile, in vectors.
MOST_VECTORS = 4

_OPERATIONS = {
    "exp": 16,
    "log": 24,
    "log1p": 44,
    "tanh": 30,
    "erf": 25,
    "sigmoid": 20,
    "div": 16,
    "sqrt": 24,
    "max": 2,
    "min": 2,
    # In f64, so on twice the vectors.
    **dict.fromkeys(("sin", "cos", "pow"), 140),
    # A call to the C library for each lane.
    "rem": 600,
}


def operations(step: Step) -> int:
    """How many vector operations a step is worth, its memory access aside."""
    if isinstance(step, Const | Load):
        return 0
    if isinstance(step, Apply):
        return _OPERATIONS.get(step.function, 1)
    if isinstance(step, Reducing):
        return _OPERATIONS.get(step.reduction, 1)
    return 3 if isinstance(step, Position) else 1


def unwidened(stage: Stage, operand: int) -> int:
    """The narrow step that an operand only widens, or else the operand."""
    match stage.body[operand]:
        case Apply(_, "cast", (source,)) if stage.body[source].dtype.is_narrow:
            return source
    return operand


@frozen
class CpuModel:
    machine: Machine
    threads: int
    reorder: bool
    # Cycles charged for each byte of transient memory, when it is short.
    byte_price: float = 0.0

    @property
    def target(self) -> Cpu:
        return self.machine.cpu


@frozen
class GpuModel:
    machine: GpuMachine
    reorder: bool
    tf32: bool = False
    byte_price: float = 0.0

    @property
    def target(self) -> Gpu:
        return self.machine.gpu

    @property
    def threads(self) -> int:
        return 1


CostModel = CpuModel | GpuModel
