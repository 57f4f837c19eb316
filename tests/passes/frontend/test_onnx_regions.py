"""Operators that find their cells by data: regions, deformed windows, and the places of maxima."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator

import ocannlc as oc
from tests.passes.frontend.test_onnx_gradients import assert_gradients, normal
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close
from tests.support.programs import run_onnxruntime

# Among them are boxes that leave the image, one of no size, and one that is inside out.
BOXES = np.float32([[1.2, 0.7, 15.1, 11.3], [-7, -9, 30, 33], [4, 4, 4, 4], [9, 8, 3, 2], [11.1, 2.2, 25, 5]])
IMAGES = np.int64([1, 0, 0, 1, 1])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "ratio"), [(13, 0), (16, 0), (16, 2)])
def test_roi_align(mode, opset, ratio):
    node = f'RoiAlign<mode="{mode}", output_height=2, output_width=3, sampling_ratio={ratio}, spatial_scale=0.5>'
    model = parse(f"g (float[2,3,7,9] x, float[5,4] b, int64[5] i) => (float[] y) {{ y = {node}(x, b, i) }}", opset)
    given = {"x": normal(2, 3, 7, 9), "b": BOXES, "i": IMAGES}
    got = oc.compile(model, reference=True)(**given)["y"]
    np.testing.assert_allclose(got, run_onnxruntime(model, given)["y"], atol=1e-5)


@pytest.mark.parametrize("ratio", [2, pytest.param(0, marks=pytest.mark.slow)])
def test_roi_align_of_any_number_of_boxes_and_its_gradient(ratio):
    node = f"RoiAlign<output_height=2, output_width=3, sampling_ratio={ratio}>"
    model = parse(f"g (float[n,3,h,w] x, float[r,4] b, int64[r] i) => (float[] y) {{ y = {node}(x, b, i) }}")
    program, x = oc.compile(model, wrt=["x"]), normal(2, 3, 13, 17)
    for given in ({"x": x, "b": BOXES[:count], "i": IMAGES[:count]} for count in (5, 1, 0)):
        got, want = program(**given), run_onnxruntime(model, given)["y"]
        np.testing.assert_allclose(got["y"], want, atol=1e-5)
        # It is linear in x, so its gradient gives the sum for any other x.
        other = normal(2, 3, 17, 13).reshape(x.shape)
        total = run_onnxruntime(model, given | {"x": other})["y"].sum()
        assert (got["grad.x"] * other).sum() == pytest.approx(total, abs=1e-4)
    for image in (-1, 2):
        with pytest.raises(oc.InputError, match="not in the batch"):
            program(x=x, b=BOXES[:1], i=[image])


def test_max_roi_pool():
    node = "MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>"
    model = parse(f"g (float[2,3,7,9] x, float[5,5] b) => (float[] y) {{ y = {node}(x, b) }}")
    given = {"x": normal(2, 3, 7, 9), "b": np.column_stack([IMAGES, BOXES]).astype("f4")}
    got = oc.compile(model, reference=True)(**given)["y"]
    assert_close(got, run_onnxruntime(model, given)["y"])


@pytest.mark.parametrize("reference", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_deformed_convolution_of_any_size(reference):
    model = parse(
        """g (float[n,4,h,w] x, float[n,24,a,b] offsets, float[n,12,a,b] mask) => (float[] y) {
        y = DeformConv<group=2, offset_group=2, strides=[2,1], dilations=[1,2], pads=[1,0,0,2]>(x, k, offsets, c, mask)
        }""",
        k=normal(6, 2, 2, 3),
        c=normal(6),
    )
    given = {"x": normal(2, 4, 5, 4), "offsets": 2 * normal(2, 24, 3, 2), "mask": normal(2, 12, 3, 2)}
    program = oc.compile(model, reference=reference)
    np.testing.assert_allclose(program(**given)["y"], ReferenceEvaluator(model).run(None, given)[0], atol=1e-5)
    assert program(**{name: array[:0] for name, array in given.items()})["y"].shape == (0, 6, 3, 2)


@pytest.mark.parametrize("spread", [0, 2])
def test_gradients_of_a_deformed_convolution(spread):
    def twin(x, k, offsets):
        places = torch.arange(2)[:, None] + torch.arange(4) + offsets
        grid = torch.stack([places / 2 - 1, torch.zeros_like(places)], -1)
        return torch.einsum("nctp,fct->nfp", F.grid_sample(x[:, :, None], grid, align_corners=True), k)

    text = "g (float[2,3,5] x, float[4,3,2] k, float[2,2,4] offsets) => (float[] y) { y = DeformConv(x, k, offsets) }"
    assert_gradients(parse(text), twin, x=normal(2, 3, 5), k=normal(4, 3, 2), offsets=spread * normal(2, 2, 4))


@pytest.mark.parametrize(
    ("space", "attributes", "reference"),
    [
        ((7, 6), "kernel_shape=[3,2], pads=[1,1,1,0], strides=[2,2], ceil_mode=1", False),
        ((9,), "kernel_shape=[3], dilations=[2]", True),
        ((4, 3, 5), "kernel_shape=[2,2,3], storage_order=1, pads=[1,0,1,0,1,0]", True),
    ],
)
def test_places_of_maxima(space, attributes, reference):
    axes = ",".join("hwd"[: len(space)])
    model = parse(f"g (float[n,3,{axes}] x) => (float[] y, int64[] i) {{ y, i = MaxPool<{attributes}>(x) }}")
    # Cells tie with each other, and with the zeros that a load reads in the padding.
    x = normal(2, 3, *space).round().clip(max=0)
    program = oc.compile(model, reference=reference)
    np.testing.assert_equal(dict(program(x=x)), run_onnxruntime(model, {"x": x}))
    assert program(x=x[:0])["i"].size == 0


def test_unpooling_and_its_gradient():
    model = parse("""g (float[n,3,h,w] x) => (float[] y) { p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        size = Shape(x)  y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, size) }""")

    def twin(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)

    assert_gradients(model, twin, x=normal(2, 3, 5, 6))


@pytest.mark.parametrize("index", [-1, 2])
def test_unpooling_fails_on_an_index_outside_its_result(index):
    model = parse("g (float[1,1,1] x, int64[1,1,1] i) => (float[] y) { y = MaxUnpool<kernel_shape=[2]>(x, i) }")
    with pytest.raises(oc.InputError, match="MaxUnpool"):
        oc.compile(model, reference=True)(x=[[[1]]], i=[[[index]]])
