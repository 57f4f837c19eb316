import math
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ocannlc import driver
from ocannlc.cli import options, run, streams
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.results.trace import Trace

Rows = Annotated[
    list[str] | None,
    Argument(metavar="[ROWS]...", help="Bench rows and training logs. Default: standard input.", show_default=False),
]


def bench(
    request: Request,
    trial: options.Trial,
    select: options.Select,
    training: options.Grad,
    scheduling: options.Schedule,
    source: run.Source = streams.STANDARD,
    name: Annotated[str | None, Option("--name", help="The rows' name. Default: the file's.")] = None,
    label: Annotated[str, Option("--label", help="Kept in the row for `report`: a commit, say.")] = "",
    as_json: Annotated[bool, Option("--json", help="A line of JSON for each variant in place of the table.")] = False,
    seconds: Annotated[float, Option("--seconds", min=0, max=3600, help="How long to time each variant.")] = 1.0,
    nests: Annotated[bool, Option("--nests", help="Also time the loop nests within each kernel.")] = False,
    trace: Annotated[str | None, Option(metavar="FILE", help="Write a timeline that Perfetto opens.")] = None,
    defines: options.Defines = None,
    dims: options.Dims = None,
    weights: options.Weights = None,
    partial_weights: options.PartialWeights = False,
) -> None:
    """Check an object's result, and time each of its variants. A model or earlier IR is compiled first."""
    from ocannlc.bench import benchmark
    from ocannlc.bench.building import Recipe, built
    from ocannlc.bench.tables import row_table
    from ocannlc.bench.variants import Variants
    from ocannlc.check.comparison import Tolerance
    from ocannlc.formats.results.bench_rows import row_line
    from ocannlc.runtime.inputs import Supplied, load_weights

    resolve(request)
    if math.isnan(seconds):
        raise ConfigError("--seconds must be a number")
    Tolerance().overridden(trial.rtol, trial.atol)
    supplied, timeline = Supplied.read(trial.inputs, options.pairs("--input", trial.singles)), Trace()
    with timeline.span("compile" if run.is_model(source) else "input", "read"):
        unit = run.read_source(source, options.pairs("-D", defines), select, request, "bench")
    settings = resolve(request, unit.settings, running=unit.stage in ("scheduled", "object"))
    differentiates = training != options.Grad()
    recipe = Recipe(supplied.arrays, options.sizes(dims), training.wrt or (), differentiates, scheduling.for_driver())
    made = built(unit, settings, recipe, timeline)
    with timeline.span("compile", "link"):
        program = driver.native(made, settings)
    if weights is not None:
        load_weights(program, weights, partial=partial_weights)
    choices = {"-D": defines, "--fix=": select.fix, "--output=": select.outputs}
    job = benchmark.Job(
        name=name or ("program" if source == streams.STANDARD else Path(source).stem),
        label=label,
        source=shlex.join([source, *(f"{flag}{word}" for flag, words in choices.items() for word in words or ())]),
        compiled_from="model" if run.is_model(source) else unit.stage,
        seconds=seconds,
        nests=nests,
    )
    variants = Variants(supplied, trial.seed, trial.expect, trial.rtol, trial.atol)
    rows = benchmark.bench(program, variants, settings, timeline, job)
    streams.write_text("".join(map(row_line, rows)) if as_json else "\n".join(map(row_table, rows)))
    if trace is not None:
        streams.write_text(timeline.to_json(f"ocannlc bench {job.name}"), trace)


def report(
    request: Request,
    sources: Rows = None,
    output: options.Output = streams.STANDARD,
    title: Annotated[str, Option(help="The page's heading.")] = "ocannlc report",
) -> None:
    """Plot bench rows and training logs on one self-contained HTML page."""
    from ocannlc.bench.report import page

    resolve(request)
    streams.write_text(page(map(streams.read_bytes, sources or [streams.STANDARD]), title), output)
