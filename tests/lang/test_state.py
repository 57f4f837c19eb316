"""Writes at run-time positions, run-time limits, and the state that they make cheap."""

import io
import random

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.ir.text.document import show_text
from tests.passes.grad.test_gradients import assert_matches_differences
from tests.support import TARGETS, assert_close, both_ways, inputs_for, stages
from tests.support.schedules import drawn_schedule, edited


def at_every_stage(model, seed=0):
    """Its programs: each stage read back from text, the object, and an object with a random schedule."""
    choose = random.Random(seed)
    units, settings = stages(model, threads=1 + seed % 3, cpu_target=TARGETS[seed % len(TARGETS)])
    for unit in units:
        assert binary.header(read_unit(io.BytesIO(show_text(unit).encode()), "text")) == binary.header(unit)
    retiled = edited(drawn_schedule(units[-2], settings, seed), choose)
    objects = [driver.codegen(unit, settings) for unit in (units[-1], retiled)]
    return [driver.runnable(unit, settings) for unit in (*units[1:], *objects)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ("shd;thd=>hst", {"s": 1, "t": 70, "h": 3, "d": 40}),
        ("shd;thd=>sth", {"s": 19, "t": 37, "h": 2, "d": 8}),
        ("hst;thd=>shd", {"s": 1, "t": 70, "h": 3, "d": 40}),
        ("sth;thd=>shd", {"s": 19, "t": 37, "h": 2, "d": 24}),
        ("at;at=>a", {"a": 5, "t": 100}),
        ("ta=>a", {"a": 9, "t": 2500}),
        ("t;a=>ta", {"a": 9, "t": 20}),
        ("ta=>", {"a": 9, "t": 1}),
    ],
)
def test_what_lies_beyond_a_limit_takes_no_part(spec, sizes, seed):
    slots, draw = spec.partition("=>")[0].split(";"), np.random.default_rng(seed)
    operands = [oc.input(f"x{n}", ",".join(str(sizes[label]) for label in slot)) for n, slot in enumerate(slots)]
    programs = at_every_stage(oc.einsum(spec, *operands, below={"t": oc.input("n", "", "i64")}), seed)
    for limit in (-(2**63), 0, 1, sizes["t"] // 2 + seed, sizes["t"] - 1, sizes["t"], 2**63 - 1):
        arrays = [draw.integers(-4, 5, [sizes[label] for label in slot]) for slot in slots]
        inside = [
            np.indices(array.shape)[slot.index("t")] < limit if "t" in slot else True
            for slot, array in zip(slots, arrays, strict=True)
        ]
        expected = np.einsum(spec.replace(";", ",").replace("=", "-"), *map(np.multiply, arrays, inside))
        poisoned = {
            f"x{n}": np.where(mask, array, np.nan) for n, (array, mask) in enumerate(zip(arrays, inside, strict=True))
        }
        for program in programs:
            np.testing.assert_array_equal(program(**poisoned, n=limit)["out"], expected)


@pytest.mark.parametrize(("spec", "axis"), [("tc;sc;s=>tc", 0), ("ct;sc;s=>ct", 1)])
@pytest.mark.parametrize("count", [1, 6])
def test_a_scatter_keeps_the_last_value_for_each_cell(spec, axis, count):
    table, values = np.arange(19.0 * 19).reshape(19, 19), -np.arange(19.0 * count).reshape(count, 19)
    positions, expected = np.array([18, 3, 0, 3, 7, 3][:count]), table.copy()
    for position, row in zip(positions, values, strict=True):
        expected.swapaxes(0, axis)[position] = row
    operands = oc.input("table", "19,19"), oc.input("values", f"{count},19"), oc.input("at", count, "i32")
    for program in at_every_stage(oc.scatter(spec, *operands, along="t"), count):
        np.testing.assert_array_equal(program(table=table, values=values, at=positions)["out"], expected)
        with pytest.raises(oc.InputError, match=r"the index 19 is out of range: .*test_state\.py:\d+ takes 0 to 18"):
            program(table=table, values=values, at=positions + 1)


def journal(length):
    """Appends rows, and gives the sum of those so far."""
    rows, filled = (
        oc.param("rows", np.nan, input=(), output=(10, 5), trainable=False),
        oc.param("filled", 0, input=(), output=(), dtype="i64"),
    )
    new = oc.scatter("tc;sc;s=>tc", rows, oc.input("x", f"{length},5"), filled + oc.arange(length), along="t")
    total = oc.einsum("tc=>c", new, below={"t": filled + length})
    return oc.with_updates(total, {rows: new, filled: filled + length})


@pytest.mark.parametrize("length", [1, 3])
def test_state_is_written_in_place_and_a_failed_call_changes_nothing(length):
    programs, x = at_every_stage(journal(length)), np.arange(5.0 * length).reshape(length, 5)
    for program in programs:
        for call in range(1, 10 // length + 1):
            np.testing.assert_array_equal(program(x=x)["out"], call * x.sum(0))
        before = dict(program.weights)
        with pytest.raises(oc.InputError, match="is out of range"):
            program(x=x + 1)
        np.testing.assert_equal(dict(program.weights), before)
    (entry,) = stages(journal(length))[0][-1].program.entries
    whole = [nest for _, nest in entry.nests() if nest.stage.shape == (10, 5)]
    assert [(nest.storage.space, nest.stage.scatter_base) for nest in whole] == [("weight", "rows")]


def test_old_and_new_state_can_be_read_together():
    state = oc.param("state", np.arange(12.0).reshape(4, 3), trainable=False)
    first_row = oc.einsum("0c=>0c", state)
    new = oc.scatter("tc;sc;s=>tc", state, 2 * first_row + 1, oc.input("at", 1, "i64"), along="t")
    for program in at_every_stage(oc.with_updates(new - state, {state: new})):
        assert program(at=[0])["out"].tolist() == [[1, 2, 3], [0] * 3, [0] * 3, [0] * 3]
        assert program(at=[2])["out"].tolist() == [[0] * 3, [0] * 3, [-3, 0, 3], [0] * 3]


def test_gradients_of_scatters_and_limits():
    table, values, query = (
        oc.input("table", "9,4", "f64"),
        oc.input("values", "5,4", "f64"),
        oc.input("query", "4", "f64"),
    )
    written = oc.scatter("tc;sc;s=>tc", table, values, oc.constant([3, 0, 3, 8, 5]), along="t")
    scores = oc.einsum("tc;c=>t", written, query, below={"t": 7})
    program = oc.compile(oc.sin(oc.einsum("t;tc=>c", scores, written, below={"t": 6})), wrt="*")
    assert_matches_differences(program, "out", inputs_for(program), ["table", "values", "query"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, n: oc.einsum("tc=>c", x, below={"u": n}), "has no label 'u'"),
        (lambda x, n: oc.einsum("tc=>c", x, below={"t": 1.5}), "must be integers"),
        (lambda x, n: oc.einsum("tc=>c", x, below={"t": oc.arange(2)}), "a limit is one number"),
        (lambda x, n: oc.einsum("tc;tc;tc=>c", x, x, x, below={"t": n}), "one or two operands"),
        (lambda x, n: oc.with_updates({"y": x}, {}), "takes one tensor"),
        (lambda x, n: oc.with_updates(x, {"w": x}), "only a parameter can be updated"),
        (lambda x, n: oc.saved(3, "w"), "the path of a file"),
        (lambda x, n: oc.scatter("tc;tc;=>tc", x, x, n, along="t"), "only they have the label"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(oc.Error, match=message):
        oc.compile(build(oc.input("x", "4,3"), oc.input("n", "", "i64")))


def test_variants_share_state():
    total = oc.param("total", 0.0, input=(), output=(), trainable=False)
    more = total + oc.einsum("n=>", oc.input("x", "n"))
    model = oc.with_updates(more, {total: more})
    assert [got["out"] for got in both_ways(model, {"x": [1, 2]}, dims={"n": [1, 2]})] == [3, 3]
    program = oc.compile(model, dims={"n": [1, 2]})
    assert_close([program(x=x)["out"] for x in ([1, 2], [4], [8, 16])], [3.0, 7, 31])
