"""On a GPU, long attention is one kernel that stores no scores, and two more in the backward pass."""

import inspect
from dataclasses import replace

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.unit import verify
from ocannlc.passes.common.running_peak import passes_of
from tests.passes.schedule.test_attention import GRAPHS, saved
from tests.support import assert_close, shell, slow_unless, write
from tests.support.gpu.dialects import loaded, scheduled_for, with_reference
from tests.support.gpu.machine_code import of_nvidia
from tests.support.schedules import with_kernels

BF16 = {"precision.storage": "bf16"}
IN_PIECES = {"gpu.arch": "sm_90", "precision.compute": "native"}
TRAINING = {"train.optimizer": "sgd", "train.lr": 1.0, "train.scalars": "f32"}
# Beyond the length that is stored whole, and no multiple of a turn's keys.
LENGTH = 1031


def layer(length, heads, width, causal=True, rotary=False):
    x = oc.input("x", f"{length}|{heads * width}")
    y = nn.multi_head_attention(x, "a", heads, width, causal=causal, rotary=rotary)
    return {"y": y, "loss": nn.mean(y * y)}


def streaming(unit):
    return [kernel for kernel in unit.program.entries[0].kernels if any(nest.turn for nest in kernel.nests)]


def assert_same_step(shaped, scheduled, settings, shape, tolerance):
    program, reference = loaded(scheduled, settings), driver.runnable(shaped, settings)
    before = {name: cells.astype("f4") for name, cells in reference.weights.items()}
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_close(program(x=x)["y"], reference(x=x)["y"], tolerance)
    got, wanted = ({name: x.weights[name] - old for name, old in before.items()} for x in (program, reference))
    for name in (name for name, cells in before.items() if cells.ndim > 1 and name != "a.k.bias"):
        assert_close(got[name], wanted[name], 10 * tolerance)
    # Unless the keys are rotated, only rounding moves their bias. So the queries' gives the scale.
    assert abs(got["a.k.bias"] - wanted["a.k.bias"]).max() <= 10 * tolerance * abs(wanted["a.q.bias"]).max()


@pytest.mark.parametrize(("keys", "kernels"), [({}, 1), (TRAINING, 3)])
def test_scores_are_on_matrix_instructions_masked_turns_are_skipped_and_memory_is_linear(keys, kernels):
    short, long = (scheduled_for("cuda", layer(length, 12, 64), BF16 | keys)[1] for length in (3001, 30010))
    nests = [nest for kernel in streaming(short) for nest in kernel.nests]
    assert len(streaming(short)) == len(streaming(long)) == kernels
    # A product has turns, heads, rows and columns.
    products = [nest for nest in nests if nest.stage.dot and sum(size > 1 for size in nest.stage.shape) == 4]
    assert len(products) >= 3 * kernels and all(nest.blocking.instruction for nest in products)
    assert all(nest.stage.span for nest in nests if nest.turn and not nest.is_per_turn)
    entries = [unit.program.entries[0] for unit in (short, long)]
    little, much = (entry.bytes_in("arena") + entry.bytes_in("constant") for entry in entries)
    # A byte for each pair would be 108 MB.
    assert little < 60e6 and much < 11 * little


def test_by_default_no_f32_is_in_pieces():
    program = scheduled_for("cuda", layer(3001, 12, 64), TRAINING | {"gpu.arch": "sm_90"})[1].program
    assert {nest.blocking.instruction for _, nest in program.entries[0].nests()} == {""}


def test_a_wide_layer_over_many_rows_is_not_taken_for_attention():
    y = nn.linear(oc.relu(nn.linear(oc.input("x", "2048|64"), "up", 3072)), "down", 64)
    assert streaming(scheduled_for("cuda", {"loss": nn.mean(y * y)}, BF16 | TRAINING)[1]) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "causal", "keys", "tolerance"),
    [("opencl", True, {}, 1e-4), ("opencl", False, {}, 1e-4), ("cuda", True, BF16, 2e-2)],
)
def test_a_training_step_follows_the_reference(backend, causal, keys, tolerance):
    shaped, scheduled, settings = scheduled_for(backend, layer(LENGTH, 1, 16, causal), TRAINING | keys)
    assert len(streaming(scheduled)) == 3
    assert_same_step(shaped, scheduled, settings, (LENGTH, 16), tolerance)


@pytest.mark.parametrize(
    ("arch", "storage", "length", "width", "options"),
    [
        # One row, and one pair of columns, are left over.
        ("sm_90", "bf16", 129, 18, {}),
        slow_unless(False, "sm_90", "f16", 128, 32, {"causal": False, "rotary": True}),
        slow_unless(False, "sm_90", "source", 99, 64, {}),
        slow_unless(False, "sm_90", "bf16", 333, 128, {}),
        slow_unless(False, "sm_80", "f16", 150, 7, {}),
    ],
)
def test_short_attention_on_tensor_cores_stays_in_registers(arch, storage, length, width, options):
    keys = TRAINING | IN_PIECES | {"gpu.arch": arch, "precision.storage": storage}
    shaped, scheduled, settings = scheduled_for("cuda", layer(length, 2, width, **options), keys)
    assert [kernel.is_resident for kernel in streaming(scheduled)] == [True] * 3
    assert_same_step(shaped, scheduled, settings, (length, 2 * width), 1e-4 if storage == "source" else 2e-2)


@pytest.mark.parametrize("spelling", [slow_unless(name == "triangle", name) for name in GRAPHS])
def test_each_spelling_gives_attention(tmp_path, spelling):
    program = oc.compile(saved(tmp_path, spelling), dims={"batch": 2, "length": LENGTH}, set={"backend": "opencl"})
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 2, LENGTH, 8), np.float32)
    real = np.arange(LENGTH) <= np.reshape([70, 1030], (2, 1, 1, 1))
    seen = real & (np.tri(LENGTH, dtype=bool) | (spelling in ("added", "longer")))
    weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) / (8**0.5 if spelling == "operator" else 1)) * seen
    assert_close(program(q=q, k=k, v=v, real=real)["y"], weights / weights.sum(3, keepdims=True) @ v)
    # A row that is joined or sliced is not read key by key.
    assert (program.unit.program.plans[0].arena_bytes < LENGTH**2) == (spelling != "longer")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["hip", "metal"])
def test_other_dialects_take_turns_too(backend):
    program, reference = with_reference(backend, layer(LENGTH, 1, 16)["y"], BF16)
    x = np.random.default_rng(0).standard_normal((LENGTH, 16), np.float32)
    assert_close(*(next(iter(each(x=x).values())) for each in (program, reference)), 2e-2)


def test_nvidias_compiler_takes_it_with_no_spills():
    _, scheduled, settings = scheduled_for("cuda", layer(3001, 12, 64)["y"], BF16)
    code = of_nvidia(driver.codegen(scheduled, settings).program.code[0].decode(), "sm_80").values()
    assert any("HMMA" in text and "MUFU" in text for text in code)
    assert not any("STL" in text for text in code)


def test_its_text_reads_back_and_its_lock_file_replays(tmp_path):
    saved(tmp_path, "operator")
    steps = f"ocannlc frontend model.onnx | ocannlc shapes --dim batch=1 --dim length={LENGTH} | ocannlc lower"
    steps += " | ocannlc schedule --backend cuda --set gpu.arch=sm_90 --lock team.lock"
    shown = [shell(f"{steps} {option} | ocannlc show | ocannlc show").stdout for option in ("", "--locked")]
    kernels = [[line for line in text.splitlines() if "kernel(" in line or "turn=" in line] for text in shown]
    assert any("turn=" in line for line in kernels[0]) and kernels[0] == kernels[1]


@pytest.fixture(scope="module")
def resident():
    return scheduled_for("cuda", layer(200, 2, 32)["y"], BF16 | {"gpu.arch": "sm_90"})[1]


def test_a_resident_forward_pass_has_two_products_and_no_spills(resident):
    (kernel,) = streaming(resident)
    assert all(nest.stage.span for nest in kernel.nests if nest.turn and not nest.is_per_turn)
    source = driver.codegen(resident, resolve(Request({}))).program.code[0].decode()
    (code,) = (text for text in of_nvidia(source, "sm_90").values() if "MUFU.EX2" in text)
    # The scores of 32 terms, and the values of 64 keys, at 16 to an instruction. The last task has code of its own.
    assert code.count("HGMMA") == 2 * (2 + 4) and "STL" not in code and " STS" not in code


def attending(length, width, weights="weights"):
    """Attention with an added bias for each key. `weights` names what the product with the values takes."""
    size = f"float[{length}, {width}]"
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 23]>
        m ({size} q, {size} k, {size} v, float[{length}] bias) => ({size} y) <int64[1] last = {{-1}}> {{
            products = Gemm<transB = 1>(q, k)
            scores = Add(products, bias)
            weights = Softmax(scores)
            peak = ReduceMax(scores, last)
            gap = Sub(scores, peak)
            power = Exp(gap)
            squared = Mul(power, power)
            y = MatMul({weights}, v)
        }}""")


@pytest.mark.parametrize(
    "powers",
    [
        "peak = ReduceMax(shown, last)\ngap = Sub(shown, peak)\nall = Exp(gap)\npowers = Where(mask, all, zero)",
        "peak = ReduceMax(shown, last)\ngap = Sub(scores, peak)\nall = Exp(gap)\npowers = Mul(all, kept)",
    ],
    ids=["an empty row", "a hidden first turn"],
)
def test_a_models_own_masks_of_the_peak_and_the_powers_are_kept(powers):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 23]>
        m (float[128, 64] q, float[128, 64] k, float[128, 64] v, bool[128, 1] asks, bool[128] real)
          => (float[128, 64] y) <int64[1] last = {{-1}}> {{
            zero = Constant<value_float = 0.0>()
            lowest = Log(zero)
            scores = Gemm<transB = 1>(q, k)
            mask = And(asks, real)
            kept = Cast<to = 1>(mask)
            shown = Where(mask, scores, lowest)
            {powers}
            y = MatMul(powers, v)
        }}""")
    program, reference = with_reference("cuda", model, IN_PIECES)
    assert any("resident" in kernel.instructions for kernel in program.unit.program.plans[0].kernels)
    given = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 128, 64), "f4") / 3, strict=True))
    given |= {"asks": np.arange(128)[:, None] < (100 if "Where" in powers else 128), "real": np.arange(128) >= 64}
    wanted = reference(**given)["y"]
    assert np.isfinite(wanted).all()
    assert_close(program(**given)["y"], wanted)


@pytest.mark.parametrize(
    ("weights", "passes"), [("weights", 1), slow_unless(False, "power", 1), slow_unless(False, "squared", 2)]
)
def test_f32_attention_follows_a_peak_that_moves_only_if_its_terms_scale_with_it(weights, passes):
    _, scheduled, settings = scheduled_for("cuda", attending(130, 64, weights), IN_PIECES)
    (kernel,) = streaming(scheduled)
    assert kernel.is_resident and sum(bool(each.nests[0].turn) for each in passes_of(kernel)) == passes
    program, (q, k, v) = loaded(scheduled, settings), np.random.default_rng(0).standard_normal((3, 130, 64), "f4") / 2
    # The first turn is hidden. The others' peaks rise, for some rows by more than a power could hold.
    bias, q[::2, 0], k[:, 0] = np.where(np.arange(130) < 64, -np.inf, 0).astype("f4"), 4, 30 * (np.arange(130) > 127)
    scores = q.astype(float) @ k.T + bias
    powers = np.exp(scores - scores.max(1, keepdims=True))
    wanted = {"weights": powers / powers.sum(1, keepdims=True), "power": powers, "squared": powers**2}[weights] @ v
    assert_close(program(q=q, k=k, v=v, bias=bias)["y"], wanted, 1e-4)
    if weights == "power":
        assert np.isnan(program(q=q, k=k, v=v, bias=bias - np.inf)["y"]).all()


@pytest.mark.parametrize(
    ("change", "everywhere", "problem"),
    [
        ({"buffers": 3}, False, "have one blocking"),
        ({"swizzled": False}, True, "a swizzle"),
        ({"instruction": "wgmma.m64k16.f16"}, True, "cannot take its operands exactly"),
        ({"instruction": "mma.sync.m16n8k16.bf16", "down": 4, "buffers": 9}, True, "1 to 8 buffers"),
        ({"instruction": "mma.sync.m16n8k8.tf32", "down": 4}, True, "instructions for 16 bits"),
        ({"instruction": ""}, True, "names its instruction"),
    ],
)
def test_the_verifier_holds_a_resident_kernel_to_its_rules(resident, change, everywhere, problem):
    (kernel,) = streaming(resident)
    nests = [replace(x, blocking=replace(x.blocking, **change)) for x in kernel.nests[: None if everywhere else 1]]
    changed = replace(kernel, nests=(*nests, *kernel.nests[len(nests) :]))
    with pytest.raises(FormatError, match=problem):
        verify(with_kernels(resident, [changed if x is kernel else x for x in resident.program.entries[0].kernels]))


@pytest.mark.parametrize(
    ("reader", "last", "problem"),
    [(-1, lambda index: index + 1, "beyond the ends"), (1, lambda index: 63 - index, "another thread holds")],
)
def test_a_thread_of_a_resident_kernel_reads_only_its_own_cells(resident, reader, last, problem):
    (kernel,) = streaming(resident)
    nests = list(kernel.nests)
    stage = nests[reader].stage
    body = (replace(x, index=(*x.index[:-1], last(x.index[-1]))) if x in stage.loads else x for x in stage.body)
    nests[reader] = replace(nests[reader], stage=replace(stage, body=tuple(body)))
    changed = replace(kernel, nests=tuple(nests))
    with pytest.raises(FormatError, match=problem):
        verify(with_kernels(resident, [changed if x is kernel else x for x in resident.program.entries[0].kernels]))


def test_a_resident_kernel_is_shown_read_back_and_replayed():
    header = "import ocannlc as oc\nfrom ocannlc import nn\n"
    write("model.py", f"{header}{inspect.getsource(layer)}\ndef main(): return layer(200, 2, 32)")
    steps = "ocannlc frontend model.py | ocannlc shapes | ocannlc lower --set precision.storage=bf16"
    steps += " | ocannlc schedule --backend cuda --set gpu.arch=sm_90 --lock team.lock"
    shown = [shell(f"{steps} {option} | ocannlc show | ocannlc show").stdout for option in ("", "--locked --explain")]
    assert 0 < shown[0].count("resident=True") == shown[1].count("resident=True")
