"""Einsum specs, such as `...s|hd; ...t|hd => ...s|t->h`."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NoReturn

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.program import MAX_CELLS
from ocannlc.formats.ir.rows import KIND_NAMES

MAX_SPEC_LENGTH = 2000


@frozen
class Label:
    name: str


@frozen
class Fixed:
    position: int


@frozen
class Strided:
    """`stride*label + offset`, or with a kernel label a window: valid, or padded and centred."""

    label: str
    stride: int = 1
    offset: int = 0
    kernel: str | None = None
    dilation: int = 1
    padded: bool = False


@frozen
class Parts:
    """`p^q^r`: labels, and integers that only take up room."""

    parts: tuple[str | int, ...]


Entry = Label | Fixed | Strided | Parts


@frozen
class RowSpec:
    """The entries before and after the row variable. An omitted row is `implied`."""

    before: tuple[Entry, ...]
    variable: str | None = None
    after: tuple[Entry, ...] = ()
    implied: bool = False

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.before + self.after


@frozen
class Slot:
    rows: tuple[RowSpec, ...]
    text: str

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.entries]

    @property
    def labels(self) -> set[str]:
        return {label for entry in self.entries for label in labels_of(entry)}

    @property
    def variables(self) -> set[str]:
        return {row.variable for row in self.rows if row.variable}

    def spelled_out(self) -> str:
        """The slot with `...` written for each omitted row."""
        batch, bar, rest = self.text.rpartition("|")
        return f"{batch if bar else '...'}|{rest if '->' in rest else '...->' + rest}"


@frozen
class Spec:
    operands: tuple[Slot, ...]
    result: Slot
    labels: frozenset[str]
    variables: frozenset[str]
    # The labels and the row variables together, and those of them that the result lacks.
    names: frozenset[str]
    reduced: tuple[str, ...]

    def free_labels(self) -> set[str]:
        """The labels that only the result has, other than parts and kernels."""
        entries = self.result.entries
        free = {labels_of(entry)[0] for entry in entries if isinstance(entry, Label | Strided)}
        parts = {part for entry in entries if isinstance(entry, Parts) for part in entry.parts}
        kernels = {entry.kernel for entry in entries if isinstance(entry, Strided)}
        return free.difference(parts, kernels, *(slot.labels for slot in self.operands))

    def only_moves(self) -> bool:
        """Whether every cell of the result is at most one cell of a single operand."""
        kept = {entry.name for entry in self.result.entries if isinstance(entry, Label)}
        return len(self.operands) == 1 and kept | self.result.variables == self.names


def labels_of(entry: Entry) -> list[str]:
    match entry:
        case Label(name):
            return [name]
        case Strided(label=label, kernel=kernel):
            return [label] if kernel is None else [label, kernel]
        case Parts(parts):
            return [part for part in parts if isinstance(part, str)]
        case Fixed():
            return []


def live_parts(entry: Parts, slots: list[Slot]) -> list[str]:
    """The labels of a `^` axis that also occur on another axis of these slots."""
    others = [other for slot in slots for other in slot.entries if other is not entry]
    return [label for label in labels_of(entry) if any(label in labels_of(other) for other in others)]


def ellipsis(kind: int) -> str:
    """The reserved variable that `...` means in a row of this kind."""
    return f"...{KIND_NAMES[kind]}"


_PUNCTUATION = r"\.\.\.|\.\.\s*[A-Za-z]\w*\s*\.\.|=>|->|<\s*\+|=\s*\+|[;|,*+^_]"
_WORD_TOKEN = re.compile(rf"{_PUNCTUATION}|[A-Za-z]\w*|\d+|\S", re.ASCII)
_CHARACTER_TOKEN = re.compile(rf"{_PUNCTUATION}|\S", re.ASCII)
_ROW_ENDS = ("|", "->", ";", "=>", "")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.word_mode = any(mark in text for mark in ",*+^")
        found = (_WORD_TOKEN if self.word_mode else _CHARACTER_TOKEN).finditer(text)
        self.tokens = [("".join(token[0].split()), token.start()) for token in found] + [("", len(text))]
        self.at = 0

    @property
    def next(self) -> str:
        return self.tokens[self.at][0]

    def fail(self, problem: str, back: int = 0) -> NoReturn:
        column = self.tokens[self.at - back][1]
        shown = re.sub(r"\s", " ", self.text)
        raise ShapeError(f"{problem}, at column {column + 1} of the spec\n  {shown}\n  {' ' * column}^")

    def expected(self, what: str) -> NoReturn:
        self.fail(f"expected {what}, found {repr(self.next) if self.next else 'the end'}")

    def take(self) -> str:
        self.at += 1
        return self.tokens[self.at - 1][0]

    def accept(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def at_number(self) -> bool:
        return self.next.isascii() and self.next.isdigit()

    def label(self) -> str:
        return self.take() if self.next.isascii() and self.next[:1].isalpha() else self.expected("a label")

    def number(self, positive: str = "") -> int:
        """`positive` says what the number is, if it may not be 0."""
        if int(self.next) > MAX_CELLS:
            self.fail("a number in a spec is at most 2^40")
        if positive and int(self.next) < 1:
            self.fail(f"{positive} must be at least 1")
        return int(self.take())

    def number_before(self, token: str) -> bool:
        return self.at_number() and self.tokens[self.at + 1][0] == token

    def prefix(self, operator: str, positive: str = "") -> int | None:
        """The number in `2*` or `1+`, if that comes next."""
        if not self.number_before(operator):
            return None
        value = self.number(positive)
        self.take()
        return value

    def part(self) -> str | int:
        return self.number("the size of a part") if self.at_number() else self.label()

    def entry(self, in_result: bool) -> Entry:
        if self.next == "_":
            if in_result:
                self.fail("`_` is always reduced, so it cannot be in the result")
            self.take()
            return Label(f"_{self.at}")
        if self.next and self.tokens[self.at + 1][0] == "^":
            parts = [self.part()]
            while self.accept("^"):
                parts.append(self.part())
                if isinstance(parts[-1], str) and parts[-1] in parts[:-1]:
                    self.fail(f"label {parts[-1]} repeats within one `^` axis", back=1)
            return Parts(tuple(parts))
        stride = self.prefix("*", "a stride")
        if stride is None and self.at_number():
            return Fixed(self.number())
        label = self.label()
        if self.next in ("<+", "=+"):
            return self.window(label, stride or 1, in_result)
        if self.accept("+"):
            if stride is None or not self.at_number():
                self.fail("write `<+` for a valid window, `=+` for a padded one, or `s*o+c`", back=1)
            if int(self.next) >= stride:
                self.fail(f"the offset {self.next} must be below the stride {stride}")
            return Strided(label, stride, int(self.take()))
        return Label(label) if stride is None else Strided(label, stride)

    def window(self, label: str, stride: int, in_result: bool) -> Strided:
        padded = self.take() == "=+"
        if padded and in_result:
            self.fail("a padded window cannot be in the result", back=1)
        if not padded and self.number_before("+"):
            self.fail("a valid window takes no offset")
        offset, dilation = self.prefix("+") or 0, self.prefix("*", "a dilation") or 1
        return Strided(label, stride, offset, self.label(), dilation, padded)

    def row(self, in_result: bool) -> RowSpec:
        """A row whose variable is `...` has the variable "", until `slot` knows the row's kind."""
        before: list[Entry] = []
        after: list[Entry] = []
        variable = None
        while self.next not in _ROW_ENDS:
            if self.next.startswith(".."):
                if variable is not None:
                    self.fail("a row has at most one row variable")
                variable = self.take().strip(".")
            else:
                (before if variable is None else after).append(self.entry(in_result))
                if self.word_mode and self.next not in (",", *_ROW_ENDS) and not self.next.startswith(".."):
                    self.expected("a comma")
            self.accept(",")
        return RowSpec(tuple(before), variable, tuple(after))

    def slot(self, in_result: bool) -> Slot:
        start, rows = self.tokens[self.at][1], [self.row(in_result)]
        for separator in ("|", "->"):
            if self.accept(separator):
                rows.append(self.row(in_result))
            else:
                rows.insert(-1, RowSpec((), "", implied=True))
        named = (replace(row, variable=ellipsis(kind)) if row.variable == "" else row for kind, row in enumerate(rows))
        return Slot(tuple(named), self.text[start : self.tokens[self.at][1]].strip())

    def spec(self) -> Spec:
        operands = [self.slot(in_result=False)]
        while self.accept(";"):
            operands.append(self.slot(in_result=False))
        if not self.accept("=>"):
            self.expected("`;` or `=>`, as in `ij; jk => ik`" if "->" in self.text else "`;` or `=>`")
        result = self.slot(in_result=True)
        if self.next:
            self.expected("the end")
        labels = frozenset(result.labels.union(*(slot.labels for slot in operands)))
        variables = frozenset(result.variables.union(*(slot.variables for slot in operands)))
        if both := labels & variables:
            raise ShapeError(f"{min(both)} is both a label and a row variable in the spec {self.text!r}")
        reduced = sorted((labels | variables) - result.labels - result.variables)
        return Spec(tuple(operands), result, labels, variables, labels | variables, tuple(reduced))


@lru_cache(maxsize=1024)
def parse_spec(text: str) -> Spec:
    if len(text) > MAX_SPEC_LENGTH:
        raise ShapeError(f"a spec has at most {MAX_SPEC_LENGTH} characters, and this one has {len(text)}")
    return _Parser(text).spec()


def check_spec(text: str, operands: int, *, concat: bool) -> Spec:
    """Parse a spec and apply the rules that need no shapes."""
    spec = parse_spec(text)
    if len(spec.operands) != operands:
        raise ShapeError(f"the spec {text!r} has {len(spec.operands)} operand slots for {operands} operands")
    nests = [[slot, spec.result] for slot in spec.operands] if concat else [[*spec.operands, spec.result]]
    for slots in nests:
        for entry in (entry for slot in slots for entry in slot.entries if isinstance(entry, Parts)):
            if len(live := live_parts(entry, slots)) != 1:
                hint = "; oc.concat joins several operands" if len(live) > 1 and not concat else ""
                raise ShapeError(
                    f"in the spec {text!r}, exactly one part of {'^'.join(map(str, entry.parts))} must also "
                    f"occur on another axis, but {' and '.join(live) + ' do' if live else 'none does'}{hint}"
                )
    return spec
