"""Lock files as the search sees them: the key of each entry, and the way between its choices and a plan.

A replay searches nothing, and trusts nothing: a person may have edited the choices.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TypeVar

from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError, ConfigError
from ocannlc.formats.file_guard import PathLike
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.verifiers.legality import tiling_problem
from ocannlc.formats.results.choices import Choices, KernelChoice
from ocannlc.formats.results.locks import KEY_DIGITS, ChosenBy, Key, Lock, Locked, Recomputation, outranks
from ocannlc.passes.schedule.model import CostModel, GpuModel
from ocannlc.passes.schedule.search.branch_and_bound import Refuted
from ocannlc.passes.schedule.search.nests import tiling_of
from ocannlc.passes.schedule.search.planning import Plan, Planner

_NUMERICS = ("numerics.reorder", "precision.storage", "precision.compute")

Recorded = TypeVar("Recorded", Locked, Recomputation)


@dataclass(frozen=True)
class Locking:
    """`numerics` spells the settings that decide a result's bits. With `strict`, nothing may be searched."""

    numerics: str = ""
    lock: Lock = field(default_factory=Lock)
    path: str = ""
    strict: bool = False

    @staticmethod
    def of(settings: Settings, path: PathLike | None, *, strict: bool) -> "Locking":
        numerics = " ".join(f"{key.partition('.')[2]}={settings.text(key).lower()}" for key in _NUMERICS)
        if path is None and strict:
            raise ConfigError("--locked needs --lock FILE")
        if path is None:
            return Locking(numerics)
        from ocannlc.formats.results.lock_files import read_lock

        return Locking(numerics, read_lock(path), os.fspath(path), strict)

    def key(self, model: CostModel, content: str, layouts: str) -> Key:
        if isinstance(model, GpuModel):
            gpu = model.target
            target = f"{gpu.backend} {gpu.arch}, warp={gpu.warp} threads={gpu.most_threads} shared={gpu.shared_bytes}"
        else:
            cpu = model.target
            unit = digest(f"{cpu.architecture} {' '.join(cpu.features)} {cpu.registers}".encode())[:6]
            target = f"{cpu.tune} {unit}, threads={model.threads}"
        return Key(content[:KEY_DIGITS], layouts, target, self.numerics)

    def find(self, entries: Mapping[Key, Recorded], key: Key, by: ChosenBy, place: str, other: str) -> Recorded | None:
        """The entry to replay, unless choices made `by` this search outrank it.

        `place` and `other` are for errors: what the entry is for, and what the key's `layouts` can differ in.
        """
        if not self.strict:
            return None if outranks(by, entries.get(key)) else entries[key]
        if key in entries:
            return entries[key]
        difference = _difference(key, entries, other)
        problem = f"a stale entry for {place}: it was locked {difference}" if difference else f"no entry for {place}"
        raise CheckError(f"{self.path} has {problem}; run without --locked to bring it up to date")


def _difference(key: Key, known: Collection[Key], otherwise: str) -> str | None:
    """How the nearest known key differs from this one, if any is near."""
    alike = [other for other in known if other.content == key.content]
    # The numerics can change a subgraph's content too.
    if not alike and not any((other.target, other.numerics) == (key.target, key.numerics) for other in known):
        alike = list(known)
    if not alike:
        return None
    nearest = min(alike, key=lambda other: (other.target != key.target, other.numerics != key.numerics))
    if nearest.target != key.target:
        return f"for {nearest.target}, and the target is {key.target}"
    if nearest.numerics != key.numerics:
        return f"with {nearest.numerics}, and the settings are {key.numerics}"
    return otherwise


def layouts_digest(layouts: Iterable[Layout | None], memory_first: bool) -> str:
    """Lock files hold this, so the text stays: margins and a multiple appear only in layouts that have them."""
    lying = [x and (x.order, x.down, x.across, x.width, *x.margins, *{x.multiple} - {1}) for x in layouts]
    return digest(f"{lying} {memory_first}".encode())[:8]


def choices_of(planner: Planner, plan: Plan) -> Choices:
    names = planner.subgraph.names
    inlined = tuple(name for name in names if name in plan.arrangement.inlined)
    return Choices(names, inlined, tuple(kernel.choice for kernel in plan.setup + plan.call))


def replayed(planner: Planner, choices: Choices) -> Plan:
    """The plan that these choices describe, or else `Refuted`."""
    present = planner.subgraph.names
    if not len(set(choices.stages)) == len(choices.stages) == len(present):
        raise Refuted(f"`stages` must name the subgraph's {len(present)} stages, each once")
    names = dict(zip(choices.stages, present, strict=True))

    def rename(name: Ref) -> Ref:
        stage, dot, suffix = name.partition(".")
        if Ref(stage) not in names:
            raise Refuted(f"{name} is not among its `stages`")
        return Ref(names[Ref(stage)] + dot + suffix)

    inlined = frozenset(map(rename, choices.inlined))
    kernels = [
        KernelChoice(kernel.grid, tuple(replace(nest, name=rename(nest.name)) for nest in kernel.nests))
        for kernel in choices.kernels
    ]
    nests = {nest.name: nest for kernel in kernels for nest in kernel.nests}
    if missing := [stage.name for stage, _ in planner.sites.fused(inlined) if stage.name not in nests]:
        raise Refuted(f"{missing[0]} is neither inlined nor in a kernel")
    arrangement = planner.arranged(inlined, {name: nest.form for name, nest in nests.items()})
    for nest, chosen in zip_longest(arrangement.nests, (nest for kernel in kernels for nest in kernel.nests)):
        if nest is None or chosen is None or nest.name != chosen.name:
            raise Refuted(f"with these choices the nests are, in order, {', '.join(n.name for n in arrangement.nests)}")
        if problem := tiling_problem(nest.stage, tiling_of(chosen), chosen.blocking):
            raise Refuted(f"{nest.name}: {problem}")
        if chosen.prefetch and not nest.panelled:
            raise Refuted(f"{nest.name}: it has no operand in panels to prefetch")
    once = {nest.name for nest in arrangement.setup}
    if mixed := [kernel for kernel in kernels if len({nest.name in once for nest in kernel.nests}) > 1]:
        raise Refuted(f"{mixed[0].nests[0].name} is computed only once, and cannot share a kernel of the call")
    return planner.completed(arrangement, kernels)
