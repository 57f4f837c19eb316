"""Specs against NumPy, and against their definition spelled out as loops."""

import itertools
import random

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.lang.collect import collect
from ocannlc.passes.shapes import infer_shapes
from tests.support import both_ways


def integers(shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def assert_gives(model, inputs, expected):
    for got in both_ways(model, inputs):
        np.testing.assert_array_equal(got["out"], np.asarray(expected, np.float32), strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_generated_specs_match_numpy_einsum(seed):
    choose = random.Random(seed)
    sizes = {label: choose.choice((1, 2, 3, 5, 17)) for label in "ijklm"} | {"u": 2, "v": 3}
    separator, variable = choose.choice(("", ",")), choose.choice(("", "u", "uv"))

    def slot(labels):
        """Its spec, its shape, and its labels in memory order. `*` stands for the row variable."""
        first, second = sorted(choose.choices(range(len(labels) + 1), k=2))
        rows = labels[:first], labels[first:second], labels[second:]
        spec = "{}|{}->{}".format(*(separator.join(row).replace("*", "..row..") for row in rows))
        axes = ["".join(row).replace("*", variable) for row in rows]
        shape = "{}|{}->{}".format(*(",".join(str(sizes[label]) for label in row) for row in axes))
        return spec, shape, axes[0] + axes[2] + axes[1]

    def with_variable(labels):
        return choose.sample([*labels, "*"], len(labels) + 1) if choose.random() < 0.5 else labels

    slots = [slot(with_variable(choose.choices("ijklm", k=choose.randint(0, 3)))) for _ in range(choose.randint(1, 3))]
    used = sorted({label for _, _, axes in slots for label in axes} - {"u", "v"})
    kept = choose.sample(used, choose.randint(0, len(used)))
    result = slot(with_variable(kept) if any("row" in spec for spec, _, _ in slots) else kept)
    inputs = {f"x{n}": integers([sizes[label] for label in axes], n) for n, (_, _, axes) in enumerate(slots)}
    operands = [oc.input(name, shape) for name, (_, shape, _) in zip(inputs, slots, strict=True)]
    model = oc.einsum(f"{';'.join(spec for spec, _, _ in slots)} => {result[0]}", *operands)
    assert_gives(model, inputs, np.einsum(f"{','.join(axes for _, _, axes in slots)}->{result[2]}", *inputs.values()))


@pytest.mark.parametrize("seed", range(24))
def test_windows_follow_their_definition(seed):
    choose = random.Random(seed)
    stride, dilation, count, width = (choose.randint(1, most) for most in (3, 3, 20, 4))
    span, offset, padded, summing = dilation * (width - 1) + 1, choose.randint(0, 3), seed % 2, seed % 4 < 2
    length = stride * count if padded else stride * (count - 1) + span
    x, w = integers(length), integers(width, 1)
    expected = np.full(count, 0 if summing else -np.inf)
    for o, k in itertools.product(range(count), range(width)):
        if 0 <= (at := stride * o + dilation * k + (offset - (span - 1) // 2) * padded) < length:
            expected[o] = expected[o] + x[at] * w[k] if summing else max(expected[o], x[at] + w[k])
    spec = f"{stride}*o {f'=+ {offset} +' if padded else '<+'} {dilation}*k; k => o"
    model = (oc.einsum if summing else oc.tropical)(spec, oc.input("x", length), oc.input("w", width))
    assert_gives(model, {"x": x, "w": w}, expected)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 2), (2, 4), (5, 1)])
def test_a_window_in_the_result_is_a_transposed_convolution(stride, dilation):
    x, w = integers((19, 2)), integers((3, 2), 1)
    expected = np.zeros(stride * 18 + dilation * 2 + 1)
    for o, k in itertools.product(range(19), range(3)):
        expected[stride * o + dilation * k] += x[o] @ w[k]
    model = oc.einsum(f"o, c; k, c => {stride}*o <+ {dilation}*k", oc.input("x", "19,2"), oc.input("w", "3,2"))
    assert_gives(model, {"x": x, "w": w}, expected)


V, M = np.arange(1.0, 7), np.arange(1.0, 10).reshape(3, 3)


@pytest.mark.parametrize(
    ("call", "spec", "operands", "dims", "expected"),
    [
        (oc.einsum, "2^a => a", [V], {}, V[2:]),
        (oc.einsum, "a => 1^a^2", [V], {}, [0, *V, 0, 0]),
        (oc.einsum, "p^a^q => a", [V], {"p": 1, "q": 3}, V[1:3]),
        (oc.einsum, "b^a; a => a", [V, V[:2]], {}, V[4:] * V[:2]),
        (oc.einsum, "3*i+1 => i", [V], {}, V[1::3]),
        (oc.einsum, "i => 2*i+1", [V[:2]], {}, [0, 1, 0, 2]),
        (oc.einmax, "i => 2*i", [V[:2]], {}, [1, -np.inf, 2, -np.inf]),
        (oc.einsum, "ii => i", [M], {}, np.diag(M)),
        (oc.einsum, "i => ii", [V], {}, np.diag(V)),
        (oc.einsum, "2_ => 1", [M], {}, [0, 24]),
        (oc.einsum, "i => ji", [V], {"j": 2}, [V, V]),
        (oc.einsum, "i => ij", [V], {}, V[:, None]),
        (oc.einmax, "2*o<+k => o", [V], {"k": 2}, V[1::2]),
        (oc.einmax, "2*o<+k => o", [V], {"o": 2}, [4, 6]),
        (oc.tropical, "ij;jk=>ik", [M, M], {}, (M[:, :, None] + M).max(1)),
        (oc.concat, "a; b; c => c^a^b", [V[:1], V[:2], V], {}, [*V, 1, 1, 2]),
        (oc.concat, "a,c; b,d => a^b, c^d", [M[:1], M[:, :1]], {}, [[1, 2, 3, 0], *([0, 0, 0, v] for v in M[:, 0])]),
    ],
)
def test_parts_strides_and_fixed_indices(call, spec, operands, dims, expected):
    inputs = {f"x{n}": array for n, array in enumerate(operands)}
    tensors = [oc.input(name, ",".join(map(str, array.shape))) for name, array in inputs.items()]
    assert_gives(call(spec, *tensors, dims=dims), inputs, expected)


@pytest.mark.parametrize("spec", ["ia,jb,kc->", "ia,jb->", "ia,ib,kc->k", "aa,ij,jk->i"])
def test_a_label_of_one_operand_is_summed_before_the_product(spec):
    inputs = {f"x{n}": integers((7, 7), n) for n in range(spec.count(",") + 1)}
    model = oc.einsum(spec.replace(",", ";").replace("->", "=>"), *(oc.input(name, "7,7") for name in inputs))
    assert_gives(model, inputs, np.einsum(spec, *inputs.values()))
    (entry,) = infer_shapes(collect(model), {}, 0).entries
    assert max(len(node.operation.loops) for node in entry.nodes) <= 2


def test_equal_sizes_never_share_a_loop():
    m = oc.input("m", "3->3")
    assert_gives(m @ m + m * oc.transpose(m), {"m": M}, M @ M + M * M.T)


def test_each_row_broadcasts_on_its_own():
    a, b, c = oc.input("a", "2|"), oc.input("b", "3"), oc.input("c", "6->")
    assert_gives(a + b * c, {"a": V[:2], "b": V[:3], "c": V}, V[:2, None, None] + np.outer(V[:3], V))


def test_a_captured_dimension_is_a_number_too():
    total = oc.einsum("..all.. =>", oc.input("m", "3,3"))
    assert_gives(total / oc.dim(total, "all") + oc.arange(oc.dim(total, "all") / 3), {"m": M}, [5, 6, 7])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ij => j$", "expected a label, found '\\$', at column 8"),
        ("ij", "expected `;` or `=>`, found the end, at column 3"),
        ("ij,jk->ik", "as in `ij; jk => ik`"),
        ("o+k => o", "write `<\\+` for a valid window.*column 2"),
        ("i => _", "cannot be in the result"),
        ("2*i+2 => i", "offset 2 must be below the stride 2"),
        ("0*i => i", "stride must be at least 1"),
        ("o=+99999999999999999999+k => o", r"at most 2\^40, at column 4"),
        ("o<+1+k => o", "takes no offset"),
        ("i => i=+k", "padded window cannot be in the result"),
        ("a^a => a", "repeats"),
        ("a^b => c", "none does"),
        ("a b, c => a", "expected a comma"),
        ("...i... => i", "at most one row variable"),
        ("..v.., v => v", "both a label and a row variable"),
        ("i;i => i", "2 operand slots for 1 operands"),
    ],
)
def test_a_wrong_spec_is_refused_where_it_is_written(spec, message):
    with pytest.raises(oc.ShapeError, match=message):
        oc.einsum(spec, oc.input("x", "4"))


def test_any_text_as_a_spec_gives_a_program_or_a_shape_error():
    choose, compiled = random.Random(0), 0
    pieces = [
        "i",
        "j",
        "i",
        "j",
        "2",
        "0",
        "_",
        ",",
        ",",
        "*",
        "+",
        "^",
        "<+",
        "=+",
        "...",
        "..v..",
        "|",
        "->",
        " ",
        "é",
    ]
    for _ in range(4000):
        sides = ("".join(choose.choices(pieces, k=choose.randint(0, 4))) for _ in range(2))
        try:
            oc.compile(oc.einsum("=>".join(sides), oc.input("x", "4,6")), reference=True)(x=np.ones((4, 6)))
            compiled += 1
        except oc.ShapeError:
            pass
    assert compiled > 20
