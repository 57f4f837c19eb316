"""A convolution skips the taps at which a register tile reads only padding."""

import re

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.passes.common.describe import describe_kernels
from tests.fuzz.guards import GuardedProgram
from tests.passes.schedule.test_cliffs import nests_of, scheduled
from tests.support import TARGETS, assert_close, inputs_for, shell, write
from tests.support.programs import run_onnxruntime

# The input with its channels last, the operator and its kernel.
CONVOLUTIONS = {
    "wide": ("2, 9, 13, 40", "Conv<pads=[3, 3, 3, 3]>", (64, 40, 7, 7)),
    "dilated": ("1, 21, 23, 96", "Conv<dilations=[9, 9], pads=[9, 9, 9, 9]>", (64, 96, 3, 3)),
    "one-sided": ("1, 7, 49, 80", "Conv<strides=[2, 2], pads=[0, 1, 3, 1]>", (64, 80, 4, 3)),
    "shallow": ("1, 2, 5, 47, 32", "Conv<strides=[1, 2, 2], pads=[1, 1, 1, 1, 1, 1]>", (64, 32, 3, 3, 3)),
    "padded copy": ("3, 5, 6, 40", "ConvTranspose", (40, 64, 7, 7)),
    "phases": ("2, 4, 24, 80", "ConvTranspose<strides=[2, 2]>", (80, 64, 6, 6)),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_it_skips_padding_and_nothing_else(kind):
    shape, operator, kernel = CONVOLUTIONS[kind]
    order, target = [0, len(kernel) - 1, *range(1, len(kernel) - 1)], TARGETS[len(kind) % len(TARGETS)]
    nodes = f"a = Relu(x) b = Transpose<perm={order}>(a) y = {operator}(b, w)"
    model, unit, settings = scheduled(f"float[{shape}] x", nodes, target, w=kernel)
    assert any(nest.tiling.borders for nest in nests_of(unit))
    inputs = inputs_for(Shaped((), unit.source))
    assert_close(GuardedProgram(unit, settings, at_end=True)(**inputs)["y"], run_onnxruntime(model, inputs)["y"])


def test_skipped_taps_do_not_count_as_arithmetic():
    nodes = "a = Transpose<perm=[0, 3, 1, 2]>(x) y = Conv<pads=[3, 0, 3, 0]>(a, w)"
    _, unit, _ = scheduled("float[1, 5, 48, 64] x", nodes, w=(64, 64, 7, 1))
    rows_read = sum(0 <= row + tap - 3 < 5 for row in range(5) for tap in range(7))
    kernels = describe_kernels(unit.program, unit.program.entries[0], unit.origins)
    assert sum(kernel.flops for kernel in kernels) == 2 * rows_read * 48 * 64 * 64


def test_reproducible_bits_take_every_tap():
    model, x = nn.conv2d(oc.input("x", "1|5,24,64"), "conv", 64, kernel=7), np.ones((1, 5, 24, 64))
    for reorder in (True, False):
        program = oc.compile(model, set={"numerics.reorder": reorder})
        weight = np.ones_like(program.weights["conv.weight"])
        weight[:, 0] = np.inf
        program.weights["conv.weight"] = weight
        assert np.isnan(program(x=x)["out"][0, 0]).all() != reorder


def test_a_border_passes_through_text_and_a_malformed_one_is_refused():
    write(
        "model.py",
        """
        import ocannlc as oc
        from ocannlc import nn

        def main():
            return nn.conv2d(oc.input("x", "1|5,24,64"), "conv", 64, kernel=7)
        """,
    )
    text = shell("ocannlc frontend model.py | ocannlc shapes | ocannlc lower | ocannlc schedule | ocannlc show").stdout
    write("scheduled.txt", text)
    shell("ocannlc bench scheduled.txt --random-inputs --seconds 0")
    for border, problem in (("2, 1", "an operand"), ("0, 9", "one subscript"), ("1, 0", "along the lanes")):
        write("edited.txt", re.sub(r"border\(\d, \d", f"border({border}", text))
        assert problem in shell("ocannlc codegen edited.txt -o edited.ocir", status=2).stderr
