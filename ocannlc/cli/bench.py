import math
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from ocannlc import driver
from ocannlc.cli import options, run, streams
from ocannlc.cli.groups import Passes, Trial, with_groups
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.results.trace import Trace

TraceFile = Annotated[str | None, Option("--trace", metavar="FILE", help="Write a timeline that Perfetto opens.")]


@with_groups
def command(
    source: run.Source = streams.STANDARD,
    name: Annotated[str | None, Option("--name", help="The rows' name. Default: the file's.")] = None,
    label: Annotated[str, Option("--label", help="Kept in the row for `report`: a commit, say.")] = "",
    as_json: Annotated[bool, Option("--json", help="A line of JSON for each variant in place of the table.")] = False,
    seconds: Annotated[float, Option("--seconds", min=0, max=3600, help="How long to time each variant.")] = 1.0,
    nests: Annotated[bool, Option("--nests", help="Also time the loop nests within each kernel.")] = False,
    trace_file: TraceFile = None,
    weights: options.Weights = None,
    partial_weights: options.PartialWeights = False,
    *,
    trial: Trial,
    passes: Passes,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Check an object's result, and time each of its variants. A model or earlier IR is compiled first."""
    from ocannlc.bench.benchmark import Job, bench
    from ocannlc.bench.building import Recipe, built
    from ocannlc.bench.tables import row_table
    from ocannlc.bench.variants import Variants
    from ocannlc.check.comparison import Tolerance
    from ocannlc.formats.results.bench_rows import row_line
    from ocannlc.runtime.inputs import Supplied, load_weights

    request = passes.request(profile, sets, config)
    if math.isnan(seconds):
        raise ConfigError("--seconds must be a number")
    Tolerance().overridden(trial.rtol, trial.atol)
    supplied, trace = Supplied.read(trial.inputs, options.pairs("--input", trial.singles)), Trace()
    with trace.span("compile" if run.is_model(source) else "input", "read"):
        unit = run.read_source(source, options.pairs("-D", passes.defines), request, "bench")
    settings = options.settings_for(request, unit, running=unit.stage in ("scheduled", "object"))
    differentiates = bool(passes.of or passes.wrt or passes.optimizer)
    schedule_options = driver.ScheduleOptions(passes.lock, passes.locked)
    recipe = Recipe(supplied.arrays, options.sizes(passes.dims), passes.wrt or (), differentiates, schedule_options)
    made = built(unit, settings, recipe, trace)
    with trace.span("compile", "link"):
        program = driver.native(made, settings)
    if weights is not None:
        load_weights(program, weights, partial=partial_weights)
    job = Job(
        name=name or ("program" if source == streams.STANDARD else Path(source).stem),
        label=label,
        source=shlex.join([source, *(f"-D{define}" for define in passes.defines or ())]),
        compiled_from="model" if run.is_model(source) else unit.stage,
        seconds=seconds,
        nests=nests,
    )
    rows = bench(program, Variants(supplied, trial.seed, trial.expect, trial.rtol, trial.atol), settings, trace, job)
    streams.write_text("".join(map(row_line, rows)) if as_json else "\n".join(map(row_table, rows)))
    if trace_file is not None:
        streams.write_text(trace.to_json(f"ocannlc bench {job.name}"), trace_file)
