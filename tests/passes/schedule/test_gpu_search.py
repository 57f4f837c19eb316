"""Scheduling for a GPU. None of it needs one: schedules are read, evaluated or emulated."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.codec import binary
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import CheckError, FormatError
from ocannlc.formats.ir.affine import Dot
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.unit import verify
from ocannlc.formats.ir.verifiers import legality
from ocannlc.formats.targets.gpu_machines import MACHINES, machine_like, named_machine
from ocannlc.formats.targets.machine import LEVELS
from ocannlc.passes.common.describe import describe_kernels
from ocannlc.passes.schedule.gpu.pricing import NestCost
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.tuning.neighbours import applied, moves_around
from tests.support import CLASSIFIER, FIXTURES, assert_close, inputs_for, shell, stages, write
from tests.support.gpu.dialects import loaded
from tests.support.programs import random_model
from tests.support.schedules import scheduler_of, with_kernels

A100 = {"backend": "cuda", "gpu_arch": "sm_80"}
LOCK = Path("team.lock")


def settings_of(**keys):
    return resolve(Request({key.replace("_", "."): value for key, value in (A100 | keys).items()}))


def scheduled(model, options=None, defines=None, **keys):
    settings = settings_of(**keys)
    shaped = driver.shapes(driver.frontend(model, settings, defines or {}, None), settings, {})
    return driver.schedule(driver.lower(driver.grad_if_asked(shaped, settings, ()), settings), settings, options)


def kernels(unit):
    return [kernel for kernel in unit.program.entries[0].kernels if not kernel.setup]


def labels(unit):
    return " ".join(kernel.instructions for kernel in describe_kernels(unit.program, unit.program.entries[0], {}))


def product(dtype="f32", rows=256, terms=256, columns=256):
    a, b = oc.input("a", f"{rows},{terms}", dtype=dtype), oc.input("b", f"{terms},{columns}", dtype=dtype)
    return oc.einsum("ik;kj=>ij", a, b)


def on_tensor_cores(unit):
    """The share of the products' operations, by the nests and not by the kernels, which may mix both kinds."""
    work = {True: 0, False: 0}
    for nest in (nest for kernel in kernels(unit) for nest in kernel.nests):
        if (reduce := nest.stage.reduce) and isinstance(reduce, Dot):
            work[bool(nest.blocking.instruction)] += math.prod(nest.stage.extents.values())
    return work[True] / sum(work.values())


@pytest.mark.parametrize("number", range(len(MACHINES)))
def test_every_floor_holds_and_pruning_loses_nothing(number):
    gpu, model = MACHINES[number].gpu, random_model(710 + number, steps=3)[0]
    keys = {"backend": gpu.backend, "gpu_arch": gpu.arch, "numerics_reorder": number % 4 > 0}
    keys["precision_storage"] = ("source", "bf16", "f16")[number % 3]
    pruned, whole = (scheduled(model, schedule_search=search, **keys).program for search in ("model", "exhaustive"))
    assert repr(replace(pruned, search=None)) == repr(replace(whole, search=None))
    assert pruned.search.space == whole.search.space == whole.search.scored


def test_the_floors_of_a_tensor_core_product_hold_and_prune():
    model, keys = nn.softmax(product("bf16")), {"precision_storage": "bf16"}
    pruned, whole = (scheduled(model, schedule_search=search, **keys).program for search in ("model", "exhaustive"))
    assert pruned.entries == whole.entries
    assert pruned.search.scored < whole.search.scored / 3


def test_measured_search_tries_other_blockings_and_all_are_legal():
    program = stages(oc.relu(product("bf16", 64, 64, 64)), **A100)[0][2].program
    model = GpuModel(named_machine("cuda", "sm_80"), reorder=True)
    scheduler = scheduler_of(program, model)
    first = scheduler.outcome()
    solution, seen = first.subgraphs[0][0].solution, set()
    for _, move in moves_around(solution.planner, solution.plan, 0):
        rival = scheduler.outcome({solution.key: applied(solution.planner, solution.plan, move)}).program
        legality.verify(rival)
        seen.add(rival.entries[0].kernels[0].nests[0].blocking)
    assert min(len({b.depth for b in seen}), len({(b.down, b.across) for b in seen})) > 1


@pytest.mark.parametrize("floor", ["floor_of", "arithmetic"])
def test_exhaustive_search_notices_a_floor_that_is_too_high(monkeypatch, floor):
    scheduled(product(), schedule_search="exhaustive")
    honest = getattr(NestCost, floor)
    raised = (lambda *given: 4 * honest(*given)) if floor == "floor_of" else property(lambda x: 9 * honest.func(x))
    monkeypatch.setattr(NestCost, floor, raised)
    with pytest.raises(AssertionError, match="lies above a completion"):
        scheduled(product(), schedule_search="exhaustive")


@pytest.mark.parametrize("keys", [{}, {"train_loss": "loss"}])
def test_gpt2_mini_runs_on_tensor_cores(keys):
    unit = scheduled(FIXTURES / "gpt2_mini" / "model.py", precision_storage="bf16", **keys)
    assert on_tensor_cores(unit) >= 0.95


def test_convolutions_and_their_gradients_run_on_tensor_cores():
    x = oc.relu(oc.input("x", "16|24,24,32") + oc.param("bias", output=32))
    for number, stride in enumerate((1, 2)):
        x = oc.relu(nn.conv2d(x, f"conv{number}", 64, 3, stride=stride))
    loss = oc.einsum("b|hwc=>", x * x)
    keys = {"precision_storage": "f16", "train_optimizer": "sgd"}
    assert on_tensor_cores(scheduled({"loss": loss}, backend="hip", gpu_arch="gfx1100", **keys)) >= 0.95


@pytest.mark.parametrize(
    ("dtype", "keys", "wanted"),
    [
        ("f32", {}, "fma.f32"),
        ("f32", {"precision_compute": "native"}, "fma.f32"),
        ("f32", {"precision_compute": "tf32"}, "mma.sync.m16n8k8.tf32"),
        ("bf16", {}, "mma.sync.m16n8k16.bf16"),
        ("bf16", {"schedule_search": "none"}, "mma.sync.m16n8k16.bf16"),
        ("f16", {"precision_compute": "tf32"}, "mma.sync.m16n8k16.f16"),
        ("bf16", {"numerics_reorder": False}, "fma.f32"),
        ("e4m3", {"gpu_arch": "sm_89"}, "mma.sync.m16n8k16.f16"),
        ("e4m3", {"gpu_arch": "sm_89", "precision_compute": "native"}, "mma.sync.m16n8k32.e4m3"),
        ("e4m3", {"gpu_arch": "sm_120"}, "mma.sync.m16n8k32.e4m3"),
        ("f16", {"backend": "hip", "gpu_arch": "gfx90a"}, "fma.f32"),
        ("f16", {"backend": "hip", "gpu_arch": "gfx90a", "precision_compute": "native"}, "mfma.16x16x16.f16"),
        ("f16", {"backend": "hip", "gpu_arch": "gfx942"}, "mfma.16x16x16.f16"),
        ("bf16", {"backend": "opencl", "gpu_arch": "generic"}, "fma.f32"),
    ],
)
def test_a_product_takes_the_instruction_that_its_numerics_allow(dtype, keys, wanted):
    assert labels(scheduled(product(dtype), **keys)).split()[0] == wanted


def test_an_nchw_network_runs_channels_last_inside():
    x = oc.input("x", "2,8,12,12")
    for name in ("first", "second"):
        weight = oc.param(name, oc.normal(), output="8,8,3,3")
        x = oc.relu(oc.einsum("n,c,y<+p,x<+q; o,c,p,q => n,o,y,x", x, weight))
    (*_, affine, unit), settings = stages(x, **A100)
    assert {layout.order for layout in unit.program.layouts} == {(0, 2, 3, 1)}
    assert kernels(unit)[0].nests[0].storage.layout.order == (0, 2, 3, 1)
    inputs = inputs_for(affine.program)
    assert_close(loaded(unit, settings)(**inputs)["out"], driver.runnable(affine, settings)(**inputs)["out"])


def test_attention_is_one_kernel_on_tensor_cores():
    q, k, v = (oc.input(name, "16,72,32", dtype="bf16") for name in "qkv")
    weights = nn.softmax(oc.einsum("hsd;htd=>hs|t", q, k))
    keys = A100 | {"precision_storage": "bf16"}
    (*_, affine, unit), settings = stages(oc.einsum("hs|t;htd=>hsd", weights, v), **keys)
    assert (len(kernels(unit)), on_tensor_cores(unit)) == (1, 1)
    inputs = inputs_for(affine.program)
    got, wanted = (
        each(**inputs)["out"].astype("f4") for each in (loaded(unit, settings), driver.runnable(affine, settings))
    )
    # A weight may round to the neighbouring bf16.
    assert_close(got, wanted, 2**-7)


def test_rows_stay_in_shared_memory_until_a_block_needs_anothers():
    rows = nn.softmax(nn.layer_norm(oc.input("x", "4096|256"), "norm"))
    (kernel,) = kernels(unit := scheduled(rows))
    assert kernel.tasks >= 108
    assert {nest.storage.space for nest in kernel.nests[:-1]} == {"scratch"}
    assert unit.program.entries[0].transient_bytes(1) == 0
    assert len(kernels(scheduled(rows / oc.einsum("b|c=>|c", rows)))) > 1


def test_neighbouring_threads_read_neighbouring_cells():
    x = oc.input("x", "2048,2048")
    along, down = (kernels(scheduled(oc.einsum(spec, x)))[0].nests[0] for spec in ("ij=>i", "ij=>j"))
    assert along.tiling.across == ("k0",)
    assert down.tiling.across == (RESULT.axis(len(down.stage.shape) - 1),)
    assert min(along.blocking.across, down.blocking.across) >= 32


@pytest.mark.parametrize(
    "model",
    [
        lambda: product(rows=24, terms=2040, columns=20),
        lambda: oc.einsum("bti=>i", oc.input("x", "6,100,40")) * 2,
        lambda: oc.einmax("ti=>i", oc.input("x", "510,3")),
    ],
)
def test_a_long_reduction_with_few_cells_is_cut_only_if_sums_may_be_reordered(model):
    (*_, affine, unit), settings = stages(model(), **A100)
    assert "_parts" in kernels(unit)[0].nests[0].stage.name
    inputs = inputs_for(affine.program)
    got, wanted = (driver.runnable(each, settings)(**inputs) for each in (unit, affine))
    assert_close(got["out"], wanted["out"])
    assert "_parts" not in repr(scheduled(model(), numerics_reorder=False).program)


@pytest.mark.parametrize("seed", range(720, 724))
def test_any_program_keeps_its_values_and_replays_exactly(seed):
    (model, inputs), keys = random_model(seed), {"precision_storage": ("source", "bf16")[seed % 2]}
    searched, replayed = (scheduled(model, driver.ScheduleOptions(LOCK, locked), **keys) for locked in (False, True))
    assert repr(replace(replayed.program, search=None)) == repr(replace(searched.program, search=None))
    assert (replayed.program.search.chosen_by, replayed.program.search.cost) == ("replay", searched.program.search.cost)
    units, settings = stages(model, schedule_search="none", **keys)
    got, wanted = (driver.runnable(unit, settings)(**inputs) for unit in (searched, units[2]))
    for name, values in wanted.items():
        assert_close(got[name], values)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (r"threads: \[\d+, \d+\]", "threads: [8, 8]", "2048 threads"),
        (r"threads: \[\d+, \d+\]", "threads: [8]", "down and across"),
        (r"threads: \[\d+, \d+\], ", "", "needs threads"),
        (r", threads: .*}", "}", "needs `threads`"),
        (r"depth: \d+", "depth: 24", "multiple of 16"),
        (r"depth: \d+", "depth: 4096", "shared memory"),
        (r"k16.bf16", "k16.f16", "cannot take its operands exactly"),
        (r"k16.bf16", "k8.tf32", "precision.compute=tf32"),
        (r"k16.bf16", "k99", "has no instruction"),
        (r"vectors:", "panels: 8, vectors:", "no panels"),
    ],
)
def test_an_edited_lock_that_is_not_legal_is_refused(old, new, reason):
    scheduled(product("bf16"), driver.ScheduleOptions(LOCK))
    LOCK.write_text(re.sub(old, new, LOCK.read_text()))
    with pytest.raises(oc.ConfigError, match=rf"team.lock, line \d+: .*{reason}"):
        scheduled(product("bf16"), driver.ScheduleOptions(LOCK, locked=True))


def test_a_lock_is_for_one_architecture():
    scheduled(product(), driver.ScheduleOptions(LOCK))
    with pytest.raises(CheckError, match=r"locked for cuda sm_80.* the target is cuda sm_90"):
        scheduled(product(), driver.ScheduleOptions(LOCK, locked=True), gpu_arch="sm_90")


def test_a_memory_budget_bounds_the_arena():
    x = oc.input("x", "512|64")
    for number in range(4):
        x = oc.tanh(oc.param(f"dense{number}", output=64) @ x)

    def arena(budget):
        unit = scheduled({"loss": oc.einsum("b|c=>", x)}, train_optimizer="sgd", memory_budget=budget)
        return unit.program.entries[0].bytes_in("arena")

    assert arena(least := arena("minimize")) <= least < arena("none")


def test_the_verifier_holds_a_kernel_to_its_gpu():
    unit = scheduled(nn.softmax(oc.input("x", "512|256")), numerics_reorder=False)
    (kernel,) = kernels(unit)
    first, *rest = kernel.nests

    def changed(**fields):
        return with_kernels(unit, [replace(kernel, nests=(replace(first, **fields), *rest))])

    turned = replace(first.blocking, across=first.blocking.across * 2, down=first.blocking.down // 2)
    for broken, reason in [
        (changed(blocking=None), "needs a blocking"),
        (changed(blocking=replace(first.blocking, down=1)), "threads, and its kernel"),
        (changed(blocking=replace(first.blocking, across=24)), "power of two"),
        (changed(blocking=replace(first.blocking, depth=8)), "only a sum of products"),
        (changed(blocking=turned), "numerics.reorder is false"),
        (changed(storage=replace(first.storage, offset=1 << 20)), "bytes of shared memory"),
        (replace(unit, program=replace(unit.program, target=LEVELS["x86-64-v3"])), "only a GPU has blocks"),
    ]:
        with pytest.raises(FormatError, match=reason):
            verify(broken)


def test_a_device_that_is_not_described_keeps_its_own_limits():
    known = named_machine("hip", "gfx1100")
    machine = machine_like(gpu := replace(known.gpu, arch="gfx1102", most_threads=64, shared_bytes=4096))
    assert machine == replace(known, gpu=gpu)


def test_a_named_architecture_is_scheduled_shown_and_explained_with_no_driver():
    write("model.py", CLASSIFIER)
    with open("affine.ocir", "wb") as file:
        binary.write(stages("model.py")[0][2], file)
    explained = shell(
        "ocannlc schedule affine.ocir --backend cuda --set gpu.arch=sm_90 --explain | ocannlc show > model.txt; "
        "ocannlc show --json model.txt"
    )
    summary = json.loads(explained.stdout)
    assert (summary["gpu"]["arch"], "cpu" in summary) == ("sm_90", False)
    for kernel in summary["kernels"]:
        assert re.search(rf"^ +{kernel['name']}: \d+ blocks of", explained.stderr, re.MULTILINE)
    blocks = re.findall(r"^ +\w+: (\d+) blocks of", explained.stderr, re.MULTILINE)
    assert sum(map(int, blocks)) == sum(kernel["tasks"] for kernel in summary["kernels"])


def test_settings_that_a_gpu_cannot_meet_are_refused():
    with pytest.raises(oc.ConfigError, match="choose from sm_80, "):
        scheduled(product(), gpu_arch="sm80")
    for keys in ({"backend": "opencl", "gpu_arch": "generic"}, {"numerics_reorder": False}):
        with pytest.raises(oc.UnsupportedError, match="tf32 needs"):
            scheduled(product(), precision_compute="tf32", **keys)
