"""A bench row as plain text."""

from ocannlc.formats.ir.origins import origin_text
from ocannlc.formats.results.bench_rows import KernelRow, Row
from ocannlc.show.tables import columns, printable, size_text

KERNEL_ALIGNMENTS = "<>>>>>><><"


def kernel_cells(kernel: KernelRow, total_ms: float) -> dict[str, str]:
    """A kernel's line in the table, by the headings of the columns."""
    return {
        "kernel": kernel.name,
        "ms": f"{kernel.ms:.4f}",
        "share": f"{kernel.ms / total_ms:.1%}" if total_ms else "-",
        "GFLOP/s": f"{kernel.gflops:.1f}" if kernel.gflops else "-",
        "bytes": size_text(kernel.bytes) if kernel.bytes else "-",
        "floor ms": f"{kernel.floor_ms:.4f}" if kernel.floor_ms else "-",
        "over floor": f"{kernel.ms / kernel.floor_ms:.2f}x" if kernel.floor_ms else "-",
        "bound": kernel.bound or "-",
        "tasks": str(kernel.tasks),
        "instructions": kernel.instructions,
    }


def kernel_details(kernel: KernelRow) -> list[str]:
    nests = (f"{ms:.4f} ms in {stage}" for stage, ms in kernel.nests_ms.items())
    return list(filter(None, [origin_text(kernel.origins, kernel.weights), *nests]))


def check_text(row: Row) -> str:
    bounds = {"rtol": row.rtol, "atol": row.atol, "rms": row.rms_tolerance}
    within = ", ".join(f"{name} {bound:.3g}" for name, bound in bounds.items() if bound is not None)
    return f"checked against the {row.checked_against} result{row.precision and f' as {row.precision}'}: {within}"


def build_text(row: Row) -> str:
    made = "linked" if row.compiled_from == "object" else f"compiled ({row.compiled_from} to object)"
    searched = f", searched for {row.search_s:.3g} s" if row.search_s else ""
    profile = f", with the profile {row.profile}" if row.profile else ""
    return f"schedule by {row.chosen_by}{searched}, {made} in {row.compile_s:.3g} s{profile}"


def _runs_on(row: Row) -> str:
    if "device" in row.machine:
        return f"the {row.backend} {row.machine['device_kind']} {row.machine['device']}"
    return f"{row.threads} threads"


def row_table(row: Row) -> str:
    total, floor = row.kernels_ms, row.floor_ms
    lines = [
        f"{row.name}: {row.percentile(50):.4g} ms (p10 {row.percentile(10):.4g}, p90 {row.percentile(90):.4g}, "
        f"{len(row.samples_ms)} samples) on {_runs_on(row)}, for {row.inputs_text}",
        check_text(row),
        build_text(row),
    ]
    if floor:
        lines.append(f"the kernels take {total / floor:.2f} times their floor of {floor:.4g} ms")
    if cells := [kernel_cells(kernel, total) for kernel in row.kernels]:
        headings, *aligned = columns([list(cells[0]), *(list(each.values()) for each in cells)], KERNEL_ALIGNMENTS)
        lines += ["", headings]
        for kernel, line in zip(row.kernels, aligned, strict=True):
            lines += [line, *(f"    {detail}" for detail in kernel_details(kernel))]
    return "".join(f"{printable(line)}\n" for line in lines)
