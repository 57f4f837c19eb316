from typing import Annotated

from typer import Option

from ocannlc.cli import options, streams


def command(
    backend: Annotated[str | None, Option("--backend", metavar="NAME", help="Only this back end's.")] = None,
    as_json: Annotated[bool, Option("--json", help="A list, with each device's limits.")] = False,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """List the devices of the GPU back ends, and mark those that `gpu.device` chooses."""
    from ocannlc.show.devices import Survey

    settings = options.settings_for(options.request(profile, sets, config, backend=backend))
    survey = Survey(settings.text("backend") if backend else None, settings.text("gpu.device"))
    streams.write_text(survey.to_json() if as_json else survey.table())
