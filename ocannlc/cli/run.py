import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ocannlc import driver
from ocannlc.cli import options, streams
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.files import MODEL_SUFFIXES
from ocannlc.formats.ir.unit import Unit

Source = Annotated[
    str,
    Argument(
        metavar="[SOURCE]", help="IR, or a .py, .onnx or .pt2 model. Default: standard input.", show_default=False
    ),
]
Results = Annotated[
    str | None, Option("-o", metavar="FILE", help="The outputs: .npz, .safetensors, .npy, or - for npz.")
]
FindDivergence = Annotated[
    bool, Option("--find-divergence", help="Name the first tensor that differs from the reference evaluator's.")
]


def is_model(source: str) -> bool:
    return Path(source).suffix.lower() in MODEL_SUFFIXES


def read_source(
    source: str, defines: dict[str, str], select: options.Select, request: Request, command: str
) -> Unit[Any]:
    if is_model(source):
        return driver.frontend(source, resolve(request), defines, None, selection=select.selection())
    if defines:
        raise ConfigError("-D is for .py models, and this is IR")
    if select != options.Select():
        raise ConfigError("--fix and --output are for models, and this is IR. A file to write follows -o")
    return streams.read(source, command)


def run(
    request: Request,
    trial: options.Trial,
    select: options.Select,
    source: Source = streams.STANDARD,
    output: Results = None,
    dims: options.Dims = None,
    defines: options.Defines = None,
    weights: options.Weights = None,
    partial_weights: options.PartialWeights = False,
    reference: Annotated[bool, Option("--reference", help="Run on the reference evaluator.")] = False,
    find_divergence: FindDivergence = False,
) -> None:
    """Run a model or an object natively, or earlier IR on the reference evaluator."""
    from ocannlc.check.comparison import Tolerance, check_outputs, count_compared
    from ocannlc.check.expected import read_expected
    from ocannlc.check.tolerances import output_tolerances
    from ocannlc.formats.tensors import arrays
    from ocannlc.formats.tensors.numpy_files import write_npz
    from ocannlc.runtime.inputs import Supplied, load_weights, refuse_to_replace_weights

    resolve(request)
    expect, rtol, atol = trial.expect, trial.rtol, trial.atol
    tolerance = Tolerance().overridden(rtol, atol)
    sizes, checked = options.sizes(dims), expect is not None or find_divergence
    if not checked and (rtol, atol) != (None, None):
        raise ConfigError("--rtol and --atol need --expect or --find-divergence; without either nothing is checked")
    if output is not None:
        arrays.array_suffix(output)
    unit = read_source(source, options.pairs("-D", defines), select, request, "run")
    is_native = not reference and (is_model(source) or unit.stage == "object")
    if find_divergence and not is_native:
        raise ConfigError("--find-divergence checks native code, so it takes a model or an object, and no --reference")
    settings, graph = resolve(request, unit.settings, running=True), None
    supplied = Supplied.read(trial.inputs, options.pairs("--input", trial.singles))
    if unit.stage == "graph":
        from ocannlc.runtime.sizes import bind_sizes

        graph = unit.program
        unit = driver.shapes(unit, settings, bind_sizes(graph, supplied.arrays, sizes))
        unit = driver.from_shaped(unit, settings) if is_native else unit
    elif sizes:
        raise ConfigError(f"--dim is for a model or graph IR, and {unit.stage} IR takes any free sizes from its inputs")
    program = driver.runnable(unit, settings, reference=reference)
    if weights is not None:
        load_weights(program, weights, partial=partial_weights)
    if output is not None and output != streams.STANDARD:
        refuse_to_replace_weights(program, output)
    expected = None if expect is None else read_expected(expect, program)
    given = supplied.inputs_of(program, trial.input_seed if trial.random_inputs else None)
    if find_divergence:
        from ocannlc.check.divergence import checked_call

        results, compared = checked_call(program, given, tolerance, graph)
        print(f"ocannlc run: no divergence in {compared} stored tensors", file=sys.stderr)
    else:
        results = program.run(*program.bind(given))
    if output == streams.STANDARD:
        with streams.destination(output) as file:
            write_npz(results, file)
    elif output is not None:
        arrays.write_arrays(results, output)
    elif not checked:
        streams.write_text(arrays.show_arrays(results))
    if expected is not None:
        tolerances = output_tolerances(program, program.entries[0], settings, rtol, atol, by_reference=False)
        check_outputs(results, expected, tolerances)
        count_compared(expected)
        print(f"ocannlc run: {', '.join(expected)} as expected", file=sys.stderr)
