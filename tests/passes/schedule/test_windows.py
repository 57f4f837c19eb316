"""Margins in place of padding, against the reference evaluator."""

import random
from dataclasses import replace

import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.verifiers.legality import verify
from tests.support import assert_close, inputs_for, stages
from tests.support.schedules import edited, with_kernels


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
