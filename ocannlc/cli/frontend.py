from typing import TYPE_CHECKING, Annotated

from typer import Argument

from ocannlc import driver
from ocannlc.cli import options, streams
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.unit import Unit

if TYPE_CHECKING:
    from ocannlc.formats.ir.graph import Graph

Model = Annotated[str | None, Argument(metavar="[SOURCE]", help="A .py or .onnx model.", show_default=False)]


def read_graph(
    source: str | None,
    einsum: str | None,
    operands: list[str] | None,
    defines: list[str] | None,
    weights: str | None,
    partial_weights: bool,
    settings: Settings,
) -> "Unit[Graph]":
    from ocannlc.passes.frontend.einsum import einsum_graph

    if (source is None) == (einsum is None) or (operands and einsum is None):
        raise InputError("give either a .py or .onnx model, or --einsum with --operand and a shape for each operand")
    model = source if einsum is None else einsum_graph(einsum, operands or ())
    return driver.frontend(model, settings, options.pairs("-D", defines), weights, partial_weights)


def command(
    source: Model = None,
    output: options.Output = streams.STANDARD,
    defines: options.Defines = None,
    weights: options.Weights = None,
    partial_weights: options.PartialWeights = False,
    einsum: options.Einsum = None,
    operands: options.Operands = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Read a model: .py or .onnx to graph IR."""
    settings = options.settings_for(options.request(profile, sets, config))
    unit = read_graph(source, einsum, operands, defines, weights, partial_weights, settings)
    streams.write(driver.portable(unit, settings), output)
