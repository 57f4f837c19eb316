"""What the cache keeps of a compilation spares its passes, and is never stale."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats import cache
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.tensors import weights
from ocannlc.passes import schedule
from tests.support import assert_close, shell, write

pytestmark = pytest.mark.cached_schedules
X = np.random.default_rng(0).standard_normal((5, 70), np.float32)


@pytest.fixture(autouse=True)
def passes(monkeypatch, tmp_path):
    """The names of the passes that have really run."""
    monkeypatch.setenv("OCANNLC_CACHE_DIR", str(tmp_path / "cache"))
    ran = []
    for module, name in ((driver, "frontend"), (schedule, "schedule")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, name=name, real=real, **k: ran.append(name) or real(*a, **k))
    return ran


def saved(seed, columns=90, **options):
    """Writes the model, and gives its result."""
    rng = np.random.default_rng(seed)
    arrays = {"w": rng.standard_normal((70, columns), np.float32), "b": rng.standard_normal(columns, np.float32)}
    text = "main (float[n, 70] x) => (float[] y, float[] z) { z = MatMul(x, w) y = Add(z, b) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    Path("data").unlink(missing_ok=True)
    onnx.save(model, "model.onnx", **options)
    return X @ arrays["w"] + arrays["b"]


def test_a_file_that_was_compiled_before_runs_no_pass_and_gives_the_same_object(passes):
    expected = saved(0)
    for name in ("first", "second"):
        (program := oc.compile("model.onnx")).save(name)
        assert_close(program(x=X)["y"], expected)
    assert passes == ["frontend", "schedule"]
    assert Path("first").read_bytes() == Path("second").read_bytes()
    assert not any(program.weights["w"][3].tobytes() in path.read_bytes() for path in Path("cache").glob("*/*"))


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_under_the_same_name_size_and_time_keep_only_the_schedule(passes, external):
    options = {"save_as_external_data": external, "location": "data", "size_threshold": 0}
    for seed in (0, 1):
        expected = saved(seed, **options)
        for path in Path().iterdir():
            os.utime(path, (1, 1))
        assert_close(oc.compile("model.onnx")(x=X)["y"], expected)
    assert passes == ["frontend", "schedule", "frontend"]


def test_a_small_tensor_in_external_data_is_watched_too():
    expected = saved(0, save_as_external_data=True, location="data", size_threshold=0)
    bias = oc.compile("model.onnx").weights["b"]
    Path("data").write_bytes(Path("data").read_bytes().replace(bias.tobytes(), (bias + 1).tobytes()))
    assert_close(oc.compile("model.onnx")(x=X)["y"], expected + 1)


def test_whatever_changes_the_code_changes_the_key(passes, monkeypatch):
    saved(0)
    write("machine.yaml", "latency: 5")
    choices = [{}, {"dims": {"n": 5}}, {"outputs": "z"}, {"set": {"threads": 3}}, {"profile": "reproducible"}]
    choices += [{"set": {"cpu.machine": "machine.yaml"}}, {"set": {"schedule.search": "none"}}]
    for options in choices * 2:
        oc.compile("model.onnx", **options)
    assert passes.count("schedule") == passes.count("frontend") == len(choices)
    write("machine.yaml", "latency: 6")
    oc.compile("model.onnx", set={"cpu.machine": "machine.yaml"})
    monkeypatch.setattr("ocannlc.reuse.compiler_digest", lambda: "another compiler")
    oc.compile("model.onnx")
    assert passes.count("schedule") == len(choices) + 2


def test_the_compilers_digest_follows_its_source(monkeypatch, tmp_path):
    monkeypatch.setattr(oc, "__path__", [str(tmp_path)])
    (tmp_path / "passes").mkdir()
    digests = {(write("passes/a.py", text), cache.compiler_digest.__wrapped__())[1] for text in ("x = 1", "x = 2")}
    assert len(digests) == 2


def test_the_command_line_repeats_a_schedule_byte_for_byte():
    saved(0)
    shell("ocannlc frontend model.onnx | ocannlc shapes | ocannlc lower -o affine; ocannlc schedule affine -o first")
    assert len(list(Path("cache/kernels").iterdir())) == 1
    shell("ocannlc schedule affine | cmp - first")


@pytest.mark.parametrize("seed", range(6))
def test_weights_that_are_copied_a_few_rows_at_a_time_arrive_whole(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(weights, "_SLAB_BYTES", int(rng.integers(1, 3000)))
    arrays = {"a": (rng.integers(30, 70), 40), "b": (40, rng.integers(30, 70)), "c": (rng.integers(17, 60), 7, 3, 3)}
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in arrays.items()}
    text = "{ p = Gemm<transB = 1>(x, a) q = MatMul(x, b) r = Conv<strides = [2, 2]>(image, c) }"
    ports = "(float[30, 40] x, float[1, 7, 9, 9] image) => (float[] p, float[] q, float[] r)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {ports} {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    onnx.save(model, "model.onnx")
    program = oc.compile("model.onnx")
    assert any(place.layout.width for place in program.places.values())
    for name, values in arrays.items():
        np.testing.assert_array_equal(program.weights[name], values)


def test_no_step_holds_a_copy_of_a_large_weight():
    """The object's own block is mapped, so it is not traced."""
    saved(0)
    oc.compile("model.onnx")
    saved(0, columns=150_000)
    tracemalloc.start()
    try:
        oc.compile("model.onnx").save("object")
        assert not open_unit("object", with_weights=False).weights
        assert tracemalloc.get_traced_memory()[1] < os.path.getsize("model.onnx") // 2
    finally:
        tracemalloc.stop()
    with open("object", "r+b") as file:
        file.seek(20_000_000)
        file.write(b"?")
    assert "checksum" in shell("ocannlc show --json object", 2).stderr
