"""Index expressions: sums of axes, and of quotients and remainders by constants.

Every axis carries its extent, so expressions simplify by their ranges as they are built:
`(32*h + d) // 32` is `h` when `d` is below 32. Division rounds down, as in Python.
Extents, coefficients and divisors may be free sizes. An index is then simplified only as far as holds in every call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import gcd, prod
from typing import Any

from ocannlc.formats.frozen import interned, kept
from ocannlc.formats.ir.indexing.axes import AxisKind, AxisName
from ocannlc.formats.ir.indexing.symbolic import (
    Count,
    Formula,
    Positive,
    bracketed,
    content,
    divided,
    divides,
    is_free,
    is_plural,
    largest,
    smallest,
    sole_atom,
    surely,
    typical,
)
from ocannlc.formats.memo import remembered


@interned
class Axis:
    """A variable that runs over `range(extent)`."""

    name: AxisName
    extent: Count

    def __str__(self) -> str:
        return self.name


@interned
class Quotient:
    of: Index
    by: Count

    def __str__(self) -> str:
        return f"{self.of.operand()} // {bracketed(self.by)}"


@interned
class Remainder:
    of: Index
    by: Count

    def __str__(self) -> str:
        return f"{self.of.operand()} % {bracketed(self.by)}"


Atom = Axis | Quotient | Remainder
Terms = tuple[tuple[Atom, Count], ...]


@interned
class Index:
    """`offset` plus each atom times its coefficient."""

    terms: Terms = ()
    offset: Count = 0

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return _added(self, other)
        return Index(self.terms, self.offset + other) if other else self

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else _scaled(self, factor)

    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, by: int) -> Index:
        return self if by == 1 else _quotient(self, by)

    def __mod__(self, by: int) -> Index:
        return _remainder(self, by)

    def _divided(self, by: int) -> Index:
        whole, rest = self._split(by)
        if (period := rest._period(by)) is not None:
            return whole + period
        if digits := rest._digits(by):
            base, upper, _ = digits
            return whole + upper // (by // base)
        for atom, scale in rest.terms:
            others = rest - Index(((atom, scale),))
            if isinstance(atom, Quotient) and scale == 1:
                return whole + (others * atom.by + atom.of) // (atom.by * by)
            if isinstance(atom, Remainder) and scale == 1 and others == ZERO and divides(by, atom.by):
                return whole + atom.of // by % (atom.by // by)
        return whole + Index(((Quotient(rest, by), 1),))

    def _reduced(self, by: int) -> Index:
        _, rest = self._split(by)
        if (period := rest._period(by)) is not None:
            return rest - period * by
        if digits := rest._digits(by):
            base, upper, lower = digits
            return upper % (by // base) * base + lower
        match rest.terms:
            case ((Remainder(inner, modulus), 1),) if divides(by, modulus):
                return (inner + rest.offset) % by
        return Index(((Remainder(rest, by), 1),))

    def _split(self, by: int) -> tuple[Index, Index]:
        """`whole` and `rest` such that this is `by * whole + rest`."""
        whole = tuple((atom, scale // by) for atom, scale in self.terms if divides(by, scale))
        rest = tuple(term for term in self.terms if not divides(by, term[1]))
        periods, offset = divided(self.offset, by)
        return Index(whole, periods), Index(rest, offset)

    def _period(self, by: int) -> int | None:
        """The quotient by this number, if it is the same everywhere."""
        low, high = self.bounds()
        period = 0 if isinstance(by, Formula) else low // by
        return period if surely(period * by, low) and surely(high + 1, (period + 1) * by) else None

    def _digits(self, by: int) -> tuple[int, Index, Index] | None:
        """A factor `base` of `by`, with this as `base * upper + lower` and `lower` in `range(base)`."""
        base = by
        for _, scale in self.terms:
            base = _common_factor(base, scale)
            if base == 1:
                break
            upper, lower = self._split(base)
            if lower.is_within(base):
                return base, upper, lower
        return None

    def bounds(self) -> tuple[int, int]:
        """A least and a greatest value, which need not be attained."""
        return self._bounds

    @kept
    def _bounds(self) -> tuple[int, int]:
        low = high = self.offset
        for atom, scale in self.terms:
            least, most = _range_of(atom)
            if surely(0, scale):
                low, high = low + scale * least, high + scale * most
            elif surely(scale, 0):
                low, high = low + scale * most, high + scale * least
            else:
                low, high = low + smallest(scale * least, scale * most), high + largest(scale * least, scale * most)
        return low, high

    def is_within(self, extent: int) -> bool:
        return _is_within(self, extent)

    def atoms(self) -> Iterator[Atom]:
        for atom, _ in self.terms:
            yield atom
            if not isinstance(atom, Axis):
                yield from atom.of.atoms()

    def size(self) -> int:
        """The number of its atoms, nested ones included."""
        return sum([1 if isinstance(atom, Axis) else 1 + atom.of.size() for atom, _ in self.terms])

    def names(self) -> frozenset[AxisName]:
        return self._names

    @kept
    def _names(self) -> frozenset[AxisName]:
        return _names_of(self.terms)

    def is_linear(self) -> bool:
        return all(isinstance(atom, Axis) for atom, _ in self.terms)

    def stride(self, name: str) -> int | None:
        """How far one step of an axis moves this index, or None if that varies."""
        stride = 0
        for atom, scale in self.terms:
            if isinstance(atom, Axis):
                stride += scale if atom.name == name else 0
            elif name in atom.of.names():
                return None
        return stride

    def steps_along(self, name: AxisName, count: int) -> tuple[int, ...] | None:
        """How far each of an axis's first values moves this index, if no other axis has a part in that."""
        moving = Index(tuple(term for term in self.terms if name in Index((term,)).names()))
        return _steps(moving, name, count) if moving.names() <= {name} else None

    def sole_axis(self) -> Axis | None:
        if len(self.terms) != 1 or self.offset:
            return None
        atom, scale = self.terms[0]
        return atom if scale == 1 and isinstance(atom, Axis) else None

    def substitute(self, values: Mapping[AxisName, Index]) -> Index:
        return _substituted(self, *map(values.get, self._names)) if self.terms else self

    def _with_axes(self, *given: Index | None) -> Index:
        values: dict[AxisName, Any] = dict(zip(self._names, given, strict=True))
        parts = []
        for atom, scale in self.terms:
            if isinstance(atom, Axis):
                parts.append((values[atom.name] or Index(((atom, 1),)), scale))
            else:
                inner = atom.of.substitute(values)
                parts.append((inner // atom.by if isinstance(atom, Quotient) else inner % atom.by, scale))
        return parts[0][0] * parts[0][1] + self.offset if len(parts) == 1 else weighted_sum(parts, self.offset)

    def with_sizes(self, change: Callable[[Count], Count]) -> Index:
        """The index with each of its free sizes changed, and simplified again."""

        def changed(atom: Atom) -> Index:
            if isinstance(atom, Axis):
                return axis(atom.name, change(atom.extent))
            inner, by = atom.of.with_sizes(change), change(atom.by) or 1
            return inner // by if isinstance(atom, Quotient) else inner % by

        return weighted_sum(((changed(atom), change(scale)) for atom, scale in self.terms), change(self.offset))

    def operand(self) -> str:
        return str(self) if self.sole_axis() else f"({self})"

    def __str__(self) -> str:
        return self._text

    @kept
    def _text(self) -> str:
        text = ""
        for atom, scale in self.terms:
            bare = isinstance(atom, Axis) or scale == 1
            term = str(atom) if bare else f"({atom})"
            if isinstance(scale, Formula):
                text += f" + {bracketed(scale)}*{term}"
            else:
                text += (" - " if scale < 0 else " + ") + (term if abs(scale) == 1 else f"{abs(scale)}*{term}")
        if isinstance(self.offset, Formula):
            text += f" + {bracketed(self.offset)}"
        elif self.offset or not text:
            text += f" {'-' if self.offset < 0 else '+'} {abs(self.offset)}"
        return text[3:] if text[1] == "+" else "-" + text[3:]


ZERO = Index()

_quotient: Callable[[Index, int], Index] = remembered(Index._divided)
_remainder: Callable[[Index, int], Index] = remembered(Index._reduced)
_substituted: Callable[..., Index] = remembered(Index._with_axes)


@remembered
def _names_of(terms: Terms) -> frozenset[AxisName]:
    return frozenset().union(*[(atom.name,) if isinstance(atom, Axis) else atom.of.names() for atom, _ in terms])


@remembered
def _added(first: Index, second: Index) -> Index:
    return weighted_sum(((first, 1), (second, 1)))


@remembered
def _scaled(index: Index, factor: int) -> Index:
    return (
        Index(tuple([(atom, scale * factor) for atom, scale in index.terms]), index.offset * factor) if factor else ZERO
    )


@remembered
def _steps(index: Index, name: AxisName, count: int) -> tuple[int, ...] | None:
    values = [index.substitute({name: ZERO + value}) for value in range(count)]
    # Without any axis, a quotient of free sizes may still be a term.
    if any(value.terms or is_free(value.offset) for value in values):
        return None
    return tuple(value.offset - values[0].offset for value in values)


@remembered
def _is_within(index: Index, extent: int) -> bool:
    low, high = index.bounds()
    return surely(0, low) and surely(high + 1, extent)


def _common_factor(first: Count, second: Count) -> Count:
    if not is_free(first, second):
        return gcd(first, second)
    whole = (size for size in (first, second) if divides(size, first) and divides(size, second) and surely(0, size))
    return next(whole, gcd(content(first), content(second)))


def _range_of(atom: Atom) -> tuple[Count, Count]:
    """Its least and its greatest value. An index is computed only where none of its axes is empty."""
    if isinstance(atom, Axis):
        if isinstance(atom.extent, Formula) and isinstance(clamped := sole_atom(atom.extent), Positive):
            return 0, clamped.of - 1
        return 0, atom.extent - 1
    if not isinstance(atom.by, Formula):
        if isinstance(atom, Remainder):
            return 0, atom.by - 1
        low, high = atom.of.bounds()
        return low // atom.by, high // atom.by
    # Whole periods, as in a reshape. If they were empty, so would the index be.
    low, high = atom.of.bounds()
    is_periodic = surely(0, low) and divides(atom.by, high + 1)
    if isinstance(atom, Remainder):
        return 0, (atom.by if is_periodic else largest(atom.by, 1)) - 1
    return 0 if surely(0, low) else low // atom.by, (high + 1) // atom.by - 1 if is_periodic else high // atom.by


@remembered
def axis(name: str, extent: int) -> Index:
    return Index(((Axis(AxisName(name), extent), 1),)) if is_plural(extent) else ZERO


def axes(kind: AxisKind, extents: Sequence[int]) -> tuple[Index, ...]:
    """One axis for each extent, named by its position: `i0`, `i1` and so on."""
    return tuple(axis(kind.axis(position), extent) for position, extent in enumerate(extents))


def named(kind: AxisKind, values: Iterable[Index]) -> dict[AxisName, Index]:
    """The substitution that gives `i0`, `i1` and so on these values."""
    return {kind.axis(position): value for position, value in enumerate(values)}


def extents_of(kind: AxisKind, extents: Iterable[int]) -> dict[AxisName, int]:
    return {kind.axis(position): extent for position, extent in enumerate(extents)}


def names_in(indices: Iterable[Index]) -> set[AxisName]:
    found: set[AxisName] = set()
    for index in indices:
        found |= index._names
    return found


def weighted_sum(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    moving = []
    for index, weight in parts:
        if index.offset:
            offset += index.offset * weight
        if index.terms:
            moving.append((index.terms, weight))
    total = _sum_of_terms(*moving)
    return Index(total.terms, total.offset + offset) if offset else total


# The cells of an unrolled tile differ only in their offsets, so they all share one answer.
@remembered
def _sum_of_terms(*parts: tuple[Terms, Count]) -> Index:
    scales: dict[Atom, int] = {}
    for terms, weight in parts:
        for atom, scale in terms:
            scales[atom] = scales.get(atom, 0) + scale * weight
    ordered = [term for term in scales.items() if term[1]]
    if len(ordered) < 2:
        return Index(tuple(ordered))
    ordered.sort(key=lambda term: (-abs(typical(term[1])), str(term[0])))
    return total if (total := Index(tuple(ordered))).is_linear() else _rejoin(total)


# Division calls this and it divides, so without a cache the time is exponential in the depth of an index.
@remembered
def _rejoin(index: Index) -> Index:
    """Put digits back together: `c*(x // c) + x % c` is `x`."""
    for atom, scale in index.terms:
        if not isinstance(atom, Remainder):
            continue
        quotient, lower = atom.of // atom.by, Index(((atom, 1),))
        options = [(quotient, atom.of)] + [
            (Index(((other, 1),)), atom.of % (atom.by * other.by))
            for other, _ in index.terms
            if isinstance(other, Remainder) and other.of == quotient
        ]
        for upper, joined in options:
            if upper.terms and all(term in index.terms for term in (upper * (scale * atom.by)).terms):
                return weighted_sum(((index, 1), (upper, -scale * atom.by), (lower, -scale), (joined, scale)))
    return index


def strides(shape: Sequence[int]) -> list[int]:
    return [prod(shape[position + 1 :]) for position in range(len(shape))]


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position of a cell."""
    return weighted_sum(zip(index, strides(shape), strict=True))


def unflatten(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The cell at a row-major position. A position out of range gives a first subscript out of range."""
    digits = [position // stride for stride in strides(shape)]
    return (*digits[:1], *(digit % size for digit, size in zip(digits[1:], shape[1:], strict=True)))
