"""ONNX's node cases with their axes made free. One object serves a case's own sizes, and others too."""

from collections import Counter
from contextlib import suppress
from copy import deepcopy

import numpy as np
import pytest
from onnx.backend.test.runner import Runner

import ocannlc as oc
from ocannlc.lang.collect import collect
from ocannlc.passes.frontend.building.builder import UnknownValuesError
from ocannlc.passes.frontend.onnx.importer import import_model
from ocannlc.passes.frontend.selection import Selection, inputs_behind_sizes
from tests.passes.frontend.test_onnx_import import parse
from tests.passes.frontend.test_onnx_operators import arrays, cases, expected_of, is_random
from tests.support import assert_close
from tests.support.programs import run_onnxruntime


def with_free_axes(model, given, fixed):
    """Axes of one size get one name."""
    model = deepcopy(model)
    for port in model.graph.input:
        for dim, size in zip(port.type.tensor_type.shape.dim, given[port.name].shape, strict=False):
            if size > 1 and port.name not in fixed:
                dim.dim_param = f"n_{size}"
    for port in model.graph.output:
        port.type.tensor_type.ClearField("shape")
    return model


def is_shape_like(name, given):
    return given[name].dtype == np.int64 or name == "scales"


def compiled(case, given):
    """Shape-like inputs are fixed. Other tests leave them to data."""
    fixed = {}
    while True:
        try:
            graph = collect(*import_model(case.model, {}, Selection(fixed)))
            fixed |= {name: given[name] for name in inputs_behind_sizes(graph) if is_shape_like(name, given)}
            return oc.compile(model := with_free_axes(case.model, given, fixed), fix=fixed), model
        except UnknownValuesError as error:
            if not error.inputs:
                raise
            fixed |= {name: given[name] for name in error.inputs}


def as_programs_give(array):
    """Integers of 2 or 4 bits come as bytes."""
    name = array.dtype.name
    return array.astype(name[:-1] + "8") if name in ("int2", "uint2", "int4", "uint4") else array


def outcome(case):
    given, expected = arrays(case.data_sets[0][0]), expected_of(case, *case.data_sets[0])
    ports = (*case.model.graph.input, *case.model.graph.output)
    if is_random(case) or not all(port.type.HasField("tensor_type") for port in ports):
        return "refused"
    given = {port.name: np.asarray(value) for port, value in zip(case.model.graph.input, given, strict=False)}
    try:
        program, model = compiled(case, given)
        results = program(**{name: given[name] for name in program.inputs})
    except oc.Error:
        return "refused"
    Runner.assert_similar_outputs([*map(as_programs_give, expected)], list(results.values()), case.rtol, case.atol)
    found = "own sizes"
    try:
        Runner.assert_similar_outputs(expected, list(run_onnxruntime(model, given).values()), case.rtol, case.atol)
    except Exception:
        # ONNX Runtime lacks the operator, or departs from the standard.
        return found
    for more in (-1, 14):
        shapes = {
            name: [
                size + more if isinstance(free, str) else size
                for size, free in zip(given[name].shape, port.shape, strict=True)
            ]
            for name, port in program.inputs.items()
        }
        if max(map(np.prod, shapes.values()), default=0) > 1 << 16:
            continue
        other = {name: np.resize(given[name], shape) for name, shape in shapes.items()}
        wanted = None
        with suppress(Exception):
            wanted = run_onnxruntime(model, given | other)
        if wanted and "tf_crop" in case.name and wanted["Y"].shape == other["X"].shape:
            # ONNX Runtime then copies its input, and ignores the region.
            continue
        with suppress(oc.InputError):
            results = program(**other)
            for got, right in zip(results.values(), wanted.values(), strict=True) if wanted else ():
                scale = np.abs(right[np.isfinite(right)]).max(initial=0) if right.dtype.kind == "f" else 0
                np.testing.assert_allclose(got, right, 10 * case.rtol, 1e-3 * scale, strict=True)
                found = "other sizes"
    return found


def tally(names):
    counts = Counter()
    for name in names:
        try:
            counts[outcome(cases()[name])] += 1
        except Exception as error:
            error.add_note(name)
            raise
    return counts


def test_many_free_axes_are_not_taken_for_a_huge_tensor():
    text = """g (float[a,b,c,d,e,f,g,h] x) => (float[] y) {
        p = Softmax<axis=0>(x)  q = Softmax<axis=1>(p)  m = Mul(p, q)  line = Flatten<axis=0>(m)  y = Softmax(line)
    }"""
    given = {"x": np.random.default_rng(0).standard_normal((2, 3, 1, 2, 3, 2, 1, 5), np.float32)}
    assert_close(oc.compile(parse(text))(**given)["y"], run_onnxruntime(parse(text), given)["y"])


def test_every_eightieth_node_case():
    # A transform of a free length compiles slowly, and has tests of its own.
    counts = tally(name for name in sorted(cases())[::80] if not name.startswith(("test_dft", "test_stft")))
    assert counts["other sizes"] > counts.total() / 3, counts


@pytest.mark.slow
def test_every_node_case():
    counts = tally(sorted(cases()))
    assert counts["other sizes"] > counts.total() / 3, counts
