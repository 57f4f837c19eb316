"""Data sets, and the order in which their examples are drawn."""

import mmap
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.tensors import datasets
from ocannlc.train.batches import Examples, evaluate_on, shuffled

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
    monkeypatch.setattr(datasets, "READ_WHOLE", 0)
    arrays = {"other": np.ones(3), "x": np.arange(600.0).reshape(50, 3, 4), "y": np.arange(50)}
    SAVERS[kind]("data.npz", arrays)
    found = datasets.open_dataset("data.npz", ["x", "y"], CACHE)
    np.testing.assert_equal(found, {name: arrays[name] for name in "xy"})
    owner = found["x"]
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    assert isinstance(owner, mmap.mmap)
    with pytest.raises(oc.InputError, match=r"the input z is missing: data\.npz holds"):
        datasets.open_dataset("data.npz", ["z"], CACHE)


def test_a_large_file_that_is_cut_short_or_pickled_is_refused(monkeypatch):
    monkeypatch.setattr(datasets, "READ_WHOLE", 0)
    save_folder("cut", {"x": np.ones(100)})
    Path("cut/x.npy").write_bytes(Path("cut/x.npy").read_bytes()[:-1])
    np.savez("objects.npz", x=np.array([{}]))
    for path, message in (("cut", "is damaged"), ("objects.npz", "pickled objects")):
        with pytest.raises(oc.FormatError, match=message):
            datasets.open_dataset(path, ["x"], CACHE)


@pytest.mark.parametrize("count", [1, 7, 8, 21])
def test_evaluation_counts_each_example_once(count):
    scaled = oc.input("x", "8|") * oc.param("w", 2.0, input=(), output=()) + oc.input("shift", "")
    program = oc.compile({"loss": nn.mean(scaled), "each": scaled}, optimizer="sgd")
    np.savez("data.npz", x=(x := np.arange(1.0, count + 1) ** 2), shift=5)
    assert evaluate_on(program, Examples(program, "data.npz", CACHE)) == {"loss": pytest.approx(2 * x.mean() + 5)}


def test_evaluation_of_data_that_ends_with_an_ignored_example():
    x, counted = oc.input("x", "4|") * oc.param("w", 1.0, input=(), output=()), oc.input("counted", "4|")
    program = oc.compile(nn.mean(x * counted) / nn.mean(counted), optimizer="sgd")
    np.savez("data.npz", x=[2, 2, 2, 2, 2, 9], counted=[1, 1, 1, 1, 1, 0])
    assert evaluate_on(program, Examples(program, "data.npz", CACHE)) == {"out": pytest.approx(2)}
