"""Each scalar function is in every table that docs/guides/add-an-operator.md names. A failure says which lacks it."""

import inspect

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import CASTS, COMPARISONS, FUNCTIONS, MARKERS
from ocannlc.lang import elementwise
from ocannlc.lang.tensor import pointwise
from ocannlc.passes.codegen.common import functions as generated
from ocannlc.passes.codegen.gpu.dialects import DIALECTS
from ocannlc.passes.grad.elementwise import RULES
from ocannlc.passes.schedule import model
from ocannlc.runtime.reference import arithmetic
from tests.support import ROOT

COMPUTED = FUNCTIONS.keys() - {*CASTS, *MARKERS}
OF_FLOATS = {name for name in COMPUTED if DType.F64 in FUNCTIONS[name][1]} - {*COMPARISONS}
ONE_OPERATION = {
    *("neg", "abs", "relu", "floor", "ceil", "round", "add", "sub", "mul", "where", "second"),
    *("and", "or", "xor", "not", "shl", "shr", *COMPARISONS),
}


def require(names, table, place):
    missing = sorted({*names} - {*table})
    assert not missing, f"add {', '.join(missing)} to {place}"


def test_the_reference_evaluator_has_each():
    require(COMPUTED, arithmetic._FUNCTIONS, "_FUNCTIONS in ocannlc/runtime/reference/arithmetic.py")


def test_each_has_code():
    for_any_float = {*generated._OF_ANY_TYPE, *generated._PRIMITIVES}
    place = "_OF_ANY_TYPE in passes/codegen/common/functions.py"
    require(OF_FLOATS, for_any_float, place)
    require(COMPUTED, {*for_any_float, *generated._OF_INTEGERS}, place)


def test_hip_has_its_own_name_for_each_of_the_c_library():
    in_c = ("fmod" if name == "rem" else name for name in generated._IN_C_LIBRARY)
    require(in_c, DIALECTS["hip"].renamed, "_HIP_LIBRARY in passes/codegen/gpu/dialects.py")


def test_each_has_a_price():
    place = "_OPERATIONS in passes/schedule/model.py, or to ONE_OPERATION here if it is one instruction"
    require(COMPUTED, {*model._OPERATIONS, *ONE_OPERATION}, place)


def test_each_of_floats_has_a_gradient_rule_for_each_operand():
    complete = (name for name, rules in RULES.items() if len(rules) == FUNCTIONS[name][0])
    require(OF_FLOATS, complete, "RULES in passes/grad/elementwise.py, with a rule for each operand")


@pytest.mark.parametrize("name", sorted(OF_FLOATS & RULES.keys() - {"where"}))
def test_a_gradient_rule_matches_finite_differences(name):
    # No point is near a jump or a tie. Those outside the function's domain are left out.
    points = {"a": np.array([-2.3, -0.7, 0.3, 0.8, 1.9, 3.4]), "b": np.array([1.4, -1.2, 0.9, -0.35, 0.6, 2.2])}
    points, step = dict(list(points.items())[: FUNCTIONS[name][0]]), 1e-6
    operands = [oc.input(key, 6, "f64") for key in points]
    # With the sum, there is a gradient even where the function passes none.
    program = oc.compile(pointwise(name, *operands) + sum(operands), wrt=list(points), reference=True)
    for key, point in points.items():
        above, below = (program(**points | {key: point + move})["out"] for move in (step, -step))
        slope = (above - below) / (2 * step)
        inside = np.isfinite(slope)
        assert inside.any()
        np.testing.assert_allclose(program(**points)[f"grad.{key}"][inside], slope[inside], rtol=1e-6, atol=1e-8)


def test_the_language_offers_and_documents_each_of_its_own():
    functions = inspect.getmembers(elementwise, inspect.isfunction)
    public = {name: f for name, f in functions if f.__module__ == elementwise.__name__ and not name.startswith("_")}
    require(public, dir(oc), "_HOMES in ocannlc/__init__.py")
    unary = (name for name, function in public.items() if len(inspect.signature(function).parameters) == 1)
    methods = (name for name in public if hasattr(oc.input("x", 1), name))
    require(unary, methods, "_ELEMENTWISE in ocannlc/lang/numpy_style.py")
    guide = (ROOT / "docs/guides/language.md").read_text(encoding="utf-8")
    documented = (name for name in public if f"`{name}`" in guide or f"oc.{name}" in guide)
    require(public.keys() - {"detach", "unless_evaluating", "unless_training"}, documented, "docs/guides/language.md")
