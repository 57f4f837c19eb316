"""What a program with free sizes asks of a call, and the same program at one call's sizes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar, cast

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.indexing.index import Index
from ocannlc.formats.ir.indexing.symbolic import (
    Count,
    Floor,
    Formula,
    Symbol,
    formula,
    is_free,
    surely,
    symbols_of,
    typical,
    value_at,
)
from ocannlc.formats.ir.program import AnyEntry, Port, Role, Shape, signature
from ocannlc.formats.ir.refs import field_names, parts, reader_of
from ocannlc.formats.memo import remembered

T = TypeVar("T")
Sizes = Mapping[str, int]
"""The value of each symbol, by its name."""

_FARTHEST_EXAMPLE = 1024


def symbols_in(record: object) -> list[Symbol]:
    """The symbols anywhere within it, by name."""
    return symbols_of(*_formulas_in([record]))


def _formulas_in(pending: list[Any]) -> set[Formula]:
    found: set[Formula] = set()
    while pending:
        if (kind := type(item := pending.pop())) is tuple:
            pending += item
        elif kind is Index:
            found |= _formulas_of_index(item)
        elif kind is Formula:
            found.add(item)
        elif read := reader_of(item.__class__):
            pending += read(item)
    return found


@remembered
def _formulas_of_index(index: Index) -> frozenset[Formula]:
    return frozenset(_formulas_in([index.terms, index.offset]))


def decided_in(record: object) -> list[Symbol]:
    """The symbols within it that the program decides as it runs."""
    return [symbol for symbol in symbols_in(record) if symbol.decided]


def symbols_for(entry: AnyEntry) -> list[Symbol]:
    """The free sizes of an entry, in the order in which its code is given them."""
    if entry.role is Role.BLOCK:
        return list(entry.sizes)  # type: ignore[attr-defined]
    return symbols_of(*(size for port in entry.inputs for size in port.shape))


def with_sizes(record: T, change: Callable[[Count], Count]) -> T:
    """Any record, with each of its formulas changed. Indices are simplified again."""
    change = cache(change)
    return cast(T, _changed(record, change, cache(partial(Index.with_sizes, change=change))))


def _changed(part: Any, of_size: Callable[[Count], Count], of_index: Callable[[Index], Index]) -> object:
    if isinstance(part, Formula):
        return of_size(part)
    if isinstance(part, Index):
        return of_index(part)
    if isinstance(part, tuple):
        return tuple([_changed(item, of_size, of_index) for item in part])
    kind: Any = type(part)
    if read := reader_of(kind):
        return kind(*[_changed(item, of_size, of_index) for item in read(part)])
    return part


def specialised(record: T, values: Mapping[str, Count]) -> T:
    """The record with these values for its symbols."""
    return with_sizes(record, lambda size: value_at(size, values)) if values else record


def at_typical_sizes(record: T) -> T:
    return with_sizes(record, typical)


def unproved_extents(entry: AnyEntry) -> list[Count]:
    """The entry's extents and divisors that its ranges alone do not keep from being negative."""
    sizes: list[Count] = []
    for part in parts(entry) if symbols_for(entry) else ():
        kind: type = type(part)
        for name in _extent_fields(kind):
            sizes += value if isinstance(value := getattr(part, name), tuple) else [value]
    return [size for size in dict.fromkeys(sizes) if not surely(0, size)]


@cache
def _extent_fields(kind: type) -> list[str]:
    names = () if kind is Floor else field_names(kind) or ()
    return [name for name in ("shape", "extents", "extent", "by") if name in names]


def sources_of(inputs: Sequence[Port]) -> dict[Symbol, tuple[int, int]]:
    """For each symbol, the input and the axis whose extent is its value."""
    axes = [(size, (number, axis)) for number, port in enumerate(inputs) for axis, size in enumerate(port.shape)]
    # A size that must be even has the extent `2*(n // 2)`, which is `n` in every call that is taken.
    alone = [(size, place) for size, place in axes if isinstance(size, Formula) and len(size.symbols) == 1]
    found: dict[Symbol, tuple[int, int]] = {}
    for size, place in sorted(alone, key=lambda pair: len(str(pair[0]))):
        found.setdefault(symbols_of(size)[0], place)
    return found


def shown_sizes(entry: AnyEntry, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The free sizes that some of its inputs show, by having these shapes."""
    ports = [port for port in entry.inputs if len(shapes.get(port.name, ())) == len(port.shape) > 0]
    return {symbol.name: shapes[ports[n].name][axis] for symbol, (n, axis) in sources_of(ports).items()}


def _problems(entry: AnyEntry, sizes: Sizes) -> Iterator[tuple[str, list[Symbol]]]:
    for symbol in symbols_for(entry):
        if not symbol.least <= sizes[symbol.name] <= symbol.most:
            yield f"the size {symbol.name} must lie in the range {symbol.range}", [symbol]
    for need in entry.requirements:
        left, right = value_at(need.left, sizes), value_at(need.right, sizes)
        if is_free(left, right):
            continue  # It is checked as the program runs.
        if left > right or (need.is_equation and left < right):
            relation = "equal" if need.is_equation else "be at most"
            problem = f"{need.origin} needs {need.left} to {relation} {need.right}, and they are {left} and {right}"
            yield problem, symbols_of(need.left, need.right)


def sizes_from(entry: AnyEntry, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The sizes of a call with inputs of these shapes, or else an error that says why the entry cannot take them."""
    for port in entry.inputs:
        given = shapes[port.name]
        fixed = ((size, found) for size, found in zip(port.shape, given, strict=False) if not isinstance(size, Formula))
        if len(given) != len(port.shape) or any(size != found for size, found in fixed):
            raise InputError(f"the input {port.name} has the shape {list(given)}, and must have {list(port.shape)}")
    sizes = shown_sizes(entry, shapes)

    def mismatch(problem: str, symbols: Sequence[Symbol]) -> InputError:
        sources = {symbol.name: (entry.inputs[n].name, axis) for symbol, (n, axis) in sources_of(entry.inputs).items()}
        found = ((symbol.name, *sources[symbol.name]) for symbol in symbols)
        where = (f"{name} is {sizes[name]} in axis {axis} of the input {port}" for name, port, axis in found)
        return InputError(f"{problem}: {', and '.join(where)}")

    for port in entry.inputs:
        for axis, (size, found) in enumerate(zip(port.shape, shapes[port.name], strict=True)):
            if value_at(size, sizes) != found:
                raise mismatch(f"axis {axis} of the input {port.name} is {found}, and must be {size}", symbols_of(size))
    for problem, symbols in _problems(entry, sizes):
        raise mismatch(problem, symbols)
    return sizes


def joined(variants: Sequence[AnyEntry]) -> AnyEntry | None:
    """If the variants only split up ranges, the first of them with inputs that span the whole ranges."""
    if len({signature(entry) for entry in variants}) != 1:
        return None
    ranges = {
        same[0].name: formula(replace(same[0], least=min(s.least for s in same), most=max(s.most for s in same)))
        for same in zip(*map(symbols_for, variants), strict=True)
    }
    return replace(variants[0], inputs=specialised(variants[0].inputs, ranges))  # type: ignore[type-var]


def refusal(variants: Sequence[AnyEntry], shapes: Mapping[str, Shape]) -> InputError:
    """Why none of the variants takes inputs of these shapes. Those that only split up a range count as one."""
    if whole := joined(variants):
        try:
            sizes_from(whole, shapes)
        except InputError as error:
            return error
    given = ", ".join(f"{name}: {list(shape)}" for name, shape in shapes.items())
    lines = [f"no variant takes {given}", *(f"{entry.name} takes {accepted(entry)}" for entry in variants)]
    return InputError("\n  ".join(lines))


def accepted(entry: AnyEntry) -> str:
    """The entry's inputs and the ranges of its free sizes, in words."""
    limited = (symbol for symbol in symbols_for(entry) if symbol.least or symbol.is_bounded)
    where = " and ".join(f"{symbol.name} in {symbol.range}" for symbol in limited)
    return signature(entry) + (f", with {where}" if where else "")


def example_sizes(entry: AnyEntry, given: Sizes | None = None) -> dict[str, int]:
    """Sizes that the entry takes: those that are given, and for the others values near their typical ones."""
    symbols = symbols_for(entry)
    extents = [(symbol, entry.inputs[n].shape[axis]) for symbol, (n, axis) in sources_of(entry.inputs).items()]
    for distance, batch in ((sign * n, b) for n in range(_FARTHEST_EXAMPLE) for sign in (-1, 1) for b in (1, 2)):
        # A size whose typical value is 1 is a batch, which only batch norm needs to be larger.
        near = {s.name: min(max(s.typical + distance if s.typical > 1 else batch, s.least), s.most) for s in symbols}
        sizes = near | {name: size for name, size in (given or {}).items() if name in near}
        if not any(_problems(entry, sizes)) and all(value_at(size, sizes) == sizes[s.name] for s, size in extents):
            return sizes
    raise InputError(f"no sizes were found that the program takes; give inputs for {', '.join(map(str, symbols))}")
