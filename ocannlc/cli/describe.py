"""The commands that describe a program, the settings, or this machine."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ocannlc.cli import options, streams
from ocannlc.formats.config.settings import Rank, Request, config_file, resolve
from ocannlc.formats.errors import ConfigError


def show(
    request: Request,
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    as_json: Annotated[bool, Option("--json", help="A summary as JSON.")] = False,
    as_dot: Annotated[bool, Option("--dot", help="A drawing for Graphviz.")] = False,
) -> None:
    """Print IR as text, which every command reads back."""
    from ocannlc.show.dot import draw
    from ocannlc.show.summary import summarise

    resolve(request)
    if as_json and as_dot:
        raise ConfigError("give --json or --dot, not both")
    unit = streams.read(source, "show", with_weights=False)
    if as_json:
        streams.write_text(json.dumps(summarise(unit), indent=2) + "\n", output)
    elif as_dot:
        streams.write_text(draw(unit), output)
    else:
        streams.write_as_text(unit, output)


def config(
    request: Request, as_json: Annotated[bool, Option("--json", help="As {key: {value, source}}.")] = False
) -> None:
    """Print every setting, its value and where that came from."""
    chosen = resolve(request).chosen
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


def machine(
    request: Request,
    output: options.Output = streams.STANDARD,
    calibrate: Annotated[bool, Option("--calibrate", help="Use this machine's measured rates.")] = False,
    again: Annotated[bool, Option("--again", help="Measure them now, even if the cache has them.")] = False,
) -> None:
    """Print the machine as the cost model sees it, as a file for `cpu.machine`."""
    from ocannlc.bench.calibration import with_measured_rates
    from ocannlc.formats.targets.description import show_machine
    from ocannlc.passes.schedule.model import machine_of

    settings = resolve(request)
    described = machine_of(settings)
    if calibrate or again:
        described = with_measured_rates(described, settings.cache, again=again)
    streams.write_text(show_machine(described), output)


def devices(
    request: Request,
    backend: Annotated[str | None, Option(metavar="NAME", help="Only this back end's.")] = None,
    as_json: Annotated[bool, Option("--json", help="A list, with each device's limits.")] = False,
) -> None:
    """List the devices of the GPU back ends, and mark those that `gpu.device` chooses."""
    from ocannlc.show.devices import describe_devices

    settings = resolve(request)
    only = settings.text("backend") if backend else None
    streams.write_text(describe_devices(only, settings.text("gpu.device"), as_json=as_json))
