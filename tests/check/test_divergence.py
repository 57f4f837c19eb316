"""`run --find-divergence`. Faults are planted in scheduled text, whose source stays right."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from tests.support import FIXTURES, shell, write

LAYERS = """
import ocannlc as oc


def main():
    x = oc.input("x", "40|64")
    first = oc.tanh(oc.param("w1", output=200) @ x * 1.25)
    second = oc.tanh(oc.param("w2", output=200) @ first * 1.75)
    return {"y": oc.param("w3", output=8) @ second * 2.25}
"""

JOURNAL = """
import ocannlc as oc


def main():
    rows = oc.param("rows", 1.0, input=(), output=(10, 5), trainable=False)
    filled = oc.param("filled", 4, input=(), output=(), dtype="i64")
    decayed = oc.param("decayed", 3.0, input=(), output=(5,), trainable=False)
    new = oc.scatter("tc;sc;s=>tc", rows, oc.input("x", "2,5"), filled + oc.arange(2), along="t")
    sums = oc.einsum("tc=>c", new, below={"t": filled + 2}) + decayed
    return oc.with_updates(sums, {rows: new, filled: filled + 2, decayed: decayed * 0.75})
"""

SOFTMAX = """
import ocannlc as oc
from ocannlc import nn


def main():
    return nn.softmax(oc.input("x", "512|300") * 1.25)
"""

LOOKUP = """
import ocannlc as oc


def main():
    places = oc.arange(4) + 7
    return {"places": places, "out": oc.gather("t;s=>s", oc.input("table", "20"), places, along="t")}
"""

MASKED = """
import numpy as np
import ocannlc as oc


def main():
    mask = oc.constant(np.where(np.arange(40) < 8, 0, -3e38).astype(np.float32))
    return oc.input("x", "30|40") * 1.25 + mask
"""


def plant(model, edits, search="model"):
    """Writes the model's object, with these edits to its kernels alone."""
    write("model.py", model)
    passes = f"ocannlc frontend model.py | ocannlc shapes | ocannlc lower | ocannlc schedule --search {search}"
    kernels, marker, source = shell(f"{passes} | ocannlc show").stdout.partition("with source")
    for right, wrong in edits.items():
        assert right in kernels
        kernels = kernels.replace(right, wrong)
    Path("scheduled.txt").write_text(kernels + marker + source)
    shell("ocannlc codegen scheduled.txt -o model.ocir")


def find(status, options=""):
    return shell(f"ocannlc run model.ocir --random-inputs --find-divergence {options}", status).stderr


def test_a_fault_is_named_with_its_kernel_its_weight_and_its_worst_cell():
    plant(LAYERS, {"1.75": "1.76"}, "none")
    x = np.random.default_rng(0).standard_normal((40, 64), np.float32)
    np.save("x.npy", x)
    report = find(1, "--input x=x.npy")
    tensor, kernel = re.search(r"the first tensor to diverge is (\w+_tanh) in the kernel (\w+)", report).groups()
    assert re.search(rf'name="{kernel}", stages=\S*"{tensor}"', shell("ocannlc show model.ocir").stdout)
    assert re.search(r"fused into it: \w+_mul", report)
    assert re.search(r"computed from: w2, w1_first_tanh", report)
    assert "later ones" not in report

    row, column, got, expected = re.search(r"at \[(\d+), (\d+)\]: got (\S+), expected (\S+)", report).groups()
    weights = oc.load("model.ocir").weights
    product = np.tanh(x.astype(float) @ weights["w1"].T * 1.25) @ weights["w2"].T
    wrong, right = np.tanh(product * 1.76), np.tanh(product * 1.75)
    worst = int(row), int(column)
    assert abs(wrong - right)[worst] == pytest.approx(abs(wrong - right).max(), rel=1e-3)
    assert (float(got), float(expected)) == pytest.approx((wrong[worst], right[worst]), abs=1e-5)
    assert "no divergence" in find(0, "--rtol 0.1")


def test_of_two_faults_the_earlier_is_first():
    plant(LAYERS, {"1.25": "1.26", "2.25": "2.26"}, "none")
    report = find(1)
    assert "computed from: w1, x" in report
    assert re.search(r"later ones that diverge too: \w+_mul\d*\n", report)


def test_a_fault_in_scratch_shows_in_its_reader():
    plant(SOFTMAX, {"1.25": "1.26"})
    assert 'storage("scratch"' in Path("scheduled.txt").read_text()
    assert re.search(r"the output out, .*fused into it: .*_exp", find(1), re.DOTALL)


def test_the_model_gives_its_lines():
    write("model.py", LAYERS)
    report = shell("ocannlc run model.py --random-inputs --find-divergence --rtol 0 --atol 0", 1).stderr
    assert "at model.py:7: first = oc.tanh(" in report


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({" + 7": " + 700"}, "got 700, expected 7"),
        ({" < 20": " < 9"}, "the object fails where the reference evaluator does not"),
    ],
)
def test_a_fault_that_fails_the_call_is_not_blamed_on_the_input(edit, message):
    plant(LOOKUP, edit, "none")
    assert "is out of range" in shell("ocannlc run model.ocir --random-inputs", 2).stderr
    assert message in find(1)


def test_a_mask_does_not_hide_a_fault():
    plant(MASKED, {"1.25": "1.251"})
    assert "the output out" in find(1)


def test_state_is_compared_from_its_value_before_the_call():
    plant(JOURNAL, {})
    np.save("x.npy", x := np.arange(10, dtype=np.float32).reshape(2, 5))
    assert "no divergence" in find(0, "--input x=x.npy -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), x.sum(0) + 4 + 3)
    plant(JOURNAL, {"0.75": "0.5"})
    report = find(1)
    assert "the new value of decayed" in report
    assert "got 1.5, expected 2.25" in report


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(
            "gpt2_mini/model.py -D layers=24 -D batch=2 -D sequence=24 -D hidden=96 -D vocabulary=50",
            marks=pytest.mark.slow,
        ),
        "lenet/model.py --search none",
        pytest.param("char_gpt/model.py --optimizer adamw -D layers=1 -D batch=4", marks=pytest.mark.slow),
    ],
)
def test_rounding_raises_no_alarm(model):
    shell(f"ocannlc compile {FIXTURES}/{model} -o model.ocir")
    assert int(re.search(r"no divergence in (\d+) stored tensors", find(0))[1]) > 5
    assert "the first tensor to diverge" in find(1, "--rtol 0 --atol 0")


def test_a_tensor_with_a_free_size_can_diverge():
    plant(LAYERS.replace("40|64", "batch|64"), {"1.75": "1.5"})
    np.savez("inputs.npz", x=np.random.default_rng(0).standard_normal((7, 64), np.float32))
    done = shell("ocannlc run model.ocir --inputs inputs.npz --find-divergence", status=1)
    assert "the first tensor to diverge" in done.stderr and "w2" in done.stderr


ATTENTION = """
import ocannlc as oc


def main():
    x, scores = oc.input("x", "|batch,length,48"), oc.input("scores", "|batch,3,length,length")
    heads = oc.einsum("b,h,s,t; b,t,16*h<+d => b,h,s,d", scores, x, dims={"d": 16})
    return oc.einsum("bhsd; hde => bse", heads, oc.param("w", input=(), output=(3, 16, 48)))
"""


def test_heads_that_are_stored_by_rows_raise_no_alarm():
    plant(ATTENTION, {})
    assert "_by_rows" in Path("scheduled.txt").read_text()
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    np.savez("inputs.npz", x=draw((2, 3, 48)), scores=draw((2, 3, 3, 3)))
    assert "no divergence" in shell("ocannlc run model.ocir --inputs inputs.npz --find-divergence").stderr
