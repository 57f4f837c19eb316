"""What the scheduler must achieve, read from its records and never from a clock."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from tests.support import FIXTURES, stages


def scheduled(model, **keys):
    return stages(model, **{"threads": 2, "cpu_target": "x86-64-v4"} | keys)[0][-1].program


def nests(program):
    return [nest for kernel, nest in program.entries[0].nests() if not kernel.setup]


def products(program):
    return [nest for nest in nests(program) if nest.stage.dot]


def test_a_dense_layer_is_one_nest_over_packed_weights():
    program = scheduled(nn.gelu(nn.linear(oc.input("x", "96|200"), "dense", 256)))
    assert len(nests(program)) == 1
    assert program.layouts[0].width > 0
    assert program.entries[0].bytes_in("arena") == 0


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "aarch64"])
@pytest.mark.parametrize("spec", ["ik;kj=>ij", "ki;jk=>ij", "ik;jk=>ji", "bik;kbj=>ibj", "iak;jka=>ij"])
def test_any_layout_of_a_product_fills_the_registers(spec, target):
    sizes = {"i": 120, "j": 96, "k": 64, "a": 3, "b": 5}
    slots = spec.partition("=>")[0].split(";")
    operands = [oc.input(slot, ",".join(str(sizes[label]) for label in slot)) for slot in slots]
    program = scheduled(oc.einsum(spec, *operands), cpu_target=target)
    (tiling,) = (nest.tiling for nest in products(program))
    assert tiling.across[0].is_result
    assert program.target.registers // 2 <= tiling.rows * tiling.vectors < program.target.registers


def test_attention_keeps_its_scores_out_of_the_arena():
    program = scheduled(nn.multi_head_attention(oc.input("x", "4,128|128"), "attention", 4, 32, causal=True))
    scores = [nest for nest in nests(program) if nest.stage.shape.count(128) == 2 and len(nest.stage.shape) == 4]
    assert scores
    assert {nest.storage.space for nest in scores} == {"scratch"}


def test_layer_norm_is_one_kernel():
    (kernel,) = scheduled(nn.layer_norm(oc.input("x", "512|768"), "norm")).entries[0].kernels
    assert kernel.tasks > 1


def test_depth_costs_neither_code_nor_arena():
    def compiled(layers):
        _, settings = stages(oc.input("x", "1") + 1, threads=2)
        graph = driver.frontend(FIXTURES / "gpt2_mini/model.py", settings, {"layers": layers, "batch": 2}, None)
        program = driver.from_shaped(driver.shapes(graph, settings, {}), settings).program
        return len(program.code), program.plans[0].arena_bytes

    assert compiled(3) == compiled(5)


def test_three_operands_are_contracted_in_the_cheapest_order():
    a, b, v = oc.input("a", "100,100"), oc.input("b", "100,100"), oc.input("v", "100")
    for model in (oc.einsum("ij;jk;k=>i", a, b, v), oc.einsum("i;ij;jk=>k", v, a, b)):
        assert [np.prod(list(nest.stage.extents.values())) for nest in products(scheduled(model))] == [10_000, 10_000]


def test_a_scale_applies_to_the_sum_and_not_to_the_weights():
    """Scaled weights would be infinite, NaN or zero in these channels, and their sums NaN or zero."""
    product = oc.param("w", input=2, output=6) @ oc.input("x", "3|2")
    program = oc.compile((product + oc.param("shift", output=6)) * oc.param("scale", output=6))
    weights = np.array([[1, -1], [1, 0], [1e30, 1e30], [1e-30, 1e-30], [np.inf, 1], [1, 1]], np.float32)
    scale = np.array([np.inf, -np.inf, 1e10, 1e-30, 1e-45, np.nan], np.float32)
    shift = np.array([-1, 1, 0, 0, 0, 0], np.float32)
    program.weights.assign({"w": weights, "scale": scale, "shift": shift})
    x = np.array([[4, 1], [1e-20, 1e-20], [1e30, 1e29]], np.float32)
    with np.errstate(all="ignore"):
        wanted = ((x[:, None] * weights).sum(-1) + shift) * scale
    np.testing.assert_allclose(program(x=x)["out"], wanted, rtol=1e-6)


def test_small_terms_survive_beside_an_outlier_in_an_inner_layer():
    weights = np.full((48, 1001), 2.0**-25, np.float32)
    weights[:, 0] = 1
    model, x = oc.param("w", weights, input=1001, output=48) @ oc.input("x", "16|1001"), np.ones((16, 1001), "f4")
    model = oc.einmax("b|o => b|", model)
    in_runs, in_order = (oc.compile(model, set={"numerics.reorder": each})(x=x)["out"] for each in (True, False))
    assert (in_order == 1).all()
    assert (in_runs - 1 > 700 * 2.0**-25).all()
