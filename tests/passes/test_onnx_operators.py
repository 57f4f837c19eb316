"""ONNX's own node cases: each one passes, or is refused for a documented reason. None may be wrong."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import ocannlc as oc
from ocannlc.passes.frontend.onnx.importer import OPERATORS

with warnings.catch_warnings(action="ignore"):
    CASES = [
        case
        for case in collect_testcases(None)
        if case.model and len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPERATORS
    ]


# the cases that may be refused: the reason
REFUSALS = {
    ".*": r"the element type (B?FLOAT16|FLOAT[48]E\w+|U?INT[24]|STRING) is not supported",
    "test_identity_(opt|sequence)": "it is not a tensor of known rank",
    "test_.*pad.*": "mode=(edge|reflect|wrap) is not supported",
    "test_maxpool_with_argmax.*": "the output of indices is not supported",
    "test_training_dropout.*|test_batchnorm.*training_mode": "training mode is not supported",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "ONNX and its runtimes disagree.*",
}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def compiled(case, arrays):
    """Shapes and axes must be known when compiling, so inputs become constants, the last first, until it does."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    while True:
        try:
            return model, oc.compile(model)
        except oc.UnsupportedError as error:
            if not arrays or not ("only at run time" in str(error) or "training mode" in str(error)):
                raise
            name, values = arrays.popitem()
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_node_cases(operator):
    passed = []
    for case in (case for case in CASES if case.model.graph.node[0].op_type == operator):
        ((given, expected),) = case.data_sets
        arrays = {port.name: as_array(value) for port, value in zip(case.model.graph.input, given, strict=True)}
        try:
            model, program = compiled(case, arrays)
        except oc.UnsupportedError as error:
            allowed = "|".join(reason for cases, reason in REFUSALS.items() if re.fullmatch(cases, case.name))
            for refusal in str(error).split("; "):
                assert re.fullmatch(allowed, refusal.partition(": ")[2]), f"{case.name}: {refusal}"
            continue
        for got in (program(**arrays), oc.compile(model, reference=True)(**arrays)):
            for values, wanted in zip(got.values(), map(as_array, expected), strict=True):
                assert (values.dtype, values.shape) == (wanted.dtype, wanted.shape), case.name
                np.testing.assert_allclose(values, wanted, case.rtol, case.atol, err_msg=case.name)
        passed.append(case.name)
    assert passed
