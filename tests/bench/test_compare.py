"""`compare` as a gate in a shell script."""

from dataclasses import replace

import pytest

import ocannlc as oc
from ocannlc.bench.compare import objects
from ocannlc.bench.compare.gate import comparison_table, parse_threshold
from ocannlc.bench.compare.rows import compare_rows
from ocannlc.bench.variants import Variants
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import ConfigError, InputError
from ocannlc.runtime.inputs import Supplied
from ocannlc.runtime.native import NativeProgram
from tests.bench.support import lines_of, saved, synthetic
from tests.support import shell


def test_slower_exits_1_and_names_the_kernel():
    saved("old.jsonl", synthetic(0), synthetic(1, name="noisy", noise=0.6, samples=16))
    saved("new rows é.jsonl", synthetic(3, 1.15), synthetic(4, name="noisy", noise=0.6, samples=16))
    done = shell("ocannlc compare old.jsonl 'new rows é.jsonl'", 1)
    assert "net is slower" in done.stderr and "k1_b" in done.stderr
    assert "k1_b" in done.stdout and "k0_a" not in done.stdout
    assert "too noisy" in shell("ocannlc compare old.jsonl new*.jsonl --threshold 30% --only 'n?isy'", 4).stderr
    (found,) = lines_of(shell("ocannlc compare old.jsonl - --json --threshold 30% --only net < new*.jsonl"))
    assert found["verdict"] == "same" and 0.1 < found["low"] < found["change"] < found["high"] < 0.2


def test_a_row_that_has_gone_is_no_pass_and_one_that_is_added_is_no_failure():
    saved("one.jsonl", synthetic(0))
    saved("two.jsonl", synthetic(1), synthetic(2, backend="opencl"))
    assert "there is no new row" in shell("ocannlc compare two.jsonl one.jsonl", 4).stderr
    assert [c["verdict"] for c in lines_of(shell("ocannlc compare one.jsonl two.jsonl --json"))] == ["same", "added"]
    assert "for two objects" in shell("ocannlc compare one.jsonl two.jsonl --seconds 5", 2).stderr


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fixture_sha256": "e" * 64}, "nothing would be compared"),
        ({"machine": {"cpu": "znver3", "cores": 4}}, "different machines"),
        ({"name": "other"}, "nothing would be compared"),
        ({"backend": "opencl"}, "nothing would be compared"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(InputError, match=message):
        compare_rows([synthetic(0)], [synthetic(1, **fields)], 0.05, ())


def outcomes(old, new):
    return [(found.verdict, found.old_ms and round(found.old_ms, -1)) for found in compare_rows(old, new, 0.05, ())]


@pytest.mark.parametrize(
    "other",
    [
        {"fixture_sha256": "e" * 64},
        {"threads": 1},
        {"settings": {"precision.storage": "bf16"}},
        {"source": "other/model.py"},
        {"machine": {"cpu": "other"}},
    ],
    ids=str,
)
def test_rows_of_one_name_each_meet_their_own_partner(other):
    old, new = [synthetic(0, **other), synthetic(1, 9)], [synthetic(2, 9), synthetic(3, 8.5, **other)]
    assert outcomes(old, new) == [("same", 90), ("slower", 10)]
    assert outcomes(old, new[:1]) == [("same", 90), ("inconclusive", 10)]
    assert outcomes(old[1:], new) == [("same", 90), ("added", None)]


def test_rows_that_nothing_tells_apart_pair_in_order_and_are_all_listed():
    old, new = [synthetic(0), synthetic(1, 9)], [synthetic(2, 8.5), synthetic(3, 9)]
    assert outcomes(old, new) == [("slower", 10), ("same", 90)]
    assert outcomes(old, [replace(row, source=str(n)) for n, row in enumerate(new)]) == outcomes(old, new)
    assert outcomes(old, new[1:]) == [("same", 90), ("superseded", 10)]
    assert outcomes(old[:1], [new[0], synthetic(4)]) == [("slower", 10), ("same", 10)]


def test_a_pair_says_which_settings_changed():
    old, new = synthetic(0, settings={"a": 1, "b": 1}), synthetic(1, settings={"a": 2, "b": 1, "c": 1}, threads=1)
    assert compare_rows([old], [new], 0.05, ())[0].note == "a 1 became 2; threads 2 became 1"


@pytest.mark.parametrize("text", ["5", "0.05", "0%", "-5%", "nan%", "5,5%"])
def test_a_threshold_is_never_guessed(text):
    with pytest.raises(ConfigError, match="such as 5%"):
        parse_threshold(text)


def scaled(factor, size=8):
    return oc.compile({"y": oc.input("x", f"{size}") * oc.constant(factor)}, set={"threads": 1})


def test_objects_are_checked_before_they_are_timed():
    right, other = scaled(2.0), oc.compile({"y": oc.input("x", "8") + oc.constant(2.0)}, set={"threads": 1})
    right.save("right.ocir"), scaled(2.0, 9).save("wider.ocir"), saved("rows.jsonl", synthetic(0))
    mixed = replace(right.unit, program=replace(right.unit.program, code=other.unit.program.code))
    NativeProgram(mixed, 1).save("wrong.ocir")
    done = shell("ocannlc compare right.ocir wrong.ocir", 1)
    assert "wrong.ocir: y:" in done.stderr and done.stdout == ""
    assert "wider.ocir takes x: f32[9]" in shell("ocannlc compare right.ocir wider.ocir", 2).stderr
    assert "only one is IR" in shell("ocannlc compare right.ocir rows.jsonl", 2).stderr
    # The verdict is the clock's, so any will do.
    (found,) = lines_of(shell("ocannlc compare right.ocir right.ocir --seconds 0 --json || [ $? = 1 -o $? = 4 ]"))
    assert found["name"] == "right" and found["low"] <= found["change"] <= found["high"]


def compared(old, new):
    sides = [objects.Side("net", program.unit, resolve(Request())) for program in (old, new)]
    return objects.compare_objects("net", *sides, Variants(Supplied(None, {}, {}), 0, None, None, None), 0, 0.05)


def test_objects_whose_inputs_have_different_types_are_refused():
    with pytest.raises(InputError, match="different fixture bytes"):
        compared(*(oc.compile({"y": oc.cast(oc.input("x", "8", dtype), "f32")}) for dtype in ("i32", "i64")))


@pytest.fixture
def clock(monkeypatch):
    """Sets the seconds of a call. The machine also slows by a hundredth in every turn, which soon dwarfs any change."""
    machine = [1.0]

    def set_to(seconds_of):
        def turn(call, timer):
            machine[0] *= 1.01
            return [machine[0] * seconds_of(call), *[1.0] * len(call.kernels)]

        monkeypatch.setattr(objects, "_turn", turn)

    monkeypatch.setattr(objects, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(objects, "warmed_timer", lambda *_: None)
    return set_to


def test_objects_take_turns_and_each_variant_has_a_verdict(clock):
    old, new = (oc.compile(oc.input("x", "n") * 2, dims={"n": sizes}) for sizes in ([1, 2, 3], [4, 3, 2]))
    clock(lambda call: 1.15 if call.program.unit.program is new.unit.program and len(call.arrays[0]) == 2 else 1)
    found = {each.inputs: each for each in compared(old, new)}
    assert [found[f"x: f32[{n}]"].verdict for n in (1, 2, 3, 4)] == ["inconclusive", "slower", "same", "added"]
    assert found["x: f32[2]"].change.ratio == pytest.approx(1.15, abs=0.002)
    assert "from test_compare.py:" in comparison_table([found["x: f32[2]"]])


def test_a_gain_from_being_loaded_first_is_no_alarm(clock, monkeypatch):
    monkeypatch.setattr(objects, "_trial", lambda *_: [[[1.0, 1.0]], [[1.2, 1.2]]])
    assert compared(one := scaled(2.0), scaled(3.0))[0].verdict == "inconclusive"
    assert compared(one, one)[0].verdict == "same"
