"""Loops, branches and sizes that data decides, beside ONNX Runtime."""

import numpy as np
import pytest

import ocannlc as oc
from tests.passes.frontend.test_onnx_import import parse
from tests.support import inputs_for, stages
from tests.support.control import assert_all_give, at_every_stage
from tests.support.programs import run_onnxruntime


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(text, *calls, **initializers):
    model = parse(text, 17, **initializers)
    programs = at_every_stage(model)
    for call in calls:
        given = {name: np.asarray(value) for name, value in call.items()}
        assert_all_give(programs, given, run_onnxruntime(model, given))
    return programs


def assert_all_refuse(programs, message, **inputs):
    for program in programs:
        with pytest.raises(oc.InputError, match=message):
            program(**inputs)


def test_a_loop_counts_stops_stacks_and_swaps():
    text = """g (float[n,5] x, float[n,5] z, int64 most) => (float[n,5] a, float[n,5] b, float[?,n,5] s, int64[?] t)
    <bool go = {1}, float limit = {300}> {
        a, b, s, t = Loop(most, go, x, z) <body = step (int64 i, bool c, float[n,5] p, float[n,5] q)
            => (bool again, float[n,5] q, float[n,5] r, float[n,5] r2, int64 i2) {
            m = MatMul(q, w)  r = Add(m, p)  r2 = Identity(r)  i2 = Mul(i, i)
            total = ReduceL1<keepdims=0>(r)  again = Less(total, limit)
        }>
    }"""
    calls = [{"x": floats(n, 5), "z": floats(n, 5, seed=1), "most": most} for n, most in [(3, 1 << 62), (1, 2), (9, 1)]]
    programs = check(text, *calls, w=floats(5, 5, seed=2))
    for program in programs:
        results = program(x=floats(2, 5), z=floats(2, 5, seed=1), most=-3)
        assert results["s"].shape == (0, 2, 5)
        np.testing.assert_array_equal(results["a"], floats(2, 5))


def test_a_branch_may_give_a_loops_stack():
    text = """g (float[5] x, int64 most, bool loops) => (float[?,5] y) <int64[1] first = {0}> {
        y = If(loops) <
            then_branch = t () => (float[?,5] rows) {
                last, rows = Loop(most, "", x) <body = step (int64 i, bool c, float[5] v)
                    => (bool c2, float[5] w, float[5] row) { c2 = Identity(c)  w = Add(v, x)  row = Mul(v, v) }>
            },
            else_branch = e () => (float[?,5] one) { one = Unsqueeze(x, first) }>
    }"""
    check(text, *({"x": floats(5), "most": most, "loops": loops} for most, loops in [(3, True), (1, True), (3, False)]))


def test_a_state_may_grow_and_a_branch_may_lie_in_a_loop():
    text = """g (int64[n] x, int64 most) => (int64[?] y, int64[?,?] rows) <int64 two = {2}, int64[1] one = {1}> {
        y, rows = Loop(most, "", x) <body = step (int64 i, bool c, int64[?] v) => (bool c2, int64[?] w, int64[?] row) {
            c2 = Identity(c)  rest = Mod(i, two)  is_odd = Cast<to=9>(rest)
            w = If(is_odd) <
                then_branch = t () => (int64[?] longer) { sum = ReduceSum(v)  longer = Concat<axis=0>(v, sum) },
                else_branch = e () => (int64[?] more) { more = Add(v, i) }>
            start = Reshape(rest, one)  end = Add(start, one)  row = Slice(x, start, end)
        }>
    }"""
    programs = check(text, {"x": [1, 2], "most": 7}, {"x": [5, 1, 4], "most": 1})
    assert_all_refuse(programs, "the Loop node y", x=[1], most=2)


def test_what_a_branch_needs_of_sizes_is_asked_only_when_it_runs():
    text = """g (float[n] x, float[m] z, bool is_first) => (float[?] y) <int64[2] pairs = {-1, 2}, int64[1] one = {1}> {
        y = If(is_first) <
            then_branch = t () => (float[?] a) { a = Add(x, z) },
            else_branch = e () => (float[?] b) { r = Reshape(z, pairs)  b = ReduceSum<keepdims=0>(r, one) }>
    }"""
    programs = check(
        text, {"x": floats(3), "z": floats(3), "is_first": True}, {"x": floats(3), "z": floats(8), "is_first": False}
    )
    assert_all_refuse(programs, "gives the size", x=floats(3), z=floats(8), is_first=True)
    assert_all_refuse(programs, "gives the size 3", x=floats(3), z=floats(3), is_first=False)
    fixed = oc.compile(parse(text), dims={"n": 3, "m": 8})
    assert fixed(x=floats(3), z=floats(8), is_first=False)["y"].shape == (4,)
    assert_all_refuse([fixed], "a branch that its sizes do not fit", x=floats(3), z=floats(8), is_first=True)


def test_a_branch_that_is_not_taken_cannot_fail():
    text = """g (float[4] x, int64 i) => (float y) <int64 four = {4}> {
        is_inside = Less(i, four)
        y = If(is_inside) <then_branch = t () => (float a) { a = Gather(x, i) },
                           else_branch = e () => (float b) { b = Constant<value_float=7.0>() }>
    }"""
    programs = check(text, {"x": floats(4), "i": 2}, {"x": floats(4), "i": 40})
    assert_all_refuse(programs, "the index -9 is out of range", x=floats(4), i=-9)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("same = Gather(x, i)", "out of range"),
        ("same = Gather(x, two)", "range"),
        ("same = Div(two, i)", "zero"),
        ("at = Reshape(i, one)  all = ScatterElements(x, at, at)  same = ReduceSum<keepdims=0>(all)", "out of range"),
    ],
)
def test_a_loop_with_no_trips_checks_no_index_and_no_divisor(node, message):
    text = f"""g (int64[n] x, int64 i, int64 most) => (int64 y) <int64 two = {{2}}, int64[1] one = {{1}}> {{
        y = Loop(most, "", two) <body = step (int64 t, bool c, int64 total) => (bool c2, int64 more) {{
            c2 = Identity(c)  {node}  more = Add(total, same)
        }}>
    }}"""
    empty = np.zeros(0, np.int64)
    programs = check(text, {"x": [4, 5, 6], "i": 1, "most": 3}, {"x": empty, "i": 0, "most": 0})
    assert_all_refuse(programs, message, x=empty, i=0, most=1)


def test_sizes_decide_a_branch_when_they_are_fixed():
    text = """g (float[n] x) => (float[?] y) <int64 three = {3}> {
        size = Size(x)  is_short = Less(size, three)
        y = If(is_short) <then_branch = t () => (float[?] a) { a = Concat<axis=0>(x, x) },
                          else_branch = e () => (float[?] b) { b = Neg(x) }>
    }"""
    check(text, {"x": floats(2)}, {"x": floats(5)})
    entries = stages(parse(text), {"n": [2, 5]})[0][1].program.entries
    assert [(entry.has_control, entry.outputs[0].shape) for entry in entries] == [(False, (4,)), (False, (5,))]


def test_the_first_trip_does_not_decide_a_branch_on_a_size_that_grows():
    text = """g (float[2] x, int64 most) => (float[?] y) <int64 five = {5}> {
        y = Loop(most, "", x) <body = step (int64 i, bool c, float[?] v) => (bool c2, float[?] w) {
            c2 = Identity(c)  size = Size(v)  is_short = Less(size, five)
            w = If(is_short) <then_branch = t () => (float[?] a) { a = Concat<axis=0>(v, v) },
                              else_branch = e () => (float[?] b) { b = Neg(v) }>
        }>
    }"""
    check(text, {"x": floats(2), "most": 5})


def test_values_decide_shapes():
    text = """g (float[n,6] x, int64[2] shape, int64[1] start, int64[4] pads, float stop, float[2] scales)
        => (float[?,?] r, float[?,6] s, float[?,?] p, float[?] a, float[?,?,?] e, float[?,?] z)
    <int64[1] end = {100}, float zero = {0}, float step = {0.75}, int64[2] ones = {1, 1}> {
        r = Reshape(x, shape)  s = Slice(x, start, end)  p = Pad(x, pads)  a = Range(zero, stop, step)
        count = Abs(start)  wide = Concat<axis=0>(count, ones)  e = Expand(x, wide)
        z = Resize(x, "", scales)
    }"""
    first = {
        "shape": [3, -1],
        "start": [1],
        "pads": [1, -1, 0, 2],
        "stop": np.float32(4),
        "scales": np.float32([0.6, 2]),
    }
    second = {
        "shape": [0, 6],
        "start": [-2],
        "pads": [0, 3, 2, 0],
        "stop": np.float32(-1),
        "scales": np.float32([1, 0.5]),
    }
    programs = check(text, first | {"x": floats(4, 6)}, second | {"x": floats(7, 6)})
    assert_all_refuse(programs, "the Reshape node r", **first | {"x": floats(4, 6), "shape": [5, 5]})


def test_tuples_that_form_a_grid_assign_as_any_others_do():
    text = """g (float[n,m,2] x, int64[a,1] down, int64[b] along, float[a,b,2] new) => (float[n,m,2] y)
    <int64[1] last = {-1}> {
        shape = Shape<end=2>(new)  rows = Expand(down, shape)  columns = Expand(along, shape)
        first = Unsqueeze(rows, last)  second = Unsqueeze(columns, last)  tuples = Concat<axis=2>(first, second)
        y = ScatterND(x, tuples, new)
    }"""

    def call(down, along):
        lines = {"down": np.int64(down).reshape(-1, 1), "along": np.int64(along)}
        return lines | {"x": floats(4, 19, 2), "new": floats(len(down), len(along), 2, seed=1)}

    programs = check(text, call([3, 0], [5, -1, 2]), call([-2], range(19)), call([], [1]), call([1], []))
    assert_all_refuse(programs, "the index 19 is out of range", **call([0], [19]))


def test_random_inputs_serve_a_model_that_sorts_what_it_has_selected():
    text = """g (float[n] x) => (float[?] y) <float zero = {0}> {
        is_positive = Greater(x, zero)  kept = Compress(x, is_positive)  count = Shape(kept)  y, at = TopK(kept, count)
    }"""
    program = oc.compile(parse(text))
    x = inputs_for(program)["x"]
    np.testing.assert_array_equal(program(x=x)["y"], np.sort(x[x > 0])[::-1])


def test_selections_by_one_mask_have_one_size():
    text = """g (float[n,4] x) => (float[?] y, float[n,4] z) <float zero = {0}> {
        m = Greater(x, zero)  i = NonZero(m)  t = Transpose(i)  picked = GatherND(x, t)  y = Sqrt(picked)
        m2 = Greater(x, zero)  i2 = NonZero(m2)  t2 = Transpose(i2)  z = ScatterND(x, t2, y)
    }"""
    programs = check(text, {"x": floats(50, 4)}, {"x": -np.ones((2, 4), np.float32)}, {"x": floats(0, 4)})
    assert sum(hasattr(node.operation, "size") for node in programs[0].entries[0].nodes) == 1


@pytest.mark.parametrize("shape", [[1 << 20, 1 << 20, 64], [(1 << 31) - 1] * 3])
def test_a_size_beyond_memory_fails_the_call_and_no_other(shape):
    program = oc.compile(parse("g (int64[3] shape) => (float[?,?,?] y) { y = ConstantOfShape(shape) }"))
    assert_all_refuse([program], "of memory", shape=shape)
    assert_all_refuse([program], "the size -1, which must lie in the range", shape=[1, -1, 1])
    assert program(shape=[2, 1, 3])["y"].tolist() == [[[0] * 3]] * 2


def test_a_scan_runs_both_ways_at_any_length():
    text = """g (float[2] h, float[2,n] x, float[n,2] z) => (float[2] last, float[2,n] y) {
        last, y = Scan<num_scan_inputs=2, scan_input_axes=[1,0], scan_input_directions=[0,1], scan_output_axes=[1],
            scan_output_directions=[1], body = step (float[2] s, float[2] a, float[2] b) => (float[2] t, float[2] o) {
            p = Mul(s, a)  t = Add(p, b)  o = Tanh(t)
        }>(h, x, z)
    }"""
    check(text, *({"h": floats(2), "x": floats(2, n), "z": floats(n, 2, seed=1)} for n in (1, 19)))


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("LSTM", 4, 'direction="bidirectional"'),
        ("GRU", 3, 'direction="reverse", linear_before_reset=1, activations=["HardSigmoid", "Softsign"],'
            ' activation_alpha=[0.3], activation_beta=[0.4]'),
        ("RNN", 1, 'direction="bidirectional", activations=["ScaledTanh", "LeakyRelu"],'
            ' activation_alpha=[0.5, 0.1], activation_beta=[2.0]'),
    ],
)  # fmt: skip
def test_recurrent_layers_take_any_length(kind, gates, attributes):
    sides = 2 if "bidirectional" in attributes else 1
    text = f"""g (float[t,n,3] x, int32[n] lengths) => (float[t,{sides},n,5] y, float[{sides},n,5] h) {{
        y, h = {kind}<hidden_size=5, {attributes}>(x, w, r, b, lengths)
    }}"""
    weights = {
        "w": floats(sides, 5 * gates, 3),
        "r": floats(sides, 5 * gates, 5, seed=1) / 2,
        "b": floats(sides, 10 * gates),
    }
    check(
        text,
        {"x": floats(9, 3, 3), "lengths": np.int32([9, 1, 4])},
        {"x": floats(1, 1, 3), "lengths": np.int32([1])},
        **weights,
    )


def test_the_work_of_compiling_does_not_depend_on_the_number_of_steps():
    def kernels(steps):
        text = f"g (float[{steps},2,3] x) => (float[?,?,?,?] y) {{ y = LSTM<hidden_size=4>(x, w, r) }}"
        scheduled = stages(parse(text, w=floats(1, 16, 3), r=floats(1, 16, 4)))[0][-1].program
        return sum(1 for entry in scheduled.entries for _ in entry.nests())

    assert kernels(5000) <= kernels(20) + 1


def test_each_trip_draws_anew():
    text = """g (int64 n) => (float[?,2] y) {
        y = Loop(n, "") <body = step (int64 i, bool c) => (bool c2, float[2] r) {
            c2 = Identity(c)  r = RandomUniform<shape=[2]>()
        }>
    }"""
    program = oc.compile(parse(text))
    assert len(np.unique([program(n=20)["y"] for _ in range(2)])) == 80
