"""`ocannlc train` under mpiexec, against one process with the whole batch."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.runtime.buckets import buckets_of
from ocannlc.runtime.ranks import share_of
from ocannlc.runtime.reference.program import ReferenceProgram
from ocannlc.runtime.replica import Overlap
from tests.support import FIXTURES, assert_close, opencl, shell, write

MODEL = """
import ocannlc as oc
from ocannlc import nn


def main(batch: int, total: bool = False, norm: bool = False):
    x, y = oc.input("x", f"{batch}|5"), oc.input("y", f"{batch}|", dtype="i64")
    hidden = nn.linear(x, "first", 64)
    hidden = nn.batch_norm1d(hidden, "norm", training=True) if norm else nn.dropout(hidden, "drop", 0.3, training=True)
    logits = nn.linear(oc.tanh(hidden), "last", 3)
    return {"loss": nn.cross_entropy(logits, y) * (batch if total else 1)}
"""
# MPICH's launcher for one host, which opens no socket. The ranks talk through shared memory.
LAUNCHER = str(Path(sys.executable).parent / "mpiexec.gforker")
LOOPBACK = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
SGD_ON_TWO = {"train.optimizer": "sgd", "train.replicas": 2}
ADAM = {"train.lr": 0.02, "train.clip_norm": 0.5, "train.schedule": "cosine", "train.total_steps": 12}


@pytest.fixture(autouse=True)
def files(monkeypatch):
    pytest.importorskip("mpi4py")
    if not os.path.exists(LAUNCHER):
        pytest.skip("PyPI's mpich is not installed")
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    write("model.py", MODEL)
    # Batches run across the ends of passes.
    x = np.random.default_rng(0).standard_normal((29, 5))
    np.savez("data.npz", x=x, y=x[:, :3].argmax(1))


def build(name, ranks, keys=ADAM, optimizer="adamw", batch=12, **define):
    """`batch` is the global one."""
    keys = keys | {"train.replicas": ranks}
    oc.compile("model.py", define={"batch": batch // ranks, **define}, optimizer=optimizer, set=keys).save(name)


def launch(*ranks, status=0, **environment):
    """Each rank's arguments."""
    commands = " : ".join(f"-n 1 ocannlc train {arguments}" for arguments in ranks)
    return shell(f"timeout 600 {LAUNCHER} {commands}", status, **environment).stderr


def train(ranks, name, options, status=0):
    arguments = f"{name} --data data.npz --checkpoint {name}.safetensors --log {name}.jsonl {options}"
    return launch(*[arguments] * ranks, status=status) if ranks > 1 else shell(f"ocannlc train {arguments}").stderr


def column(name, key="loss"):
    return [json.loads(line).get(key) for line in Path(f"{name}.jsonl").read_text().splitlines()]


def assert_same_run(got, wanted):
    np.testing.assert_allclose(column(got), column(wanted), rtol=1e-5)
    ours, theirs = (oc.open_checkpoint(f"{name}.safetensors") for name in (got, wanted))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name], theirs[name], 1e-4)


def test_ranks_follow_one_process_and_hand_a_run_to_it():
    keys = ADAM | {"train.accumulate": 2}
    for name, ranks in (("one", 1), ("two", 2)):
        build(name, ranks, keys)
    train(1, "one", "--eval-data data.npz")
    said = train(2, "two", "--eval-data data.npz --set train.bucket=1K")
    assert said.count("done after 12 steps") == 1 and " on 2 ranks of " in said
    assert_same_run("two", "one")
    assert max(column("one", "grad_norm")) > 0.5
    for key in ("lr", "grad_norm"):
        np.testing.assert_allclose(column("two", key), column("one", key), rtol=1e-5)
    assert column("two", "eval")[-1] == pytest.approx(column("one", "eval")[-1], rel=1e-5)
    # With overlap, and a stop on the way, every bit is the same.
    shell("cp two cut")
    train(2, "cut", "--steps 5 --set train.bucket=1K --set train.overlap=true")
    shell("cp one moved; cp cut.safetensors moved.safetensors; cp cut.jsonl moved.jsonl")
    assert "with overlap" in train(2, "cut", "--resume --set train.bucket=1K --set train.overlap=true")
    shell("cmp cut.safetensors two.safetensors")
    assert "warning" not in train(1, "moved", "--resume")
    assert_same_run("moved", "one")


@pytest.mark.slow
def test_a_run_resumes_on_any_number_of_ranks():
    for name, ranks in (("one", 1), ("two", 2), ("three", 3)):
        build(name, ranks, ADAM | {"train.accumulate": 2})
    train(1, "one", "")
    for ranks, name, steps in ((2, "two", 3), (3, "three", 6), (1, "one", 9), (2, "two", 12)):
        shell(f"cp {name} moved")
        assert "warning" not in train(ranks, "moved", f"--steps {steps} --resume")
    assert_same_run("moved", "one")


TAGGER = """
import ocannlc as oc
from ocannlc import nn


def main(batch: int):
    x, y = (oc.input(name, f"{batch}|", dtype="i64") for name in "xy")
    table, counted = oc.param("table", input=40, output=16), y >= 0
    hidden = oc.tanh(nn.linear(oc.gather("v->d; b| => b|d", table, x, along="v"), "mix", 16))
    logs = nn.log_softmax(oc.einsum("v->d; b|d => b|v", table, hidden))
    own = oc.gather("b|v; b| => b|", logs, oc.where(counted, y, 0), along="v")
    return {"loss": -(oc.einsum("b| => |", oc.where(counted, own, 0)) / oc.einsum("b| => |", oc.cast(counted, "f32")))}
"""


def tagged():
    """Of each batch of 6, the ranks' shares of the labels differ, and in the first one rank has none."""
    write("model.py", TAGGER)
    x = np.arange(18) * 7 % 11
    np.savez("data.npz", x=x, y=np.where(np.isin(np.arange(18), [3, 4, 5, 6, 7, 17]), -100, x + 1))
    return {"train.lr": 0.3, "train.clip_norm": 1.5, "train.shuffle": False}


def test_ignored_labels_and_a_tied_table():
    for name, ranks in (("one", 1), ("two", 2)):
        build(name, ranks, tagged(), "sgd", batch=6)
        train(ranks, name, "--steps 6" + " --set train.overlap=true --set train.bucket=1K" * (ranks > 1))
    assert_same_run("two", "one")
    np.testing.assert_allclose(column("two", "grad_norm"), column("one", "grad_norm"), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["f16", "bf16"])
def test_ignored_labels_in_narrow_storage(storage):
    for name, ranks in (("one", 1), ("two", 2)):
        build(name, ranks, tagged() | {"precision.storage": storage}, "sgd", batch=6)
        train(ranks, name, "--steps 9")
    np.testing.assert_allclose(column("two"), column("one"), rtol=5e-3)
    assert column("one")[6] < column("one")[0]


@pytest.mark.slow
def test_ranks_that_accumulate_weigh_all_of_a_steps_labels_alike():
    build("one", 1, tagged(), "sgd", batch=12)
    build("two", 2, tagged() | {"train.accumulate": 2}, "sgd", batch=6)
    for name, ranks in (("one", 1), ("two", 2)):
        train(ranks, name, "--steps 6")
    np.testing.assert_allclose(column("two"), column("one"), rtol=1e-5)
    np.savez("data.npz", x=np.zeros(12, int), y=np.full(12, -100))
    assert "the loss is nan" in train(2, "two", "--steps 7 --resume", 1)


@pytest.mark.parametrize(
    ("loss", "keys", "is_weighted", "refusal"),
    [
        ("nn.mean(errors)", {}, False, ""),
        ("total(errors / 4)", {}, False, ""),
        ("total(errors * 0.25)", {}, False, ""),
        ("total(errors)", {}, False, "seems to be a sum"),
        ("total(errors) + total(errors * mask)", {}, False, "seems to be a sum"),
        ("total(errors)", {"train.reduce": "mean"}, False, ""),
        ("total(errors)", {"train.reduce": "sum"}, False, ""),
        ("total(errors) / total(mask)", {}, True, ""),
        ("-2 * (nn.mean(errors) / (nn.mean(mask) + 1e-9)) / 3", {}, True, ""),
        ("total(errors) / total(mask)", {"train.reduce": "sum"}, False, ""),
        ("1 / (total(errors) / total(mask))", {}, False, "a weighted mean"),
        ("total(errors) / total(mask) + nn.mean(errors)", {}, False, "a weighted mean"),
        ("total(mask) / total(errors)", {}, False, ""),
    ],
)
def test_the_form_of_a_loss(loss, keys, is_weighted, refusal):
    errors, mask = oc.exp(oc.param("w", output=()) @ oc.input("x", "4|3")), oc.input("mask", "4|")
    names = {"nn": oc.nn, "errors": errors, "mask": mask, "total": lambda each: oc.einsum("b| => |", each)}
    with pytest.raises(oc.ConfigError, match=refusal) if refusal else nullcontext():
        step = oc.compile({"loss": eval(loss, names)}, set=keys | SGD_ON_TWO, reference=True)
        assert ("train.loss_weight" in [port.name for port in step.entries[0].outputs]) == is_weighted


@pytest.mark.slow
def test_a_loss_that_is_a_sum():
    keys = {"train.lr": 0.01, "train.momentum": 0.9, "train.reduce": "sum"}
    for name, ranks in (("one", 1), ("two", 2)):
        build(name, ranks, keys, "sgd", total=True)
        train(ranks, name, "--steps 8")
    assert_same_run("two", "one")


@pytest.mark.slow
def test_batch_norm_is_for_each_rank_and_its_running_statistics_are_their_mean():
    """One process that accumulates normalises the same parts of the batch."""
    build("parts", 1, ADAM | {"train.accumulate": 2}, batch=6, norm=True)
    build("two", 2, norm=True)
    train(1, "parts", "--steps 6")
    train(2, "two", "--steps 1")
    build("whole", 1, norm=True)
    train(1, "whole", "--steps 1")
    means = [oc.open_checkpoint(f"{name}.safetensors")["norm.running_mean"] for name in ("two", "whole")]
    assert_close(*means)
    train(2, "two", "--steps 5 --resume")
    # And it can take over from them.
    shell("cp parts two")
    train(1, "two", "--steps 6 --resume")
    np.testing.assert_allclose(column("two"), column("parts"), rtol=1e-5)


@pytest.mark.slow
def test_integer_state_becomes_rank_0s():
    write(
        "model.py",
        """
        import ocannlc as oc

        def main(batch: int):
            seen, y = oc.param("seen", 0, input=(), output=(), dtype="i64"), oc.input("y", f"{batch}|", dtype="i64")
            loss = oc.cast(seen, "f32") + oc.param("w", 0.0, input=(), output=())
            return {"loss": oc.with_updates(loss, {seen: seen + oc.einsum("b| => |", y)})}
        """,
    )
    np.savez("data.npz", y=[1, 2, 30, 40])
    build("two", 2, {"train.lr": 0, "train.shuffle": False}, "sgd", batch=4)
    train(2, "two", "--steps 3")
    assert column("two") == [0, 3, 6]


@pytest.mark.slow
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    x = np.random.default_rng(0).standard_normal((8, 5))
    # The second rank's part of the first batch.
    x[3] = 1e36
    np.savez("data.npz", x=x, y=np.zeros(8, int))
    write(
        "model.py",
        """
        import ocannlc as oc

        def main(batch: int):
            return {"loss": oc.nn.mean(oc.param("w", 1e-3, output=2) @ oc.input("x", f"{batch}|5"))}
        """,
    )
    for name, ranks in (("one", 1), ("two", 2)):
        build(name, ranks, {"train.lr": 0.1, "precision.storage": "f16", "train.shuffle": False}, "sgd", batch=4)
        train(ranks, name, "--steps 2")
    assert column("two", "loss_scale") == column("one", "loss_scale") == [2.0**15] * 2
    assert_same_run("two", "one")
    assert not np.allclose(oc.open_checkpoint("two.safetensors")["w"], 1e-3)


@pytest.mark.slow
def test_on_a_device():
    opencl()
    build("one", 1)
    build("two", 2, ADAM | {"backend": "opencl"})
    train(1, "one", "--steps 4")
    train(2, "two", "--steps 2")
    train(2, "two", "--steps 4 --resume")
    assert_same_run("two", "one")


def ranks_of(launcher):
    """Its children, by their rank."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if int((folder / "stat").read_text().rpartition(")")[2].split()[1]) == launcher.pid:
                found[int((folder / "environ").read_text().partition("PMI_RANK=")[2].partition("\0")[0])] = folder
        except OSError:
            continue
    return found


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_to_one_rank_ends_the_job(number):
    build("two", 2, {}, "sgd")
    options = "--data data.npz --steps 100000000 --checkpoint c --log two.jsonl --set train.checkpoint_every=2"
    command = [LAUNCHER, "-n", "2", sys.executable, "-m", "ocannlc", "train", "two", *options.split()]
    launcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    try:
        while launcher.poll() is None and not os.path.exists("c"):
            time.sleep(0.01)
        ranks = ranks_of(launcher)
        os.kill(int(ranks[1].name), number)
        said = launcher.communicate(timeout=100)[1]
    finally:
        launcher.terminate()
    assert not any(folder.exists() for folder in ranks.values())
    steps = int(oc.open_checkpoint("c")["train.step"])
    if number == signal.SIGTERM:
        assert launcher.returncode == 143 and f"stopped after {steps} steps" in said and len(column("two")) == steps
    else:
        assert steps >= 2 and steps % 2 == 0 and "stopped" not in said


def test_a_failure_on_one_rank_is_told_once_and_keeps_the_checkpoint():
    build("two", 2, {"train.shuffle": False}, "sgd", batch=4)
    x, y = np.ones((12, 5)), np.zeros(12, int)
    np.savez("data.npz", x=x, y=np.where(np.arange(12) == 11, 7, y))
    options = "--steps 9 --resume --set train.checkpoint_every=1 --set train.overlap=true --set train.bucket=1K"
    said = train(2, "two", options, 2)
    assert said.count("step 2: rank 1: the index 7 is out of range") == 1 and "is kept as after 2 steps" in said
    np.savez("data.npz", x=np.where(np.arange(12)[:, None] == 11, np.nan, x), y=y)
    assert train(2, "two", options, 1).count("step 2: the loss is nan") == 1
    assert oc.open_checkpoint("two.safetensors")["train.step"] == 2


@pytest.mark.slow
def test_a_fault_that_only_one_rank_knows_of_leaves_none_waiting():
    build("two", 2, {}, "sgd")
    options = "two --data data.npz --steps 9 --checkpoint c"
    assert "No space left" in launch(*[f"{options} --log /dev/full"] * 2, status=2)
    assert oc.open_checkpoint("c")["train.step"] == 1
    Path("broken").mkdir()
    write(
        "broken/sitecustomize.py",
        """
        import os
        from ocannlc.runtime.replica import Replica

        if os.environ.get("PMI_RANK") == "1":
            Replica._added_with_state = lambda *_: bytes(1 << 60)
        """,
    )
    path = os.pathsep.join(["broken", *filter(None, [os.environ.get("PYTHONPATH")])])
    assert "run out of memory" in launch(*[f"{options} --resume"] * 2, status=3, PYTHONPATH=path)


def assert_refused(ranks, message):
    said = launch(*ranks, status=2)
    assert said.count(message) == said.count("ocannlc train:") == 1, said


def test_the_wrong_ranks_programs_or_data_are_refused():
    build("one", 1, {}, "sgd")
    build("two", 2, {}, "sgd")
    # It differs in one weight alone.
    changed = oc.load("two")
    changed.weights["last.bias"] = np.ones(3)
    changed.save("other")
    np.savez("other.npz", x=np.ones((29, 5)), y=np.zeros(29, int))
    one, two, other = (f"{name} --steps 1 --data data.npz" for name in ("one", "two", "other"))
    assert_refused([two], "built with train.replicas=2, and is running on 1 rank: run it under `mpiexec -n 2`")
    assert_refused([one, one], "built with train.replicas=1, and is running on 2 ranks")
    assert_refused([two, other], "the ranks must agree on the program")
    assert_refused([two, f"{two} --data other.npz"], "the ranks must agree on the data's x")


@pytest.mark.slow
def test_wrong_options_and_a_missing_mpi4py_are_told_once():
    build("one", 1, {}, "sgd")
    build("two", 2, {}, "sgd")
    one, two = (f"{name} --steps 1 --data data.npz" for name in ("one", "two"))
    assert_refused([two, f"{two} --steps 2"], "agree on --steps: rank 0 has 1, and rank 1 has 2")
    assert_refused([two, f"{two} --data none.npz"], "rank 1: cannot read none.npz")
    assert_refused([f"{two} --log nowhere/log"] * 2, "cannot write nowhere/log")
    assert_refused(["--steps 1 --data data.npz"] * 2, "name the object's file")
    Path("hidden").mkdir()
    write("hidden/sitecustomize.py", "import sys; sys.modules['mpi4py'] = None")
    path = os.pathsep.join(["hidden", *filter(None, [os.environ.get("PYTHONPATH")])])
    assert launch(two, two, status=3, PYTHONPATH=path).count("pip install 'ocannlc[mpi]'") == 1
    shell(f"ocannlc train {one}", PYTHONPATH=path)


def test_alone_it_evaluates_and_refuses_to_step():
    build("two", 2, {}, "sgd")
    step, batch = oc.load("two"), {"x": np.ones((6, 5)), "y": np.zeros(6, int)}
    assert step.evaluate(**batch)["loss"] > 0
    with pytest.raises(oc.InputError, match="under mpiexec"):
        step(**batch)
    for command in ("run two --random-inputs", "bench two"):
        assert "under mpiexec" in shell(f"ocannlc {command}", 2).stderr


def test_buckets_cover_the_gradients_with_no_break():
    build("two", 2, {"schedule.search": "none"}, "sgd")
    unit = open_unit("two")
    assert len(buckets_of(unit.program, unit.weights, 0, 1 << 20)) == 1
    for bucket in (buckets := buckets_of(unit.program, unit.weights, 0, 1024)):
        bucket.cells[:] += 1
    assert len(buckets) == 3 and buckets[0].kernels < buckets[-1].kernels
    before, after = oc.load("two").weights, ReferenceProgram(unit).weights
    for name in before:
        np.testing.assert_array_equal(after[name], before[name] + name.startswith("train.gradient."))


def test_no_kernel_touches_a_bucket_once_it_is_sent():
    """The two biases have one gradient, which is also that of the layer before them."""
    x, y = oc.input("x", "1|9"), oc.input("y", "1|", dtype="i64")
    row = oc.gather("v->d; b| => b|d", oc.param("table", input=5, output=9), y, along="v")
    hidden = oc.nn.linear(oc.tanh(x + row), "first", 20) + oc.param("bias", output=20)
    step = oc.compile({"loss": oc.nn.mean(oc.tanh(hidden))}, set=SGD_ON_TWO)
    inputs = step.bind({"x": np.ones((1, 9)), "y": [2]}, as_replica=True)[1]
    buckets, sent = buckets_of(step.unit.program, step.unit.weights, 0, 64), {}

    def send(kernels):
        for number, bucket in enumerate(buckets):
            if bucket.kernels <= kernels and number not in sent:
                sent[number], bucket.cells[:] = bucket.cells.copy(), np.nan

    step.run(0, inputs)
    wanted = np.concatenate([bucket.cells for bucket in buckets])
    step.run_in_parts(0, inputs, sorted({bucket.kernels for bucket in buckets}), send)
    assert np.array_equal(np.concatenate(list(sent.values())), wanted) and wanted.any()
    assert all(np.isnan(bucket.cells).all() for bucket in buckets)


@pytest.mark.parametrize(
    ("everyones", "usable", "share"),
    [
        ([range(8)] * 2, 8, 4),
        ([range(8)] * 3, 8, 2),
        ([range(4), range(4, 8)], 4, 4),
        ([range(4), range(4), range(4, 8), range(4, 8)], 4, 2),
        ([range(2)] * 3, 2, 1),
        ([range(64)] * 2, 6, 3),
    ],
)
def test_ranks_share_a_hosts_cores(everyones, usable, share):
    assert share_of(set(everyones[0]), list(map(set, everyones)), usable) == share


@pytest.mark.parametrize(("seconds", "kept"), [(0.9, True), (0.99, False), (1.2, False)])
def test_overlap_is_kept_only_if_it_gains(seconds, kept):
    overlap = Overlap(None)
    for _ in range(30):
        overlap.observe(seconds if overlap.is_on else 1)
    assert overlap.is_kept == overlap.is_on == kept


@pytest.mark.slow
def test_gpt2_mini():
    tokens = np.random.default_rng(0).integers(0, 1024, (50, 129))
    np.savez("data.npz", x=tokens[:, :-1], y=tokens[:, 1:])
    shell(f"cp '{FIXTURES}/gpt2_mini/model.py' .")
    for name, ranks in (("one", 1), ("two", 2)):
        build(name, ranks, {"train.clip_norm": 1}, batch=8)
        train(ranks, name, "--steps 10")
    np.testing.assert_allclose(column("two"), column("one"), rtol=0, atol=1e-5)
    shell("cp two overlapped")
    train(2, "overlapped", "--steps 10 --set train.overlap=true")
    shell("cmp two.safetensors overlapped.safetensors")


@pytest.mark.slow
def test_measured_search_narrow_storage_variants_and_the_text_form():
    write("model.py", MODEL.replace("batch: int,", 'batch: str = "n",'))
    shell(
        """
        ocannlc frontend model.py | ocannlc shapes --dim n=6,8 |
          ocannlc grad --optimizer adam --set train.replicas=2 | ocannlc show |
          ocannlc lower --set precision.storage=bf16 | ocannlc schedule --search measure --budget 5 | ocannlc show |
          ocannlc codegen -o two
        ocannlc compile model.py --dim n=12 --optimizer adam --set precision.storage=bf16 -o one
        """
    )
    for name, ranks in (("one", 1), ("two", 2)):
        train(ranks, name, "--steps 5")
    np.testing.assert_allclose(column("two"), column("one"), rtol=1e-3)
    keys = "{train.replicas: 2, train.accumulate: 2}"
    write("fixture.yaml", f"source: model.py\ndims: {{n: 6}}\ngrad: {{optimizer: adam}}\nset: {keys}\n")
    shell("ocannlc check .")
