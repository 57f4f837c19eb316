"""Loops and branches in the tensor language, and their gradients."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close, rows_of
from tests.support.control import assert_all_give, at_every_stage


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run(model, **inputs):
    return oc.compile(model, reference=True)(**inputs)


def test_scans_loops_and_branches_at_every_stage():
    x, n = oc.input("x", "t|3"), oc.input("n", "", "i64")

    def step(state, row):
        total = state["total"] + row
        return {"count": state["count"] + 1, "total": total}, (total, oc.cond(row.sum() > 0, lambda: -row, lambda: 0))

    last, (sums, flipped) = oc.scan(step, {"total": 0, "count": 0}, x, reverse=True)
    squares = oc.fori_loop(2, n, lambda i, total: total + i * i, 0)
    doubled, _ = oc.while_loop(lambda s: s[0].sum() < 20, lambda s: (s[0] * 2 + 0 * s[1], s[1]), (1.0, last["total"]))
    programs = at_every_stage(last | {"sums": sums, "flipped": flipped, "squares": squares, "doubled": doubled})
    for cells, end in ((floats(6, 3), 5), (floats(0, 3), 1)):
        expected = {
            "total": cells.sum(0),
            "count": np.int64(len(cells)),
            "sums": cells[::-1].cumsum(0)[::-1],
            "flipped": np.where(cells.sum(1, keepdims=True) > 0, -cells, 0),
            "squares": np.int64(sum(i * i for i in range(2, end))),
            "doubled": np.float32([8, 8, 8]),
        }
        assert_all_give(programs, {"x": cells, "n": end}, expected)


def test_an_index_is_checked_only_if_its_loop_makes_a_trip():
    x, at, n = oc.input("x", "|3"), oc.input("at", "", "i64"), oc.input("n", "", "i64")

    def body(_, total):
        changed = oc.scatter("|c; |; | => |c", x, 10.0, at + 1, along="c")
        return total + oc.gather("|c; | => |", x, at, along="c") + changed.sum()

    programs = at_every_stage({"y": oc.fori_loop(0, n, body, 0.0)})
    assert_all_give(programs, {"x": [1, 2, 3], "at": 1, "n": 2}, {"y": np.float32(30)})
    assert_all_give(programs, {"x": [1, 2, 3], "at": 7, "n": 0}, {"y": np.float32(0)})
    for program in programs:
        with pytest.raises(oc.InputError, match="out of range"):
            program(x=[1, 2, 3], at=2, n=1)


def test_sizes_are_inferred_through_bodies():
    x = oc.input("x", "time=7,2|5")

    def step(h, row):
        h = oc.tanh(oc.param("w") @ h + oc.param("u") @ row + oc.param("b", output=6))
        return h, oc.cond(h.sum() > 0, lambda: nn.linear(h, "head", 5), lambda: row)

    last, ys = oc.scan(step, oc.param("start"), x)
    count, _ = oc.scan(lambda n, _: (n + 1, None), 0.0, x)
    rows = rows_of({"last": last, "ys": ys + x, "count": count, "scaled": count * x})
    assert (rows["last"], rows["ys"], rows["count"]) == ("2|->6", "time=7,2|->5", "|->")
    assert (rows["w"], rows["u"], rows["start"], rows["head.weight"]) == ("|6->6", "|5->6", "|->6", "|6->5")


def test_a_side_that_is_not_taken_neither_fails_nor_spoils_a_gradient():
    table, i = oc.param("table", np.float32([4, 9, 0])), oc.input("i", "", "i64")
    y = oc.cond(i < 2, lambda: oc.gather("r; => ", oc.log(table + 1), i, along="r"), lambda: table.sum())
    program = oc.compile(y, wrt="table")
    assert_close(program(i=1)["grad.table"], np.float32([0, 0.1, 0]))
    assert_close(program(i=40)["grad.table"], np.float32([1, 1, 1]))
    w = oc.param("w", 0.0, output=())
    guarded = oc.compile(oc.cond(w > 0, lambda: 1 / w, lambda: w * 3), wrt="w", reference=True)
    assert guarded()["grad.w"] == 3


def test_dropout_draws_anew_in_each_trip_and_its_gradient_has_the_same_mask():
    x = oc.input("x", "4|64")

    def step(_, row):
        return None, oc.cond(row.sum() > 0, lambda: nn.dropout(row, "drop", 0.5, training=True), lambda: row)

    program = oc.compile(oc.scan(step, None, x)[1], wrt="x", reference=True)
    calls = [program(x=np.ones((4, 64), np.float32)) for _ in range(2)]
    assert len(np.unique(np.concatenate([call["out"] for call in calls]), axis=0)) == 8
    np.testing.assert_array_equal(calls[1]["grad.x"], calls[1]["out"])


def nested(ops, x, w, ids):
    """Loops whose trips depend on the data and on an outer trip, a branch within them, and a lookup."""

    def step(state, row):
        h, k = state
        h = ops.fori_loop(0, k, lambda i, v: ops.tanh(ops.times(w, v) + row[0] * (i + 1)), h)
        h = ops.cond(h.sum() > 0, lambda: h * ops.row(w, row[1]), lambda: ops.sin(h) + row[0])
        return (h + ops.row(w, row[1]), k + 1), h

    (h, _), hs = ops.scan(step, (ops.row(w, 0), 0), (x, ids))
    h = ops.while_loop(lambda v: (v * v).sum() < 50, lambda v: v * 1.5 + ops.tanh(ops.times(w, v)) * 0.1, h)
    return h.sum() + (hs * hs).sum()


class Ours:
    scan, fori_loop, while_loop, cond, tanh, sin = oc.scan, oc.fori_loop, oc.while_loop, oc.cond, oc.tanh, oc.sin

    def times(w, v):
        return oc.einsum("ij; j => i", w, v)

    def row(w, i):
        return oc.gather("rc; => c", w, i, along="r")


@pytest.mark.parametrize("reference", [True, False])
def test_nested_control_has_pytorchs_gradients(reference):
    torch = pytest.importorskip("torch")

    class Theirs:
        tanh, sin, times, row = torch.tanh, torch.sin, torch.mv, torch.Tensor.__getitem__

        def cond(holds, then, otherwise):
            return then() if holds else otherwise()

        def scan(step, state, xs):
            ys = []
            for row in zip(*xs, strict=True):
                state, y = step(state, row)
                ys.append(y)
            return state, torch.stack(ys)

        def fori_loop(lower, upper, body, state):
            for i in range(lower, upper):
                state = body(i, state)
            return state

        def while_loop(condition, body, state):
            while condition(state):
                state = body(state)
            return state

    loss = nested(Ours, oc.input("x", "t|3"), oc.input("w", "3,3"), oc.input("ids", "t|", "i64"))
    program = oc.compile(loss, wrt=["x", "w"], reference=reference)
    for ids in ([2, 0, 0, 1, 2, 1], [1, 1]):
        given = {"x": floats(len(ids), 3) / 4, "w": floats(3, 3, seed=1) / 2}
        x, w = (torch.tensor(array, requires_grad=True) for array in given.values())
        nested(Theirs, x, w, ids).backward()
        results = program(**given, ids=ids)
        assert_close(results["grad.x"], x.grad.numpy(), 1e-4)
        assert_close(results["grad.w"], w.grad.numpy(), 1e-4)


def test_a_weight_that_a_branch_reads_is_stored_narrow():
    x = oc.input("x", "n|8")
    y = oc.cond(x.sum() > 0, lambda: nn.linear(x, "a", 8), lambda: nn.linear(oc.relu(x), "b", 8))
    narrow = oc.compile(y, set={"precision.storage": "e4m3"})
    assert {str(w.dtype) for w in narrow.declared_weights if w.name in ("a.weight", "b.weight")} == {"e4m3"}
    assert_close(narrow(x=floats(3, 8))["out"], run(y, x=floats(3, 8))["out"], 0.1)


def leaking(x):
    kept = []
    oc.scan(lambda total, row: (kept.append(total + row) or kept[0], None), 0.0, x)
    return kept[0]


def updating(x):
    calls = oc.param("calls", 0.0, output=())
    return oc.fori_loop(0, 3, lambda _, y: oc.with_updates(y, {calls: calls + 1}), x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (leaking, r"outside the function of oc.scan.*\n  made at test_control.py:\d+: oc.scan"),
        (lambda x: leaking(x) + 1, "outside the function of oc.scan"),
        (updating, "calls cannot be updated within the function of oc.fori_loop"),
        (lambda x: oc.scan(lambda s, row: s + row, 0.0, x), r"returns a pair, \(state, y\)"),
        (lambda x: oc.scan(lambda s, row: ((s, s), None), 0.0, x), r"structure of its state: tensor and \(tensor, "),
        (lambda x: oc.fori_loop(0, 2, lambda i, s: s > 0, x), "type of its state: f32 and bool"),
        (lambda x: oc.fori_loop(0, 2.5, lambda i, s: s, x), "a bound of oc.fori_loop is a whole number"),
        (
            lambda x: oc.fori_loop(0, 2, lambda i, s: nn.linear(s, "a", 4), x),
            r"(?s)loop: the sizes . and . conf.*one shape",
        ),
        (
            lambda x: oc.scan(lambda s, row: (s, row), None, oc.input("v", "3"))[1],
            "(?s)no axis to scan.*first batch axis",
        ),
        (lambda x: oc.scan(lambda s, r: (s, r[0]), None, (x, oc.input("v", "6|")))[1], "the sizes . and . conflict"),
        (lambda x: oc.cond(x > 0, lambda: x, lambda: -x), "its condition must have no axes, and has 2"),
        (lambda x: oc.cond(x.sum() > 0, lambda: x, lambda: x.sum()), "both sides of a branch must give the same shape"),
    ],
)
def test_mistakes_are_explained(model, message):
    with pytest.raises(oc.Error, match=message):
        rows_of(model(oc.input("x", "5|3")))


def test_an_imported_model_with_a_loop_runs_within_a_body():
    inner = parse(
        """g (float[2] v, int64 n) => (float[2] y, float[2] r) {
        y = Loop(n, "", v) <body = step (int64 i, bool c, float[2] p) => (bool c2, float[2] q) {
            c2 = Identity(c)  q = Add(p, v)
        }>
        r = RandomUniform<shape=[2]>()
    }""",
        17,
    )

    def step(_, row):
        results = oc.cond(row[1] > 0, lambda: oc.from_onnx(inner, v=row[0], n=row[1]), lambda: {"y": 0, "r": 0})
        return None, results

    results = run(
        oc.scan(step, None, (oc.input("x", "3|2"), oc.input("n", "3|", "i64")))[1], x=np.ones((3, 2)), n=[2, 0, 1]
    )
    assert results["y"].tolist() == [[3, 3], [0, 0], [2, 2]]
    assert len(np.unique(results["r"])) == 5
