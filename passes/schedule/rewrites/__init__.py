"""The rewrites of `schedule`, in the order in which they run. `--list-rewrites` prints them.

Each takes one entry's affine stages and gives other stages with the same results. To add one, write a function from
`Flow` to `Flow` in this folder, and give it a row here. A lock file's keys are digests of the rewritten stages, so a
rewrite that changes a model's stages makes its locks stale.
"""

from collections.abc import Callable

from ocannlc.formats.frozen import frozen
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites.accumulators import widened_where_read, with_native_products
from ocannlc.passes.schedule.rewrites.hoisting import with_weight_maps_first
from ocannlc.passes.schedule.rewrites.inlining import fused_by_rule, inline_views
from ocannlc.passes.schedule.rewrites.margins import without_padded_copies
from ocannlc.passes.schedule.rewrites.masks import with_spans
from ocannlc.passes.schedule.rewrites.nans import with_one_nan
from ocannlc.passes.schedule.rewrites.ordering import in_running_order
from ocannlc.passes.schedule.rewrites.partial_sums import with_partial_sums
from ocannlc.passes.schedule.rewrites.splitting import split_axes
from ocannlc.passes.schedule.rewrites.winograd import with_winograd
from ocannlc.passes.schedule.search.model import CostModel, CpuModel, GpuModel


@frozen
class Context:
    """The target, and what the settings allow. `model.reorder` is whether a sum's terms may change their order."""

    model: CostModel
    allows_winograd: bool = False
    has_memory_budget: bool = False


@frozen
class Rewrite:
    """`apply` gives the flow as it is wherever the rewrite does not apply."""

    name: str
    summary: str
    apply: Callable[[Flow, Context], Flow]


def _narrow_arithmetic(flow: Flow, context: Context) -> Flow:
    model = context.model
    return with_native_products(flow, model.target) if isinstance(model, CpuModel) else widened_where_read(flow)


def _canonical_nans(flow: Flow, context: Context) -> Flow:
    return flow if context.model.reorder else with_one_nan(flow)


def _winograd(flow: Flow, context: Context) -> Flow:
    model = context.model
    if not (isinstance(model, CpuModel) and model.reorder and context.allows_winograd) or context.has_memory_budget:
        return flow
    rewritten = with_winograd(flow, model.machine)
    return inline_views(rewritten) if rewritten.convolutions else flow


def _mask_spans(flow: Flow, context: Context) -> Flow:
    return with_spans(flow) if isinstance(context.model, CpuModel) and context.model.reorder else flow


def _margins(flow: Flow, context: Context) -> Flow:
    return without_padded_copies(flow) if isinstance(context.model, CpuModel) else flow


def _split_axes(flow: Flow, context: Context) -> Flow:
    return split_axes(flow, keep_order=not context.model.reorder)


def _partial_sums(flow: Flow, context: Context) -> Flow:
    model = context.model
    return with_partial_sums(flow, model.machine) if isinstance(model, GpuModel) and model.reorder else flow


def _hoist_weight_maps(flow: Flow, context: Context) -> Flow:
    applies = isinstance(context.model, GpuModel) and not context.has_memory_budget
    return with_weight_maps_first(flow) if applies else flow


REWRITES = (
    # These two settle the numbers first, so that no schedule can change them.
    Rewrite(
        "narrow-arithmetic", "Multiplies 16-bit data natively on a CPU, or widens it late on a GPU", _narrow_arithmetic
    ),
    Rewrite("canonical-nans", "Gives every NaN in a result the same bits, if sums keep their order", _canonical_nans),
    # The next three look for patterns in loads, which views would hide.
    Rewrite(
        "inline-views", "Inlines reshapes, slices, and maps that are read once", lambda flow, _: inline_views(flow)
    ),
    Rewrite("winograd", "Computes a CPU's small convolutions with fewer multiplications", _winograd),
    Rewrite("mask-spans", "Lets a CPU skip the parts of attention that a mask hides", _mask_spans),
    Rewrite("margins", "Lets a CPU's windows read a tensor in place of its padded copy", _margins),
    # Inlined views bring in the divisions that this removes. That shows `fuse` who reads each total exactly once.
    Rewrite("split-axes", "Splits axes where reshapes cut them, which removes divisions from indices", _split_axes),
    Rewrite("partial-sums", "Cuts a reduction that has too few cells to fill a GPU", _partial_sums),
    # A rewrite that changes expressions goes above this one, whose choices the search revisits.
    Rewrite(
        "fuse", "Inlines cheap maps, and makes a reduction's reader its epilogue", lambda flow, _: fused_by_rule(flow)
    ),
    Rewrite("order-updates", "Puts each update after every check and reader", lambda flow, _: in_running_order(flow)),
    Rewrite("hoist-weight-maps", "Moves a GPU's casts of weights to the start of the call", _hoist_weight_maps),
)


def rewritten(flow: Flow, context: Context, last: str = REWRITES[-1].name) -> Flow:
    for rewrite in REWRITES:
        flow = rewrite.apply(flow, context)
        if rewrite.name == last:
            break
    return flow
