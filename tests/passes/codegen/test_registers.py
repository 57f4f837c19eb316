"""A product's accumulators stay in registers, at sizes that divide badly."""

import random
import re

import pytest

import ocannlc as oc
from ocannlc.passes.codegen import listing
from tests.support import stages
from tests.support.machines import inner_loops

X86 = "vfmadd231ps", r".*(?:\(%rsp\).*%[yz]mm|%[yz]mm.*\(%rsp\)).*"
TARGETS = {"icelake-server": X86, "znver3": X86, "znver5": X86, "neoverse-n1": ("fmla", r".*\bq\d+, \[sp.*")}


@pytest.mark.parametrize("target", TARGETS)
def test_no_micro_kernel_spills(target):
    multiply_add, spill = TARGETS[target]
    draw = random.Random(target).randint
    for rows, terms in [("rows", 515), ("rows", draw(100, 250)), (draw(30, 99), draw(257, 999))]:
        x = oc.input("x", f"{rows}|{terms}")
        hidden = oc.relu(oc.param("up", output=draw(257, 800)) @ x)
        program = stages(x + oc.param("down", output=terms) @ hidden, cpu_target=target, threads=2)[0][-1].program
        loops = inner_loops("".join(listing(program, program.target, assembly=True)))
        kernels = [loop for loop in loops if loop.count(multiply_add) >= 8 and "APP" in loop]
        assert len(kernels) >= 2
        assert not re.findall(spill, "".join(kernels))


@pytest.mark.parametrize("rows", [450, "rows"])
def test_a_micro_kernel_loads_at_constant_offsets_from_pointers_that_it_steps(rows):
    """LLVM's strength reduction is off, so this is up to the generator, at free strides too."""
    scores = oc.einsum("b|m,k; b|k,n => b|m,n", oc.input("q", f"3|{rows},100"), oc.input("k", f"3|100,{rows}"))
    program = stages(scores, cpu_target="znver3", threads=2)[0][-1].program
    loops = inner_loops("".join(listing(program, program.target, assembly=True)))
    kernels = "".join(loop for loop in loops if loop.count("vfmadd231ps") >= 8)
    assert set(re.findall(r"v(?:broadcastss|movups)\s+-?\d*\(%\w+(.)", kernels)) == {")"}
