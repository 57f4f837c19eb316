"""What the cost model is given: the machine, and what the settings allow. Costs are in cycles of one core."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf, prod
from typing import Literal, cast

from ocannlc.formats.config.keys import NONE
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Apply, Const, Load, Position, Reducing, Stage, Step
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import PARTS_OF_WORDS
from ocannlc.formats.ir.gpu import Backend, Gpu
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.targets.description import Machine, read_machine
from ocannlc.formats.targets.gpu_machines import GpuMachine, machine_like, machines_of, named_machine
from ocannlc.formats.targets.machine import EXTENSIONS, QUAD_INSTRUCTIONS, Cpu
from ocannlc.passes.schedule.cpu.processors import describe_target

Budget = int | Literal["minimize"]
FindDevice = Callable[[], tuple[Gpu, int]]
"""Asks a GPU's driver for the device's limits and its number of units."""

# The widest register tile, in vectors.
MOST_VECTORS = 4

# What a scalar function is worth in vector operations, if that is more than one.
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
    **dict.fromkeys(PARTS_OF_WORDS, 2),
    "quad": 6,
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


@frozen
class CpuModel:
    machine: Machine
    threads: int
    # Whether a sum's terms may change their order.
    reorder: bool
    allows_winograd: bool = False
    budget: Budget | None = None
    # Cycles charged for each byte of transient memory, when it is short.
    byte_price: float = 0.0
    # Whether the other operand of a product with integer weights may be rounded to 8 bits.
    quantizes: bool = False
    # Whether all the program's weights fit in the last-level cache, and so are still there at the next call.
    caches_weights: bool = False
    # What the transformed tensors of one of Winograd's convolutions may take; a tight budget lowers it.
    most_winograd_bytes: float = inf

    @property
    def target(self) -> Cpu:
        return self.machine.cpu

    @property
    def uses_winograd(self) -> bool:
        return self.reorder and self.allows_winograd and self.budget != "minimize"


@frozen
class GpuModel:
    machine: GpuMachine
    reorder: bool
    tf32: bool = False
    budget: Budget | None = None
    byte_price: float = 0.0
    # The host's threads.
    threads: int = 1
    # Whether a matrix instruction may keep fewer digits than a sum in f32 does.
    native: bool = False

    @property
    def shares_launches(self) -> bool:
        """Kernels that run side by side hold their memory together, so a budget rules that out."""
        return self.budget is None

    @property
    def target(self) -> Gpu:
        return self.machine.gpu


CostModel = CpuModel | GpuModel


def product_cycles(stage: Stage, model: CostModel) -> float:
    """The multiply-adds of a product alone, on one thread of a CPU or on a whole GPU."""
    points = typical(prod(stage.extents.values()))
    if isinstance(model, GpuModel):
        return points / model.machine.matrix_rate / model.machine.units
    return points / model.target.lanes(DType.F32) / model.machine.vector_ports


def machine_of(settings: Settings) -> Machine:
    target, path = settings.text("cpu.target"), settings.text("cpu.machine")
    return Machine(describe_target(target), target) if path == NONE else read_machine(path, target, describe_target)


def _gpu_machine_of(settings: Settings, find_device: FindDevice) -> GpuMachine:
    """A named architecture needs no driver. Nor does Metal, which has no device here to ask."""
    backend = cast(Backend, settings.text("backend"))
    if not settings.is_auto("gpu.arch"):
        return named_machine(backend, settings.text("gpu.arch"))
    if backend == "metal":
        return next(iter(machines_of(backend).values()))
    try:
        gpu, units = find_device()
    except UnsupportedError as error:
        known = ", ".join(machines_of(backend))
        raise UnsupportedError(f"{error}. To compile without a device, set gpu.arch: {known}") from None
    return replace(machine_like(gpu), units=max(units, 1))


def cost_model(settings: Settings, find_device: FindDevice) -> CostModel:
    reorder, compute = settings.switch("numerics.reorder"), settings.text("precision.compute")
    limit = settings.text("memory.budget")
    budget: Budget | None = None if limit == NONE else "minimize" if limit == "minimize" else int(limit)
    if settings.text("backend") == "cpu":
        if compute == "tf32":
            raise UnsupportedError("precision.compute=tf32 is not supported yet; use f32 or native")
        machine = machine_of(settings)
        if compute != "native":
            exact = {each.feature for each in QUAD_INSTRUCTIONS}.intersection(machine.cpu.features)
            machine = replace(machine, cpu=machine.cpu.with_extensions(exact))
        threads, winograd = settings.whole("threads"), settings.switch("numerics.winograd")
        return CpuModel(machine, threads, reorder, winograd, budget, quantizes=compute == "native")
    from ocannlc.formats.targets.matrix import INSTRUCTIONS

    model = GpuModel(
        _gpu_machine_of(settings, find_device), reorder, compute == "tf32", budget, native=compute == "native"
    )
    has_tf32 = any(each.rounds and each.runs_on(model.target) for each in INSTRUCTIONS.values())
    if model.tf32 and not (reorder and has_tf32):
        raise UnsupportedError(
            "precision.compute=tf32 needs numerics.reorder=true, and a GPU with tf32 instructions, such as sm_80"
        )
    return model


def with_used_extensions(model: CostModel, stages: Iterable[Stage]) -> CostModel:
    """A processor keeps only the extensions that these stages use, so that an object asks for no other."""
    dots = {stage.name: stage.dot for stage in stages if stage.dot}
    used = {dot.arithmetic: name for name, dot in dots.items() if dot.arithmetic.is_narrow}
    for dtype, name in used.items():
        if not (isinstance(model, CpuModel) and model.target.multiplies(dtype)):
            raise UnsupportedError(
                f"{name} is written in {dtype} arithmetic, which needs precision.compute=native and a cpu.target "
                "that has it; cast its operands to f32"
            )
    if isinstance(model, GpuModel):
        return model
    features = {extension.feature for extension in EXTENSIONS if extension.dtype in used} & {*model.target.features}
    if (instruction := model.target.quad_instruction) and any(dot.quads for dot in dots.values()):
        features.add(instruction.feature)
    return replace(model, machine=replace(model.machine, cpu=model.target.with_extensions(features)))
