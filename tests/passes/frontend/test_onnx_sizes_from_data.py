"""Shape-like inputs that stay inputs, so that each call decides the sizes."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.lang.collect import collect
from ocannlc.passes.frontend.onnx.importer import import_model
from ocannlc.passes.frontend.selection import Selection, inputs_behind_sizes
from tests.passes.frontend.test_onnx_import import parse
from tests.passes.frontend.test_onnx_operators import arrays, assert_as_stored, cases, expected_of, is_random


def has_sizes_from_data(case):
    try:
        return bool(inputs_behind_sizes(collect(*import_model(case.model, {}, Selection())))) and not is_random(case)
    except oc.UnsupportedError:
        return False


def check(case, **options):
    program = oc.compile(case.model, **options)
    for given, stored in case.data_sets:
        results = program(**{port.name: x for port, x in zip(case.model.graph.input, arrays(given), strict=True)})
        got = [results[port.name] for port in case.model.graph.output]
        assert_as_stored(case, got, expected_of(case, given, stored))


@pytest.mark.parametrize("name", ["reshape_zero_and_negative_dim", "split_zero_size_splits_opset18", "tile"])
def test_a_node_case_in_native_code(name):
    case = cases()[f"test_{name}"]
    assert has_sizes_from_data(case)
    check(case)


@pytest.mark.slow
def test_every_node_case():
    chosen = list(filter(has_sizes_from_data, cases().values()))
    assert len(chosen) > 100
    for case in chosen:
        try:
            check(case, reference=True)
        except (AssertionError, oc.Error) as error:
            error.add_note(case.name)
            raise


def test_the_known_part_of_a_shape_stays_known():
    text = """g (float[n] x, int64[1] count, float[3,1] z) => (float[?,?] y) <int64[1] one = {1}, int64 none = {-1}> {
        shape = Concat<axis=0>(one, count)  is_kept = Equal(shape, none)  wanted = Where(is_kept, one, shape)
        row = Reshape(x, wanted)  y = Add(row, z)
    }"""
    program = oc.compile(parse(text), reference=True)
    assert program(x=[1, 2], count=[2], z=[[0], [10], [20]])["y"].tolist() == [[1, 2], [11, 12], [21, 22]]


def test_pieces_must_cover_their_axis():
    program = oc.compile(parse("g (float[5] x, int64[2] by) => (float[?] a, float[?] b) { a, b = Split(x, by) }"))
    assert [piece.tolist() for piece in program(x=np.arange(5), by=[1, 4]).values()] == [[0], [1, 2, 3, 4]]
    with pytest.raises(oc.InputError, match="the pieces of the Split node a do not add up"):
        program(x=np.arange(5), by=[1, 3])


@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_range_needs_a_step(kind):
    program = oc.compile(parse(f"g ({kind} a, {kind} b, {kind} by) => ({kind}[?] y) {{ y = Range(a, b, by) }}"))
    assert program(a=7, b=0, by=-3)["y"].tolist() == [7, 4, 1]
    with pytest.raises(oc.InputError, match="the delta of the Range node y is 0"):
        program(a=1, b=1, by=0)
