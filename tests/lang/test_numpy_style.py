"""NumPy's and Python's values and habits, where they meet a tensor."""

import copy

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn

A = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4))


def values(tensors, **inputs):
    return oc.compile(tensors, reference=True)(**inputs)


def test_what_works_gives_numpys_result():
    expressions = [
        *(f"x.{name}({axes})" for name in ("sum", "mean", "max", "min") for axes in ("", "-1", "axis=(-2, -1)")),
        *("x - x.max(-2, keepdims=True)", "np.mean(x, axis=-2)", "np.sum(x)", "x.clip(1, 1.5)", "x.clip(min=1)", "+x"),
        *("np.exp(x)", "np.abs(-x)", "np.maximum(x, 1)", "np.where(x > 1, x, 0)", "np.float32(2) / x"),
        *("np.float64(1) < x", "x * np.array(3)", "x.astype(np.int32) == np.int64(1)", "np.True_ & (x > 1)"),
        *("x.sum(np.int64(-1))", "np.square(x)", "x.copy()", "np.clip(x, None, 1)"),
        *("(x > 1).sum()", "(x > 1).mean(-1)", "(x * 100).astype('uint8').sum()", "(x * 9).astype('uint8').min(-1)"),
    ]
    x = oc.input("x", "2|3,4", "f64")
    got = values({text: eval(text, {"np": np, "x": x}) for text in expressions}, x=A)
    for text in expressions:
        np.testing.assert_allclose(got[text] * 1.0, eval(text, {"np": np, "x": A}) * 1.0, 1e-7, err_msg=text)
        assert got[text].shape == np.shape(eval(text, {"np": np, "x": A})), text


@pytest.mark.parametrize(
    ("habits", "remedy"),
    [
        ("x[:, 0]; x[0]; x[..., None]", '"i0 => i"'),
        ("x.T; x.transpose(0, 1); x.permute(1, 0); np.transpose(x)", '"ij => ji"'),
        ("x.shape; x.ndim; x.size(0); len(x); np.shape(x)", "oc.dim"),
        ("x.reshape(3, 2); x.view(-1); x.flatten(); np.reshape(x, 6)", "splits an axis"),
        ("x.sum(0); x.mean(dim=1); np.max(x, axis=0)", '"ij => j"'),
        ("list(x); [*x]; sum(x)", "take each part"),
        ("float(x); int(x); range(x); 1 in x; x.item(); x.numpy(); np.asarray(x); f'{x:.2f}'", "no value until"),
        ("bool(x); max(x, x)", "oc.where"),
        ("x.__setitem__(0, 1); setattr(x, 'requires_grad', True)", "never changes"),
        ("x // 2; x % 2; divmod(x, 2)", "oc.floor"),
        ("x << 1; 1 >> x", "power of two"),
        ("x.argmax(-1); np.argmin(x)", "marks the largest"),
        ("x * 10**400", "too large"),
        ("oc.random(3, 'draw'); nn.dropout(A, 'drop', 0.5)", "shaped like a tensor"),
        ("np.concatenate([x, x])", "oc.concat"),
        ("A * x; x + A; x == A; A == x; x != [1]; [[1]] @ x", "oc.constant"),
        ("x.sun()", "did you mean.*sum"),
        ("np.linalg.norm(x); np.add.reduce(x); x.sum(dtype='f4'); np.exp(x, out=A)", "From NumPy and einops"),
    ],
)
def test_what_does_not_work_says_what_to_write(habits, remedy):
    x = oc.input("x", "2,3")
    for habit in habits.split("; "):
        with pytest.raises(oc.InputError, match=remedy):
            eval(habit, {"np": np, "oc": oc, "nn": nn, "x": x, "A": A})
    assert not hasattr(x, "shape") and x not in (None, "x") and copy.deepcopy(x).dtype is x.dtype


def test_round_takes_a_number_of_digits():
    np.testing.assert_allclose(values(round(oc.input("x", "2|3,4", "f64"), 2), x=A)["out"], A.round(2), 1e-15)


@pytest.mark.parametrize(
    ("clipped", "gradient"),
    [
        (lambda x: x.clamp(0, 1), [0, 1, 1, 1, 0]),
        (lambda x: x.clip(min=0), [0, 1, 1, 1, 1]),
        (lambda x: np.clip(x, None, 1), [1, 1, 1, 1, 0]),
    ],
)
def test_every_spelling_of_clip_passes_the_whole_gradient_at_a_bound(clipped, gradient):
    loss = clipped(oc.param("x", [-1, 0, 0.5, 1, 2])).sum()
    assert oc.compile({"loss": loss}, of="loss", reference=True)()["grad.x"].tolist() == gradient


def test_a_size_that_would_be_written_out_exponentially_is_refused():
    size = oc.dim(oc.einsum("i =>", oc.arange(3)), "i")
    for _ in range(50):
        size = (size + size) / 2
    with pytest.raises(oc.UnsupportedError, match="at most 256 terms"):
        oc.arange(size)


def test_values_keep_their_digits_where_they_meet_f64():
    row, x = A[0, 0], oc.input("x", "4", "f64")
    constant, one = oc.constant(row), np.ones(4)
    chain = constant
    for _ in range(1200):
        chain = oc.maximum(chain, chain)
    cases = {
        "array": (constant * x, row),
        "list": (x * oc.constant(row.tolist()), row),
        "cast": (oc.cast(constant, "f64"), row),
        "in rows": (oc.einsum("0|i => |i", oc.constant(A[0, :1], "1|4") * x), row),
        "product": (oc.constant(A[0], "4->3") @ x, A[0].sum(1)),
        "derived": (oc.einsum("ij => j", oc.exp(oc.constant(A[0]) / 3)) * x, np.exp(A[0] / 3).sum(0)),
        "long chain": (chain * x, row),
        "numbers": (oc.where(x > 0, 0.1, 0.2) * oc.sqrt(2) * x, 0.1 * 2**0.5 * one),
        "stretched": (oc.einsum("i; i => i", x, oc.stretch(0.1)), 0.1 * one),
        "integers": ((oc.arange(4) + 2**40 + 1) / 3 * x, (np.arange(4) + 2**40 + 1) / 3),
        "beyond f32": (oc.constant(row * 1e300) * x, row * 1e300),
        "below f32": (oc.constant(row * 1e-300) * x, row * 1e-300),
        "scattered": (oc.scatter("i; | ; | => i", constant, x.sum() / 3, 0, along="i"), [4 / 3, *row[1:]]),
        "asked for f32": (oc.constant(row, dtype="f32") * x, row.astype("f4")),
        "cast to f32": (oc.cast(constant, "f32") * x, row.astype("f4")),
    }
    got = values({name: tensor for name, (tensor, _) in cases.items()} | {"alone": constant}, x=one)
    assert got.pop("alone").dtype == np.float32
    for name, (_, expected) in cases.items():
        np.testing.assert_allclose(got[name], np.float64(expected), 1e-15, err_msg=name, strict=True)


def test_large_integers_keep_their_digits():
    odd, size = 2**53 + 1, oc.dim(oc.einsum("i =>", oc.arange(2**24 + 1)), "i")
    model = {
        "filled": oc.param("p", odd, output=(), dtype="i64"),
        "number": oc.constant(0) + np.int64(odd),
        "listed": oc.constant([2**63 + 1, 1], dtype="u64").max(),
        "size": oc.cast(size, "i64"),
        "size in f64": size + oc.constant(0, dtype="f64"),
    }
    assert [value.item() for value in values(model).values()] == [odd, odd, 2**63 + 1, 2**24 + 1, 2**24 + 1]


def test_an_uneven_window_gives_a_remedy_that_works():
    x = oc.input("x", "2|8,8,3")
    for block in (lambda x: nn.max_pool2d(x, 3), lambda x: nn.conv2d(x, "conv", 3, stride=3)):
        with pytest.raises(oc.ShapeError, match="6 or 9 would") as caught:
            oc.compile(block(x), reference=True)
        remedies = [line.partition(": ")[2] for line in str(caught.value).splitlines() if line.endswith('c", x)')]
        fixed = [oc.compile(block(eval(text, {"oc": oc, "x": x})), reference=True) for text in remedies]
        assert [program.outputs["out"].shape for program in fixed] == [(2, 2, 2, 3), (2, 3, 3, 3)]
    with pytest.raises(oc.ShapeError, match="an axis of 8 is too short"):
        oc.compile(nn.max_pool2d(x, 9), reference=True)


def test_a_constant_keeps_its_digits_through_updates_and_casts_to_integers():
    calls = oc.param("calls", 0.0, input=(), output=(), trainable=False)
    tenth = oc.constant(np.array([0.1]))
    program = oc.compile(oc.input("x", "1", "f64") + (tenth + oc.with_updates(tenth, {calls: calls + 1})))
    assert program(x=[0])["out"].tolist() == [0.2]
    assert program.weights["calls"] == 1
    array = np.array([16777217.0, 0.99999999999, 1e-60])
    for dtype, expected in {"i64": [16777217, 0, 0], "bool": [True] * 3}.items():
        assert values(oc.cast(oc.constant(array), dtype))["out"].tolist() == expected


def test_a_name_in_the_wrong_module_says_where_to_look():
    with pytest.raises(AttributeError, match=r"x\.sum\(\)"):
        _ = oc.sum
    with pytest.raises(AttributeError, match=r"write oc\.relu"):
        _ = nn.relu
    with pytest.raises(AttributeError, match="did you mean 'linear'"):
        _ = nn.Linear


def test_positions_of_a_constant_keep_their_digits():
    positions = nn.sinusoidal_positions(oc.constant(np.zeros((3, 2)), "3|2"))
    found = values(oc.cast(positions, "f64"))["out"]
    np.testing.assert_allclose(found, np.stack([np.sin(range(3)), np.cos(range(3))], 1), rtol=1e-14)
