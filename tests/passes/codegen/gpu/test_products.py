"""Products that are staged in shared memory: their results, what is really emitted, and that the checks can fail."""

import re
import runpy
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from ocannlc import driver
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.ir.verifiers import gpu_legality
from ocannlc.formats.targets import matrix
from ocannlc.formats.targets.gpu_machines import MACHINES
from ocannlc.runtime.gpu.program import GpuProgram
from tests.passes.codegen.gpu.test_races import complaints
from tests.support import FIXTURES, assert_close, slow_unless
from tests.support.gpu import machine_code
from tests.support.gpu.dialects import SHIMS, scheduled_for, with_reference
from tests.support.gpu.emulated import emulated
from tests.support.gpu.emulator import Fault
from tests.support.gpu.products import BF16, E4M3, E5M2, F16, F32, Batch, Plan, with_source

GPUS = {machine.gpu.arch: machine.gpu for machine in MACHINES}
MMA_BF16, MMA_TF32 = "mma.sync.m16n8k16.bf16", "mma.sync.m16n8k8.tf32"
SPLIT = "wgmma.m64k16.3xbf16"
TRANSPOSITIONS = list(product((False, True), repeat=2))


def instructions(arch):
    return [unit for unit in matrix.INSTRUCTIONS.values() if unit.runs_on(GPUS[arch])]


def running(unit):
    backend = unit.program.target.backend
    return GpuProgram(unit, "auto", Path()) if backend == "opencl" else emulated(unit, **SHIMS[backend])


def labels(unit):
    return [kernel.instructions for kernel in unit.program.plans[0].kernels]


def every_variant(arch, transpositions=TRANSPOSITIONS, only=""):
    """Each instruction with its operands either way round, on sizes that no tile divides."""
    batch = Batch(GPUS[arch])
    units = [unit for unit in instructions(arch) if unit.name.startswith(only)]
    for unit, (number, transposed) in product(units, enumerate(transpositions)):
        blocking = Blocking(2, 1, 1, 2 * unit.depth, (3, 2, 1, 4)[number], unit.name, swizzled=number % 3 == 0)
        plan = Plan(blocking, 2, 3 + number % 2)
        if unit.reads_shared:
            depth = 16 << (number if unit.pieces == 1 else number % 3)
            blocking = replace(blocking, across=1, down=1 + number % 2, depth=depth, swizzled=True)
            plan = Plan(blocking, 1, (6, 16, 4, 8)[number])
        batch.plain(plan, unit.types, (48, 80, 9 * unit.depth), transposed)
    return batch


def every_kind(batch, plan, dtype):
    batch.plain(plan, (dtype, dtype), (33, 17, 45), (True, False))
    batch.fused(plan, dtype, (40, 24, 40))
    batch.attention(plan, dtype)
    batch.convolution(plan, dtype, channels=8)
    batch.convolution(plan, dtype, channels=3)
    batch.limited(plan, dtype, "k0", 37)
    batch.limited(plan, dtype, "i1", 13)
    batch.gathered(plan, dtype)
    batch.chained(plan, dtype)
    batch.chained(plan, dtype, tile=0)
    return batch


@cache
def kinds_on_tensor_cores(arch):
    batch = every_kind(Batch(GPUS[arch]), Plan(Blocking(2, 2, 1, 32, 3, MMA_BF16, swizzled=True), 1, 2), BF16)
    return batch, batch.unit()


@pytest.mark.parametrize("arch", ["sm_89", "sm_90", "gfx90a", "gfx1100", "apple7"])
def test_every_instruction_gives_the_product(arch):
    batch = every_variant(arch, only="wgmma" if arch == "sm_90" else "")
    assert batch.wrong(running(batch.unit())) == []


def test_every_kind_of_product_is_right_on_tensor_cores():
    batch, unit = kinds_on_tensor_cores("sm_80")
    assert batch.wrong(running(unit)) == []
    assert all(label.startswith(f"{MMA_BF16} 32x32x32 ldmatrix") for label in labels(unit))
    # Odd sizes, and three channels of two bytes, leave no aligned copy of four bytes.
    assert [n for n, label in enumerate(labels(unit)) if "cp.async" not in label] == [0, 4]


@pytest.mark.slow
def test_every_kind_of_product_is_right_in_pieces():
    batch = every_kind(Batch(GPUS["sm_90"]), Plan(Blocking(1, 1, 1, 32, 2, SPLIT, swizzled=True), 1, 2), F32)
    assert batch.wrong(running(batch.unit())) == []


def test_pieces_keep_every_bit_of_f32_and_its_infinities():
    batch, plan = Batch(GPUS["sm_90"]), Plan(Blocking(1, 1, 1, 16, 2, SPLIT, swizzled=True), 1, 2)
    batch.every_bit(plan)
    batch.overflows(plan)
    unit = batch.unit()
    assert batch.wrong(running(unit)) == []
    unsaturated = with_source(unit, unit.program.code[0].decode().replace(".satfinite", ""))
    assert [name.split()[0] for name in batch.wrong(running(unsaturated))] == ["y3output"]


def test_every_kind_of_product_is_right_on_opencl():
    batch = every_kind(Batch(GPUS["generic"]), Plan(Blocking(4, 4, 2, 4, 2), 2, 1), F32)
    assert batch.wrong(running(batch.unit())) == []


def test_oclgrind_finds_no_race_and_no_stray_access_unless_a_barrier_is_missing():
    batch, settings = Batch(GPUS["generic"]), resolve(Request({}))
    batch.convolution(Plan(Blocking(4, 4, 2, 4, 1), 2, 1), F32, channels=2)
    batch.limited(Plan(Blocking(4, 2, 1, 8, 3, swizzled=True), 2, 2), F16, "k0", 19, (9, 10, 40))
    batch.chained(Plan(Blocking(4, 4, 4, 4, 2), 2, 1), F32, rows=14, tile=8)
    assert complaints(batch.scheduled(), settings, batch.inputs) == ""
    unguarded = partial(re.sub, r"barrier\(.*;", "", count=1)
    assert "data race" in complaints(batch.scheduled(), settings, batch.inputs, unguarded)


@pytest.mark.parametrize("backend", [slow_unless(name == "cuda", name) for name in ("cuda", "hip")])
def test_a_transformer_trains_on_matrix_instructions(backend):
    """A value near a tie may round the other way than in the reference, which moves a step by a unit of bf16."""
    model = runpy.run_path(FIXTURES / "gpt2_mini/model.py")["main"](2, 40, 1, 2, 32, 96, 72)
    keys = {"precision.storage": "bf16", "train.optimizer": "sgd", "train.lr": 1.0}
    program, reference = with_reference(backend, model, keys)
    kernels = program.unit.program.plans[0].kernels
    on_matrices = sum(kernel.flops for kernel in kernels if re.search(r"mma\.sync|mfma", kernel.instructions))
    assert 2 * on_matrices > sum(kernel.flops for kernel in kernels), "the model is too small to test them"
    before = {name: np.array(cells) for name, cells in reference.weights.items()}
    tokens = dict(zip("xy", np.random.default_rng(0).integers(0, 72, (2, 2, 40)), strict=True))
    assert_close(program(**tokens)["loss"], reference(**tokens)["loss"], 1e-4)
    for name, cells in before.items():
        assert_close(program.weights[name] - cells, reference.weights[name] - cells, 2**-7)


def test_narrower_operands_are_widened_on_their_way_to_shared_memory():
    batch = Batch(GPUS["sm_80"])
    for name, types in ((MMA_BF16, (BF16, E4M3)), ("mma.sync.m16n8k16.f16", (E5M2, E4M3))):
        batch.plain(Plan(Blocking(1, 1, 1, 16, 2, name)), types, (20, 16, 48))
    assert batch.wrong(running(unit := batch.unit())) == []
    assert ["cp.async" in label for label in labels(unit)] == [True, False]


def test_tf32_rounds_its_operands_to_nearest():
    batch, sizes = Batch(GPUS["sm_80"]), (16, 8, 8)
    cells = batch.random.integers(1 << 13, 1 << 14, (16, 8))
    (a, _), (b, y) = batch.matrices((F32, F32), sizes, (False, False), (cells, None))
    batch.add(batch.dot(a, b, (8,)), (cells + 4) // 8 * 8 @ y, Plan(Blocking(1, 1, 1, 8, 1, MMA_TF32)))
    assert batch.wrong(running(batch.unit())) == []


@pytest.mark.parametrize("name", ["mma.sync.m16n8k32.e4m3", "mma.sync.m16n8k16.f16"])
def test_the_data_for_a_card_shows_short_sums_and_flushed_subnormals(name):
    batch, unit = Batch(GPUS["sm_89"]), matrix.INSTRUCTIONS[name]
    for add in (batch.wide_sums, batch.subnormals):
        add(Plan(Blocking(1, 1, 1, 32, 1, name)), unit.types)
    assert batch.wrong(running(batch.unit())) == []
    (wide, small), cells = batch.expected.values(), batch.inputs["x2"].astype(float)
    assert (wide > 1 << 16).all() and (wide % (1 << 17 - 13)).any()
    assert (
        small.any() and (abs(cells) < unit.types[0].encoding.size_of(1 << unit.types[0].encoding.fraction_bits)).all()
    )


@pytest.mark.parametrize(
    ("source", "staged"),
    [slow_unless(pair in ((F32, DType.I16), (F32, DType.U16), (F32, BF16)), *pair) for pair in product(DType, DType)],
)
def test_real_compilers_take_an_operand_of_any_type_that_is_cast_to_any_other(source, staged):
    for arch, compiled in (("sm_90", machine_code.of_nvidia), ("gfx942", machine_code.of_amd)):
        batch = Batch(GPUS[arch])
        for buffers, transposed in product((1, 3), (False, True)):
            (a, _), (b, _) = batch.matrices((source, source), (64, 64, 64), (transposed, False))
            wide = DType.I32 if staged is DType.BOOL else staged.widened
            a, b = (batch.body.cast(batch.body.cast(step, staged), wide) for step in (a, b))
            batch.add(batch.dot(a, b, (64,)), np.zeros((64, 64)), Plan(Blocking(4, 4, 4, 8, buffers), 2, 2))
        assert compiled(batch.unit().program.code[0].decode(), arch)


def test_a_register_tile_adds_no_term_beyond_the_last():
    """The one product underflows to -0, and adding +0 to that would give +0."""
    batch, tiny = Batch(GPUS["sm_80"]), np.full((1, 1), 1e-30)
    (a, x), (b, y) = batch.matrices((F32, F32), (2, 2, 1), (False, False), (-tiny.repeat(2, 0), tiny.repeat(2, 1)))
    batch.add(batch.dot(a, b, (1,)), x @ y, Plan(Blocking(2, 2, 1, 4)))
    (found,) = running(batch.unit()).run(0, list(batch.inputs.values())).values()
    assert np.signbit(found).all()


def random_batch(arch, seed, count):
    batch, choices = Batch(GPUS[arch], seed), [None, None, *instructions(arch)]

    def any_of(*options):
        return options[batch.random.integers(len(options))]

    while len(batch.kernels) < count:
        unit, buffers, swizzled = any_of(*choices), any_of(1, 2, 3, 5), any_of(False, True)
        if unit:
            depth, types = unit.depth * any_of(1, 2, 3), unit.types
            blocking = Blocking(any_of(1, 2, 3), any_of(1, 2), 1, depth, buffers, unit.name, swizzled)
        else:
            types = (any_of(F32, F16, E4M3, DType.F64 if batch.gpu.has_f64 else F32, DType.I32),) * 2
            blocking = Blocking(
                any_of(1, 5, 8), any_of(2, 3, 8), any_of(1, 2, 4), any_of(1, 6, 8), buffers, "", swizzled
            )
        plan, sizes = Plan(blocking, any_of(1, 2, 3), any_of(1, 2, 3)), [any_of(1, 7, 16, 34, 52, 80) for _ in range(3)]
        match any_of("plain", "plain", "convolution", "limited") if types[0] is types[1] else "plain":
            case "convolution":
                batch.convolution(plan, types[0], any_of(1, 2, 4, 16))
            case "limited" if types[0].is_float and min(sizes) > 1:
                batch.limited(plan, types[0], any_of("k0", "i1"), any_of(-(1 << 62), 0, 5, 32, 1 << 62), sizes)
            case _:
                batch.plain(plan, types, tuple(sizes), any_of(*TRANSPOSITIONS))
        nest = batch.kernels[-1].nests[0]
        if gpu_legality.product_problem(nest.stage, nest.tiling, blocking, batch.gpu):
            del batch.expected[batch.kernels.pop().nests[0].stage.name]
    return batch


@pytest.mark.parametrize(("seed", "arch"), [slow_unless(arch == "sm_89", n, arch) for n, arch in enumerate(GPUS)])
def test_random_blockings_give_the_product(seed, arch):
    batch = random_batch(arch, seed, 24)
    assert batch.wrong(running(batch.unit())) == []


@cache
def pipelined():
    batch = Batch(GPUS["sm_80"])
    batch.plain(Plan(Blocking(2, 2, 1, 32, 3, MMA_BF16, swizzled=True), 1, 2), (BF16, BF16), (32, 64, 160))
    return batch, batch.unit()


@pytest.mark.parametrize(
    ("right", "planted"),
    [
        (r"asm volatile\(.bar\.sync .*;", ""),
        (r'asm volatile\("cp.async.wait_group.*', ""),
        (r"wait_group 1", "wait_group 2"),
        (r"\{%4, %5, %6, %7\}", "{%4, %6, %5, %7}"),
        (r"\.trans", ""),
    ],
    ids=["no barrier", "no wait", "short wait", "fragment index", "transposition"],
)
def test_the_emulator_catches_a_planted_fault(right, planted):
    batch, unit = pipelined()
    source, changes = re.subn(right, planted, unit.program.code[0].decode())
    assert changes and batch.wrong(running(with_source(unit, source)))


@pytest.mark.parametrize(
    ("right", "planted", "fault"), [(r"shared \+ ", "shared + 2 + ", "misaligned"), (r" \^ \w+", "", "bank conflict")]
)
def test_the_emulator_traps_a_planted_fault(right, planted, fault):
    batch, unit = pipelined()
    with pytest.raises(Fault, match=fault):
        batch.wrong(running(with_source(unit, re.sub(right, planted, unit.program.code[0].decode()))))


def test_the_kernel_that_faults_are_planted_in_has_none():
    batch, unit = pipelined()
    assert batch.wrong(running(unit)) == []


def assert_labels_are_emitted(unit):
    kernels = machine_code.of_nvidia(unit.program.code[0].decode(), unit.program.target.arch)
    for label, launch in zip(labels(unit), unit.program.plans[0].launches, strict=True):
        code, name = kernels[launch.symbol], "".join(re.findall(r"mma\.sync\S*", label)[:1])
        assert not re.search(r"\b(STL|LDL)\b", code), f"{label} spills"
        if wide := re.match(r"wgmma\.m64k16\.(?:3x)?(\w+) \d+x(\d+)", label):
            opcode = f"HGMMA.64x{wide[2]}x16.F32{'.BF16' if wide[1] == 'bf16' else ''}"
            assert set(re.findall(r"\b\w+MMA\S*", code)) == {opcode} and "LDSM" not in code, label
            continue
        if not name:
            assert "MMA" not in code.replace(".MMA", ""), label
            continue
        types = [kind.upper() for kind in name.split(".")[3:]]
        if name.endswith("-as-f16") or types == ["F16"]:
            opcode = "HMMA.16816.F32"
        elif types[0][0] == "E":
            opcode = f"QMMA.16832.F32.{types[0]}.{types[-1]}"
        else:
            opcode = f"HMMA.{'1688' if types == ['TF32'] else '16816'}.F32.{types[0]}"
        assert set(re.findall(r"\b\wMMA\S*", code)) == {opcode}, label
        assert ("LDSM" in code, "LDGSTS" in code) == ("ldmatrix" in label, "cp.async" in label), label


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", slow_unless(False, "sm_120")])
def test_machine_code_holds_what_the_label_says_and_no_spills(arch):
    batch = every_variant(arch, [(False, True), (True, False)])
    batch.plain(Plan(Blocking(2, 2, 1, 32, 4, MMA_BF16, swizzled=True), 4, 8), (BF16, BF16), (256, 256, 256))
    assert len(instructions(arch)) == {"sm_80": 3, "sm_90": 10}.get(arch, 7)
    assert_labels_are_emitted(batch.unit())


@pytest.mark.slow
def test_a_searched_step_holds_what_its_labels_say():
    model = runpy.run_path(FIXTURES / "gpt2_mini/model.py")["main"](layers=1)
    _, scheduled, settings = scheduled_for("cuda", model, {"precision.storage": "bf16", "train.optimizer": "sgd"})
    unit = driver.codegen(scheduled, settings)
    assert sum("mma.sync" in label for label in labels(unit)) > 10
    assert_labels_are_emitted(unit)


def test_every_kind_of_product_reaches_the_instruction():
    assert_labels_are_emitted(kinds_on_tensor_cores("sm_80")[1])


@pytest.mark.parametrize(("arch", "opcode"), [("gfx90a", "v_mfma_f32_16x16x16"), ("gfx1100", "v_wmma_f32_16x16x16_")])
def test_amd_code_holds_the_instruction_and_no_spills(arch, opcode):
    code = machine_code.of_amd(every_variant(arch, [(True, True)]).unit().program.code[0].decode(), arch)
    assert f"{opcode}f16" in code and f"{opcode}bf16" in code
    assert re.findall(r"\.vgpr_spill_count: +(\d+)", code) == ["0", "0"]


def stage_of(types, terms=8):
    batch = Batch(GPUS["sm_89"])
    batch.plain(Plan(Blocking(1, depth=1)), types, (8, 8, terms))
    return batch.kernels[0].nests[0].stage


@pytest.mark.parametrize(
    ("types", "arch", "tf32", "expected"),
    [
        ((F32, BF16), "sm_89", False, []),
        ((F16, BF16), "sm_89", False, []),
        ((F32, F32), "sm_89", True, ["m16n8k8.tf32"]),
        ((DType.F64, DType.F64), "sm_89", True, []),
        ((BF16, E4M3), "sm_89", False, ["m16n8k16.bf16"]),
        ((E4M3, E4M3), "sm_89", False, ["m16n8k16.f16", "m16n8k16.bf16"]),
        ((E4M3, E4M3), "sm_80", False, ["m16n8k16.f16", "m16n8k16.bf16"]),
        ((F16, F16), "generic", True, []),
    ],
)
def test_an_instruction_is_usable_only_if_it_changes_no_operand(types, arch, tf32, expected):
    found = matrix.usable(stage_of(types), GPUS[arch], tf32=tf32)
    assert [unit.name.removeprefix("mma.sync.") for unit in found] == expected


@pytest.mark.parametrize(
    ("types", "terms", "expected"), [((F32, BF16), 64, [SPLIT]), ((F32, F32), 63, []), ((DType.F64,) * 2, 64, [])]
)
def test_only_a_long_sum_of_f32_is_taken_in_pieces(types, terms, expected):
    assert [unit.name for unit in matrix.usable(stage_of(types, terms), GPUS["sm_90"], native=True)] == expected


@pytest.mark.parametrize(
    ("blocking", "down", "reason"),
    [
        (Blocking(1, 1, 1, 16, 1, "mma.sync.m16n8k16.f16"), ("i0",), "cannot take its operands exactly"),
        (Blocking(1, 1, 1, 32, 1, "mma.sync.m16n8k32.e4m3"), ("i0",), "sm_80 has no instruction"),
        (Blocking(1, 1, 1, 24, 1, MMA_BF16), ("i0",), "a multiple of 16"),
        (Blocking(8, 8, 1, 16, 1, MMA_BF16), ("i0",), "2048 threads"),
        (Blocking(4, 4, 1, 512, 2, MMA_BF16), ("i0",), "bytes of shared memory"),
        (Blocking(4, 4, 1, 8, 9), ("i0",), "1 to 8 buffers"),
        (Blocking(4, 4, 1, 8), ("k0",), "one that its rows share"),
    ],
)
def test_a_blocking_is_refused_with_its_reason(blocking, down, reason):
    assert reason in gpu_legality.product_problem(
        stage_of((BF16, BF16)), Tiling((AxisName("i1"),), 1, tuple(map(AxisName, down))), blocking, GPUS["sm_80"]
    )
