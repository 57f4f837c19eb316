from ocannlc.cli import options, streams
from ocannlc.harness import pipeline


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    dims: options.Dims = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Infer every size: graph to shaped IR."""
    request, sizes = options.request(profile, sets, config), options.sizes(dims)
    pipeline.preload("shapes")
    unit = streams.read(source, "shapes", "graph")
    streams.write(pipeline.shapes(unit, options.settings_for(request, unit), sizes), output)
