import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ocannlc.cli import options, streams
from ocannlc.formats.errors import ConfigError

Object = Annotated[str, Argument(metavar="[OBJECT]", help="A CPU object. Default: standard input.", show_default=False)]
Folder = Annotated[str, Option("-o", "--output", metavar="DIR", help="The folder to write to.")]
Name = Annotated[
    str | None,
    Option("--name", metavar="NAME", help="Of the files, and the prefix in C. Default: the object's, or else model."),
]
Compiler = Annotated[
    str | None, Option("--cc", metavar="COMMAND", help="A C compiler for the object's target. Default: $CC, or cc.")
]


def command(
    output: Folder,
    source: Object = streams.STANDARD,
    name: Name = None,
    compiler: Compiler = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Turn an object into a C library: a header, libraries, the weights and a main.c."""
    from ocannlc.passes.export import export
    from ocannlc.passes.export.c_text import check_name, is_usable_name, word

    request = options.request(profile, sets, config)
    if output in (streams.STANDARD, ""):
        raise ConfigError("-o must name a folder, because an export is several files")
    if name is None:
        name = stem if is_usable_name(stem := word(Path(source).stem)) else "model"
    check_name(name)
    unit = streams.read(source, "export", "object")
    threads = options.settings_for(request, unit, running=True).chosen["threads"]
    for note in export(unit, output, name, compiler, int(threads.value) if threads.rank else 0):
        print(f"ocannlc export: {note}", file=sys.stderr)
