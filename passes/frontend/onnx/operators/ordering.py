"""Running totals and the largest cells."""

from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.ordering import (
    LOG_SUMS,
    PRODUCTS,
    SUMS,
    Total,
    top_k,
)
from ocannlc.passes.frontend.onnx.registry import operator


@operator("CumSum", SUMS)
@operator("CumProd", PRODUCTS)
def cumulative(total: Total, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return total.along(x, axis.integer("its axis"), exclusive, reverse)


@operator("LogCumSumExp")
def cumulative_log_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return LOG_SUMS.along(x, axis)


operator("TopK")(top_k)
