"""The commands that are passes, in the order of a pipeline, and `compile`, which runs them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ocannlc import driver
from ocannlc.cli import options, streams
from ocannlc.cli.options import Output, OutputFile, Source
from ocannlc.cli.streams import STANDARD
from ocannlc.formats.config.settings import Request, Settings, resolve
from ocannlc.formats.errors import ConfigError, InputError, UnsupportedError, suggestion
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.unit import Unit

Emit = Annotated[Literal["llvm", "asm", "source"] | None, Option(help="Print code instead of writing an object.")]
Explain = Annotated[bool, Option("--explain", help="Describe the schedule on standard error.")]


@frozen
class Model:
    """The options that say what `frontend` reads."""

    source: Annotated[
        str | None, Argument(metavar="[SOURCE]", help="A .py, .onnx or .pt2 model.", show_default=False)
    ] = None
    weights: options.Weights = None
    partial_weights: options.PartialWeights = False
    einsum: Annotated[str | None, Option(metavar="SPEC", help="In place of a model: one einsum of inputs a, b, c.")] = (
        None
    )
    operand: Annotated[list[str] | None, Option(metavar="SHAPE...", help="Those of the inputs of --einsum.")] = None

    def graph(self, defines: Sequence[str] | None, select: options.Select, settings: Settings) -> Unit[Any]:
        from ocannlc.passes.frontend.einsum import einsum_graph

        if (self.source is None) == (self.einsum is None) or (self.operand and self.einsum is None):
            raise InputError(
                "give either a .py, .onnx or .pt2 model, or --einsum with --operand and each operand's shape"
            )
        model = self.source if self.einsum is None else einsum_graph(self.einsum, self.operand or ())
        arguments = options.pairs("-D", defines)
        return driver.frontend(model, settings, arguments, self.weights, self.partial_weights, select.selection())


def _input_of(name: str, stage: str, source: str, request: Request) -> tuple[Unit[Any], Settings]:
    """The IR that a pass takes, and its settings. What needs no input comes first, while the pipe is still at work."""
    resolve(request)
    driver.preload(name)
    unit = streams.read(source, name, stage)
    return unit, resolve(request, unit.settings)


def _write_code(unit: Unit[Any], settings: Settings, emit: Emit, output: str) -> None:
    from ocannlc.passes.codegen import gpu_source, listing

    program, target = unit.program, unit.program.target
    if emit is None:
        streams.write(driver.codegen(unit, settings), output)
    elif target.backend == "cpu":
        if emit == "source":
            raise UnsupportedError("only a GPU back end has source code; for the CPU use --emit llvm or --emit asm")
        streams.write_text("\n".join(listing(program, target, assembly=emit == "asm")), output)
    else:
        if emit != "source":
            raise UnsupportedError(f"the device's own compiler makes {target.backend} machine code; use --emit source")
        streams.write_text(gpu_source(program, target), output)


def frontend(
    request: Request,
    model: Model,
    select: options.Select,
    output: OutputFile = STANDARD,
    defines: options.Defines = None,
) -> None:
    """Read a model: .py, .onnx or .pt2 to graph IR."""
    settings = resolve(request)
    streams.write(driver.portable(model.graph(defines, select, settings), settings), output)


def shapes(request: Request, source: Source = STANDARD, output: Output = STANDARD, dims: options.Dims = None) -> None:
    """Infer every size: graph to shaped IR."""
    sizes = options.sizes(dims)
    unit, settings = _input_of("shapes", "graph", source, request)
    streams.write(driver.shapes(unit, settings, sizes), output)


def grad(request: Request, training: options.Grad, source: Source = STANDARD, output: Output = STANDARD) -> None:
    """Add the outputs grad.NAME, or make a training step: shaped to shaped IR."""
    unit, settings = _input_of("grad", "shaped", source, request)
    streams.write(driver.grad(unit, settings, training.wrt or ()), output)


def lower(request: Request, source: Source = STANDARD, output: Output = STANDARD) -> None:
    """Write each tensor as one expression: shaped to affine IR."""
    unit, settings = _input_of("lower", "shaped", source, request)
    streams.write(driver.lower(unit, settings), output)


def schedule(
    request: Request,
    scheduling: options.Schedule,
    source: Source = STANDARD,
    output: Output = STANDARD,
    explain: Explain = False,
    list_rewrites: Annotated[bool, Option("--list-rewrites", help="Print the rewrites in order, and stop.")] = False,
    print_after: Annotated[str | None, Option(metavar="NAME", help="Print the IR after this rewrite, as text.")] = None,
) -> None:
    """Choose fusion, layouts, tiles and threads: affine to scheduled IR."""
    from ocannlc.passes.schedule.rewrites import AFTER_SEARCH, REWRITES

    names = {rewrite.name: rewrite.summary for rewrites in (REWRITES, AFTER_SEARCH) for rewrite in rewrites}
    if list_rewrites:
        width = max(map(len, names))
        streams.write_text("".join(f"{name:<{width}}  {summary}\n" for name, summary in names.items()), output)
        return
    if print_after is not None and print_after not in names:
        raise ConfigError(f"no rewrite is named {print_after!r}{suggestion(print_after, names)}; see --list-rewrites")
    unit, settings = _input_of("schedule", "affine", source, request)
    if print_after is None:
        streams.write(driver.schedule(unit, settings, scheduling.for_driver(explain)), output)
    elif any(rewrite.name == print_after for rewrite in AFTER_SEARCH):
        stopping = replace(scheduling.for_driver(explain), last_rewrite=print_after)
        streams.write_as_text(driver.schedule(unit, settings, stopping), output)
    else:
        streams.write_as_text(driver.after_rewrite(unit, settings, print_after), output)


def codegen(request: Request, source: Source = STANDARD, output: Output = STANDARD, emit: Emit = None) -> None:
    """Generate machine code: scheduled IR to an object."""
    unit, settings = _input_of("codegen", "scheduled", source, request)
    _write_code(unit, settings, emit, output)


def compile(
    request: Request,
    model: Model,
    select: options.Select,
    training: options.Grad,
    scheduling: options.Schedule,
    output: OutputFile = STANDARD,
    defines: options.Defines = None,
    dims: options.Dims = None,
    explain: Explain = False,
    emit: Emit = None,
) -> None:
    """Run every pass in one process: a model to an object. `grad` runs if one of its options is given."""
    settings, sizes = resolve(request), options.sizes(dims)
    shaped = driver.shapes(model.graph(defines, select, settings), settings, sizes)
    affine = driver.lower(driver.grad_if_asked(shaped, settings, training.wrt or ()), settings)
    _write_code(driver.schedule(affine, settings, scheduling.for_driver(explain)), settings, emit, output)
