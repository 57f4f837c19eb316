"""Rows and comparisons as plain text."""

from collections.abc import Sequence

from ocannlc.formats.results.bench_rows import KernelRow, Row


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


KERNEL_HEADINGS = (
    "kernel",
    "ms",
    "share",
    "GFLOP/s",
    "bytes",
    "floor ms",
    "over floor",
    "bound",
    "tasks",
    "instructions",
)
KERNEL_ALIGNMENTS = "<>>>>>><><"


def kernel_cells(kernel: KernelRow, total_ms: float) -> list[str]:
    return [
        kernel.name,
        f"{kernel.ms:.4f}",
        f"{kernel.ms / total_ms:.1%}" if total_ms else "-",
        f"{kernel.gflops:.1f}" if kernel.gflops else "-",
        size_text(kernel.bytes) if kernel.bytes else "-",
        f"{kernel.floor_ms:.4f}" if kernel.floor_ms else "-",
        f"{kernel.ms / kernel.floor_ms:.2f}x" if kernel.floor_ms else "-",
        kernel.bound or "-",
        str(kernel.tasks),
        kernel.instructions,
    ]


def check_text(row: Row) -> str:
    bounds = {"rtol": row.rtol, "atol": row.atol, "rms": row.rms_tolerance}
    within = ", ".join(f"{name} {bound:.3g}" for name, bound in bounds.items() if bound is not None)
    return f"checked against the {row.checked_against} result{row.precision and f' as {row.precision}'}: {within}"


def build_text(row: Row) -> str:
    made = "linked" if row.compiled_from == "object" else f"compiled ({row.compiled_from} to object)"
    searched = f", searched for {row.search_s:.3g} s" * bool(row.search_s)
    return f"schedule by {row.chosen_by}{searched}, {made} in {row.compile_s:.3g} s"


def row_table(row: Row) -> str:
    total, floor = row.kernels_ms, row.floor_ms
    lines = [
        f"{printable(row.name)}: {row.percentile(50):.4g} ms (p10 {row.percentile(10):.4g}, "
        f"p90 {row.percentile(90):.4g}, {len(row.samples_ms)} samples) on {printable(row.runs_on)}; "
        f"the machine was calm in {row.calm_rounds} of {len(row.waiting)} rounds",
        check_text(row),
        build_text(row),
        *([f"the kernels take {total / floor:.2f} times their floor of {floor:.4g} ms"] if floor else []),
        "",
        *columns([KERNEL_HEADINGS, *(kernel_cells(kernel, total) for kernel in row.kernels)], KERNEL_ALIGNMENTS),
    ]
    return "\n".join(lines) + "\n"
