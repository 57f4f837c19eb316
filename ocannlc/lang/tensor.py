"""Tensors: immutable descriptions of values, with arithmetic operators."""

from __future__ import annotations

import itertools
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType, Number, parse_dtype
from ocannlc.formats.ir.functions import FUNCTIONS, result_type
from ocannlc.formats.ir.graph import Node, Operation
from ocannlc.formats.ir.refs import Ref, rename_refs
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.lang.call_sites import CallSite, call_site

_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Unrounded:
    """A tensor's operation as it is in f64, and the f64 tensor once some use has asked for it."""

    operation: Operation
    tensor: Tensor | None = None


@dataclass(eq=False, slots=True)
class Body:
    """The function of a loop or of a branch. `opening` is its node, which in a loop counts the trips."""

    call: str
    opening: Tensor
    within: Body | None
    is_branch: bool

    def around(self) -> Iterator[Body]:
        """Itself, and the bodies that it is part of."""
        body: Body | None = self
        while body:
            yield body
            body = body.within


# The body whose function is running.
OPEN_BODY: ContextVar[Body | None] = ContextVar("open_body", default=None)


def open_bodies() -> list[Body]:
    """The innermost is first."""
    return list(body.around()) if (body := OPEN_BODY.get()) else []


def lies_within(tensor: Tensor, opening: Tensor) -> bool:
    """Whether the tensor may be computed from the values of the body that has this opening."""
    seen, pending = set(), [tensor]
    while pending:
        if (tensor := pending.pop()).serial >= opening.serial and tensor.ref not in seen:
            seen.add(tensor.ref)
            pending += tensor.sources
    return opening.ref in seen


def require_visible(tensor: Tensor) -> None:
    if tensor.body and tensor.body not in open_bodies():
        origin = tensor.node.origin
        raise InputError(
            f"a tensor is used outside the function of {tensor.body.call} that made it; return it from that function, "
            f"or make it beforehand\n  made at {origin.place}: {origin.code}"
        )


def _operator(function: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: pointwise(function, self, other)


def _reflected(function: str) -> Callable[[Tensor, Operand], Tensor]:
    """The operator with the tensor as its right operand."""
    return lambda self, other: pointwise(function, other, self)


def _refused(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise _numpy_style().refusal(what)

    return refuse


def _numpy_style() -> Any:
    """That module is written with tensors, so it is imported late."""
    return import_module("ocannlc.lang.numpy_style")


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Tensor:
    """A value whose shape `ocannlc shapes` will infer."""

    node: Node
    sources: tuple[Tensor, ...]
    # Creation order, which the graph keeps.
    serial: int
    site: CallSite
    updates: tuple[tuple[Tensor, Tensor], ...] = ()
    # Set if it is f32 only by default: it comes from numbers, integers and constants that were given no type.
    unrounded: Unrounded | None = None
    # Where it exists. Inputs, parameters and numbers exist everywhere.
    body: Body | None = None

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ref(self) -> Ref:
        return self.node.name

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor from {self.node.origin.place}>"

    def __bool__(self) -> NoReturn:
        raise InputError("a tensor has no value while the model is being described; use oc.where or oc.cond")

    def __hash__(self) -> int:
        return self.serial

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return pointwise("eq", self, other) if _is_comparable(other) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return pointwise("ne", self, other) if _is_comparable(other) else NotImplemented

    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")

    def __invert__(self) -> Tensor:
        return pointwise("not", self)

    def __neg__(self) -> Tensor:
        return pointwise("neg", self)

    def __abs__(self) -> Tensor:
        return pointwise("abs", self)

    def __matmul__(self, other: Operand) -> Tensor:
        left, right = promote(self, other, numeric=True)
        return derive(graph.Compose(left.ref, right.ref), left.dtype, (left, right))

    def __rmatmul__(self, other: Operand) -> Tensor:
        return promote(other, self, numeric=True)[0] @ self

    def __pos__(self) -> Tensor:
        return self

    def __round__(self, digits: int = 0) -> Tensor:
        return pointwise("round", self * 10.0**digits) / 10.0**digits if digits else pointwise("round", self)

    def __format__(self, form: str) -> str:
        return _refused("float()")() if form else repr(self)

    __getitem__, __setitem__, __iter__ = _refused("indexing"), _refused("assignment"), _refused("iteration")
    __len__, __float__, __array__ = _refused("len"), _refused("float()"), _refused("array")
    __contains__, __torch_function__ = _refused("`in`"), _refused("PyTorch's functions")
    __int__ = __index__ = __trunc__ = _refused("int()")
    __floordiv__ = __rfloordiv__ = _refused("//")
    __mod__ = __rmod__ = __divmod__ = __rdivmod__ = _refused("%")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refused("shifts")

    def __array_ufunc__(self, ufunc: Any, how: str, *operands: object, **keywords: object) -> Any:
        name = ufunc.__name__ if how == "__call__" else f"{ufunc.__name__}.{how}"
        return _numpy_style().numpy_function(name, operands, keywords)

    def __array_function__(self, function: Any, _: object, arguments: object, keywords: object) -> Any:
        return _numpy_style().numpy_function(function.__name__, arguments, keywords)

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            return _numpy_style().method(self, name)


# A frozen dataclass cannot define it in its body.
Tensor.__setattr__ = _refused("assignment")  # type: ignore[method-assign]

Operand = Tensor | Number


def make(operation: Operation, dtype: DType, sources: Iterable[Tensor] = (), site: CallSite | None = None) -> Tensor:
    """`sources` holds every tensor that the operation names."""
    serial, site, sources = next(_serials), site or call_site(), tuple(sources)
    for source in sources:
        require_visible(source)
    body = OPEN_BODY.get() if sources else None
    return Tensor(Node(Ref(f"t{serial}"), dtype, operation, site.origin), sources, serial, site, body=body)


def derive(operation: Operation, dtype: DType, sources: Sequence[Tensor]) -> Tensor:
    """`make`, for an operation whose result is f32 only by default if all its float operands are."""
    tensor, read = make(operation, dtype, sources), graph.operands(operation)
    floats = [source for source in sources if source.dtype.is_float and source.ref in read]
    if dtype is DType.F32 and all(source.unrounded for source in floats):
        return replace(tensor, unrounded=Unrounded(operation))
    return tensor


def _in_f64(result: Tensor) -> Tensor:
    """Computes a tensor again in f64, from the values that the user gave, so that no digit is lost to f32."""
    found, pending = dict[Unrounded, Tensor](), [result]
    while pending:
        tensor = pending.pop()
        if tensor.unrounded and tensor.unrounded.tensor is None and tensor.unrounded not in found:
            found[tensor.unrounded] = tensor
            pending += (source for source in tensor.sources if source.ref in graph.operands(tensor.node.operation))
    for unrounded, tensor in sorted(found.items(), key=lambda item: item[1].serial):
        wide = {source.ref: _wide_form(source) for source in tensor.sources}
        operation = rename_refs(unrounded.operation, partial(_ref_in, wide))
        widened = make(operation, DType.F64, map(_wide_form, tensor.sources), tensor.site)
        unrounded.tensor = replace(widened, updates=tensor.updates, body=tensor.body)
    return _wide_form(result)


def _ref_in(tensors: dict[Ref, Tensor], name: Ref) -> Ref:
    return tensors[name].ref if name in tensors else name


def _wide_form(tensor: Tensor) -> Tensor:
    return tensor if tensor.unrounded is None or tensor.unrounded.tensor is None else tensor.unrounded.tensor


def is_between(value: Any, low: float, high: float) -> TypeGuard[float]:
    """Whether it is a number in this range. NaN and booleans are not."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value <= high and not value < low


def _is_comparable(value: object) -> TypeGuard[Operand]:
    """With anything else `==` is simply false, so that a tensor can be looked for in a list."""
    return isinstance(value, Tensor | numbers.Number | list | tuple) or hasattr(value, "__array__")


def as_operand(value: Any) -> Operand:
    """A tensor or a Python number. NumPy's scalars become numbers."""
    if not isinstance(value, Tensor) and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise InputError(f"a number of {value.bit_length()} bits is too large for any element type")
    if isinstance(value, Tensor | numbers.Real):
        return value  # type: ignore[return-value]
    remedy = "; wrap it with oc.constant" if hasattr(value, "__len__") else ""
    raise InputError(f"expected a tensor or a number, found {type(value).__name__}{remedy}")


def _natural_type(operand: Operand) -> DType:
    if isinstance(operand, Tensor):
        return operand.dtype
    if isinstance(operand, bool):
        return DType.BOOL
    return DType.I64 if isinstance(operand, numbers.Integral) else DType.F32


@in_standard_mode
def convert(operand: Operand, dtype: DType) -> Tensor:
    """`cast`, where the user has not asked for the type. So f32 gives way if the result later meets f64."""
    operand = as_operand(operand)
    if not isinstance(operand, Tensor):
        if dtype.is_integer and not dtype.lowest <= operand <= dtype.highest:
            raise InputError(f"{operand} is not a value of {dtype}")
        literal = make(graph.Literal((dtype.convert(operand),)), dtype)
        if dtype is not DType.F32:
            return literal
        return replace(literal, unrounded=Unrounded(graph.Literal((float(operand),))))
    if operand.dtype is dtype:
        return operand
    if operand.unrounded and dtype is DType.F64:
        return _in_f64(operand)
    if operand.unrounded and not dtype.is_float and isinstance(operand.node.operation, graph.Param):
        # In f32, a constant of 0.999999999 would truncate to 1.
        return convert(_in_f64(operand), dtype)
    if operand.dtype is DType.F64 and dtype is DType.F32:
        narrowing = graph.Pointwise("cast", (operand.ref,))
        return replace(make(narrowing, dtype, (operand,)), unrounded=Unrounded(narrowing, operand))
    is_size = operand.unrounded and operand.sources and isinstance(operand.node.operation, graph.Literal)
    if is_size and dtype.is_integer and dtype.size >= 4:
        # The result of `oc.dim` may have more digits than f32 holds.
        return make(operand.node.operation, dtype, operand.sources)
    return derive(graph.Pointwise("cast", (operand.ref,)), dtype, (operand,))


def cast(operand: Operand, dtype: str | DType) -> Tensor:
    """Convert to another type. Floats truncate toward zero, and saturate."""
    result = convert(operand, parse_dtype(dtype))
    return replace(result, unrounded=None) if result.unrounded else result


def promote(*operands: Operand, numeric: bool = False, floating: bool = False) -> list[Tensor]:
    """The operands in one type: the widest float, or else integer. A number defers to a tensor of its kind."""
    operands = tuple(map(as_operand, operands))

    def rank(operand: Operand) -> tuple[bool, bool, bool, int, bool]:
        dtype = _natural_type(operand).widened
        return dtype.is_float, dtype.is_integer, isinstance(operand, Tensor), dtype.size, dtype.is_signed

    dtype = _natural_type(max(operands, key=rank)).widened
    if floating and not dtype.is_float:
        dtype = DType.F32
    elif numeric and dtype is DType.BOOL:
        dtype = DType.I64
    integers = [item.dtype for item in operands if isinstance(item, Tensor) and item.dtype.is_integer]
    if dtype.is_integer and any(t.lowest < dtype.lowest or t.highest > dtype.highest for t in integers):
        dtype = DType.I64
    return [convert(operand, dtype) for operand in operands]


def pointwise(function: str, *operands: Operand) -> Tensor:
    allowed = FUNCTIONS[function][1]
    floating = function == "div" or DType.I64 not in allowed
    conditions = [cast(operands[0], DType.BOOL)] if function == "where" else []
    values = promote(*operands[len(conditions) :], numeric=DType.BOOL not in allowed, floating=floating)
    tensors = conditions + values
    dtype = result_type(function, [tensor.dtype for tensor in tensors], values[0].dtype)
    if isinstance(dtype, str):
        raise InputError(dtype)
    return derive(graph.Pointwise(function, tuple(tensor.ref for tensor in tensors)), dtype, tensors)
