"""Gradients through ONNX's loops, branches and decided sizes, beside finite differences of ONNX Runtime."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.ir.control.regions import Regions
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.bodies import LoopBuilder
from ocannlc.passes.frontend.building.builder import Builder
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close
from tests.support.programs import run_onnxruntime

GROWING = """g (double[n] x, int64 most) => (double y) <int64[1] one = {1}, int64[1] zero = {0}> {
    last, rows = Loop(most, "", x) <body = step (int64 i, bool c, double[?] v) => (bool c2, double[?] w, double r) {
        c2 = Identity(c)  s = Sin(v)  head = Slice(x, zero, one)  more = Mul(head, head)  w = Concat<axis=0>(s, more)
        r = ReduceSumSquare<keepdims=0>(v)
    }>
    a = ReduceSum<keepdims=0>(rows)  b = ReduceSumSquare<keepdims=0>(last)  y = Add(a, b)
}"""
BRANCH = """g (double[n] x, int64 most) => (double y) <int64 two = {2}, double zero = {0}> {
    is_few = Less(most, two)
    z = If(is_few) <
        then_branch = t () => (double[?] a) { s = Sin(x)  a = Concat<axis=0>(s, x) },
        else_branch = e () => (double[?] b) {
            m = Greater(x, zero)  i = NonZero(m)  j = Transpose(i)  b = GatherND(x, j)
        }>
    y = ReduceSumSquare<keepdims=0>(z)
}"""
MASKED = """g (double[n] x, int64 most) => (double y) <double zero = {0}> {
    m = Greater(x, zero)  i = NonZero(m)  j = Transpose(i)  picked = GatherND(x, j)  s = Sin(picked)
    y = ReduceMean<keepdims=0>(s)
}"""
INDEXED = """g (double[n] x, int64 most) => (double y) <double start = {1}, bool go = {1}, double limit = {3}> {
    y = Loop(most, go, start) <body = step (int64 i, bool c, double v) => (bool again, double w) {
        cell = Gather(x, i)  s = Sin(v)  p = Mul(s, cell)  w = Add(p, v)  again = Less(w, limit)
    }>
}"""
SLICED = """g (double[n] x, int64 most) => (double y) <double start = {1}, int64[1] one = {1}, int64[1] two = {2}> {
    y = Loop(most, "", start) <body = step (int64 i, bool c, double v) => (bool c2, double w) {
        c2 = Identity(c)  first = Reshape(i, one)  end = Add(first, two)  window = Slice(x, first, end)
        p = Mul(window, v)  s = Sin(p)  w = ReduceSum<keepdims=0>(s)
    }>
}"""
MODELS = {
    "growing": GROWING,
    "branch": BRANCH,
    "masked": MASKED,
    "indexed": INDEXED,
    "sliced": SLICED,
}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_agree_with_differences(name):
    model, x = parse(MODELS[name], 17), np.array([0.7, -0.4, 1.3, 0.2])
    programs = [oc.compile(model, wrt="x", reference=reference) for reference in (True, False)]
    for most in (1, 4):

        def loss(cells, most=most):
            return run_onnxruntime(model, {"x": cells, "most": np.array(most)})["y"]

        expected = np.array([(loss(x + move) - loss(x - move)) / 2e-6 for move in np.eye(4) * 1e-6])
        for program in programs:
            assert_close(program(x=x, most=most)["grad.x"], expected, 1e-6)


@pytest.mark.parametrize("name", ["indexed", "sliced"])
def test_a_trip_that_reads_a_few_cells_does_not_write_a_whole_gradient(name):
    (entry,) = oc.compile(parse(MODELS[name], 17), dims={"n": 1000}, wrt="x", reference=True).entries
    scopes = Regions(entry).scopes
    assert not any(scopes[node.name] for node in entry.nodes if 1000 in node.shape)


def test_a_gradient_passes_through_pieces_that_a_loop_joins():
    builder = Builder()
    x = builder.adopt(oc.input("x", "2"), [2])
    loop = LoopBuilder(builder)
    state = loop.carried(x, changing=[0])
    loop.repeat({state: builder.concat([state * 2, x], 0)}, builder.scalar(3, DType.I64))
    # The pieces are x; 2x, x; and 4x, 2x, x.
    program = oc.compile((loop.joined(state).tensor ** 2).sum(), wrt="x")
    assert program(x=[1, -3])["grad.x"].tolist() == [54, -162]
