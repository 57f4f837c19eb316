"""Sorting, and the operators whose results have as many cells as the data decides."""

import numpy as np
import pytest
import torch

import ocannlc as oc
from tests.passes.frontend.test_onnx_gradients import assert_gradients, normal
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close
from tests.support.control import assert_all_give, at_every_stage
from tests.support.programs import run_onnxruntime

SLOW = pytest.mark.slow
QUICK_TYPES = {"float": "f4", "int64": "i8"}
TYPES = QUICK_TYPES | {"double": "f8", "int8": "i1", "int16": "i2", "int32": "i4"}
TYPES |= {"uint8": "u1", "uint16": "u2", "uint32": "u4", "uint64": "u8"}


def hard_lines(dtype, length, rng):
    """Any bits, few values, the type's extremes, runs in both directions, and one value."""
    bits = rng.integers(0, 256, length * dtype.itemsize, "u1").view(dtype)
    if dtype.kind == "f":
        edges = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).smallest_subnormal]
    else:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    few, extremes = rng.integers(0, 5, length).astype(dtype), rng.choice(np.array(edges, dtype), length)
    clustered = np.where(rng.random(length) < 0.02, extremes, rng.integers(0, 100, length).astype(dtype))
    return np.stack([bits, few, extremes, clustered, np.sort(bits), np.sort(bits)[::-1], np.ones(length, dtype)])


@pytest.mark.parametrize("name", [name if name in QUICK_TYPES else pytest.param(name, marks=SLOW) for name in TYPES])
def test_top_k_is_a_stable_sort_for_any_count(name):
    model = parse(f"""g ({name}[m,n] x, int64[1] k) => ({name}[] y, int64[] high, int64[] low) {{
        y, high = TopK(x, k)  z, low = TopK<largest=0>(x, k) }}""")
    program, rng = oc.compile(model, set={"threads": 2}), np.random.default_rng(0)
    for length in (0, 1, 15, 16, 17, 64, 100, 1000, 9001):
        x = hard_lines(np.dtype(TYPES[name]), length, rng)
        ranks = np.stack([np.unique(line, return_inverse=True)[1] for line in x])
        high, low = np.argsort(-ranks, kind="stable"), np.argsort(ranks, kind="stable")
        for k in {min(k, length) for k in (0, 1, 2, 8, 9, 50, length // 8, length // 2, length)}:
            want = {"y": np.take_along_axis(x, high[:, :k], 1), "high": high[:, :k], "low": low[:, :k]}
            np.testing.assert_equal(dict(program(x=x, k=[k])), want)
    assert program(x=x[:0], k=[3])["y"].shape == (0, 3)
    for k in (-1, 9002):
        with pytest.raises(oc.InputError, match="TopK"):
            program(x=x, k=[k])


def test_booleans_are_sorted_stably_either_way():
    class Sorts(torch.nn.Module):
        def forward(self, x):
            return tuple(x.sort(stable=True, descending=way).indices for way in (False, True))

    x = torch.rand(5, 70, generator=torch.Generator().manual_seed(0)) < torch.tensor([[0], [0.1], [0.5], [0.9], [1]])
    got = oc.compile(torch.export.export(Sorts(), (x,)))(x=x.numpy())
    np.testing.assert_array_equal(list(got.values()), Sorts()(x))


def test_top_k_of_a_named_count_at_every_stage():
    model = parse(
        "g (float[n,3] x, float[k] like) => (float[] y, int64[] i) { k = Shape(like)  y, i = TopK<axis=0>(x, k) }"
    )
    given = {"x": normal(70, 3), "like": normal(4)}
    assert_all_give(at_every_stage(model), given, run_onnxruntime(model, given))


@pytest.mark.parametrize("k", [1, 3])
def test_gradients_of_top_k(k):
    model = parse("g (float[n,4] x) => (float[] y) { y, i = TopK<axis=0>(x, k) }", k=np.int64([k]))
    assert_gradients(model, lambda x: torch.topk(x, k, 0).values, x=normal(6, 4))


@pytest.mark.parametrize("shape", ["1,1,n", "n,1,5", "2,n,1,3", "1,1"])
def test_non_zero(shape):
    model = parse(f"g (float[{shape}] x) => (int64[] y) {{ y = NonZero(x) }}")
    given = {"x": normal(*map(int, shape.replace("n", "7").split(","))).round()}
    np.testing.assert_array_equal(oc.compile(model, reference=True)(**given)["y"], np.nonzero(given["x"]))


@pytest.mark.parametrize(("axis", "reference"), [("", False), ("<axis=0>", True), ("<axis=-1>", True)])
def test_compress(axis, reference):
    model = parse(f"g (float[n,5] x, bool[m] c) => (float[] y) {{ y = Compress{axis}(x, c) }}")
    program, x = oc.compile(model, reference=reference), normal(60, 5)
    for length, share in ((0, 0.5), (3, 0.5), (5, 1), (60, 0), (300, 0.02), (300, 0.6), (400, 0.5)):
        given = {"x": x, "c": np.random.default_rng(length).random(length) < share}
        np.testing.assert_array_equal(program(**given)["y"], run_onnxruntime(model, given)["y"], strict=True)


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("reference", [True, pytest.param(False, marks=SLOW)])
def test_unique(reference, axis, is_sorted):
    attributes = f"sorted={is_sorted}" + ("" if axis is None else f", axis={axis}")
    model = parse(f"""g (float[a,b,c] x) => (float[] y, int64[] first, int64[] inverse, int64[] counts) {{
        y, first, inverse, counts = Unique<{attributes}>(x) }}""")
    program, rng = oc.compile(model, reference=reference), np.random.default_rng(0)
    for shape in ((40, 2, 1), (1, 3, 50), (1, 1, 1), (3, 4, 5)):
        given = {"x": rng.integers(-1, 2, shape).astype("f4")}
        np.testing.assert_equal(dict(program(**given)), run_onnxruntime(model, given))
    assert [result.size for result in program(x=np.zeros((0, 2, 0), "f4")).values()] == [0] * 4


def test_unique_counts_all_nans_as_one_and_both_zeros_as_one():
    model = parse("g (float[n] x) => (float[] y, int64[] counts) { y, first, inverse, counts = Unique(x) }")
    got = oc.compile(model)(x=[np.nan, 0.0, 2, -np.nan, -0.0, np.nan])
    np.testing.assert_equal(dict(got), {"y": [0, 2, np.nan], "counts": [2, 1, 3]})


def detections(images, classes, count, seed=0):
    """Some boxes are inside out or empty, and many scores tie."""
    rng = np.random.default_rng(seed)
    starts, sides = rng.integers(0, 240, (images, count, 2)) / 4, rng.integers(-4, 25, (images, count, 2))
    scores = rng.random((images, classes, count)).round(2)
    return {"boxes": np.concatenate([starts, starts + sides], 2).astype("f4"), "scores": scores.astype("f4")}


SUPPRESSION = """g (float[b,n,4] boxes, float[b,c,n] scores, int64[1] most, float[1] iou, float[1] least)
    => (int64[] y) { y = NonMaxSuppression(boxes, scores, most, iou, least) }"""


def limits(most, iou, least):
    return {"most": np.int64([most]), "iou": np.float32([iou]), "least": np.float32([least])}


def test_suppression_with_sizes_and_limits_from_inputs():
    program = oc.compile(model := parse(SUPPRESSION))
    for shape in ((2, 3, 50), (1, 20, 2000), (1, 1, 1), (2, 2, 0), (1, 0, 5), (0, 2, 5)):
        for each in ((2**63 - 1, 0.45, 0.7), (5, 0, -1), (0, 0.5, 0), (-3, 0.5, 0), (9, 1, 0.99), (9, 0.5, 1)):
            given = detections(*shape) | limits(*each)
            np.testing.assert_array_equal(program(**given)["y"], run_onnxruntime(model, given)["y"], strict=True)
    given = detections(1, 2, 30) | limits(30, 0.5, 0.2)
    given["scores"][..., ::3] = np.nan
    np.testing.assert_array_equal(program(**given)["y"], run_onnxruntime(model, given)["y"])
    with pytest.raises(oc.InputError, match="iou_threshold between 0 and 1"):
        program(**given | limits(3, 1.5, 0))


@pytest.mark.parametrize(
    "node", ["(boxes, scores)", "(boxes, scores, most)", "<center_point_box=1>(boxes, scores, most, iou)"]
)
def test_suppression_with_fewer_inputs(node):
    text = f"g (float[2,40,4] boxes, float[2,3,40] scores) => (int64[] y) {{ y = NonMaxSuppression{node} }}"
    model, given = parse(text, most=np.int64([12]), iou=np.float32([0.3])), detections(2, 3, 40)
    got = oc.compile(model, reference=True)(**given)["y"]
    np.testing.assert_array_equal(got, run_onnxruntime(model, given)["y"], strict=True)


def test_a_gradient_reaches_the_scores_that_suppression_keeps():
    text = """g (float[1,30,4] boxes, float[1,2,30] scores) => (float[] y) {
        chosen = NonMaxSuppression(boxes, scores, most, iou, least)  y = GatherND(scores, chosen) }"""
    given = detections(1, 2, 30)
    got = oc.compile(parse(text, **limits(9, 0.2, 0.5)), wrt=["scores"], reference=True)(**given)
    want = np.zeros_like(given["scores"])
    want[tuple(run_onnxruntime(parse(SUPPRESSION), given | limits(9, 0.2, 0.5))["y"].T)] = 1
    np.testing.assert_array_equal(got["grad.scores"], want)


DETECTOR = """g (float[1,n,4] boxes, float[1,c,n] scores, float[1,3,20,24] x)
    => (float[] best, float[] aligned, float[] pooled) {
    chosen = NonMaxSuppression(boxes, scores, most, iou, least)
    all = GatherND(scores, chosen)  found = Shape(all)  k = Min(found, limit)  best, ranks = TopK(all, k)
    top = Gather(chosen, ranks)  images = Gather<axis=1>(top, zero)  numbers = Gather<axis=1>(top, two)
    flat = Gather(boxes, zero)  regions = Gather(flat, numbers)
    aligned = RoiAlign<output_height=2, output_width=3, spatial_scale=0.25>(x, regions, images)
    column = Gather<axis=1>(top, first)  floats = Cast<to=1>(column)  rois = Concat<axis=1>(floats, regions)
    pooled = MaxRoiPool<pooled_shape=[2,2], spatial_scale=0.25>(x, rois) }"""


@pytest.mark.parametrize("reference", [True, pytest.param(False, marks=SLOW)])
def test_the_tail_of_a_detector(reference):
    numbers = {"limit": np.int64([10]), "first": np.int64([0]), "zero": np.array(0), "two": np.array(2)}
    model = parse(DETECTOR, **limits(20, 0.5, 0.8), **numbers)
    program, x = oc.compile(model, reference=reference), normal(1, 3, 20, 24)
    for count in (100, 7):
        given = detections(1, 3, count) | {"x": x}
        got, want = program(**given), run_onnxruntime(model, given)
        for name, values in want.items():
            assert_close(got[name], values, 1e-5)
    assert program(**given | {"scores": 0 * given["scores"]})["aligned"].shape == (0, 3, 2, 3)
