import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ocannlc.cli import streams
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import ConfigError

Object = Annotated[str, Argument(metavar="[OBJECT]", help="A CPU object. Default: standard input.", show_default=False)]


def export(
    request: Request,
    output: Annotated[str, Option("-o", "--output", metavar="DIR", help="The folder to write to.")],
    source: Object = streams.STANDARD,
    name: Annotated[str | None, Option(help="The files' name, and the prefix in C. Default: the object's.")] = None,
    cc: Annotated[str | None, Option(metavar="COMMAND", help="The target's C compiler. Default: $CC, or cc.")] = None,
) -> None:
    """Turn an object into a C library: a header, libraries, the weights and a main.c."""
    from ocannlc.passes import export as exporting
    from ocannlc.passes.export.c_text import check_name, is_usable_name, word

    resolve(request)
    if output in (streams.STANDARD, ""):
        raise ConfigError("-o must name a folder, because an export is several files")
    if name is None:
        name = stem if is_usable_name(stem := word(Path(source).stem)) else "model"
    check_name(name)
    unit = streams.read(source, "export", "object")
    threads = resolve(request, unit.settings, running=True).threads
    for note in exporting.export(unit, output, name, cc, threads or 0):
        print(f"ocannlc export: {note}", file=sys.stderr)
