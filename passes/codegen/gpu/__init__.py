"""Expands a GPU schedule into one source file, and the launches of each entry."""

from collections.abc import Callable, Sequence

from ocannlc.formats.ir.gpu import Gpu, Launch
from ocannlc.formats.ir.objects import Placement
from ocannlc.formats.ir.scheduled import Scheduled
from ocannlc.passes.codegen.common.jobs import EntryTensors
from ocannlc.passes.codegen.gpu.command_buffers import with_launch_plan
from ocannlc.passes.codegen.gpu.dialects import DIALECTS
from ocannlc.passes.codegen.gpu.launches import LaunchWriter


def _prelude(gpu: Gpu) -> str:
    dialect = DIALECTS[gpu.backend]
    names = {"i8": "signed char", "i16": "short", "i32": "int", "i64": dialect.longs[0], "u8": "unsigned char"}
    names |= {"u16": "unsigned short", "u32": "unsigned int", "u64": dialect.longs[1], "f32": "float"}
    lines = [f"// {gpu.backend} for {gpu.arch}, written by ocannlc.", dialect.header]
    lines += (f"typedef {theirs} {ours};" for ours, theirs in names.items())
    return "\n".join(filter(None, lines))


def translate(
    program: Scheduled, gpu: Gpu, placements: Sequence[Placement], tick: Callable[[], None] = lambda: None
) -> tuple[str, list[tuple[Launch, ...]]]:
    """Equal kernels share one function. A kernel with nothing to compute has no function, and no blocks."""
    definitions: dict[str, str] = {}
    functions: dict[str, str] = {}
    plans = []
    for entry in program.entries:
        tensors, launches = EntryTensors(program, placements, entry), []
        for kernels in entry.launches():
            function, launch = LaunchWriter(gpu, definitions, entry, tensors, kernels).written()
            functions[launch.symbol] = function
            launches.append(launch)
            tick()
        plans.append(tuple(launches))
    source = "\n\n".join(filter(None, [_prelude(gpu), *definitions.values(), *functions.values()])) + "\n"
    return with_launch_plan(source, program.entries, plans) if gpu.backend == "metal" else source, plans
