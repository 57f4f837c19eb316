"""Maps that ride on a GPU's product, which is stored too."""

import inspect
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.unit import verify
from tests.support import assert_close, shell, slow_unless, write
from tests.support.gpu.dialects import loaded, scheduled_for
from tests.support.schedules import with_kernels


def layer(rows=130, columns=130):
    y = oc.param("w", output=columns) @ oc.input("x", f"{rows}|72")
    z = oc.relu(y) + oc.input("r", f"{rows}|{columns}")
    return {"y": y, "z": z, "both": y * z}


@pytest.mark.parametrize(
    ("backend", "keys", "rows", "columns"),
    [
        ("opencl", {}, 260, 260),
        ("cuda", {"gpu.arch": "sm_90", "precision.compute": "native"}, 261, 203),
        slow_unless(False, "hip", {}, 261, 203),
        slow_unless(False, "metal", {}, 261, 203),
    ],
)
def test_riders_give_their_own_results_on_sizes_that_no_tile_divides(backend, keys, rows, columns):
    _, scheduled, settings = scheduled_for(backend, layer(rows, columns), keys)
    (kernel,) = scheduled.program.entries[0].kernels
    assert len(kernel.riders) == 2 and kernel.tasks > 1
    program, random = loaded(scheduled, settings), np.random.default_rng(0)
    x, r = random.standard_normal((rows, 72), np.float32), random.standard_normal((rows, columns), np.float32)
    y = x.astype(float) @ program.weights["w"].T
    wanted = {"y": y, "z": np.maximum(y, 0) + r, "both": y * (np.maximum(y, 0) + r)}
    for name, cells in program(x=x, r=r).items():
        assert_close(cells, wanted[name])


def test_a_training_steps_activation_and_its_rounded_gradient_ride():
    x = nn.layer_norm(oc.input("x", "4096|512"), "norm")
    y = nn.linear(nn.gelu(nn.linear(x, "up", 2048)), "down", 512)
    keys = {"gpu.arch": "sm_90", "precision.storage": "bf16", "train.optimizer": "sgd"}
    kernels = scheduled_for("cuda", {"loss": nn.mean(y * y)}, keys)[1].program.entries[0].kernels
    assert [str(x.stage.type) for kernel in kernels for x in kernel.riders].count("bf16[4096, 2048]") == 2


def transposed(nest):
    body = (replace(x, index=x.index[::-1]) if x in nest.stage.loads else x for x in nest.stage.body)
    return replace(nest, stage=replace(nest.stage, body=tuple(body)))


@pytest.mark.parametrize(
    ("number", "change", "problem"),
    [
        (1, transposed, "no map of the cells that its thread holds"),
        (1, lambda nest: replace(nest, blocking=Blocking(2, rides=True)), "no threads of its own"),
        (0, lambda nest: replace(nest, blocking=Blocking(nest.blocking.threads)), "only on a staged product"),
    ],
)
def test_the_verifier_holds_riders_to_their_rules(number, change, problem):
    scheduled = scheduled_for("cuda", layer(260, 260), {"gpu.arch": "sm_90"})[1]
    (kernel,) = scheduled.program.entries[0].kernels
    nests = tuple(change(nest) if n == number else nest for n, nest in enumerate(kernel.nests))
    with pytest.raises(FormatError, match=problem):
        verify(with_kernels(scheduled, [replace(kernel, nests=nests)]))


def test_riders_are_shown_read_back_and_replayed():
    write("model.py", f"import ocannlc as oc\n{inspect.getsource(layer)}\ndef main(): return layer(260, 260)")
    shell("ocannlc frontend model.py | ocannlc shapes | ocannlc lower -o model.ocir")
    steps = "ocannlc schedule model.ocir --backend cuda --set gpu.arch=sm_90 --lock team.lock"
    runs = [shell(f"{steps} {option} | ocannlc show | ocannlc show") for option in ("", "--locked --explain")]
    assert [run.stdout.count("rides=True") for run in runs] == [2, 2] and "riding on" in runs[1].stderr
    write("team.lock", Path("team.lock").read_text().replace(", rides: true", "", 1))
    assert "must ride on" in shell(f"{steps} --locked -o other.ocir", 2).stderr
