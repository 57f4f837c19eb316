"""Free sizes: numbers that each call decides, and arithmetic on them.

A `Formula` is a polynomial with whole coefficients, such as `12*batch*length + 1`. Its atoms are symbols, quotients
and positive parts. Python's arithmetic builds one in a canonical form, and gives a plain int whenever it can. So code
that only adds, multiplies and divides sizes serves fixed and free ones alike. The rest must say what it means:

    a == b            whether they are the same formula. So a free size is never equal to 1, nor to 0.
    a < b             the answer, if it is the same in every call. Otherwise it raises `Undecided`.
    surely(a, b)      whether `a <= b` in every call, for decisions that must be right
    typical(a)        its value at typical sizes, for decisions that only affect speed
"""

from __future__ import annotations

import keyword
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import gcd, prod
from typing import TYPE_CHECKING, Any, NoReturn

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.frozen import interned, kept
from ocannlc.formats.memo import remembered

LARGEST_SIZE = (1 << 31) - 1
_LONG_FORMULA, _MOST_TRIED = 8, 10
ANY_SIZE = range(LARGEST_SIZE + 1)

Dims = Mapping[str, Sequence[int | range]]
"""What `--dim` says of named sizes: for each variant a number, or the range within which it is free."""

# An identifier that text cannot take for an axis or a function.
_PLAIN_NAME = re.compile(r"(?![a-z]\d+$|max$)[A-Za-z]\w*", re.ASCII)


def dim_options(names: Iterable[str]) -> str:
    """The options that would bind these named sizes, quoted for a shell."""
    return " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in names)


class Undecided(UnsupportedError):
    def __init__(self, question: str, *sizes: Count) -> None:
        options = dim_options(symbol.name for symbol in symbols_of(*sizes) if not symbol.decided)
        remedy = f"; fix the size with {options}" if options else ", and only data decides that"
        super().__init__(f"this needs {question} when it compiles{remedy}")


@interned
class Symbol:
    """A named size, which lies from `least` to `most`. Schedules are tuned for its `typical` value.

    The inputs' shapes give it, unless it is `decided` as the program runs. Such sizes are numbered from 1, in order.
    """

    name: str
    least: int = 0
    most: int = LARGEST_SIZE
    typical: int = 1
    decided: int = 0

    def __str__(self) -> str:
        is_plain = _PLAIN_NAME.fullmatch(self.name) and not keyword.iskeyword(self.name)
        return self.name if is_plain else ascii(self.name)

    @property
    def is_bounded(self) -> bool:
        return self.most < LARGEST_SIZE

    @property
    def range(self) -> str:
        return f"{self.least}..{self.most if self.is_bounded else ''}"


@interned
class Floor:
    """`of // by`. A divisor below 1 counts as 1, so that empty tensors divide nothing by zero."""

    of: Count
    by: Count

    def __str__(self) -> str:
        return f"({bracketed(self.of)} // {bracketed(self.by)})"


@interned
class Positive:
    """`max(of, 0)`."""

    of: Count

    def __str__(self) -> str:
        return f"max({self.of}, 0)"


Atom = Symbol | Floor | Positive
Monomial = tuple[Atom, ...]

if TYPE_CHECKING:
    # Most code cannot tell a formula from an int, so the type checker is told that it is one.
    _Number = int
else:
    _Number = object


@interned
class Formula(_Number):
    """Each monomial with its coefficient, the highest first. At least one monomial has an atom."""

    terms: tuple[tuple[Monomial, int], ...]

    @kept
    def _text(self) -> str:
        text = ""
        for monomial, scale in self.terms:
            factors = [*([str(abs(scale))] if abs(scale) != 1 or not monomial else []), *map(str, monomial)]
            text += (" - " if scale < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    @kept
    def typical(self) -> int:
        return value_at(self, {symbol.name: symbol.typical for symbol in self.symbols})

    @kept
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(atom for atom in atoms_of(self) if isinstance(atom, Symbol))

    def __repr__(self) -> str:
        return self._text

    def __add__(self, other: Any) -> Any:
        return _added(self, other) if isinstance(other, _SIZES) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        return _product(self, other) if isinstance(other, _SIZES) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Count:
        return largest(self, -self)

    def __floordiv__(self, by: Count) -> Count:
        return _quotient(self, by)

    def __rfloordiv__(self, of: Count) -> Count:
        return _quotient(of, self)

    def __mod__(self, by: Count) -> Any:
        return self - self // by * by

    def __rmod__(self, of: Count) -> Any:
        return of - of // self * self

    def __divmod__(self, by: Count) -> tuple[Count, Count]:
        return self // by, self % by

    def __rdivmod__(self, of: Count) -> tuple[Count, Count]:
        return of // self, of % self

    def __le__(self, other: Count) -> bool:
        return _decided(self, other)

    def __lt__(self, other: Count) -> bool:
        return _decided(self + 1, other)

    def __ge__(self, other: Count) -> bool:
        return _decided(other, self)

    def __gt__(self, other: Count) -> bool:
        return _decided(other + 1, self)

    def __index__(self) -> NoReturn:
        raise Undecided(f"the value of {self}", self)


if TYPE_CHECKING:
    Count = int
else:
    Count = int | Formula
"""A size, fixed or free."""

_SIZES = int, Formula


def bracketed(size: Count) -> str:
    """Its text as an operand."""
    return str(size) if sole_atom(size) or (isinstance(size, int) and size >= 0) else f"({size})"


def shown(size: Count) -> int | str:
    """A size as users see it: a number, a name or an expression."""
    return atom.name if isinstance(atom := sole_atom(size), Symbol) else str(size) if is_free(size) else size


def formula(atom: Atom) -> Count:
    return atom.least if isinstance(atom, Symbol) and atom.least == atom.most else Formula((((atom,), 1),))


def terms_of(size: Count) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Formula) else (((), size),) if size else ()


def constant_of(size: Count) -> int:
    """Its term that has no atom."""
    return dict(size.terms).get((), 0) if isinstance(size, Formula) else size


def sole_atom(size: Count) -> Atom | None:
    match terms_of(size):
        case (((atom,), 1),):
            return atom
    return None


def atoms_of(size: Count) -> Iterator[Atom]:
    """Its atoms, each before those within it."""
    for atom in (atom for monomial, _ in terms_of(size) for atom in monomial):
        yield atom
        if not isinstance(atom, Symbol):
            yield from atoms_of(atom.of)
        if isinstance(atom, Floor):
            yield from atoms_of(atom.by)


def symbols_of(*sizes: Count) -> list[Symbol]:
    found = {symbol for size in sizes if isinstance(size, Formula) for symbol in size.symbols}
    return sorted(found, key=lambda symbol: symbol.name)


def is_free(*sizes: Count) -> bool:
    return Formula in map(type, sizes)


def is_plural(extent: Count) -> bool:
    """Whether an axis of this extent needs a loop, because it may have several cells."""
    return isinstance(extent, Formula) or extent > 1


def typical(size: Count) -> int:
    return size.typical if isinstance(size, Formula) else size


def content(size: Count) -> int:
    """The greatest common divisor of its coefficients."""
    return gcd(*(scale for _, scale in terms_of(size)))


def with_atoms(size: Count, value_of: Callable[[Atom], Count]) -> Count:
    """The same polynomial, of other atoms."""
    return sum(scale * prod(map(value_of, monomial)) for monomial, scale in terms_of(size))


def value_at(size: Count, values: Mapping[str, Count]) -> Count:
    """The size with these values for its symbols. Those that have none stay."""

    def value_of(atom: Atom) -> Count:
        if isinstance(atom, Symbol):
            return values[atom.name] if atom.name in values else formula(atom)
        if isinstance(atom, Positive):
            return largest(value_at(atom.of, values), 0)
        by = value_at(atom.by, values)
        return value_at(atom.of, values) // (by if isinstance(by, Formula) else max(by, 1))

    return with_atoms(size, value_of) if isinstance(size, Formula) else size


@remembered
def at_shortest(size: Count) -> Count:
    """Its value in the smallest call that is not empty."""
    return value_at(size, {symbol.name: max(symbol.least, 1) for symbol in symbols_of(size)})


@remembered
def _order(monomial: Monomial) -> tuple[int, list[str]]:
    return -len(monomial), list(map(str, monomial))


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Count:
    scales: dict[Monomial, int] = {}
    for monomial, scale in terms:
        scales[monomial] = scales.get(monomial, 0) + scale
    kept = sorted((term for term in scales.items() if term[1]), key=lambda term: _order(term[0]))
    return Formula(tuple(kept)) if kept and kept[0][0] else scales.get((), 0)


@remembered
def _added(first: Count, second: Count) -> Count:
    return _sum([*terms_of(first), *terms_of(second)])


def is_canonical(size: Formula) -> bool:
    """Whether arithmetic could have built it. The prover and long division rely on that, so files are checked."""
    floors = (atom for atom in atoms_of(size) if isinstance(atom, Floor))
    return _product(size, 1) == size and all(is_free(floor.by) or floor.by > 0 for floor in floors)


@remembered
def _product(first: Count, second: Count) -> Count:
    pairs = ((one, other) for one in terms_of(first) for other in terms_of(second))
    return _sum((tuple(sorted(one[0] + other[0], key=str)), one[1] * other[1]) for one, other in pairs)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@remembered
def divided(size: Count, by: Count) -> tuple[Count, Count]:
    """`whole` and `rest` such that the size is `by * whole + rest`, by long division. No new atom arises."""
    if not is_free(size, by):
        return divmod(size, by)
    (leading, factor), whole, rest = terms_of(by)[0], 0, 0
    while size != 0:
        monomial, scale = terms_of(size)[0]
        atoms = _without(monomial, leading)
        if atoms is None or (scale % factor and monomial):
            size, rest = size - _sum([(monomial, scale)]), rest + _sum([(monomial, scale)])
        elif step := _sum([(atoms, scale // factor)]):
            size, whole = size - step * by, whole + step
        else:
            return whole, rest + size
    return whole, rest


def divides(by: Count, size: Count) -> bool:
    return divided(size, by)[1] == 0


@remembered
def _quotient(of: Count, by: Count) -> Count:
    if isinstance(by, Formula):
        return divided(of, by)[0] if divides(by, of) else formula(Floor(of, by))
    if by < 0:
        return _quotient(-of, -by)
    whole, rest = divided(of, by)
    if not isinstance(rest, Formula) or (surely(0, rest) and surely(rest, by - 1)):
        return whole
    if rest.terms[0][1] < 0:
        return whole - _quotient(by - 1 - rest, by)
    offset = constant_of(rest)
    if (common := gcd(content(rest - offset), by)) > 1:
        return whole + (divided(rest - offset, common)[0] + offset // common) // (by // common)
    if isinstance(inner := sole_atom(rest - offset), Floor) and not isinstance(inner.by, Formula):
        return whole + (inner.of + offset * inner.by) // (inner.by * by)
    return whole + formula(Floor(rest, by))


def largest(first: Count, second: Count) -> Count:
    if surely(first, second):
        return second
    if surely(second, first):
        return first
    if terms_of(excess := first - second)[0][1] < 0:
        return first + formula(Positive(-excess))
    return second + formula(Positive(excess))


def upper_bound(first: Count, second: Count) -> Count:
    """At least both. It takes the larger of each coefficient, since a `max` of long formulas slows later proofs."""
    excess = terms_of(second - first)
    if not all(_is_natural_atom(atom) for monomial, _ in excess for atom in monomial):
        return largest(first, second)
    if _is_plainly_natural(first - second):
        return first
    return second if _is_plainly_natural(second - first) else first + _sum(term for term in excess if term[1] > 0)


def _is_plainly_natural(size: Count) -> bool:
    """A proof that fails tries every atom both ways. This has only the negative terms, and a few most like them."""
    terms = terms_of(size)
    atoms = {term: set(atoms_of(Formula((term,)))) for term in terms}
    debts = [term for term in terms if term[1] < 0]

    def unlikeness(term: tuple[Monomial, int]) -> tuple[int, int]:
        return min(((len(atoms[debt] - atoms[term]), len(atoms[term])) for debt in debts), default=(0, 0))

    credits = sorted((term for term in terms if term[1] > 0), key=unlikeness)
    return len(debts) < _MOST_TRIED and surely(0, _sum([*debts, *credits][:_MOST_TRIED]))


def smallest(first: Count, second: Count) -> Count:
    return first + second - largest(first, second)


def surely(low: Count, high: Count) -> bool:
    """Whether `low <= high` can be proved for every call."""
    return _is_proved(low, high) if isinstance(low, Formula) or isinstance(high, Formula) else low <= high


@remembered
def _is_proved(low: Count, high: Count) -> bool:
    return _is_natural(gap) if isinstance(gap := high - low, Formula) else gap >= 0


def _decided(low: Count, high: Count) -> bool:
    if surely(low, high) or surely(high + 1, low):
        return surely(low, high)
    raise Undecided(f"to know whether {low} is at most {high}", low, high)


def _is_natural_atom(atom: Atom) -> bool:
    return not isinstance(atom, Floor) or surely(0, atom.of)


@remembered
def _is_natural(size: Formula) -> bool:
    """Puts a bound in the place of one atom at a time, from the outermost, until no coefficient is negative."""
    if all(scale > 0 and all(map(_is_natural_atom, monomial)) for monomial, scale in size.terms):
        return True
    if size.typical < 0:
        return False
    # Terms that only add, and that no other depends on, are most of an offset in an arena. They rarely help a proof.
    doubtful = [term for term in size.terms if term[1] < 0 or not all(map(_is_natural_atom, term[0]))]
    involved = frozenset(symbols_of(_sum(doubtful)))
    kept = [term for term in size.terms if involved.issuperset(symbols_of(Formula((term,))))]
    if len(kept) < len(size.terms) > _LONG_FORMULA and surely(0, _sum(kept)):
        return True
    outermost = {atom for monomial, _ in size.terms for atom in monomial}
    atom = max(outermost, key=lambda atom: (sum(1 for _ in atoms_of(Formula((((atom,), 1),)))), str(atom)))

    def given(value: Count) -> Count:
        return with_atoms(size, lambda other: value if other == atom else Formula((((other,), 1),)))

    # The size is `rest + slope * atom`. The slope may hold the atom again, and then keeps it.
    rest = given(0)
    slope = divided(size - rest, Formula((((atom,), 1),)))[0]
    rises = surely(0, slope)
    if isinstance(atom, Positive):
        either = (surely(0, rest + slope * value) for value in (0, atom.of))
        if not rises:
            return all(either)
        # It is at least any fraction of what is within it, such as the one that cancels that from the rest.
        share = -divided(rest, atom.of)[0] if is_free(atom.of) else 0
        return any(either) or (surely(1, share) and surely(share, slope) and surely(0, rest + share * atom.of))
    if isinstance(atom, Symbol):
        return surely(0, rest + slope * atom.least) and (rises or surely(0, rest + slope * atom.most))
    if rises and _is_natural_atom(atom) and surely(0, rest):
        return True
    if isinstance(atom.by, Formula) or not (rises or surely(slope, 0)):
        return False
    # Times the divisor, a quotient lies from `of - by + 1` to `of`. A whole number above -1 is at least 0.
    return surely(1 - atom.by, rest * atom.by + slope * (atom.of - atom.by + 1 if rises else atom.of))
