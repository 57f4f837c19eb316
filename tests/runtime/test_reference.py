"""The reference evaluator works in float64, and still finds the whole numbers that a model's own types give."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from tests.passes.schedule.test_near_lanes import model_of
from tests.support import shell, write
from tests.support.programs import run_onnxruntime

# The buckets of relative positions, as in T5 and MPNet.
BUCKETS = """
    eight = Constant<value_float = 8.0>()  log16 = Constant<value_float = 2.7725887>()
    n = Cast<to = 1>(distance)  ratio = Div(n, eight)  log = Log(ratio)  share = Div(log, log16)  b = Mul(share, eight)
"""


@pytest.mark.parametrize("last", ["at = Cast<to = 7>(b)  y = Gather(table, at)", "y = Floor(b)"])
def test_a_float_becomes_a_whole_number_as_its_own_type_has_it(last):
    model = model_of("(int64[3] distance, float[9] table) => (float[3] y)", BUCKETS + last)
    inputs = {"distance": np.array([16, 32, 50]), "table": np.arange(9, dtype=np.float32)}
    assert run_onnxruntime(model, inputs)["y"].tolist() == [2, 4, 5]
    assert oc.compile(model, reference=True)(**inputs)["y"].tolist() == [2, 4, 5]
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", **inputs)
    write("fixture.yaml", "source: model.onnx\ninputs: inputs.npz\n")
    shell("ocannlc check .")
