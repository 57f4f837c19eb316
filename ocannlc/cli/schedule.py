from ocannlc import driver
from ocannlc.cli import options, streams


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    backend: options.Backend = None,
    search: options.Search = None,
    budget: options.Budget = None,
    lock: options.Lock = None,
    locked: options.Locked = False,
    explain: options.Explain = False,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Choose fusion, layouts, tiles and threads: affine to scheduled IR."""
    request = options.request(profile, sets, config, backend=backend, schedule_search=search, schedule_budget=budget)
    driver.preload("schedule")
    unit = streams.read(source, "schedule", "affine")
    wishes = driver.Wishes(lock, locked, explain)
    streams.write(driver.schedule(unit, options.settings_for(request, unit), wishes), output)
