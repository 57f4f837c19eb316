import sys
from typing import Annotated

from typer import Option

from ocannlc.cli import options, streams
from ocannlc.formats.errors import ConfigError
from ocannlc.harness import pipeline

Results = Annotated[
    str | None,
    Option("-o", "--output", metavar="FILE", help="Write the outputs: .npz, .safetensors, .npy, or - for npz."),
]


def command(
    source: options.Source = streams.STANDARD,
    output: Results = None,
    inputs: options.Inputs = None,
    singles: options.Input = None,
    random_inputs: options.RandomInputs = False,
    input_seed: options.InputSeed = 0,
    weights: options.Weights = None,
    expect: options.Expect = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    reference: Annotated[
        bool, Option("--reference", help="Run an object's source on the reference evaluator.")
    ] = False,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Run an object natively, or earlier IR on the reference evaluator."""
    from ocannlc.formats import arrays
    from ocannlc.harness.checking import Tolerance, check_outputs, read_expected
    from ocannlc.harness.inputs import gather_inputs

    request, tolerance = options.request(profile, sets, config), Tolerance.of(rtol, atol)
    if expect is None and (rtol, atol) != (None, None):
        raise ConfigError("--rtol and --atol need --expect; without it nothing is checked")
    if output is not None:
        arrays.array_suffix(output)
    unit = streams.read(source, "run", *pipeline.RUNNABLE)
    program = pipeline.runnable(unit, options.settings_for(request, unit, running=True), reference=reference)
    if weights is not None:
        program.weights.assign(arrays.read_arrays(weights))
    expected = None if expect is None else read_expected(expect, program)
    given = gather_inputs(program, inputs, options.pairs("--input", singles), input_seed if random_inputs else None)
    results = program(**given)
    if output == streams.STANDARD:
        with streams.destination(output) as file:
            arrays.write_npz(results, file)
    elif output is not None:
        arrays.write_arrays(results, output)
    elif expected is None:
        streams.write_text(arrays.show_arrays(results))
    if expected is not None:
        check_outputs(results, expected, tolerance)
        print(f"ocannlc run: {', '.join(expected)} as expected", file=sys.stderr)
