"""Gathers what a model needs and the importer lacks, so that one message lists all of it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import onnx

from ocannlc.formats.errors import UnsupportedError
from ocannlc.passes.frontend.onnx.builder import UnknownValuesError
from ocannlc.passes.frontend.onnx.registry import FIRST_OPSET
from ocannlc.passes.frontend.onnx.table import SUPPORTED
from ocannlc.passes.frontend.onnx.tensors import element_type

STANDARD_DOMAINS = ("", "ai.onnx")


def place_of(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {node.name or ', '.join(node.output[:1])}"


class Refusals:
    def __init__(self) -> None:
        self.missing: Counter[str] = Counter()
        self.changed: dict[str, int] = {}
        self.unknown_inputs: set[str] = set()
        self.places: dict[str, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self.missing or self.changed or self.places)

    def add(self, place: str, reason: str) -> None:
        self.places.setdefault(reason, []).append(place)

    @contextmanager
    def noting(self, place: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.add(place, str(error))
            if isinstance(error, UnknownValuesError):
                self.unknown_inputs |= error.inputs

    def admits(self, node: onnx.NodeProto, opset: int, place: str) -> bool:
        name = node.op_type
        if node.domain not in STANDARD_DOMAINS or name not in SUPPORTED:
            self.missing[name if node.domain in STANDARD_DOMAINS else f"{node.domain}.{name}"] += 1
            return False
        # An older model is welcome if none of its operators has changed since.
        old = opset < FIRST_OPSET and onnx.defs.has(name, FIRST_OPSET)
        if old and opset < onnx.defs.get_schema(name, FIRST_OPSET).since_version:
            self.changed[name] = opset
            return False
        with self.noting(place):
            # A type shows in the node alone, so it is found even behind another refused node.
            for attribute in node.attribute:
                if (name, attribute.name) == ("Cast", "to"):
                    element_type(attribute.i)
            return True
        return False

    def error(self) -> UnsupportedError:
        found = []
        if self.missing:
            listed = (name if count == 1 else f"{name} ({count} nodes)" for name, count in sorted(self.missing.items()))
            found.append(f"the model uses operators that are not supported: {', '.join(listed)}")
        if self.changed:
            found.append(
                f"the model has opset {min(self.changed.values())}, and {', '.join(sorted(self.changed))} changed "
                f"after that, so export it with opset {FIRST_OPSET} or later"
            )
        for reason, (first, *others) in self.places.items():
            found.append(f"{first}{f' and {len(others)} more' if others else ''}: {reason}")
        message = "; ".join(found)
        if self.unknown_inputs:
            return UnknownValuesError(message, frozenset(self.unknown_inputs))
        return UnsupportedError(message)
