"""Finds where a file that PyTorch exported cannot give PyTorch's training step, so that `grad` can refuse it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx

from ocannlc.formats.ir.functions import Occasion
from ocannlc.passes.frontend.onnx.notes import SIGNATURE, AtenCall, aten_call, folded_from, note, targets
from ocannlc.passes.frontend.onnx.tensors import TensorReader

Caveat = tuple[Occasion, str]

_EXPORT_AGAIN = "; export with torch.onnx.export(..., dynamo=True, optimize=False)"
_CHANGED = "the exporter has merged, folded or dropped this parameter, so training would not take PyTorch's step"
_FROZEN = "an ONNX file does not record requires_grad=False"
_LEGACY = (
    "the TorchScript exporter does not record requires_grad=False, detach, no_grad or padding_idx, "
    "and writes evaluation mode by default (dynamo=True, optimize=False keeps more)"
)
# The optimizer removes these where they change no value. Each may be, or follow, a detach or a parameter.
_REMOVABLE = {"detach", "clone", "alias", "add", "sub", "mul", "div"}
# A block under no_grad or autocast is traced as a graph of its own, and its frame is all that shows it.
_BLOCK = re.compile(r'File "<eval_with_key>[^\n]*\n[^\n]*= torch\.ops\.')
_FUNCTION_CALL = re.compile(r'\.apply\([^\n]*\n\s*File "[^\n]*, in forward\n')
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@dataclass
class Caveats:
    # By the name of a tensor in the model's graph.
    tensors: dict[str, list[Caveat]] = field(default_factory=lambda: defaultdict(list))
    # For one use of a tensor, by the first output of the node that reads it and then by its own name.
    uses: dict[str, dict[str, Caveat]] = field(default_factory=lambda: defaultdict(dict))

    def refuse_to_train(self, tensor: str, parameter: str) -> None:
        self.tensors[tensor].append(("parameters", f"{parameter}: {_CHANGED}{_EXPORT_AGAIN}"))


@dataclass
class _Step:
    """One PyTorch operation, with the nodes that it became."""

    call: AtenCall
    nodes: list[onnx.NodeProto] = field(default_factory=list)

    @property
    def inputs(self) -> set[str]:
        return {name for node in self.nodes for name in node.input}

    @property
    def trace(self) -> str:
        return note(self.nodes[-1], "pkg.torch.onnx.stack_trace")

    def has(self, operator: str) -> bool:
        return any(node.op_type == operator for node in self.nodes)


def _steps(graph: onnx.GraphProto) -> dict[str, _Step]:
    steps: dict[str, _Step] = {}
    for node in graph.node:
        if (call := aten_call(node)).name and node.output:
            steps.setdefault(call.name, _Step(call)).nodes.append(node)
    return steps


def _is_custom_function(step: _Step) -> bool:
    """Whether the trace enters a `forward` that is no module's, from a line that calls `apply`."""
    modules = note(step.nodes[-1], "pkg.torch.onnx.class_hierarchy").count(",")
    return bool(_FUNCTION_CALL.search(step.trace)) and step.trace.count(", in forward\n") > modules


def _lost_in(step: _Step, *, has_blocks: bool) -> Iterator[Caveat]:
    """What the step does in PyTorch, and its nodes and notes do not tell."""
    call = step.call
    if has_blocks and _BLOCK.match(step.trace):
        advice = "export with .detach() on the results in place of no_grad, and without autocast"
        yield "gradient", f"it ran under torch.no_grad() or torch.autocast(), and the file cannot tell which; {advice}"
    if _is_custom_function(step):
        advice = "export the same gradient written with .detach(), as in x + (f(x) - x).detach()"
        yield "gradient", f"it is part of a torch.autograd.Function, whose backward is not in the file; {advice}"
    if ".detach_(" in step.trace:
        yield "gradient", "its line calls .detach_(), which the file does not record; export with .detach()"
    if call.operator == "embedding" and call.number(3):
        yield "gradient", "scale_grad_by_freq is not supported; export without it"
    if call.operator == "scaled_dot_product_attention" and call.number(4) and not step.has("Dropout"):
        yield "value", f"the exporter has left out attention's dropout{_EXPORT_AGAIN} and an opset_version below 23"
    if call.operator in _RECURRENT and call.number(4) > 1 and call.number(5) and call.number(6):
        advice = "export single layers with nn.Dropout between them, or use dropout=0"
        yield "value", f"the exporter has left out the dropout between recurrent layers; {advice}"


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _note_removed_steps(graph: onnx.GraphProto, steps: dict[str, _Step], caveats: Caveats) -> None:
    """A step that names an operand which no node computes reads an earlier tensor in its place."""
    makers = {name: step.call.name for step in steps.values() for node in step.nodes for name in node.output}
    for noted in (*graph.value_info, *graph.input):
        if original := note(noted, "pkg.torch.onnx.original_node_name"):
            makers[noted.name] = original
    known = set(makers.values())
    for step in steps.values():
        operands = step.call.operands
        # It also merges equal operations, of which one may have run under no_grad.
        kinds = _REMOVABLE | {_unnumbered(makers[name]) for name in step.inputs if name in makers}
        if not (removed := [name for name in operands if name not in known and _unnumbered(name) in kinds]):
            continue
        message = f"the exporter's optimizer has removed `{removed[0]}`, which may change the gradient{_EXPORT_AGAIN}"
        for node in (node for node in step.nodes if not note(node, "pkg.onnxscript.rewriter.rule_name")):
            for name in (name for name in node.input if name in makers and makers[name] != step.call.name):
                # A tensor may come in both ways, as in `x * x.detach()`.
                if makers[name] not in operands or list(node.input).count(name) > operands.count(makers[name]):
                    caveats.uses[node.output[0]][name] = "gradient", message


def _note_changed_parameters(graph: onnx.GraphProto, steps: dict[str, _Step], caveats: Caveats) -> None:
    """Each step must read the parameters that it names. A linear layer may read its weight's only copy, transposed."""
    parameters, initializers = targets(graph, "PARAMETER"), {tensor.name for tensor in graph.initializer}
    own = set(parameters.values())
    folds = {noted.name: folded_from(noted) for noted in graph.value_info if noted.name in initializers}
    folds = {name: sources for name, sources in folds.items() if not own.isdisjoint(sources)}
    copies = Counter([*initializers, *(source for sources in folds.values() for source in sources)])
    transposed = {sources[0]: name for name, sources in folds.items() if len(sources) == copies[sources[0]] == 1}
    for step in steps.values():
        named = {parameters[name] for name in step.call.operands if name in parameters}
        if step.call.operator == "linear":
            named = {transposed.get(name, name) for name in named}
        for name in sorted(named - step.inputs)[:1]:
            caveats.refuse_to_train(step.nodes[-1].output[0], name)
        for name in (step.inputs & folds.keys()) - named:
            caveats.refuse_to_train(name, min(own.intersection(folds[name])))
    for name in (name for name in own & initializers if copies[name] > 1):
        caveats.refuse_to_train(name, name)


def _note_mutated_buffers(graph: onnx.GraphProto, steps: dict[str, _Step], caveats: Caveats) -> None:
    buffers, statistics = targets(graph, "BUFFER"), set[str]()
    for step in (step for step in steps.values() if step.call.is_training_batch_norm):
        named = {buffers[name] for name in step.call.operands if name in buffers}
        statistics |= named
        if named - step.inputs:
            message = f"{min(named)}: the exporter has folded or merged a training batch norm's statistics"
            caveats.tensors[step.nodes[-1].output[0]].append(("value", message + _EXPORT_AGAIN))
    for name in set(targets(graph, "BUFFER_MUTATION").values()) - statistics:
        message = f"PyTorch changes the buffer {name} at each step, and the file does not; export that module in eval()"
        caveats.tensors[name].append(("value", message))


def _is_transposed(first: onnx.TensorProto, second: onnx.TensorProto, reader: TensorReader) -> bool:
    """Whether one matrix seems to be the other's transpose, judged by the two corners that stay in place."""
    if len(first.dims) != 2 or list(first.dims) != list(second.dims)[::-1]:
        return False
    return reader.corners(first) == reader.corners(second) != b""


def _note_legacy_changes(graph: onnx.GraphProto, caveats: Caveats, reader: TensorReader) -> None:
    """The TorchScript exporter names what it folds `onnx::...`, and merges equal parameters through Identity nodes."""
    folded = [tensor for tensor in graph.initializer if tensor.name.startswith("onnx::")]
    plain = {tensor.name: tensor for tensor in graph.initializer if not tensor.name.startswith("onnx::")}
    tables = [plain[name] for node in graph.node if node.op_type == "Gather" for name in node.input if name in plain]
    for tensor in folded:
        # A linear layer's weight is only transposed, which does no harm unless an embedding shares it.
        if not tensor.name.startswith("onnx::MatMul_"):
            caveats.refuse_to_train(tensor.name, tensor.name)
        for table in (table for table in tables if _is_transposed(table, tensor, reader)):
            caveats.refuse_to_train(table.name, table.name)
            caveats.refuse_to_train(tensor.name, table.name)
    initializers = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Identity" and node.output and initializers.intersection(node.input):
            caveats.refuse_to_train(node.input[0], node.output[0])


def find_caveats(model: onnx.ModelProto, reader: TensorReader) -> Caveats:
    caveats, graph = Caveats(), model.graph
    if note(graph, SIGNATURE):
        steps, notice = _steps(graph), _FROZEN
        # A model that is one block as a whole has no part that another part would see as frozen.
        has_blocks = not all(_BLOCK.match(step.trace) for step in steps.values())
        for step in steps.values():
            for occasion, message in _lost_in(step, has_blocks=has_blocks):
                for name in (name for node in step.nodes for name in node.output):
                    caveats.tensors[name].append((occasion, f"PyTorch's operation `{step.call.name}`: {message}"))
        for find in (_note_removed_steps, _note_changed_parameters, _note_mutated_buffers):
            find(graph, steps, caveats)
    elif model.producer_name == "pytorch":
        notice = _LEGACY
        _note_legacy_changes(graph, caveats, reader)
    else:
        return caveats
    for output in graph.output:
        caveats.tensors[output.name].append(("notice", notice))
    return caveats
