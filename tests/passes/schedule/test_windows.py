"""Winograd's convolution and margins in place of padding, against the reference evaluator."""

import random
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.layout import Layout
from ocannlc.formats.ir.legality import verify
from ocannlc.passes.schedule.rewrites.winograd.matrices import SIZES, matrices
from tests.support import assert_close, inputs_for, shell, stages, write
from tests.support.schedules import edited, with_kernels


def flops(program):
    return sum(kernel.flops for kernel in program.unit.program.plans[0].kernels if not kernel.setup)


@pytest.mark.parametrize(("size", "scale_taps"), [(size, scale) for size in SIZES for scale in (False, True)])
def test_the_matrices_correlate_exactly(size, scale_taps):
    choose = random.Random(size)
    for taps in range(2, size):
        signal, kernel = ([Fraction(choose.randint(-99, 99)) for _ in range(count)] for count in (size, taps))
        spread, spread_taps, gather = map(np.array, matrices(size + 1 - taps, taps, scale_taps=scale_taps))
        assert list(gather @ ((spread @ signal) * (spread_taps @ kernel))) == list(np.correlate(signal, kernel))


def windowed(spec, shape, taps, channels):
    x = oc.param("x", output=shape)
    y = oc.einsum(spec, x, oc.param("w", output=channels), dims=taps)
    return {"y": y, "loss": oc.einsum("...|...->... =>", y * y)}


CORRELATIONS = {
    "padded 3x3 on ragged tiles": (
        "n, y=+p, x=+q, i; p, q, i -> o => n, y, x, o",
        (2, 23, 18, 43),
        {"p": 3, "q": 3},
        52,
    ),
    "valid 5x5, in chunks": ("n, y<+p, x<+q, i; p, q, i -> o => n, y, x, o", (3, 15, 21, 50), {"p": 5, "q": 5}, 48),
    "one window of 5": ("n, t=+p, i; p, i -> o => n, t, o", (2, 301, 130), {"p": 5}, 96),
}


@pytest.mark.parametrize("name", CORRELATIONS)
def test_a_convolution_and_both_its_gradients_multiply_less(name):
    model, options = windowed(*CORRELATIONS[name]), {"of": "loss", "set": {"threads": 2}}
    fast, reference = oc.compile(model, **options), oc.compile(model, reference=True, **options)
    direct = 3 * 2 * np.prod(fast.outputs["y"].shape) * np.prod(fast.weights["w"].shape[1:])
    assert flops(fast) < 0.6 * direct
    got = fast()
    for output, wanted in reference().items():
        assert_close(got[output], wanted, 2e-5)


def test_an_infinity_stays_in_its_window_without_winograd():
    model = nn.conv2d(oc.input("x", "1|24,24,64"), "conv", 64)
    x = np.ones((1, 24, 24, 64), np.float32)
    x[0, 9, 9, 0] = np.inf
    settings = {"numerics.winograd": False}, {"numerics.reorder": False}, {"memory.budget": "1G"}, {}
    *direct, fast = (oc.compile(model, set=keys)(x=x)["out"] for keys in settings)
    assert [(~np.isfinite(y)).any(axis=-1).sum() for y in direct] == [9] * 3
    assert 9 < (~np.isfinite(fast)).any(axis=-1).sum() <= 64


def separable():
    y = oc.tanh(nn.conv2d(oc.input("x", "2|13,10,3"), "first", 21, 1))
    return nn.depthwise_separable_conv2d(nn.depthwise_separable_conv2d(y, "a", 12, 5), "b", 9, 3)


def test_windows_read_margins_and_no_padded_copy():
    (*_, unit), settings = stages(separable(), threads=3)
    nests = [nest for _, nest in unit.program.entries[0].nests()]
    assert not any("padded" in nest.stage.name for nest in nests)
    assert [max(nest.storage.layout.margins) for nest in nests if nest.storage.layout.margins] == [(2, 2), (1, 1)]
    reference = oc.compile(separable(), reference=True)
    for seed in range(4):
        scheduled = edited(unit, random.Random(seed)) if seed else unit
        program = driver.runnable(driver.codegen(scheduled, settings), resolve(Request({})))
        # The second call finds the first's values wherever the margins share memory with another tensor.
        for inputs in (inputs_for(program, call) for call in range(2)):
            assert_close(program(**inputs)["out"], reference(**inputs)["out"])


@pytest.mark.parametrize("padding", [{"margins": ((1, 0), (0, 2))}, {"multiple": 8}])
def test_a_weight_and_a_gpus_stage_cannot_be_padded(padding):
    model = oc.param("w", input=5, output=3) @ nn.softmax(oc.input("x", "7|5"))
    (*_, unit), _ = stages(model, backend="opencl", gpu_arch="generic", schedule_search="none")
    with pytest.raises(oc.Error, match="a weight has no margins"):
        verify(replace(unit.program, layouts=(Layout((0, 1), **padding),)))

    def padded(nest):
        is_stored = nest.storage.space != "output" and len(nest.stage.shape) == 2
        return replace(nest, storage=replace(nest.storage, layout=Layout((0, 1), **padding))) if is_stored else nest

    kernels = [replace(kernel, nests=tuple(map(padded, kernel.nests))) for kernel in unit.program.entries[0].kernels]
    with pytest.raises(oc.Error, match="a GPU has no margins"):
        verify(with_kernels(unit, kernels).program)


def test_transforms_and_margins_pass_through_text_and_a_lock():
    write(
        "model.py",
        """
        import ocannlc as oc
        from ocannlc import nn

        def main():
            return nn.depthwise_separable_conv2d(oc.relu(nn.conv2d(oc.input("x", "1|19,22,60"), "a", 60)), "b", 7)
        """,
    )
    shell(
        """
        ocannlc frontend model.py | ocannlc shapes | ocannlc lower -o affine.ocir
        ocannlc schedule affine.ocir --lock model.lock > /dev/null
        ocannlc schedule affine.ocir --lock model.lock --locked | ocannlc show > scheduled.txt
        grep -q _points scheduled.txt
        grep -q margins= scheduled.txt
        ocannlc run affine.ocir --reference --random-inputs -o wanted.npz
        ocannlc codegen scheduled.txt | ocannlc run --random-inputs --expect wanted.npz
        """
    )
