import json
from typing import Annotated

from typer import Option

from ocannlc.cli import options, streams


def command(
    as_json: Annotated[bool, Option("--json", help="As {key: {value, source}}.")] = False,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Print every setting, its value and where that came from."""
    chosen = options.settings_for(options.request(profile, sets, config)).chosen
    if as_json:
        lines = [json.dumps({key: {"value": s.value, "source": s.source} for key, s in chosen.items()}, indent=2)]
    else:
        shown = {key: json.dumps(s.value, ensure_ascii=False).strip('"') for key, s in chosen.items()}
        lines = [f"{key:<18} {shown[key]:<18} {setting.source}" for key, setting in chosen.items()]
    streams.write_text("\n".join([*lines, ""]))
