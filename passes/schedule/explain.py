"""For `--explain`: each kernel's choices, floor and estimate, and what looked faster but is not legal."""

from collections.abc import Iterator, Mapping

from ocannlc.formats.ir.control.needs import held_bytes, usual_runs
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.origins import Origins, kernel_sources, origin_text
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled, Tiling
from ocannlc.formats.ir.verifiers.gpu_legality import RIDING
from ocannlc.formats.results.choices import Form
from ocannlc.formats.results.locks import Key
from ocannlc.passes.schedule.assembly import Placed, Solution
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, Tally
from ocannlc.passes.schedule.search.entries import Outcome
from ocannlc.passes.schedule.search.nests import AnyNest, KernelPlan, bounds_under

_SOURCES = {"rule": "the fixed rule", "model": "the cost model", "measure": "timings"}


def _form_text(form: Form) -> str:
    parts = [f"lanes across {' '.join(form.across)}" if form.across else "scalar"]
    if form.down:
        parts.append(f"rows down {' '.join(form.down)}")
    if form.panels:
        parts.append(f"{'a copy' if form.copied else 'the weight'} in panels of {form.panels}")
    if form.row_panels:
        parts.append(f"rows copied in panels of {form.row_panels}")
    return ", ".join(parts)


def _tile_text(tiling: Tiling, blocking: Blocking | None) -> str:
    if not blocking:
        return f"tile {tiling.rows}x{tiling.vectors}"
    if blocking == RIDING:
        return "riding on the product"
    rows, columns = blocking.tile(tiling)
    parts = [f"{blocking.down}x{blocking.across} {'warps' if blocking.instruction else 'threads'} on {rows}x{columns}"]
    if blocking.width > 1:
        parts.append(f"vectors of {blocking.width}")
    if blocking.instruction:
        parts.append(blocking.instruction)
    if blocking.depth:
        kind, plural = "swizzled" if blocking.swizzled else "padded", "s" if blocking.buffers > 1 else ""
        parts.append(f"{blocking.depth} terms at a time in {blocking.buffers} {kind} buffer{plural}")
    return ", ".join(parts)


def _counters(tally: Tally) -> str:
    return (
        f"{tally.scored} of {tally.leaves} leaves scored; "
        f"subtrees: {tally.expanded} expanded, {tally.fathomed} fathomed, {tally.refuted} refuted"
    )


def _cycles(kernel: Kernel, planned: KernelPlan) -> str:
    return f"floor {planned.floor:.0f}, estimate {kernel.cycles} cycles"


def _nest(nest: Nest, form: Form) -> str:
    stage, reduce = nest.stage, nest.stage.reduce
    parts = [f"{stage.name}: {stage.type} in {nest.storage.space}"]
    if reduce:
        parts.append(f"{'dot' if stage.dot else reduce.reduction} over {list(reduce.extents)}")
    parts += [_form_text(form), _tile_text(nest.tiling, nest.blocking)]
    parts += [f"{len(nest.inlined)} inlined"] if nest.inlined else []
    return ", ".join(parts)


def _against_nest(nest: AnyNest, solution: Solution) -> Iterator[str]:
    """The smallest tile that looked better but is too large, and a form for each reason that refuted one."""
    if isinstance(solution.planner.model, GpuModel):
        for leaf, why in sorted(nest.cost.staged.refused, key=lambda pair: pair[0].registers)[:1]:
            rows, columns = leaf.tile
            yield f"refuted: {leaf.blocking.threads} threads on {rows}x{columns} for {nest.name}: {why}"
    else:
        tiles = nest.cost.tiles
        faster = [(tile, why) for tile, why in tiles.choices.refuted if tiles.ideal(tile) < tiles.floor]
        for tile, why in sorted(faster, key=lambda pair: pair[0].rows * pair[0].vectors)[:1]:
            share = tiles.ideal(tile) / tiles.floor
            yield f"refuted: tile {tile.rows}x{tile.vectors} for {nest.name} ({share:.2f} of the floor): {why}"
    if ranking := solution.plan.arrangement.rankings.get(nest.name):
        reasons = {reason: form for form, reason in reversed(ranking.refuted.items())}
        yield from (f"refuted: {_form_text(form)} for {nest.name}: {reason}" for reason, form in reasons.items())


def _sites(nest: AnyNest, solution: Solution, told: set[Ref]) -> Iterator[str]:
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
    """A heading, and then the lines under it."""
    grid = " x ".join(f"{extent} by {tile}" for extent, tile in kernel.grid)
    if kernel.threads:
        tasks = f"{kernel.tasks} blocks of {kernel.threads} threads"
    else:
        tasks = f"{kernel.tasks} tasks" if grid else "one task"
    facts = ", ".join(filter(None, ["setup" if kernel.setup else "", tasks, grid]))
    yield f"{kernel.name}: {facts}; {_cycles(kernel, planned)}"
    if note:
        yield note
    tally, told = Tally(), set[Ref]()
    for nest, ours in zip(kernel.nests, planned.nests, strict=True):
        yield _nest(nest, ours.form)
        for name in (ours.name, *solution.plan.arrangement.taken.get(ours.name, ())):
            tally.add(solution.planner.tallies.get(name) or Tally())
    yield _counters(tally)
    for ours in planned.nests:
        yield from _sites(ours, solution, told)
        yield from _against_nest(ours, solution)
    yield from _against_fusion(planned, solution)


def _entry(entry: Entry, subgraphs: list[Placed], firsts: dict[Key, Ref], notes: Mapping[str, str]) -> Iterator[str]:
    kernels = {setup: iter([k for k in entry.kernels if k.setup == setup]) for setup in (True, False)}
    for placed in subgraphs:
        solution, plan = placed.solution, placed.solution.plan
        pairs = [(next(kernels[True]), k) for k in plan.setup] + [(next(kernels[False]), k) for k in plan.call]
        place = placed.subgraph.place_in(entry.name)
        if solution.key in firsts:
            yield f"{place}: as from {firsts[solution.key]}"
            for kernel, planned in pairs:
                yield "; ".join(filter(None, [f"  {kernel.name}: {_cycles(kernel, planned)}", notes[kernel.name]]))
            continue
        firsts[solution.key] = placed.subgraph.names[0]
        yield f"{place}: chosen by {_SOURCES[solution.chosen_by]}{', and replayed' if solution.replayed else ''}"
        for kernel, planned in pairs:
            yield "  " + "\n    ".join(_kernel(kernel, planned, solution, notes[kernel.name]))


def _after_search(searched: Entry, final: Entry) -> Iterator[str]:
    if in_runs := [nest.stage.name for _, nest in final.nests() if nest.tiling.run]:
        yield f"sum-in-runs: {', '.join(in_runs)}"
    if skipping := [nest.stage.name for _, nest in final.nests() if nest.tiling.borders]:
        yield f"skip-padding: {', '.join(skipping)}"
    known = {nest.stage.name for _, nest in searched.nests()}
    for kernel in final.kernels:
        if added := [nest.stage.name for nest in kernel.nests if nest.stage.name not in known]:
            yield f"winograd-guards: {kernel.name} also runs {', '.join(added)}"
    for launch in (launch for launch in final.launches() if len(launch) > 1):
        yield f"side-by-side: {', '.join(kernel.name for kernel in launch)}"


def explanation(program: Scheduled, outcome: Outcome, origins: Origins) -> Iterator[str]:
    """`program` is the search's outcome after the last rewrites."""
    search, firsts = program.search, dict[Key, Ref]()
    counters = _counters(Tally(search.space, search.scored, search.expanded, search.fathomed, search.refuted))
    match program.target:
        case Gpu(backend, arch):
            target, worker = f"{arch} through {backend}", "block"
        case cpu:
            target, worker = f"{cpu.tune} on {program.threads} threads", "thread"
    yield f"for {target}: about {search.cost} cycles"
    yield f"{counters}; {search.timed} candidates timed"
    for fork in outcome.forks.values():
        stages = f"{fork.stages[0]}{f' and {len(fork.stages) - 1} more' if fork.stages[1:] else ''}"
        others = ", ".join(name for name in fork.cycles if name != fork.taken.name)
        yield f"algorithm: {fork.taken.name} for {stages}, chosen by {_SOURCES[fork.taken.chosen_by]} over {others}"
    for final, entry, subgraphs in zip(program.entries, outcome.program.entries, outcome.subgraphs, strict=True):
        arena, scratch = final.bytes_in("arena"), final.bytes_in("scratch")
        again = [nest.stage.name for _, nest in entry.nests() if "_again" in nest.stage.name]
        if entry.control:
            runs = (f"{block} ({times}x)" for block, times in usual_runs(entry.control).items())
            held = held_bytes(entry.control, entry, program.entries, typical)
            yield f"{entry.name}: at typical sizes, its variables hold {held} bytes, and it may run {', '.join(runs)}"
            continue
        yield f"{entry.name}: an arena of {arena} bytes, and {scratch} for each {worker}"
        yield from [f"recomputed for memory.budget: {', '.join(again)}"] if again else ()
        sources = zip(entry.kernels, kernel_sources(entry, program.weights, origins), strict=True)
        yield from _entry(entry, subgraphs, firsts, {kernel.name: origin_text(*found) for kernel, found in sources})
        yield from _after_search(entry, final)
