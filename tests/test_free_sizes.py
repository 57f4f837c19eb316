"""One object serves every size."""

import json

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import driver, nn, onnx_backend
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.targets.machine import LEVELS
from tests.support import TARGETS, assert_close, ocannlc, shell, write
from tests.support.programs import run_onnxruntime

DECODER = """
<ir_version: 10, opset_import: ["": 20]>
m (float[batch, length, 8] x, float[batch, past, 8] cache, float[batch, 1, total] mask)
    => (float[batch, length, 8] y, float[batch, total, 8] present) {
    present = Concat<axis = 1>(cache, x)
    keys = Transpose<perm = [0, 2, 1]>(present)
    scores = MatMul(x, keys)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    y = MatMul(weights, present)
}
"""
PYRAMID = """
<ir_version: 10, opset_import: ["": 20]>
m (float[1, 3, h, w] x) => (float[1, 3, h, w] y) <float[4] twice = {1, 1, 2, 2}> {
    small = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)
    large = Resize<mode = "linear">(small, , twice)
    tiny = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(small)
    medium = Resize(tiny, , twice)
    mixed = Add(small, medium)
    again = Resize(mixed, , twice)
    y = Sum(x, large, again)
}
"""
CLASSIFIER = """
import ocannlc as oc
from ocannlc import nn


def main():
    x, y = oc.input("x", "batch|12"), oc.input("y", "batch|", dtype="i64")
    logits = oc.param("w2", output=3) @ oc.relu(oc.param("w1", output=40) @ x)
    return {"logits": logits, "loss": nn.cross_entropy(logits, y)}
"""


def arrays(shapes, **sizes):
    draw = np.random.default_rng(0)
    return {n: draw.standard_normal([sizes.get(size, size) for size in s], np.float32) for n, s in shapes.items()}


def decoder_inputs(batch, length, past):
    return arrays({"x": (batch, length, 8), "cache": (batch, past, 8), "mask": (batch, 1, past + length)})


def attention():
    x = oc.input("x", "batch,length|32")
    return nn.multi_head_attention(nn.layer_norm(x, "norm"), "attention", 2, 16, causal=True, rotary=True)


def convolutions():
    return nn.conv2d(oc.relu(nn.conv2d(oc.input("x", "batch|length,width,3"), "first", 16)), "second", 8)


def winograd():
    return nn.conv2d(nn.conv2d(oc.input("x", "batch|12,12,32"), "first", 32), "second", 32)


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_and_its_sums_are_right_at_every_size(target):
    product = oc.einsum("ik; kj => ij", oc.input("a", "m,k"), oc.input("b", "k,n"))
    model = {"product": product, "rows": oc.einsum("ij => i", product), "mean": nn.mean(oc.input("c", "k"))}
    program = oc.compile(model, set={"cpu.target": target})
    assert program.outputs["product"].shape == ("m", "n")
    for m, k, n in np.random.default_rng(0).choice([0, 1, 2, 5, 8, 15, 16, 17, 47, 300, 600], (60, 3)):
        given = arrays({"a": (m, k), "b": (k, n), "c": (k,)})
        got, exact = program(**given), given["a"].astype(float) @ given["b"]
        assert_close(got["product"], exact)
        assert_close(got["rows"], exact.sum(1), 1e-4)
        assert got["mean"] == pytest.approx(given["c"].mean(), abs=1e-6) if k else np.isnan(got["mean"])


@pytest.mark.parametrize("model", [attention, convolutions, winograd])
def test_a_free_object_gives_what_one_for_that_size_gives(model):
    program = oc.compile(model())
    shapes = {"x": program.inputs["x"].shape}
    for values in [(1, 1, 1), (3, 7, 18), (2, 70, 3)]:
        sizes = {n: size for n, size in zip(("batch", "length", "width"), values, strict=True) if n in shapes["x"]}
        given = arrays(shapes, **sizes)
        assert_close(program(**given)["out"], oc.compile(model(), dims=sizes, reference=True)(**given)["out"], 3e-5)
    assert program(**arrays(shapes, batch=0, length=5, width=2))["out"].size == 0


def test_a_step_takes_another_size_at_each_call():
    def step(**options):
        return oc.compile({"loss": nn.mean(convolutions() ** 2)}, optimizer="sgd", set={"train.lr": 0.1}, **options)

    native, reference = step(), step(reference=True)
    for shape in [(1, 1, 1, 3), (4, 9, 5, 3), (2, 3, 20, 3)]:
        given = arrays({"x": shape})
        assert_close(native(**given)["loss"], reference(**given)["loss"])
    assert_close(native.weights["first.weight"], reference.weights["first.weight"])


def test_a_long_sum_does_not_drift():
    program = oc.compile(
        {"along": oc.einsum("i =>", oc.input("x", "n")), "down": oc.einsum("ij => j", oc.input("y", "n,8"))}
    )
    for total in program(x=np.full(1 << 20, 0.1, np.float32), y=np.full((1 << 20, 8), 0.1, np.float32)).values():
        assert_close(total, np.full(total.shape, 0.1 * (1 << 20)), 1e-4)


def test_reproducible_bits_do_not_depend_on_the_target_or_the_threads():
    given, results = arrays({"x": (2, 45, 32)}), []
    targets = [name for name in TARGETS if LEVELS[name].has_fma]
    for target, threads in [(targets[0], 1), (targets[-1], 3)]:
        program = oc.compile(attention(), profile="reproducible", set={"cpu.target": target, "threads": threads})
        results.append(program(**given)["out"].tobytes())
    assert results[0] == results[1]


def test_a_cache_grows_from_nothing_and_earlier_results_stay():
    program = oc.compile(model := onnx.parser.parse_model(DECODER))
    assert program.inputs["mask"].shape == ("batch", 1, "length + past")
    calls = [decoder_inputs(2, *sizes) for sizes in [(5, 0), (1, 5), (1, 3000), (1, 3001), (1, 3002), (40, 9)]]
    kept = [program(**given)["present"][1] for given in calls]
    for given, present in zip(calls, kept, strict=True):
        wanted = run_onnxruntime(model, given)
        assert_close(program(**given)["y"], wanted["y"])
        assert_close(present, wanted["present"][1])


def test_sizes_that_do_not_fit_are_named():
    program = oc.compile(onnx.parser.parse_model(DECODER), dims={"length": "1..64"})
    for change, message in [
        ({"cache": np.ones((3, 4, 8))}, "axis 0 of the input cache is 3, and must be batch: batch is 2 in .* input x"),
        ({"mask": np.ones((2, 1, 8))}, r"input mask is 8, and must be length \+ past: length is 5 .* past is 4"),
        (decoder_inputs(2, 65, 4), "length must lie in the range 1..64: length is 65 in axis 1 of the input x"),
        ({"x": np.ones((2, 5, 9))}, r"x has the shape \[2, 5, 9\], and must have \[batch, length, 8\]"),
    ]:
        with pytest.raises(oc.InputError, match=message):
            program(**decoder_inputs(2, 5, 4) | change)


def test_windows_and_resizing_take_the_sizes_that_fit_together():
    program = oc.compile(model := onnx.parser.parse_model(PYRAMID))
    for shape in [(1, 3, 4, 4), (1, 3, 28, 20)]:
        given = arrays({"x": shape})
        assert_close(program(**given)["y"], run_onnxruntime(model, given)["y"])
    with pytest.raises(oc.InputError, match="h is 6 in axis 2 of the input x"):
        program(x=np.ones((1, 3, 6, 4)))


def test_a_weight_cannot_have_a_free_size():
    with pytest.raises(oc.ShapeError, match="add --dim n=N"):
        oc.compile(oc.param("w", output=3) @ oc.input("x", "n"))


def test_few_rows_and_many_get_a_schedule_each_under_one_range():
    program = oc.compile(oc.param("w", output=512) @ oc.input("x", "rows|512"), dims={"rows": "1..300"})
    assert [entry.name for entry in program.entries] == ["rows=1..23", "rows=24..300"]
    for rows in (1, 23, 24, 300):
        x = arrays({"x": (rows, 512)})["x"]
        assert_close(program(x=x)["out"], x.astype(float) @ program.weights["w"].T)
    with pytest.raises(oc.InputError, match=r"the range 1\.\.300"):
        program(x=np.ones((301, 512)))


def test_the_back_end_compiles_once_unless_a_size_must_broadcast(monkeypatch):
    schedules, schedule = [], driver.schedule
    monkeypatch.setattr(driver, "schedule", lambda *given: schedules.append(given) or schedule(*given))
    prepared = onnx_backend.prepare(model := onnx.parser.parse_model(DECODER))
    calls = [decoder_inputs(2, 3, past) for past in range(4)]
    for given in [*calls, calls[-1] | {"mask": np.zeros((2, 1, 1), np.float32)}]:
        assert len(schedules) <= 1
        assert_close(prepared.run(given)[0], run_onnxruntime(model, given)["y"])
    assert len(schedules) == 2


@pytest.mark.parametrize("text", [DECODER, PYRAMID])
def test_every_stage_passes_through_text_and_a_lock(text):
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    ocannlc("frontend model.onnx -o graph.ocir")
    passes = {"shapes": "shaped", "lower": "affine", "schedule --lock m.lock": "scheduled"}
    for (command, stage), before in zip(passes.items(), ["graph", "shaped", "affine"], strict=True):
        ocannlc(f"{command} {before}.ocir -o {stage}.ocir")
        ocannlc(f"show {stage}.ocir -o {stage}.txt")
        assert open_unit(f"{stage}.txt") == open_unit(f"{stage}.ocir")
        ocannlc(f"run {stage}.txt --random-inputs -o {stage}.npz")
    ocannlc("compile model.onnx --lock m.lock --locked --explain -o model.ocir")
    for stage in passes.values():
        ocannlc(f"run model.ocir --random-inputs --expect {stage}.npz --find-divergence")


def test_the_commands_take_an_object_with_free_sizes():
    write("model.py", CLASSIFIER)
    write("fixture.yaml", "source: model.py\ndims: {batch: 1..50}\ninputs: five.npz\ngrad: {optimizer: adam}\n")
    x, y = arrays({"x": (37, 12)})["x"], np.arange(37) % 3
    np.savez("data.npz", x=x, y=y)
    np.savez("five.npz", x=x[:5], y=y[:5])
    done = shell("""
        ocannlc compile model.py --optimizer sgd -o free.ocir
        ocannlc compile model.py --optimizer sgd --dim batch=8 -o fixed.ocir
        ocannlc train free.ocir --data data.npz --steps 9 --batch 8 --checkpoint free.safetensors
        ocannlc train fixed.ocir --data data.npz --steps 9 --checkpoint fixed.safetensors
        ocannlc check . >&2
        ocannlc bench free.ocir --inputs five.npz --seconds 0 --json
        ocannlc show free.ocir --json | tr -d '\n'; echo
        ocannlc eval free.ocir --weights free.safetensors --data data.npz
        ocannlc eval fixed.ocir --weights fixed.safetensors --data data.npz
    """)
    row, summary, free, fixed = map(json.loads, done.stdout.splitlines())
    assert row["inputs"] == "x: f32[5, 12], y: i64[5]"
    assert summary["inputs"]["x"]["shape"] == ["batch", 12]
    assert free == pytest.approx(fixed, 1e-5)
    with pytest.raises(oc.InputError, match="choose one with --batch"):
        ocannlc("train free.ocir --data data.npz --steps 1")


SKEWED = """
<ir_version: 10, opset_import: ["": 20]>
m (float[rows, columns] x) => (float[rows, columns] y) <int64[4] pads = {0, 0, 0, 1}, int64[1] one = {1}> {
    rows = Shape<end = 1>(x)
    columns = Shape<start = 1>(x)
    wider = Add(columns, one)
    turned = Concat<axis = 0>(wider, rows)
    shape = Shape(x)
    padded = Pad(x, pads)
    regrouped = Reshape(padded, turned)
    later = Slice(regrouped, one, wider)
    skewed = Reshape(later, shape)
    y = Add(skewed, x)
}
"""


@pytest.mark.parametrize("target", TARGETS)
def test_lanes_are_divided_by_a_free_size(target):
    """Attention skews its relative positions so."""
    program = oc.compile(onnx.parser.parse_model(SKEWED), set={"cpu.target": target})
    for rows, columns in [(1, 1), (5, 2), (48, 48), (7, 130), (97, 15)]:
        x = np.arange(1, rows * columns + 1, dtype=np.float32).reshape(rows, columns)
        skewed = np.pad(x, ((0, 0), (0, 1))).ravel()[rows:].reshape(x.shape)
        assert np.array_equal(program(x=x)["y"], skewed + x)
