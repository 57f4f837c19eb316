"""Named sizes: bound from the input arrays by `run`, or compiled as variants."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import assert_close, shell, write

MODEL = """
import ocannlc as oc


def main(shift: int = 0):
    x, m = oc.input("x", "n|k"), oc.input("m", "n|k->rows")
    return m @ x + shift
"""


@pytest.fixture
def product():
    write("model.py", MODEL)
    draw = np.random.default_rng(0)
    x, m = draw.standard_normal((3, 5), np.float32), draw.standard_normal((3, 7, 5), np.float32)
    np.savez("in.npz", x=x, m=m)
    np.save("x.npy", x)
    return np.einsum("nrk,nk->nr", m, x)


@pytest.fixture
def onnx_weight():
    weight = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "m.onnx")
    return weight.astype(float)


def rows(count):
    np.savez("in.npz", x=(x := np.random.default_rng(count).standard_normal((count, 512), np.float32)))
    return x


@pytest.mark.parametrize(
    "command",
    [
        "ocannlc run model.py -D shift=2 --inputs in.npz",
        "ocannlc run model.py -D shift=2 --inputs in.npz --dim n=3,8 --reference",
        "ocannlc frontend model.py -D shift=2 | ocannlc run --inputs in.npz",
        "cat in.npz | ocannlc run model.py -D shift=2 --inputs /dev/stdin",
    ],
)
def test_sizes_come_from_the_arrays(product, command):
    shell(f"{command} -o out.npy")
    assert_close(np.load("out.npy"), product + 2)


@pytest.mark.parametrize("command", ["ocannlc run m.onnx", "ocannlc frontend m.onnx | ocannlc run"])
def test_an_onnx_model_takes_any_number_of_rows(onnx_weight, command):
    for count in (1, 19):
        x = rows(count)
        shell(f"{command} --inputs in.npz -o out.npy")
        assert_close(np.load("out.npy"), x @ onnx_weight)


def test_dim_gives_the_sizes_that_no_array_shows(product):
    assert shell("ocannlc run model.py --input x=x.npy --random-inputs --dim rows=4").stdout.startswith(
        "out: f32[3, 4]"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--inputs in.npz --dim k=6", "the size k is 5 in axis 1 of the input x, but --dim gives 6"),
        (
            "--inputs in.npz --input x=long.npy",
            "the size n is 4 in axis 0 of the input x, but 3 in axis 0 of the input m",
        ),
        ("--inputs in.npz --input x=flat.npy", "the input x has the shape [15], and must have [n, k]"),
        ("--input x=x.npy", "the input m is missing"),
        ("--inputs in.npz --dim row=7", "did you mean 'rows'?"),
    ],
)
def test_sizes_that_conflict_or_are_missing(product, options, message):
    np.save("long.npy", np.zeros((4, 5), np.float32))
    np.save("flat.npy", np.zeros(15, np.float32))
    assert message in shell(f"ocannlc run model.py {options}", 2).stderr


def test_variants_share_one_copy_of_the_weights_and_are_listed(onnx_weight):
    shell("ocannlc compile m.onnx --dim n=32,128,512 -o m.ocir")
    assert 1 < Path("m.ocir").stat().st_size / (4 * onnx_weight.size) < 1.2
    # Nor is a copy packed for each variant when the object is loaded.
    assert shell("ocannlc show m.ocir").stdout.count("constant_bytes=0") == 3
    for count in (32, 128, 512):
        x = rows(count)
        shell("ocannlc run m.ocir --inputs in.npz -o out.npy")
        assert_close(np.load("out.npy"), x @ onnx_weight)
    rows(33)
    refusal = shell("ocannlc run m.ocir --inputs in.npz", 2).stderr
    assert "no variant takes x: [33, 512]" in refusal
    assert all(f"n={count} takes x: f32[{count}, 512]" in refusal for count in (32, 128, 512))
