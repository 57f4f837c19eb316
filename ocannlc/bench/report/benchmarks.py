"""The page's sections for bench rows: a summary, and for each benchmark its history, roofline and kernels."""

import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from ocannlc.bench.compare.rows import changed_settings
from ocannlc.bench.compare.verdicts import DEFAULT_THRESHOLD, row_change
from ocannlc.bench.report.markup import Line, folded, table, tag
from ocannlc.bench.report.plots import Plot, Scale, legend
from ocannlc.bench.tables import KERNEL_ALIGNMENTS, build_text, check_text, kernel_cells, kernel_details
from ocannlc.formats.errors import counted
from ocannlc.formats.results.bench_rows import KernelRow, Row

_KERNELS_SHOWN = 12


def _continues(earlier: Row, later: Row) -> bool:
    """Whether they are runs of one command, as far as their optional fields tell."""
    return earlier.source in ("", later.source) and not changed_settings(earlier, later)


def _histories(rows: Sequence[Row]) -> list[list[Row]]:
    """Only runs of one command share a history. It is in the order of time, or else of the files."""
    found: dict[object, list[list[Row]]] = {}
    for row in sorted(rows, key=lambda row: row.time):
        candidates = found.setdefault((row.benchmark, row.machine_name, row.precision), [])
        if history := next((history for history in candidates if _continues(history[-1], row)), None):
            history.append(row)
        else:
            candidates.append([row])
    return [history for histories in found.values() for history in histories]


def _clipped(text: str) -> Element:
    return tag("span", text, class_="clipped", title=text)


def _latest_change(history: Sequence[Row]) -> Line:
    if len(history) < 2:
        return {"change": "-", "verdict": "-"}
    change = row_change(history[-2], history[-1], DEFAULT_THRESHOLD)
    verdict = tag("span", change.verdict, class_=f"verdict {change.verdict}", title=change.note or change.verdict)
    return {"change": f"{change.ratio - 1:+.1%}", "verdict": verdict}


def _summary_line(number: int, history: Sequence[Row]) -> Line:
    row = history[-1]
    return {
        "benchmark": tag("a", row.title, href=f"#benchmark-{number}"),
        "inputs": _clipped(row.inputs_text),
        "median ms": f"{row.percentile(50):.4g}",
        "p10 to p90": f"{row.percentile(10):.4g} to {row.percentile(90):.4g}",
        **_latest_change(history),
        "over floor": f"{row.kernels_ms / row.floor_ms:.2f}x" if row.floor_ms else "-",
        "schedule": row.chosen_by,
        "threads": str(row.threads or "-"),
        "processor": str(row.machine.get("device", row.machine.get("cpu", "-"))),
        "rows": str(len(history)),
    }


def _history_plot(history: Sequence[Row]) -> Element:
    lows, medians, highs = ([(n, row.percentile(p)) for n, row in enumerate(history, 1)] for p in (10, 50, 90))
    plot = Plot(
        Scale.linear("row", 0.5, len(history) + 0.5, counts=True),
        Scale.linear("ms for a call", 0, max(ms for _, ms in highs)),
        f"History of {counted(len(history), 'row')}, from {medians[0][1]:.4g} ms to {medians[-1][1]:.4g} ms",
    )
    plot.band(lows, highs, "first")
    if len(history) == 1:
        plot.line([*lows, *highs], "first", "p10 to p90")
    plot.line(medians, "first", "median")
    for number, (row, point) in enumerate(zip(history, medians, strict=True)):
        is_new = not number or row.program_sha256 != history[number - 1].program_sha256
        tip = ", ".join(filter(None, (f"{point[1]:.4g} ms", row.label, row.time)))
        plot.dot(point, 4 if is_new else 2.5, "first" if is_new else "first hollow", tip)
    return plot.figure("History.", "Medians, in a band from p10 to p90. A filled dot is a program that has changed.")


def _history_line(number: int, row: Row) -> Line:
    return {
        "row": str(number),
        "time": row.time or "-",
        "label": row.label or "-",
        "program": row.program_sha256[:12],
        "schedule": row.chosen_by,
        **{f"{name} ms": f"{row.percentile(share):.4g}" for name, share in (("p10", 10), ("median", 50), ("p90", 90))},
        "compile s": "-" if row.compiled_from == "object" else f"{row.compile_s:.3g}",
        "search s": f"{row.search_s:.3g}",
    }


def _roofline(row: Row) -> Element:
    placed = [(kernel, kernel.flops / kernel.bytes) for kernel in row.kernels if kernel.flops and kernel.bytes]
    peak = row.peaks.get("compute")
    if not (placed and peak):
        lack = "No kernel has a product" if peak else "This row has no peaks"
        return tag("p", f"{lack}, so there is no roofline.", class_="aside")
    peaks = sorted(row.peaks.items(), key=lambda item: -item[1])
    roofs = {name: bandwidth for name, bandwidth in peaks if name != "compute" and bandwidth}
    ridges, speeds = [peak / bandwidth for bandwidth in roofs.values()], [kernel.gflops for kernel, _ in placed]
    intensities = [*ridges, *(intensity for _, intensity in placed)]
    x = Scale.log("flops for each byte", min(intensities) / 2, max(intensities) * 1.2)
    y = Scale.log("GFLOP/s", min(*speeds, peak / 20), max(*speeds, peak))
    best = f"the fastest reaches {max(speeds):.3g} of {peak:.3g} GFLOP/s"
    plot, keys = Plot(x, y, f"Roofline of {counted(len(placed), 'kernel')}: {best}"), []
    for number, ((name, bandwidth), ridge) in enumerate(zip(roofs.items(), ridges, strict=True)):
        keys.append((f"roof dashes-{len(roofs) - 1 - number}", f"{name} {bandwidth:.0f} GB/s"))
        start = max(x.low, y.low / bandwidth)
        plot.line([(start, start * bandwidth), (ridge, peak)], *keys[-1])
    plot.line([(min(ridges, default=x.low), peak), (x.high, peak)], "roof", f"{peak:.0f} GFLOP/s")
    for kernel, intensity in sorted(placed, key=lambda item: -item[0].ms):
        tip = f"{kernel.name}: {kernel.gflops:.3g} GFLOP/s, {kernel.ms:.3g} ms"
        plot.dot((intensity, kernel.gflops), 2.5 + 9 * math.sqrt(kernel.ms / row.kernels_ms), "first faint", tip)
    about = f"Kernels with products, sized by their time, under a peak of {peak:.0f} GFLOP/s."
    return plot.figure("Roofline.", about, legend(keys))


def _bar(kernel: KernelRow, longest_ms: float) -> Element:
    spans = {"time": kernel.ms, "floor": min(kernel.floor_ms, kernel.ms)}
    parts = (tag("rect", width=f"{ms / longest_ms:.1%}", height="100%", class_=name) for name, ms in spans.items())
    return tag("svg", *parts, class_="bar", aria_hidden="true")


def _kernel_line(kernel: KernelRow, total_ms: float, longest_ms: float) -> Line:
    cells = kernel_cells(kernel, total_ms)
    name = tag("div", cells.pop("kernel"), *(tag("div", text, class_="detail") for text in kernel_details(kernel)))
    return {"kernel": name, "time": _bar(kernel, longest_ms), **cells, "instructions": _clipped(kernel.instructions)}


def _kernel_tables(row: Row) -> Iterator[Element]:
    kernels, total = sorted(row.kernels, key=lambda kernel: -kernel.ms), row.kernels_ms
    if not total:
        return
    lines = [_kernel_line(kernel, total, kernels[0].ms) for kernel in kernels]
    alignments = f"<{KERNEL_ALIGNMENTS}"
    caption = "Kernels of the latest row, from the slowest. The solid part of a bar is the floor"
    yield table(caption, alignments, lines[:_KERNELS_SHOWN])
    if rest := lines[_KERNELS_SHOWN:]:
        share = sum(kernel.ms for kernel in kernels[_KERNELS_SHOWN:]) / total
        summary = f"{counted(len(rest), 'more kernel')}, with {share:.0%} of the time"
        yield folded(summary, table("The other kernels", alignments, rest))


def _folded_tables(history: Sequence[Row]) -> Iterator[Element]:
    lines = [_history_line(number, row) for number, row in enumerate(history, 1)]
    yield folded("History as a table", table("Every row, from the oldest", "<<<<<>>>>>", lines))
    if lines := [{"key": key, "value": str(value)} for key, value in history[-1].settings.items()]:
        yield folded("Settings", table("The settings of the latest row", "<<", lines))


def benchmark_sections(rows: Sequence[Row]) -> Iterator[Element]:
    histories = dict(enumerate(_histories(rows), 1))
    caption = "The latest row of each benchmark, and its change from the row before, as compare judges it"
    summary = table(caption, "<<>>><><><>", [_summary_line(*item) for item in histories.items()])
    yield tag("section", tag("h2", "Summary"), summary)
    for number, history in histories.items():
        row = history[-1]
        version = f"ocannlc {row.version}" if row.version else ""
        facts = filter(None, [row.source, row.inputs_text, check_text(row), build_text(row), row.machine_name, version])
        yield tag(
            "section",
            tag("h2", row.title, " ", tag("small", f"{row.percentile(50):.4g} ms")),
            tag("ul", *(tag("li", fact) for fact in facts), class_="facts"),
            tag("div", _history_plot(history), _roofline(row), class_="plots"),
            *_kernel_tables(row),
            *_folded_tables(history),
            id=f"benchmark-{number}",
        )
