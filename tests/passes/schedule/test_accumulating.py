"""With heads for every thread, long attention's backward pass is one band, in which two products accumulate."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.verifiers.legality import verify
from tests.support import assert_close

LOCK = Path("team.lock")


def lowered(loss, wrt, **keys):
    settings = resolve(Request({"train.loss": "loss", "threads": 2, **keys}))
    unit = driver.frontend({"loss": loss}, settings, {}, None)
    return driver.lower(driver.grad(driver.shapes(unit, settings, {}), settings, wrt), settings), settings


def scheduled(sizes, mask=None, scores="bhst", wrt="qkv", options=None, **keys):
    """`sizes` has those of the axes in `bhstd`, and `mask` names the axes of an input that hides scores."""

    def tensor(name, axes, dtype="f32"):
        return oc.input(name, ",".join(str(sizes[axis]) for axis in axes), dtype)

    y = oc.einsum(f"bhsd; bhtd => {scores}", tensor("q", "bhsd"), tensor("k", "bhtd"))
    if mask:
        y = oc.where(tensor("shown", mask, "bool"), y, -1e35)
    if scores == "bhst":
        weights = nn.softmax(y, "..., t")
    else:
        powers = oc.exp(y)
        weights = oc.einsum("bhts; bhs => bhts", powers, 1 / oc.einsum("bhts => bhs", powers))
    y = oc.einsum(f"{scores}; bhtd => bhsd", weights, tensor("v", "bhtd"))
    affine, settings = lowered(oc.einsum("... =>", y * y), wrt, **keys)
    return driver.schedule(affine, settings, options), settings


def accumulating(unit):
    return sum(nest.accumulates for _, nest in unit.program.entries[0].nests())


def assert_as_pytorch(unit, settings, seed=0):
    program, draw = driver.native(driver.codegen(unit, settings), settings), np.random.default_rng(seed)
    arrays = {name: draw.standard_normal(program.inputs[name].shape, np.float32) / 2 for name in "qkv"}
    q, k, v = tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays.values()]
    y = q @ k.mT
    if "shown" in program.inputs:
        shape = program.inputs["shown"].shape
        # A band along the diagonal, which may miss a few rows whole.
        ahead = np.arange(shape[-1]) - np.linspace(0, shape[-1], shape[-2])[:, None]
        reach = draw.integers(-50, 600, (2, *shape[:-2], 1, 1))
        arrays["shown"] = (ahead < reach[0]) & (ahead > -reach[1])
        y = torch.where(torch.tensor(arrays["shown"]), y, -1e35)
    ((y.softmax(-1) @ v) ** 2).sum().backward()
    program(**arrays)
    # A cell that is read before this call has written it is then NaN.
    np.frombuffer(program._arena, np.uint8)[:] = 255
    got = program(**arrays)
    assert len(got) > 1
    for name, tensor in zip("qkv", tensors, strict=True):
        if f"grad.{name}" in got:
            assert_close(got[f"grad.{name}"], tensor.grad.numpy(), 1e-5)


SIZES = {"b": 1, "h": 2, "s": 1031, "t": 1100, "d": 12}


def test_a_lock_replays_one_band_and_can_name_two():
    first, settings = scheduled(SIZES, "st", options=driver.ScheduleOptions(LOCK))
    assert accumulating(first) == 2
    assert_as_pytorch(first, settings)
    assert (
        scheduled(SIZES, "st", options=driver.ScheduleOptions(LOCK, True))[0].program.entries == first.program.entries
    )
    LOCK.write_text(LOCK.read_text().replace("use: one-band", "use: two-bands"))
    assert accumulating(scheduled(SIZES, "st", options=driver.ScheduleOptions(LOCK))[0]) == 0


@pytest.mark.parametrize("keys", [{"threads": 4}, {"numerics.reorder": False}])
def test_too_few_heads_or_a_fixed_order_keep_two_bands(keys):
    assert accumulating(scheduled(SIZES, **keys)[0]) == 0


def attended(scores, values, wrt):
    y = oc.einsum("hst; htd => hsd", nn.softmax(scores, "..., t"), values)
    return lowered(oc.einsum("... =>", y * y), wrt)


def test_queries_that_the_heads_share_keep_two_bands():
    """Their gradient sums over the heads, so one band would be one task."""
    k, v = (oc.input(name, "4,1040,8") for name in "kv")
    affine, settings = attended(oc.einsum("sd; htd => hst", oc.input("q", "1040,8"), k), v, "qkv")
    assert accumulating(driver.schedule(affine, settings)) == 0


def test_keys_may_come_from_a_padded_convolution():
    q, w = oc.input("q", "2,1040,8"), oc.input("w", "3,8,8")
    k = oc.einsum("h, t=+p, c; p, c, d => h, t, d", q, w)
    affine, settings = attended(oc.einsum("hsd; htd => hst", q, k), oc.input("v", "2,1040,8"), "qw")
    unit = driver.schedule(affine, settings)
    assert accumulating(unit) == 1
    program, draw = driver.native(driver.codegen(unit, settings), settings), np.random.default_rng(0)
    arrays = {name: draw.standard_normal(port.shape, np.float32) / 4 for name, port in program.inputs.items()}
    got = program(**arrays)
    for name, wanted in driver.runnable(affine, settings, reference=True)(**arrays).items():
        assert_close(got[name], wanted)


def test_only_the_last_axis_of_a_grid_may_cut_terms():
    program = scheduled(SIZES)[0].program

    def turned(kernel):
        nests = tuple(replace(nest, bound=nest.bound[::-1]) for nest in kernel.nests)
        return replace(kernel, grid=kernel.grid[::-1], nests=nests) if kernel.accumulates else kernel

    (entry,) = program.entries
    with pytest.raises(FormatError, match="only the last axis"):
        verify(replace(program, entries=(replace(entry, kernels=tuple(map(turned, entry.kernels))),)))


@pytest.mark.slow
def test_every_floor_of_a_backward_pass_holds():
    entries = [scheduled(SIZES, "st", **{"schedule.search": s})[0].program.entries for s in ("exhaustive", "model")]
    assert entries[0] == entries[1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_attention_has_the_gradients_of_pytorch(seed):
    choose = random.Random(seed)
    sizes = {"b": choose.randint(1, 2), "h": choose.randint(1, 3), "d": choose.choice([3, 5, 16, 40])}
    sizes |= {axis: choose.choice([1056, 2048, choose.randint(1025, 1500)]) for axis in "st"}
    scores = choose.choice(["bhst"] * 4 + ["bhts"])
    mask = choose.choice([None, "st", "st", "hst", "bhst"]) if scores == "bhst" else None
    keys = {"threads": choose.choice([1, 1, 2]), "schedule.search": choose.choice(["model"] * 9 + ["none"])}
    unit, settings = scheduled(sizes, mask, scores, choose.choice(["qkv", "qkv", "k", "v", "qv"]), **keys)
    assert_as_pytorch(unit, settings, seed)
