"""`schedule`: decides what is fused, packed, tiled and threaded, and where everything is kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.layout import Layout, row_major
from ocannlc.formats.ir.scheduled import Entry, Scheduled, Search
from ocannlc.formats.results.locks import Key, Lock, Locked, Recomputation, outranks
from ocannlc.passes.schedule.assembly import MOST_CYCLES, Placed, assembled
from ocannlc.passes.schedule.cpu.rules import CpuRules
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.memory.arena import plan_memory
from ocannlc.passes.schedule.memory.budget import Budget, Fit, within
from ocannlc.passes.schedule.memory.rematerialization import Rung, ladder
from ocannlc.passes.schedule.rewrites.winograd.placement import with_guards
from ocannlc.passes.schedule.rewrites.winograd.transforms import Convolution
from ocannlc.passes.schedule.search.planning import Plan
from ocannlc.passes.schedule.search.solving import Solver
from ocannlc.passes.schedule.search.subgraphs import Analysis, Rules, Subgraph


@dataclass(frozen=True)
class _Cut:
    """An entry in subgraphs, with so many stages recomputed."""

    analysis: Analysis
    rung: Rung
    subgraphs: list[Subgraph]
    thrifty: bool


@dataclass(frozen=True)
class Outcome:
    """A schedule and, for each entry, the subgraphs that its kernels come from."""

    program: Scheduled
    subgraphs: list[list[Placed]]
    convolutions: Mapping[str, Sequence[Convolution]]

    def finished(self) -> Scheduled:
        """The program to run. `program` has only the kernels that the search chose, without Winograd's guards."""
        return with_guards(self.program, self.convolutions)


class Scheduler:
    def __init__(self, program: Affine, solver: Solver, budget: Budget | None = None) -> None:
        self.program, self.solver, self.budget = program, solver, budget
        self._cuts: dict[int, _Cut] = {}
        self._budgets: dict[Key, Recomputation] = {}

    def _entry(
        self, source: affine.Entry, cut: _Cut, claimed: Mapping[Ref, Layout], plans: Mapping[Key, Plan]
    ) -> tuple[Entry, list[Placed]]:
        flow, placed = cut.rung.flow, []
        layouts = {port.tensor: row_major(len(port.shape)) for port in source.inputs} | dict(claimed)
        for subgraph in cut.subgraphs:
            found = {name: layouts.get(name) for name in subgraph.inputs}
            solution = self.solver.solution(source.name, subgraph, found, thrifty=cut.thrifty)
            solution = replace(solution, plan=plans[solution.key]) if solution.key in plans else solution
            placed.append(Placed.of(subgraph, solution))
            layouts.update([*placed[-1].layouts(), *placed[-1].claims()])
        kernels = assembled(flow, placed, cut.analysis.absorbed)
        entry = Entry(source.name, source.inputs, kernels, source.outputs, flow.updates, source.checks, source.role)
        return plan_memory(entry), placed

    def _rules(self) -> Rules:
        model, roomy = self.solver.model, self.budget is None
        if not model.gpu:
            return CpuRules(model, roomy=roomy)
        from ocannlc.passes.schedule.gpu.rules import GpuRules

        return GpuRules(model.gpu, reorder=model.reorder, roomy=roomy)

    def _cut(self, source: affine.Entry, claimed: Mapping[Ref, Layout], taken: int) -> _Cut:
        """Entries share one arena, of which others already need the bytes `taken`."""
        analysis = Analysis(Flow.of(self.program, source), reorder=self.solver.model.reorder, rules=self._rules())

        def cut(rung: Rung, thrifty: bool) -> _Cut:
            return _Cut(analysis, rung, list(analysis.subgraphs(rung.flow)), thrifty)

        def fit(rung: Rung, thrifty: bool) -> Fit:
            entry, _ = self._entry(source, cut(rung, thrifty), claimed, {})
            return Fit(rung, thrifty, entry.transient_bytes(self.solver.model.threads), _cycles(entry))

        rungs = ladder(analysis.flow)
        whole = cut(next(rungs), False)
        if self.budget is None:
            return whole
        key = self.solver.budget_key(whole.subgraphs, self.budget)
        if locked := self.solver.locked_budget(source.name, key):
            counts = []
            for rung in chain([whole.rung], rungs):
                if rung.recomputed == locked.stages:
                    return cut(rung, locked.thrifty)
                counts.append(rung.recomputed)
            self.solver.no_such_rung(locked, counts)
        chosen = within(max(taken, 0 if self.budget == "minimize" else self.budget), whole.rung, rungs, fit)
        self._budgets[key] = Recomputation(chosen.rung.recomputed, chosen.thrifty, self.solver.chosen_by)
        return cut(chosen.rung, chosen.thrifty)

    def outcome(self, plans: Mapping[Key, Plan] | None = None) -> Outcome:
        """`plans` take the place of the solver's. The entry with the most arithmetic lays out the weights first."""
        program, claimed, made, taken = self.program, dict[Ref, Layout](), {}, 0
        work = [sum(prod(stage.extents.values()) for stage in entry.stages) for entry in program.entries]
        for number in sorted(range(len(work)), key=lambda number: -work[number]):
            if number not in self._cuts:
                self._cuts[number] = self._cut(program.entries[number], claimed, taken)
            made[number] = self._entry(program.entries[number], self._cuts[number], claimed, plans or {})
            claimed.update(claim for placed in made[number][1] for claim in placed.claims())
            taken = max(taken, made[number][0].transient_bytes(self.solver.model.threads))
        if plans is None and isinstance(self.budget, int) and taken > self.budget:
            self.solver.over_budget(self.budget, taken)
        entries, subgraphs = tuple(made[n][0] for n in sorted(made)), [made[n][1] for n in sorted(made)]
        layouts = tuple(claimed.get(weight.tensor) or row_major(len(weight.shape)) for weight in program.weights)
        model, search = self.solver.model, self._search(entries, subgraphs)
        target = model.gpu.gpu if model.gpu else model.cpu
        convolutions = {entries[number].name: cut.analysis.flow.convolutions for number, cut in self._cuts.items()}
        return Outcome(
            Scheduled(program.weights, layouts, entries, target, model.threads, search), subgraphs, convolutions
        )

    def _search(self, entries: Sequence[Entry], subgraphs: Sequence[list[Placed]]) -> Search:
        tally, cost = self.solver.tally(), min(max(map(_cycles, entries)), MOST_CYCLES)
        replayed = all(placed.solution.replayed for entry in subgraphs for placed in entry)
        counts = tally.leaves, tally.expanded, tally.scored, tally.fathomed, tally.refuted
        return Search("replay" if replayed else "model", *counts, timed=0, cost=cost)

    def recorded(self, outcome: Outcome, lock: Lock) -> Lock:
        """The lock with this outcome's choices in it. What it holds for other programs stays."""
        subgraphs = dict(lock.subgraphs)
        for solution in (placed.solution for entry in outcome.subgraphs for placed in entry):
            if outranks(solution.chosen_by, lock.subgraphs.get(solution.key)):
                subgraphs[solution.key] = Locked(solution.planner.choices(solution.plan), solution.chosen_by)
        budgets = {key: new for key, new in self._budgets.items() if outranks(new.chosen_by, lock.budgets.get(key))}
        return Lock(subgraphs, lock.budgets | budgets)


def _cycles(entry: Entry) -> int:
    return sum(kernel.cycles for kernel in entry.kernels if not kernel.setup)
