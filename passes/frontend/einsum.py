"""The model of `frontend --einsum`: one call, on inputs named a, b and so on."""

from collections.abc import Sequence
from string import ascii_lowercase

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.graph import Einsum, Graph, Input, Node, Origin, check_einsum
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.rows import parse_rows


def einsum_graph(spec: str, shapes: Sequence[str]) -> Graph:
    inputs = [
        Node(Ref(name), DType.F32, Input(name, *parse_rows(shape)), Origin(f"--operand {shape}"))
        for name, shape in zip(ascii_lowercase, shapes, strict=False)
    ]
    call = Einsum(spec, tuple(node.name for node in inputs))
    if problem := check_einsum(call):
        raise ShapeError(problem)
    return Graph((*inputs, Node(Ref("out"), DType.F32, call, Origin("--einsum"))), (("out", Ref("out")),))
