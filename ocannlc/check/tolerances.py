"""The default tolerance of each precision, and which precision a program's output has."""

from collections.abc import Collection
from dataclasses import replace

from ocannlc.check.comparison import Tolerance
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import Port
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.dependence import downstream, function_of, sources_of, upstream
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.program import AnyEntry, Program

_ROUNDOFF = {
    "tf32": 2.0**-11,
    "f16": 2.0**-11,
    "bf16": 2.0**-8,
    "e4m3": 2.0**-4,
    "e5m2": 2.0**-3,
    # A step is a share of a group's largest value, and so is larger beside the usual one.
    "int8": 2.0**-6,
    "int4": 2.0**-4,
}
_SIXTEEN_BITS = ("f16", "bf16")
# Only weights are stored in 8 bits or fewer.
_BESIDE_WEIGHTS = {"e4m3": "bf16", "e5m2": "bf16"}
_INTEGERS = {"byte": "int8", "nibble": "int4"}
# In roundoffs. Rounding every product of a four-layer GPT gives 9 in the worst cell, and 1.4 over all cells.
_WORST_CELL, _ALL_CELLS = 32, 4
# Native arithmetic rounds each term, and not only each stored result.
_NATIVE_GROWTH = 4
_TO_CODES = ("cast", "add", "min", "max")
_F64 = Tolerance(1e-9, precision="f64")


def default_tolerance(rounded: Collection[str] = (), native: Collection[str] = ()) -> Tolerance:
    """The tolerance of a result if values are `rounded` to some types, and arithmetic is `native` to some."""
    roundoffs = {name: roundoff for name, roundoff in _ROUNDOFF.items() if name in rounded}
    roundoffs |= {f"native {name}": _NATIVE_GROWTH * _ROUNDOFF[name] for name in _SIXTEEN_BITS if name in native}
    if not roundoffs:
        return Tolerance()
    name, roundoff = max(roundoffs.items(), key=lambda item: item[1])
    return Tolerance(_WORST_CELL * roundoff, rms=_ALL_CELLS * roundoff, precision=name)


def _cast_types(entry: AnyEntry) -> set[str]:
    if isinstance(entry, shaped.Entry):
        operations = ((node.dtype, node.operation) for node in entry.nodes)
        return {str(dtype) for dtype, op in operations if isinstance(op, shaped.Pointwise) and op.function == "cast"}
    steps = (step for stage in entry.stages for step in stage.body)
    return {str(step.dtype) for step in steps if isinstance(step, affine.Apply) and step.function == "cast"}


def quantizers_in(entry: AnyEntry) -> set[Ref]:
    """The nodes that round a float on its way to a byte. Near a tie, the last bit of the float decides a whole step."""
    nodes = entry.nodes if isinstance(entry, shaped.Entry) else ()
    codes = (node.name for node in nodes if node.dtype.is_integer and node.dtype.size == 1)
    before = upstream(nodes, codes, lambda node: sources_of(node) if function_of(node) in _TO_CODES else ())
    return {node.name for node in nodes if node.name in before and function_of(node) == "round"}


def quantizes_operands(program: Program) -> bool:
    """Whether its code may round the other operand of integer weights, which the reference evaluator does not."""
    unit = program.unit if isinstance(program, CompiledProgram) else None
    return unit is not None and "i8" in unit.program.compute and unit.setting("precision.compute") == "native"


def _computes_in_f64(entry: AnyEntry) -> bool:
    if not isinstance(entry, shaped.Entry):
        return False
    return {node.dtype for node in entry.nodes if node.dtype.is_float} == {DType.F64}


def output_tolerances(
    program: Program,
    entry: AnyEntry,
    settings: Settings,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    by_reference: bool = True,
) -> dict[str, Tolerance]:
    """The narrowest type that values are rounded to sets the tolerance, unless the user gives `rtol` or `atol`."""
    storage, compute = settings.text("precision.storage"), settings.text("precision.compute")
    # The reference evaluator reads the object's own weights, so against it their rounding is no error.
    rounded = {compute, _BESIDE_WEIGHTS.get(storage, storage) if by_reference else storage, *_cast_types(entry)}
    # Not every weight can be stored as integers, so what counts is those that are.
    rounded -= set(_INTEGERS.values())
    rounded.update(_INTEGERS[w.grouping.part] for w in program.declared_weights if w.grouping and not by_reference)
    data = {str(port.dtype) for port in entry.inputs} | {str(weight.dtype) for weight in program.declared_weights}
    native = rounded | data if compute == "native" else set()
    # A file may have been computed in f32, whatever type it holds.
    is_f64 = by_reference and _computes_in_f64(entry)

    rounded |= {"int8"} if quantizes_operands(program) else set()
    quantized = downstream(entry.nodes, quantizers_in(entry)) if isinstance(entry, shaped.Entry) else set()

    def tolerance_of(port: Port) -> Tolerance:
        own = {str(port.dtype), *(["int8"] if port.tensor in quantized else [])}
        default = _F64 if is_f64 and "int8" not in own else default_tolerance(rounded | own, native)
        default = replace(default, has_codes=port.tensor in quantized)
        return replace(default.overridden(rtol, atol), is_shape_decided=bool(decided_in(port.shape)))

    return {port.name: tolerance_of(port) for port in entry.outputs}


def loosest(tolerances: Collection[Tolerance]) -> Tolerance:
    return max(tolerances, key=lambda tolerance: tolerance.rtol)
