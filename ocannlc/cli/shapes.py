from ocannlc import driver
from ocannlc.cli import options, streams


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
    driver.preload("shapes")
    unit = streams.read(source, "shapes", "graph")
    streams.write(driver.shapes(unit, options.settings_for(request, unit), sizes), output)
