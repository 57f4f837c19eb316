"""The text form of an object. It describes the code and does not hold it, so it cannot be read back."""

import ast
from collections.abc import Iterator, Sequence
from typing import NoReturn

from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.program import AnyEntry
from ocannlc.formats.ir.text.program import show_entry, show_weight
from ocannlc.formats.ir.text.syntax import PLAIN


def show(program: Object) -> Iterator[str]:
    yield PLAIN.show(program.target, keywords=True)
    yield PLAIN.show(program.search, keywords=True)
    yield f"sizes(code_bytes={sum(map(len, program.code))}, weight_bytes={program.weight_bytes})"
    yield from map(show_weight, program.source.weights)
    entries: Sequence[AnyEntry] = program.source.entries[: len(program.plans)]
    for entry, plan in zip(entries, program.plans, strict=True):
        lines = [PLAIN.show(plan, keywords=True, omit=("kernels", "checks", "kept"))]
        lines += [PLAIN.show(kernel, keywords=True) for kernel in plan.kernels]
        yield from show_entry(entry, lines)


def read(statements: list[ast.stmt]) -> NoReturn:
    raise FormatError("the text of an object has no code in it; write the object with `codegen -o FILE`")
