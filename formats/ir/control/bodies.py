"""Loops and branches among the nodes of the graph and shaped stages.

Nodes stay in one flat list. A `Body` opens a body, and whatever depends on it lies inside, and a `Repeat` or a
`Branch` runs it. So what is the same in every trip lies outside its loop, and most passes need not know of bodies.

    trip = body()
    h = carried(trip, h0)                        for trip in range(n):
    x = scanned(trip, xs)                            h = f(h, xs[trip])
    new = f(h, x)                                    hs.append(h)
    loop = repeat(trip, [[h, new]], count=n)
    last, hs = final(loop, h), stacked(loop, new)
"""

from collections.abc import Iterable, Iterator

from ocannlc.formats.errors import FormatError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.refs import Ref, refs_in
from ocannlc.formats.ir.verifiers.verifying import require


@frozen
class Body:
    """An i64 scalar, which in a loop counts the trips from 0. `within` is the body that this one is part of.

    The sizes of an `explicit` body may change from trip to trip, or differ between the sides of a branch.
    """

    origin: str
    within: Ref | None = None
    explicit: bool = False


@frozen
class Entered:
    """A tensor from outside, so that what reads it is computed only if the body runs."""

    body: Ref
    source: Ref


@frozen
class Carried:
    """A loop's state at the start of a trip."""

    body: Ref
    initial: Ref


@frozen
class Scanned:
    """The trip's row of a tensor from outside, perhaps counted from its end. The call fails if there is none."""

    body: Ref
    source: Ref
    reverse: bool = False


@frozen
class Repeat:
    """Runs the body at most `count` times, and only while `condition`, one of its carried tensors, is true.

    Each carried tensor is listed with its value for the next trip. The result is the number of trips that were made.
    """

    body: Ref
    carried: tuple[tuple[Ref, Ref], ...]
    count: Ref | None = None
    condition: Ref | None = None


@frozen
class Final:
    """A carried tensor after the last trip."""

    loop: Ref
    carried: Ref


@frozen
class Stacked:
    """Each trip's value along a new first axis. If they are `joined`, they are vectors of any length, end to end."""

    loop: Ref
    source: Ref
    joined: bool = False


@frozen
class Branch:
    """Runs one of two bodies. The result is the condition."""

    condition: Ref
    then: Ref
    otherwise: Ref


@frozen
class Chosen:
    """The value from the body that ran."""

    branch: Ref
    then: Ref
    otherwise: Ref


Opening = Entered | Carried | Scanned
Closing = Final | Stacked | Chosen
Control = Body | Opening | Repeat | Branch | Closing
Scope = Ref | None
"""A body, or None for the entry itself."""


def type_problem(operation: Control, dtype: DType, given: list[DType]) -> str | None:
    types = dict(zip(refs_in(operation), given, strict=True))
    match operation:
        case Body():
            wanted = [(dtype, DType.I64)]
        case Repeat(_, carried, count, condition):
            wanted = [(dtype, DType.I64), *((types[new], types[old]) for old, new in carried)]
            wanted += [(types[name], kind) for name, kind in ((count, DType.I64), (condition, DType.BOOL)) if name]
        case Branch(condition):
            wanted = [(dtype, DType.BOOL), (types[condition], DType.BOOL)]
        case _:
            wanted = [(found, dtype) for found in given[1:]]
    return next((f"it has {found} where it needs {kind}" for found, kind in wanted if found is not kind), None)


def bodies_of(operation: object) -> tuple[Ref, ...]:
    """The bodies that an operation runs."""
    if isinstance(operation, Branch):
        return operation.then, operation.otherwise
    return (operation.body,) if isinstance(operation, Repeat) else ()


class Nesting:
    """The body in which each node lies. Nodes are added in order. Inputs and weights need not be."""

    def __init__(self) -> None:
        self.scopes: dict[Ref, Scope] = {}
        self.parents: dict[Ref, Scope] = {}
        # For each body, the node that runs it. A body with none is dead.
        self.runners: dict[Ref, Ref] = {}
        self.operations: dict[Ref, Control] = {}

    def around(self, scope: Scope) -> Iterator[Scope]:
        """The scope, and those that it is part of."""
        while scope:
            yield scope
            scope = self.parents[scope]
        yield None

    def _parent(self, body: Ref) -> Scope:
        require(body in self.parents, f"{body} is not a body")
        return self.parents[body]

    def inner_reads(self, operation: object) -> list[tuple[Ref, Ref]]:
        """The tensors that an operation takes from the end of a body, each after that body."""
        match operation:
            case Repeat(body, carried, _, condition):
                return [(body, name) for name in refs_in((body, carried, condition))]
            case Branch(_, then, otherwise):
                return [(then, then), (otherwise, otherwise)]
            case Final(runner, source) | Stacked(runner, source):
                loop = self.operations.get(runner)
                if not isinstance(loop, Repeat):
                    raise FormatError(f"{runner} is not a loop")
                require(isinstance(operation, Stacked) or source in dict(loop.carried), f"{source} is not carried")
                return [(loop.body, source)]
            case Chosen(runner, then, otherwise):
                require(isinstance(self.operations.get(runner), Branch), f"{runner} is not a branch")
                return list(zip(bodies_of(self.operations[runner]), (then, otherwise), strict=True))
        return []

    def add(self, name: Ref, operation: object, needs: Iterable[Ref]) -> None:
        """`needs` has the node's operands, and the nodes that decide its sizes."""
        inner, outer = self.inner_reads(operation), set(needs)
        scope: Scope
        match operation:
            case Body(within=within):
                require(not within or within in self.parents, f"{within} is not a body")
                self.parents[name], scope = within, name
            case Entered(body, source) | Carried(body, source) | Scanned(body, source):
                self._require_visible([source], self._parent(body))
                scope = body
            case Repeat() | Branch():
                scope = self._run(name, operation)
            case Final(runner) | Stacked(runner) | Chosen(runner):
                scope = self.scopes[runner]
            case _:
                scope = max(map(self.scopes.get, outer), key=lambda s: len([*self.around(s)]), default=None)
        for body, tensor in inner:
            self._require_visible([tensor], body)
        self._require_visible(outer.difference(tensor for _, tensor in inner), scope)
        self.scopes[name] = scope
        if isinstance(operation, Control):
            self.operations[name] = operation

    def _run(self, name: Ref, operation: Repeat | Branch) -> Scope:
        bodies = bodies_of(operation)
        for body in bodies:
            require(self._parent(body) == self._parent(bodies[0]), "its bodies lie in different places")
            require(self.runners.setdefault(body, name) == name, f"the body {body} is run twice")
        if isinstance(operation, Repeat):
            state = [old for old, _ in operation.carried]
            own = all(isinstance(self.operations.get(old), Carried) and self.scopes[old] == bodies[0] for old in state)
            require(own and len(set(state)) == len(state), "it must list carried tensors of its own body, each once")
            require(operation.count or operation.condition, "it needs a count or a condition")
            require(operation.condition in (None, *state), "its condition must be one of its carried tensors")
        else:
            require(bodies[0] != bodies[1], "it needs two bodies")
        return self.parents[bodies[0]]

    def _require_visible(self, tensors: Iterable[Ref], scope: Scope) -> None:
        visible = set(self.around(scope))
        for tensor in tensors:
            require(self.scopes.get(tensor) in visible, f"it needs {tensor}, which exists only within another body")
