"""Forms that are slower for their own stages, and may still pay through their neighbours.

The search first gives each stage its cheapest form. It then tries each proposal, and judges it by the whole subgraph.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise

from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.results.choices import Form
from ocannlc.passes.common.windows import windowed_axes
from ocannlc.passes.schedule.search.forms import FormRanking
from ocannlc.passes.schedule.search.nests import AnyNest

# A share of the work for which any form will do.
_SLIGHT = 0.02
# How much slower a form may be, and still be tried for its layout.
_MOST_FOR_A_LAYOUT = 2.0


def _cheapest(ranking: FormRanking, suits: Callable[[Form], object], most: float) -> Form | None:
    best = min(filter(suits, ranking.floors), key=ranking.floors.__getitem__, default=None)
    return best if best and ranking.floors[best] <= most else None


def _for_its_layout(name: Ref, ranking: FormRanking, suits: Callable[[Form], object]) -> dict[Ref, Form]:
    if not ranking.lays_out or suits(ranking.chosen):
        return {}
    form = _cheapest(ranking, suits, _MOST_FOR_A_LAYOUT * ranking.floors[ranking.chosen])
    return {name: form} if form else {}


def _avoids(axes: Collection[AxisName], form: Form) -> bool:
    return bool(form.across) and not any(name in axes for name in form.across)


def _ends_in(axis: AxisName, form: Form) -> bool:
    return form.across[-1:] == (axis,)


def channels_last(nests: Sequence[AnyNest], rankings: Mapping[Ref, FormRanking]) -> dict[Ref, Form]:
    """A convolution whose lanes run along the image makes all that follows it channels-first."""

    for nest in (nest for nest in nests if nest.stage.dot and nest.name in rankings):
        image = windowed_axes(nest.stage)
        is_along_image = not image.isdisjoint(name for name in nest.form.across if name.is_result)
        if is_along_image and (found := _for_its_layout(nest.name, rankings[nest.name], partial(_avoids, image))):
            return found
    return {}


def readers_lanes(nests: Sequence[AnyNest], rankings: Mapping[Ref, FormRanking]) -> dict[Ref, Form]:
    """A map must transpose an operand whose lanes ran along another axis than its own."""
    for reader in (nest for nest in nests if nest.cost.orientation.transposes):
        along, down = reader.form.across[-1].number, {axis.number for axis in reader.form.down}
        for name, follows in zip(reader.reads, reader.cost.follows, strict=True):
            if name in rankings and along in follows and not down.isdisjoint(follows):
                suits = partial(_ends_in, RESULT.axis(follows.index(along)))
                if found := _for_its_layout(name, rankings[name], suits):
                    return found
    return {}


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
