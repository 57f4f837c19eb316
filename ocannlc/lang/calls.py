"""The calls that take a spec, and the others that move axes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ocannlc.formats.errors import InputError, ShapeError, UnsupportedError, suggestion
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.control.bodies import Entered
from ocannlc.formats.ir.dtypes import DType, parse_dtype
from ocannlc.formats.ir.program import MAX_CELLS
from ocannlc.formats.ir.sizes import Captured, Cell, Size, calc
from ocannlc.formats.ir.spec import parse_spec
from ocannlc.lang.tensor import (
    OPEN_BODY,
    Operand,
    Tensor,
    cast,
    convert,
    derive,
    is_between,
    lies_within,
    make,
    open_bodies,
    promote,
    require_visible,
)

Dims = Mapping[str, int | Tensor]
Limit = Mapping[str, int | Tensor]

_SIZE_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "exactdiv"}
_MAX_SIZE_TERMS = 256


def _size(value: object, terms: Iterator[int] | None = None) -> Size:
    """A whole number, or arithmetic on those and on captured dimensions. `terms` counts the terms so far."""
    # A value that is used twice is written out twice, so with no limit the time could be exponential.
    if next(terms := terms or itertools.count()) > _MAX_SIZE_TERMS:
        raise UnsupportedError(f"the arithmetic of one size has at most {_MAX_SIZE_TERMS} terms")
    if isinstance(value, Tensor):
        operation = value.node.operation
        if isinstance(operation, graph.Literal) and not operation.shape:
            (cell,) = operation.cells
            return _size(cell) if isinstance(cell, int | float) else cell
        if isinstance(operation, graph.Pointwise) and operation.function in _SIZE_ARITHMETIC:
            return calc(_SIZE_ARITHMETIC[operation.function], *(_size(source, terms) for source in value.sources))
    elif is_between(value, 1, MAX_CELLS) and float(value).is_integer():
        return int(value)
    raise ShapeError(f"a size is a whole number from 1 to 2^40, or comes from oc.dim; found {value!r:.60}")


def _call(
    call: Any, spec: str, operands: Sequence[Tensor], dims: Dims | None, along: str = "", below: Limit | None = None
) -> Tensor:
    if not isinstance(dims, Mapping | None):
        raise InputError(f'dims gives sizes by label, as in {{"k": 3}}; found {dims!r:.60}')
    sizes = tuple((label, _size(value)) for label, value in (dims or {}).items())
    operation = graph.Einsum(spec, tuple(operand.ref for operand in operands), call, sizes, along)
    if below is not None:
        if not isinstance(below, Mapping) or len(below) != 1:
            raise InputError(f'below gives one label its limit, as in {{"t": filled}}; found {below!r:.60}')
        operands = [*operands, *promote(*below.values())]
        operation = replace(operation, along=next(iter(below)), limit=operands[-1].ref)
    if problem := graph.check_einsum(operation):
        raise ShapeError(problem)
    dtype = operands[0].dtype
    if problem := graph.type_problem(operation, dtype, [operand.dtype for operand in operands]):
        raise InputError(problem)
    captured = [value for value in (dims or {}).values() if isinstance(value, Tensor)]
    return derive(operation, dtype, [*operands, *captured])


def _operands(call: str, spec: object, operands: Sequence[Operand], *, numeric: bool = True) -> list[Tensor]:
    if not isinstance(spec, str) or not operands:
        raise InputError(f'{call} takes a spec and then its operands, as in oc.{call}("i => i", x)')
    return promote(*operands, numeric=numeric)


def einsum(spec: str, *operands: Operand, dims: Dims | None = None, below: Limit | None = None) -> Tensor:
    """The product of one to three operands, summed over whatever the result does not mention.

    With `below={"t": n}`, only the positions of `t` below the integer `n` take part, and the rest are not read.
    """
    tensors = _operands("einsum", spec, operands, numeric=len(operands) > 1)
    if tensors[0].dtype is DType.BOOL and not parse_spec(spec).only_moves():
        tensors = promote(*tensors, numeric=True)
    return _call("einsum", spec, tensors, dims, below=below)


def einmax(spec: str, *operands: Operand, dims: Dims | None = None) -> Tensor:
    """The maximum of one operand over whatever the result does not mention."""
    return _call("einmax", spec, _operands("einmax", spec, operands, numeric=False), dims)


def tropical(spec: str, *operands: Operand, dims: Dims | None = None) -> Tensor:
    """The maximum of two operands' sum, over whatever the result does not mention."""
    return _call("tropical", spec, _operands("tropical", spec, operands), dims)


def concat(spec: str, *operands: Operand, dims: Dims | None = None) -> Tensor:
    """Each operand placed in the result, as in `a; b => a^b`."""
    return _call("concat", spec, _operands("concat", spec, operands), dims)


def _checked(indices: Operand) -> Tensor:
    """Indices can fail the call, so they are not used before their loop, which may have no trips."""
    (tensor,), body = promote(indices), OPEN_BODY.get()
    if not body or body.is_branch or lies_within(tensor, body.opening):
        return tensor
    return make(Entered(body.opening.ref, tensor.ref), tensor.dtype, (body.opening, tensor))


def gather(spec: str, table: Tensor, indices: Tensor, *, along: str, dims: Dims | None = None) -> Tensor:
    """The table's cells where its label `along` equals the indices. One out of range fails the call."""
    return _call("gather", spec, [*_operands("gather", spec, [table], numeric=False), _checked(indices)], dims, along)


def scatter(spec: str, table: Tensor, values: Operand, indices: Tensor, *, along: str) -> Tensor:
    """The table, with the values written where its label `along` equals the indices.

    Of two values for one cell, the later stays.
    If it updates the table, and `along` is the table's first axis, only those cells are touched.
    """
    (table,) = [table] if isinstance(table, Tensor) else promote(table)
    if table.unrounded and isinstance(values, Tensor) and values.dtype is DType.F64:
        table = convert(table, DType.F64)
    return _call("scatter", spec, [table, convert(values, table.dtype), _checked(indices)], None, along)


def dim(tensor: Tensor, label: str) -> Tensor:
    """The size of a label, or the product over a row variable, in the spec that made a tensor."""
    operation = tensor.node.operation if isinstance(tensor, Tensor) else None
    if not isinstance(operation, graph.Einsum):
        raise ShapeError(f"oc.dim needs the result of a call with a spec, and {tensor!r:.60} is not one")
    names = [name for name in parse_spec(operation.spec).names if name[0].isalpha()]
    if label not in names:
        raise ShapeError(f"the spec {operation.spec!r} has no label {label!r}{suggestion(str(label), names)}")
    return derive(graph.Literal((Captured(tensor.ref, label),)), DType.F32, (tensor,))


def as_size(count: Tensor) -> Tensor:
    """The value of an integer scalar, for use where `oc.dim`'s could be. A negative one fails the call."""
    if not (isinstance(count, Tensor) and count.dtype.is_integer):
        raise InputError(f"oc.as_size takes an integer tensor; found {count!r:.60}")
    scalar = einsum("|-> => |->", count)
    marked = make(graph.AsSize(scalar.ref), scalar.dtype, (scalar,))
    return derive(graph.Literal((Cell(marked.ref),)), DType.F32, (marked,))


def required(scalar: Tensor, holds: Tensor, message: str) -> Tensor:
    """The scalar. The call fails with the message unless `holds`, another scalar, is true."""
    return make(graph.Require((), scalar.ref, holds.ref, message), scalar.dtype, (scalar, holds))


def arange(size: int | Tensor, dtype: str | DType = "i64") -> Tensor:
    """0, 1, 2 and so on along one output axis. It has the basis of an axis that `oc.dim` names."""
    return make(graph.Iota(_size(size)), parse_dtype(dtype), (size,) if isinstance(size, Tensor) else ())


def transpose(operand: Operand) -> Tensor:
    """Swap the input and output rows."""
    (source,) = promote(operand)
    return derive(graph.Transpose(source.ref), source.dtype, (source,))


def stretch(operand: Operand) -> Tensor:
    """The operand, broadcast to the shape that its uses offer."""
    source = operand if isinstance(operand, Tensor) else convert(operand, DType.F32)
    return derive(graph.Stretch(source.ref), source.dtype, (source,))


def counts_draws(tensor: Tensor) -> bool:
    """Whether it is the parameter by which each call draws anew. It counts calls, however often a body runs."""
    return isinstance(leaf := tensor.node.operation, graph.Param) and (leaf.name or "").startswith("train.draws.")


def with_updates(result: Tensor, updates: Mapping[Tensor, Operand]) -> Tensor:
    """`result`, such that each call which computes it also gives these parameters new values."""
    if not (isinstance(result, Tensor) and isinstance(updates, Mapping)):
        raise InputError("oc.with_updates takes one tensor, and then new values by parameter: {parameter: value}")
    for state in updates:
        operation = state.node.operation if isinstance(state, Tensor) else None
        if not (isinstance(operation, graph.Param) and operation.name):
            raise InputError(f"only a parameter can be updated, and {state!r} is not one")
        if (around := open_bodies()) and not counts_draws(state):
            raise InputError(
                f"{operation.name} cannot be updated within the function of {around[0].call}: return its new value, "
                "and update it outside. Batch norm needs training=False there"
            )
    pairs = tuple((state, cast(value, state.dtype)) for state, value in updates.items())
    for _, value in pairs:
        require_visible(value)
    # Its f64 form must carry the updates too, so it cannot be shared with the plain result's.
    unrounded = result.unrounded and replace(result.unrounded, tensor=None)
    return replace(result, updates=result.updates + pairs, unrounded=unrounded)
