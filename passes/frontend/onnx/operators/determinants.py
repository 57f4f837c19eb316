"""Determinants."""

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.sizes import product
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.movement import cut
from ocannlc.passes.frontend.compositions.reductions import arg_extreme
from ocannlc.passes.frontend.onnx.registry import operator

_MOST_ROWS = 32


def _largest_row_first(matrices: Value) -> tuple[Value, Value]:
    """The matrices with the row that holds the largest cell exchanged for the first, and whether those differ."""
    chosen = arg_extreme("max", matrices.apply("abs").reduce("max", [2]), axis=1)
    rows = matrices.builder.iota(matrices.shape[1]).along(0, 2)
    is_chosen = rows.apply("eq", chosen)
    largest, first = is_chosen.where(matrices, 0).reduce("sum", [1]), cut(matrices, {1: (0, 1, 1)})
    return rows.apply("eq", 0).where(largest, is_chosen.where(first, matrices)), chosen > 0


@operator("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination. With complete pivoting a zero pivot comes last, so a singular matrix has its gradient."""
    batch, size = x.shape[: x.axis(-2)], x.shape[-1]
    if not isinstance(size, int) or size > _MOST_ROWS:
        raise UnsupportedError(f"its matrices must have a fixed size of at most {_MOST_ROWS}")
    matrices = x.of_shape([*batch, size, size]).reshape([product(batch), size, size])
    result = x.builder.scalar(1, x.dtype).expand([product(batch), 1, 1])
    for rest in reversed(range(size)):
        for _ in range(2 if rest else 0):
            matrices, is_exchanged = _largest_row_first(matrices)
            matrices, result = matrices.transpose([0, 2, 1]), is_exchanged.where(-result, result)
        first, others = (0, 1, 1), (1, rest, 1)
        pivot = cut(matrices, {1: first, 2: first})
        multiples = cut(matrices, {1: others, 2: first}) / pivot.apply("eq", 0).where(1, pivot)
        matrices = cut(matrices, {1: others, 2: others}) - multiples * cut(matrices, {1: first, 2: others})
        result = result * pivot
    return result.reshape(batch)
