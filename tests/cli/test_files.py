"""Commands keep their users' files safe and private, and take them as they are saved."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import ocannlc as oc
from tests.support import ocannlc, shell, write

MODEL = """
import ocannlc as oc


def main(batch="2"):
    x = oc.input("x", f"{batch}|20") * oc.param("gain", 1.0, input=(), output=())
    return {"y": oc.param("w", output=20) @ x + oc.param("b", output=20)}
"""
WEIGHTS = {"w": np.eye(20, dtype="f4"), "b": np.ones(20, "f4")}
X = np.arange(40, dtype="f4").reshape(2, 20)


@pytest.fixture(autouse=True)
def files(monkeypatch):
    monkeypatch.setenv("OCANNLC_CACHE_DIR", "cache")
    write("model.py", MODEL)
    np.savez("w.npz", **WEIGHTS)
    safetensors.numpy.save_file(WEIGHTS, "w.bin")
    np.savez("in.npz", x=X)
    before = os.umask(0o022)
    yield
    os.umask(before)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file() and path.suffix != ".pyc"}


def mode(path):
    return os.stat(path).st_mode & 0o777


def test_no_command_overwrites_what_it_reads():
    ocannlc("frontend model.py --weights w.bin -o graph.ocir")
    ocannlc("compile model.py -o object.ocir")
    os.link("in.npz", "hard.npz")
    os.symlink("w.npz", "soft.npz")
    Path("folder").mkdir()
    np.save("folder/x.npy", X)
    write("ocannlc.yaml", "seed: 1")
    write("size.txt", "3")
    write("opens.py", "import ocannlc as oc\ndef main(p=0): return oc.input('x', open('size.txt').read()) + 1")
    write("fixture.yaml", "source: model.py\ninputs: in.npz")
    graph = onnx.parser.parse_graph("g (float[20] x) => (float[20] y) { y = Add(x, b) }")
    graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS["b"], "b"))
    onnx.save(onnx.helper.make_model(graph), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    before = contents()
    for command in [
        "run object.ocir --inputs in.npz -o hard.npz",
        "run object.ocir --inputs in.npz --weights w.npz -o soft.npz",
        "run object.ocir --inputs folder -o folder/../folder/x.npy",
        "run object.ocir --inputs in.npz -o w.npz",
        "show graph.ocir -o graph.ocir",
        "shapes graph.ocir -o w.bin",
        "shapes graph.ocir -o model.py",
        "frontend m.onnx -o m.data",
        "frontend opens.py -o size.txt",
        "frontend opens.py -D p=w.bin -o w.bin",
        "machine -o ocannlc.yaml",
        "compile model.py --lock new -o ./new",
        "bench object.ocir --trace ocannlc.yaml",
        "check . --junit in.npz",
        "train object.ocir --data in.npz --steps 1 --log object.ocir",
    ]:
        with pytest.raises(oc.InputError, match="would overwrite"):
            ocannlc(command)
    write("helper.py", "SIZE = 3")
    write("imports.py", "import helper, ocannlc as oc\ndef main(): return oc.input('x', helper.SIZE) + 1")
    for command in (
        "show -o graph.ocir < graph.ocir",
        "show graph.ocir >> graph.ocir",
        "frontend imports.py >> helper.py",
    ):
        assert "would overwrite the source" in shell(f"ocannlc {command}", 2).stderr
    assert contents().items() >= before.items()


@pytest.mark.parametrize(("source", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o644, 0o644)])
def test_nothing_made_from_weights_is_more_readable_than_they_are(source, expected):
    os.chmod("w.npz", source)
    ocannlc("frontend model.py --weights w.npz -o graph.ocir")
    os.chmod("graph.ocir", 0o644)
    ocannlc("shapes graph.ocir -o shaped.ocir")
    assert {mode(path) for path in ("shaped.ocir", *Path("cache/weights").iterdir())} == {expected}
    assert mode("cache") == mode("cache/weights") == 0o700


def test_weights_may_leave_no_parameter_at_its_random_start():
    np.savez("part.npz", w=WEIGHTS["w"], **{"norm.num_batches_tracked": 5, "config": np.array({})})
    np.savez("empty.npz")
    ocannlc("compile model.py -o random.ocir")
    for command in (
        "frontend model.py -o out.ocir",
        "run random.ocir --inputs in.npz",
        "bench random.ocir --seconds 0",
    ):
        with pytest.raises(oc.InputError, match=r"part\.npz lacks b, which would keep a random start"):
            ocannlc(f"{command} --weights part.npz")
        with pytest.raises(oc.InputError, match="holds none of the program's weights"):
            ocannlc(f"{command} --weights empty.npz --partial-weights")
    with pytest.raises(oc.InputError, match="lacks b"):
        oc.compile("model.py", weights="part.npz")
    write("fixture.yaml", "source: model.py\nweights: part.npz")
    assert ocannlc("check .") == 2
    write("fixture.yaml", "source: model.py\nweights: part.npz\npartial_weights: true")
    assert not ocannlc("check .")
    ocannlc("run random.ocir --inputs in.npz --weights part.npz --partial-weights")

    program = oc.compile("model.py", weights="part.npz", partial_weights=True)
    program.weights["b"] = WEIGHTS["b"]
    program.save("given.ocir")
    ocannlc("run given.ocir --inputs in.npz --weights part.npz -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), X + 1)


def test_run_takes_its_inputs_and_their_sizes_from_a_folder_or_a_table():
    Path("folder").mkdir()
    np.save("folder/x.npy", X)
    np.savetxt("x.csv", X, delimiter=",")
    for inputs in ("--inputs folder", "--inputs x.csv", "--input x=x.csv"):
        ocannlc(f"run model.py -D batch=n --weights w.npz --reference {inputs} -o out.npy")
        np.testing.assert_array_equal(np.load("out.npy"), X + 1)


def test_control_characters_in_names_never_reach_the_terminal():
    write("odd.py", r"import ocannlc as oc; main = lambda: {'y\x1b[2J\x9b': oc.input('x\x1b]0;\a\r\u202e', 2) + 1}")
    done = shell(
        """
        ocannlc frontend odd.py | ocannlc show | tee odd.txt; ocannlc show odd.txt --dot
        ocannlc run odd.txt --random-inputs; ocannlc run odd.txt
        """,
        2,
    )
    assert all(text.replace("\n", "").isprintable() and "[2J" in done.stdout for text in (done.stdout, done.stderr))
    assert r"the input x\u001b]0;\u0007\u000d\u202e is missing" in done.stderr


@pytest.mark.parametrize("source", [0o600, 0o644])
@pytest.mark.parametrize(
    "saving",
    [
        "oc.compile('model.py', weights='w.npz').save('copy')",
        "oc.save_checkpoint('copy', oc.compile('model.py', weights='w.npz').weights)",
    ],
)
def test_python_saves_nothing_more_readable_than_its_weights(source, saving):
    os.chmod("w.npz", source)
    subprocess.run([sys.executable, "-c", f"import ocannlc as oc; {saving}"], check=True, umask=0o022)
    assert mode("copy") == source
