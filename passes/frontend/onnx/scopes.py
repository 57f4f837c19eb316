"""Walks the nodes of a graph, a subgraph or a function, and converts each through the table of operators."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ocannlc.formats.errors import Error, FormatError, UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.data import Inline, Stored
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.graph import Origin
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.rows import Dim
from ocannlc.lang.call_sites import CallSite
from ocannlc.lang.tensor import make
from ocannlc.passes.frontend.building.builder import Builder, Value
from ocannlc.passes.frontend.building.folding import MAX_KNOWN_CELLS, as_cells
from ocannlc.passes.frontend.compositions.windows import Sliding
from ocannlc.passes.frontend.onnx.caveats import Caveat, Caveats, find_caveats
from ocannlc.passes.frontend.onnx.containers import AnyValue
from ocannlc.passes.frontend.onnx.functions import EXPANDED, nodes_within, outputs_within, specialised, standard_body
from ocannlc.passes.frontend.onnx.idioms import attention_softmaxes, with_idioms_joined
from ocannlc.passes.frontend.onnx.narrow import CONVERSIONS, in_f32
from ocannlc.passes.frontend.onnx.notes import aten_call, fixed_initializers, targets
from ocannlc.passes.frontend.onnx.operators.sequences import check_kinds
from ocannlc.passes.frontend.onnx.refusals import STANDARD_DOMAINS, Refusals, functions_of, operator_name, place_of
from ocannlc.passes.frontend.onnx.registry import CURRENT_FORMS, FIRST_OPSET, IGNORED, converter_for, signature_of
from ocannlc.passes.frontend.onnx.short_integers import from_flat_bytes, marked
from ocannlc.passes.frontend.onnx.signatures import SLIDING, check_signature, surplus
from ocannlc.passes.frontend.onnx.subgraphs import Subgraph
from ocannlc.passes.frontend.onnx.tensors import SHORT_INTEGERS, TensorReader, element_type
from ocannlc.passes.frontend.onnx.training import RULES, Converted
from ocannlc.passes.frontend.onnx.weights import InnerWeights

_MOST_NESTED = 32


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    opset = max((entry.version for entry in imports if entry.domain in STANDARD_DOMAINS), default=0)
    if opset > (last := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"the model has opset {opset}; opsets {FIRST_OPSET} to {last} are supported")
    return max(int(opset), 0)


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or f"{node.op_type.lower()} {''.join(node.output[:1])}")


def _with_caveat(value: AnyValue, caveat: Caveat | None) -> AnyValue:
    return value.with_caveat(*caveat) if caveat and isinstance(value, Value) and value.dtype.is_float else value


def _may_mask_a_row(node: onnx.NodeProto) -> bool:
    """Whether it is an Attention with a mask, lengths or a window. Causality alone leaves each query a key."""
    has_window = any("window" in attribute.name and attribute.i >= 0 for attribute in node.attribute)
    return node.op_type == "Attention" and (has_window or any([*node.input[3:4], *node.input[6:7]]))


def _first_opset(name: str, least: int) -> int:
    """The first opset from this one on that has the operator."""
    return next((n for n in range(least, onnx.defs.onnx_opset_version() + 1) if onnx.defs.has(name, n)), least)


class Conversion:
    """What all the scopes of a model share."""

    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self.functions = functions_of(model)
        self.reader, self.builder, self.refusals = TensorReader(path), Builder(), Refusals(self.functions)
        self.ir_version = min(max(model.ir_version, 0), onnx.IR_VERSION)
        self.fixed, self.caveats = fixed_initializers(model.graph), find_caveats(model, self.reader)
        self.parameters = set(targets(model.graph, "PARAMETER").values())
        self.inner_weights, self.made = InnerWeights(model), dict[str, Value]()

    def constant(self, tensor: onnx.TensorProto, name: str | None) -> Value:
        """A weight of a subgraph is one parameter, however often that is converted."""
        if not (names := self.inner_weights.names(tensor)):
            return self._constant(tensor, name, is_fixed=name in self.fixed)
        written, unique = names
        if unique not in self.made:
            self.made[unique] = self._constant(tensor, unique, is_fixed=written in self.fixed)
        return self.made[unique]

    def _constant(self, tensor: onnx.TensorProto, name: str | None, *, is_fixed: bool) -> Value:
        dtype, shape, data = element_type(tensor.data_type), tuple(tensor.dims), self.reader.data(tensor)
        if bits := SHORT_INTEGERS.get(tensor.data_type):
            packed = self._leaf(name, dtype, (-(-prod(shape) * bits // 8),), data, is_fixed=True)
            return from_flat_bytes(packed, bits, shape)
        return self._leaf(name, dtype, shape, data, is_fixed=is_fixed or dtype.size == 1)

    def _leaf(self, name: str | None, dtype: DType, shape: Shape, data: Inline | Stored, *, is_fixed: bool) -> Value:
        """Named floats are weights. Small tensors of other kinds fold into the program."""
        cells = None
        if isinstance(data, Inline) and prod(shape) <= MAX_KNOWN_CELLS:
            cells = as_cells(np.frombuffer(data.cells, dtype.numpy).tolist(), shape)
            if not (name and dtype.is_float and cells.size):
                return self.builder.add(graph.Literal(tuple(cells.flat), shape), dtype, shape)
        trainable = bool(name) and dtype.is_float and not is_fixed
        param = graph.Param(name, data, (), tuple(map(Dim, shape)), trainable, explicit=True)
        weight = self.builder.adopt(make(param, dtype, (), self.builder.site), shape, cells)
        if name in self.parameters:
            self.builder.learned.add(weight.tensor.ref)
        return weight

    def check(self, node: onnx.NodeProto, opset: int) -> None:
        if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
            check_signature(node, converter_for(operator_name(node), opset))
            return
        # ONNX Runtime's optimizers write this one into models of any opset.
        if node.op_type == "LayerNormalization":
            opset = _first_opset(node.op_type, opset)
        # The checker rejects a withdrawn version of an operator, which exporters have written all the same.
        if onnx.defs.has(node.op_type, opset) and onnx.defs.get_schema(node.op_type, opset).deprecated:
            opset = onnx.defs.onnx_opset_version()
        # It knows the standard domain only as "", would look for external data in the working directory,
        # and cannot see the names around a subgraph.
        if node.domain or any(attribute.t.external_data or attribute.HasField("g") for attribute in node.attribute):
            node = copy(node)
            node.domain = ""
            for attribute in node.attribute:
                if attribute.t.external_data:
                    attribute.t.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1)))
                if attribute.HasField("g"):
                    attribute.g.CopyFrom(onnx.GraphProto(name="checked_later"))
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = self.ir_version, {"": opset}
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise FormatError(str(error).splitlines()[0]) from None


@dataclass(frozen=True)
class Scope:
    conversion: Conversion
    opset: int
    values: MutableMapping[str, AnyValue]
    # The places of the nodes whose bodies hold this scope, the innermost first.
    callers: tuple[str, ...] = ()
    # In the body of a standard operator, which messages name instead of nodes that the user never wrote.
    hidden: bool = False
    # The labels of those same nodes, which start the names of this scope's tensors.
    layer: str = ""
    # Only the model's own graph has any.
    caveats: Caveats = field(default_factory=Caveats)
    # Whether a softmax here may have a row that is masked whole.
    masked: bool = False

    def define(self, name: str, value: AnyValue) -> None:
        for caveat in self.caveats.tensors.get(name, ()):
            value = _with_caveat(value, caveat)
        self.values[name] = value

    def value(self, name: str) -> AnyValue:
        if name not in self.values:
            raise FormatError(f"{name!r} is not an input, an initializer or an earlier node's output")
        return self.values[name]

    def convert(self, nodes: Sequence[onnx.NodeProto]) -> None:
        builder, refusals = self.conversion.builder, self.conversion.refusals
        if len(self.callers) > _MOST_NESTED:
            raise FormatError(f"functions and subgraphs recurse, or nest more than {_MOST_NESTED} deep")
        softmaxes = attention_softmaxes(nodes)
        for written, node in with_idioms_joined(nodes):
            own = place_of(written)
            place = self.callers[0] if self.hidden else " in ".join([own, *self.callers[-1:]])
            layer = self.layer if self.hidden else f"{self.layer} {_label(written)}"
            builder.site = CallSite(Origin(place), layer)
            function = self.conversion.functions.get((written.domain, written.op_type, written.overload))
            if function is None and not refusals.admits(written, self.opset, place):
                self._survey(written, place)
                continue
            try:
                with refusals.noting(place):
                    if function is None and not self.hidden:
                        self.conversion.check(written, self.opset)
                    first = "".join(written.output[:1])
                    uses = self.caveats.uses.get(first, {})
                    inputs = [_with_caveat(self.value(name), uses.get(name)) if name else None for name in node.input]
                    masked = (self.hidden and self.masked) or first in softmaxes or _may_mask_a_row(node)
                    inner = replace(self, callers=(place, *self.callers), layer=layer, caveats=Caveats(), masked=masked)
                    results = inner._call(function, node, inputs) if function else inner._operator(node, inputs)
                    for name, result in zip(written.output, results, strict=False):
                        self.define(name, result)
            except Error as error:
                # After a refusal, a node may fail only for want of the refused one's outputs.
                if not refusals:
                    raise error if self.hidden else type(error)(f"{own}: {error}") from None
            if refusals and not all(name in self.values for name in written.output if name):
                self._survey(written, place)

    def _survey(self, node: onnx.NodeProto, place: str) -> None:
        """Finds what else blocks a node that could not be converted. A branch that is never taken blocks nothing."""
        condition = self.values.get(node.input[0]) if node.op_type == "If" and node.input else None
        known = condition.cells if isinstance(condition, Value) else None
        is_decided = known is not None and all(isinstance(cell, int) for cell in known.flat)
        if not self.hidden:
            outermost = (place, *self.callers)[-1]
            self.conversion.refusals.survey(node, self.opset, place, outermost, branches=not is_decided)

    def _call(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: Sequence[AnyValue | None]
    ) -> list[AnyValue]:
        if len(inputs) > len(function.input) or len(node.output) > len(function.output):
            raise FormatError("it has more inputs or outputs than its function")
        values = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        body = replace(self, opset=standard_opset(function.opset_import) or self.opset, values=values)
        body.convert(specialised(function, node))
        # A body need not make the outputs that its call leaves out, so any other stands in for those.
        wanted = {n: body.value(function.output[n]) for n, name in enumerate(node.output) if name}
        return [wanted.get(n, wanted[min(wanted)]) for n in range(len(node.output) if wanted else 0)]

    def _subgraph(
        self,
        body: onnx.GraphProto,
        *inputs: AnyValue,
        entered: Callable[[AnyValue], AnyValue] | None = None,
        on_trial: bool = False,
    ) -> list[AnyValue]:
        """Outer names are read through `entered`. If the body is `on_trial`, a refusal is raised and not noted."""
        if len(inputs) != len(body.input):
            raise FormatError(f"its subgraph takes {len(body.input)} inputs, and is given {len(inputs)}")
        conversion, site, refusals = self.conversion, self.conversion.builder.site, self.conversion.refusals
        read = (*(name for node in nodes_within(body.node) for name in node.input), *outputs_within(body))
        own = {name: entered(self.values[name]) for name in read if name in self.values} if entered else {}
        own.update((tensor.name, conversion.constant(tensor, None)) for tensor in body.initializer)
        own.update(zip((port.name for port in body.input), inputs, strict=True))
        scope = replace(self, values=ChainMap(own, self.values))
        conversion.refusals = Refusals(conversion.functions) if on_trial else refusals
        try:
            scope.convert(body.node)
            if on_trial and conversion.refusals:
                raise conversion.refusals.error()
        finally:
            conversion.builder.site, conversion.refusals = site, refusals
        return [scope.value(port.name) for port in body.output]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            raise FormatError(f"its attribute {attribute.name} refers to another, outside any function")
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.conversion.constant(value, None)
        if isinstance(value, onnx.GraphProto):
            return Subgraph(value, self._subgraph)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _operator(self, node: onnx.NodeProto, inputs: Sequence[AnyValue | None]) -> Sequence[AnyValue]:
        check_kinds(node, inputs)
        tensors = [value for value in inputs if value is None or isinstance(value, Value)]
        if node.op_type in EXPANDED:
            hidden = replace(self, hidden=True)
            return in_f32(node, tensors, lambda wide: hidden._call(standard_body(node, self.opset, wide), node, wide))
        converter = converter_for(node.op_type, self.opset)
        if use := next(surplus(node, node.op_type, converter), None):
            raise UnsupportedError(f"{use} is not supported")
        signature = signature_of(converter)
        accepted = signature.kwonlyargs
        attributes = [attribute for attribute in node.attribute if attribute.name not in IGNORED[node.op_type]]
        named = len(signature.args)
        required = node.input[: named - len(signature.defaults or ())]
        are_optional = not signature.varargs or signature.annotations.get(signature.varargs) == Value | None
        if not all((*required, *(() if are_optional else node.input[named:]))):
            raise FormatError("an input that it needs is left out")
        keywords = (signature.kwonlydefaults or {}) | {each.name: self._attribute(each) for each in attributes}
        if "sliding" in accepted:
            keywords["sliding"] = Sliding(**{name: keywords.pop(name) for name in SLIDING.keys() & keywords.keys()})
        offered = {"builder": self.conversion.builder, "outputs": len(node.output), "opset": self.opset}
        offered["standard"] = partial(self._standard, node)
        keywords |= {name: value for name, value in offered.items() if name in accepted}

        def results(wide: Sequence[AnyValue | None]) -> Sequence[AnyValue]:
            made = converter(*(wide if signature.varargs else wide[:named]), **keywords)
            made = [made] if isinstance(made, AnyValue) else made
            if node.domain not in STANDARD_DOMAINS and (extra := next(filter(None, node.output[len(made) :]), None)):
                raise UnsupportedError(f"its output {extra!r} is not supported")
            # Short integers are only converted or moved, so any other operator's result is as short.
            first = wide[0] if wide and node.op_type not in CONVERSIONS else None
            if isinstance(first, Value) and (bits := self.conversion.builder.bits.get(first)):
                made = [marked(x, bits) if isinstance(x, Value) and x.dtype is first.dtype else x for x in made]
            return made if "standard" in accepted else self._with_training_form(node, wide, keywords, made)

        return in_f32(node, tensors, results) if len(tensors) == len(inputs) else results(inputs)

    def _standard(self, node: onnx.NodeProto, name: str, /, *inputs: Value | None, **attributes: Any) -> Sequence[Any]:
        """Applies an operator as a part of the node. An operator's newer form has the node's own outputs."""
        outputs = node.output if name == node.op_type else ["result"]
        part = onnx.helper.make_node(name, ["operand" if value else "" for value in inputs], outputs, **attributes)
        return replace(self, opset=_first_opset(name, CURRENT_FORMS))._operator(part, inputs)

    def _with_training_form(
        self, node: onnx.NodeProto, inputs: Sequence[Any], attributes: dict[str, Any], results: Sequence[Any]
    ) -> Sequence[AnyValue]:
        # Of a standard operator's body, only a softmax needs one. Before opset 13, that covers several axes.
        applies = self.opset >= 13 if node.op_type == "Softmax" else not self.hidden
        rule = RULES.get(node.op_type) if applies else None
        if rule is None or not (isinstance(plain := results[0], Value) and plain.dtype.is_float):
            return results
        if (form := rule(Converted(node.op_type, aten_call(node), attributes, results, self.masked), *inputs)) is None:
            return results
        # Only an Identity passes on a 16-bit value, which then has an f32 twin that needs the same form.
        return [plain.for_grad(lambda x: form if x is plain else x.apply("detach")), *results[1:]]
