"""`report`: bench rows and training logs as one HTML page, which has no script and fetches nothing."""

from collections.abc import Iterable
from importlib.resources import files
from xml.etree.ElementTree import tostring

from ocannlc import __version__
from ocannlc.bench.report.benchmarks import benchmark_sections
from ocannlc.bench.report.losses import training_section
from ocannlc.bench.report.markup import tag
from ocannlc.formats.errors import FormatError, counted
from ocannlc.formats.results.bench_rows import Row, read_row
from ocannlc.formats.results.json_lines import read_records
from ocannlc.formats.results.training_log import Curves, read_curves

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _sorted_out(sources: Iterable[tuple[bytes, str]]) -> tuple[list[Row], dict[str, Curves]]:
    rows: list[Row] = []
    runs: dict[str, Curves] = {}
    for data, source in sources:
        if not (records := list(read_records(data, source))):
            raise FormatError(f"{source} holds no bench row and no line of a training log")
        rows += [read_row(record) for record in records if not record.has("step")]
        found = read_curves(record for record in records if record.has("step"))
        runs |= {f"{source}, run {n}" if len(found) > 1 else source: run for n, run in enumerate(found, 1)}
    return rows, runs


def page(sources: Iterable[tuple[bytes, str]], title: str) -> str:
    """Each source is a file's bytes and its name."""
    rows, runs = _sorted_out(sources)
    style = tag("style")
    style.text = files(__name__).joinpath("style.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    )
    counts = [counted(len(items), noun) for items, noun in ((rows, "bench row"), (runs, "training run")) if items]
    header = tag("header", tag("h1", title), tag("p", f"{' and '.join(counts)}. Made by ocannlc {__version__}."))
    main = tag("main", *(benchmark_sections(rows) if rows else ()), *([training_section(runs)] if runs else ()))
    html = tag("html", head, tag("body", header, main), lang="en")
    return f"<!DOCTYPE html>\n{tostring(html, encoding='unicode', method='html')}\n"
