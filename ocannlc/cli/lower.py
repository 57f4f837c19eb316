from ocannlc import driver
from ocannlc.cli import options, streams


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Write each tensor as one expression: shaped to affine IR."""
    request = options.request(profile, sets, config)
    driver.preload("lower")
    unit = streams.read(source, "lower", "shaped")
    streams.write(driver.lower(unit, options.settings_for(request, unit)), output)
