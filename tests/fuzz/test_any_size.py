"""A few seeds of the fuzzer of free sizes, and what it has found."""

import io

import msgpack
import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.codec.records import encode
from ocannlc.formats.ir.calls import specialised
from ocannlc.formats.ir.indexing.index import axis
from ocannlc.formats.ir.indexing.symbolic import Floor, Formula, Symbol, formula, largest, surely
from ocannlc.formats.ir.text.document import show_text
from ocannlc.passes.shapes.free_sizes import FreeSizes
from tests.fuzz import free_sizes
from tests.fuzz.guards import GuardedProgram
from tests.support import assert_close, stages
from tests.support.machines import run_scheduled


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]> m ' + text)


def from_text(text):
    return read_unit(io.BytesIO(text.encode()), "file")


@pytest.mark.parametrize("seed", [12, 94, 106, 202, 208, 262, 74186])
def test_one_object_stays_inside_its_buffers_and_is_right_at_every_size(seed):
    """At typical sizes, 94 sums along an axis of one cell, and 106 and 208 have empty tensors.

    202 computes a packed operand again within a band of attention, and 262 has sizes that are differences.
    In 74186, an index divides a number by a size.
    """
    assert free_sizes.check(free_sizes.draw("sizes", seed)) == "right"


def test_a_network_is_right_at_every_batch():
    """The guards of its Winograd's convolution read a tensor whose rows have been merged with the batch."""
    assert free_sizes.check(free_sizes.draw("batches", 130)) == "right"


@pytest.mark.parametrize("target", ["aarch64", "x86-64-v4"])
def test_other_processors_mask_their_last_vectors(target):
    x = oc.input("x", "rows,length|19")
    model = {"scores": oc.einsum("bs|d; bt|d => bs|t", x, x), "mean": nn.mean(x * x)}
    units, settings = stages(model, cpu_target=target, threads=1)
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 37, 19), np.float32)}
    got = run_scheduled(units[-1], settings, inputs)
    for name, values in oc.compile(model, reference=True)(**inputs).items():
        assert_close(got[name], values)


@pytest.mark.parametrize(("batch", "terms"), [("n", 8), (3, "n"), ("n", "m")])
def test_a_sum_of_products_at_free_sizes_is_not_taken_for_one_in_chunks(batch, terms):
    products = oc.einsum("bik;kj=>bij", oc.input("x", f"|{batch},5,{terms}"), oc.input("w", f"|{terms},7"))
    x, w = np.arange(120.0).reshape(3, 5, 8), np.arange(56.0).reshape(8, 7)
    assert_close(oc.compile(oc.einsum("bij=>ij", products))(x=x, w=w)["out"], (x @ w).sum(0))


def test_an_empty_tensor_has_no_first_cell_to_read():
    model = parsed("(float[n] a, float[3] b) => (float[] y) { ab = Concat<axis = 0>(a, b) y = ReduceSum(ab) }")
    units, settings = stages(model, numerics_reorder=False)
    guarded = GuardedProgram(units[-1], settings, at_end=True, calls=[{"n": 0}])
    assert guarded(a=np.ones(0, np.float32), b=np.ones(3, np.float32))["y"] == 3


@pytest.mark.parametrize("rows", ["n,8,3", "n,2,20"])
def test_a_long_sum_over_an_outer_axis_does_not_drift(rows):
    x = oc.input("x", rows)
    program = oc.compile({"all": nn.mean(x), "some": oc.einsum("ijk => j", x)})
    cells = np.full([1 << 18 if size == "n" else int(size) for size in rows.split(",")], 0.1, np.float32)
    got = program(x=cells)
    assert_close(got["all"], 0.1, 1e-4)
    assert_close(got["some"], np.full(cells.shape[1], 0.1 * cells[:, 0].size), 1e-4)


def test_a_setup_kernel_cannot_have_a_free_size():
    model = parsed("(float[n] x) => (float[] y) { size = Shape(x) y = ConstantOfShape(size) }")
    text = show_text(stages(model)[0][-1])
    with pytest.raises(oc.FormatError, match="cannot depend on a free size"):
        from_text(text.replace("cycles=", "setup=True, cycles="))


def test_a_concatenation_equates_the_other_axes():
    program = oc.compile(parsed("(float[a, b] p, float[c, d] q) => (float[] y) { y = Concat<axis = 0>(p, q) }"))
    assert program(p=np.ones((1, 2)), q=np.zeros((2, 2)))["y"].tolist() == [[1, 1], [0, 0], [0, 0]]
    with pytest.raises(oc.InputError, match="axis 1 of the input"):
        program(p=np.ones((1, 2)), q=np.zeros((2, 3)))


def test_a_size_that_is_solved_through_its_quotient_is_no_longer_asked_of_a_call():
    model = parsed("""
        (float[n] x, float[m] z) => (float[] y) <int64[2] sevens = {7, -1}>
        { rows = Reshape(x, sevens) y = Add(rows, z) }
    """)
    for dims in ({}, {"m": 2}):
        program = oc.compile(model, dims=dims)
        assert program(x=np.ones(14), z=np.arange(2))["y"].tolist() == [[1, 2]] * 7
        with pytest.raises(oc.InputError):
            program(x=np.ones(21), z=np.ones(2))


def test_a_reshape_leaves_to_each_call_whether_its_cells_divide():
    program = oc.compile(parsed("(float[a, b] x) => (float[] y) <int64[2] rows = {-1, 6}> { y = Reshape(x, rows) }"))
    for shape in [(2, 3), (9, 4), (0, 5)]:
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        np.testing.assert_array_equal(program(x=x)["y"], x.reshape(x.size // 6, 6), strict=True)
    with pytest.raises(oc.InputError, match=r"Reshape .* needs a\*b to equal .* they are 10 and 6"):
        program(x=np.ones((2, 5)))


def test_a_size_of_unknown_sign_has_bounds():
    size = formula(Symbol("a", typical=9)) - formula(Symbol("b", typical=2))
    assert surely(4 * size, 22 * largest(size, 0))
    assert not surely(23 * size, 22 * largest(size, 0))
    bounds = (axis("i0", 5) * size).bounds()
    assert [specialised(bounds, {"a": a, "b": 3}) for a in (1, 7)] == [(-8, 0), (0, 16)]


def test_a_condition_that_comes_and_goes_leaves_the_range_whole():
    free = FreeSizes({"n": (size := formula(Symbol("n")))})
    free.require_at_most(1, size % 4)
    assert free.size_named("n") == size
    assert [(need.left, need.right) for need in free.requirements] == [(1, size % 4)]


def test_a_range_that_was_widened_in_text_makes_no_axis_negative():
    model = parsed("""
        (float[1, 1, n] x) => (float[] y) { wide = MaxPool<kernel_shape = [9]>(x) y = ReduceSum(wide) }
    """)
    units, settings = stages(model)
    text = show_text(units[-1])
    assert "least=9" in text
    with pytest.raises(oc.Error, match="an axis needs 0 to be at most"):
        driver.native(driver.codegen(from_text(text.replace("least=9", "least=0")), settings), settings)(
            x=np.ones((1, 1, 2))
        )


def test_a_size_that_no_input_gives_is_refused():
    text = show_text(stages(oc.einsum("i =>", oc.input("x", "n")))[0][2])
    with pytest.raises(oc.FormatError, match="no axis of an input gives the size n"):
        from_text(text.replace("f32[n] = input", "f32[5] = input"))


N = Symbol("n", typical=129)


@pytest.mark.parametrize(
    "terms",
    [(), (((), 5),), (((N,), 0),), (((), 1), ((N,), 1)), (((N,), 1), ((N,), 1)), (((Floor(formula(N), 0),), 1),)],
)
def test_a_formula_that_arithmetic_could_not_have_built_is_refused(terms):
    unit = stages(oc.einsum("i =>", oc.input("x", "n")), {"n": [range(1 << 31)]})[0][1]
    envelope = msgpack.unpackb(binary.header(unit))
    good = msgpack.packb(encode(unit.program.entries[0].inputs[0].shape[0]))
    envelope["program"] = envelope["program"].replace(good, msgpack.packb(encode(Formula(terms))))
    with pytest.raises(oc.FormatError, match="the fields of Formula"):
        read_unit(io.BytesIO(msgpack.packb(envelope | {"checksum": binary._checksum(envelope)})), "file")
