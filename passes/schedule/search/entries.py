"""The top of the search: it takes a program's entries in turn, since they share the layouts of their weights."""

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
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.memory.arena import plan_memory
from ocannlc.passes.schedule.memory.budget import Budget, Fit, within
from ocannlc.passes.schedule.memory.rematerialization import Rematerialized, rematerializations
from ocannlc.passes.schedule.search.planning import Plan
from ocannlc.passes.schedule.search.solving import Solver
from ocannlc.passes.schedule.search.subgraphs import Subgraph, subgraphs_of


@dataclass(frozen=True)
class _Partition:
    """An entry in subgraphs, with so many stages recomputed. With `memory_first`, memory comes before speed."""

    level: Rematerialized
    subgraphs: list[Subgraph]
    memory_first: bool


@dataclass(frozen=True)
class Outcome:
    """A schedule and, for each entry, the subgraphs that its kernels come from."""

    program: Scheduled
    subgraphs: list[list[Placed]]


class Scheduler:
    """`flows` are the program's entries, rewritten."""

    def __init__(self, program: Affine, flows: Sequence[Flow], solver: Solver, budget: Budget | None = None) -> None:
        self.program, self.flows, self.solver, self.budget = program, flows, solver, budget
        self._partitions: dict[int, _Partition] = {}
        self._budgets: dict[Key, Recomputation] = {}

    def _entry(
        self, source: affine.Entry, partition: _Partition, claimed: Mapping[Ref, Layout], plans: Mapping[Key, Plan]
    ) -> tuple[Entry, list[Placed]]:
        """Searches each subgraph, given the layouts that the earlier ones chose, and then plans the memory."""
        flow, placed = partition.level.flow, []
        layouts = {port.tensor: row_major(len(port.shape)) for port in source.inputs} | dict(claimed)
        for subgraph in partition.subgraphs:
            found = {name: layouts.get(name) for name in subgraph.inputs}
            solution = self.solver.solution(source.name, subgraph, found, partition.memory_first)
            solution = replace(solution, plan=plans[solution.key]) if solution.key in plans else solution
            placed.append(Placed.of(subgraph, solution))
            layouts.update([*placed[-1].layouts(), *placed[-1].claims()])
        kernels = assembled(flow, placed)
        entry = Entry(source.name, source.inputs, kernels, source.outputs, flow.updates, source.checks, source.role)
        return plan_memory(entry), placed

    def _partition(self, number: int, claimed: Mapping[Ref, Layout], taken: int) -> _Partition:
        """With as much recomputed as the budget needs. Entries share one arena, of which others need `taken` bytes."""
        source, model = self.program.entries[number], self.solver.model

        def partition(level: Rematerialized, memory_first: bool) -> _Partition:
            return _Partition(level, list(subgraphs_of(level.flow, model)), memory_first)

        def fit(level: Rematerialized, memory_first: bool) -> Fit:
            entry, _ = self._entry(source, partition(level, memory_first), claimed, {})
            return Fit(level, memory_first, entry.transient_bytes(model.threads), _cycles(entry))

        levels = rematerializations(self.flows[number])
        whole = partition(next(levels), False)
        if self.budget is None:
            return whole
        key = self.solver.budget_key(whole.subgraphs, self.budget)
        if locked := self.solver.locked_budget(source.name, key):
            counts = []
            for level in chain([whole.level], levels):
                if level.recomputed == locked.stages:
                    return partition(level, locked.memory_first)
                counts.append(level.recomputed)
            self.solver.no_such_count(locked, counts)
        chosen = within(max(taken, 0 if self.budget == "minimize" else self.budget), whole.level, levels, fit)
        self._budgets[key] = Recomputation(chosen.level.recomputed, chosen.memory_first, self.solver.chosen_by)
        return partition(chosen.level, chosen.memory_first)

    def outcome(self, plans: Mapping[Key, Plan] | None = None) -> Outcome:
        """`plans` take the place of the solver's. The entry with the most arithmetic lays out the weights first."""
        program, claimed, made, taken = self.program, dict[Ref, Layout](), {}, 0
        work = [sum(prod(stage.extents.values()) for stage in entry.stages) for entry in program.entries]
        for number in sorted(range(len(work)), key=lambda number: -work[number]):
            if number not in self._partitions:
                self._partitions[number] = self._partition(number, claimed, taken)
            made[number] = self._entry(program.entries[number], self._partitions[number], claimed, plans or {})
            claimed.update(claim for placed in made[number][1] for claim in placed.claims())
            taken = max(taken, made[number][0].transient_bytes(self.solver.model.threads))
        if plans is None and isinstance(self.budget, int) and taken > self.budget:
            self.solver.over_budget(self.budget, taken)
        entries, subgraphs = tuple(made[n][0] for n in sorted(made)), [made[n][1] for n in sorted(made)]
        layouts = tuple(claimed.get(weight.tensor) or row_major(len(weight.shape)) for weight in program.weights)
        model, search = self.solver.model, self._search(entries, subgraphs)
        return Outcome(Scheduled(program.weights, layouts, entries, model.target, model.threads, search), subgraphs)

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
