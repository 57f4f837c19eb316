from ocannlc.cli import options, streams
from ocannlc.harness import pipeline


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Write each tensor as one expression: shaped to affine IR."""
    request = options.request(profile, sets, config)
    pipeline.preload("lower")
    unit = streams.read(source, "lower", "shaped")
    streams.write(pipeline.lower(unit, options.settings_for(request, unit)), output)
