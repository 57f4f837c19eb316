"""`ocannlc train`, as a user runs it."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ocannlc as oc
from tests.support import assert_close, ocannlc, shell, write

MODEL = """
import ocannlc as oc
from ocannlc import nn


def main(batch: int = 6, width: int = 20, rate: float = 0.2):
    hidden = nn.batch_norm1d(nn.linear(oc.input("x", f"{batch}|5"), "first", width), "norm", training=rate > 0)
    logits = nn.linear(nn.dropout(oc.relu(hidden), "drop", rate, training=True), "last", 3)
    y = oc.input("y", f"{batch}|", dtype="i64")
    return {"loss": nn.cross_entropy(logits, y), "accuracy": nn.accuracy(logits, y)}
"""
COMPILE = "ocannlc compile model.py --optimizer adamw --set train.lr=0.01 --set train.schedule=cosine"
TRAIN = "ocannlc train step.ocir --data data.npz"


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    write((folder := tmp_path_factory.mktemp("step")) / "model.py", MODEL)
    shell(f"cd {folder}; {COMPILE} --set train.accumulate=2 -o step.ocir")
    return folder / "step.ocir"


@pytest.fixture(autouse=True)
def files(step):
    write("model.py", MODEL)
    x = np.random.default_rng(0).standard_normal((101, 5))
    np.savez("data.npz", x=x, y=x[:, :3].argmax(1).astype("i4"))
    shutil.copy(step, ".")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def started(command):
    return subprocess.Popen([sys.executable, "-m", *command.split()], stderr=subprocess.PIPE, text=True)


def wait_for_log(process, size):
    while process.poll() is None and (not os.path.exists("cut.jsonl") or os.path.getsize("cut.jsonl") < size):
        time.sleep(0.002)


def test_the_log_the_evaluations_and_the_checkpoint():
    done = shell(f"{TRAIN} --eval-data data.npz --steps 200 --checkpoint c.safetensors --log log.jsonl")
    log = lines("log.jsonl")
    assert [line["step"] for line in log] == list(range(200)) and done.stdout == ""
    assert [line["step"] for line in log if "eval" in line] == list(range(19, 200, 20))
    assert [log[step]["lr"] for step in (0, 100)] == pytest.approx([0.01, 0.005])
    assert log[-1]["eval"]["accuracy"] > 0.9
    saved = safetensors.numpy.load_file("c.safetensors")
    assert (saved["train.step"], saved["train.draws.drop"], saved["train.mean.last.weight"].shape) == (
        200,
        400,
        (3, 20),
    )
    shell(
        """
        ocannlc compile model.py -D batch=101 -D rate=0 --weights c.safetensors | ocannlc run --inputs data.npz -o a.npz
        ocannlc compile model.py -D batch=101 -D rate=0 |
            ocannlc run --weights c.safetensors --inputs data.npz --expect a.npz
        """
    )
    assert log[-1]["eval"] == pytest.approx({name: float(value) for name, value in np.load("a.npz").items()}, rel=1e-4)


def test_a_run_that_is_killed_and_resumed_ends_with_the_same_bits():
    run = f"{TRAIN} --steps 3000 --set train.checkpoint_every=7 --resume"
    shell(f"{run} --checkpoint whole.safetensors --log whole.jsonl")
    resumed, size = f"{run} --checkpoint cut.safetensors --log cut.jsonl", os.path.getsize("whole.jsonl")
    for goal in [0, *sorted(random.Random(0).sample(range(size // 2), 6))]:
        wait_for_log(process := started(resumed), goal)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    shell(resumed)
    shell("cmp whole.safetensors cut.safetensors; cmp whole.jsonl cut.jsonl")
    assert not list(Path().glob(".cut*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_saves_and_exits(number):
    wait_for_log(process := started(f"{TRAIN} --steps 100000000 --checkpoint c.safetensors --log cut.jsonl"), 500)
    process.send_signal(number)
    message, taken = process.communicate()[1], len(lines("cut.jsonl"))
    assert process.returncode == 128 + number and f"stopped after {taken} steps" in message
    saved = oc.open_checkpoint("c.safetensors")
    assert (saved["train.step"], saved["train.calls"]) == (taken, 0)


def test_micro_batches_equal_one_large_batch():
    for batch, calls in ((12, 1), (3, 4)):
        shell(
            f"""
            {COMPILE} -D rate=0 -D batch={batch} --set train.accumulate={calls} |
                ocannlc train --data data.npz --steps 30 --checkpoint {calls}.safetensors --log {calls}.jsonl
            """
        )
    assert_close(*([line["loss"] for line in lines(f"{calls}.jsonl")] for calls in (4, 1)), 1e-4)
    assert_close(*(oc.open_checkpoint(f"{calls}.safetensors")["first.weight"] for calls in (4, 1)), 1e-4)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint():
    data = dict(np.load("data.npz"))
    data["x"][90, 0] = np.nan
    np.savez("data.npz", **data)
    options = "--set train.shuffle=false --set train.checkpoint_every=3"
    done = shell(f"{TRAIN} --steps 50 --checkpoint c.safetensors --log log.jsonl {options}", 1)
    assert "step 7: the loss is nan; c.safetensors is kept as after 6 steps" in done.stderr
    saved = oc.open_checkpoint("c.safetensors")
    assert saved["train.step"] == 6 and all(np.isfinite(array).all() for array in saved.values())
    assert len(lines("log.jsonl")) == 7


def test_an_evaluation_that_fails_loses_no_step():
    np.savez("labels.npz", x=np.ones((9, 5)), y=np.full(9, 3))
    done = shell(f"{TRAIN} --eval-data labels.npz --steps 50 --checkpoint c --log log.jsonl", 2)
    assert "labels.npz: the index 3 is out of range" in done.stderr
    assert oc.open_checkpoint("c")["train.step"] == len(lines("log.jsonl")) == 5


def test_a_record_of_the_run_that_is_out_of_range_is_refused():
    shell(f"{TRAIN} --steps 1 --checkpoint c")
    record = json.dumps({"drawn": 10**30, "shuffle_seed": 0, "conditions": {}})
    oc.save_checkpoint("c", oc.open_checkpoint("c"), {"ocannlc.run": record})
    assert "c is damaged" in shell(f"{TRAIN} --steps 2 --checkpoint c --resume", 2).stderr


def test_weights_that_are_not_finite_are_never_saved():
    root = oc.sqrt(oc.param("w", 0.0, input=(), output=5) * oc.input("x", "2|5"))
    oc.compile(oc.nn.mean(root), optimizer="sgd").save("step.ocir")
    done = shell(f"{TRAIN} --steps 1 --checkpoint c.safetensors", 1)
    assert "after step 0, w is not finite" in done.stderr and not Path("c.safetensors").exists()


def test_new_runs_keep_every_earlier_checkpoint_and_log():
    Path("c").symlink_to("real")
    np.savez("labels.npz", x=np.ones((9, 5)), y=np.full(9, 3))
    for steps in (5, 6, 7):
        shell(f"{TRAIN} --steps {steps} --checkpoint c --log log")
    shell("ocannlc train step.ocir --data labels.npz --steps 9 --checkpoint c --log log", 2)
    for steps, suffix in ((5, ".previous"), (6, ".previous.2"), (7, "")):
        assert oc.open_checkpoint(f"real{suffix}")["train.step"] == len(lines(f"log{suffix}")) == steps


def test_a_run_that_is_killed_before_it_saves_does_not_resume_an_earlier_one():
    shell(f"{TRAIN} --steps 5 --checkpoint c; {TRAIN} --steps 9 --checkpoint whole")
    wait_for_log(process := started(f"{TRAIN} --steps 100000000 --checkpoint c --log cut.jsonl"), 1)
    process.kill()
    process.communicate()
    shell(f"{TRAIN} --steps 9 --checkpoint c --resume; cmp c whole")


def test_no_line_of_a_log_is_lost():
    run = "train step.ocir --data data.npz --log log"
    ocannlc(f"{run} --steps 4 --checkpoint c")
    os.chmod("log", 0o600)
    shutil.copy("c", "early")
    # A longer decay, a repeat of those steps, a resume that differs, no checkpoint, and a mistyped one.
    ocannlc(f"{run} --steps 9 --checkpoint c --resume")
    for options in (
        "9 --checkpoint again --resume",
        "7 --checkpoint early --resume",
        "3",
        "2 --checkpoint cc --resume",
    ):
        shutil.copy("early", "again")
        ocannlc(f"{run} --steps {options}")
    kept = {path.name: len(lines(path)) for path in Path().glob("log*")}
    assert kept == {"log.previous": 9, "log.previous.2": 7, "log.previous.3": 3, "log": 2}
    assert {os.stat(name).st_mode & 0o777 for name in kept} == {0o600}


def test_a_damaged_checkpoint_is_neither_used_nor_saved_over():
    ocannlc("train step.ocir --data data.npz --steps 2 --checkpoint c")
    good = Path("c").read_bytes()
    for damaged in (good[:-999] + bytes(900) + good[-99:], good.replace(b'drawn\\": 24', b'drawn\\": 25')):
        Path("c").write_bytes(damaged)
        with pytest.raises(oc.FormatError, match="does not match its checksum"):
            ocannlc("train step.ocir --data data.npz --steps 4 --checkpoint c --resume")
        assert Path("c").read_bytes() == damaged
    Path("c").write_bytes(good[:-999] + bytes(900) + good[-99:])
    for command in ("frontend model.py", "run step.ocir --random-inputs"):
        with pytest.raises(oc.FormatError, match="does not match its checksum"):
            ocannlc(f"{command} --weights c")


def test_a_second_run_on_one_checkpoint_or_log_is_refused():
    wait_for_log(process := started(f"{TRAIN} --steps 100000000 --checkpoint c --log cut.jsonl"), 1)
    try:
        Path("link").symlink_to("c")
        for option in ("--checkpoint link", "--log ./cut.jsonl"):
            with pytest.raises(oc.InputError, match="another run is writing"):
                ocannlc(f"train step.ocir --data data.npz --steps 2 {option}")
    finally:
        process.kill()
        process.communicate()


def test_the_same_examples_train_alike_from_any_file():
    x, y = (data := np.load("data.npz"))["x"], data["y"]
    np.savez("column.npz", x=x, y=y[:, None], notes=np.array({"source": "tests"}))
    np.savetxt("named.csv", np.c_[y, x], delimiter=",", header="label,a,b,c,d,e", comments="")
    Path("folder").mkdir()
    np.savetxt("folder/x.csv", x, delimiter=",")
    np.save("folder/y.npy", y)
    for number, path in enumerate(("data.npz", "column.npz", "named.csv", "folder")):
        ocannlc(f"train step.ocir --data {path} --eval-data {path} --steps 3 --log {number}.jsonl")
        assert lines(f"{number}.jsonl") == lines("0.jsonl")


def test_a_changed_run_warns():
    shell(f"{TRAIN} --steps 9 --checkpoint c")
    assert (
        "the length of the decay was 9 in c, and is now 12"
        in shell(f"{TRAIN} --steps 12 --checkpoint c --resume").stderr
    )


@pytest.mark.parametrize("end", [b"", b"\r\n", b'\n{"st', b'\n{"step": 3, "lo'])
def test_a_log_goes_on_however_its_last_line_ends(end):
    run = "train step.ocir --data data.npz --checkpoint c --log log.jsonl --resume"
    ocannlc(f"{run} --steps 3")
    Path("log.jsonl").write_bytes(Path("log.jsonl").read_bytes().rstrip() + end)
    ocannlc(f"{run} --steps 5")
    assert [line["step"] for line in lines("log.jsonl")] == list(range(5))


def test_refusals():
    Path("mine.json").write_text('{"mine": 1}')
    np.savez("narrow.npz", x=np.ones((9, 4)), y=np.zeros(9))
    np.savez("uneven.npz", x=np.ones((9, 5)), y=np.zeros(8))
    np.savez("labels.npz", x=np.ones((9, 5)), y=np.full(9, 3))
    shell(
        f"""
        {TRAIN} --steps 5 --checkpoint c; cp c before
        ocannlc compile model.py -o forward.ocir
        ocannlc compile model.py -D width=21 --optimizer sgd --set train.momentum=0.5 -o other.ocir
        """
    )
    other = "other.ocir --data data.npz --steps 9 --checkpoint c --resume"
    for arguments, *messages in [
        ("forward.ocir --data data.npz --steps 1", "not a training step"),
        ("step.ocir --data data.npz", "with --steps"),
        ("step.ocir --data data.npz --steps 1 --resume", "--resume needs --checkpoint"),
        ("step.ocir --data data.npz --steps 4 --checkpoint c --resume", "5 have already been taken"),
        ("step.ocir --data data.npz --steps 1 --checkpoint nowhere/c", "cannot write nowhere/c"),
        ("step.ocir --data data.npz --steps 1 --checkpoint data.npz --resume", "would overwrite"),
        ("step.ocir --data data.npz --steps 1 --checkpoint forward.ocir", "not a checkpoint"),
        (
            "step.ocir --data data.npz --steps 1 --log model.py",
            "model.py, line 2: this is not a line of a training log",
        ),
        ("step.ocir --data data.npz --steps 1 --log mine.json", "mine.json, line 1: this is not a line"),
        ("step.ocir --data data.npz --steps 1 --log both --checkpoint ./both", "are the same file"),
        ("step.ocir --data data.npz --steps 1 --set train.lr=1", "`grad` has already used 0.01"),
        ("step.ocir --data narrow.npz --steps 1", "x has the shape [9, 4], and must have [examples, 5]"),
        ("step.ocir --data data.npz --eval-data uneven.npz --steps 1", "x has 9, y has 8"),
        ("step.ocir --data labels.npz --steps 1", "step 0: the index 3 is out of range"),
        (
            other,
            "c does not fit",
            "train.momentum.last.bias is missing",
            "first.bias has the shape [20]",
            "'train.mean.last.bias'",
        ),
    ]:
        with pytest.raises(oc.Error) as refusal:
            ocannlc(f"train {arguments}")
        assert refusal.value.exit_status == 2 and all(message in str(refusal.value) for message in messages), refusal
    shell("cmp c before")


def test_a_terminal_shows_progress():
    import fcntl
    import pty
    import struct
    import termios

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    process = subprocess.Popen([sys.executable, "-m", *f"{TRAIN} --steps 100000000".split()], stderr=theirs)
    os.close(theirs)
    seen = b""
    try:
        while b"step/s, loss " not in seen:
            seen += os.read(ours, 4096)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    assert b"/100000000" in seen
    done = shell(f"{TRAIN} --steps 3 --log -")
    assert "step/s" not in done.stderr and [json.loads(line)["step"] for line in done.stdout.splitlines()] == [0, 1, 2]
