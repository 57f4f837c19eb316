from typing import Annotated

from typer import Option

from ocannlc.cli import options, streams


def command(
    output: options.Output = streams.STANDARD,
    calibrate: Annotated[bool, Option("--calibrate", help="Use this machine's measured rates.")] = False,
    again: Annotated[bool, Option("--again", help="Measure them now, even if the cache has them.")] = False,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Print the machine as the cost model sees it, as a file for `cpu.machine`."""
    from ocannlc.bench.calibration import with_measured_rates
    from ocannlc.formats.targets.description import show_machine
    from ocannlc.passes.schedule.target import machine_of

    settings = options.settings_for(options.request(profile, sets, config))
    machine = machine_of(settings)
    if calibrate or again:
        machine = with_measured_rates(machine, settings.cache, again=again)
    streams.write_text(show_machine(machine), output)
