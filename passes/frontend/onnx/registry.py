"""The table of operators.

A converter takes the node's inputs, and its attributes by keyword. Any other attribute is refused, unless it is listed
as one to ignore. Three more keywords are given to a converter that names them: `builder`, for one with no input to take
that from; `outputs`, the node's number of outputs; and `sliding`, the attributes of windows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ocannlc.formats.errors import UnsupportedError
from ocannlc.passes.frontend.onnx.builder import AnyValue

Converter = partial[Any]
C = TypeVar("C", bound=Callable[..., AnyValue | Sequence[AnyValue]])

FIRST_OPSET = 11

# operator: {the first opset that has these semantics: converter}
OPERATORS: dict[str, dict[int, Converter]] = {}
# operator: the attributes that cannot change its result here
IGNORED: dict[str, Sequence[str]] = {}


def operator(name: str, *bound: object, since: int = FIRST_OPSET, ignoring: Sequence[str] = ()) -> Callable[[C], C]:
    """Registers a converter. One that serves several operators tells them apart by `bound`, its first arguments."""

    def register(converter: C) -> C:
        OPERATORS.setdefault(name, {})[since] = partial(converter, *bound)
        IGNORED[name] = ignoring
        return converter

    return register


def converter_for(name: str, opset: int) -> Converter:
    versions = OPERATORS[name]
    return versions[max(since for since in versions if since <= max(opset, FIRST_OPSET))]


def require_choice(attribute: str, given: object, *choices: object) -> None:
    if given not in choices:
        raise UnsupportedError(f"{attribute}={given} is not supported")
