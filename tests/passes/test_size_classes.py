"""The sizes that a free program is tuned for."""

import numpy as np
from onnx import numpy_helper

from ocannlc.formats.ir.calls import symbols_for
from tests.passes.schedule.test_near_lanes import model_of
from tests.support import stages


def variants_of(signature, nodes, **weights):
    """Each variant's name, and its typical sizes."""
    model = model_of(signature, nodes)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.ones(shape, "f4"), name) for name, shape in weights.items()
    )
    (_, shaped, *_), _ = stages(model, schedule_search="none")
    return {entry.name: {size.name: size.typical for size in symbols_for(entry)} for entry in shaped.program.entries}


def test_speech_is_tuned_for_one_long_signal_and_not_for_many_of_one_frame():
    nodes = "a = Conv<strides = [20]>(x, first)  y = Conv<strides = [16]>(a, second)"
    found = variants_of(
        "(float[batch, 1, n] x) => (float[batch, 32, ?] y)", nodes, first=(32, 1, 40), second=(32, 32, 16)
    )
    assert found == {"main": {"batch": 1, "n": 16385}}


def test_an_image_is_tuned_for_its_usual_sides_whatever_its_strides():
    nodes = "y = Conv<strides = [32, 32]>(x, patch)"
    found = variants_of("(float[1, 3, h, w] x) => (float[1, 8, ?, ?] y)", nodes, patch=(8, 3, 32, 32))
    assert found == {"main": {"h": 257, "w": 257}}


def test_a_running_total_of_positions_does_not_make_a_text_a_signal():
    nodes = "one = Constant<value_int = 1>()  at = CumSum(mask, one)  placed = Add(x, at)  y = MatMul(placed, w)"
    found = variants_of("(float[1, n, 512] x, float[1, n, 1] mask) => (float[1, n, 512] y)", nodes, w=(512, 512))
    assert found == {"n=0..23": {"n": 11}, "n=24..": {"n": 129}}
