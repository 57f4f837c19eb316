from pathlib import Path
from typing import Annotated

from typer import Option

from ocannlc import driver
from ocannlc.cli import options, run, streams
from ocannlc.cli.groups import Passes, Trial, with_groups
from ocannlc.formats.results.trace import Trace

TraceFile = Annotated[str | None, Option("--trace", metavar="FILE", help="Write a timeline that Perfetto opens.")]


@with_groups
def command(
    source: run.Source = streams.STANDARD,
    name: Annotated[str | None, Option("--name", help="The row's name. Default: the file's.")] = None,
    label: Annotated[str, Option("--label", help="Kept in the row for `report`: a commit, say.")] = "",
    as_json: Annotated[bool, Option("--json", help="One line of JSON in place of the table.")] = False,
    seconds: Annotated[float, Option("--seconds", min=0, max=3600, help="How long to keep timing, at least.")] = 1.0,
    trace_file: TraceFile = None,
    weights: options.Weights = None,
    *,
    trial: Trial,
    passes: Passes,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Check an object's result, and time it. A model or earlier IR is compiled first."""
    from ocannlc.bench.benchmark import bench
    from ocannlc.bench.building import Recipe, built
    from ocannlc.bench.calls import Call, Fixture
    from ocannlc.check.comparison import Tolerance
    from ocannlc.check.expected import read_expected
    from ocannlc.formats.results.bench_rows import row_line
    from ocannlc.formats.tensors.arrays import read_arrays
    from ocannlc.runtime.inputs import Supplied
    from ocannlc.show.tables import row_table

    request = passes.request(profile, sets, config)
    Tolerance().overridden(trial.rtol, trial.atol)
    if trace_file is not None:
        streams.protect(trace_file, source, trial.inputs, trial.expect, weights, passes.lock)
    supplied, trace = Supplied.read(trial.inputs, options.pairs("--input", trial.singles)), Trace()
    with trace.span("compile" if run.is_model(source) else "input", "read"):
        unit = run.read_source(source, options.pairs("-D", passes.defines), request, "bench")
    settings = options.settings_for(request, unit, running=unit.stage in ("scheduled", "object"))
    differentiates = bool(passes.of or passes.wrt or passes.optimizer)
    wishes = driver.Wishes(passes.lock, passes.locked)
    recipe = Recipe(supplied.arrays, options.sizes(passes.dims), passes.wrt or (), differentiates, wishes)
    made = built(unit, settings, recipe, trace)
    with trace.span("compile", "link"):
        program = driver.native(made, settings)
    if weights is not None:
        program.weights.assign(read_arrays(weights))
    given = supplied.inputs_of(program, trial.seed)
    expected = None if trial.expect is None else read_expected(trial.expect, program)
    call = Call(program, Fixture(given, expected, trial.rtol, trial.atol))
    name = name or ("program" if source == streams.STANDARD else Path(source).stem)
    origin = "model" if run.is_model(source) else unit.stage
    row = bench(call, settings, trace, name=name, label=label, seconds=seconds, compiled_from=origin)
    streams.write_text(row_line(row) if as_json else row_table(row))
    if trace_file is not None:
        streams.write_text(trace.to_json(f"ocannlc bench {name}"), trace_file)
