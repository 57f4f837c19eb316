"""Tables in plain text."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """A name cannot break a line, or send a terminal its control codes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def columns(lines: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """`alignments` has `<` or `>` for each column."""
    cells = [list(map(printable, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (zip(line, alignments, widths, strict=True) for line in cells)
    return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in line).rstrip() for line in padded]


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
