"""Gathers what a model needs and the importer lacks, so that one message lists all of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import onnx

from ocannlc.formats.errors import UnsupportedError
from ocannlc.passes.frontend.building.builder import UnknownValuesError
from ocannlc.passes.frontend.onnx.functions import specialised, subgraphs
from ocannlc.passes.frontend.onnx.registry import FIRST_OPSET, OPERATORS, converter_for
from ocannlc.passes.frontend.onnx.signatures import surplus
from ocannlc.passes.frontend.onnx.table import SUPPORTED
from ocannlc.passes.frontend.onnx.tensors import element_type

STANDARD_DOMAINS = ("", "ai.onnx")


Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def functions_of(model: onnx.ModelProto) -> Functions:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def operator_name(node: onnx.NodeProto) -> str:
    return str(node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}")


def place_of(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {node.name or ', '.join(node.output[:1])}"


class Refusals:
    """A node may be met several times, so its places are sets."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.missing: dict[str, set[str]] = {}
        self.changed: dict[str, int] = {}
        self.unknown_inputs: set[str] = set()
        self.places: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self.missing or self.changed or self.places)

    def add(self, place: str, reason: str) -> None:
        self.places.setdefault(reason, {})[place] = None

    @contextmanager
    def noting(self, place: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.add(place, str(error))
            if isinstance(error, UnknownValuesError):
                self.unknown_inputs |= error.inputs

    def admits(self, node: onnx.NodeProto, opset: int, place: str) -> bool:
        if (name := operator_name(node)) not in SUPPORTED:
            self.missing.setdefault(name, set()).add(place)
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

    def survey(self, node: onnx.NodeProto, opset: int, place: str, outermost: str, *, branches: bool = True) -> None:
        """Notes all that shows without converting the node: in itself, in its function and in its subgraphs."""
        pending, seen = [(node, opset, place)], set()
        while pending:
            node, opset, place = pending.pop()
            inner = []
            if (function := self.functions.get(key := (node.domain, node.op_type, node.overload))) is None:
                self._survey_alone(node, opset, place)
            elif key not in seen:
                seen.add(key)
                opsets = (entry.version for entry in function.opset_import if entry.domain in STANDARD_DOMAINS)
                inner, opset = specialised(function, node), max(opsets, default=opset)
            for graph in subgraphs(node) if branches else ():
                inner += graph.node
                for tensor in graph.initializer:
                    with self.noting(f"the initializer {tensor.name} in {outermost}"):
                        element_type(tensor.data_type)
            pending += ((each, opset, f"{place_of(each)} in {outermost}") for each in reversed(inner))

    def _survey_alone(self, node: onnx.NodeProto, opset: int, place: str) -> None:
        self.admits(node, opset, place)
        if (name := operator_name(node)) not in OPERATORS or name in self.changed:
            return
        for use in surplus(node, name, converter_for(name, opset)):
            self.add(place, f"{use} is not supported")
        for attribute in (each for each in node.attribute if each.HasField("t") or each.name == "dtype"):
            with self.noting(place):
                element_type(attribute.t.data_type or attribute.i)

    def error(self) -> UnsupportedError:
        found = []
        if self.missing:
            counts = sorted((name, len(places)) for name, places in self.missing.items())
            listed = (name if count == 1 else f"{name} ({count} nodes)" for name, count in counts)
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
