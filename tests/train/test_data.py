"""Data sets, and the order in which their examples are drawn."""

import mmap
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.tensors import numpy_files
from ocannlc.formats.tensors.arrays import read_arrays
from ocannlc.train.batches import shuffled
from ocannlc.train.held_out import HeldOut

CACHE = Path("cache")


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000, 4097])
def test_each_pass_draws_every_example_once(count):
    passes = shuffled(np.arange(3 * count), count, seed=5).reshape(3, count)
    assert (np.sort(passes) == np.arange(count)).all()
    if count > 3:
        orders = [*passes, shuffled(np.arange(count), count, seed=6), np.arange(count)]
        assert len({tuple(order) for order in orders}) == 5


def test_any_example_is_as_likely_at_any_place():
    count, passes = 10, 20_000
    places = shuffled(np.arange(count * passes), count, seed=0).reshape(passes, count)
    for seen in (places + count * np.arange(count), (places[:, 1:] - places[:, :-1]) % count - 1):
        counts = np.bincount(seen.ravel())
        assert np.abs(counts / counts.mean() - 1).max() < 0.1


def test_the_order_needs_no_table():
    rows = shuffled(np.arange(10**12 - 500, 10**12 + 500), 10**12, seed=0)
    assert len(set(rows)) == 1000 and 0 <= rows.min() < rows.max() < 10**12


def save_folder(path, arrays):
    Path(path).mkdir()
    for name, array in arrays.items():
        np.save(f"{path}/{name}.npy", array)


SAVERS = {
    "stored": lambda path, arrays: np.savez(path, **arrays),
    "compressed": lambda path, arrays: np.savez_compressed(path, **arrays),
    "columns": lambda path, arrays: np.savez(path, **{n: np.asfortranarray(a, ">f8") for n, a in arrays.items()}),
    "safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
    "folder": save_folder,
}


@pytest.mark.parametrize("kind", SAVERS)
def test_large_files_are_mapped(kind, monkeypatch):
    monkeypatch.setattr(numpy_files, "READ_WHOLE", 0)
    arrays = {"other": np.ones(3), "x": np.arange(600.0).reshape(50, 3, 4), "y": np.arange(50)}
    SAVERS[kind]("data.npz", arrays)
    found = read_arrays("data.npz", ["x", "y"], CACHE)
    np.testing.assert_equal(found, {name: arrays[name] for name in "xy"})
    owner = found["x"]
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    assert isinstance(owner, mmap.mmap)


@pytest.mark.parametrize("kind", ["stored", "compressed"])
def test_a_flipped_bit_in_a_mapped_array_is_found(kind, monkeypatch):
    monkeypatch.setattr(numpy_files, "READ_WHOLE", 0)
    SAVERS[kind]("data.npz", {"x": np.random.default_rng(0).random(9999)})
    content = bytearray(Path("data.npz").read_bytes())
    content[len(content) // 2] ^= 1
    Path("data.npz").write_bytes(content)
    with pytest.raises(oc.FormatError, match="is damaged"):
        read_arrays("data.npz", ["x"], CACHE)


def test_a_large_file_that_is_cut_short_is_refused(monkeypatch):
    monkeypatch.setattr(numpy_files, "READ_WHOLE", 0)
    save_folder("cut", {"x": np.ones(100)})
    Path("cut/x.npy").write_bytes(Path("cut/x.npy").read_bytes()[:-1])
    with pytest.raises(oc.FormatError, match="is damaged"):
        read_arrays("cut", ["x"], CACHE)


def held_out(step, **arrays):
    np.savez("data.npz", **arrays)
    return HeldOut(step, "data.npz", resolve(Request()))


def test_evaluation_counts_each_example_once():
    scaled = oc.input("x", "8|") * oc.param("w", 2.0, input=(), output=()) + oc.input("shift", "")
    step = oc.compile({"loss": nn.mean(scaled), "each": scaled}, optimizer="sgd")
    for count in (1, 7, 8, 21):
        evaluation = held_out(step, x=(x := np.arange(1.0, count + 1) ** 2), shift=5)
        assert evaluation.evaluate() == {"loss": pytest.approx(2 * x.mean() + 5)}
        assert evaluation.cut is None


def test_evaluation_equals_one_batch_of_all_the_examples():
    w = oc.param("w", 1.0, input=(), output=())
    x, mask = oc.input("x", "4|") * w, oc.input("mask", "4|")
    total, count = (oc.einsum("b| => |", terms) for terms in (x * mask, mask))
    whole_count = oc.cast(oc.maximum(oc.einsum("b| => |", oc.cast(mask, "i64")), 1), "f32")
    outputs = {
        "loss": total / count + nn.mean(x) + w * w,
        "floored": total / oc.maximum(count, 1),
        "integer": total / whole_count,
        "normalised": oc.einsum("b| => |", x * (mask / count)),
        "deviation": oc.sqrt(nn.mean((x - nn.mean(x)) ** 2)),
        "clamped": 1 / oc.maximum(nn.mean(x), 7),
        "worst": oc.einmax("b| => |", x),
    }
    step = oc.compile(outputs, optimizer="sgd")
    # Most batches are wholly ignored, and the last is not full.
    x, mask = np.random.default_rng(0).random(19), np.isin(np.arange(19), [0, 1, 2, 17])
    evaluation = held_out(step, x=x, mask=mask)
    step.weights["w"] = 3
    weighted = dict.fromkeys(("floored", "integer", "normalised"), mean := 3 * x[mask].mean())
    others = {"loss": mean + 3 * x.mean() + 9, "deviation": 3 * x.std(), "worst": 3 * x.max(), "clamped": 1 / 7}
    assert evaluation.evaluate() == pytest.approx(weighted | others, rel=1e-5)


@pytest.mark.parametrize("batch", [3, 4])
def test_scores_for_each_class_are_those_of_all_the_examples(batch):
    x = oc.input("x", f"{batch}|2,4") * oc.param("w", 1.0, input=(), output=())
    truth = nn.one_hot(oc.input("y", f"{batch}|2", dtype="i64"), 4)
    hits, counts = oc.einsum("b|tc; b|tc => |c", x, truth), oc.einsum("b|tc => |c", truth)
    whole_counts = oc.einsum("b|tc => |c", oc.cast(truth, "i64"))
    centred = x - oc.einsum("b|tc => |tc", x) / batch
    outputs = {
        "loss": nn.mean(x),
        "dice": nn.mean(2 * hits / (counts + oc.einsum("b|tc => |c", x))),
        "recall": nn.mean(hits / oc.maximum(counts, 1)),
        "integer": nn.mean(hits / oc.cast(oc.maximum(whole_counts, 1), "f32")),
        "variance": nn.mean(centred**2),
    }
    # The last class has no example.
    x, y = (random := np.random.default_rng(0)).random((11, 2, 4)), random.integers(3, size=(11, 2))
    hits, counts = (x * np.eye(4)[y]).sum((0, 1)), np.eye(4)[y].sum((0, 1))
    recall = (hits / np.maximum(counts, 1)).mean()
    expected = {"loss": x.mean(), "dice": (2 * hits / (counts + x.sum((0, 1)))).mean(), "variance": x.var(0).mean()}
    found = held_out(oc.compile(outputs, optimizer="sgd"), x=x, y=y).evaluate()
    assert found == pytest.approx(expected | {"recall": recall, "integer": recall}, rel=1e-5)


def test_a_sum_that_routes_examples_stays_within_its_batch():
    x, slot = oc.input("x", "4|2") * oc.param("w", 1.0, input=(), output=()), oc.input("slot", "4|4")
    experts = oc.exp(oc.einsum("b|s; b|d => |sd", slot, x))
    step = oc.compile(nn.mean(oc.einsum("|sd; b|s => b|d", experts, slot)), optimizer="sgd")
    x = np.random.default_rng(0).random((8, 2))
    assert held_out(step, x=x, slot=np.eye(4)[np.arange(8) % 4]).evaluate() == {"out": pytest.approx(np.exp(x).mean())}


def test_evaluation_of_a_weighted_mean_with_one_sequence_in_a_batch():
    x, mask = oc.input("x", "1|5") * oc.param("w", 1.0, input=(), output=()), oc.input("mask", "1|5")
    step = oc.compile(nn.mean(x * mask) / nn.mean(mask), optimizer="sgd")
    x, mask = np.random.default_rng(0).random((6, 5)), np.tri(6, 5, -1, bool)
    assert held_out(step, x=x, mask=mask).evaluate() == {"out": pytest.approx(x[mask].mean())}


def test_scores_with_a_batch_of_one_are_those_of_all_the_examples():
    x = oc.input("x", "1|3") * oc.param("w", 1.0, input=(), output=())
    lengths = oc.sqrt((x * x).sum(-1))
    outputs = {
        "loss": nn.mean(lengths),
        "rmse": oc.sqrt(nn.mean(x * x)),
        "worst": lengths.max(),
        "deviation": oc.sqrt(nn.mean((x - nn.mean(x)) ** 2)),
        "picked": oc.sqrt(oc.einsum("0|0 => |", x)),
    }
    x = np.random.default_rng(0).random((7, 3))
    lengths = np.linalg.norm(x, axis=1)
    expected = lengths.mean(), np.sqrt((x * x).mean()), lengths.max(), x.std(), np.sqrt(x[:, 0]).mean()
    found = held_out(oc.compile(outputs, optimizer="sgd"), x=x).evaluate()
    assert found == pytest.approx(dict(zip(outputs, expected, strict=True)), rel=1e-5)
