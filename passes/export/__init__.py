"""`export`: an object as a C library. Its machine code is linked unchanged, with the C in `library/` for a runtime."""

from dataclasses import dataclass
from pathlib import Path

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.unit import Unit
from ocannlc.passes.export import folder, public, tables
from ocannlc.passes.export.c_text import check_name
from ocannlc.passes.export.toolchain import Toolchain
from ocannlc.passes.export.weights_file import WeightsFile

_SYSTEM_LIBRARIES = ("c", "m", "gcc", "gcc_s")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """`threads` is what a context uses unless it is told otherwise, and 0 stands for the cores that it finds."""

    name: str
    compiler: str | None = None
    threads: int = 0


def _require_exportable(unit: Unit[Object]) -> None:
    program = unit.program
    if program.target.backend != "cpu":
        problem = f"only a CPU object can be exported, and this one is for {program.target.backend}"
        raise UnsupportedError(f"{problem}; compile it with --backend cpu")
    if program.system != "linux":
        raise UnsupportedError(f"only code for Linux can be exported, and this object is for {program.system}")
    if unit.setting("train.replicas") not in (None, 1):
        raise UnsupportedError("a step with train.replicas needs MPI between its kernels; export one built without")


def export(unit: Unit[Object], path: PathLike, options: ExportOptions) -> list[str]:
    """Gives notes for the user."""
    check_name(name := options.name)
    _require_exportable(unit)
    program, target = unit.program, Path(path)
    header, static, shared, stored = (
        target / file for file in (f"{name}.h", f"lib{name}.a", f"lib{name}.so", f"{name}.weights")
    )
    folder.require_replaceable(target, (header, static, shared, stored))
    toolchain = Toolchain.find(program.cpu.architecture, options.compiler)
    weights = WeightsFile.of(unit)
    sources = {"constants.h": tables.constants(), "tables.c": tables.program(program, name, weights, options.threads)}
    archive, linked = toolchain.libraries(name, sources, program.code)
    files: dict[Path, tuple[bytes | memoryview, ...]] = {
        stored: weights.pieces(),
        static: (archive,),
        shared: (linked,),
        header: (public.header(program, name),),
    }
    example, starter = target / "main.c", public.example(name)
    if not (example.exists() or example.is_symlink()):
        files[example] = (starter,)
    folder.write_together(target, files)
    notes = [] if folder.holds(example, starter) else [f"{example} was there already, and is left as it is"]
    if name in _SYSTEM_LIBRARIES:
        notes.append(f"warning: with -L, lib{name} would hide the system's own, so link it by its path")
    return notes
