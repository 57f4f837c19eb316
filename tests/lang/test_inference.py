import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.ir.refs import refs_in
from ocannlc.lang.collect import collect
from tests.support import FIXTURES, assert_close, rows_of, shell, stages, write

SERIALS = itertools.count()


@pytest.fixture
def x():
    return oc.input("x", "64|784")


def given(shape):
    return oc.input(f"x{next(SERIALS)}", shape)


def test_a_parameter_takes_what_it_must_hold_and_what_its_uses_offer(x):
    h = oc.relu(oc.param("w1") @ x + oc.param("b1", output=128))
    y = oc.tanh(2 * oc.param("w2")) @ h + oc.exp(oc.param("b2")) + x
    assert rows_of(y) == {"out": "64|->784", "w1": "|784->128", "b1": "|->128", "w2": "|128->784", "b2": "|->784"}


def test_sizes_flow_backwards_from_a_later_layer(x):
    y = oc.param("w2", input=[3, 5], output=10) @ oc.relu(oc.param("w1") @ x)
    assert rows_of(y)["w1"] == "|784->3,5"


def test_of_several_offers_a_leaf_takes_what_fits_them_all():
    b = oc.param("b")
    assert rows_of({"y": b + oc.input("p", "2,3,4"), "z": b * oc.input("q", "5,4")})["b"] == "|->1,4"


def test_an_offer_includes_what_the_use_is_offered_in_turn():
    assert rows_of(oc.param("b") * oc.input("p", "4") + oc.input("q", "3,4"))["b"] == "|->3,4"


def test_offers_pass_along_a_chain_of_leaves():
    leaves = [oc.param(f"p{n}") for n in range(30)]
    sums = {f"s{n}": leaves[n] + leaves[n - 1] for n in range(1, 30)}
    assert set(rows_of(sums | {"seed": leaves[-1] + oc.input("x", "7")}).values()) == {"|->7"}


def test_a_spec_sizes_a_kernel_from_its_result():
    y = oc.einsum("2*o<+k; |->k => o", oc.input("x", "11"), oc.param("kernel"))
    assert rows_of(oc.einsum("o; o =>", y, oc.input("target", "4")))["kernel"] == "|->5"


@pytest.mark.parametrize(
    ("build", "rows"),
    [
        (lambda p: oc.einsum("2*i => i", p) + given("3"), "|->6"),
        (lambda p: oc.einsum("2*i => i", oc.relu(oc.einsum("2*i => i", oc.relu(p)))) + given("3"), "|->12"),
        (lambda p: oc.concat("a; b => a^b", p, given("2")) + given("6"), "|->4"),
        (lambda p: oc.einsum("o<+k; k => o", given("6"), p) + given("4"), "|->3"),
        (lambda p: {"y": oc.einsum("2*i => i", p) + given("3"), "z": p + given("2")}, "|->2"),
    ],
)
def test_offers_pass_through_arithmetic_if_no_other_reaches_the_leaf(build, rows):
    assert rows_of(build(oc.param("p")))["p"] == rows


@pytest.mark.parametrize("spec", ["... =>", "i => 0"])
def test_a_reduction_offers_nothing_until_what_it_reduces_is_known(x, spec):
    h = oc.param("w") @ x
    centred = h - oc.einmax(spec, h)
    assert rows_of({"y": centred, "z": h + given("10")})["w"] == "|784->10"
    with pytest.raises(oc.ShapeError, match=r"output row of parameter 'w'.*output="):
        rows_of(centred)
    assert rows_of(oc.param("b") + oc.einmax(spec, x))["b"] == ("|->1" if "0" in spec else "|->")


def test_only_stretch_widens_a_result(x):
    m, s = oc.param("m", input=784, output=10), oc.input("s", "|->")
    assert rows_of({"m'": (used := oc.relu(m)), "y": used @ x})["m'"] == "|784->10"
    assert rows_of({"m'": (used := oc.stretch(m)), "y": used @ x})["m'"] == "64|784->10"
    assert rows_of(oc.stretch(m))["out"] == "|784->10"
    with pytest.raises(oc.ShapeError, match=r"oc\.stretch"):
        rows_of(oc.einsum("i; |i => 0", x, s + s))
    got = oc.compile(oc.einsum("i; |i => 0", x, oc.stretch(s + s)))(x=np.ones((64, 784)), s=0.5)
    np.testing.assert_array_equal(got["out"], np.full((64, 1), 784))


def test_a_basis_is_copied_with_its_size_and_must_agree():
    image = oc.input("image", "8|5,rgb=3")
    assert rows_of(oc.param("w", output="class=2") @ image) == {"out": "8|->class=2", "w": "|5,rgb=3->class=2"}
    for other in ("3", "hsv=3"):
        with pytest.raises(oc.ShapeError, match=f"sizes rgb=3 and {other} conflict"):
            rows_of(image + oc.input("other", other))


def test_captured_dimensions_tie_calls_in_both_directions():
    first = oc.einsum("..v.. => ..v..", oc.input("x", "2,6"))
    tied = oc.einsum("|->i => |->i", oc.param("w"), dims={"i": oc.dim(first, "v")})
    assert rows_of(tied)["w"] == "|->12"
    open_sum = oc.einsum("|->i =>", oc.param("u"))
    assert (
        rows_of(open_sum + oc.einsum("ij =>", oc.input("x", "2,6"), dims={"j": oc.dim(open_sum, "i")}))["u"] == "|->6"
    )
    with pytest.raises(oc.ShapeError, match="has no label 'k'"):
        oc.dim(first, "k")


def test_a_unit_broadcasts_and_a_written_one_does_not():
    row = oc.input("row", "3,4")
    assert rows_of(oc.einsum("ij => i0", row) + row)["out"] == "|->3,4"
    assert rows_of(oc.einsum("ij => i0", row) + oc.input("column", "3,1"))["out"] == "|->3,1"
    with pytest.raises(oc.ShapeError, match="a size 1 that was written does not broadcast"):
        rows_of(oc.input("column", "3,1") + row)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: oc.param("w3", output=10) @ oc.relu(oc.param("w2") @ x), "output row of parameter 'w2'.*output="),
        (lambda x: oc.param("v", output=3) @ oc.stretch(oc.relu(oc.param("w") @ x)), "output row of parameter 'w'"),
        (lambda x: oc.stretch(oc.param("b")), "output row of parameter 'b'"),
        (lambda x: oc.param("b") * oc.stretch(0.5), "output row of parameter 'b'"),
        (lambda x: oc.einsum("i => i", oc.param("b")) * oc.stretch(0.5), "output row of parameter 'b'"),
        (lambda x: oc.einmax("o<+k => o", x) + given("4"), "nothing sizes k or o"),
        (lambda x: oc.einsum("i; |i => i", x, 2.0), r"oc\.stretch"),
        (lambda x: oc.einsum("...; ...i => ...", w := oc.param("w"), oc.relu(oc.exp(w))), "^einsum.*than itself"),
        (lambda x: oc.einsum("...; ...i => ...", w := oc.param("w"), oc.relu(w + given("3"))), "^einsum.*than itself"),
        (lambda x: oc.param("b") * 2, "nothing sizes the output row of parameter 'b'"),
        (lambda x: oc.einsum("|..i..->o => o", oc.param("w", output=3)), "input row of parameter 'w'.*input="),
        (lambda x: oc.einsum("|->ij => i", oc.param("w")), "nothing sizes axis 0"),
        (lambda x: oc.einmax("o<+k => o", x), "nothing sizes k or o(?s:.*)dims="),
        (lambda x: oc.einsum("i; i => i", x, oc.input("v", "784")), r'"i" means "...\|...->i"'),
        (lambda x: oc.einsum("3*i => i", x), r"784 = 3\*I has no whole solution"),
        (lambda x: oc.einsum("i => i", x, dims={"i": 5}), "dims asks of i that 784 = 5"),
        (lambda x: oc.einsum("...; ...i => ...", w := oc.param("w"), w), "longer than itself"),
        (lambda x: oc.einsum("...; ...i => ...", oc.relu(w := oc.param("w")), w), "^einsum.*than itself"),
        (lambda x: oc.input("m", "784->2") @ oc.input("v", "2,784"), "rows of 1 and 2 axes conflict"),
        (lambda x: oc.param("w", np.ones((3, 5)), input=784) @ x, r"array must have the shape \[3, 784\]"),
    ],
)
def test_what_cannot_be_solved_is_named_with_its_remedy(x, build, message):
    with pytest.raises(oc.ShapeError, match=message):
        rows_of(build(x))


def test_a_cycle_does_not_show_the_rank_that_it_climbed_to():
    w = oc.param("w")
    with pytest.raises(oc.ShapeError, match=r"operand 2 is \|\.\.\.->\.\.\., parameter 'w'"):
        rows_of(oc.einsum("...; ...i => ...", oc.relu(w), w))


def test_a_conflict_shows_both_lines_and_both_sizes():
    write(
        "model.py",
        """\
        import ocannlc as oc
        def main():
            first = oc.param("b", output=128)
            second = oc.param("w", output=100) @ oc.input("x", "64|784")
            return oc.relu(first) + second
        """,
    )
    message = shell("ocannlc frontend model.py | ocannlc shapes", 2).stderr
    assert "the sizes 128 and 100 conflict" in message
    for line in ('model.py:3: first = oc.param("b", output=128)', "model.py:4: second =", "model.py:5: return"):
        assert line in message


def shuffled(graph, choose):
    """The same dataflow, with its statements in another legal order."""
    waiting, nodes = {node.name: (node, set(refs_in(node.operation))) for node in graph.nodes}, []
    while waiting:
        ready = [name for name, (_, needs) in waiting.items() if needs.isdisjoint(waiting)]
        nodes.append(waiting.pop(choose.choice(ready))[0])
    return replace(graph, nodes=tuple(nodes))


def outcome(graph):
    try:
        return rows_of(graph)
    except oc.ShapeError:
        return None


def test_the_order_of_statements_changes_no_shape():
    solved = 0
    for seed in range(400):
        choose = random.Random(seed)
        pool = [oc.input(f"x{n}", choose.choice(("2|3", "3", "4,3", "2|4,3", "3->3", "|->", "2|"))) for n in range(2)]
        pool += [oc.param(f"p{n}", output=choose.choice((None, None, 3))) for n in range(3)]
        specs = ("...i => ...0", "...i => ...", "... => 0...", "...i => i...")
        moves = [
            *[lambda a, b: a + b] * 5,
            lambda a, b: a @ b,
            lambda a, b: oc.stretch(a) * b,
            lambda a, b: oc.transpose(a),
            lambda a, b: oc.einsum("...; ... => ...", a, b),
            lambda a, b, choose=choose, specs=specs: oc.einsum(choose.choice(specs), a),
        ]
        for _ in range(6):
            pool.append(choose.choice(moves)(*choose.sample(pool, 2)))
        graph = collect({f"t{n}": tensor for n, tensor in enumerate(pool[5:])})
        expected = outcome(graph)
        assert all(outcome(shuffled(graph, choose)) == expected for _ in range(3)), seed
        solved += expected is not None
    assert solved > 80


def test_order_changes_nothing_with_bases_ones_and_arithmetic():
    solved = 0
    moves = [
        *[lambda a, b: a + b] * 3,
        *[lambda a, b: oc.einsum("i; i => i", a, b)] * 4,
        lambda a, b: oc.stretch(a) * b,
        lambda a, b: oc.einsum("i => 0", a),
        lambda a, b: oc.einsum("i => i", a, dims={"i": 2}),
        lambda a, b: oc.einsum("i => i", a, dims={"i": oc.dim(oc.einsum("j =>", b), "j")}),
        lambda a, b: oc.arange(oc.dim(oc.einsum("j =>", a), "j"), "f32"),
        lambda a, b: oc.einsum("2*i; i => i", a, b),
        lambda a, b: oc.einsum("i => 2*i", a),
        lambda a, b: oc.einsum("o<+k; k => o", a, b),
        lambda a, b: oc.concat("a; b => a^b", a, b),
    ]
    for seed in range(600):
        choose = random.Random(seed)
        pool = [given(choose.choice(("1", "1", "2", "t=2", "t=1", "4", "t=4"))) for _ in range(2)]
        pool += [oc.param("p"), oc.param("q"), oc.einsum("i => 0", pool[0])]
        for _ in range(4):
            pool.append(choose.choice(moves)(*choose.sample(pool, 2)))
        graph = collect({f"t{n}": tensor for n, tensor in enumerate(pool[5:])})
        expected = outcome(graph)
        assert all(outcome(shuffled(graph, choose)) == expected for _ in range(3)), seed
        solved += expected is not None
    assert solved > 100


def test_a_basis_or_a_written_one_outranks_what_inference_makes_in_any_order():
    p, unit = oc.param("p"), oc.einsum("i => 0", given("2"))

    def tied(shape):
        return oc.einsum("i; i => i", p, given(shape))

    for statements, rows in [
        ([lambda: oc.einsum("i => i", p, dims={"i": 3}), lambda: tied("rgb=3")], "|->rgb=3"),
        ([lambda: oc.einsum("2*i; i => i", p, given("3")), lambda: tied("t=6")], "|->t=6"),
        ([lambda: oc.einsum("i; i => i", unit, p), lambda: tied("1"), lambda: unit + given("5")], "|->1"),
        ([lambda: oc.einsum("i; i => i", unit, p), lambda: p + given("5")], "|->1"),
        ([lambda: oc.einsum("i; i => i", unit, p), lambda: tied("1"), lambda: p + given("5")], None),
    ]:
        for order in itertools.permutations(statements):
            found = outcome(collect({f"t{n}": statement() for n, statement in enumerate(order)}))
            assert (found and found["p"]) == rows
    for operands in itertools.permutations([unit, given("1")]):
        with pytest.raises(oc.ShapeError, match="written does not broadcast"):
            rows_of(oc.einsum("i; i => i", *operands) + given("4"))


def test_the_order_of_statements_changes_nothing_in_a_real_model():
    graph = stages(FIXTURES / "lenet/model.py")[0][0].program
    assert rows_of(shuffled(graph, random.Random(0))) == rows_of(graph)


def test_a_deep_chain_meets_no_recursion_limit():
    write(
        "model.py",
        """
        import ocannlc as oc
        def main():
            y = oc.input("x", "5")
            for _ in range(1500):
                y = y + 1
            return y
        """,
    )
    np.save("x.npy", np.arange(5.0))
    np.savez("want.npz", out=np.arange(5.0) + 1500)
    passes = " | ocannlc show | ".join(
        f"ocannlc {name}" for name in ("frontend model.py", "shapes", "lower", "schedule")
    )
    assert "as expected" in shell(f"{passes} | ocannlc codegen | ocannlc run --input x=x.npy --expect want.npz").stderr


def test_every_cell_and_every_parameter_has_its_own_draw(x):
    def weights(seed):
        normal = oc.param("n", oc.normal(1.0, 2.0), input=784, output=50)
        model = oc.param("a", output=50) @ x + oc.param("b") @ x + normal @ x
        return dict(oc.compile(model, set={"seed": seed}, reference=True).weights)

    first, again, other = weights(0), weights(0), weights(1)
    np.testing.assert_equal(first, again)
    for one, two in ((first["a"], first["b"]), (first["a"], other["a"]), (first["a"][:, :-1], first["a"][:, 1:])):
        assert abs(np.corrcoef(one.ravel(), two.ravel())[0, 1]) < 0.02
    assert_close([first["a"].min(), first["a"].max()], [-1 / 28, 1 / 28], 0.01)
    assert_close([first["n"].mean(), first["n"].std()], [1.0, 2.0], 0.02)


def test_mistakes_in_python_are_explained(x):
    for mistake, message in [
        (lambda: x + np.ones(3), "oc.constant"),
        (lambda: bool(x > 0), "oc.where"),
        (lambda: oc.input("x", (2, 3)), "a shape is text"),
        (lambda: oc.input("x", "2,0"), "at least 1"),
        (lambda: oc.input("x", "2", dtype="f31"), "did you mean"),
        (lambda: oc.compile(oc.param("w", output=2) + oc.param("w")), "two parameters are named 'w'"),
        (lambda: oc.compile({"y": 3}), "a name and a tensor"),
        (lambda: oc.einmax("i; i => i", x, x), "does not take 2 operands"),
        (lambda: oc.tropical("i => i", x), "does not take 1 operand"),
        (lambda: oc.dim(3, "i"), "the result of a call with a spec"),
        (lambda: oc.dim(oc.einsum("i =>", x), 3), "has no label 3"),
        (lambda: oc.einsum("i => ij", x, dims=[("j", 2)]), "sizes by label"),
        (lambda: oc.einsum("i => ij", x, dims={"j": 10**400}), "a size is a whole number"),
        (lambda: oc.einsum("i => ij", x, dims={"j": True}), "a size is a whole number"),
        (lambda: oc.constant([[1, 2], [3]]), "not an array"),
        (lambda: oc.normal(0, float("nan")), "std is a finite number"),
        (lambda: oc.uniform(0, float("inf")), "high is a finite number"),
        (lambda: oc.param("w", output=oc.dim(oc.einsum("i =>", x), "i")), "dims="),
    ]:
        with pytest.raises(oc.Error, match=message):
            mistake()
