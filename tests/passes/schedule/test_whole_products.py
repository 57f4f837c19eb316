"""Long products whose chunks are joined again."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from tests.support import assert_close, inputs_for, stages
from tests.support.gpu.dialects import scheduled_for


def chunked(unit):
    return [nest.stage.name for _, nest in unit.program.entries[0].nests() if "chunks" in nest.stage.name]


def convolution():
    return nn.conv2d(oc.input("x", "1|26,26,45"), "wide", 64, 5, stride=2)


def product(terms):
    return oc.einsum("ik;kj=>ij", oc.input("x", f"128,{terms}"), oc.input("w", f"{terms},64"))


@pytest.mark.parametrize("model", [convolution, lambda: product(1055)])
def test_short_chunks_are_joined_and_lose_no_digits(model):
    keys = {"threads": 1}
    assert not chunked(stages(model(), threads=1)[0][-1])
    assert chunked(stages(model(), threads=1, numerics_reorder=False)[0][-1])
    reference = oc.compile(model(), reference=True)
    (wanted,) = reference(**(inputs := inputs_for(reference))).values()
    errors = []
    for reorder in (True, False):
        (got,) = oc.compile(model(), set=keys | {"numerics.reorder": reorder})(**inputs).values()
        assert_close(got, wanted)
        errors.append(np.linalg.norm(got - wanted))
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize(("storage", "is_chunked"), [("bf16", False), ("source", True)])
def test_a_gpu_joins_them_for_a_matrix_instruction(storage, is_chunked):
    model = nn.linear(oc.relu(nn.linear(oc.input("x", "2048|8"), "up", 3072)), "down", 768)
    assert bool(chunked(scheduled_for("cuda", model, {"precision.storage": storage})[1])) == is_chunked


@pytest.mark.parametrize("target", ["znver3", "znver5"])
@pytest.mark.parametrize(("image", "is_chunked"), [("4|40,40,182", False), ("1|24,24,71", True)])
def test_a_wide_windows_chunks_are_stored_only_if_the_caches_hold_them(target, image, is_chunked):
    model = nn.conv2d(oc.input("x", image), "wide", 109, 7, stride=2)
    assert bool(chunked(stages(model, cpu_target=target, threads=2)[0][-1])) == is_chunked
