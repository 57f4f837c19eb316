"""What a NumPy or PyTorch user tries on a tensor: it works as it does there, or the error says what to write.

A tensor's rank is not known until `shapes` has run, so only axes that count from the end can be given a meaning.
"""

import inspect
from collections.abc import Callable
from functools import partial
from math import prod
from numbers import Integral
from operator import add, eq, ge, gt, le, lt, mul, ne, neg, pos, sub, truediv
from typing import Any

from ocannlc.formats.errors import InputError, suggestion
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.spec import parse_spec
from ocannlc.lang import calls, elementwise
from ocannlc.lang.tensor import Tensor, as_operand, cast, pointwise, promote


class NoSuchMethod(InputError, AttributeError):
    """One of our errors that `hasattr` understands."""


class NoSuchOperator(InputError, TypeError):
    """One of our errors that NumPy and Python's protocols understand."""


_NO_VALUE = 'it has no value until it is compiled and called, as in oc.compile(x)(**inputs)["out"]'
_NO_SHAPE = (
    'its shape is inferred later. oc.dim(oc.einsum("...d =>", x), "d") is the size of its last axis, '
    'and oc.compile(x).outputs["out"].shape has them all'
)
_REMEDIES = {
    name: remedy
    for names, remedy in {
        "shape size ndim dim numel len": _NO_SHAPE,
        "item tolist numpy data float() int() `in` array": _NO_VALUE,
        "indexing": 'write x[:, 0] as oc.einsum("i0 => i", x), and x[:, 1:] as oc.einsum("i, 1^j => i, j", x). '
        "oc.gather takes a tensor of indices",
        "iteration split chunk unbind": 'take each part with a spec, as in oc.einsum("0j => j", x) for x[0]',
        "assignment": "it never changes. oc.where, oc.concat and oc.scatter make new ones",
        "T mT t transpose permute swapaxes moveaxis": 'write oc.einsum("ij => ji", x) to reorder axes, '
        "or oc.transpose(x) to swap its input and output rows",
        "reshape view flatten ravel unflatten": 'oc.einsum("3*h<+d => h, d", x, dims={"d": 3}) splits an axis, and '
        'oc.einsum("i, j => 6*i<+j", x) merges two, the last of size 6. `w @ x` needs no flattening',
        "squeeze unsqueeze expand_dims": 'oc.einsum("0i => i", x) drops an axis, and oc.einsum("i => 0i", x) adds one',
        "expand expand_as repeat tile broadcast_to": 'write oc.einsum("j => ij", x, dims={"i": 2}), or oc.stretch(x)',
        "matmul mm bmm dot einsum tensordot": 'write oc.einsum("ij; jk => ik", a, b), or `w @ x` over the input row',
        "concatenate cat stack": 'write oc.concat("i; j => i^j", a, b)',
        "pad": 'write oc.einsum("i => 1^i^1", x)',
        "take gather index_select": 'write oc.gather("rc; n => nc", x, indices, along="r")',
        "where masked_fill": "write oc.where(condition, chosen, otherwise)",
        "softmax log_softmax": "write nn.softmax(x) or nn.log_softmax(x)",
        "std var": "write it with means, as in ((x - x.mean()) ** 2).mean()",
        "argmax argmin": "x == x.max(-1, keepdims=True) marks the largest cells, and nn.accuracy scores logits",
        "prod": "for positive cells, write oc.exp(oc.log(x).sum())",
        "any all": "write x.max() or x.min() of a bool tensor",
        "shifts": "multiply or divide by a power of two",
        "// %": "write oc.floor(a / b), and a - b * oc.floor(a / b)",
        "backward grad requires_grad requires_grad_": 'compile with of="loss" for gradients, or with an optimizer',
        "device cuda cpu": "the setting `backend` chooses where a program runs",
    }.items()
    for name in names.split()
}
_SEE = '; see "From NumPy and einops" in docs/guides/language.md'


def refusal(what: str) -> NoSuchOperator:
    remedy = _REMEDIES.get(what.removeprefix("np."), "use the functions of ocannlc")
    return NoSuchOperator(f"a tensor does not support {what}: {remedy}{_SEE}")


def _reduction_spec(name: str, axis: object, keepdims: bool) -> str:
    if axis is None and not keepdims:
        # A mean must name the rows to count them. Left out, a parameter's open input row may be empty.
        return "..b..|..i..->..o.. => |->" if name == "mean" else "... => |->"
    axes: list[Any] = list(axis) if isinstance(axis, tuple | list) else [axis]
    if not axes or not all(isinstance(one, Integral) and -32 <= int(one) < 0 for one in axes):
        call = "einmax" if name in ("max", "min") else "einsum"
        raise InputError(
            f"{name} takes no axis, or negative ones in the output row, since a tensor's rank is inferred later; "
            f'found {axis!r:.60}. A spec can name any: oc.{call}("ij => j", x) reduces the first output axis, and '
            f'oc.{call}("b|... => |...", x) the batch'
        )
    labels = {position: f"a{-position}" for position in range(min(axes), 0)}
    kept = ["0" if at in axes else label for at, label in labels.items() if keepdims or at not in axes]
    return f"->..., {', '.join(labels.values())} => ->{', '.join(['...', *kept])}"


def _reduce(
    name: str, x: Tensor, axis: object = None, *, dim: object = None, keepdims: bool = False, keepdim: bool = False
) -> Tensor:
    spec = _reduction_spec(name, axis if dim is None else dim, keepdims or keepdim)
    if name == "max":
        return calls.einmax(spec, x)
    if name == "min":
        reverse = neg if x.dtype.is_float else Tensor.__invert__
        return reverse(calls.einmax(spec, reverse(x)))
    if name == "sum":
        # As in NumPy and PyTorch, small integers do not wrap.
        return calls.einsum(spec, cast(x, DType.I64) if x.dtype.size < 8 and not x.dtype.is_float else x)
    total = calls.einsum(spec, *promote(x, floating=True))
    return total / prod(calls.dim(total, label) for label in sorted(parse_spec(spec).reduced))


_ELEMENTWISE = "abs ceil cos detach erf exp floor log relu round rsqrt sigmoid sin sqrt tanh"
_METHODS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(elementwise, name) for name in _ELEMENTWISE.split()},
    **{name: partial(_reduce, name) for name in ("sum", "mean", "max", "min")},
    **dict.fromkeys(("clip", "clamp"), lambda x, min=None, max=None: elementwise.clip(x, min, max)),
    **dict.fromkeys(("clone", "contiguous", "copy"), pos),
    "square": lambda x: x * x,
    "pow": pow,
    "astype": cast,
    "to": cast,
    "float": partial(cast, dtype=DType.F32),
    "double": partial(cast, dtype=DType.F64),
    "long": partial(cast, dtype=DType.I64),
}
_OPERATORS: dict[str, Any] = {"add": add, "subtract": sub, "multiply": mul, "divide": truediv, "power": pow}
_COMPARISONS = {"equal": eq, "not_equal": ne, "less": lt, "less_equal": le, "greater": gt, "greater_equal": ge}
_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_METHODS,
    **_OPERATORS,
    **_COMPARISONS,
    **{name: getattr(elementwise, name) for name in ("maximum", "minimum", "where")},
    **{f"bitwise_{name}": partial(pointwise, name) for name in ("and", "or", "xor")},
    "absolute": elementwise.abs,
    "negative": neg,
}


def _called(name: str, function: Callable[..., Tensor], *arguments: object, **keywords: object) -> Tensor:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise NoSuchOperator(f"{name} on a tensor: {error}{_SEE}") from None
    return function(*arguments, **keywords)


def method(x: Tensor, name: str) -> Callable[..., Tensor]:
    if name in _METHODS:
        return partial(_called, name, _METHODS[name], x)
    hint = f": {_REMEDIES[name]}" if name in _REMEDIES else suggestion(name, _METHODS)
    raise NoSuchMethod(f"a tensor has no .{name}{hint}{_SEE}")


def numpy_function(name: str, arguments: tuple[object, ...], keywords: dict[str, object]) -> Tensor:
    """`np.exp(x)`, and also `np.float32(2) * x`, which NumPy turns into `np.multiply`."""
    if name not in _NUMPY_FUNCTIONS:
        raise refusal(f"np.{name}")
    if name in _OPERATORS | _COMPARISONS:
        # As Python numbers, or the operator would come back here.
        arguments = tuple(map(as_operand, arguments))
    return _called(f"np.{name}", _NUMPY_FUNCTIONS[name], *arguments, **keywords)
