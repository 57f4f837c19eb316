import json
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ocannlc.cli import options, streams
from ocannlc.harness import pipeline

Object = Annotated[str, Argument(metavar="[OBJECT]", help="Default: standard input.", show_default=False)]


def command(
    source: Object = streams.STANDARD,
    name: Annotated[str | None, Option("--name", help="The row's name. Default: the file's.")] = None,
    as_json: Annotated[bool, Option("--json", help="One line of JSON in place of the table.")] = False,
    seconds: Annotated[float, Option("--seconds", min=0, max=3600, help="How long to keep timing.")] = 1.0,
    inputs: options.Inputs = None,
    singles: options.Input = None,
    random_inputs: options.RandomInputs = False,
    input_seed: options.InputSeed = 0,
    weights: options.Weights = None,
    expect: options.Expect = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Check an object's result, and time it."""
    from ocannlc.formats.arrays import read_arrays
    from ocannlc.harness.bench import bench, table
    from ocannlc.harness.checking import Tolerance, read_expected
    from ocannlc.harness.inputs import gather_inputs

    request, tolerance = options.request(profile, sets, config), Tolerance.of(rtol, atol)
    unit = streams.read(source, "bench", "object")
    start = time.perf_counter()
    program = pipeline.native(unit, options.settings_for(request, unit, running=True))
    loading = time.perf_counter() - start
    if weights is not None:
        program.weights.assign(read_arrays(weights))
    seed = input_seed if random_inputs or not (inputs or singles) else None
    given = gather_inputs(program, inputs, options.pairs("--input", singles), seed)
    expected = None if expect is None else read_expected(expect, program)
    name = name or ("program" if source == streams.STANDARD else Path(source).stem)
    row = bench(program, given, expected, tolerance, name=name, seconds=seconds, compile_seconds=loading)
    streams.write_text((json.dumps(row) if as_json else table(row)) + "\n")
