from typing import Annotated

from typer import Option

from ocannlc.cli import options, streams
from ocannlc.formats.errors import ConfigError


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    as_json: Annotated[bool, Option("--json", help="A summary as JSON.")] = False,
    as_dot: Annotated[bool, Option("--dot", help="A drawing for Graphviz.")] = False,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Print IR as text, which every command reads back."""
    import json

    from ocannlc.formats.ir.text.document import show_text
    from ocannlc.show.dot import draw
    from ocannlc.show.summary import summarise

    options.request(profile, sets, config)
    if as_json and as_dot:
        raise ConfigError("give --json or --dot, not both")
    unit = streams.read(source, "show")
    text = json.dumps(summarise(unit), indent=2) + "\n" if as_json else draw(unit) if as_dot else show_text(unit)
    streams.write_text(text, output)
