import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ocannlc.cli import options, streams
from ocannlc.formats.config.settings import Rank, config_file


def command(
    as_json: Annotated[bool, Option("--json", help="As {key: {value, source}}.")] = False,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Print every setting, its value and where that came from."""
    chosen = options.settings_for(request := options.request(profile, sets, config)).chosen
    sources = {key: setting.source for key, setting in chosen.items()}
    if path := config_file(request):
        # IR records only the file's name, so that its bytes repeat in any folder.
        where = path.name if path.parent == Path.cwd() else path
        sources |= {key: f"file {where}" for key, setting in chosen.items() if setting.rank == Rank.FILE}
    if as_json:
        lines = [json.dumps({key: {"value": s.value, "source": sources[key]} for key, s in chosen.items()}, indent=2)]
    else:
        shown = {key: s.value if isinstance(s.value, str) else json.dumps(s.value) for key, s in chosen.items()}
        lines = [f"{key:<{max(map(len, chosen))}} {shown[key]:<18} {sources[key]}" for key in chosen]
    streams.write_text("\n".join([*lines, ""]))
