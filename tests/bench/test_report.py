"""The page that `report` writes."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from ocannlc.bench.report import page
from ocannlc.bench.report.plots import Scale
from ocannlc.formats.results.bench_rows import row_line
from tests.bench.support import saved, synthetic
from tests.support import ROOT, shell

MARKUP = """</title></svg><script>alert(1)</script><img src=x onerror="y"> & '"><!--"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.places_of_texts = [], "", {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "|"
        if self.tags and self.tags[-1][0] == "text":
            self.places_of_texts.setdefault(data, []).append(self.tags[-1][1])

    def plots(self):
        return [found["aria-label"] for _, found in self.tags if found.get("role") == "img"]

    def of_class(self, name):
        return [found for _, found in self.tags if name in found.get("class", "").split()]


def page_of(*rows, log=(), name="file", title="title"):
    text = "".join([*map(row_line, rows), *(json.dumps(line) + "\n" for line in log)])
    return Page(page([(text.encode(), name)], title))


def test_one_page_has_every_plot_and_needs_nothing_else():
    saved("rows.jsonl", synthetic(0), synthetic(1), synthetic(2, 1.3), synthetic(3, name="other"))
    shell(f"ocannlc report rows.jsonl {ROOT}/tests/formats/version1/step/run.jsonl -o page.html")
    found = Page(html := Path("page.html").read_text())
    starts = ["History of 3 rows", "Roofline of 3", "History of 1 row", "Roofline of 3", "loss: "]
    assert all(plot.startswith(start) for plot, start in zip(found.plots(), starts, strict=True))
    assert "|slower|" in found.text and "|k1_b|" in found.text and "goes from 1.335" in found.plots()[-1]
    links = {value for _, attributes in found.tags for key, value in attributes.items() if key in ("href", "src")}
    assert links == {f"#{attributes['id']}" for _, attributes in found.tags if "id" in attributes}
    assert any(tag.get("content", "").startswith("default-src 'none'") for _, tag in found.tags)
    assert not any(word in html for word in ("<script", "url(", "@import", "://"))
    assert "would overwrite" in shell("ocannlc report rows.jsonl -o rows.jsonl", 2).stderr
    assert "holds no bench row" in shell("ocannlc report -o page.html", 2).stderr
    assert Path("page.html").read_text() == html


def test_names_stay_text():
    def with_names(name):
        row = synthetic(0)
        kernels = tuple(
            replace(kernel, name=name, instructions=name, bound=name, origins=(name,), weights=(name,))
            for kernel in row.kernels
        )
        texts = ("name", "backend", "chosen_by", "label", "time", "precision", "checked_against", "compiled_from")
        texts += ("inputs", "source", "profile", "version")
        row = replace(row, **dict.fromkeys(texts, name), kernels=kernels, machine={"cpu": name, name: 1})
        row = replace(row, peaks={"compute": 9.0, name: 1.0}, program_sha256=name, fixture_sha256=name)
        return page_of(row, row, log=[{"step": 0, "loss": 1, "eval": {name: 1}}], name=name, title=name)

    plain, marked = with_names("plain"), with_names(MARKUP)
    assert [(tag, list(found)) for tag, found in marked.tags] == [(tag, list(found)) for tag, found in plain.tags]
    assert MARKUP in marked.text and MARKUP in marked.plots()[-1]


def test_a_history_is_in_the_order_of_time_and_of_one_machine_and_fixture():
    late, early = (synthetic(0, time=time, samples_ms=(ms,)) for time, ms in (("2031", 7.0), ("2030", 5.0)))
    strangers = [replace(late, machine={"cpu": "other"}), replace(late, fixture_sha256="e"), replace(late, threads=1)]
    strangers.append(replace(late, source="other.py"))
    late, early = (replace(row, source="net.py") for row in (late, early))
    plots = page_of(late, early, *strangers).plots()
    assert plots[0] == "History of 2 rows, from 5 ms to 7 ms" and len(plots) == 10


def test_the_roofline_places_a_kernel_by_its_flops_and_bytes():
    row = synthetic(0)
    # 10^7 flops in 10^6 bytes, at 10 GFLOP/s.
    kernel = replace(row.kernels[0], ms=1.0, gflops=10.0, bytes=10**6)
    found = page_of(replace(row, kernels=(kernel,)))
    (dot,), places = found.of_class("faint"), found.places_of_texts["10"][-2:]
    assert (dot["cx"], float(dot["cy"])) == (places[0]["x"], pytest.approx(float(places[1]["y"]) - 4))


def test_a_long_log_stays_small_and_keeps_its_spike_and_its_failure():
    log = [{"step": step, "loss": 9.0 if step == 7001 else 1.0} for step in range(10_000)]
    found = page_of(log=[*log, {"step": 10_000, "loss": None}, {"step": 0, "loss": 2.0}])
    (band,) = found.of_class("band")
    heights = [float(point.partition(",")[2]) for point in band["points"].split()]
    assert len(heights) < 500 and min(heights) == round(254 - 242 * Scale.linear("", 1, 9).share(9), 1)
    assert [len(line["points"].split()) for line in found.of_class("first") if "line" in line["class"]][-1] == 120
    assert "first at step 10,000" in found.text and "file, run 2" in found.text
