from ocannlc import driver
from ocannlc.cli import options, streams


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    of: options.Of = None,
    wrt: options.Wrt = None,
    optimizer: options.Optimizer = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Add the outputs grad.NAME, or make a training step: shaped to shaped IR."""
    request = options.request(profile, sets, config, train_loss=of, train_optimizer=optimizer)
    driver.preload("grad")
    unit = streams.read(source, "grad", "shaped")
    streams.write(driver.grad(unit, options.settings_for(request, unit), wrt or ()), output)
