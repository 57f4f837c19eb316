"""The scalar functions in each dialect, against the reference evaluator and against the CPU's bits."""

import itertools
import random

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import COMPARISONS, FUNCTIONS, MARKERS
from ocannlc.formats.ir.graph import Pointwise
from ocannlc.formats.tensors.arrays import is_float
from ocannlc.lang.tensor import make, pointwise
from tests.passes.codegen import test_halves as halves
from tests.passes.codegen.test_functions import edges
from tests.passes.test_reproducible import assert_same_bits, in_lanes, in_turn, tensors, uneven
from tests.support.gpu.dialects import ARCHS, with_reference

QUICK = {"opencl": [], "cuda": ["f32", "i8", "i64", "bool"], "hip": ["f64", "u16"], "metal": ["f32", "u64", "e4m3"]}


def every_function(backend, dtype, length):
    x, y = oc.input("a", length, dtype), oc.input("b", length, dtype)
    outputs = {f"to {other}": oc.cast(x, other) for other in DType if (backend, other) != ("metal", DType.F64)}
    for name, (arity, allowed) in FUNCTIONS.items():
        if dtype in allowed and name not in ("cast", "bitcast", "where", *MARKERS):
            result = DType.BOOL if name in COMPARISONS else dtype
            outputs[name] = make(Pointwise(name, (x.ref, y.ref)[:arity]), result, (x, y))
    return outputs


def stacked(outputs):
    """One kernel instead of many, since each costs a device's compiler a good part of a second."""
    labels = [f"n{number}" for number in range(len(outputs))]
    return oc.concat(f"{'; '.join(labels)} => {'^'.join(labels)}", *outputs)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        pytest.param(backend, dtype, marks=[] if str(dtype) in QUICK[backend] else pytest.mark.slow)
        for backend, dtype in itertools.product(ARCHS, DType)
        if (backend, dtype) != ("metal", DType.F64)
    ],
)
def test_every_function_and_cast_is_defined_on_every_operand(backend, dtype):
    a, b = map(np.array, zip(*itertools.product(edges(dtype), repeat=2), strict=True))
    outputs = every_function(backend, dtype, len(a))
    got, expected = (program(a=a, b=b) for program in with_reference(backend, outputs))
    for name, wanted in expected.items():
        assert got[name].dtype == wanted.dtype
        if is_float(wanted):
            np.testing.assert_allclose(got[name].astype("f8"), wanted.astype("f8"), rtol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], wanted, err_msg=name)


@pytest.mark.parametrize("backend", ARCHS)
def test_functions_give_the_bits_that_the_cpu_does(backend):
    every_magnitude = np.arange(0, 1 << 32, 400_009, np.uint32).view("f4")
    edges = np.float32([-0.0, np.inf, -np.inf, -1])
    values = np.concatenate([every_magnitude, np.linspace(-110, 110, 4001, dtype="f4"), edges])
    x, keys = oc.input("x", len(values)), {"numerics.reorder": False}
    names = ("exp", "log", "log1p", "tanh", "erf", "sigmoid", "sqrt", "round")
    # The last would differ if its product were contracted into its difference.
    model = {"out": stacked([*(pointwise(name, x) for name in names), x * 0.37 - x / 3])}
    assert_same_bits(with_reference(backend, model, keys)[0](x=values), oc.compile(model, set=keys)(x=values))


@pytest.mark.parametrize("backend", ARCHS)
@np.errstate(all="ignore")
def test_narrow_floats_convert_as_numpy_does(backend):
    inputs, model, expected = {}, {}, {}
    for kind, wide in itertools.product(halves.KINDS, ["f4"] if backend == "metal" else ["f4", "f8"]):
        cases = halves.boundaries(kind, wide)
        cases = inputs[name := f"{kind}_{wide}"] = cases[:: 1 if len(cases) < 2000 else 13]
        model[name] = oc.cast(oc.input(name, len(cases), cases.dtype.name), kind)
        expected[name] = cases.astype(halves.KINDS[kind])
    inputs |= {kind: halves.every_pattern(kind) for kind in halves.KINDS}
    model |= {f"from {kind}": oc.cast(oc.input(kind, len(inputs[kind]), kind), "f32") for kind in halves.KINDS}
    expected |= {f"from {kind}": inputs[kind].astype("f4") for kind in halves.KINDS}
    got = with_reference(backend, model)[0](**inputs)
    for name, wanted in expected.items():
        halves.assert_same_bits(got[name], wanted)


@pytest.mark.parametrize("backend", ARCHS)
def test_any_schedule_sums_in_the_canonical_order(backend):
    inputs = {"x": uneven(0, (5, 2100)), "w": uneven(1, (2100, 19))}
    x, w = tensors(inputs)
    model = {"product": oc.einsum("ik;kj=>ij", x, w), "squares": oc.einsum("ik;ik=>i", x, x)}
    x, w = (array.astype("f8") for array in inputs.values())
    expected = {"product": in_turn(in_turn((x[:, None] * w.T).reshape(5, 19, 3, 700))), "squares": in_lanes(x * x)}
    for seed in (None, random.Random(backend).randrange(99)):
        assert_same_bits(with_reference(backend, model, {"numerics.reorder": False}, seed)[0](**inputs), expected)


def test_f64_is_refused_where_the_device_has_none():
    with pytest.raises(oc.UnsupportedError, match=r"computes in f64.*train\.scalars=f32"):
        with_reference("metal", oc.input("x", "3", "f64") + 1)
