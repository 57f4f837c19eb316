"""The sums that read a max pool's gradient may take only the cell of each window that is not zero."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest

from ocannlc import driver
from ocannlc.formats.results.lock_files import read_lock
from tests.passes.schedule.test_near_lanes import model_of
from tests.support import assert_close, stages
from tests.support.torch_twin import torch_gradients

LOCK = Path("team.lock")
# So large that a step loses no digit of its gradient.
RATE = 2.0**20


def network(shape, filters, taps, pad, pool, groups=1, batch=None):
    """A convolution of `x * gain`, and a pool. Small whole numbers give ties, and leave no rounding to break them."""
    count, channels, *sides = shape
    pads = [pad] * 2 * len(sides)
    nodes = f"h = Mul(x, gain) c = Conv<group={groups}, strides={[1] * len(sides)}, pads={pads}>(h, w, b) r = Relu(c)"
    nodes += f" p = MaxPool<{pool}>(r) q = Div(p, scale) s = Sigmoid(q) y = ReduceSum<keepdims=0>(s)"
    model = model_of(f"(float[{', '.join(map(str, [batch or count, channels, *sides]))}] x) => (float y)", nodes)
    draw, shapes = (
        np.random.default_rng(0),
        {"gain": shape[1:], "w": (filters, channels // groups, *taps), "b": filters},
    )
    weights = {name: draw.integers(-2, 3, size).astype("f4") for name, size in shapes.items()}
    for name, array in (weights | {"scale": np.array(32, "f4")}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model, weights, {"x": draw.integers(-2, 3, shape).astype("f4")}


def window(taps, strides, pad=0, more=""):
    return f"kernel_shape={taps}, strides={strides}, pads={[pad] * 2 * len(taps)}{more}"


def lowered(model, weights, **keys):
    (_, shaped, *_), settings = stages(model, threads=2, train_optimizer="sgd", train_lr=RATE, **keys)
    return driver.lower(driver.grad(shaped, settings, list(weights)), settings), settings


def sparse_forks(model, weights, inputs):
    """Takes the sparse algorithm at every fork that has it, checks a step against PyTorch, and counts those forks."""
    affine, settings = lowered(model, weights, numerics_winograd="false")
    driver.schedule(affine, settings, driver.ScheduleOptions(LOCK))
    LOCK.write_text(LOCK.read_text().replace("use: dense", "use: sparse"))
    unit = driver.schedule(affine, settings, driver.ScheduleOptions(LOCK))
    program = driver.native(driver.codegen(unit, settings), settings)
    program(**inputs)
    for name, gradient in torch_gradients(model, inputs, list(weights)).items():
        assert_close((weights[name] - program.weights[name]) / RATE, gradient)
    forks = sum(key.layouts == "dense sparse" for key in read_lock(LOCK).algorithms)
    assert sum(nest.stage.name.endswith("_table") for _, nest in unit.program.entries[0].nests()) == forks
    return forks


@pytest.mark.parametrize(
    ("arguments", "forks"),
    [
        pytest.param(((3, 6, 14, 14), 5, (5, 5), 0, window([2, 2], [2, 2])), 2, id="halving"),
        pytest.param(((2, 3, 12, 15), 4, (3, 2), 1, window([3, 2], [2, 2])), 2, id="overlapping"),
        pytest.param(((2, 9, 41), 3, (4,), 2, window([3], [3])), 2, id="one side, with cells left over"),
        pytest.param(((2, 3, 10, 10), 4, (3, 3), 0, window([3, 3], [2, 2], 1)), 0, id="a padded pool"),
        pytest.param(((2, 3, 11, 11), 4, (3, 3), 0, window([2, 2], [2, 2], 0, ", ceil_mode=1")), 0, id="a cut window"),
    ],
)
def test_a_step_moves_the_weights_as_in_pytorch(arguments, forks):
    assert sparse_forks(*network(*arguments)) == forks


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 60))])
def test_random_convolutions_and_pools(seed):
    choose = random.Random(seed)
    rank, groups = choose.choice([1, 2, 2, 2, 3]), choose.choice([1, 1, 1, 2])
    taps, pooled, strides = ([choose.randint(1, most) for _ in range(rank)] for most in (5, 3, 3))
    sides = [tap + pool + choose.randint(0, 40 // rank**2 + 3) for tap, pool in zip(taps, pooled, strict=True)]
    shape = (choose.choice([1, 2, 7]), groups * choose.choice([1, 2, 3, 6, 8, 11]), *sides)
    pool = window(pooled, choose.choice([pooled, pooled, strides]))
    batch = choose.choice([None, None, None, "n"])
    sparse_forks(*network(shape, groups * choose.randint(1, 5), taps, choose.randint(0, 2), pool, groups, batch))


@pytest.mark.parametrize(
    ("keys", "is_sparse"), [({}, True), ({"numerics_reorder": "false"}, False), ({"memory_budget": "1GiB"}, False)]
)
def test_the_estimate_takes_it_for_few_channels(keys, is_sparse):
    model, weights, _ = network((16, 6, 14, 14), 16, (5, 5), 0, window([2, 2], [2, 2]))
    affine, settings = lowered(model, weights, cpu_target="x86-64-v3", schedule_search="none", **keys)
    names = [nest.stage.name for _, nest in driver.schedule(affine, settings).program.entries[0].nests()]
    assert sum(name.endswith("_table") for name in names) == 2 * is_sparse
