"""The table of operators.

A converter takes the node's inputs, and its attributes by keyword. An attribute that it does not name is refused,
never ignored. Three more keywords are given to a converter that names them: `builder`, for one with no input to take
that from; `outputs`, the node's number of outputs; and `sliding`, the attributes that windows share.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ocannlc.formats.errors import UnsupportedError
from ocannlc.passes.frontend.onnx.builder import AnyValue

Converter = Callable[..., AnyValue | Sequence[AnyValue]]
C = TypeVar("C", bound=Converter)

FIRST_OPSET = 11

# operator: {the first opset that has these semantics: converter}
OPERATORS: dict[str, dict[int, Converter]] = {}


def operator(name: str, *, since: int = FIRST_OPSET) -> Callable[[C], C]:
    def register(converter: C) -> C:
        OPERATORS.setdefault(name, {})[since] = converter
        return converter

    return register


def converter_for(name: str, opset: int) -> Converter:
    versions = OPERATORS[name]
    return versions[max(since for since in versions if since <= max(opset, FIRST_OPSET))]


def require_choice(attribute: str, given: object, *choices: object) -> None:
    if given not in choices:
        raise UnsupportedError(f"{attribute}={given} is not supported")
