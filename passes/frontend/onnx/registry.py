"""The table of operators. One of another domain is named with it, as in `com.microsoft.Gelu`.

A converter takes the node's inputs, and its attributes by keyword. Any other attribute is refused, unless it is listed
as one to ignore. More keywords are given to a converter that names them: `builder`, for one with no input to take that
from; `outputs`, the node's number of outputs; `opset`; `sliding`, the attributes of windows; and `standard`, which
applies another operator.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from inspect import getfullargspec
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.onnx.containers import AnyValue

Converter = partial[Any]
C = TypeVar("C", bound=Callable[..., AnyValue | Sequence[AnyValue]])

FIRST_OPSET = 6
# From this opset on, no operator has a superseded form.
CURRENT_FORMS = 11

# operator: {the first opset that has these semantics: converter}
OPERATORS: dict[str, dict[int, Converter]] = {}
# operator: the opset that replaced its older form, and the converter of that form
_SUPERSEDED: dict[str, tuple[int, Converter]] = {}
# operator: the attributes that cannot change its result here
IGNORED: dict[str, Sequence[str]] = {}
# operator: the attributes that are supported only at one value
ONLY: dict[str, Mapping[str, object]] = {}

signature_of = cache(getfullargspec)


class Standard(Protocol):
    """Applies an operator of ONNX's own domain, with its gradient, in its first form from opset 11 on."""

    def __call__(self, name: str, /, *inputs: Value | None, **attributes: Any) -> Sequence[Value]: ...


def operator(
    name: str,
    *bound: object,
    since: int = FIRST_OPSET,
    ignoring: Sequence[str] = (),
    only: Mapping[str, object] = MappingProxyType({}),
) -> Callable[[C], C]:
    """Registers a converter. One that serves several operators tells them apart by `bound`, its first arguments."""

    def register(converter: C) -> C:
        OPERATORS.setdefault(name, {})[since] = partial(converter, *bound)
        IGNORED[name], ONLY[name] = (*ignoring, *only), only
        return converter

    return register


def superseded(name: str, *bound: object, by: int) -> Callable[[C], C]:
    """Registers the converter for the opsets before `by`."""

    def register(converter: C) -> C:
        _SUPERSEDED[name] = by, partial(converter, *bound)
        return converter

    return register


def converter_for(name: str, opset: int) -> Converter:
    if name in _SUPERSEDED and opset < _SUPERSEDED[name][0]:
        return _SUPERSEDED[name][1]
    versions = OPERATORS[name]
    return versions[max((since for since in versions if since <= opset), default=min(versions))]
