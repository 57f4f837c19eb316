"""The top of the search. It takes a program's entries in turn, since they share the layouts of their weights.

Each distinct subgraph gets its plan once: from the lock file if that has one, and otherwise by search.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from math import inf, prod
from typing import Any

from ocannlc.formats.errors import ConfigError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.control.needs import held_bytes, transient_bytes, usual_runs
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.indexing.symbolic import Count, symbols_of, typical, value_at
from ocannlc.formats.ir.program import without_blocks
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Scheduled, Search
from ocannlc.formats.results.locks import ChosenBy, Key, Lock, Locked, Recomputation, outranks
from ocannlc.passes.schedule.algorithms import Fork
from ocannlc.passes.schedule.assembly import MOST_CYCLES, Placed, Solution, assembled
from ocannlc.passes.schedule.cpu.forms import CpuForms
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.memory.arena import plan_memory
from ocannlc.passes.schedule.memory.rematerialization import Fit, Rematerialized, rematerializations, within
from ocannlc.passes.schedule.model import CostModel, CpuModel
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, Rule, Strategy, Tally, cached_method
from ocannlc.passes.schedule.search.forms import FormSearch
from ocannlc.passes.schedule.search.locking import Locking, choices_of, layouts_digest, replayed
from ocannlc.passes.schedule.search.planning import Plan, Planner
from ocannlc.passes.schedule.search.scouts import scouting
from ocannlc.passes.schedule.search.subgraphs import Subgraph, subgraphs_of

# When memory is to be saved at any cost, a byte is worth this many cycles.
_MEMORY_FIRST_PRICE = 4.0


@frozen
class _Partition:
    """An entry in subgraphs, perhaps with stages recomputed. With `memory_first`, memory comes before speed."""

    flow: Flow
    subgraphs: list[Subgraph]
    memory_first: bool


@frozen
class Outcome:
    """A schedule and, for each entry, the subgraphs that its kernels come from."""

    program: Scheduled
    subgraphs: list[list[Placed]]
    forks: Mapping[Key, Fork]


def _partitioned(level: Rematerialized, memory_first: bool) -> _Partition:
    return _Partition(level.flow, list(subgraphs_of(level.flow)), memory_first)


def _cycles(entry: Entry) -> int:
    return sum(kernel.cycles for kernel in entry.kernels if not kernel.setup)


def _at_most(size: Count) -> int:
    """Its value at the top of its sizes' ranges. Where a size has no top, that is at its typical value."""
    return value_at(size, {each.name: each.most if each.is_bounded else each.typical for each in symbols_of(size)})


def _most_bytes(entry: Entry, threads: int) -> int:
    return _at_most(entry.transient_bytes(threads))


def most_bytes(program: Scheduled) -> int:
    """What `memory.budget` bounds."""
    return max(transient_bytes(program, entry, _at_most) for entry in without_blocks(program.entries))


class Scheduler:
    """`flows` are the program's entries, rewritten."""

    def __init__(
        self, program: Affine, flows: Sequence[Flow], model: CostModel, strategy: Strategy, locking: Locking
    ) -> None:
        self.program, self.flows, self.model, self.strategy, self.locking = program, flows, model, strategy, locking
        self.chosen_by: ChosenBy = "rule" if isinstance(strategy, Rule) else "model"
        self._solutions: dict[Key, Solution] = {}
        self._partitions: dict[int, _Partition] = {}
        self._budgets: dict[Key, Recomputation] = {}

    def of_other(self, flows: Sequence[Flow]) -> "Scheduler":
        """For the same program by other algorithms. The subgraphs that stay are not searched again."""
        other = copy(self)
        other.flows, other._partitions, other._budgets = flows, {}, {}
        return other

    @cached_method
    def _forms(self, memory_first: bool) -> FormSearch[Any]:
        model = replace(self.model, byte_price=_MEMORY_FIRST_PRICE if memory_first else 0.0)
        if isinstance(model, CpuModel):
            return CpuForms(model, self.strategy)
        from ocannlc.passes.schedule.gpu.forms import GpuForms

        return GpuForms(model, self.strategy)

    def _solved(self, key: Key, planner: Planner, place: str) -> Solution:
        locking = self.locking
        locked = locking.find(locking.lock.subgraphs, key, self.chosen_by, place, "with its inputs in other layouts")
        if not locked:
            return Solution(key, planner, planner.searched(), self.chosen_by, replayed=False)
        try:
            return Solution(key, planner, replayed(planner, locked.choices), locked.chosen_by, replayed=True)
        except Refuted as reason:
            where = f"{locking.path}, line {locked.line}"
            raise ConfigError(f"{where}: the entry for {place} is not legal: {reason}") from None

    def _placed(
        self, entry: str, partition: _Partition, given: Mapping[Ref, Layout], plans: Mapping[Key, Plan], part: range
    ) -> list[Placed]:
        """Solves the subgraphs of these numbers, each given the layouts that the earlier ones chose."""
        memory_first, placed, layouts = partition.memory_first, [], dict(given)
        for skipped in partition.subgraphs[: part.start]:
            layouts |= skipped.guessed_layouts()
        for subgraph in partition.subgraphs[part.start : part.stop]:
            found = {name: layouts.get(name) for name in subgraph.inputs}
            key = self.locking.key(self.model, subgraph.content, layouts_digest(found.values(), memory_first))
            if key not in self._solutions:
                planner = Planner(subgraph, found, self._forms(memory_first))
                self._solutions[key] = self._solved(key, planner, subgraph.place_in(entry))
            solution = replace(self._solutions[key], plan=plans[key]) if key in plans else self._solutions[key]
            placed.append(Placed.of(subgraph, solution))
            layouts |= placed[-1].layouts() | placed[-1].claims()
        return placed

    def _entry(
        self, source: affine.Entry, partition: _Partition, claimed: Mapping[Ref, Layout], plans: Mapping[Key, Plan]
    ) -> tuple[Entry, list[Placed]]:
        """Solves its subgraphs, and then plans the memory."""
        flow, subgraphs = partition.flow, partition.subgraphs
        given = {port.tensor: row_major(len(port.shape)) for port in source.inputs} | dict(claimed)
        search = partial(self._placed, source.name, partition, given, plans)
        known = {key.content for key in (*self._solutions, *self.locking.lock.subgraphs)}
        # A GPU's driver may be loaded, and is not safe to fork.
        with scouting(
            subgraphs if isinstance(self.model, CpuModel) else [],
            known,
            search,
            self._forms(partition.memory_first).reports,
        ):
            placed = search(range(len(subgraphs)))
        kernels = assembled(flow, placed)
        entry = Entry(
            source.name,
            source.inputs,
            kernels,
            source.outputs,
            flow.updates,
            source.checks,
            source.role,
            source.requirements,
            source.control,
            source.sizes,
        )
        return plan_memory(entry), placed

    def _partition(self, number: int, claimed: Mapping[Ref, Layout], taken: int) -> _Partition:
        """An entry with as much recomputed as the budget needs. Others need `taken` bytes of the arena anyway."""
        source, budget, locking = self.program.entries[number], self.model.budget, self.locking

        def fit(level: Rematerialized, memory_first: bool) -> Fit:
            entry, _ = self._entry(source, _partitioned(level, memory_first), claimed, {})
            return Fit(level, memory_first, _most_bytes(entry, self.model.threads), _cycles(entry))

        lower = rematerializations(self.flows[number])
        whole = _partitioned(first := next(lower), False)
        if budget is None:
            return whole
        key = locking.key(self.model, digest(" ".join(each.content for each in whole.subgraphs).encode()), str(budget))
        place = f"{source.name} under memory.budget={budget}"
        if locked := locking.find(locking.lock.budgets, key, self.chosen_by, place, "under another budget"):
            counts = []
            for level in chain([first], lower):
                if level.recomputed == locked.stages:
                    return _partitioned(level, locked.memory_first)
                counts.append(str(level.recomputed))
            problem = f"recomputed is {locked.stages}, and must be one of {', '.join(counts)}"
            raise ConfigError(f"{locking.path}, line {locked.line}: the entry is not legal: {problem}")
        # A block has what its entry's variables leave.
        callers = (entry for entry in self.program.entries if source.name in usual_runs(entry.control))
        held = sum(held_bytes(entry.control, entry, self.program.entries, _at_most) for entry in callers)
        chosen = within(max(taken, 0 if budget == "minimize" else budget - held), first, lower, fit)
        self._budgets[key] = Recomputation(chosen.level.recomputed, chosen.memory_first, self.chosen_by)
        return _partitioned(chosen.level, chosen.memory_first)

    def _over_budget(self, least: int) -> ConfigError:
        limited = " with --search none" if self.chosen_by == "rule" else ""
        if isinstance(self.model, CpuModel) and self.model.most_winograd_bytes < inf:
            limited = f" without Winograd's convolution{limited}"
        if any(solution.replayed for solution in self._solutions.values()):
            limited = f" with the choices in {self.locking.path}"
        return ConfigError(
            f"memory.budget is {self.model.budget} bytes, and the least that this program can run in{limited} "
            f"is {least} bytes; set memory.budget={least} or more, or minimize"
        )

    def outcome(self, plans: Mapping[Key, Plan] | None = None) -> Outcome:
        """`plans` take the place of the search's. The entry with the most arithmetic lays out the weights first."""
        program, model, claimed, made, taken = self.program, self.model, dict[Ref, Layout](), {}, 0
        work = [sum(typical(prod(stage.extents.values())) for stage in entry.stages) for entry in program.entries]
        for number in sorted(range(len(work)), key=lambda number: -work[number]):
            if number not in self._partitions:
                self._partitions[number] = self._partition(number, claimed, taken)
            made[number] = self._entry(program.entries[number], self._partitions[number], claimed, plans or {})
            claimed.update(claim for placed in made[number][1] for claim in placed.claims().items())
            taken = taken if model.budget is None else max(taken, _most_bytes(made[number][0], model.threads))
        entries, subgraphs = tuple(made[n][0] for n in sorted(made)), [made[n][1] for n in sorted(made)]
        layouts = tuple(claimed.get(weight.tensor) or row_major(len(weight.shape)) for weight in program.weights)
        search = self._search(entries, subgraphs)
        scheduled = Scheduled(program.weights, layouts, entries, model.target, model.threads, search)
        if plans is None and isinstance(model.budget, int) and (least := most_bytes(scheduled)) > model.budget:
            raise self._over_budget(least)
        return Outcome(scheduled, subgraphs, self.flows[0].algorithms.forks)

    def _search(self, entries: Sequence[Entry], subgraphs: Sequence[list[Placed]]) -> Search:
        tally, cost = Tally(), min(max(map(_cycles, entries)), MOST_CYCLES)
        for each in (each for solution in self._solutions.values() for each in solution.planner.tallies.values()):
            tally.add(each)
        is_replay = all(placed.solution.replayed for entry in subgraphs for placed in entry)
        counts = tally.leaves, tally.expanded, tally.scored, tally.fathomed, tally.refuted
        return Search("replay" if is_replay else "model", *counts, timed=0, cost=cost)

    def recorded(self, outcome: Outcome, lock: Lock) -> Lock:
        """The lock with this outcome's choices in it. What it holds for other programs stays."""
        subgraphs = dict(lock.subgraphs)
        for solution in (placed.solution for entry in outcome.subgraphs for placed in entry):
            if outranks(solution.chosen_by, lock.subgraphs.get(solution.key)):
                subgraphs[solution.key] = Locked(choices_of(solution.planner, solution.plan), solution.chosen_by)
        budgets = {key: new for key, new in self._budgets.items() if outranks(new.chosen_by, lock.budgets.get(key))}
        taken = {key: fork.taken for key, fork in outcome.forks.items()}
        algorithms = {key: new for key, new in taken.items() if outranks(new.chosen_by, lock.algorithms.get(key))}
        return Lock(subgraphs, lock.budgets | budgets, lock.algorithms | algorithms)
