"""`export`: an object as a C library. Its machine code is linked unchanged, with the C in `library/` for a runtime."""

from pathlib import Path

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.unit import Unit
from ocannlc.passes.export import folder, public, tables
from ocannlc.passes.export.toolchain import Toolchain
from ocannlc.passes.export.weights_file import WeightsFile

_SYSTEM_LIBRARIES = ("c", "m", "gcc", "gcc_s")


def _require_exportable(unit: Unit[Object]) -> None:
    program = unit.program
    if program.target.backend != "cpu":
        problem = f"only a CPU object can be exported, and this one is for {program.target.backend}"
        raise UnsupportedError(f"{problem}; compile it with --backend cpu")
    if program.system != "linux":
        raise UnsupportedError(f"only code for Linux can be exported, and this object is for {program.system}")
    if unit.setting("train.replicas") not in (None, 1):
        raise UnsupportedError("a step with train.replicas needs MPI between its kernels; export one built without")


def export(unit: Unit[Object], path: PathLike, name: str, compiler: str | None, threads: int) -> list[str]:
    """Writes the files, and gives notes for the user. The name must have passed `check_name`.

    `threads` is what a context uses unless it is told otherwise, and 0 stands for the cores that it finds.
    """
    _require_exportable(unit)
    program, target = unit.program, Path(path)
    header, stored = target / f"{name}.h", target / f"{name}.weights"
    static, shared = target / f"lib{name}.a", target / f"lib{name}.so"
    folder.require_replaceable(target, (header, static, shared, stored))
    toolchain, weights = Toolchain(program.cpu.architecture, compiler), WeightsFile(unit)
    sources = {"constants.h": tables.constants(), "tables.c": tables.source(program, name, weights, threads)}
    archive, linked = toolchain.libraries(name, sources, program.code)
    files: dict[Path, tuple[bytes | memoryview, ...]] = {
        stored: weights.pieces,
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
