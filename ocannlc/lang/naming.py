"""Names a model's tensors so that a reader can tell what they are, and an edit elsewhere does not rename them.

A name is a scope, a purpose and an operation, as in `h0_attention_softmax_exp`. The scope is the `nn` layer or the
ONNX node, or else the nearest weight or input before the tensor. Only tensors that agree in all three are numbered.
"""

import re
from collections import Counter
from collections.abc import Sequence

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.lang.tensor import Tensor

_LONGEST_SCOPE = 60
_PART_OF_A_LAYER = re.compile(r"\.(w|b|weight|bias)$")


def given_name(tensor: Tensor) -> str | None:
    """The user's name for an input or a parameter."""
    operation = tensor.node.operation
    return operation.name if isinstance(operation, graph.Input | graph.Param) else None


def _operation_word(operation: graph.Operation) -> str:
    match operation:
        case graph.Pointwise(function=word) | graph.Einsum(call=word):
            return word
        case graph.Compose():
            return "matmul"
        case graph.Contract(operands=operands, over=over):
            return "dot" if len(operands) > 1 else operation.reduction if over else "view"
        case graph.Param():
            return "constant"
    return type(operation).__name__.lower()


def _scopes(tensors: Sequence[Tensor]) -> dict[Ref, str]:
    # Each scope comes with the position where it began, because of two operands' scopes the later one is nearer.
    begun: dict[Ref, tuple[int, str]] = {}
    for position, tensor in enumerate(tensors):
        weights = (given_name(source) for source in tensor.sources if isinstance(source.node.operation, graph.Param))
        if own := tensor.site.layer or _PART_OF_A_LAYER.sub("", next(filter(None, weights), "")):
            begun[tensor.ref] = position, own
        elif name := given_name(tensor):
            begun[tensor.ref] = -1, name
        elif inherited := [begun[source.ref] for source in tensor.sources if source.ref in begun]:
            begun[tensor.ref] = max(inherited, key=lambda scope: scope[0])
    scopes = {name: scope for name, (_, scope) in begun.items()}
    # What comes from no input and no weight, such as a number or a mask, belongs with its first reader.
    for tensor in reversed(tensors):
        scopes.update((source.ref, scopes.get(tensor.ref, "")) for source in tensor.sources if source.ref not in begun)
    return scopes


def stable_names(tensors: Sequence[Tensor]) -> dict[Ref, Ref]:
    """The name in IR of each of a model's tensors, which come in creation order."""
    namer, scopes, seen = Namer(), _scopes(tensors), Counter[str]()
    names = {tensor.ref: namer(name) for tensor in tensors if (name := given_name(tensor))}
    for tensor in tensors:
        if tensor.ref not in names:
            scope = scopes.get(tensor.ref, "")[-_LONGEST_SCOPE:]
            words = dict.fromkeys([scope, tensor.site.purpose, _operation_word(tensor.node.operation)])
            stem = re.sub(r"[\W_]+", "_", "_".join(words), flags=re.ASCII).strip("_")
            seen[stem] += 1
            # With no underscore before the number: `add_2` would be a tensor that a pass has derived from `add`.
            names[tensor.ref] = namer(stem if seen[stem] == 1 else f"{stem}{seen[stem]}")
    return names
