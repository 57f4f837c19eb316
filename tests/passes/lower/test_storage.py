"""Narrow storage, against NumPy with ml_dtypes' roundings written by hand."""

import json
import runpy
from itertools import cycle

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors
from onnx import TensorProto, helper, numpy_helper

import ocannlc as oc
from ocannlc import nn
from ocannlc.check.comparison import Tolerance
from ocannlc.check.divergence import checked_call
from ocannlc.formats.tensors.arrays import read_arrays, write_arrays
from tests.passes.codegen.test_halves import KINDS, assert_same_bits, boundaries, every_pattern
from tests.support import CLASSIFIER, FIXTURES, TARGETS, assert_close, both_ways, shell, stages, write
from tests.support.programs import random_model

HALVES = ["bf16", "f16"]


def draws(*shapes):
    draw = np.random.default_rng(0)
    return [draw.standard_normal(shape).astype("f4") for shape in shapes]


def rounded(array, kind):
    return array.astype("f4").astype(KINDS[kind]).astype("f8")


def stored(array, kind):
    """The 8-bit types have the least power of two as their scale that brings the array into range."""
    if kind in HALVES:
        return rounded(array, kind)
    scale = 2.0 ** np.ceil(np.log2(np.abs(array).max() / float(ml_dtypes.finfo(KINDS[kind]).max)))
    return rounded(array / scale, kind) * scale


def in_storage(kind, **keys):
    return {"set": {"precision.storage": kind} | {key.replace("_", "."): value for key, value in keys.items()}}


def types_of(program):
    return {weight.name: str(weight.dtype) for weight in program.declared_weights if weight.name}


@pytest.mark.parametrize(("kind", "target"), list(zip(KINDS, cycle(TARGETS))))
def test_weights_and_operands_are_rounded_and_nothing_else_is(kind, target):
    w, bias, x = draws((37, 2500), 37, (3, 2500))
    hidden = oc.input("x", "3|2500") * 3
    model = {"out": oc.param("w", w * 1e-3, output=37, input=2500) @ hidden + oc.param("b", bias), "hidden": hidden}
    other = kind if kind in HALVES else "bf16"
    for got in both_ways(model, {"x": x}, **in_storage(kind, cpu_target=target)):
        # The sum is long enough to have partial sums, and rounding one of those would show.
        assert_close(got["out"], rounded(x * 3, other) @ stored(w * 1e-3, kind).T + rounded(bias, other))
        np.testing.assert_array_equal(got["hidden"], x * 3, strict=True)


@pytest.mark.parametrize("kind", HALVES)
@np.errstate(all="ignore")
def test_a_weight_keeps_subnormals_infinities_and_nan(kind):
    values = boundaries(kind, "f4")
    values = values[np.isfinite(values) == np.isfinite(values.astype(KINDS[kind]))]
    program = oc.compile(oc.param("w", values) * oc.input("x", ""), **in_storage(kind))
    assert_same_bits(program(x=1)["out"], values.astype(KINDS[kind]).astype("f4"))


@pytest.mark.parametrize("kind", HALVES)
def test_fused_and_stored_intermediates_have_the_same_bits(kind):
    (x,) = draws((1, 64))
    hidden = oc.input("x", "1|64") * 1.1
    # With one column the rounding is inlined into its product, and with many it is stored.
    for columns in (1, 64):
        w = oc.param("w", np.eye(64)[:columns], input=64, output=columns)
        for search in ("none", "model"):
            got = oc.compile(w @ hidden, **in_storage(kind, schedule_search=search))(x=x)["out"]
            np.testing.assert_array_equal(got, rounded(x * np.float32(1.1), kind)[:, :columns])


@pytest.mark.parametrize("seed", range(400, 408))
def test_random_programs_round_where_the_reference_does(seed):
    model, inputs = random_model(seed)
    checked_call(oc.compile(model, **in_storage(list(KINDS)[seed % 4])), inputs, Tolerance(), None)


def test_a_row_has_the_same_bits_in_any_batch():
    (x,) = draws((9, 40))
    model = nn.pre_norm_block(oc.input("x", "batch,3|40"), "block", 2, 8, 50)
    program = oc.compile(model, dims={"batch": [1, 3]}, **in_storage("bf16", numerics_reorder=False))
    np.testing.assert_array_equal(program(x=x.reshape(3, 3, 40))["out"][:1], program(x=x[None, :3])["out"])


@pytest.mark.parametrize("kind", ["bf16", "e4m3"])
def test_no_wide_copy_is_made_of_a_narrow_weight(kind):
    """Not for a second layout, a view, a scale for each channel, or a cache."""
    w = oc.param("w", input=300, output=200)
    twice = oc.einsum("b|o; |i->o => b|i", (w @ oc.input("x", "9|300")) * oc.param("gain"), w)
    sizes = {"layers": 1, "heads": 2, "width": 64, "vocabulary": 300, "context": 200}
    gpt2 = runpy.run_path(FIXTURES / "gpt2/model.py")["main"](**sizes)
    for model, dims in ((twice, {}), (gpt2, {"length": [1, 8]})):
        scheduled = stages(model, dims, precision_storage=kind)[0][-1].program
        large = [nest.stage for entry in scheduled.entries for _, nest in entry.nests() if nest.stage.type.cells > 4000]
        assert {stage.dtype.size for stage in large} <= {1, 2}
        assert all(weight.dtype.is_narrow for weight in scheduled.weights if weight.name)


def test_a_narrow_cache_is_filled_and_read():
    sizes = {"layers": 1, "heads": 2, "width": 16, "vocabulary": 30, "context": 12}
    options = {"define": sizes, "dims": {"length": [1, 4]}}
    wide = oc.compile(FIXTURES / "gpt2/model.py", **options, reference=True)
    narrow = oc.compile(FIXTURES / "gpt2/model.py", **options, **in_storage("f16"))
    for tokens, start in (([3, 1, 4, 1], 0), ([5], 4), ([9], 5)):
        assert_close(narrow(tokens=tokens, start=start)["logits"], wide(tokens=tokens, start=start)["logits"], 4e-3)
    assert narrow.weights["h.0.attn.keys"].dtype == np.float16 and narrow.weights["h.0.attn.keys"][5].all()
    with pytest.raises(oc.InputError, match="the index 30 is out of range"):
        narrow(tokens=[30], start=0)


@pytest.mark.parametrize(("kind", "value"), [("f16", 65520.0), ("bf16", 3.4e38), ("e4m3", np.inf)])
def test_a_weight_that_overflows_is_named(kind, value):
    def model(init):
        return oc.param("up.weight", init, input=4, output=4) @ oc.input("x", "4")

    with pytest.raises(oc.InputError, match=rf"the weight up\.weight holds .*, which overflows {kind}"):
        oc.compile(model(np.full((4, 4), value)), **in_storage(kind))
    program = oc.compile(model(1.0), **in_storage(kind))
    with pytest.raises(oc.InputError, match=r"precision\.weights=up\.weight=f32"):
        program.weights["up.weight"] = np.full((4, 4), -value)
    np.testing.assert_array_equal(program(x=np.ones(4))["out"], [4] * 4)


def test_a_weight_that_is_too_small_as_a_whole_is_kept_or_refused():
    def compiled(*values, storage=None):
        return oc.compile(oc.param("w", np.array(values), storage=storage) * oc.input("x", "5"), **in_storage("f16"))

    tiny = np.float32([0, -1e-9, -1e-9, 1, 1e-9])
    np.testing.assert_array_equal(compiled(*tiny)(x=np.ones(5))["out"], tiny)
    with pytest.raises(oc.InputError, match=r"the weight w: 3 of its 4 nonzero values are too small for f16.*w=f32"):
        compiled(*tiny, storage="f16")
    program = compiled(0, 0, 0, 1, 1e-9)
    with pytest.raises(oc.InputError, match="f16 would lose most of its digits"):
        program.weights["w"] = np.full(5, 1e-7)
    for exact in (0, 2**-24):
        program.weights["w"] = np.full(5, exact)


@pytest.mark.parametrize("kind", ["f16", "e4m3"])
def test_indices_and_masks_stay_exact(kind):
    (scores,) = draws((4, 5))
    x, allowed = oc.input("x", "4|5"), np.array([1, 0, 1, 0, 1], bool)
    fills = [-np.inf, -1e9, np.finfo("f4").min]
    model = {
        f"masked {n}": nn.softmax(x + oc.param(f"mask{n}", np.where(allowed, 1.2345, fill)))
        for n, fill in enumerate(fills)
    }
    picked = oc.param("ids", np.array([[4001.0, 1], [2, 3]]), input=2, output=2) @ (oc.input("choice", "2") * 1.0)
    model["row"] = oc.gather("|v; |n => |n", oc.arange(5000, "i64"), oc.cast(picked, "i64"), along="v")
    model["visible"] = oc.param("places", np.array([4000.0, 4001, 4002])) <= oc.input("now", "")
    got = oc.compile(model, **in_storage(kind))(x=scores, choice=[1, 0], now=4001)
    shares = np.exp(scores.astype("f8")) * allowed
    for number in range(len(fills)):
        assert_close(got[f"masked {number}"], shares / shares.sum(1, keepdims=True))
    assert (got["row"].tolist(), got["visible"].tolist()) == ([4001, 2], [True, True, False])


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_an_assigned_weight_gets_a_scale_of_its_own(kind, reference):
    w, x = draws((20, 30), 30)
    table = oc.param("w", 0.0, input=30, output=20, storage=kind)
    model = {"out": table @ oc.input("x", "30"), "rows": nn.embedding(oc.input("at", "2|", "i64"), table)}
    program = oc.compile(model, reference=reference)
    for size in (1e-20, 1e20):
        program.weights["w"] = w * size
        np.testing.assert_array_equal(kept := program.weights["w"], stored(w * size, kind))
        program.weights["w"] = kept
        got = program(x=x, at=[7, 0])
        assert_close(got["out"], kept.astype("f8") @ x)
        np.testing.assert_array_equal(got["rows"], kept[[7, 0]])


@pytest.mark.parametrize("source", ["f4", "f2"])
def test_onnx_weights_are_chosen_by_name(source):
    shapes = {"body.0": (40, 40), "body.1": (40, 40), "head": (40, 40)}
    arrays = {name: array.astype(source) / 8 for name, array in zip(shapes, draws(*shapes.values()), strict=True)}
    nodes = [helper.make_node("Gemm", [f"x{n}", name], [f"x{n + 1}"], transB=1) for n, name in enumerate(arrays)]
    element = TensorProto.FLOAT if source == "f4" else TensorProto.FLOAT16
    ports = [[helper.make_tensor_value_info(name, element, [2, 40])] for name in ("x0", "x3")]
    graph = helper.make_graph(nodes, "chain", *ports, [numpy_helper.from_array(a, n) for n, a in arrays.items()])
    onnx.save(helper.make_model(graph), "chain.onnx")
    program = oc.compile("chain.onnx", set={"precision.weights": "*=f32, body.*=bf16, body.1=e4m3"})
    assert types_of(program) == {"body.0": "bf16", "body.1": "e4m3", "head": "f32"}
    x = draws((2, 40))[0].astype(source)
    wanted = x @ stored(arrays["body.0"], "bf16").T @ stored(arrays["body.1"].astype("f4"), "e4m3").T @ arrays["head"].T
    assert_close(program(x0=x)["x3"], wanted, 1e-5 if source == "f4" else 1e-3)


def test_only_floats_have_a_storage_type():
    for types in ({"dtype": "i32", "storage": "f16"}, {"storage": "i8"}):
        with pytest.raises(oc.InputError, match="cannot be stored as"):
            oc.param("w", 1, **types)


def test_through_the_command_line():
    write("model.py", CLASSIFIER.replace('oc.param("w2")', 'oc.param("w2", storage="f16")'))
    (w1,) = draws((40, 12))
    write_arrays({"w1": w1 * 100}, "new.safetensors")
    done = shell(
        """
        ocannlc frontend model.py | ocannlc show | ocannlc shapes | ocannlc show |
            ocannlc lower --set precision.storage=e4m3 | ocannlc show > affine.txt
        ocannlc schedule affine.txt | ocannlc codegen -o model.ocir
        ocannlc run affine.txt --random-inputs --weights new.safetensors --partial-weights -o want.npz
        ocannlc run model.ocir --random-inputs --weights new.safetensors --partial-weights \
            --expect want.npz --find-divergence
        ocannlc bench model.ocir --seconds 0 >&2
        ocannlc show model.ocir --json
        """
    )
    summary = json.loads(done.stdout)
    types = {name: port["dtype"] for group in ("parameters", "outputs") for name, port in summary[group].items()}
    assert types == {"w1": "e4m3", "b1": "bf16", "w2": "f16", "b2": "f32", "logits": "f32", "loss": "f32"}


def test_narrow_arrays_in_files():
    codes = {"f16": "F16", "bf16": "BF16", "e4m3": "F8_E4M3", "e5m2": "F8_E5M2"}
    arrays = {kind: np.tile(every_pattern(kind), 5) for kind in KINDS}
    for path in ("narrow.safetensors", "narrow.npz"):
        write_arrays(arrays, path)
    with open("narrow.safetensors", "rb") as file:
        theirs = dict(safetensors.deserialize(file.read()))
    model = {kind: oc.param(kind, oc.saved("narrow.safetensors", kind), dtype=kind) for kind in KINDS}
    through = oc.compile(model)()
    with np.errstate(all="ignore"):
        for kind, array in arrays.items():
            assert (theirs[kind]["dtype"], bytes(theirs[kind]["data"])) == (codes[kind], array.tobytes())
            for found in (read_arrays("narrow.safetensors"), through):
                assert (found[kind].dtype, found[kind].tobytes()) == (array.dtype, array.tobytes())
            assert_same_bits(np.load("narrow.npz")[kind].astype("f4"), array.astype("f4"))


@pytest.mark.parametrize("storage", ["bf16", "f16", "e4m3"])
def test_frequencies_stay_exact_through_an_outer_product(storage):
    rates, positions = (1e4 ** -(np.arange(8) / 8)).astype("f4"), np.array([1, 257, 2047], "f4")
    angles = oc.einsum("t; d => td", oc.input("t", "3"), oc.param("rates", rates, input=(), output=8))
    got = oc.compile(oc.sin(angles), set={"precision.storage": storage})(t=positions)["out"]
    assert_close(got, np.sin(np.outer(positions, rates)))
