"""`precision.compute: native`, against NumPy models of the instructions. `support.machines` says what really runs."""

import io
import json
import re

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.ir.text.document import show_text
from ocannlc.formats.targets import host
from ocannlc.formats.targets.machine import LEVELS
from ocannlc.passes.codegen import listing
from ocannlc.show.summary import summarise
from tests.support import shell, stages, write
from tests.support.machines import run_scheduled
from tests.support.programs import run_onnxruntime
from tests.support.schedules import schedules

KINDS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
NATIVE = [("f16", "neoverse-n1"), ("f16", "sapphirerapids"), ("bf16", "znver4")]

DENSE = """
import ocannlc as oc

def main(kind="f16"):
    return oc.relu(oc.param("w", output=128, dtype=kind) @ oc.input("x", "96|256", kind))
"""


def dense(kind, other=None):
    return oc.relu(oc.param("w", output=128, dtype=other or kind) @ oc.input("x", "96|256", kind))


def runs(model, inputs, count, target, reorder, compute="native"):
    keys = {"precision.compute": compute, "numerics.reorder": reorder}
    return (run_scheduled(unit, settings, inputs) for unit, settings in schedules(model, keys, count, [target]))


def f16_chain(a, b):
    """Fused multiply-adds along the last axis. f64 holds each closely enough that rounding it is rounding once."""
    total = np.float16(0)
    for term in np.moveaxis(a.astype("f8") * b.astype("f8"), -1, 0):
        total = (total + term).astype("f2")
    return total.astype("f4")


def bf16_chain(a, b):
    """Pairs along the last axis, the second of each first, with subnormals as zero."""

    def flushed(values):
        return np.where(np.abs(values) < 2.0**-126, 0, values).astype("f8")

    terms, total = np.moveaxis(flushed(a.astype("f4")) * flushed(b.astype("f4")), -1, 0), 0.0
    for start in range(0, len(terms), 2):
        for term in terms[start : start + 2][::-1]:
            total = flushed((total + term).astype("f4"))
    return total.astype("f4")


@pytest.mark.parametrize(("kind", "target"), NATIVE)
def test_every_schedule_in_canonical_order_rounds_as_the_instruction_does(kind, target):
    draw, chain = np.random.default_rng(0), f16_chain if kind == "f16" else bf16_chain
    x, w, y = (draw.standard_normal(shape).astype(KINDS[kind]) for shape in [(5, 2103), (2103, 37), (5, 96)])
    x[0], x[1] = ml_dtypes.finfo(KINDS[kind]).smallest_subnormal * 9, x[1] * 2.0**-8
    left, rows = oc.input("x", "5,2103", kind), oc.input("y", "5,96", kind)
    model = {
        "product": oc.einsum("ik;kj=>ij", left, oc.param("w", w, dtype=kind)),
        "squares": oc.einsum("ik;ik=>i", rows, rows),
    }
    chunks = chain(x.reshape(5, 1, 3, 701), w.T.reshape(37, 3, 701))
    dealt = y.reshape(5, 6, 16, 1) if kind == "f16" else y.reshape(5, 3, 16, 2)
    lanes = chain(*[dealt.swapaxes(1, 2).reshape(5, 16, 6)] * 2).astype("f2" if kind == "f16" else "f4")
    while half := lanes.shape[1] // 2:
        lanes = lanes[:, :half] + lanes[:, half:]
    for got in runs(model, {"x": x, "y": y}, 4, target, reorder=False):
        np.testing.assert_array_equal(got["product"], chunks[..., 0] + chunks[..., 1] + chunks[..., 2])
        np.testing.assert_array_equal(got["squares"], lanes[:, 0])


@pytest.mark.parametrize(
    ("kind", "target", "compute"),
    [*((*each, "native") for each in NATIVE), ("f16", "neoverse-n1", "f32"), ("f16", "x86-64-v3", "native")],
)
def test_no_schedule_changes_the_width_of_an_accumulator(kind, target, compute):
    """Each chunk has one term, so order cannot matter. f16 holds neither the first one nor the total."""
    x, w, step = np.zeros((3, 2048)), np.ones((2048, 21)), float(ml_dtypes.finfo(KINDS[kind]).eps)
    x[:, 7], w[7], x[:, 1500] = 1 + step, 1 + step, 8
    model = oc.einsum("ik;kj=>ij", oc.input("x", "3,2048", kind), oc.input("w", "2048,21", kind))
    in_f16 = (kind, compute) == ("f16", "native") and target not in LEVELS
    for got in runs(model, {"x": x, "w": w}, 3, target, reorder=True, compute=compute):
        np.testing.assert_array_equal(got["out"], np.full((3, 21), 8 + 1 + 2 * step + (0 if in_f16 else step**2)))


def convolution(code, x, w, scale):
    nodes = [
        helper.make_node("Transpose", ["x"], ["channels"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["channels", "w"], ["sums"], pads=[1] * 4, strides=[1, 2]),
        helper.make_node("Mul", ["sums", "scale"], ["out"]),
    ]
    ports = [[helper.make_tensor_value_info(name, code, shape)] for name, shape in (("x", x.shape), ("out", None))]
    weights = [numpy_helper.from_array(w, "w"), numpy_helper.from_array(scale, "scale")]
    graph = helper.make_graph(nodes, "convolution", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)


@pytest.mark.parametrize(("kind", "target"), NATIVE)
def test_views_and_padding_keep_16_bit_data_native(kind, target):
    draw = np.random.default_rng(0)
    arrays = [draw.integers(-2, 3, shape).astype("f4") for shape in [(1, 6, 7, 5), (20, 5, 3, 3), (20, 1, 1)]]
    expected = run_onnxruntime(convolution(TensorProto.FLOAT, *arrays), {"x": arrays[0]})["out"]
    code = helper.np_dtype_to_tensor_dtype(np.dtype(KINDS[kind]))
    model = convolution(code, *(array.astype(KINDS[kind]) for array in arrays))
    for unit, settings in schedules(model, {"precision.compute": "native"}, 2, [target]):
        assert unit.program.compute == kind
        np.testing.assert_array_equal(run_scheduled(unit, settings, {"x": arrays[0]})["out"].astype("f4"), expected)
        reread = read_unit(io.BytesIO(show_text(unit).encode()), "text")
        assert binary.header(reread) == binary.header(unit)
        np.testing.assert_array_equal(driver.runnable(reread, settings)(x=arrays[0])["out"].astype("f4"), expected)


@pytest.mark.parametrize(("spec", "compute"), [("p, c => t, c", "f32"), ("p, c -> o => t, o", "bf16")])
def test_only_a_convolution_that_mixes_channels_pairs_its_bf16_terms(spec, compute):
    draw = np.random.default_rng(0)
    x, w = draw.integers(-3, 4, (20, 32)), draw.integers(-3, 4, (4, 32) if compute == "f32" else (24, 4, 32))
    kernel = oc.input("w", "4,32" if compute == "f32" else "4,32->24", "bf16")
    model = oc.einsum(f"t<+p, c; {spec}", oc.input("x", "20,32", "bf16"), kernel)
    windows = np.lib.stride_tricks.sliding_window_view(x, 4, axis=0)
    expected = np.einsum("tcp,pc->tc" if compute == "f32" else "tcp,opc->to", windows, w)
    for unit, settings in schedules(model, {"precision.compute": "native"}, 2, ["znver4"]):
        assert unit.program.compute == compute
        np.testing.assert_array_equal(run_scheduled(unit, settings, {"x": x, "w": w})["out"], expected)


@pytest.mark.parametrize(("kind", "target"), NATIVE)
def test_terms_beyond_a_limit_do_not_count(kind, target):
    x, w = (np.random.default_rng(0).integers(-3, 4, shape).astype("f4") for shape in [(3, 6, 8), (6, 8, 20)])
    x[:, 3:] = w[3:] = np.nan
    operands = oc.input("x", "3,6,8", kind), oc.input("w", "6,8,20", kind)
    model = oc.einsum("itk;tkj=>ij", *operands, below={"t": oc.input("n", "", "i64")})
    for got in runs(model, {"x": x, "w": w, "n": 3}, 2, target, reorder=True):
        np.testing.assert_array_equal(got["out"], np.einsum("itk,tkj->ij", x[:, :3], w[:3]))


@pytest.mark.parametrize(
    ("kind", "target", "label", "instruction"),
    [
        ("f16", "neoverse-n1", "fma.f16x8", r"fmla\s+v\d+\.8h"),
        ("f16", "sapphirerapids", "fma.f16x32", r"vfmadd\d+ph.*zmm"),
        ("bf16", "sapphirerapids", "dpbf16.f32x16", r"vdpbf16ps.*zmm"),
        ("bf16", "znver4", "dpbf16.f32x16", r"vdpbf16ps.*zmm"),
        ("f16", "znver4", "fma.f32x16", r"vfmadd\d+ps.*zmm"),
        ("bf16", "neoverse-n1", "fma.f32x4", r"fmla\s+v\d+\.4s"),
    ],
)
def test_the_label_is_the_register_tile_in_the_assembly(kind, target, label, instruction):
    unit = stages(dense(kind), cpu_target=target, precision_compute="native", threads=1)[0][-1]
    summary, assembly = summarise(unit), "".join(listing(unit.program, unit.program.target, assembly=True))
    assert summary["compute"] == ("f32" if label.startswith("fma.f32") else kind)
    labels = ", ".join(kernel["instructions"] for kernel in summary["kernels"])
    ((rows, vectors),) = re.findall(rf"{label} (\d+)x(\d+)", labels)
    loop = max(re.split(r"\n\.LBB", assembly), key=lambda block: len(re.findall(instruction, block)))
    assert len(re.findall(instruction, loop)) >= int(rows) * int(vectors) >= 16
    assert len(set(re.findall(r"\b(?:v|zmm)\d+\b", loop))) > int(rows) * int(vectors)
    assert not re.search(
        r"zmm\d+.*(Spill|Reload)|\(%rsp\).*zmm|q\d+, \[sp", loop.partition("\tj")[0].partition("\tb.")[0]
    )


def test_show_says_whether_compute_is_native():
    shell(f"ocannlc frontend {write('model.py', DENSE)} | ocannlc shapes | ocannlc lower -o affine.ocir")
    for target, compute, note in (("aarch64", "f32", "Compute stays f32"), ("neoverse-n1", "f16", "Compute is f16")):
        options = f"--set precision.compute=native --set cpu.target={target}"
        shell(f"ocannlc schedule affine.ocir {options} | ocannlc codegen -o object.ocir")
        assert json.loads(shell("ocannlc show object.ocir --json").stdout)["compute"] == compute
        assert note in shell("ocannlc show object.ocir").stdout


@pytest.mark.parametrize(("kind", "other"), [("f32", "f32"), ("f32", "f16"), ("bf16", "f16")])
def test_only_operands_of_one_16_bit_type_are_native_and_need_an_extension(kind, other):
    program = stages(dense(kind, other), cpu_target="sapphirerapids", precision_compute="native")[0][-1].program
    assert (program.compute, program.target.features) == ("f32", LEVELS["x86-64-v4"].features)


def test_16_bit_arithmetic_in_a_file_needs_a_target_that_has_it():
    text = show_text(stages(dense("f16"), cpu_target="neoverse-n1", precision_compute="native")[0][-1])
    write("scheduled.txt", text.replace(', "fullfp16"', ""))
    assert "the processor has no f16 arithmetic" in shell("ocannlc codegen scheduled.txt", 2).stderr
    write(
        "affine.txt",
        """
        ocannlc(format_version=1, stage="affine", passes=["frontend", "shapes", "lower"])
        with entry("main"):
            x: f16[8] = input("x", "8")
            y[()]: f16[()] = dot(x[k0], x[k0], over=[8])
            output("y", y, f16[()], "")
        """,
    )
    assert "y is written in f16 arithmetic" in shell("ocannlc schedule affine.txt", 3).stderr


@pytest.mark.parametrize(("kind", "target"), NATIVE)
def test_an_object_names_the_extension_that_the_host_lacks(kind, target, monkeypatch):
    units, settings = stages(dense(kind), cpu_target=target, precision_compute="native")
    with open("object.ocir", "wb") as file:
        binary.write(driver.codegen(units[-1], settings), file)
    cpu = units[-1].program.target
    monkeypatch.setattr(host, "architecture", lambda: cpu.architecture)
    monkeypatch.setattr(host, "features", lambda: frozenset(cpu.with_extensions(()).features))
    with pytest.raises(oc.UnsupportedError, match=r"lacks: (fullfp16|avx512fp16|avx512bf16);"):
        oc.load("object.ocir")


def test_the_cache_never_serves_code_of_other_numerics(tmp_path):
    x = oc.input("x", "3,64", "f16")
    model = oc.einsum("ik;ik=>i", x, x)

    def code(cache, compute, reorder):
        keys = {"precision_compute": compute, "numerics_reorder": reorder, "cache_dir": tmp_path / cache}
        units, settings = stages(model, cpu_target="neoverse-n1", **keys)
        return driver.codegen(units[-1], settings).program.code

    choices = [(compute, reorder) for compute in ("f32", "native") for reorder in (True, False)]
    fresh = [code(f"own{number}", *choice) for number, choice in enumerate(choices)]
    assert len(set(fresh)) == len(choices)
    assert [code("shared", *choice) for choice in choices * 2] == fresh * 2


def nests_in_bf16(model):
    keys = {"cpu_target": "znver4", "precision_storage": "bf16", "precision_compute": "native", "threads": 2}
    (entry,) = stages(model, **keys)[0][-1].program.entries
    return [nest for kernel, nest in entry.nests() if not kernel.setup]


def test_a_bf16_window_reads_between_margins_and_no_padded_copy():
    hidden = oc.relu(nn.conv2d(oc.input("x", "1|14,14,32"), "first", 32, stride=2))
    *_, source, product = nests_in_bf16(nn.conv2d(hidden, "second", 32))
    assert product.stage.dot.pairs
    assert source.stage.dot and source.storage.layout.margins


def test_a_chain_of_bf16_products_copies_no_activation():
    x = oc.input("x", "128|384")
    for layer in range(3):
        x = oc.param(f"down{layer}", output=384) @ oc.relu(oc.param(f"up{layer}", output=768) @ x)
    nests = nests_in_bf16(x)
    assert [bool(nest.stage.dot and nest.stage.dot.pairs) for nest in nests] == [False] + [True] * 5
