import sys
from typing import Any

from ocannlc.cli import options, streams
from ocannlc.formats.settings import Settings
from ocannlc.formats.unit import Unit
from ocannlc.harness import pipeline


def scheduled(unit: Unit[Any], settings: Settings, explain: bool) -> Unit[Any]:
    from ocannlc.passes.schedule.explain import explanation

    unit = pipeline.schedule(unit, settings)
    if explain:
        print(*explanation(unit.program), sep="\n", file=sys.stderr)
    return unit


def command(
    source: options.Source = streams.STANDARD,
    output: options.Output = streams.STANDARD,
    backend: options.Backend = None,
    search: options.Search = None,
    budget: options.Budget = None,
    explain: options.Explain = False,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Choose fusion, layouts, tiles and threads: affine to scheduled IR."""
    request = options.request(profile, sets, config, backend=backend, schedule_search=search, schedule_budget=budget)
    pipeline.preload("schedule")
    unit = streams.read(source, "schedule", "affine")
    streams.write(scheduled(unit, options.settings_for(request, unit), explain), output)
