"""`compare` as a gate in a shell script."""

from dataclasses import replace

import pytest

import ocannlc as oc
from ocannlc.bench.calls import Call, Fixture
from ocannlc.bench.compare import interleaved
from ocannlc.bench.compare.pairing import compare_rows, parse_threshold
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import ConfigError, InputError
from ocannlc.runtime.native import NativeProgram
from tests.bench.support import lines_of, saved, synthetic
from tests.support import inputs_for, shell


def test_slower_exits_1_and_names_the_kernel():
    saved("old.jsonl", synthetic(0), synthetic(1, name="noisy", noise=0.6, rounds=8))
    saved("new rows é.jsonl", synthetic(2, 0.7), synthetic(3, 1.15), synthetic(4, name="noisy", noise=0.6, rounds=8))
    done = shell("ocannlc compare old.jsonl 'new rows é.jsonl'", 1)
    assert "net is slower" in done.stderr and "k1_b" in done.stderr
    assert "k1_b" in done.stdout and "k0_a" not in done.stdout
    assert "too noisy" in shell("ocannlc compare old.jsonl new*.jsonl --threshold 30% --only 'n?isy'", 4).stderr
    (found,) = lines_of(shell("ocannlc compare old.jsonl - --json --threshold 30% --only net < new*.jsonl"))
    assert found["verdict"] == "same" and found["low"] < 0.15 < found["high"]


def test_a_row_that_has_gone_is_no_pass_and_one_that_is_added_is_no_failure():
    saved("one.jsonl", synthetic(0))
    saved("two.jsonl", synthetic(1), synthetic(2, backend="opencl"))
    assert "there is no new row" in shell("ocannlc compare two.jsonl one.jsonl", 4).stderr
    assert [c["verdict"] for c in lines_of(shell("ocannlc compare one.jsonl two.jsonl --json"))] == ["same", "added"]
    assert "for two objects" in shell("ocannlc compare one.jsonl two.jsonl --seconds 5", 2).stderr


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fixture_sha256": "e" * 64}, "different fixture bytes"),
        ({"machine": {"cpu": "znver3", "cores": 4}}, "different machines"),
        ({"name": "other"}, "nothing would be compared"),
        ({"backend": "opencl"}, "nothing would be compared"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(InputError, match=message):
        compare_rows([synthetic(0)], [synthetic(1, **fields)], 0.05, ())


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
    assert "wider.ocir: the input x" in shell("ocannlc compare right.ocir wider.ocir", 2).stderr
    assert "only one is IR" in shell("ocannlc compare right.ocir rows.jsonl", 2).stderr
    # The verdict is the clock's, so any will do.
    (found,) = lines_of(shell("ocannlc compare right.ocir right.ocir --seconds 0 --json || [ $? = 1 -o $? = 4 ]"))
    assert found["name"] == "right" and found["low"] <= found["change"] <= found["high"]


def test_objects_whose_inputs_have_different_types_are_refused():
    programs = [oc.compile({"y": oc.cast(oc.input("x", "8", dtype), "f32")}) for dtype in ("i32", "i64")]
    sides = [interleaved.Contender("net", program.unit, resolve(Request())) for program in programs]
    with pytest.raises(InputError, match="different fixture bytes"):
        interleaved.interleaved("net", *sides, Fixture(inputs_for(programs[0]), None, None, None), 0, 0.05)


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.0, "same"), (1.15, "slower")])
def test_objects_take_turns_so_that_drift_cancels(monkeypatch, slowdown, verdict):
    """The machine slows by a hundredth with every sample, which soon dwarfs the slowdown."""
    programs, machine, weights = [scaled(2.0), scaled(3.0)], [1e-3], []

    def sample(call, batch):
        machine[0] *= 1.01
        weights.append(call.program.unit.weights)
        return machine[0] * (slowdown if call.program.unit.program is programs[1].unit.program else 1)

    monkeypatch.setattr(Call, "sample", sample)
    monkeypatch.setattr(Call, "warm_up", lambda call, seconds: (1, 1e-3))
    sides = [interleaved.Contender("net", program.unit, resolve(Request())) for program in programs]
    found = interleaved.interleaved("net", *sides, Fixture(inputs_for(programs[0]), None, None, None), 0, 0.05)
    assert found.verdict == verdict and found.change.estimate == pytest.approx(slowdown - 1, abs=0.011)
    assert bool(found.moves) == (verdict == "slower")
    assert len(set(map(id, weights))) == 16


def test_a_gain_from_going_first_is_no_alarm(monkeypatch):
    monkeypatch.setattr(interleaved, "_bout", lambda *_: interleaved.Bout(0.1, (1.0, 1.1), ([1.0], [1.1])))
    monkeypatch.setattr(interleaved, "_checked", lambda *_: ("digest", ["k0"]))
    side = interleaved.Contender("net", None, resolve(Request()))
    assert interleaved.interleaved("net", side, side, None, 0, 0.05).verdict == "inconclusive"
