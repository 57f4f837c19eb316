"""Single operators whose lanes are shuffled, separated or unrolled: right at random sizes, and inside their buffers."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ocannlc as oc
from ocannlc.passes.codegen import listing
from tests.fuzz.guards import GuardedProgram
from tests.support import TARGETS, assert_close, stages

SEEDS = range(4)


def model_of(signature, nodes):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {signature} {{ {nodes} }}')


def checked(nodes, seed, **inputs):
    """Compares with ONNX Runtime, on targets in turn, and gives the schedule."""
    ports = (f"{'float' if x.dtype.kind == 'f' else 'int64'}{list(x.shape)} {name}" for name, x in inputs.items())
    model = model_of(f"({', '.join(ports)}) => (float[] y)", nodes)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    units, settings = stages(model, cpu_target=list(TARGETS)[seed % len(TARGETS)], threads=2)
    assert_close(GuardedProgram(units[-1], settings, at_end=seed < 2)(**inputs)["y"], expected)
    return units[-1].program


def floats(rng, *ranges):
    return rng.standard_normal([rng.integers(*each) for each in ranges], np.float32)


def names(program):
    return [nest.stage.name for _, nest in program.entries[0].nests()]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_pools(operator, seed):
    rng = np.random.default_rng([seed, len(operator)])
    taps, stride, pad = [2, 3, 7, 9][seed], rng.integers(1, 4) if seed < 2 else 2, rng.integers(2)
    options = f"kernel_shape = [{taps}, {taps}], strides = [{stride}, {stride}], pads = {[int(pad)] * 4}"
    program = checked(f"y = {operator}<{options}>(x)", seed, x=floats(rng, (1, 3), (1, 4), (20, 40), (40, 90)))
    assert any(name.endswith("_lines") for name in names(program)) == (taps > 3)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resampling(mode, seed):
    scale = [0.3, 0.6, 1.5, 2.0][seed]
    nodes = f's = Constant<value_floats = [1., 1., {scale}, {scale}]>() y = Resize<mode = "{mode}">(x, "", s)'
    checked(nodes, seed, x=floats(np.random.default_rng(seed), (1, 2), (2, 3), (10, 20), (10 + 20 * seed, 90)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("length", [5, 16, 31, 33, 200])
def test_lookups_that_are_near_in_some_vectors_and_far_in_others(length, seed):
    rng = np.random.default_rng([seed, length])
    near, far = np.sort(rng.integers(max(length - 20, 0), length, 32)), rng.integers(-length, length, 21)
    checked("y = Gather<axis = 1>(x, i)", seed, x=floats(rng, (3, 4), (length, length + 1)), i=np.append(near, far))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("axis", [0, 1])
def test_running_totals(axis, seed):
    nodes = f"a = Constant<value_int = {axis}>() y = CumSum<exclusive = {seed % 2}, reverse = {seed // 2}>(x, a)"
    checked(nodes, seed, x=floats(np.random.default_rng([seed, axis]), (9, 150), (9, 70)))


def test_a_running_total_keeps_an_infinity_from_the_cells_before_it():
    x = np.ones((27, 20), np.float32)
    x[13, 3], x[21, 4] = np.inf, np.nan
    model = model_of("(float[27, 20] x) => (float[] y)", "a = Constant<value_int = 0>() y = CumSum(x, a)")
    np.testing.assert_array_equal(oc.compile(model)(x=x)["y"], np.cumsum(x, 0))


@pytest.mark.parametrize("seed", SEEDS)
def test_transposes_and_scatters_of_short_rows(seed):
    rng = np.random.default_rng(seed)
    checked(f"y = Transpose<perm = {rng.permutation(4).tolist()}>(x)", seed, x=floats(rng, *[(3, 19)] * 4))
    x = floats(rng, (20, 70), (1, 6))
    rows, terms = rng.integers(len(x), size=(9, 1)), floats(rng, (9, 10), (x.shape[1], x.shape[1] + 1))
    checked('y = ScatterND<reduction = "add">(x, i, u)', seed, x=x, i=rows, u=terms)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_a_strided_pool_gathers_nothing(target):
    model = model_of("(float[1, 3, 40, 99] x) => (float[] y)", "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(x)")
    program = stages(model, cpu_target=target)[0][-1].program
    code = "".join(listing(program, program.target, assembly=True))
    assert "vmaxps" in code
    assert "gather" not in code
    assert "vinsertps" not in code


def test_a_softmax_over_long_rows_is_one_kernel():
    model = model_of("(float[64, 20000] x) => (float[] y)", "y = Softmax(x)")
    assert len(stages(model, cpu_target="x86-64-v4", threads=2)[0][-1].program.entries[0].kernels) == 1


def test_equal_tables_of_sines_are_computed_once():
    nodes = " ".join(f"a{n} = Mul(x, x) s{n} = Sin(a{n}) m{n} = MatMul(s{n}, w)" for n in (1, 2)) + " y = Mul(m1, m2)"
    rng = np.random.default_rng(0)
    program = checked(nodes, 0, x=floats(rng, (20, 21), (32, 33)), w=floats(rng, (32, 33), (40, 41)))
    steps = [step for _, nest in program.entries[0].nests() for step in nest.stage.body]
    assert [getattr(step, "function", "") for step in steps].count("sin") == 1
