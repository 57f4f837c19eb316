from typing import Annotated

from typer import Option

from ocannlc import driver
from ocannlc.cli import options, streams
from ocannlc.formats.errors import ConfigError, suggestion

ListRewrites = Annotated[bool, Option("--list-rewrites", help="Print the rewrites in order, and read nothing.")]
PrintAfter = Annotated[
    str | None, Option("--print-after", metavar="NAME", help="Print the IR as text after this rewrite, and stop.")
]


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    backend: options.Backend = None,
    search: options.Search = None,
    budget: options.Budget = None,
    lock: options.Lock = None,
    locked: options.Locked = False,
    explain: options.Explain = False,
    list_rewrites: ListRewrites = False,
    print_after: PrintAfter = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Choose fusion, layouts, tiles and threads: affine to scheduled IR."""
    from ocannlc.passes.schedule.rewrites import REWRITES

    names = [rewrite.name for rewrite in REWRITES]
    if list_rewrites:
        width = max(map(len, names))
        streams.write_text("".join(f"{rewrite.name:<{width}}  {rewrite.summary}\n" for rewrite in REWRITES), output)
        return
    if print_after is not None and print_after not in names:
        raise ConfigError(f"no rewrite is named {print_after!r}{suggestion(print_after, names)}; see --list-rewrites")
    request = options.request(profile, sets, config, backend=backend, schedule_search=search, schedule_budget=budget)
    unit = streams.read(source, "schedule", "affine")
    settings = options.settings_for(request, unit)
    if print_after is None:
        streams.write(driver.schedule(unit, settings, driver.ScheduleOptions(lock, locked, explain)), output)
    else:
        from ocannlc.formats.ir.text.document import show_text

        streams.write_text(show_text(driver.after_rewrite(unit, settings, print_after)), output)
