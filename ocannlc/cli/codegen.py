from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from ocannlc import driver
from ocannlc.cli import options, streams
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.unit import Unit


class Language(StrEnum):
    LLVM = "llvm"
    ASM = "asm"
    SOURCE = "source"


Emit = Annotated[Language | None, Option("--emit", help="Print code instead of writing an object.")]


def write_code(unit: Unit[Any], settings: Settings, emit: Language | None, output: str) -> None:
    from ocannlc.passes.codegen import gpu_source, listing

    program, target = unit.program, unit.program.target
    if emit is None:
        streams.write(driver.codegen(unit, settings), output)
    elif isinstance(target, Gpu):
        if emit is not Language.SOURCE:
            raise UnsupportedError(f"the device's own compiler makes {target.backend} machine code; use --emit source")
        streams.write_text(gpu_source(program, target), output)
    else:
        if emit is Language.SOURCE:
            raise UnsupportedError("only a GPU back end has source code; for the CPU use --emit llvm or --emit asm")
        streams.write_text("\n".join(listing(program, target, assembly=emit is Language.ASM)), output)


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
