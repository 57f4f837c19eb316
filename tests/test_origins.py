"""From a kernel back to the model: its source lines or ONNX nodes, its weights, and names that edits leave alone."""

import difflib
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

from ocannlc import driver
from ocannlc.bench.calls import program_digest
from ocannlc.formats.codec import binary
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.origins import places_of
from ocannlc.formats.ir.text.document import read_text, show_text
from ocannlc.passes.common.describe import describe_kernels
from tests.support import shell, write
from tests.support.long_graphs import Onnx

GPT2_MINI = (Path(__file__).parents[1] / "fixtures/gpt2_mini/model.py").read_text()
MODEL = """import ocannlc as oc
from ocannlc import nn

def main():
    hidden = oc.relu(nn.linear(oc.input("x", "64|48"), "first", 96))
    hidden = oc.tanh(hidden * 3)
    scores = oc.param("head", output=32) @ hidden
    return {"loss": nn.cross_entropy(scores, oc.input("y", "64|", dtype="i64"))}
"""
# What fuses depends on the machine.
MACHINE = {"cpu.target": "x86-64-v4", "threads": 2}


def scheduled(model, defines=None, **keys):
    settings = resolve(Request(MACHINE | {key.replace("_", ".", 1): value for key, value in keys.items()}))
    unit = driver.shapes(driver.frontend(model, settings, defines or {}, None), settings, {})
    return driver.schedule(driver.lower(driver.grad_if_asked(unit, settings, []), settings), settings)


def kernels_of(unit):
    return {kernel.name: kernel for kernel in describe_kernels(unit.program, unit.program.entries[0], unit.origins)}


def test_an_object_names_each_kernels_lines_and_weights_and_no_folder():
    write("model.py", MODEL)
    path = Path("model.py").resolve()
    done = shell(f"ocannlc compile {path} --search none --explain -o m.ocir && ocannlc show m.ocir --json")
    kernels = {kernel["name"]: kernel for kernel in json.loads(done.stdout)["kernels"]}
    assert kernels["first_matmul"]["origins"][0] == "model.py:5"
    assert kernels["first_matmul"]["weights"] == ["first.weight", "first.bias"]
    assert (kernels["head_scores_matmul"]["origins"], kernels["head_scores_matmul"]["weights"]) == (
        ["model.py:7"],
        ["head"],
    )
    assert {place for kernel in kernels.values() for place in kernel["origins"]} == {
        f"model.py:{line}" for line in (5, 6, 7, 8)
    }
    assert re.search(r"head_scores_matmul: .*\n +from model.py:7; weights head\n", done.stderr)
    assert str(path.parent).encode() not in Path("m.ocir").read_bytes()


@pytest.mark.parametrize(
    "keys",
    [
        {"precision_storage": "bf16", "train_clip_norm": 1, "memory_budget": "minimize"},
        {"precision_storage": "f16", "backend": "cuda", "gpu_arch": "sm_80"},
    ],
)
def test_every_tensor_of_a_training_step_has_an_origin(keys):
    unit = scheduled(write("model.py", MODEL), train_optimizer="adam", schedule_search="none", **keys)
    nests = [nest for entry in unit.program.entries for _, nest in entry.nests()]
    names = [name for nest in nests for name in (*nest.inlined, nest.stage.name)]
    assert [name for name in names if not places_of([name], unit.origins)] == []
    kernels = kernels_of(unit)
    # A gradient has its operation's origin, and a product reads the master weight through a cast.
    (gradient,) = (kernel for kernel in kernels.values() if "head_scores_matmul_grad" in kernel.stages)
    assert "model.py:7" in gradient.origins
    assert kernels["head_scores_matmul"].weights == ("head",)
    assert {name for kernel in kernels.values() for name in kernel.weights} == {"first.weight", "first.bias", "head"}


def test_onnx_nodes_are_origins_through_winograd_and_both_forms_of_a_file():
    node = Onnx(x=[1, 64, 28, 28])
    model = node.model(node("Relu", node("Conv", "x", np.ones((64, 64, 3, 3), np.float32), pads=[1] * 4)))
    model.graph.node[0].name, model.graph.node[1].name = "/stem/Conv", 'odd"\nname'
    unit = scheduled(model)
    kernels = kernels_of(unit).values()
    assert all(kernel.name.startswith(("stem_Conv_dot", "x_", "odd_name")) for kernel in kernels)
    assert {place for kernel in kernels for place in kernel.origins} == {
        "the Conv node /stem/Conv",
        'the Relu node odd"\nname',
    }
    assert max(kernels, key=lambda kernel: kernel.flops * (not kernel.setup)).weights == ("c0",)
    text = show_text(unit)
    assert "# from the Conv node /stem/Conv" in text
    assert read_text(text.encode(), io.BytesIO()).origins == unit.origins
    assert binary.read(binary.header(unit), io.BytesIO()).origins == unit.origins


def test_a_comment_changes_no_lock_no_cached_code_and_no_digest():
    settings = resolve(Request({"cache.dir": str(Path("cache").resolve()), "schedule.search": "none"}))

    def built(source, locked):
        shaped = driver.shapes(driver.frontend(write("model.py", source), settings, {}, None), settings, {})
        unit = driver.from_shaped(shaped, settings, driver.ScheduleOptions("model.lock", locked))
        return unit, sorted(Path("cache").rglob("*"))

    # With no lookup, whose error message holds its line.
    model = MODEL.replace("nn.cross_entropy(scores,", "nn.mean(scores +")
    built(model, locked=False)
    (before, cached), (after, cached_after) = built(model, locked=True), built("# A comment.\n" + model, locked=True)
    assert before.origins != after.origins
    assert cached and cached == cached_after
    assert program_digest(before) == program_digest(after)


def test_names_survive_an_edit_and_a_change_of_precision():
    edited = GPT2_MINI.replace("    gelu = partial", "    x = x * 1.5\n    gelu = partial")
    before, after = (scheduled(write("model.py", source), {"layers": 1}) for source in (GPT2_MINI, edited))
    assert list(kernels_of(before)) == list(kernels_of(after))

    def code(unit):
        return [line for line in show_text(unit).splitlines() if "model.py:" not in line]

    changed = [line for line in difflib.unified_diff(code(before), code(after), n=0) if line[:2] == "+ "]
    assert 0 < len(changed) < len(code(before)) / 20

    def largest(unit):
        return {name for name, kernel in kernels_of(unit).items() if kernel.flops > 1e8}

    narrow = scheduled(write("model.py", GPT2_MINI), {"layers": 1}, precision_storage="bf16")
    assert {"h0_attention_q_matmul", "h0_up_matmul", "wte_scores_matmul"} <= largest(before)
    # These two are as large as Q's product, and may share its kernel.
    assert largest(before) ^ largest(narrow) <= {"h0_attention_k_matmul", "h0_attention_v_matmul"}
