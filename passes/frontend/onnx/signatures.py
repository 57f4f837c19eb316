"""Holds a node against the signature of its converter, which is all the schema that another domain's operator has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields

import onnx
from onnx import AttributeProto

from ocannlc.formats.errors import FormatError
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.windows import Sliding
from ocannlc.passes.frontend.onnx.registry import IGNORED, ONLY, Converter, signature_of

SLIDING = {attribute.name: attribute.type for attribute in fields(Sliding)}

_NOT_ATTRIBUTES = ("builder", "opset", "outputs", "sliding", "standard")
_KINDS: dict[object, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    float | None: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    Sequence[str]: AttributeProto.STRINGS,
    Sequence[int]: AttributeProto.INTS,
    Sequence[float]: AttributeProto.FLOATS,
    Callable[..., Sequence[Value]] | None: AttributeProto.GRAPH,
}


def _attribute_types(converter: Converter) -> dict[str, object]:
    signature = signature_of(converter)
    own = {name: signature.annotations.get(name) for name in signature.kwonlyargs if name not in _NOT_ATTRIBUTES}
    return own | SLIDING if "sliding" in signature.kwonlyargs else own


def surplus(node: onnx.NodeProto, name: str, converter: Converter) -> Iterator[str]:
    """The node's attributes and inputs that the converter does not take."""
    signature, accepted = signature_of(converter), {*_attribute_types(converter), *IGNORED[name]}
    for attribute in node.attribute:
        if attribute.name in ONLY[name]:
            value = onnx.helper.get_attribute_value(attribute)
            if (value := value.decode(errors="replace") if attribute.s else value) != ONLY[name][attribute.name]:
                yield f"{attribute.name}={value}"
        elif attribute.name not in accepted and not signature.varkw:
            yield f"its attribute {attribute.name}"
    if not signature.varargs:
        yield from (f"its input {given!r}" for given in node.input[len(signature.args) :] if given)


def check_signature(node: onnx.NodeProto, converter: Converter) -> None:
    """What ONNX's checker does for an operator that has a schema."""
    signature, given = signature_of(converter), {attribute.name: attribute.type for attribute in node.attribute}
    if len(node.input) < len(signature.args) - len(signature.defaults or ()):
        raise FormatError("an input that it needs is left out")
    for name, annotation in _attribute_types(converter).items():
        if name in given and given[name] != _KINDS[annotation]:
            raise FormatError(f"its attribute {name} must be {AttributeProto.AttributeType.Name(_KINDS[annotation])}")
        if name not in (*given, *SLIDING, *(signature.kwonlydefaults or ())):
            raise FormatError(f"it needs the attribute {name}")
