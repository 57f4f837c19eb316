"""Value numbering: finds the tensors that are computed by the same operations from the same leaves."""

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.control.bodies import Body, Carried
from ocannlc.formats.ir.refs import Ref, rename_refs
from ocannlc.lang.tensor import Tensor


class ValueNumbering:
    """It looks only at the tensors that it is asked about and at their sources, so most models never pay for it."""

    def __init__(self) -> None:
        self._firsts: dict[Ref, Ref] = {}
        self._by_text: dict[str, Ref] = {}

    def first_like(self, result: Tensor) -> Ref:
        unseen, pending = dict[Ref, Tensor](), [result]
        while pending:
            if (tensor := pending.pop()).ref not in self._firsts and tensor.ref not in unseen:
                unseen[tensor.ref] = tensor
                pending += tensor.sources
        for tensor in sorted(unseen.values(), key=lambda tensor: tensor.serial):
            if isinstance(operation := tensor.node.operation, graph.Input | graph.Param | Body | Carried):
                self._firsts[tensor.ref] = tensor.ref
            else:
                # By its text, because 0.0 equals -0.0.
                text = f"{tensor.dtype} {rename_refs(operation, self._firsts.__getitem__)}"
                self._firsts[tensor.ref] = self._by_text.setdefault(text, tensor.ref)
        return self._firsts[result.ref]
