"""Forms that are slower for their own stages, and may still pay through their neighbours.

The search first gives each stage its cheapest form. It then tries each proposal, and judges it by the whole subgraph.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.results.choices import Form
from ocannlc.passes.common.stages import windowed_axes
from ocannlc.passes.schedule.search.forms import FormRanking
from ocannlc.passes.schedule.search.nests import AnyNest

# A share of the work for which any form will do.
_SLIGHT = 0.02
# How much slower a form may be, and still be tried for its layout.
_MOST_FOR_A_LAYOUT = 2.0


def _cheapest(ranking: FormRanking, suits: Callable[[Form], object], most: float) -> Form | None:
    best = min(filter(suits, ranking.floors), key=ranking.floors.__getitem__, default=None)
    return best if best and ranking.floors[best] <= most else None


def _for_its_layout(nest: AnyNest, ranking: FormRanking, suits: Callable[[Form], object]) -> dict[Ref, Form]:
    form = ranking.lays_out and _cheapest(ranking, suits, _MOST_FOR_A_LAYOUT * ranking.floors[nest.form])
    return {nest.name: form} if form else {}


def channels_last(nests: Sequence[AnyNest], rankings: Mapping[Ref, FormRanking]) -> dict[Ref, Form]:
    """A convolution whose lanes run along the image makes all that follows it channels-first."""

    def proposed(nest: AnyNest) -> dict[Ref, Form]:
        image = windowed_axes(nest.stage)
        if image.isdisjoint(name for name in nest.form.across if name.is_result):
            return {}
        return _for_its_layout(nest, rankings[nest.name], lambda form: form.across and image.isdisjoint(form.across))

    return next(filter(None, (proposed(nest) for nest in nests if nest.stage.dot and nest.name in rankings)), {})


def untransposed(nests: Sequence[AnyNest], rankings: Mapping[Ref, FormRanking]) -> dict[Ref, Form]:
    """A map may transpose short rows to fill its vectors, and a later one must then transpose them back."""

    def proposed(nest: AnyNest) -> dict[Ref, Form]:
        along_memory = nest.form.down[-1:]
        return _for_its_layout(nest, rankings[nest.name], lambda form: form.across[-1:] == along_memory)

    transposing = (nest for nest in nests if nest.cost.orientation.transposes and nest.name in rankings)
    return next(filter(None, map(proposed, transposing)), {})


def scalar_totals(nests: Sequence[AnyNest], rankings: Mapping[Ref, FormRanking]) -> dict[Ref, Form]:
    """With its lanes along the rows, what follows a sum of rows lets no task take fewer rows than a vector has."""

    def has_rows_in_lanes(form: Form) -> bool:
        return any(name.is_result for name in form.across)

    most, found = _SLIGHT * sum(nest.cost.tiles.floor for nest in nests), {}
    # Beside a product, tasks are as large as that wants them.
    has_product = any(nest.stage.dot for nest in nests)
    for before, nest in pairwise(nests):
        is_total = (nest.stage.reduce or not has_product) and before.name in nest.reads
        is_open = is_total and before.cost.orientation.horizontal and nest.name in rankings
        is_open = is_open and has_rows_in_lanes(nest.form)
        if is_open and (form := _cheapest(rankings[nest.name], lambda form: not has_rows_in_lanes(form), most)):
            found[nest.name] = form
    return found
