"""Rows files and training logs as people save them, and as they damage them."""

import json
import random

import pytest

from ocannlc.bench.compare.gate import comparison_line, comparison_table
from ocannlc.bench.compare.rows import compare_rows
from ocannlc.bench.report import page
from ocannlc.formats.errors import Error, FormatError
from ocannlc.formats.results.bench_rows import read_rows, row_line
from tests.bench.support import synthetic

ROWS = [
    synthetic(0, samples=16, name="café", settings={"seed": 0}),
    synthetic(1, samples=16, name="two\u2028lines"),
]
TEXT = "".join(map(row_line, ROWS))
RECORDS = [json.loads(line) for line in TEXT.splitlines()]
LOG = [{"step": step, "loss": 1 / (1 + step), "lr": 0.1, "eval": {"loss": 0.5, "accuracy": 1}} for step in range(3)]


def lines(records, **style):
    return "".join(json.dumps(record, **style) + "\n" for record in records)


SAVED = {
    "BOM and CRLF": lambda records: lines(records).replace("\n", "\r\n").encode("utf-8-sig"),
    "joined files": lambda records: b"".join(lines([record]).encode("utf-8-sig") for record in records),
    "no newlines": lambda records: lines(records).replace("\n", "").encode(),
    "gaps": lambda records: lines(records).replace("\n", " \t\n\n").encode(),
    "jq": lambda records: lines(records, indent=2, sort_keys=True, ensure_ascii=False).encode(),
    "jq -s": lambda records: json.dumps(records, indent=2).encode(),
    "own fields": lambda records: lines([record | {"commit": {"id": 1}} for record in records]).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_they_are_saved(way):
    assert read_rows(SAVED[way](RECORDS), "rows") == ROWS
    assert page([(SAVED[way](RECORDS + LOG), "file")], "") == page([(lines(RECORDS + LOG).encode(), "file")], "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "rows holds no rows"),
        (TEXT[:-50], "line 2: the record is cut short"),
        (TEXT[:200] + "\n" + TEXT, "line 1: the record is cut short"),
        (TEXT + "<<<<<<< HEAD\n", "line 3: the record is cut short or is not JSON"),
        (TEXT + "\udcff", "rows is not UTF-8 text"),
        (TEXT.replace('"format_version": 1', '"format_version": 2'), "upgrade ocannlc"),
        (TEXT.replace('"checked": true', '"checked": false'), "was not checked"),
        (TEXT.replace('"samples_ms": [', '"samples_ms": [NaN, '), "an item of samples_ms is NaN"),
        (TEXT.replace('"samples_ms": [', '"samples_ms": [0, '), "each must be above 0"),
        (TEXT.replace('"ms": 5.99', '"ms": "5,99"'), 'line 1, in an item of kernels: ms is "5,99"'),
        (TEXT.replace('"fixture_sha256"', '"fixture"'), "fixture_sha256 is missing"),
        (lines(LOG), "this is not a row"),
        ("[" * 100_000, "line 1"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_damage_is_named(text, message):
    with pytest.raises(FormatError) as refusal:
        read_rows(text.encode(errors="surrogateescape"), "rows")
    assert message in str(refusal.value)


def places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_no_value_in_any_field_is_a_crash():
    odd = [None, True, 0, -1, 1e-320, 1e-12, 1e12, 1e30, 1e308, -1e308, 10**400, "", "\ud800", [], [1], {}, {"a": 0}]
    draw, outcomes = random.Random(0), set()
    for _ in range(200):
        records = json.loads(json.dumps(draw.choice([RECORDS[:1], RECORDS[:1], LOG])))
        holder, key = draw.choice(list(places(records[0])))
        holder[key] = draw.choice(odd)
        try:
            assert "nan" not in page([(TEXT.encode() + lines(records).encode(), "rows")], "")
            found = compare_rows(ROWS, read_rows(lines(records).encode(), "rows"), 0.05, ())
            assert comparison_table(found) and comparison_line(found[0])
            outcomes.add("read")
        except Error:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
