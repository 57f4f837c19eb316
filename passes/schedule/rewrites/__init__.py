"""The rewrites of `schedule`, in the order in which they run. `--list-rewrites` prints them.

Each takes one entry's stages and gives other stages with the same results, or the same stages where it does not apply.
To add one, write a function from `Flow` to `Flow` in this folder, and give it a row of `REWRITES`. A lock file's keys
are digests of the rewritten stages, so a rewrite that changes a model's stages makes its locks stale.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.scheduled import Entry, Scheduled
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites.accumulators import with_narrow
from ocannlc.passes.schedule.rewrites.attention import in_bands
from ocannlc.passes.schedule.rewrites.borders import with_padding_skipped
from ocannlc.passes.schedule.rewrites.channel_sums import with_sums_by_channel
from ocannlc.passes.schedule.rewrites.following import with_rows_followed
from ocannlc.passes.schedule.rewrites.hidden import with_hidden_cells_skipped
from ocannlc.passes.schedule.rewrites.hoisting import with_preparations_first
from ocannlc.passes.schedule.rewrites.inlining import fused_by_rule, inline_views
from ocannlc.passes.schedule.rewrites.integers.decoding import with_weights_decoded
from ocannlc.passes.schedule.rewrites.integers.products import with_integer_products
from ocannlc.passes.schedule.rewrites.launches import side_by_side
from ocannlc.passes.schedule.rewrites.margins import without_padded_copies
from ocannlc.passes.schedule.rewrites.masks import with_spans
from ocannlc.passes.schedule.rewrites.nans import with_one_nan
from ocannlc.passes.schedule.rewrites.ordering import in_running_order
from ocannlc.passes.schedule.rewrites.overwriting import with_maps_in_place
from ocannlc.passes.schedule.rewrites.partial_sums import with_partial_sums
from ocannlc.passes.schedule.rewrites.rows import with_rows_merged
from ocannlc.passes.schedule.rewrites.runs import with_runs
from ocannlc.passes.schedule.rewrites.separating import with_windows_separated
from ocannlc.passes.schedule.rewrites.sharing import with_tables_shared
from ocannlc.passes.schedule.rewrites.softmax import with_scaling_last
from ocannlc.passes.schedule.rewrites.sparse.sums import with_sparse_gradients
from ocannlc.passes.schedule.rewrites.splitting import split_axes
from ocannlc.passes.schedule.rewrites.streaming import with_keys_in_turns
from ocannlc.passes.schedule.rewrites.unchunking import with_products_whole, with_sums_over_scores_whole
from ocannlc.passes.schedule.rewrites.unrolling import with_guarded_terms_unrolled
from ocannlc.passes.schedule.rewrites.winograd.guards import with_guards
from ocannlc.passes.schedule.rewrites.winograd.transforms import with_winograd

Function = TypeVar("Function")


@frozen
class Rewrite(Generic[Function]):
    name: str
    summary: str
    apply: Function


REWRITES: tuple[Rewrite[Callable[[Flow], Flow]], ...] = (
    # These three settle the numbers first, so that no schedule can change them.
    Rewrite("integer-products", "Multiplies quantized tensors as integers on a CPU", with_integer_products),
    Rewrite("narrow-arithmetic", "Multiplies 16-bit data natively on a CPU, or widens it late on a GPU", with_narrow),
    Rewrite("canonical-nans", "Gives every NaN in a result the same bits, if sums keep their order", with_one_nan),
    Rewrite("whole-sums", "Joins the chunks of sums that long attention cuts anew", with_sums_over_scores_whole),
    Rewrite("share-tables", "Computes equal tables of sines, cosines and powers once", with_tables_shared),
    # The next ten look for patterns in loads, which views would hide.
    Rewrite("inline-views", "Inlines reshapes, slices, and maps that are read once", inline_views),
    Rewrite("sum-by-channel", "Sums a CPU's group norm for each channel, and then those", with_sums_by_channel),
    Rewrite("sparse-gradients", "Skips the zeros of a max pool's gradient on a CPU", with_sparse_gradients),
    Rewrite("winograd", "Computes a CPU's small convolutions with fewer multiplications", with_winograd),
    Rewrite("decode-weights", "Decodes integer weights in the loops that read them", with_weights_decoded),
    Rewrite("whole-products", "Joins the chunks of a long product that has many cells", with_products_whole),
    Rewrite("mask-spans", "Skips the parts of attention that a mask hides", with_spans),
    Rewrite("scale-last", "Divides attention's result by each row's sum, and not each weight", with_scaling_last),
    Rewrite("separate-windows", "Pools over a CPU's large window one axis at a time", with_windows_separated),
    Rewrite("unroll-guards", "Writes out a CPU's short reductions of guarded terms", with_guarded_terms_unrolled),
    Rewrite("margins", "Lets a CPU's windows read a tensor in place of its padded copy", without_padded_copies),
    # Inlined views bring in the divisions that this removes. That shows `fuse` who reads each total exactly once.
    Rewrite("split-axes", "Splits axes where reshapes cut them, which removes divisions from indices", split_axes),
    Rewrite("merge-rows", "Takes a CPU's free batch and the rows of its examples as one axis", with_rows_merged),
    Rewrite("partial-sums", "Cuts a reduction that has too few cells to fill a GPU", with_partial_sums),
    # A rewrite that changes expressions goes above this one. The search cannot unfuse a stage that is rebuilt later.
    Rewrite("fuse", "Inlines cheap maps, and makes a reduction's reader its epilogue", fused_by_rule),
    Rewrite("attention-bands", "Computes long attention a few rows at a time", in_bands),
    Rewrite("stream-attention", "Takes a GPU's long attention a few keys at a time", with_keys_in_turns),
    Rewrite("order-updates", "Puts each update after every check and reader", in_running_order),
    Rewrite(
        "hoist-weight-maps",
        "Moves a GPU's casts of weights, and its work on indices, to the start",
        with_preparations_first,
    ),
    Rewrite("follow-rows", "Puts a GPU's work on a stage's cells or rows right behind that stage", with_rows_followed),
)

# These edit a scheduled entry, so they change neither the search nor a lock file.
AFTER_SEARCH: tuple[Rewrite[Callable[[Entry, Flow, Scheduled], Entry]], ...] = (
    Rewrite("sum-in-runs", "After the search: sums a CPU's long products in runs, which loses fewer digits", with_runs),
    Rewrite(
        "skip-hidden", "After the search: skips long attention's hidden scores in every pass", with_hidden_cells_skipped
    ),
    Rewrite("winograd-guards", "After the search: sums Winograd's inaccurate tiles again, directly", with_guards),
    Rewrite("in-place", "After the search: stores a CPU's map over the operand that it reads last", with_maps_in_place),
    Rewrite("skip-padding", "After the search: skips a CPU's taps that read only padding", with_padding_skipped),
    Rewrite("side-by-side", "After the search: gives a GPU's independent small kernels one launch", side_by_side),
)


def up_to(last: str | None, rewrites: Iterable[Rewrite[Function]]) -> Iterator[Function]:
    for rewrite in rewrites:
        yield rewrite.apply
        if rewrite.name == last:
            return


def rewritten(flow: Flow, last: str | None = None) -> Flow:
    for apply in up_to(last, REWRITES):
        flow = apply(flow)
    return flow
