from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from ocannlc import driver
from ocannlc.cli import options, streams
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.unit import Unit


class Language(StrEnum):
    LLVM = "llvm"
    ASM = "asm"
    SOURCE = "source"


Emit = Annotated[Language | None, Option("--emit", help="Print code instead of writing an object.")]


def write_code(unit: Unit[Any], settings: Settings, emit: Language | None, output: str) -> None:
    from ocannlc.passes.codegen import gpu_source, listing

    gpu = unit.program.gpu
    if emit is Language.SOURCE and not gpu:
        raise UnsupportedError("only a GPU back end has source code; for the CPU use --emit llvm or --emit asm")
    if emit and gpu:
        if emit is not Language.SOURCE:
            raise UnsupportedError(f"the device's own compiler makes {gpu.backend} machine code; use --emit source")
        streams.write_text(gpu_source(unit.program, gpu), output)
    elif emit:
        streams.write_text("\n".join(listing(unit.program, assembly=emit is Language.ASM)), output)
    else:
        streams.write(driver.codegen(unit, settings), output)


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    emit: Emit = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Generate machine code: scheduled IR to an object."""
    request = options.request(profile, sets, config)
    driver.preload("codegen")
    unit = streams.read(source, "codegen", "scheduled")
    write_code(unit, options.settings_for(request, unit), emit, output)
