"""ONNX's own node cases: each one passes, or is refused for a documented reason. None may be wrong."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import ocannlc as oc
from ocannlc import onnx_backend
from ocannlc.passes.frontend.onnx.functions import nodes_within
from ocannlc.passes.frontend.onnx.table import SUPPORTED, with_current_table
from tests.support import ROOT
from tests.support.programs import run_onnxruntime

PASSING = 2101
MANUAL = (ROOT / "docs/reference/onnx.md").read_text()

# the cases that may be refused: the reason
REFUSALS = {
    ".*": r"the element type (FLOAT[46]E\w+|FLOAT8E\w+(FNUZ|M0)|STRING) is not supported",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "ONNX and its runtimes disagree.*",
    "test_scatter.*_mean_integer": "reduction=mean of i64 is not supported",
}
# These store the rounding errors of an f32 transform, which exceed their tolerance where the answer is 0.
INEXACT = {"test_dft_inverse", "test_dft_inverse_opset19"}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def arrays(values):
    return [onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def check_refusal(name, error):
    allowed = "|".join(reason for names, reason in REFUSALS.items() if re.fullmatch(names, name))
    for refusal in str(error).split("; "):
        subject, _, reason = refusal.partition(": ")
        if subject == "the model uses operators that are not supported":
            assert not SUPPORTED & set(re.findall(r"[\w.]+", reason)), name
        else:
            assert re.fullmatch(allowed, reason), f"{name}: {refusal}"


def is_random(case):
    """Whether it stores one draw of NumPy's generator. ONNX does not fix the draws, so other tests check their laws."""
    return re.match("test_bernoulli|test_training_dropout(?!_zero_ratio)", case.name)


def expected_of(case, given, stored):
    if case.name in INEXACT:
        exact = np.fft.ifft(arrays(given)[0].astype("f8") @ [1, 1j], axis=1)
        return [np.stack([exact.real, exact.imag], -1).astype("f4")]
    return arrays(stored)


def assert_as_stored(case, got, expected):
    """ONNX's runner checks neither a sequence's length nor its items' ranks, and fails on an item that is a scalar."""
    for found, stored in zip(got, expected, strict=True):
        assert isinstance(found, list) == isinstance(stored, list)
        items = (stored, found) if isinstance(stored, list) else ([stored], [found])
        Runner.assert_similar_outputs(*items, case.rtol, case.atol)


def check(case, **options):
    prepared = onnx_backend.prepare(case.model, **options)
    for given, stored in case.data_sets:
        try:
            got, expected = prepared.run(arrays(given)), expected_of(case, given, stored)
            if is_random(case):
                assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in expected]
            else:
                assert_as_stored(case, got, expected)
        except (AssertionError, oc.Error) as error:
            error.add_note(case.name)
            raise


def operators_of(name):
    return {node.op_type for node in nodes_within(cases()[name].model.graph.node)}


def passing(names):
    passed = []
    for name in names:
        try:
            check(cases()[name])
            passed.append(name)
        except oc.UnsupportedError as error:
            check_refusal(name, error)
    # The reference evaluator computes in f64, where a quantizer breaks a tie of f32 the other way.
    for name in [name for name in passed if "dynamicquantize" not in name][::12]:
        check(cases()[name], reference=True)
    return passed


def test_every_thirtieth_node_case_and_one_of_each_operator():
    covered = set().union(*map(operators_of, passing(sorted(cases())[::30])))
    # These have no cases.
    covered |= {"RandomUniform", "RandomNormal", "RandomNormalLike", "Multinomial", "MaxRoiPool"}
    covered |= {"SequenceErase", "ConcatFromSequence"}
    # These have no schema and so no cases, and are tested as dialects.
    covered |= {name for name in SUPPORTED if not onnx.defs.has(name)}
    for name in sorted(cases(), key=len):
        if (operators_of(name) - covered) & SUPPORTED and passing([name]):
            covered |= operators_of(name)
    assert covered >= SUPPORTED


@pytest.mark.slow
def test_all_node_cases():
    assert sum(not is_random(cases()[name]) for name in {*passing(sorted(cases()))} - INEXACT) == PASSING


def test_f16_is_rounded_by_a_cast_and_not_between_nodes_as_in_onnxruntime():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        g (float16[1] a, float16[1] b, float[1] c) => (float16[1] chained, float[1] cast) {
            sum = Add(a, b)  chained = Sub(sum, a)  half = Cast<to=10>(c)  cast = Cast<to=1>(half) }""")
    given = {"a": np.float16([2048]), "b": np.float16([1]), "c": np.float32([2049])}
    for got in (oc.compile(model)(**given), run_onnxruntime(model, given)):
        assert got == {"chained": 1, "cast": 2048}


def test_the_standard_runner_accepts_the_back_end():
    with warnings.catch_warnings(action="ignore"):
        tests = Runner(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    for name in ("test_reshape_negative_dim_cpu", "test_if_cpu", "test_top_k_cpu"):
        result = tests(name).run()
        assert (result.testsRun, result.errors, result.failures, result.skipped) == (1, [], [], [])


def test_the_manual_lists_the_operators():
    assert with_current_table(MANUAL) == MANUAL, (
        "run `python -m ocannlc.passes.frontend.onnx.table docs/reference/onnx.md`"
    )
    assert set(re.findall(r"[\w.]+", MANUAL.partition("<!-- operators")[2].partition("<!-- end")[0])) >= SUPPORTED
