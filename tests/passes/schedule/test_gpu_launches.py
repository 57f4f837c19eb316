"""Kernels that share a GPU's launch, and blocks that share a scatter."""

from dataclasses import replace

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.verifiers import legality
from ocannlc.formats.ir.verifiers.gpu_legality import has_barriers
from tests.support import FIXTURES, assert_close
from tests.support.gpu.dialects import ARCHS, loaded, scheduled_for
from tests.support.schedules import with_kernels

SGD = {"train.optimizer": "sgd", "train.scalars": "f32"}


def launches(unit):
    return [launch for launch in unit.program.entries[0].launches() if not launch[0].setup]


def branches():
    """Each needs its own size of block, and the last needs two others."""
    a, b, c = oc.input("a", "70,33"), oc.input("b", "5"), oc.input("c", "9,700")
    sums = oc.einsum("ij=>i", c * c)
    return {"p": oc.exp(a), "q": b * 3, "r": sums, "s": oc.einsum("i;j=>ij", sums, oc.einsum("ij=>j", a))}


@pytest.mark.slow
def test_a_transformers_step_takes_at_most_a_hundred_launches():
    keys = {"train.optimizer": "sgd", "precision.storage": "bf16", "gpu.arch": "sm_90"}
    assert len(launches(scheduled_for("cuda", str(FIXTURES / "gpt2_mini" / "model.py"), keys)[1])) <= 100


def test_q_k_and_v_share_a_launch():
    model = nn.multi_head_attention(oc.input("x", "4,128|256"), "a", 4, 64)
    first = launches(scheduled_for("cuda", model)[1])[0]
    assert sum(bool(nest.stage.dot) for kernel in first for nest in kernel.nests) == 3


@pytest.mark.parametrize("backend", ARCHS)
def test_kernels_side_by_side_give_what_they_give_alone(backend):
    shaped, scheduled, settings = scheduled_for(backend, branches())
    assert max(map(len, launches(scheduled))) > 1
    draw = np.random.default_rng(0)
    inputs = {port.name: draw.standard_normal(port.shape, np.float32) for port in scheduled.program.entries[0].inputs}
    got, wanted = loaded(scheduled, settings)(**inputs), driver.runnable(shaped, settings)(**inputs)
    for name in wanted:
        assert_close(got[name], wanted[name])


def test_kernels_with_barriers_share_a_launch_whatever_their_threads():
    rows = {"a": 128, "b": 256}
    given = {name: oc.input(name, f"{count},128") for name, count in rows.items()}
    model = {f"gram_{name}": oc.einsum("ik;jk=>ij", x, x) for name, x in given.items()}
    _, scheduled, settings = scheduled_for("cuda", model, {"precision.storage": "bf16", "gpu.arch": "sm_90"})
    (launch,) = launches(scheduled)
    assert len({kernel.threads for kernel in launch if has_barriers(kernel, scheduled.program.target)}) == 2
    draw = np.random.default_rng(0)
    inputs = {name: draw.integers(-1, 2, (count, 128)).astype(np.float32) for name, count in rows.items()}
    got = loaded(scheduled, settings)(**inputs)
    for name, x in inputs.items():
        np.testing.assert_array_equal(got[f"gram_{name}"], x @ x.T)


def test_a_kernel_beside_the_one_that_it_reads_is_refused():
    program = scheduled_for("cuda", branches())[1].program
    kernels = tuple(replace(kernel, beside=bool(n)) for n, kernel in enumerate(program.entries[0].kernels))
    with pytest.raises(FormatError, match="as it is written"):
        legality.verify(replace(program, entries=(replace(program.entries[0], kernels=kernels),)))


def test_a_budget_keeps_kernels_apart():
    assert max(map(len, launches(scheduled_for("cuda", branches(), {"memory.budget": "1GiB"})[1]))) == 1


def embedded(rows, width, count):
    table = oc.param("table", input=width, output=rows)
    return {"loss": nn.mean(oc.tanh(nn.embedding(oc.input("ids", f"{count}|", dtype="i64"), table)))}


def test_an_embeddings_gradient_fills_the_device():
    kernels = [
        kernel for launch in launches(scheduled_for("cuda", embedded(50257, 256, 4096), SGD)[1]) for kernel in launch
    ]
    (scatter,) = (kernel for kernel in kernels if any(nest.stage.scatters for nest in kernel.nests))
    assert scatter.tasks >= 64


@pytest.mark.parametrize("backend", ["opencl", "cuda"])
def test_an_embeddings_gradient_has_the_same_bits_however_many_blocks_share_it(backend):
    ids, tables = np.random.default_rng(0).integers(0, 300, 1001), []
    shaped, scheduled, settings = scheduled_for(backend, embedded(300, 24, 1001), SGD)
    entry = scheduled.program.entries[0]
    for blocks in (1, 16):

        def shared(nest, blocks=blocks):
            return replace(nest, tiling=replace(nest.tiling, rows=blocks)) if nest.stage.scatters else nest

        kernels = tuple(replace(kernel, nests=tuple(map(shared, kernel.nests))) for kernel in entry.kernels)
        program = replace(scheduled.program, entries=(replace(entry, kernels=kernels),))
        (step := loaded(replace(scheduled, program=program), settings))(ids=ids)
        tables.append(step.weights["table"])
    (reference := driver.runnable(shaped, settings))(ids=ids)
    np.testing.assert_array_equal(*tables)
    assert_close(tables[0], reference.weights["table"], 1e-6)


@pytest.mark.parametrize(("ids", "width"), [((3, 211), 45), ((7,), 128)])
def test_a_warp_that_finds_its_terms_by_ballots_keeps_the_last_of_each_row(ids, width):
    draw, batch = np.random.default_rng(0), ",".join(map(str, ids))
    rows, places = oc.input("rows", f"{batch},{width}"), oc.input("places", batch, dtype="i64")
    spec = "vc;abc;ab=>vc" if len(ids) == 2 else "vc;ac;a=>vc"
    model = oc.scatter(spec, oc.input("base", f"50,{width}"), rows, places, along="v")
    _, scheduled, settings = scheduled_for("cuda", model)
    (kernel,) = scheduled.program.entries[0].kernels[-1:]
    nest = replace(kernel.nests[0], blocking=Blocking(32, 2), tiling=replace(kernel.nests[0].tiling, rows=4))
    others = scheduled.program.entries[0].kernels[:-1]
    program = loaded(
        with_kernels(scheduled, [*others, replace(kernel, nests=(nest,), threads=64, beside=False)]), settings
    )
    assert "__ballot_sync" in program.unit.program.code[0].decode()
    given = {"base": draw.normal(size=(50, width)).astype("f4"), "rows": draw.normal(size=(*ids, width)).astype("f4")}
    wanted, places = given["base"].copy(), draw.integers(0, 50, ids)
    for place, row in zip(places.flat, given["rows"].reshape(-1, width), strict=True):
        wanted[place] = row
    np.testing.assert_array_equal(*program(**given, places=places).values(), wanted)
