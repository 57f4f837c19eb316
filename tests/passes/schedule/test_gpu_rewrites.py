"""What a GPU's rewrites and settled layouts make of a program, and that its values stay."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from tests.support import assert_close
from tests.support.gpu.dialects import scheduled_for, with_reference

BF16, SGD = {"precision.storage": "bf16"}, {"train.optimizer": "sgd"}


def kernels_of(model, keys=None):
    program = scheduled_for("cuda", model, {"gpu.arch": "sm_90"} | (keys or {}))[1].program
    return [kernel for kernel in program.entries[0].kernels if not kernel.setup]


def nests_of(model, keys=None):
    return [nest for kernel in kernels_of(model, keys) for nest in kernel.nests]


def innermost(nest):
    return [axis for axis in nest.storage.layout.order if nest.stage.shape[axis] > 1][-1]


def classifier(rows, width, classes):
    hidden = oc.relu(oc.input("x", f"{rows}|{width}"))
    logits = oc.param("w", output=classes) @ (oc.param("v", output=width) @ hidden)
    return {"loss": nn.cross_entropy(logits, oc.input("y", f"{rows}|", dtype="i64"))}


@pytest.mark.parametrize("terms", [1021, 2 * 1021])
def test_a_prime_number_of_terms_is_cut_too_and_joined_once(terms):
    a, b = oc.input("a", f"{terms},5"), oc.input("b", f"{terms},6")
    model = {"product": oc.einsum("ki;kj=>ij", a, b), "peak": oc.einmax("ki=>i", a)}
    program, reference = with_reference("opencl", model)
    nests = nests_of(model)
    assert len(nests) == 4 and max(np.prod(nest.stage.reduce.extents) for nest in nests) < 400
    given = dict(zip("ab", (-np.random.default_rng(0).random((terms, n), np.float32) for n in (5, 6)), strict=True))
    for name, wanted in reference(**given).items():
        assert_close(program(**given)[name], wanted)


def test_a_loss_over_long_rows_reads_its_logits_in_one_kernel():
    kernels = kernels_of(classifier(4096, 64, 8192))
    (logits,) = (nest.stage.name for kernel in kernels for nest in kernel.nests if nest.stage.shape == (4096, 8192))
    whole = [k for k in kernels if any(n.stage.reduce and logits in [x.tensor for x in n.stage.loads] for n in k.nests)]
    assert sum(kernel.tasks > 1000 for kernel in whole) == 1


@pytest.mark.parametrize(("classes", "axis"), [(1024, 1), (1001, 0)])
def test_logits_are_turned_only_if_their_rows_are_not_whole_vectors(classes, axis):
    products = [nest for nest in nests_of(classifier(512, 256, classes), BF16 | SGD) if nest.stage.dot]
    assert [innermost(nest) for nest in products if nest.stage.shape == (512, classes)] == [axis]


def test_a_cheap_map_is_computed_again_in_the_backward_pass():
    hidden = oc.param("w", output=2048) @ oc.input("x", "4096|256")
    model = {"loss": nn.mean((oc.param("v", output=64) @ (hidden * oc.sigmoid(hidden))) ** 2)}
    stored = [x.stage for x in nests_of(model, SGD) if x.storage.space == "arena" and x.stage.shape == (4096, 2048)]
    # The layer's result and its gradient, but neither the sigmoid nor the activation.
    assert len(stored) == 2


def test_a_layer_norms_gradient_goes_over_its_rows_in_one_kernel():
    y = nn.layer_norm(nn.linear(oc.input("x", "4096|512"), "a", 512), "norm")
    kernels = kernels_of({"loss": nn.mean(nn.linear(y, "b", 512) ** 2)}, SGD)
    sums_of_rows = [[x for x in kernel.nests if x.stage.reduce and x.stage.shape == (4096,)] for kernel in kernels]
    # The mean and the variance, and then their gradients.
    assert [len(nests) for nests in sums_of_rows if nests] == [2, 2]


def test_checks_that_move_to_the_start_still_report_the_first_fault():
    table, ids = oc.param("table", input=4, output=6), oc.input("ids", "3|", dtype="i64")
    logits = oc.param("w", output=5) @ nn.embedding(ids, table)
    model = {"loss": nn.cross_entropy(logits, oc.input("y", "3|", dtype="i64"))}
    assert [[load.tensor for load in nest.stage.loads] for nest in nests_of(model)[:2]] == [["ids"], ["y"]]
    for program in with_reference("opencl", model):
        with pytest.raises(oc.InputError, match="77"):
            program(ids=np.array([0, 77, 1]), y=np.array([88, 0, 0]))
