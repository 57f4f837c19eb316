"""`--fix` and `--output`."""

import json

import numpy as np
import onnx
import pytest

import ocannlc as oc
from tests.support import CLASSIFIER, assert_close, ocannlc, shell, write

BRANCHING = """
<ir_version: 10, opset_import: ["": 20, "other": 1]>
m (float[n, 4] x, int64 sr, int64[2] shape, float[4] spare) => (float[n, 4] y, float[a, b] flat, float[4] odd)
<int64 fast = {16000}, float two = {2}> {
    is_fast = Equal(sr, fast)
    scaled = If(is_fast) <
        then_branch = t () => (float[n, 4] doubled) { doubled = Mul(x, two) },
        else_branch = e () => (float[n, 4] negated) { negated = Neg(x) }>
    y = Relu(scaled)
    flat = Reshape(x, shape)
    odd = other.Unknown(spare)
}
"""
X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)


def branching(**options):
    return oc.compile(onnx.parser.parse_model(BRANCHING), dims={"n": 3}, reference=True, **options)


@pytest.mark.parametrize(("rate", "scaled"), [(16000, 2 * X), (8000, -X)])
def test_a_fixed_input_decides_a_branch_and_a_shape(rate, scaled):
    program = branching(fix={"sr": rate, "shape": [2, -1]}, outputs=["scaled", "flat"])
    assert list(program.inputs) == ["x"]
    results = program(x=X)
    assert list(results) == ["scaled", "flat"]
    assert_close(results["scaled"], scaled)
    assert_close(results["flat"], X.reshape(2, 6))


def test_a_fixed_float_is_no_weight():
    program = oc.compile(onnx.parser.parse_model(BRANCHING), fix={"x": X, "sr": 8000}, outputs="y")
    assert (list(program.inputs), program.trainable_params) == ([], [])
    assert_close(program()["y"], np.maximum(-X, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fix": {"srr": 1}}, "no input 'srr'.*sr"),
        ({"fix": {"sr": 0.5}}, "0.5, which is not a value of i64"),
        ({"fix": {"shape": [1, 2, 3]}}, r"has the shape \[3\], and must have \[2\]"),
        ({"fix": {"x": 1}}, r"must have \[n, 4\]"),
        ({"outputs": ["model.ocir"]}, "no output 'model.ocir'; choose from flat, odd, y. A file to write follows -o"),
    ],
)
def test_a_wrong_selection_is_named(options, message):
    with pytest.raises(oc.InputError, match=message):
        branching(**options)


def test_a_trained_model_needs_no_targets():
    whole = oc.compile(write("model.py", CLASSIFIER), set={"seed": 3})
    x = np.random.default_rng(0).standard_normal((5, 12), np.float32)
    np.savez("trained.npz", **whole.weights)
    np.savez("case.npz", x=x, logits=whole(x=x, y=np.zeros(5, int))["logits"])
    shown = shell("""
        ocannlc frontend model.py --weights trained.npz --output logits | ocannlc show > graph.txt
        ocannlc run graph.txt --inputs case.npz --expect case.npz
        ocannlc show graph.txt --json
    """)
    assert list(json.loads(shown.stdout)["inputs"]) == ["x"]


def test_a_dropped_input_still_decides_a_shape():
    y = oc.param("w") @ oc.input("x", "2|3")
    program = oc.compile({"y": y, "error": y - oc.input("target", "2|7")}, outputs=["y"], reference=True)
    assert program(x=np.ones((2, 3)))["y"].shape == (2, 7)


def test_state_keeps_the_inputs_that_it_needs():
    total, x = oc.param("total", np.zeros(2), trainable=False), oc.input("x", "2")
    program = oc.compile({"y": oc.with_updates(x, {total: total + oc.input("step", "2")})}, outputs="y", reference=True)
    program(x=[0, 0], step=[1, 2])
    assert program.weights["total"].tolist() == [1, 2]


def test_an_input_is_fixed_from_a_file_or_by_one_number():
    write(
        "model.py",
        """
        import ocannlc as oc

        def main():
            return {"y": oc.input("table", "n|20->3") @ oc.input("x", "20") * oc.input("gain", "3")}
        """,
    )
    table = np.random.default_rng(0).standard_normal((6, 3, 20), np.float32)
    np.save("table.npy", table)
    np.savez("case.npz", x=np.ones(20), y=2.5 * table.sum(-1))
    ocannlc("frontend model.py --fix table=table.npy --fix gain=2.5 -o graph.ocir")
    ocannlc("run graph.ocir --inputs case.npz --expect case.npz")
    ocannlc("run model.py --fix table=table.npy --fix gain=[2.5,2.5,2.5] --inputs case.npz --expect case.npz")
    with pytest.raises(oc.ConfigError, match="are for models"):
        ocannlc("run graph.ocir --output y")
