"""The commands, as a shell script uses them."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from tests.support import CLASSIFIER, FIXTURES, assert_close, shell, tool, write

PASSES = ["ocannlc frontend model.py", "ocannlc shapes", "ocannlc lower", "ocannlc schedule", "ocannlc codegen"]
WHOLE = " | ".join(PASSES)


@pytest.fixture
def classifier():
    """The model with weights, inputs, and what NumPy makes of them."""
    write("model.py", CLASSIFIER)
    draw = np.random.default_rng(0)
    shapes = {"w1": (40, 12), "b1": (40,), "w2": (3, 40), "b2": (3,)}
    w = {name: draw.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    x, y = draw.standard_normal((5, 12), np.float32), np.array([0, 2, 1, 1, 0])
    logits = np.maximum(x @ w["w1"].T.astype(float) + w["b1"], 0) @ w["w2"].T + w["b2"]
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(5), y])
    np.savez("weights.npz", **w)
    np.savez("in.npz", x=x, y=y)
    np.savez("want.npz", logits=logits, loss=loss)
    return {"logits": logits, "loss": loss}


@pytest.mark.parametrize("passes", [2, 3, 4, 5])
def test_each_stage_runs_to_the_right_answer(classifier, passes):
    shell(
        " | ".join(PASSES[:passes])
        + " | ocannlc run --weights weights.npz --inputs in.npz --expect want.npz -o got.npz"
    )
    assert_close(np.load("got.npz")["logits"], classifier["logits"])


def test_the_pipe_its_text_form_and_compile_give_the_same_bytes(classifier):
    shell(
        f"""
        {WHOLE} > piped; rm -r cache/kernels
        {" | ocannlc show | ".join(PASSES)} -o through_text; rm -r cache/kernels
        ocannlc compile model.py -o whole; ocannlc compile model.py -o cached
        """,
        OCANNLC_CACHE_DIR="cache",
        PYTHONHASHSEED="random",
    )
    assert len({Path(name).read_bytes() for name in ("piped", "through_text", "whole", "cached")}) == 1


def test_an_object_stands_alone(classifier):
    shell(
        """
        ocannlc frontend model.py --weights weights.npz -o graph.ocir
        ocannlc shapes graph.ocir | ocannlc lower | ocannlc schedule | ocannlc codegen -o 'mon modèle.ocir'
        rm -r model.py weights.npz cache
        ocannlc run 'mon modèle.ocir' --inputs in.npz --expect want.npz
        ocannlc run 'mon modèle.ocir' --inputs in.npz --expect want.npz --reference
        """,
        OCANNLC_CACHE_DIR="cache",
    )
    assert_close(oc.load("mon modèle.ocir")(**np.load("in.npz"))["logits"], classifier["logits"])


def test_weights_do_not_travel_through_pipes():
    write("model.py", "import ocannlc as oc\ndef main():\n    return oc.param('w', output=500) @ oc.input('x', '500')")
    np.savez("weights.npz", w=np.ones((500, 500), np.float32))
    shell(
        "ocannlc frontend model.py --weights weights.npz | ocannlc shapes | ocannlc lower | ocannlc schedule -o small"
    )
    assert Path("small").stat().st_size < 5000


def test_a_wrong_result_exits_1_and_says_where(classifier):
    classifier["logits"][3, 1] += 0.01
    np.savez("want.npz", **classifier)
    done = shell("ocannlc compile model.py --weights weights.npz | ocannlc run --inputs in.npz --expect want.npz", 1)
    assert "logits: 1 of 15 cells differ" in done.stderr
    assert "[3, 1]" in done.stderr


def test_definitions_single_inputs_and_printed_results():
    write("model.py", CLASSIFIER)
    np.save("y.npy", np.array([2, 0], np.int32))
    done = shell("ocannlc compile model.py -D batch=2 | ocannlc run --input y=y.npy --random-inputs")
    assert done.stdout.startswith("logits: f32[2, 3]\n")


def test_einsum_needs_no_model_file():
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    np.savez("in.npz", a=a, b=b)
    shell("ocannlc compile --einsum 'ij;jk=>ki' --operand 2,3 --operand 3,4 | ocannlc run --inputs in.npz -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), (a @ b).T)


def test_show_json_at_every_stage(classifier):
    shell(" | ".join(f"{command} | tee {number}.ocir" for number, command in enumerate(PASSES)) + " > /dev/null")
    shown = [json.loads(shell(f"ocannlc show {number}.ocir --json").stdout) for number in range(5)]
    assert [summary["stage"] for summary in shown] == ["graph", "shaped", "affine", "scheduled", "object"]
    assert shown[0]["parameters"]["w1"]["shape"] is None
    for summary in shown[1:]:
        assert summary["parameters"]["w1"]["shape"] == [40, 12]
        assert summary["inputs"]["y"] == {"shape": [5], "dtype": "i64", "rows": "5|->"}
    for key in ("kernels", "arena_bytes", "search"):
        assert shown[3][key] == shown[4][key]


def test_graphviz_draws_every_stage_with_names_as_text():
    write(
        "model.py", """import ocannlc as oc\ndef main():\n    return {'"];evil[': oc.exp(oc.input('a\\\\N<b>', '3'))}"""
    )
    for count in range(1, 6):
        svg = shell(" | ".join(PASSES[:count]) + f" | ocannlc show --dot | {tool('dot')} -Tsvg").stdout
        assert "&quot;];evil[</text>" in svg
        assert "a\\N&lt;b&gt;</text>" in svg


def test_a_terminal_gets_text(classifier):
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-m", "ocannlc", "frontend", "--einsum", "i=>i", "--operand", "3"], stdout=theirs)
    assert os.read(ours, 100).startswith(b'ocannlc(format_version=2, stage="graph"')


def test_a_closed_pipe_ends_it_quietly():
    done = shell(
        f"set +o pipefail; ocannlc frontend {FIXTURES}/gpt2_mini/model.py -D layers=30 | ocannlc show | head -c 9"
    )
    assert (done.stdout, done.stderr) == ("ocannlc(f", "")


def test_shapes_loads_neither_numpy_nor_llvm(classifier):
    imports = shell(f"{PASSES[0]} | PYTHONPROFILEIMPORTTIME=1 ocannlc shapes -o /dev/null").stderr
    assert "ocannlc.passes.shapes" in imports
    assert not any(heavy in imports for heavy in ("numpy", "llvmlite", "yaml", "onnx"))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-v4", r"vfmadd...ps.*zmm"),
        ("x86-64-v3", r"vfmadd...ps.*ymm"),
        ("x86-64-v2", "mulps"),
        ("aarch64", r"fmla.*\.4s"),
        ("znver3", r"vfmadd...ps.*ymm"),
    ],
)
def test_products_use_whole_vectors_on_every_target(target, instruction):
    product = f"ocannlc compile --einsum 'ij;jk=>ik' --operand 48,64 --operand 64,96 --set cpu.target={target}"
    assert int(shell(f"{product} --emit asm | grep -cE '{instruction}'").stdout) >= 8
    assert "define void @nest_" in shell(f"{product} --emit llvm").stdout


def test_bench_checks_what_it_times(classifier):
    shell("ocannlc compile model.py --weights weights.npz -o net.ocir")
    row = json.loads(shell("ocannlc bench net.ocir --json --seconds 0 --inputs in.npz --expect want.npz").stdout)
    assert (row["name"], row["backend"], row["pass"], row["checked"]) == ("net", "cpu", "model", True)
    assert row["p50_ms"] == np.median(row["samples_ms"])
    assert {"fixture_sha256", "program_sha256", "compile_s", "search_s", "machine", "kernels"} <= row.keys()
    assert "GFLOP/s" in shell("ocannlc bench net.ocir --seconds 0").stdout


def test_a_planted_miscompile_gives_no_row(classifier):
    plant = "ocannlc show | sed '/with source/,$!s/ + b2/ - b2/'"
    done = shell(f"{' | '.join(PASSES[:4])} | {plant} | ocannlc codegen | ocannlc bench --json", 1)
    assert done.stdout == ""
    assert "cells differ" in done.stderr


@pytest.mark.slow
def test_measured_search_gives_a_right_program_and_says_so():
    model = f"{FIXTURES}/gpt2_mini/model.py -D layers=1 -D batch=2 -D sequence=24 -D hidden=96 -D vocabulary=50"
    shell(f"ocannlc compile {model} --profile performance --budget 12 --set threads=2 -o net.ocir")
    assert json.loads(shell("ocannlc show net.ocir --json").stdout)["search"]["timed"] > 1
    assert json.loads(shell("ocannlc bench net.ocir --json --seconds 0").stdout)["pass"] == "search"


@pytest.mark.parametrize("command", ["frontend", "compile"])
def test_one_operand_option_takes_several_shapes(command):
    spellings = ["--operand 3,4 --operand 4,5", "--operand 3,4 4,5", "--operand=3,4 4,5"]
    for number, operands in enumerate(spellings):
        shell(f"ocannlc {command} --einsum 'ij;jk => ik' {operands} -o {number}.ocir")
    shell("cmp 0.ocir 1.ocir; cmp 0.ocir 2.ocir")
