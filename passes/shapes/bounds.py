"""The solver that settles ranks, and then sizes.

Each variable has a lower bound that only ever rises, so the order of the constraints cannot change
the outcome. Equal variables share a class (union-find, with offsets for ranks). "Fits into" is an
edge that carries bounds forward, and carries offers back to the leaves.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from heapq import heapify, heappop, heappush
from typing import Any, Generic, TypeVar

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.graph import Node
from ocannlc.formats.ir.refs import Ref

V = TypeVar("V")

# Offers can chase each other around a cycle, which only a spec that ties a result to its operand makes.
_MAX_REVISIONS = 64


@frozen
class Site:
    """Where a constraint comes from: an operation, and one row or axis of a tensor that it involves."""

    node: Node
    tensor: Ref
    kind: int
    axis: int | None = None
    slot: int | None = None


class Conflict(Exception):
    """Two values meet at `site`, each with the place that it came from."""

    def __init__(self, site: Site, *facts: tuple[object, Site | None]) -> None:
        self.site, self.facts = site, facts


class Unsolvable(Exception):
    def __init__(self, site: Site, problem: str, involved: "Sequence[Variable[Any]]" = ()) -> None:
        self.site, self.problem, self.involved = site, problem, involved


@dataclass(slots=True, eq=False, repr=False)
class Variable(Generic[V]):
    """A rank or a size. Only the root of a class has its current state."""

    value: V
    serial: int
    # A leaf belongs to a parameter or a stretch, and takes what its uses offer.
    leaf: bool
    parent: "Variable[V] | None" = None
    offset: int = 0
    # Known: something has said what it is, at least. Closed: it cannot rise any more.
    known: bool = False
    closed: bool = False
    why: Site | None = None
    offer: V | None = None
    uses: "list[tuple[Variable[V], Variable[V], Site]]" = field(default_factory=list)
    sources: "list[Variable[V]]" = field(default_factory=list)
    watchers: list[Callable[[], None]] = field(default_factory=list)

    @property
    def root(self) -> "Variable[V]":
        """The variable that stands for its class."""
        return self if self.parent is None else self.find()[0]

    def find(self) -> "tuple[Variable[V], int]":
        """Its root, and how much greater than the root it is."""
        if self.parent is None:
            return self, 0
        variable, offset = self.parent, self.offset
        while variable.parent is not None:
            variable, offset = variable.parent, offset + variable.offset
        self.parent, self.offset = variable, offset
        return variable, offset


class Bounds(ABC, Generic[V]):
    bottom: V

    @abstractmethod
    def join(self, first: V, second: V) -> V | None:
        """The least value that both fit into, if there is one."""

    @abstractmethod
    def meet(self, first: V, second: V) -> V:
        """The greatest value that fits into both."""

    def shift(self, value: V, offset: int) -> V:
        return value

    def is_top(self, value: V) -> bool:
        return False

    def __init__(self) -> None:
        self.variables: list[Variable[V]] = []
        self._pending: deque[Callable[[], None]] = deque()
        self._risen: deque[Variable[V]] = deque()
        self._changed: set[Variable[V]] = set()

    def new(self, *, leaf: bool = False) -> Variable[V]:
        self.variables.append(variable := Variable(self.bottom, len(self.variables), leaf))
        return variable

    def fixed(self, value: V, site: Site, *, known: bool = True) -> Variable[V]:
        """`new` and then `fix`, without the work."""
        variable = self.new()
        variable.value, variable.known, variable.closed, variable.why = value, known, True, site
        return variable

    def value(self, variable: Variable[V]) -> V:
        root, offset = variable.find()
        return self.shift(root.value, offset) if offset else root.value

    def lift(self, variable: Variable[V], value: V, known: bool, why: Site | None, site: Site) -> None:
        """Make the variable hold at least this value."""
        root, offset = variable.find()
        current = self.shift(root.value, offset)
        joined = self.join(current, value)
        if joined is None or (root.closed and joined != current):
            raise Conflict(site, (current, root.why), (value, why))
        if joined != current or (known and not root.known):
            if joined != current or root.why is None:
                root.why = why
            if known and not root.known:
                self._pending.extend(root.watchers)
            root.value, root.known = self.shift(joined, -offset), root.known or known
            if root.uses:
                self._risen.append(root)
            self._changed.add(root)
            if self.is_top(joined):
                self.close(root)

    def close(self, variable: Variable[V]) -> None:
        if not (root := variable.root).closed:
            root.closed = True
            self._changed.add(root)
            self._pending.extend(root.watchers)
            root.watchers = []

    def fix(self, variable: Variable[V], value: V, site: Site, *, known: bool = True) -> None:
        root = variable.root
        if not root.known or self.value(variable) != value:
            self.lift(variable, value, known, site, site)
            if (found := self.value(variable)) != value:
                raise Conflict(site, (found, root.why), (value, site))
        root.why = root.why or site
        self.close(root)

    def fit(self, small: Variable[V], large: Variable[V], site: Site) -> None:
        root = small.root
        # What is closed neither rises nor takes offers, so it needs no edge.
        if not (root.closed and root.known):
            root.uses.append((small, large, site))
            large.root.sources.append(small)
            self._changed.add(root)
        self.lift(large, self.value(small), root.known, root.why, site)

    def _attach_blank(self, blank: Variable[V], root: Variable[V], offset: int) -> bool:
        """Most equations meet a variable that nothing has touched, and it joins a class without any work."""
        if blank.known or blank.closed or blank.leaf or blank.uses or blank.sources or blank.watchers:
            return False
        value = self.shift(root.value, offset)
        if self.join(value, blank.value) != value:
            return False
        blank.parent, blank.offset = root, offset
        return True

    def equate(self, first: Variable[V], second: Variable[V], site: Site, offset: int = 0) -> None:
        """`first` is `second + offset`."""
        (one, above_one), (other, above_other) = first.find(), second.find()
        gap = above_other + offset - above_one
        if one is other:
            if gap:
                raise Conflict(site)
            return
        if self._attach_blank(other, one, -gap) or self._attach_blank(one, other, gap):
            return
        self.lift(first, self.shift(self.value(second), offset), other.known, other.why, site)
        try:
            self.lift(second, self.shift(self.value(first), -offset), one.known, one.why, site)
        except Conflict:
            theirs = self.shift(self.value(second), offset)
            raise Conflict(site, (self.value(first), one.why), (theirs, other.why)) from None
        if one.closed or other.closed:
            self.close(one)
            self.close(other)
        if len(one.uses) + len(one.sources) + len(one.watchers) >= len(other.uses) + len(other.sources):
            one, other, gap = other, one, -gap
        one.parent, one.offset = other, gap
        other.leaf |= one.leaf
        self._changed.add(other)
        other.why = other.why or one.why
        other.uses += one.uses
        other.sources += one.sources
        other.watchers += one.watchers
        self._pending.extend(one.watchers)

    def watch(self, variables: Iterable[Variable[V]], rule: Callable[[], None]) -> None:
        """Try a rule now, and again whenever one of the variables becomes known, closes or joins another class."""
        for root in {variable.root for variable in variables}:
            if not root.closed:
                root.watchers.append(rule)
        self._pending.append(rule)

    def fix_reduced(self, result: Variable[V], reduced: list[Variable[V]], site: Site) -> None:
        """The empty row or unit that a reduction leaves offers nothing while what it reduces is unknown.

        Otherwise `x - max(x)` would offer an open `x` a single cell.
        """

        def is_known() -> bool:
            return all(variable.root.known or variable.root.closed for variable in reduced)

        def rule() -> None:
            if is_known():
                self.lift(result, self.bottom, True, site, site)

        self.fix(result, self.bottom, site, known=(known := is_known()))
        if not known:
            self.watch(reduced, rule)

    def widest(self, operands: list[Variable[V]]) -> Variable[V] | None:
        """The operand that already is their join, if all are settled. It spares most joins a variable."""
        found, greatest = None, self.bottom
        for operand in operands:
            root, offset = operand.find()
            if not root.closed or (joined := self.join(greatest, self.shift(root.value, offset))) is None:
                return None
            if root.known and (found is None or joined != greatest):
                found, greatest = operand, joined
        return found

    def close_with(self, result: Variable[V], operands: list[Variable[V]]) -> None:
        """A join closes once all its operands have."""

        def rule() -> None:
            if all(operand.root.closed for operand in operands):
                self.close(result)

        self.watch(operands, rule)

    def propagate(self) -> None:
        """Apply what is forced, as far as no constraint that is still to come can change it."""
        while self._risen or self._pending:
            if not self._risen:
                self._pending.popleft()()
                continue
            risen = self._risen.popleft()
            # Its own edges, even if it has since joined a class that had no need to rise.
            for small, large, site in tuple(risen.uses):
                self.lift(large, self.value(small), risen.root.known, risen.root.why, site)

    def force(self) -> None:
        """Apply all that is forced, once every constraint is in."""
        self.propagate()

    def _offered(self, root: Variable[V]) -> tuple[V, Site, Site | None] | None:
        """The largest value that fits into all that the class's uses offer, and a use that offers it."""
        offers = []
        for small, large, site in root.uses:
            user, above = large.find()
            offer = user.value if user.closed and user.known else user.offer
            if user is not root and offer is not None:
                offers.append((self.shift(offer, above - small.find()[1]), site, user.why))
        if not offers:
            return None
        least = reduce(self.meet, (offer for offer, _, _ in offers))
        return next((offer for offer in offers if offer[0] == least), (least, offers[0][1], None))

    def _revise_offers(self) -> list[Variable[V]]:
        """Pass changed offers down, later variables first. Returns the open leaves that they reach."""
        queued = {variable.root for variable in self._changed if variable.root.sources or not variable.root.closed}
        self._changed = set()
        heap = [-variable.serial for variable in queued]
        heapify(heap)
        revisions: dict[int, int] = {}
        while heap:
            queued.remove(root := self.variables[-heappop(heap)])
            revisions.setdefault(root.serial, 0)
            offer = root.value if root.known else None
            if not root.closed and (offered := self._offered(root)):
                offer = self.join(root.value, offered[0])
            if offer != root.offer:
                revisions[root.serial] += 1
                if revisions[root.serial] > _MAX_REVISIONS:
                    problem = "what its uses offer depends on itself and never settles; give the parameter a size"
                    raise Unsolvable(root.uses[0][2], problem)
                root.offer = offer
                for source in {source.root for source in root.sources} - queued:
                    if not source.closed:
                        queued.add(source)
                        heappush(heap, -source.serial)
        reached = (self.variables[serial] for serial in sorted(revisions))
        return [root for root in reached if root.leaf and not root.closed]

    def settle(self) -> None:
        """Alternate what is forced with what leaves are offered, until nothing changes."""
        self.force()
        while self._changed:
            # All at once, so that no leaf sees another's choice of this round.
            for root, offered in [(root, self._offered(root)) for root in self._revise_offers()]:
                if offered:
                    value, site, why = offered
                    self.lift(root, value, True, why or site, site)
            self.force()
