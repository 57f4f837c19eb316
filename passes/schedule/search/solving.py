"""Gives each distinct subgraph its plan: from the lock file if that has one, and otherwise by search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import CheckError, ConfigError
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.layout import Layout
from ocannlc.formats.results.locks import ChosenBy, Key, Lock, Recomputation, outranks
from ocannlc.passes.schedule.assembly import Solution
from ocannlc.passes.schedule.cpu.forms import CpuForms
from ocannlc.passes.schedule.memory.budget import Budget
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, Rule, Strategy, Tally
from ocannlc.passes.schedule.search.forms import FormSearch
from ocannlc.passes.schedule.search.model import CostModel, CpuModel, GpuModel
from ocannlc.passes.schedule.search.planning import Planner
from ocannlc.passes.schedule.search.replay import replayed
from ocannlc.passes.schedule.search.subgraphs import Subgraph

# When memory is to be saved at any cost, a byte is worth this many cycles.
_MEMORY_FIRST_PRICE = 4.0
_KEY_DIGITS = 16


@dataclass(frozen=True)
class Locking:
    """`numerics` spells the settings that decide a result's bits. With `strict`, nothing may be searched."""

    numerics: str = ""
    lock: Lock = field(default_factory=Lock)
    path: str = ""
    strict: bool = False


def place_of(entry: str, subgraph: Subgraph) -> str:
    names, weights = subgraph.names, [name for name in subgraph.inputs if name in subgraph.weights]
    span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
    shown = weights if len(weights) <= 7 else [*weights[:3], "...", *weights[-3:]]
    return f"{span} (reading {', '.join(shown)}) in {entry}" if weights else f"{span} in {entry}"


def _form_search(model: CostModel, strategy: Strategy) -> FormSearch[Any]:
    if isinstance(model, CpuModel):
        return CpuForms(model, strategy)
    from ocannlc.passes.schedule.gpu.forms import GpuForms

    return GpuForms(model, strategy)


def _name_in_locks(model: CostModel) -> str:
    if isinstance(model, GpuModel):
        gpu = model.target
        return f"{gpu.backend} {gpu.arch}, warp={gpu.warp} threads={gpu.most_threads} shared={gpu.shared_bytes}"
    cpu = model.target
    unit = digest(f"{cpu.architecture} {' '.join(cpu.features)} {cpu.registers}".encode())[:6]
    return f"{cpu.tune} {unit}, threads={model.threads}"


class Solver:
    def __init__(self, model: CostModel, strategy: Strategy, locking: Locking) -> None:
        self.model, self.locking = model, locking
        self.chosen_by: ChosenBy = "rule" if isinstance(strategy, Rule) else "model"
        self._target = _name_in_locks(model)
        self._forms = [_form_search(replace(model, byte_price=cost), strategy) for cost in (0.0, _MEMORY_FIRST_PRICE)]
        self._solutions: dict[Key, Solution] = {}

    def _key(self, content: str, layouts: str) -> Key:
        return Key(content[:_KEY_DIGITS], layouts, self._target, self.locking.numerics)

    def _stale(self, place: str, key: Key, known: Sequence[Key], other_cause: str) -> NoReturn:
        def difference(other: Key) -> str:
            if other.target != key.target:
                return f"it was locked for {other.target}, and the target is {key.target}"
            if other.numerics != key.numerics:
                return f"it was locked with {other.numerics}, and the settings are {key.numerics}"
            return f"it was locked {other_cause}"

        # The numerics can change a subgraph's content too.
        is_foreign = not any((other.target, other.numerics) == (key.target, key.numerics) for other in known)
        alike = [other for other in known if other.content == key.content] or list(known) * is_foreign
        alike.sort(key=lambda other: (other.target != key.target, other.numerics != key.numerics))
        problem = f"a stale entry for {place}: {difference(alike[0])}" if alike else f"no entry for {place}"
        raise CheckError(f"{self.locking.path} has {problem}; run without --locked to bring it up to date")

    def solution(
        self, entry: str, subgraph: Subgraph, layouts: Mapping[Ref, Layout | None], memory_first: bool
    ) -> Solution:
        lying = [x and (x.order, x.down, x.across, x.width, *x.margins, *{x.multiple} - {1}) for x in layouts.values()]
        key = self._key(subgraph.content, digest(f"{lying} {memory_first}".encode())[:8])
        if key not in self._solutions:
            planner, locking = Planner(subgraph, layouts, self._forms[memory_first]), self.locking
            locked = locking.lock.subgraphs.get(key)
            if locked and (locking.strict or not outranks(self.chosen_by, locked)):
                try:
                    plan = replayed(planner, locked.choices)
                except Refuted as reason:
                    where = f"{locking.path}, line {locked.line}: the entry for {place_of(entry, subgraph)}"
                    raise ConfigError(f"{where} is not legal: {reason}") from None
                self._solutions[key] = Solution(key, planner, plan, locked.chosen_by, replayed=True)
            elif locking.strict:
                known = list(locking.lock.subgraphs)
                self._stale(place_of(entry, subgraph), key, known, "with its inputs in other layouts")
            else:
                self._solutions[key] = Solution(key, planner, planner.searched(), self.chosen_by, replayed=False)
        return self._solutions[key]

    def budget_key(self, subgraphs: Sequence[Subgraph], budget: Budget) -> Key:
        return self._key(digest(" ".join(subgraph.content for subgraph in subgraphs).encode()), str(budget))

    def locked_budget(self, entry: str, key: Key) -> Recomputation | None:
        budgets = self.locking.lock.budgets
        if key not in budgets and self.locking.strict:
            self._stale(f"{entry} under memory.budget={key.layouts}", key, list(budgets), "under another budget")
        return budgets.get(key) if self.locking.strict or not outranks(self.chosen_by, budgets.get(key)) else None

    def no_such_count(self, locked: Recomputation, counts: Sequence[int]) -> NoReturn:
        problem = f"recomputed is {locked.stages}, and must be one of {', '.join(map(str, counts))}"
        raise ConfigError(f"{self.locking.path}, line {locked.line}: the entry is not legal: {problem}")

    def over_budget(self, budget: int, least: int) -> NoReturn:
        replayed = any(solution.replayed for solution in self._solutions.values())
        limited = " with --search none" if self.chosen_by == "rule" else ""
        if replayed:
            limited = f" with the choices in {self.locking.path}"
        raise ConfigError(
            f"memory.budget is {budget} bytes, and the least that this program can run in"
            f"{limited} is {least} bytes; "
            f"set memory.budget={least} or more, or minimize"
        )

    def tally(self) -> Tally:
        total = Tally()
        for tally in (t for solution in self._solutions.values() for t in solution.planner.tallies.values()):
            total.add(tally)
        return total
