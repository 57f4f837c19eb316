"""Builds a plan from recorded choices. It searches nothing, and trusts nothing: a person may have edited them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.legality import tiling_problem
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.results.choices import Choices, KernelChoice
from ocannlc.passes.schedule.search.branch_and_bound import Refuted
from ocannlc.passes.schedule.search.planning import Plan, Planner


def _renamer(recorded: Sequence[Ref], present: Sequence[Ref]) -> Callable[[Ref], Ref]:
    if len(set(recorded)) != len(present) or len(recorded) != len(present):
        raise Refuted(f"`stages` must name the subgraph's {len(present)} stages, each once")
    names = dict(zip(recorded, present, strict=True))

    def rename(name: Ref) -> Ref:
        stage, dot, suffix = name.partition(".")
        if Ref(stage) not in names:
            raise Refuted(f"{name} is not among its `stages`")
        return Ref(names[Ref(stage)] + dot + suffix)

    return rename


def replayed(planner: Planner, choices: Choices) -> Plan:
    """Or else `Refuted`."""
    rename = _renamer(choices.stages, planner.subgraph.names)
    inlined = frozenset(map(rename, choices.inlined))
    kernels = [
        KernelChoice(kernel.grid, tuple(replace(nest, name=rename(nest.name)) for nest in kernel.nests))
        for kernel in choices.kernels
    ]
    nests = {nest.name: nest for kernel in kernels for nest in kernel.nests}
    if missing := [fused.stage.name for fused in planner.sites.fused(inlined) if fused.stage.name not in nests]:
        raise Refuted(f"{missing[0]} is neither inlined nor in a kernel")
    arrangement = planner.arranged(inlined, {name: nest.form for name, nest in nests.items()})
    due = arrangement.setup + arrangement.call
    for nest, chosen in zip_longest(due, (nest for kernel in kernels for nest in kernel.nests)):
        if nest is None or chosen is None or nest.name != chosen.name:
            raise Refuted(f"with these choices the nests are, in order, {', '.join(nest.name for nest in due)}")
        tiling = Tiling(nest.form.across, chosen.vectors, nest.form.down, chosen.rows, unroll=chosen.unroll)
        if problem := tiling_problem(nest.stage, tiling):
            raise Refuted(f"{nest.name}: {problem}")
        if chosen.prefetch and not nest.panelled:
            raise Refuted(f"{nest.name}: it has no operand in panels to prefetch")
    once = {nest.name for nest in arrangement.setup}
    if mixed := [kernel for kernel in kernels if len({nest.name in once for nest in kernel.nests}) > 1]:
        raise Refuted(f"{mixed[0].nests[0].name} is computed only once, and cannot share a kernel of the call")
    return planner.completed(arrangement, kernels)
