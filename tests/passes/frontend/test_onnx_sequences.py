"""Sequences that are known when compiling, beside ONNX Runtime."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import onnx_backend
from tests.passes.frontend.test_onnx_compositions import compare
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close

NUMBERS = {"zero": 0, "one": 1, "three": 3, "back": -1, "first": -3, "lengths": [2, 0, 5]}
CONSTANTS = {name: np.array(value, np.int64) for name, value in NUMBERS.items()}


def test_splits_and_joins():
    body = """uneven = SplitToSequence<axis=-1>(x, three)  last = SequenceAt(uneven, back)
        listed = SplitToSequence<axis=1, keepdims=0>(x, lengths)  head = SequenceAt(listed, first)
        rows = SplitToSequence<axis=2, keepdims=0>(x)  stacked = ConcatFromSequence<axis=-2, new_axis=1>(rows)
        kept = SplitToSequence<axis=2>(x)  joined = ConcatFromSequence<axis=0>(kept)  count = SequenceLength(uneven)"""
    compare(
        "float[n,h,10] x", body, 20, "float last, float head, float stacked, float joined, int64 count", **CONSTANTS
    )


def test_insertions_and_erasures_leave_their_operand_as_it_was():
    body = """s = SequenceConstruct(a, b)  t = SequenceInsert(s, c, back)  u = SequenceInsert(t, c, three)
        v = SequenceInsert(u, a)  w = SequenceErase(v, zero)  x = SequenceErase(w)  same = Identity(x)
        y = ConcatFromSequence<axis=0>(same)  z = ConcatFromSequence<axis=0>(s)"""
    compare("float[n] a, float[h] b, float[w] c", body, 20, "float y, float z", **CONSTANTS)


def test_a_loop_fills_a_sequence():
    body = """rows = SplitToSequence(x)  count = SequenceLength(rows)  none = SequenceEmpty()
        all = Loop<body = step (int64 i, bool go, seq(float[]) before) => (bool again, seq(float[]) after) {
            again = Identity(go)  row = SequenceAt(rows, i)  after = SequenceInsert(before, row, zero)
        }>(count, going, none)
        y = ConcatFromSequence<axis=0>(all)"""
    compare("float[3,w] x", body, going=np.array(True), **CONSTANTS)


def test_data_gives_a_position_and_halves_keep_their_type():
    model = parse("g (float16[3,2] x, int64 i) => (float16[1,2] y) { s = SplitToSequence(x)  y = SequenceAt(s, i) }")
    prepared, x = onnx_backend.prepare(model), np.arange(6, dtype=np.float16).reshape(3, 2)
    for i in (0, -1):
        assert_close(prepared.run([x, np.int64(i)])["y"], x[[i]])


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        ("t = SplitToSequence<keepdims=0>(x, one)", oc.UnsupportedError, "disagree"),
        ("y = Identity(s)", oc.FormatError, "is declared as a tensor, and is a sequence"),
        ("t = SplitToSequence(x, zero)", oc.Error, "cannot have the length 0"),
        ("t = SplitToSequence(x, lengths)", oc.Error, "SplitToSequence node t"),
        ("y = SequenceAt(s, three)", oc.Error, "no position 3 in a sequence of 3"),
        ("e = SequenceEmpty()  t = SequenceErase(e)", oc.Error, "no position -1 in a sequence of 0"),
        ("e = SequenceEmpty()  y = ConcatFromSequence<axis=0>(e)", oc.Error, "its sequence is empty"),
        ("t = SequenceInsert(s, i)", oc.Error, "a sequence of f32 cannot hold a tensor of i64"),
        ("y = Relu(s)", oc.Error, "its input 's' must be a tensor"),
        ("y = SequenceAt(x, one)", oc.Error, "its input 'x' must be a sequence"),
    ],
)
def test_refusals_and_mistakes(body, error, cause):
    model = parse(f"g (float[3,n,2000] x, int64 i) => (float y) {{ s = SplitToSequence(x)  {body} }}", **CONSTANTS)
    with pytest.raises(error, match=cause):
        oc.from_onnx(model)
