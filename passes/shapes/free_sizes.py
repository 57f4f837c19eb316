"""The graph's arithmetic on sizes, where some of them are free.

A model may need two free sizes to be equal, as a mask's `total` and the keys' `past + length` are. Inference then
writes one in terms of the other, and starts again. What it cannot solve so becomes a requirement that each call checks.

A size that is no formula of those is decided as the program runs, and is from then on a free size like them. An
equation is always solved for the size that is decided last, so that measuring it checks the equation.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.indexing.index import Index
from ocannlc.formats.ir.indexing.symbolic import (
    Atom,
    Count,
    Floor,
    Formula,
    Symbol,
    Undecided,
    atoms_of,
    content,
    formula,
    is_free,
    largest,
    smallest,
    sole_atom,
    surely,
    symbols_of,
    terms_of,
    value_at,
    with_atoms,
)
from ocannlc.formats.ir.program import Requirement
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.sizes import apply_function
from ocannlc.passes.shapes.computed import Computed, at_typical_sizes, computed, is_natural, ratio_of
from ocannlc.passes.shapes.size_classes import TYPICAL_LENGTH

_BIAS = 1 << 30
# These say something of their operands, and so need them as sizes.
_STRUCTURAL = ("same", "broadcast", "exactdiv", "windows")
_SAMPLED_SIZES = 128


class Refined(Exception):
    """Something was learned about the free sizes, so inference must start again."""


@frozen
class Measured:
    """A size that the program decides, and the value that it is measured from, perhaps on entering a body."""

    name: str
    size: Count
    value: Computed | Count
    body: Ref | None
    tensor: Ref
    origin: str


def _truth(size: Count) -> Count:
    """1 where the size is above 0, and otherwise 0."""
    return smallest(largest(size, 0), 1)


def _is_truth(size: Count) -> bool:
    return surely(0, size) and surely(size, 1)


def _replaced(size: Count, values: Mapping[Atom, Count]) -> Count:
    return with_atoms(size, lambda atom: values.get(atom, formula(atom)))


def _rounding_step(symbol: Symbol, size: Count) -> int | None:
    """If the size is the symbol rounded to a multiple of a step, that step. They are equal only at such multiples."""
    step = content(size)
    if step and isinstance(quotient := sole_atom(size // step), Floor) and quotient.by == step:
        shift = quotient.of - formula(symbol)
        return step if not is_free(shift) and 0 <= shift < step else None
    return None


def _solutions(zero: Count) -> Iterator[tuple[Atom, Count]]:
    """Each atom that an equation can be solved for, with its value. Those that cannot be negative come first."""
    found: list[tuple[Atom, Count]] = []
    for monomial, scale in terms_of(zero):
        if len(monomial) == 1 and abs(scale) == 1:
            atom, value = monomial[0], formula(monomial[0]) - zero * scale
            if isinstance(atom, Symbol) and (step := _rounding_step(atom, value)):
                yield atom, step * (formula(atom) // step)
            elif atom not in atoms_of(value):
                found.insert(0, (atom, value))
    yield from sorted(found, key=lambda pair: (not surely(0, pair[1]), isinstance(pair[0], Symbol)))


def _last_decided(*sizes: Count) -> int:
    return max((symbol.decided for symbol in symbols_of(*sizes)), default=0)


def _solutions_for_last(zero: Count) -> Iterator[tuple[Atom, Count]]:
    last = _last_decided(zero)
    yield from (pair for pair in _solutions(zero) if _last_decided(formula(pair[0])) == last)
    for (atom, *others), scale in (term for term in terms_of(zero) if term[0]):
        is_last = isinstance(atom, Symbol) and last and atom.decided == last and not others
        if is_last and atom not in atoms_of(rest := scale * formula(atom) - zero):
            yield atom, rest // scale


class FreeSizes:
    """What is known of a variant's named sizes. `tensor` is the one that is being inferred, and `origin` its place."""

    def __init__(self, bindings: Mapping[str, Count], varying: Iterable[tuple[Ref, int]] = ()) -> None:
        self.bindings, self.tensor, self.origin = dict(bindings), Ref(""), "the model"
        self._named = frozenset(bindings)
        # The axes of carried tensors whose sizes change.
        self.varying = set(varying)
        # Quotients that are known to equal something else, and what a call must satisfy.
        self._known: dict[Atom, Count] = {}
        self._requirements: dict[tuple[Count, Count, bool], str] = {}
        # The ranges of the named sizes that were solved for.
        self._ranges: list[Requirement] = []
        self.start_round()

    def start_round(self) -> None:
        """Each round of inference finds the decided sizes again, in the same order."""
        self._numbers: dict[str, int] = {}
        self.measured: dict[object, Measured] = {}
        # The tensors that decide a size of their own, and for each size's twin in a branch, that size.
        self.deciding: set[Ref] = set()
        self.twins: dict[str, Count] = {}

    @property
    def decided_so_far(self) -> int:
        return len(self._numbers)

    def _forget_after(self, number: int) -> None:
        """What was learned of later sizes is in terms that are about to change."""
        kept = self._named.union(name for name, own in self._numbers.items() if own <= number)
        self.bindings = {name: size for name, size in self.bindings.items() if name in kept}
        self._keep_conditions_before(number + 1)

    def _keep_conditions_before(self, number: int) -> None:
        self._known = {atom: size for atom, size in self._known.items() if _last_decided(formula(atom)) < number}
        self._requirements = {key: at for key, at in self._requirements.items() if _last_decided(*key[:2]) < number}

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        found = (*self._ranges, *(Requirement(*relation, origin) for relation, origin in self._requirements.items()))
        return tuple(need for need in found if need.is_equation or not surely(need.left, need.right))

    def size_named(self, name: str) -> Count:
        return _replaced(self.bindings[name], self._known)

    def _substitute(self, symbol: Symbol, value: Count) -> Refined:
        self._forget_after(symbol.decided)
        values = {symbol.name: value}
        self.bindings = {name: value_at(size, values) for name, size in self.bindings.items()}
        self._ranges = [
            replace(r, left=value_at(r.left, values), right=value_at(r.right, values)) for r in self._ranges
        ]
        # The next round finds these again, in the new terms.
        self._keep_conditions_before(symbol.decided)
        return Refined()

    def _narrow(self, gap: Count) -> None:
        """If one symbol decides whether the gap is negative, its range shrinks to where it is not."""
        if len(symbols := symbols_of(gap)) > 1:
            return
        symbol = symbols[0]
        values = range(symbol.least, symbol.most + 1)

        def holds(value: int) -> bool:
            return value_at(gap, {symbol.name: value}) >= 0

        if holds(symbol.least) != holds(symbol.most):
            edge = bisect_left(values, True, key=lambda value: holds(value) == holds(symbol.most))
            kept, dropped = (values[edge:], values[:edge]) if holds(symbol.most) else (values[:edge], values[edge:])
            if any(map(holds, dropped[:_SAMPLED_SIZES])):
                return  # It comes and goes, as a remainder does.
            narrowed = replace(
                symbol, least=kept[0], most=kept[-1], typical=min(max(symbol.typical, kept[0]), kept[-1])
            )
            raise self._substitute(symbol, formula(narrowed))

    def require_at_most(self, low: Count, high: Count) -> None:
        if surely(high + 1, low):
            raise ShapeError(f"{low} must be at most {high}")
        if not surely(low, high):
            self._narrow(high - low)
            self._requirements.setdefault((low, high, False), self.origin)

    def require_equal(self, first: Count, second: Count) -> None:
        """Returns only if they are already the same formula."""
        if first == second:
            return
        if surely(first + 1, second) or surely(second + 1, first):
            raise ShapeError(f"sizes {first} and {second} must be equal")
        zero = (first - second) // content(first - second)
        for gap in (zero, -zero):
            if surely(gap, 0) and not any(isinstance(atom, Floor) for atom in atoms_of(gap)):
                self._narrow(gap)
        for atom, value in _solutions_for_last(zero):
            if isinstance(atom, Symbol):
                if not is_free(value) and not atom.least <= value <= atom.most:
                    raise ShapeError(f"the size {atom.name} must be {value}, which is not in its range {atom.range}")
                if not atom.decided:
                    place = f"the size {atom.name}"
                    self._ranges.append(Requirement(atom.least, formula(atom), False, place))
                    self._ranges += [Requirement(formula(atom), atom.most, False, place)] if atom.is_bounded else []
                raise self._substitute(atom, value)
            self._forget_after(_last_decided(zero))
            self._known = {old: _replaced(size, {atom: value}) for old, size in self._known.items()} | {atom: value}
            # If the inputs had a symbol only within this quotient, no call gives it any more.
            given = symbols_of(*map(self.size_named, self.bindings))
            if isinstance(atom, Floor) and isinstance(symbol := sole_atom(atom.of), Symbol) and symbol not in given:
                raise self._substitute(symbol, value * atom.by)
            self._requirements[formula(atom), value, True] = self.origin
            raise Refined
        raise Undecided(f"{first} to equal {second}", first, second)

    def require_same_cells(self, first: Count, second: Count) -> None:
        """A reshape's two counts need not be one formula, so what cannot be solved is left to each call."""
        try:
            self.require_equal(first, second)
        except Undecided:
            self._requirements.setdefault((first, second, True), self.origin)

    def require_broadcast(self, first: Count, second: Count) -> Count:
        """A free size does not broadcast, unless it can only be 0 or 1."""
        for size, other in ((first, second), (second, first)):
            if size == 1 or size == other:
                return other
        for size in (first, second):
            if is_free(size) and surely(size, 1):
                self.require_equal(size, 1)
        self.require_equal(first, second)
        return first

    def whole(self, value: Any, *, signed: bool = False) -> Any:
        """The value, which is to size a tensor or, if it is `signed`, to index one. What is no formula is measured."""
        if not isinstance(value, Computed):
            return value
        # Free sizes are never negative.
        bias = _BIAS if signed and not is_natural(value) else 0
        value = computed("add", value, bias) if bias else value
        if value not in self.measured:
            usual = at_typical_sizes(value)
            number = sum(each.tensor == self.tensor for each in self.measured.values())
            name = f"{self.tensor}#{number}"
            size = self._decided(Symbol(name, typical=(bias or TYPICAL_LENGTH) if usual is None else usual))
            self.measured[value] = Measured(name, size, value, None, self.tensor, self.origin)
        return self.measured[value].size - bias

    def _decided(self, symbol: Symbol) -> Count:
        number = self._numbers.setdefault(symbol.name, len(self._numbers) + 1)
        usual = min(max(int(symbol.typical), symbol.least), symbol.most)
        self.bindings.setdefault(symbol.name, formula(replace(symbol, typical=usual, decided=number)))
        return self.size_named(symbol.name)

    def decided_by(self, tensor: Ref, axis: int, usual: int = TYPICAL_LENGTH) -> Count:
        """The size of an axis of a tensor that passes into or out of a body."""
        self.deciding.add(tensor)
        return self._decided(Symbol(f"{tensor}#axis{axis}", typical=usual))

    def inner(self, value: Any, body: Ref) -> Any:
        """The value within a branch. Each free size has a twin there, so what the body needs of it stays there."""
        if isinstance(value, Computed):
            return replace(value, operands=tuple(self.inner(operand, body) for operand in value.operands))
        if not isinstance(value, Formula):
            return value
        for symbol in symbols_of(value):
            if (symbol, body) not in self.measured:
                self.twins[name := f"{symbol.name}@{body}"] = formula(symbol)
                size = self._decided(replace(symbol, name=name))
                self.measured[symbol, body] = Measured(name, size, formula(symbol), body, self.tensor, self.origin)
        return value_at(value, {symbol.name: self.measured[symbol, body].size for symbol in symbols_of(value)})

    def outer(self, size: Count, body: Ref) -> Count:
        return value_at(size, {name: twin for name, twin in self.twins.items() if name.endswith(f"@{body}")})

    def let_vary(self, state: Ref, axis: int) -> Refined:
        self.varying.add((state, axis))
        self._forget_after(0)
        return Refined()

    def calculate(self, function: str, operands: list[Any]) -> Any:
        """One of `CALCULATIONS`. An operand may be a number, an index, a formula or `Computed`."""
        if function == "where" and isinstance(operands[0], int):
            return operands[1] if operands[0] else operands[2]
        if not any(isinstance(operand, Formula | Computed) for operand in operands):
            return apply_function(function, operands)
        if any(isinstance(operand, Index) for operand in operands):
            is_divisor = [False, function in ("floordiv", "mod"), False]
            return apply_function(
                function, [self.whole(x, signed=not by) for x, by in zip(operands, is_divisor, strict=False)]
            )
        if function == "broadcast" and [isinstance(operand, Computed) for operand in operands].count(True) == 1:
            # A size that data gives may be 1, and then stands for the other.
            given, other = operands if isinstance(operands[0], Computed) else reversed(operands)
            operands = [other, computed("where", computed("eq", given, 1), other, given)]
        if function in _STRUCTURAL and any(isinstance(operand, Computed) for operand in operands):
            return self.calculate(function, list(map(self.whole, operands)))
        result = None
        if all(isinstance(operand, Formula | int) for operand in operands):
            result = self._of_whole_numbers(function, *operands)
        elif function in ("i32", "i64") and (ratio := ratio_of(operands[0])) and (ratio[1] == 1 or surely(0, ratio[0])):
            result = ratio[0] // ratio[1]
        if isinstance(result, Formula) and self._known:
            return _replaced(result, self._known)
        return computed(function, *operands) if result is None else result

    def _of_whole_numbers(self, function: str, *operands: Count) -> Count | None:
        match function, operands:
            case "add" | "sub" | "mul" | "neg" | "abs", _:
                return apply_function(function, list(operands))  # type: ignore[no-any-return]
            case "i32" | "i64", (size,):
                return size
            case "max", (a, b):
                return largest(a, b)
            case "min", (a, b):
                return smallest(a, b)
            case "floordiv" | "mod" | "div" | "rem", (a, b):
                if is_free(b) and a != a // b * b:
                    self.require_at_most(1, b)
                if b == 0 or (function in ("div", "rem") and not (surely(0, a) and surely(0, b))):
                    return None
                return a // b if function in ("floordiv", "div") else a % b
            case "lt", (a, b):
                return _truth(b - a)
            case "le", (a, b):
                return _truth(b - a + 1)
            case "ne", (a, b):
                return _truth(abs(a - b))
            case "bool", (size,):
                return _truth(abs(size))
            case "eq", (a, b):
                return 1 - _truth(abs(a - b))
            case "and" | "or" | "xor", (a, b) if _is_truth(a) and _is_truth(b):
                return {"and": smallest(a, b), "or": largest(a, b), "xor": abs(a - b)}[function]
            case "where", (condition, chosen, otherwise):
                if condition == 1 - _truth(abs(otherwise)):
                    # ONNX's `Reshape` takes a 0 to mean another size. The two agree unless that one is above 0.
                    self.require_at_most(_truth(chosen), otherwise)
                    return otherwise
                return otherwise + condition * (chosen - otherwise)
            case "same", (a, b):
                self.require_equal(a, b)
                return a
            case "broadcast", (a, b):
                return self.require_broadcast(a, b)
            case "exactdiv", (cells, by) if by != 0:
                self.require_same_cells(cells, cells // by * by)
                return cells // by
            case "windows", (count,):
                self.require_at_most(1, count)
                return count
        return None
