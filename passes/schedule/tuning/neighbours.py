"""The neighbours of a plan, for measured search: one decision changed, and what that unsettles searched again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.results.choices import Form, KernelChoice, NestChoice
from ocannlc.passes.schedule.gpu.kernels import other_blockings
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.branch_and_bound import Refuted
from ocannlc.passes.schedule.search.nests import AnyNest, KernelPlan
from ocannlc.passes.schedule.search.planning import Plan, Planner

# The model must be this far out for a candidate beyond it to win.
MOST_RATIO = 1.3
_MOST_OF_A_KIND = 5


@dataclass(frozen=True)
class Move:
    """New kernels for some nests, a form for a stage, or a site the other way."""

    kernels: tuple[KernelChoice, ...] = ()
    form: tuple[Ref, Form] | None = None
    site: Ref | None = None


def _pinned(plan: Plan, taken: Mapping[Ref, tuple[Ref, ...]]) -> dict[Ref, Form]:
    """The forms that are not the model's own, for the stages that stay as they are."""
    before = plan.arrangement
    same = {name for name, sites in taken.items() if before.taken.get(name) == sites and name not in before.rankings}
    return {nest.name: nest.form for nest in before.nests if nest.name.partition(".")[0] in same}


def applied(planner: Planner, plan: Plan, move: Move) -> Plan:
    """The plan after a move, or else `Refuted`."""
    arrangement = plan.arrangement
    if not move.kernels:
        inlined = planner.sites.flipped(arrangement.inlined, move.site) if move.site else arrangement.inlined
        forms = _pinned(plan, {stage.name: taken for stage, taken in planner.sites.fused(inlined)})
        if move.form:
            forms = {name: form for name, form in forms.items() if name.partition(".")[0] != move.form[0]}
            forms.update([move.form])
        arrangement = planner.arranged(inlined, forms)
    replaced = {nest.name for kernel in move.kernels for nest in kernel.nests}
    present = {nest.name: nest.cost for nest in arrangement.nests if nest.name not in replaced}
    kept = [k.choice for k in plan.setup + plan.call if all(present.get(n.name) is n.cost for n in k.nests)]
    return planner.completed(arrangement, [*kept, *move.kernels])


def _other_loops(kernel: KernelPlan, number: int) -> Iterator[NestChoice]:
    """Other loops around the same tile, which the model cannot tell apart."""
    nest, chosen = kernel.nests[number], kernel.choice.nests[number]
    if nest.panelled:
        yield replace(chosen, prefetch=not chosen.prefetch)
    if nest.stage.reduce and not nest.cost.orientation.horizontal and not nest.stage.scatters:
        if chosen.form.across and chosen.form.down:
            yield replace(chosen, rows_outside=not chosen.rows_outside)
            yield replace(chosen, rolled=not chosen.rolled)
        yield from (replace(chosen, unroll=count) for count in (1, 2, 4) if count != chosen.unroll)


def _other_tiles(kernel: KernelPlan, number: int) -> Iterator[NestChoice]:
    cost, chosen = kernel.nests[number].cost, kernel.choice.nests[number]
    box = cost.tiles.box(kernel.bounds[number], tuple(size for _, size in kernel.choice.grid))
    for tile in sorted(
        cost.tiles.choices.fitting(box.rows, box.vectors), key=lambda tile: cost.tiles.cycles(tile, box)
    ):
        if (tile.rows, tile.vectors) != (chosen.rows, chosen.vectors) and tile.rows_outside == chosen.rows_outside:
            yield replace(chosen, rows=tile.rows, vectors=tile.vectors)


def _kinds(planner: Planner, plan: Plan, position: int) -> Iterator[Iterator[Move]]:
    """Each kind of move, with its likeliest first."""
    arrangement, kernel = plan.arrangement, plan.call[position]
    choice, nests = kernel.choice, kernel.nests

    def kernels(*members: AnyNest) -> list[KernelChoice]:
        return [k.choice for k in planner.fusion(arrangement, members).as_one_kernel()]

    def family(kernel: KernelPlan) -> tuple[Bound, int]:
        """Grids of about as many tasks along the same axes tend to time alike."""
        return kernel.bounds[0], kernel.tasks.bit_length() // 2

    grids = {family(kernel): choice}
    for other in planner.fusion(arrangement, nests).as_one_kernel():
        grids.setdefault(family(other), other.choice)
    yield (Move((other,)) for other in list(grids.values())[1:])
    yield (Move((*kernels(*nests[:at])[:1], *kernels(*nests[at:])[:1])) for at in range(1, len(nests)))
    for following in plan.call[position + 1 : position + 2]:
        yield (Move((other,)) for other in kernels(*nests, *following.nests)[:2])
    sites = (site for nest in nests for site in (*arrangement.taken.get(nest.name, ()), nest.name))
    yield (Move(site=site) for site in sites if site in planner.sites.stages and not planner.sites.refusal(site))
    rankings = planner.arranged(arrangement.inlined, {}).rankings
    for number, nest in enumerate(nests):
        if isinstance(planner.model, GpuModel):
            variants = other_blockings(kernel, number)
        elif nest.cost.tiles.floor < 0.2 * kernel.floor * planner.model.threads:
            continue
        else:
            variants = _other_loops(kernel, number), _other_tiles(kernel, number)
        for others in variants:
            changed = [(*choice.nests[:number], other, *choice.nests[number + 1 :]) for other in others]
            yield (Move((replace(choice, nests=each),)) for each in changed)
        floors = rankings[nest.name].floors if nest.name in rankings else {}
        yield iter([Move(form=(nest.name, f)) for f in sorted(floors, key=floors.__getitem__) if f != nest.form])


def moves_around(planner: Planner, plan: Plan, position: int) -> Iterator[tuple[float, Move]]:
    """Moves that touch this kernel of the call, each with how much worse than it the model expects them to be."""
    for kind in _kinds(planner, plan, position):
        for rank, move in enumerate(islice(kind, _MOST_OF_A_KIND)):
            try:
                ratio = 1 + (applied(planner, plan, move).cycles - plan.cycles) / plan.call[position].cycles
            except Refuted:
                continue
            if ratio <= MOST_RATIO:
                yield ratio - 1 + 0.02 * rank, move
