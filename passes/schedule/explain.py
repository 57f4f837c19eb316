"""For `--explain`: each kernel's choices, floor and estimate, and what looked faster but is not legal."""

from collections.abc import Iterator, Mapping
from typing import Any

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.affine import Dot
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.origins import Origins, kernel_sources, origin_text
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest
from ocannlc.formats.results.choices import Form
from ocannlc.formats.results.locks import Key
from ocannlc.passes.schedule.assembly import Placed, Solution
from ocannlc.passes.schedule.cpu.pricing import NestCost
from ocannlc.passes.schedule.gpu.explain import against_nest, blocking_text
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, Tally
from ocannlc.passes.schedule.search.entries import Outcome
from ocannlc.passes.schedule.search.model import GpuModel
from ocannlc.passes.schedule.search.nests import FormedNest, KernelPlan
from ocannlc.passes.schedule.search.sharing import bounds_under
from ocannlc.passes.schedule.search.solving import place_of

_SOURCES = {"rule": "the fixed rule", "model": "the cost model", "measure": "timings"}


def form_text(form: Form) -> str:
    parts = [f"lanes across {' '.join(form.across)}" if form.across else "scalar"]
    if form.down:
        parts.append(f"rows down {' '.join(form.down)}")
    if form.panels:
        parts.append(f"{'a copy' if form.copied else 'the weight'} in panels of {form.panels}")
    if form.row_panels:
        parts.append(f"rows copied in panels of {form.row_panels}")
    return ", ".join(parts)


def _counters(tally: Tally) -> str:
    return (
        f"{tally.scored} of {tally.leaves} leaves scored; "
        f"subtrees: {tally.expanded} expanded, {tally.fathomed} fathomed, {tally.refuted} refuted"
    )


def _cycles(kernel: Kernel, planned: KernelPlan) -> str:
    return f"floor {planned.floor:.0f}, estimate {kernel.cycles} cycles"


def _nest(nest: Nest, form: Form) -> str:
    stage, tiling, reduce = nest.stage, nest.tiling, nest.stage.reduce
    parts = [f"{stage.name}: {stage.type} in {nest.storage.space}"]
    if reduce:
        parts.append(f"{'dot' if isinstance(reduce, Dot) else reduce.reduction} over {list(reduce.extents)}")
    parts += [
        form_text(form),
        blocking_text(tiling, nest.blocking) if nest.blocking else f"tile {tiling.rows}x{tiling.vectors}",
    ]
    parts += [f"{len(nest.inlined)} inlined"] if nest.inlined else []
    return ", ".join(parts)


def _against_tiles(nest: FormedNest[NestCost]) -> Iterator[str]:
    tiles = nest.cost.tiles
    ours = tiles.floor
    faster = [(floor, tile, why) for tile, why in tiles.refuted if (floor := tiles.ideal(tile)) < ours]
    if faster:
        floor, tile, reason = min(faster, key=lambda item: item[1].rows * item[1].vectors)
        yield f"refuted: tile {tile.rows}x{tile.vectors} for {nest.name} ({floor / ours:.2f} of the floor): {reason}"


def _against_nest(nest: FormedNest[Any], solution: Solution) -> Iterator[str]:
    yield from (
        against_nest(nest.name, nest.cost) if isinstance(solution.planner.model, GpuModel) else _against_tiles(nest)
    )
    if ranking := solution.plan.arrangement.rankings.get(nest.name):
        reasons = {reason: form for form, reason in reversed(ranking.refuted.items())}
        yield from (f"refuted: {form_text(form)} for {nest.name}: {reason}" for reason, form in reasons.items())


def _sites(nest: FormedNest[Any], solution: Solution, told: set[Ref]) -> Iterator[str]:
    planner, arrangement = solution.planner, solution.plan.arrangement
    for site in (*arrangement.taken.get(nest.name, ()), nest.name):
        inlined = site in arrangement.inlined
        match None if site in told else planner.trials.get(site):
            case str(reason):
                yield f"refuted: {reason}"
            case (floor, cycles) if inlined in cycles:
                other = f"at least {max(floor, cycles[inlined]):.0f}"
                if (not inlined) in cycles:
                    other = f"{cycles[not inlined]:.0f}"
                yield (
                    f"site: {site} is {'inlined' if inlined else 'stored'}, for {cycles[inlined]:.0f} cycles "
                    f"in the nests that it touches; {'stored' if inlined else 'inlined'}, they take {other}"
                )
        told.add(site)


def _against_fusion(kernel: KernelPlan, solution: Solution) -> Iterator[str]:
    arrangement = solution.plan.arrangement
    names = [nest.name for nest in arrangement.call]
    if kernel.nests[-1].name in names[:-1]:
        following = arrangement.call[names.index(kernel.nests[-1].name) + 1]
        try:
            bounds_under([*kernel.nests, following], kernel.choice.grid, solution.planner.subgraph.effects)
        except Refuted as reason:
            yield f"refuted: taking in the next nest: {reason}"


def _kernel(kernel: Kernel, planned: KernelPlan, solution: Solution, note: str) -> Iterator[str]:
    grid = " x ".join(f"{extent} by {tile}" for extent, tile in kernel.grid)
    if kernel.threads:
        tasks = f"{kernel.tasks} blocks of {kernel.threads} threads"
    else:
        tasks = f"{kernel.tasks} tasks" if grid else "one task"
    facts = ", ".join(filter(None, ["setup" if kernel.setup else "", tasks, grid]))
    yield f"{kernel.name}: {facts}; {_cycles(kernel, planned)}"
    if note:
        yield f"  {note}"
    tally = Tally()
    for nest, ours in zip(kernel.nests, planned.nests, strict=True):
        yield f"  {_nest(nest, ours.form)}"
        for name in (ours.name, *solution.plan.arrangement.taken.get(ours.name, ())):
            tally.add(solution.planner.tallies.get(name) or Tally())
    yield f"  {_counters(tally)}"
    told: set[Ref] = set()
    for ours in planned.nests:
        yield from (f"  {line}" for line in (*_sites(ours, solution, told), *_against_nest(ours, solution)))
    yield from (f"  {line}" for line in _against_fusion(planned, solution))


def _entry(entry: Entry, subgraphs: list[Placed], firsts: dict[Key, Ref], notes: Mapping[str, str]) -> Iterator[str]:
    kernels = {setup: iter([k for k in entry.kernels if k.setup == setup]) for setup in (True, False)}
    for placed in subgraphs:
        solution, plan = placed.solution, placed.solution.plan
        pairs = [(next(kernels[True]), k) for k in plan.setup] + [(next(kernels[False]), k) for k in plan.call]
        place = place_of(entry.name, placed.subgraph)
        if solution.key in firsts:
            yield f"{place}: as from {firsts[solution.key]}"
            for kernel, planned in pairs:
                yield "; ".join(filter(None, [f"  {kernel.name}: {_cycles(kernel, planned)}", notes[kernel.name]]))
            continue
        firsts[solution.key] = placed.subgraph.names[0]
        yield f"{place}: chosen by {_SOURCES[solution.chosen_by]}{', and replayed' if solution.replayed else ''}"
        for kernel, planned in pairs:
            yield from (f"  {line}" for line in _kernel(kernel, planned, solution, notes[kernel.name]))


def explanation(outcome: Outcome, origins: Origins) -> Iterator[str]:
    program, search, firsts = outcome.program, outcome.program.search, dict[Key, Ref]()
    counters = _counters(Tally(search.space, search.scored, search.expanded, search.fathomed, search.refuted))
    match program.target:
        case Gpu(backend, arch):
            target, worker = f"{arch} through {backend}", "block"
        case cpu:
            target, worker = f"{cpu.tune} on {program.threads} threads", "thread"
    yield f"for {target}: about {search.cost} cycles"
    yield f"{counters}; {search.timed} candidates timed"
    for entry, subgraphs in zip(program.entries, outcome.subgraphs, strict=True):
        arena, scratch = entry.bytes_in("arena"), entry.bytes_in("scratch")
        again = [nest.stage.name for _, nest in entry.nests() if "_again" in nest.stage.name]
        yield f"{entry.name}: an arena of {arena} bytes, and {scratch} for each {worker}"
        yield from [f"recomputed for memory.budget: {', '.join(again)}"] if again else ()
        sources = zip(entry.kernels, kernel_sources(entry, program.weights, origins), strict=True)
        yield from _entry(entry, subgraphs, firsts, {kernel.name: origin_text(*found) for kernel, found in sources})
