"""From the settings to the cost model of a CPU or a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from ocannlc.formats.config.keys import NONE
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.gpu import Backend, Gpu
from ocannlc.formats.targets.description import Machine, read_machine
from ocannlc.formats.targets.gpu_machines import GpuMachine, machine_like, machines_of, named_machine
from ocannlc.formats.targets.machine import EXTENSIONS
from ocannlc.passes.schedule.cpu.processors import describe_target
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.search.model import CostModel, CpuModel, GpuModel

FindDevice = Callable[[], tuple[Gpu, int]]
"""Asks a GPU's driver for the device's limits and its number of units."""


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
    if settings.text("backend") == "cpu":
        if compute == "tf32":
            raise UnsupportedError("precision.compute=tf32 is not supported yet; use f32 or native")
        machine = machine_of(settings)
        cpu = machine.cpu if compute == "native" else machine.cpu.with_extensions(())
        return CpuModel(replace(machine, cpu=cpu), settings.whole("threads"), reorder)
    from ocannlc.formats.targets.matrix import INSTRUCTIONS

    model = GpuModel(_gpu_machine_of(settings, find_device), reorder, tf32=compute == "tf32")
    if model.tf32 and not (
        reorder and any(each.rounds and each.runs_on(model.target) for each in INSTRUCTIONS.values())
    ):
        raise UnsupportedError(
            "precision.compute=tf32 needs numerics.reorder=true, and a GPU with tf32 instructions, such as sm_80"
        )
    return model


def with_used_extensions(model: CostModel, flows: Sequence[Flow]) -> CostModel:
    """A processor keeps only the 16-bit arithmetic that these entries use, so that an object asks for no other."""
    stages = (stage for flow in flows for stage in flow.stages)
    used = {dot.arithmetic: stage.name for stage in stages if (dot := stage.dot) and dot.arithmetic.is_narrow}
    for dtype, name in used.items():
        if not (isinstance(model, CpuModel) and model.target.multiplies(dtype)):
            raise UnsupportedError(
                f"{name} is written in {dtype} arithmetic, which needs precision.compute=native and a cpu.target "
                "that has it; cast its operands to f32"
            )
    if isinstance(model, GpuModel):
        return model
    features = {extension.feature for extension in EXTENSIONS if extension.dtype in used} & {*model.target.features}
    return replace(model, machine=replace(model.machine, cpu=model.target.with_extensions(features)))
