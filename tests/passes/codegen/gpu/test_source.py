"""`codegen --emit source`: HIP compiles for AMD's processors, and Metal's launch plan encodes the object's launches."""

import re
import sys
from dataclasses import replace

import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.verifiers.gpu_legality import nest_problem
from ocannlc.passes.codegen import gpu_source
from tests.passes.codegen.gpu.test_functions import every_function
from tests.support import CLASSIFIER, FIXTURES, ROOT, shell, stages, tool, write
from tests.support.gpu.dialects import scheduled_for
from tests.support.gpu.machine_code import of_amd, of_nvidia


def source_of(arguments):
    return shell(f"ocannlc compile {arguments} --emit source").stdout


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_hip_compiles_for_amd_with_no_spills(arch):
    source = source_of(f"{write('model.py', CLASSIFIER)} --optimizer adamw --backend hip --set gpu.arch={arch}")
    assembly = of_amd(source, arch)
    assert assembly.count(".amdhsa_kernel ") == source.count("\nvoid kernel_") > 0
    assert assembly.count(".vgpr_spill_count: 0") == assembly.count(".amdhsa_kernel ")


def printed(backend, model):
    scheduled = scheduled_for(backend, model)[1].program
    return gpu_source(scheduled, scheduled.target)


def test_real_compilers_keep_a_product_apart_from_the_sum_that_follows_and_move_vectors():
    model = oc.input("x", 1 << 22) * oc.input("y", 1 << 22) + 3
    (nvidia,), amd = of_nvidia(printed("cuda", model), "sm_80").values(), of_amd(printed("hip", model), "gfx90a")
    assert all(word in nvidia for word in ("FMUL", "LDG.E.128", "STG.E.128")) and "FFMA" not in nvidia
    assert all(word in amd for word in ("mul_f32", "load_dwordx4", "store_dwordx4")) and "fma" not in amd


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DType)
def test_real_compilers_take_every_function(dtype):
    cuda, hip = (printed(backend, every_function(backend, dtype, 144)) for backend in ("cuda", "hip"))
    assert len(of_nvidia(cuda, "sm_80")) == cuda.count("__global__") > 0
    assert of_amd(hip, "gfx90a").count(".amdhsa_kernel ") == hip.count("\nvoid kernel_") > 0


HOST = """
#include "step.metal"

int main() {
  MTL::ComputePipelineState states[64], *pipelines[64];
  for (int n = 0; kernel_names[n]; n++) states[n].name = kernel_names[n], pipelines[n] = states + n;
  MTL::Buffer weight{"weight", 0}, constant{"constant", 0}, arena{"arena", 0}, ports[16], *port[16];
  for (int n = 0; n < 16; n++) ports[n] = {"port", n}, port[n] = ports + n;
  MTL::CommandQueue queue;
  encode_setup_0(&queue, pipelines, {&weight, &constant, &arena, port});
  encode_step_0(&queue, pipelines, {&weight, &constant, &arena, port});
}
"""


def test_metals_plan_encodes_a_step_as_one_command_buffer():
    arguments = f"{write('model.py', CLASSIFIER)} --optimizer sgd --backend metal --set train.scalars=f32"
    write("step.metal", source_of(arguments))
    shell(f"ocannlc compile {arguments} -o step.ocir")
    encoded = shell(
        f"{tool('g++')} -Wall -Werror -I'{ROOT}/tests/support/gpu' {write('host.cpp', HOST)} && ./a.out"
    ).stdout
    plan, expected = open_unit("step.ocir").program.plans[0], []
    for setup in (True, False):
        expected += ["buffer", "serial"]
        for launch in (each for each, kernel in zip(plan.launches, plan.kernels, strict=True) if kernel.setup == setup):
            expected.append(f"kernel {launch.symbol}")
            expected += (f"argument {n} {space} {place}" for n, (space, place) in enumerate(launch.arguments))
            expected.append(f"dispatch {launch.blocks} {launch.threads}")
        expected.append("end")
    assert len(plan.launches) > 3
    assert encoded.splitlines() == expected


def test_a_name_stays_text_in_the_source():
    name = "x */\\n#error injected \\\\"
    write("model.py", f"import ocannlc as oc\ndef main():\n    return {{'{name}': oc.input('x', '4') + 1}}")
    write("step.metal", source := source_of("model.py --backend metal"))
    assert "injected" in source
    shell(f"{tool('g++')} -Wall -Werror -fsyntax-only -I'{ROOT}/tests/support/gpu' {write('host.cpp', HOST)}")


def test_indices_are_64_bits_wide_only_where_they_must_be():
    small, large = (printed("cuda", oc.einsum("i;j=>ij", x, x)) for x in (oc.input("x", n) for n in (40_000, 50_000)))
    assert "const i64" not in small
    assert "const i64" in large


def test_gpu_code_is_source_alone_and_needs_no_llvm():
    model = FIXTURES / "mlp_small" / "model.py"
    shell(f"ocannlc frontend '{model}' | ocannlc shapes | ocannlc lower | ocannlc schedule --backend metal -o s.ocir")
    assert "use --emit source" in shell("ocannlc codegen s.ocir --emit llvm", 3).stderr
    imported = shell(f"'{sys.executable}' -X importtime -m ocannlc codegen s.ocir -o object.ocir").stderr
    assert "codegen.gpu.printer" in imported
    assert "llvmlite" not in imported


def test_a_processors_16_bit_sums_are_refused():
    x = oc.input("x", "8,8", "f16")
    native = stages(oc.einsum("ik;kj=>ij", x, x), precision_compute="native", cpu_target="sapphirerapids")[0][-1]
    stage = next(nest.stage for _, nest in native.program.entries[0].nests() if nest.stage.reduce)
    scheduled = scheduled_for("metal", x + 1)[1].program
    kernel, nest = next(scheduled.entries[0].nests())
    assert "needs a processor's f16 arithmetic" in nest_problem(kernel, replace(nest, stage=stage), scheduled.target)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_an_object_asks_for_f64_only_if_it_uses_it(dtype):
    units, settings = stages(oc.input("x", "9", dtype=dtype) * 2, backend="opencl", gpu_arch="generic")
    assert driver.codegen(units[-1], settings).program.target.has_f64 == (dtype == "f64")


def test_hip_refuses_a_launch_of_more_threads_than_it_can_count():
    def launched(backend):
        unit = scheduled_for(backend, oc.einsum("i;j=>ij", oc.input("x", 1 << 18), oc.input("y", 1 << 18)))[1]
        ((kernel,),) = (entry.kernels for entry in unit.program.entries)
        (nest,) = kernel.nests
        nest = replace(nest, tiling=replace(nest.tiling, rows=1, vectors=1))
        entry = replace(unit.program.entries[0], kernels=(replace(kernel, nests=(nest,)),))
        return gpu_source(replace(unit.program, entries=(entry,)), unit.program.target)

    assert launched("cuda")
    with pytest.raises(oc.UnsupportedError, match=r"needs \d+ blocks, and hip allows"):
        launched("hip")


@pytest.mark.parametrize(("dtype", "opcode"), [("bf16", "BF16"), ("f16", "F16")])
def test_nvidias_own_instruction_rounds_to_16_bits(dtype, opcode):
    (code,) = of_nvidia(printed("cuda", oc.cast(oc.input("x", 1 << 22), dtype)), "sm_90").values()
    assert re.search(rf"F2FP?\.{opcode}", code)
