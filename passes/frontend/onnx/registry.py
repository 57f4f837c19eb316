"""The table of operators.

A converter takes the builder and the node's inputs, and its attributes by keyword. An attribute
that it does not name is refused, never ignored.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ocannlc.formats.errors import UnsupportedError
from ocannlc.passes.frontend.onnx.builder import Held

Converter = Callable[..., Held | Sequence[Held]]
C = TypeVar("C", bound=Converter)

FIRST_OPSET = 11

# operator: {the first opset that has these semantics: converter}
OPERATORS: dict[str, dict[int, Converter]] = {}


def operator(*names: str, since: int = FIRST_OPSET) -> Callable[[C], C]:
    def register(converter: C) -> C:
        for name in names:
            OPERATORS.setdefault(name, {})[since] = converter
        return converter

    return register


def converter_for(name: str, opset: int) -> Converter:
    versions = OPERATORS[name]
    return versions[max(since for since in versions if since <= max(opset, FIRST_OPSET))]


def require_choice(attribute: str, given: object, *choices: object) -> None:
    if given not in choices:
        raise UnsupportedError(f"{attribute}={given} is not supported")
