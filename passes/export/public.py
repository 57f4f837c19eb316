"""What the user reads: the header and `main.c`, with the library's name for their prefix."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ocannlc.formats.ir.calls import symbols_for
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.program import STEP, TOTAL_STEPS, AnyEntry, TensorType, without_blocks
from ocannlc.passes.export.c_text import comment, distinct_words, string

LIBRARY = Path(__file__).parent / "library"
PREFIX = "model"
"""What the sources in `LIBRARY` have in place of the name."""


def _named(file: str, name: str) -> str:
    spellings = {PREFIX: name, PREFIX.upper(): name.upper()}
    pattern = rf"(?:\b|(?<=\blib))({'|'.join(spellings)})(?=[_.]\w)"
    return re.sub(pattern, lambda found: spellings[found[0]], (LIBRARY / file).read_text())


def functions() -> list[str]:
    """Without their prefix."""
    return re.findall(rf"\b{PREFIX}(_\w+)\(", (LIBRARY / f"{PREFIX}.h").read_text())


def _listing(entries: Sequence[AnyEntry]) -> Iterator[str]:
    for number, entry in enumerate(entries):
        yield f" * Entry {number}, {string(entry.name)}"
        yield from (comment(f" *   size {symbol} in {symbol.range}") for symbol in symbols_for(entry))
        for kind, ports in (("input ", entry.inputs), ("output", entry.outputs)):
            for position, port in enumerate(ports):
                yield comment(f" *   {kind} {position}: {string(port.name)} {TensorType(port.dtype, port.shape)}")


def _positions(item: str, count: str, lists: Sequence[Sequence[str]]) -> Iterator[str]:
    """A name gets a constant only if it has the same position wherever it occurs."""
    longest = max(lists, key=len)
    moved = {name for names in lists for name, other in zip(names, longest, strict=False) if name != other}
    yield "enum {"
    for position, (name, word) in enumerate(zip(longest, distinct_words(longest), strict=True)):
        if name not in moved:
            yield f"    {item}_{word} = {position}, /* {string(name)} */"
    yield from (f"    {count} = {len(longest)}", "};")


def _description(program: Object, prefix: str) -> Iterator[str]:
    every: Sequence[AnyEntry] = program.source.entries
    entries, weights = without_blocks(every), {weight.name for weight in program.source.weights}
    yield f"/* The code is for Linux on {program.cpu.architecture}, and create checks that the processor has:"
    yield f" * {string(' '.join(program.cpu.features))[1:-1]}"
    yield from (" *", *_listing(entries), " */")
    yield from _positions(f"{prefix}_ENTRY", f"{prefix}_ENTRIES", [[entry.name for entry in entries]])
    yield from _positions(f"{prefix}_INPUT", f"{prefix}_INPUTS", [[p.name for p in e.inputs] for e in entries])
    yield from _positions(f"{prefix}_OUTPUT", f"{prefix}_OUTPUTS", [[p.name for p in e.outputs] for e in entries])
    yield f"#define {prefix}_TRAINS {int(STEP in weights)}"
    yield f"#define {prefix}_NEEDS_TOTAL_STEPS {int(TOTAL_STEPS in weights)}"


def header(program: Object, name: str) -> bytes:
    description = "\n".join(_description(program, name.upper()))
    return _named(f"{PREFIX}.h", name).replace("/* THE PROGRAM */", description).encode()


def example(name: str) -> bytes:
    return _named("main.c", name).encode()
