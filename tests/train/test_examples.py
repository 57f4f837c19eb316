"""The manual's training sessions, run as they are written."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ocannlc as oc
from tests.support import FIXTURES, ROOT, assert_close, shell, write
from tests.support.programs import run_onnxruntime

PAGE = (ROOT / "docs/guides/train.md").read_text()


def block(language, holding):
    (found,) = (text for text in re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M) if holding in text)
    return found


@pytest.fixture(autouse=True)
def as_in_a_clone():
    Path("fixtures").symlink_to(FIXTURES)


def last_evaluation():
    return json.loads(Path("log.jsonl").read_text().splitlines()[-1])["eval"]


@pytest.mark.slow
def test_the_digits_are_learnt():
    shell(block("sh", "fixtures/digits"))
    logits, labels = np.load("results.npz")["logits"], np.load("held_out.npz")["y"]
    right = np.mean(logits.argmax(1) == labels)
    assert right >= 0.97 and last_evaluation()["accuracy"] == pytest.approx(right)


@pytest.mark.slow
def test_the_character_gpt_writes_words():
    text = shell(block("sh", "fixtures/char_gpt")).stdout
    seen, held_out = (np.load(name) for name in ("train.npz", "held_out.npz"))
    np.add.at(pairs := np.full((256, 256), 0.01), (seen["x"], seen["y"]), 1)
    by_one_byte = -np.log(pairs / pairs.sum(1, keepdims=True))[held_out["x"], held_out["y"]].mean()
    assert last_evaluation()["loss"] < 0.75 * by_one_byte
    known = set(re.findall("[a-z]+", seen["x"][:, :7].tobytes().decode(errors="replace")))
    written = re.findall("[a-z]{3,}", text)
    assert len(set(written)) > 20 and np.mean([word in known for word in written]) > 0.7


def test_fine_tuning_an_onnx_model():
    draw = np.random.default_rng(0)
    arrays = {"body.weight": draw.standard_normal((8, 32)), "head.weight": np.zeros((32, 3)), "head.bias": np.zeros(3)}
    nodes = [
        helper.make_node("MatMul", ["pixels", "body.weight"], ["wide"]),
        helper.make_node("Tanh", ["wide"], ["features"]),
        helper.make_node("Gemm", ["features", "head.weight", "head.bias"], ["logits"]),
    ]
    ports = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch", s]) for n, s in (("pixels", 8), ("logits", 3))
    ]
    weights = [numpy_helper.from_array(array.astype("f4"), name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "network", ports[:1], ports[1:], weights)
    onnx.save(
        model := helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9), "network.onnx"
    )
    pixels = draw.standard_normal((300, 8)).astype("f4")
    np.savez("examples.npz", pixels=pixels, labels=(labels := pixels[:, :3].argmax(1)))
    write("tuning.py", block("py", "oc.from_onnx"))
    shell(block("sh", "tuning.py"))

    serving = oc.load("serving.ocir")
    np.testing.assert_array_equal(serving.weights["body.weight"], arrays["body.weight"].astype("f4"))
    logits = np.concatenate([serving(pixels=row[np.newaxis])["logits"] for row in pixels])
    assert np.mean(logits.argmax(1) == labels) > 0.85
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(oc.open_checkpoint("tuned.safetensors")[tensor.name], tensor.name))
    assert_close(logits, run_onnxruntime(model, {"pixels": pixels})["logits"])
