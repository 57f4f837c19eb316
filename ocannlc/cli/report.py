from typing import Annotated

from typer import Argument, Option

from ocannlc.cli import options, streams

Sources = Annotated[
    list[str] | None,
    Argument(metavar="[ROWS]...", help="Bench rows and training logs. Default: standard input.", show_default=False),
]


def command(
    sources: Sources = None,
    output: options.Output = streams.STANDARD,
    title: Annotated[str, Option("--title", help="The page's heading.")] = "ocannlc report",
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Plot bench rows and training logs on one self-contained HTML page."""
    from ocannlc.bench.report import page

    options.request(profile, sets, config)
    streams.write_text(page(map(streams.read_bytes, sources or [streams.STANDARD]), title), output)
