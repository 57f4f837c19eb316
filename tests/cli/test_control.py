"""The tools, on programs with loops, branches and sizes that data decides."""

import copy
import json
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import ocannlc as oc
from tests.passes.frontend.test_onnx_control import floats
from tests.passes.frontend.test_onnx_import import parse
from tests.support import ocannlc, shell, write

MODEL = """g (float[4,8] x, int64 most) => (float[?] y, float[?,4,8] rows) <float zero = {0}, float half = {0.625}> {
    first = Mul(x, half)
    last, rows = Loop(most, "", first) <body = step (int64 i, bool c, float[4,8] p)
        => (bool c2, float[4,8] r, float[4,8] row) {
        c2 = Identity(c)  m = MatMul(p, w)  r = Tanh(m)  row = Exp(r)
    }>
    flat = Flatten<axis=0>(last)  line = Squeeze(flat)  is_kept = Greater(line, zero)  y = Compress(line, is_kept)
}"""
ENDLESS = """g (float[4] x, bool go) => (float[4] y) {
    y = Loop("", go, x) <body = step (int64 i, bool c, float[4] p) => (bool again, float[4] r) {
        r = Tanh(p)  again = Identity(c)
    }>
}"""


@pytest.fixture(autouse=True)
def scheduled():
    onnx.save(parse(MODEL, 17, w=floats(8, 8) / 2), "model.onnx")
    for command in ("frontend model.onnx -o graph", "shapes graph -o shaped", "lower shaped -o affine"):
        ocannlc(command)
    ocannlc("schedule affine --set threads=2 -o scheduled")


def summary(path):
    ocannlc(f"show {path} --json -o summary.json")
    return json.loads(Path("summary.json").read_text())


def with_fault(old, new):
    """The object's code is wrong, and its source stays right."""
    ocannlc("show scheduled -o text")
    text = Path("text").read_text()
    assert old in text
    ocannlc(f"codegen {write('planted', text.replace(old, new, 1))} -o wrong.ocir")


def test_a_summary_counts_the_blocks_and_a_budget_bounds_that_count():
    ocannlc("codegen scheduled -o object")
    early, late = summary("scheduled"), summary("object")
    assert early["kernels"] == late["kernels"] and "entries" not in early and len(early["decided_sizes"]) == 2
    assert early["arena_bytes"] == late["arena_bytes"] > 16 * 4 * 8 * 4
    with pytest.raises(oc.ConfigError, match=r"is (\d+) bytes; set") as refusal:
        ocannlc("schedule affine --set threads=2 --set memory.budget=1K -o small")
    least = int(str(refusal.value).split("memory.budget=")[1].split()[0])
    ocannlc(f"schedule affine --set threads=2 --set memory.budget={least} -o small")
    assert summary("small")["arena_bytes"] == least
    ocannlc("show scheduled --dot -o drawing")
    assert 'label="loop ' in Path("drawing").read_text()


def test_a_fault_within_a_loop_is_found_and_gives_no_timing(capfd):
    ocannlc("run model.onnx --random-inputs --find-divergence -o out.npz")
    assert "no divergence in" in capfd.readouterr().err and len(np.load("out.npz")["rows"]) >= 2
    with_fault("exp(", "sin(")
    with pytest.raises(oc.CheckError, match=r"to diverge is loop_last_stacked.* in the kernel .*_loop"):
        ocannlc("run wrong.ocir --random-inputs --find-divergence")
    with pytest.raises(oc.CheckError, match=r"rows: .* cells differ"):
        ocannlc("bench wrong.ocir --random-inputs --seconds 0")


def test_bench_gives_no_rate_for_work_that_the_data_decides(capfd):
    ocannlc("bench scheduled --random-inputs --seconds 0 --nests --json")
    row = json.loads(capfd.readouterr().out)
    (loop,) = (kernel for kernel in row["kernels"] if kernel["name"].endswith("_loop"))
    assert loop["ms"] > 0 == loop["gflops"] == loop["floor_ms"] and row["checked_against"] == "reference"


def test_eval_follows_the_examples_through_a_recurrent_layer():
    text = """g (float[4,6,2] x) => (float[4,3] y) {
        steps = Transpose<perm=[1,0,2]>(x)  all, last = LSTM<hidden_size=3>(steps, w, r)  y = Squeeze(last)
    }"""
    onnx.save(parse(text, 17, w=floats(1, 12, 2), r=floats(1, 12, 3)), "lstm.onnx")
    np.savez("data.npz", x=(x := floats(7, 6, 2)))
    ocannlc("compile lstm.onnx -o lstm.ocir")
    ocannlc("eval lstm.ocir --data data.npz -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"][3:], oc.load("lstm.ocir")(x=x[3:])["y"], atol=1e-6)


def test_another_decided_shape_is_a_wrong_result():
    ocannlc("run shaped --random-inputs -o out.npz")
    np.savez("expected.npz", y=np.load("out.npz")["y"][1:])
    with pytest.raises(oc.CheckError, match="the expected y has the shape"):
        ocannlc("run shaped --random-inputs --expect expected.npz")


@pytest.mark.slow
def test_a_mismatch_in_a_loop_shrinks_around_that_loop():
    from tests.check.test_check import MISCOMPILER

    write("fixture.yaml", "source: model.onnx")
    assert "still fails" in shell(f"python {write('planted.py', MISCOMPILER)} check . --shrink small", 1).stderr
    (program,) = Path("small").glob("*/program.txt")
    assert "exp(" in program.read_text() and "sort" not in program.read_text()


def test_copies_have_variables_of_their_own():
    program, given = oc.compile("model.onnx"), {"x": floats(4, 8), "most": 5}
    expected = program(**given)
    for other in (copy.copy(program), pickle.loads(pickle.dumps(program))):
        other(x=floats(4, 8, seed=1), most=90)
        np.testing.assert_equal([other(**given), program(**given)], [expected, expected])


def test_ctrl_c_ends_an_endless_loop_and_the_program_still_works():
    onnx.save(parse(ENDLESS, 17), "endless.onnx")
    script = """
        import signal
        import ocannlc as oc
        # A shell's background jobs start with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        program = oc.compile("endless.onnx")
        program(x=[1, 2, 3, 4], go=False)
        try:
            print("looping", flush=True)
            program(x=[1, 2, 3, 4], go=True)
        except KeyboardInterrupt:
            print(program(x=[1, 2, 3, 4], go=False)["y"])
    """
    with subprocess.Popen([sys.executable, write("endless.py", script)], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "looping\n"
            time.sleep(0.2)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0] == "[1. 2. 3. 4.]\n"
        finally:
            child.kill()
