"""An exported training step learns, and its checkpoints are those of `ocannlc train`."""

import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ocannlc as oc
from ocannlc.formats.ir.dtypes import DType
from tests.passes.export.awkward import ODD
from tests.passes.export.conftest import RECIPE
from tests.passes.export.support import HERE, PLAIN_TARGET, VALGRIND, Failure, aarch64_compiler, assert_same_bits, build
from tests.passes.export.test_calls import batch_of
from tests.support import FIXTURES, shell, tool

BATCH = {"x": np.random.default_rng(0).random((32, 8, 8, 1), "f4"), "y": np.arange(32) % 10}


def test_c_and_train_take_turns_at_one_run_and_learn_the_digits(step, digits):
    shutil.copy(step.weights, ".")
    build(HERE / "train.c", step.folder, "step", "train")
    train = f"ocannlc train {step.folder}/step.ocir --data {digits}/train.npz --set train.shuffle=false --steps 300"
    shell(
        f"""
        {train} --checkpoint python.safetensors
        {tool("valgrind") and VALGRIND} ./train {digits} mixed.safetensors 3 300
        ./train {digits} mixed.safetensors 100 300
        cp mixed.safetensors c.safetensors
        {train} --checkpoint mixed.safetensors --resume
        """
    )
    accuracy = float(shell(f"./train {digits} c.safetensors 300 300").stdout)
    assert accuracy > 0.95
    assert float(shell(f"{VALGRIND} ./train {digits} python.safetensors 300 300").stdout) == accuracy
    for name in ("mixed", "c"):
        assert_same_bits(safetensors.numpy.load_file(f"{name}.safetensors"), oc.open_checkpoint("python.safetensors"))


def learned_on_aarch64(model, recipe, steps, digits):
    compiler = aarch64_compiler()
    shell(f"ocannlc compile {model} {recipe} --set cpu.target=aarch64 | ocannlc export -o . --name step")
    build(HERE / "train.c", ".", "step", "train", compiler, "-static")
    train = f"{tool('qemu-aarch64')} -cpu cortex-a53 ./train {digits} arm.safetensors"
    return float(shell(f"{train} 10 {steps} >/dev/null; {train} {steps} {steps}").stdout)


@pytest.mark.slow
def test_a_step_learns_the_digits_on_aarch64(digits):
    assert learned_on_aarch64(HERE / "learner.py", RECIPE, 150, digits) > 0.94


@pytest.mark.slow
def test_the_convolutional_fixture_learns_the_digits_everywhere(digits):
    model, recipe = (
        FIXTURES / "digits" / "model.py",
        "--optimizer adamw --set train.lr=3e-3 --set train.schedule=cosine",
    )
    shell(f"ocannlc compile {model} {recipe} --set cpu.target={PLAIN_TARGET} | ocannlc export -o . --name step")
    build(HERE / "train.c", ".", "step", "train")
    shell(f"{tool('valgrind') and VALGRIND} ./train {digits} host.safetensors 2 600")
    found = (
        float(shell(f"./train {digits} host.safetensors 600 600").stdout),
        learned_on_aarch64(model, recipe, 150, digits),
    )
    print(f"held-out accuracy here and on AArch64: {found}")
    assert min(found) > 0.97


def test_a_failed_step_changes_nothing(step):
    with step.context() as context:
        before = context.weights()
        context(BATCH, evaluates=True)
        with pytest.raises(Failure, match=r"ARGUMENT: .* set options\.total_steps"):
            context(BATCH)
        assert_same_bits(context.weights(), before)
    with step.context(total_steps=9) as context:
        before = context.weights()
        with pytest.raises(Failure, match="INPUT: the index 10 is out of range"):
            context(BATCH | {"y": BATCH["y"] + 1})
        assert_same_bits(context.weights(), before)


def test_a_checkpoint_carries_the_total_unless_the_options_give_one(step):
    with step.context(total_steps=9) as first, step.context() as second, step.context(total_steps=4) as third:
        first(BATCH)
        first.save("state")
        second.load("state")
        third.load("state")
        assert_same_bits(second(BATCH), first(BATCH))
        assert third.weights()["train.total_steps"] == 4


@pytest.mark.parametrize("kind", ["f64", "f32", "f16", "bf16", "e4m3", "e5m2"])
def test_weights_are_converted_and_laid_out_as_python_does(net, kind):
    program, draw = oc.load(net.folder / "net.ocir"), np.random.default_rng(0)
    # Sizes down to every type's subnormals, and few enough digits for ties.
    arrays = {
        name: (draw.integers(4096, size=old.shape) * 2.0 ** draw.integers(-40, -12, old.shape)).astype(
            DType(kind).numpy
        )
        for name, old in program.weights.items()
    }
    arrays["eight"], arrays["half"][0] = -arrays["eight"], -0.0
    oc.save_checkpoint("given", arrays | {"train.step": np.array(5)})
    with net.context() as context:
        assert_same_bits(context.weights(), program.weights)
        context(batch_of(3))
        context.load("given")
        program.weights.assign(arrays)
        assert_same_bits(context(batch_of(3)), program(**batch_of(3)))
        for name in ("eight", ODD):
            program.weights[name] = values = draw.standard_normal(arrays[name].shape, "f4")
            context.move("write_weight", name, values)
        assert_same_bits(context(batch_of(3)), program(**batch_of(3)))
        context.save("saved")
    with safetensors.safe_open("saved", "numpy") as saved:
        assert {f"ocannlc.checksum.{name}" for name in program.weights} < saved.metadata().keys()
    assert_same_bits(oc.open_checkpoint("saved"), program.weights)


def with_header(content, change):
    (length,) = struct.unpack_from("<Q", content)
    header = change(content[8 : 8 + length])
    return struct.pack("<Q", len(header)) + header + content[8 + length :]


def test_any_spelling_of_the_header_loads(net):
    def respelled(header):
        entries = json.loads(header) | {"__metadata__": None}
        entries["plain"]["notes"] = [{"a": -1.5e3}, True, "]"]
        return json.dumps(entries, indent="\t", sort_keys=True, ensure_ascii=False).replace("\n", "\r\n").encode()

    with net.context() as context:
        oc.save_checkpoint("state", zeros := {name: 0 * old for name, old in context.weights().items()})
        Path("state").write_bytes(with_header(Path("state").read_bytes(), respelled))
        context.load("state")
        assert context.weights().keys() == zeros.keys() and not any(a.any() for a in context.weights().values())


def test_a_checkpoint_that_does_not_fit_changes_nothing(net, step):
    with net.context() as context:
        before = context.weights()
        arrays = {name: np.ones(old.shape, "f4") for name, old in before.items()}
        for changed, message in [
            ({"plain": None}, "plain is missing"),
            ({"other": np.ones(2)}, "other is not one of its weights"),
            ({"plain": arrays["plain"].T}, "plain has another shape"),
            ({"plain": arrays["plain"].astype("i4")}, "plain has another type"),
            ({"half": arrays["half"] * 1e5}, "half holds a value that overflows"),
            ({"half": arrays["half"] * 1e-9}, "half holds .* underflow"),
            ({"half": arrays["half"] * 1e-7}, "half holds .* underflow"),
            ({"eight": arrays["eight"] * np.inf}, "eight holds a value that overflows"),
        ]:
            oc.save_checkpoint("state", {name: a for name, a in (arrays | changed).items() if a is not None})
            with pytest.raises(Failure, match=f"CHECKPOINT: state does not fit the program: {message}"):
                context.load("state")
        oc.save_checkpoint("state", arrays)
        good = Path("state").read_bytes()
        for content, message in [
            (b"", "not a safetensors file"),
            (good[:100], "ends inside its header"),
            (good[:-1], "ends too early"),
            (good[:-1] + b"1", "does not match its checksum"),
            (good.replace(b'checkpoint": "1"', b'checkpoint": "2"'), "checkpoint version 2"),
            (with_header(good, lambda _: b'{"train.x":' + b"[" * 100_000), "header is not valid"),
            *((with_header(good, lambda old, n=n: old[:n]), "") for n in range(1, good.index(b"]}}") - 6, 5)),
        ]:
            Path("state").write_bytes(content)
            with pytest.raises(Failure, match=f"CHECKPOINT: .*{message}"):
                context.load("state")
        with pytest.raises(Failure, match="FILE: cannot read absent"):
            context.load("absent")
        assert_same_bits(context.weights(), before)
    with step.context() as context:
        oc.save_checkpoint("state", context.weights() | {"train.momentum.w1": np.ones(1)})
        with pytest.raises(Failure, match=r"train\.momentum\.w1 is not one of its weights"):
            context.load("state")


def test_arrays_must_fill_a_checkpoint_exactly(net):
    def entry(start, end):
        return json.dumps({"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]})

    with net.context() as context:
        oc.save_checkpoint("state", context.weights())
        good = Path("state").read_bytes()
        (length,) = struct.unpack_from("<Q", good)
        end, plain = len(good) - 8 - length, json.loads(good[8 : 8 + length])["plain"]

        def load(member, more_bytes):
            """The checkpoint gets one more member, after a leading space, and more cells."""
            content = with_header(good, lambda old: f" {{{member},".encode() + old[1:])
            Path("state").write_bytes(content + bytes(more_bytes))
            context.load("state")

        load(f'"train.unused": {entry(end, end + 8)}', 8)
        load(f'"train.empty": {entry(0, 0)}', 0)
        load(f'"norm.num_batches_tracked": {entry(end, end + 8)}', 8)
        for member, more_bytes, message in [
            (f'"train.unused": {entry(0, 8)}', 0, "overlap"),
            (f'"train.unused": {entry(end + 1, end + 8)}', 8, "gap"),
            (f'"train.unused": {entry(end, end + 8)}', 7, "ends too early"),
            (f'"train.unused": {entry(end, end + 8)}', 9, "bytes after its end"),
            (f'"train.unused": {entry(end, 0)}', 0, "header is not valid"),
            (f'"plain": {json.dumps(plain | {"data_offsets": [end, end + 840]})}', 840, "the same name"),
        ]:
            with pytest.raises(Failure, match=f"CHECKPOINT: state is damaged: .*{message}"):
                load(member, more_bytes)


def test_a_new_checkpoint_is_as_private_as_the_files_that_were_read(net):
    def saved_mode(context, name):
        context.save(name)
        return os.stat(name).st_mode & 0o777

    shutil.copy(net.weights, "weights")
    os.chmod("weights", 0o644)
    Path("usual").touch()
    with net.context(weights_path=b"weights") as context:
        assert saved_mode(context, "public") == os.stat("usual").st_mode & 0o777
        os.chmod("public", 0o600)
        context.load("public")
        assert saved_mode(context, "after_a_load") == 0o600
    os.chmod("weights", 0o600)
    with net.context(weights_path=b"weights") as context:
        assert saved_mode(context, "from_the_weights") == 0o600


def test_a_save_that_fails_leaves_the_last_checkpoint(step, digits):
    shutil.copy(step.weights, ".")
    build(HERE / "train.c", step.folder, "step", "train")
    shell(f"./train {digits} state 1 9; chmod 600 state; ln -s state link; ./train {digits} link 2 9")
    assert Path("link").is_symlink() and Path("state").stat().st_mode & 0o777 == 0o600
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    assert "File too large" in shell(f"trap '' XFSZ; ulimit -f 20; ./train {digits} state 3 9", status=4).stderr
    with step.context(total_steps=9) as context:
        for path, message in (("step.weights", "not a checkpoint"), (".", "not a checkpoint"), ("no/x", "No such")):
            with pytest.raises(Failure, match=f"FILE: .*{message}"):
                context.save(path)
        context.move("write_weight", "w2", np.full((10, 72), np.nan, "f4"))
        with pytest.raises(Failure, match="NOT_FINITE: w2 is not finite"):
            context.save("state")
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before
    assert oc.open_checkpoint("state")["train.step"] == 2
