"""An entry's formulas, and what it demands of a call's shapes, as the records that `library/sizes.c` evaluates."""

from collections.abc import Sequence

from ocannlc.formats.ir.calls import decided_in, sources_of, symbols_for
from ocannlc.formats.ir.indexing.symbolic import Atom, Count, Floor, Positive, Symbol, is_free, terms_of
from ocannlc.formats.ir.program import AnyEntry, Port
from ocannlc.passes.export.c_text import array, record, string


class Formulas:
    """Writes the sizes of one entry. A symbol is its position among the entry's free sizes."""

    def __init__(self, entry: AnyEntry) -> None:
        self.entry = entry
        self.positions = {symbol.name: position for position, symbol in enumerate(symbols_for(entry))}

    def _operation(self, kind: str, operands: Sequence[str]) -> str:
        return record(kind, len(operands), array("struct formula", operands))

    def _atom(self, atom: Atom) -> str:
        match atom:
            case Symbol():
                return record("SIZE", self.positions[atom.name])
            case Floor():
                return self._operation("QUOTIENT", [self.of(atom.of), self.of(atom.by)])
            case Positive():
                return self._operation("POSITIVE", [self.of(atom.of)])

    def of(self, size: Count) -> str:
        if not is_free(size):
            return record("NUMBER", size if size.bit_length() < 64 else "OVERFLOWED")
        terms = ([self.of(scale), *map(self._atom, monomial)] for monomial, scale in terms_of(size))
        return self._operation("SUM", [self._operation("PRODUCT", factors) for factors in terms])

    def largest(self, sizes: Sequence[Count]) -> str:
        """Of those that are known before the call, and of 0."""
        return self._operation("LARGEST", [self.of(size) for size in (0, *sizes) if not decided_in(size)])

    def _with_text(self, size: Count) -> str:
        return record(record("DECIDED") if decided_in(size) else self.of(size), string(str(size)))

    def shapes(self, ports: Sequence[Port]) -> str:
        return array("struct extent const *", (array("struct extent", map(self._with_text, p.shape)) for p in ports))

    def demands(self) -> str:
        sources = sources_of(self.entry.inputs)
        sizes = [record(string(s.name), string(s.range), s.least, s.most, *sources[s]) for s in symbols_for(self.entry)]
        needs = [
            record(self._with_text(need.left), self._with_text(need.right), need.is_equation, string(need.origin))
            for need in self.entry.requirements
            # The code itself checks the others.
            if not decided_in(need)
        ]
        lists = array("struct size", sizes), array("struct requirement", needs), self.shapes(self.entry.inputs)
        return record(len(sizes), len(needs), *lists)
