"""`codegen`: expands a schedule into machine code, and packs the weights beside it."""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ocannlc.formats.cache import CodeCache
from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.calls import unproved_extents
from ocannlc.formats.ir.data import Drawn, Filled
from ocannlc.formats.ir.gpu import Gpu, Launch
from ocannlc.formats.ir.objects import Object, Placement, Plan
from ocannlc.formats.ir.origins import Origins
from ocannlc.formats.ir.program import GRADIENTS, Requirement, without_blocks
from ocannlc.formats.ir.scheduled import Entry, Scheduled, aligned, without_schedule
from ocannlc.formats.targets.machine import Cpu
from ocannlc.formats.tensors.packing import packed_weights
from ocannlc.passes.codegen.kept import kept_by
from ocannlc.passes.common.describe import describe_kernels


def _place_weights(program: Scheduled) -> tuple[tuple[Placement, ...], int]:
    """In the order of their use, so that fetching past one weight's last panel fetches the next weight."""
    uses = [load.tensor for entry in program.entries for _, nest in entry.nests() for load in nest.stage.loads]
    # A replica's gradients stay together and as declared, so that its ranks can sum them in place.
    together = {weight.tensor for weight in program.weights if (weight.name or "").startswith(GRADIENTS)}
    first_use = {tensor: number for number, tensor in enumerate(dict.fromkeys(uses)) if tensor not in together}
    pairs = list(zip(program.weights, program.layouts, strict=True))
    placed, end = {}, 0
    # State that starts empty goes last, where a file can leave it out.
    updated = {update.weight for entry in program.entries for update in entry.updates} - together
    empty = {weight.tensor for weight in program.weights if weight.tensor in updated and weight.data == Filled(0)}
    for weight, layout in sorted(pairs, key=lambda pair: (pair[0].tensor in empty, first_use.get(pair[0].tensor, -1))):
        placed[weight.tensor] = Placement(end, layout)
        end = aligned(end + layout.cells(weight.shape) * weight.dtype.size)
    return tuple(placed[weight.tensor] for weight in program.weights), end


def _plan(program: Scheduled, number: int, launches: tuple[Launch, ...], origins: Origins) -> Plan:
    if (entry := program.entries[number]).control:
        from ocannlc.passes.codegen.control_plan import control_plan

        return control_plan(program, number, origins)
    offsets = {nest.stage.name: nest.storage.offset for _, nest in entry.nests()}
    return Plan(
        describe_kernels(program, entry, origins),
        arena_bytes=entry.bytes_in("arena"),
        scratch_bytes=entry.bytes_in("scratch"),
        constant_bytes=entry.bytes_in("constant"),
        checks=tuple((offsets[check.tensor], check.message) for check in entry.checks),
        kept=tuple(kept_by(entry)),
        launches=launches,
    )


def _with_extents_required(source: Any, entry: Entry) -> Any:
    """The code takes no extent to be negative. Calls are held to that, even if the IR was edited to allow it."""
    needs = (Requirement(0, extent, False, "an axis") for extent in unproved_extents(entry))
    return replace(source, requirements=(*source.requirements, *needs))


def listing(program: Scheduled, cpu: Cpu, *, assembly: bool) -> Iterator[str]:
    """The code of each module, as LLVM IR or as assembly."""
    from ocannlc.passes.codegen.cpu.driver import program_modules
    from ocannlc.passes.codegen.cpu.native import assembly_of

    for module in program_modules(program, cpu, _place_weights(program)[0]):
        yield assembly_of(module, cpu) if assembly else module.write()


def gpu_source(program: Scheduled, gpu: Gpu) -> str:
    from ocannlc.passes.codegen.gpu import translate

    return translate(program, gpu, _place_weights(program)[0])[0]


def _code(
    program: Scheduled,
    placements: tuple[Placement, ...],
    cache: Path,
    tick: Callable[[], None],
    meanwhile: Callable[[], object],
) -> tuple[tuple[bytes, ...], list[tuple[Launch, ...]]]:
    """The code, and each entry's launches. Only a CPU's code needs LLVM to be loaded."""
    if isinstance(program.target, Gpu):
        from ocannlc.passes.codegen.gpu import translate

        source, launches = translate(program, program.target, placements, tick)
        return (source.encode(),), launches
    from ocannlc.passes.codegen.cpu.driver import program_modules
    from ocannlc.passes.codegen.cpu.native import object_files

    modules = program_modules(program, program.target, placements)
    code = object_files(modules, program.target, CodeCache(cache), tick, meanwhile)
    return code, [()] * len(program.entries)


def generate(
    program: Scheduled,
    entries: tuple[shaped.Entry, ...],
    origins: Origins,
    cache: Path,
    tick: Callable[[], None] = lambda: None,
) -> tuple[Object, memoryview]:
    """The object and its weights. `entries` are what the object is to be checked against, if they are known.

    `tick` is called after each module and each weight, and may raise to give up.
    """
    placements, size = _place_weights(program)
    # The weights are packed while other processes compile.
    weights = functools.cache(functools.partial(packed_weights, program.weights, placements, size, tick))
    code, launches = _code(program, placements, cache, tick, meanwhile=weights)
    # A random start stays on record, so that `--weights` can tell whether a parameter still has it.
    held = tuple(w if isinstance(w.data, Drawn) else replace(w, data=None) for w in program.weights)
    source: Any = shaped.Shaped(held, entries) if entries else replace(without_schedule(program), weights=held)
    source = replace(source, entries=tuple(map(_with_extents_required, source.entries, program.entries)))
    plans = tuple(_plan(program, n, launches[n], origins) for n in range(len(without_blocks(program.entries))))
    target = program.target
    if isinstance(target, Gpu):
        # An object asks of its device only what its code uses.
        target = replace(target, has_f64=any(b"typedef double" in text for text in code))
    made = Object(
        source, plans, placements, size, code, sys.platform, target, program.threads, program.search, program.compute
    )
    return made, weights()
