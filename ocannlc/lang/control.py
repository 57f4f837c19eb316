"""Loops and branches. Each function is called while the model is described, and what it computes becomes a body.

States, scanned tensors and results are *trees*: a tensor or a number, or tuples, lists and dicts of trees, or None.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.dtypes import DType
from ocannlc.lang.call_sites import call_site
from ocannlc.lang.calls import arange, dim, einsum, gather, stretch
from ocannlc.lang.tensor import (
    OPEN_BODY,
    Body,
    Operand,
    Tensor,
    as_operand,
    cast,
    convert,
    make,
    promote,
    require_visible,
)

__all__ = ["cond", "fori_loop", "scan", "while_loop"]

Tree = Any


def _mapped(change: Callable[[Operand], object], tree: Tree) -> Tree:
    if isinstance(tree, Mapping):
        return {key: _mapped(change, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(_mapped(change, item) for item in tree)
    return None if tree is None else change(as_operand(tree))


def _leaves(tree: Tree) -> list[Operand]:
    found: list[Operand] = []
    _mapped(found.append, tree)
    return found


def _filled(tree: Tree, leaves: Sequence[Operand]) -> Tree:
    remaining = iter(leaves)
    return _mapped(lambda _: next(remaining), tree)


def _leaves_like(tree: Tree, like: Tree, problem: str) -> list[Operand]:
    """The leaves of a tree, in the order of another's that must have the same structure."""
    if isinstance(like, Mapping) and isinstance(tree, Mapping) and tree.keys() == like.keys():
        return [leaf for key in like for leaf in _leaves_like(tree[key], like[key], problem)]
    if isinstance(like, tuple | list) and isinstance(tree, tuple | list) and len(tree) == len(like):
        return [leaf for pair in zip(tree, like, strict=True) for leaf in _leaves_like(*pair, problem)]
    if any(isinstance(each, Mapping | tuple | list) for each in (tree, like)) or (tree is None) != (like is None):
        first, second = (str(_mapped(lambda _: ..., each)).replace("Ellipsis", "tensor") for each in (like, tree))
        raise InputError(f"{problem}: {first:.100} and {second:.100}")
    return _leaves(tree)


def _control(operation: bodies.Control, dtype: DType, sources: Sequence[Tensor]) -> Tensor:
    """Unlike any other operation, it may read tensors of a body that has ended."""
    return replace(make(operation, dtype), sources=tuple(sources), body=OPEN_BODY.get())


def _new_body(call: str, *, is_branch: bool = False) -> Body:
    outer = OPEN_BODY.get()
    operation = bodies.Body(call_site().origin.place, outer.opening.ref if outer else None)
    body = Body(call, _control(operation, DType.I64, [outer.opening] if outer else []), outer, is_branch)
    body.opening = replace(body.opening, body=body)
    return body


@contextmanager
def _inside(body: Body) -> Iterator[Tensor]:
    token = OPEN_BODY.set(body)
    try:
        yield body.opening
    finally:
        OPEN_BODY.reset(token)


def _tensor(value: Operand) -> Tensor:
    tensor = value if isinstance(value, Tensor) else promote(value)[0]
    require_visible(tensor)
    return tensor


def _type_of(value: Operand) -> tuple[DType, bool]:
    """Its type, and whether that is only a default, as a number's is."""
    return _tensor(value).dtype, not isinstance(value, Tensor) or bool(value.unrounded)


def _shared_type(first: tuple[DType, bool], second: tuple[DType, bool], problem: str) -> DType:
    """A default type gives way to one that holds its values, as it does in arithmetic."""
    for (dtype, is_default), (other, _) in ((first, second), (second, first)):
        holds = other.is_float or (other.is_integer and not dtype.is_float)
        if dtype is other or (is_default and holds):
            return other
    raise InputError(f"{problem}: {first[0]} and {second[0]}; use oc.cast")


def _as_result(value: Operand, dtype: DType) -> Tensor:
    """A number takes the shape of what it stands for."""
    return convert(value, dtype) if isinstance(value, Tensor) else stretch(convert(value, dtype))


def _condition(value: Operand) -> Tensor:
    return cast(_tensor(as_operand(value)), DType.BOOL)


def _whole_number(value: Operand, what: str) -> Tensor:
    """An i64. The result of `oc.dim` is a float only by default."""
    is_whole = value.dtype.is_integer or value.unrounded if isinstance(value, Tensor) else isinstance(value, Integral)
    if not is_whole:
        raise InputError(f"{what} is a whole number, or an integer tensor; found {value!r:.60}")
    return _tensor(cast(value, DType.I64))


def _loop(
    call: str,
    step: Callable[[Tensor, Tree], tuple[Tree, Tree]],
    initial: Tree,
    count: Callable[[], Tensor | None],
    goes_on: Callable[[Tree], Operand] | None = None,
) -> tuple[Tree, Tree]:
    """The last state and the stacked rows. `step` takes the trip and the state, and gives the next state and a row."""
    given = _leaves(initial)
    types, problem = list(map(_type_of, given)), f"the function of {call} must keep the {{}} of its state"
    # If a number starts a state of another type, the function is called again with that type.
    while True:
        starts = [cast(stretch(convert(x, dtype)), dtype) for x, (dtype, _) in zip(given, types, strict=True)]
        starts += [_condition(goes_on(_filled(initial, starts)))] if goes_on else []
        with _inside(_new_body(call)) as trip:
            states = [_control(bodies.Carried(trip.ref, x.ref), x.dtype, [trip, x]) for x in starts]
            after, row = step(trip, _filled(initial, states))
            following = _leaves_like(after, initial, problem.format("structure"))
            pairs = zip(types, map(_type_of, following), strict=True)
            wanted = [_shared_type(old, new, problem.format("type")) for old, new in pairs]
            if wanted == [dtype for dtype, _ in types]:
                nexts, rows = list(map(_as_result, following, wanted)), list(map(_tensor, _leaves(row)))
                nexts += [_condition(goes_on(_filled(initial, nexts)))] if goes_on else []
                break
        # Only f32 may give way again, to f64.
        types = [
            (new, was_default and new in (old, DType.F32))
            for (old, was_default), new in zip(types, wanted, strict=True)
        ]
    trips, carried = count(), tuple((old.ref, new.ref) for old, new in zip(states, nexts, strict=True))
    repeat = bodies.Repeat(trip.ref, carried, None if trips is None else trips.ref, states[-1].ref if goes_on else None)
    loop = _control(repeat, DType.I64, [trip, *states, *nexts, *([] if trips is None else [trips])])
    finals = [_control(bodies.Final(loop.ref, state.ref), state.dtype, [loop, state]) for state in states]
    stacks = [_control(bodies.Stacked(loop.ref, x.ref), x.dtype, [loop, x]) for x in rows]
    return _filled(initial, finals), _filled(row, stacks)


def _length(xs: Sequence[Tensor]) -> Tensor:
    """The size of the first batch axis, which they must all share. Only sizes are used, so no sum is computed."""
    slot, other = "t,..b..|..i..->..o..", "t,..c..|..j..->..p.."
    first = einsum(f"{slot} => |->", xs[0])
    ties = [einsum(f"{slot}; {other} => |->", xs[0], x) for x in xs[1:]]
    return dim(replace(first, sources=(*first.sources, *ties)), "t")


def _reversed(stack: Tensor) -> Tensor:
    length = _length([stack])
    positions = einsum("|t => t|", cast(length, DType.I64) - 1 - arange(length))
    return gather("s,..b..|..i..->..o..; t|-> => t,..b..|..i..->..o..", stack, positions, along="s")


def scan(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]],
    initial: Tree,
    xs: Tree = None,
    length: Operand | None = None,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """Runs `state, y = step(state, x)` for each `x` along the first batch axis of `xs`, or else `length` times.

    Gives the last state, and the `y`s along a new first batch axis. With `reverse` it starts from the end, and each
    `y` is still in the place of its `x`.
    """
    scanned = list(map(_tensor, _leaves(xs)))
    if bool(scanned) == (length is not None):
        raise InputError("oc.scan takes either tensors to scan or a length")

    def trip_of(trip: Tensor, state: Tree) -> tuple[Tree, Tree]:
        rows = [_control(bodies.Scanned(trip.ref, x.ref, bool(reverse)), x.dtype, [trip, x]) for x in scanned]
        result = step(state, _filled(xs, rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(
                f"the function of oc.scan returns a pair, (state, y), where y may be None; found {result!r:.60}"
            )
        return result[0], result[1]

    def count() -> Tensor:
        return _whole_number(_length(scanned) if length is None else length, "the length of a scan")

    last, ys = _loop("oc.scan", trip_of, initial, count)
    return last, _mapped(lambda y: _reversed(_tensor(y)), ys) if reverse else ys


def fori_loop(lower: Operand, upper: Operand, body: Callable[[Tensor, Tree], Tree], initial: Tree) -> Tree:
    """Runs `state = body(i, state)` for each `i` in `range(lower, upper)`, and gives the last state."""
    first, end = (_whole_number(bound, "a bound of oc.fori_loop") for bound in (lower, upper))
    count = end - first if isinstance(lower, Tensor) or isinstance(upper, Tensor) else cast(upper - lower, DType.I64)
    return _loop("oc.fori_loop", lambda trip, state: (body(first + trip, state), None), initial, lambda: count)[0]


def while_loop(
    condition: Callable[[Tree], Operand],
    body: Callable[[Tree], Tree],
    initial: Tree,
    *,
    max_trips: Operand | None = None,
) -> Tree:
    """Runs `state = body(state)` while `condition(state)`, a tensor with no axes, is true. Gives the last state."""
    count = None if max_trips is None else _whole_number(max_trips, "max_trips")
    return _loop("oc.while_loop", lambda _, state: (body(state), None), initial, lambda: count, condition)[0]


def cond(condition: Operand, then: Callable[..., Tree], otherwise: Callable[..., Tree], *operands: Tree) -> Tree:
    """`then(*operands)` if the condition, a tensor with no axes, is true, and else `otherwise(*operands)`.

    Only the side that is taken is computed.
    """
    if not isinstance(condition := as_operand(condition), Tensor):
        return (then if condition else otherwise)(*operands)
    holds, problem = _condition(condition), "the two functions of oc.cond must give the same {}"
    with _inside(first_body := _new_body("oc.cond", is_branch=True)) as first:
        result = then(*operands)
        first_types = list(map(_type_of, _leaves(result)))
    with _inside(_new_body("oc.cond", is_branch=True)) as second:
        others = _leaves_like(otherwise(*operands), result, problem.format("structure"))
        pairs = zip(first_types, map(_type_of, others), strict=True)
        types = [_shared_type(one, other, problem.format("type")) for one, other in pairs]
        seconds = list(map(_as_result, others, types))
    with _inside(first_body):
        firsts = list(map(_as_result, _leaves(result), types))
    branch = _control(bodies.Branch(holds.ref, first.ref, second.ref), DType.BOOL, [holds, first, second])
    sides = zip(firsts, seconds, strict=True)
    return _filled(
        result, [_control(bodies.Chosen(branch.ref, a.ref, b.ref), a.dtype, [branch, a, b]) for a, b in sides]
    )
