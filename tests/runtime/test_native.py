import ctypes
import gc
import mmap
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from tests.programs import random_model
from tests.support import assert_close, both_ways

X = np.random.default_rng(0).integers(-4, 5, (200, 150)).astype(np.float32)
W = np.random.default_rng(1).integers(-4, 5, (70, 150)).astype(np.float32)


def dense(**keys):
    w = oc.param("w", W, input=150)
    return oc.compile({"y": w @ oc.input("x", "200|150"), "doubled": 2 * oc.einsum("i->o => |->o", w) + 1}, set=keys)


def test_results_outlive_later_calls():
    program = dense()
    first, second = program(x=X)["y"], program(x=-X)["y"]
    np.testing.assert_equal([first, second], [X @ W.T, -X @ W.T])
    assert (program.outputs["y"].rows, program.outputs["y"].shape) == ("200|->70", (200, 70))
    assert program.inputs["x"].dtype == np.float32


def test_weights_are_read_assigned_and_saved_in_their_logical_layout():
    program = dense()
    program(x=X)
    np.testing.assert_array_equal(program.weights["w"], W)
    program.weights["w"] = W[::-1]
    program.save("saved.ocir")
    for each in (program, oc.load("saved.ocir"), oc.load("saved.ocir", reference=True)):
        np.testing.assert_equal(each(x=X), {"y": X @ W[::-1].T, "doubled": 2 * W[::-1].sum(1) + 1})
    with pytest.raises(ValueError, match="read-only"):
        program.weights["w"][0, 0] = 1
    with pytest.raises(oc.InputError, match="must have"):
        program.weights["w"] = W.T


def test_what_setup_derives_from_a_weight_follows_it():
    program = oc.compile(oc.input("x", "9|5") * oc.exp(oc.param("w", 0.0)))
    for value in (0, 1):
        program.weights["w"] = np.full(5, value)
        assert_close(program(x=np.ones((9, 5)))["out"], np.full((9, 5), np.e**value))


def test_updates_see_the_old_state_and_wait_for_every_check():
    a, b = oc.param("a", np.arange(9.0).reshape(3, 3)), oc.param("b", np.ones((3, 3)))
    picked = oc.gather("ij; |-> => j", a, oc.input("i", "|", "i64"), along="i")
    model = oc.with_updates(picked, {a: b + oc.einsum("ij=>ji", a), b: oc.einsum("ij;jk=>ik", a, b)})
    for reference in (False, True):
        program, old_a, old_b = oc.compile(model, reference=reference), np.arange(9.0).reshape(3, 3), np.ones((3, 3))
        for _ in range(3):
            with pytest.raises(oc.InputError, match="out of range"):
                program(i=3)
            np.testing.assert_array_equal(program(i=1)["out"], old_a[1])
            old_a, old_b = old_b + old_a.T, old_a @ old_b
        np.testing.assert_equal(dict(program.weights), {"a": old_a, "b": old_b})


@pytest.mark.parametrize("threads", [1, 2, 13])
def test_any_number_of_threads_and_of_callers(threads):
    dense(threads=4).save("dense.ocir")
    program = oc.load("dense.ocir", set={"threads": threads})
    with ThreadPoolExecutor(3) as callers:
        for scale, got in enumerate(callers.map(lambda scale: program(x=X * scale)["y"], range(200))):
            np.testing.assert_array_equal(got, X @ W.T * scale)


def test_workers_end_with_their_program():
    gc.collect()
    before, program = threading.active_count(), dense(threads=3)
    program(x=X)
    assert threading.active_count() == before + 2
    del program
    assert threading.active_count() == before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_has_its_own_program():
    program = dense(threads=2)
    program(x=X)

    def child():
        program.weights["w"] = -W
        np.testing.assert_array_equal(program(x=X)["y"], X @ -W.T)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0
    np.testing.assert_array_equal(program(x=X)["y"], X @ W.T)


def beside_a_guard_page(array, at_end):
    """A copy that ends, or starts, where any access faults."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    block = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
        )
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = np.ndarray(array.shape, array.dtype, block, start)
    copy[...] = array
    return copy


@pytest.mark.parametrize("seed", range(400, 420))
def test_nothing_is_read_outside_an_input(seed):
    model, inputs = random_model(seed, steps=3)
    _, wanted = both_ways(model, inputs)
    for at_end in (False, True):
        got = oc.compile(model)(**{name: beside_a_guard_page(array, at_end) for name, array in inputs.items()})
        for name in wanted:
            assert_close(got[name], wanted[name])


def test_a_damaged_cache_is_compiled_again():
    dense(**{"cache.dir": "cache"})
    entries = {path: path.read_bytes() for path in Path("cache/kernels").iterdir()}
    for path, data in entries.items():
        path.write_bytes(data[:-40])
    np.testing.assert_array_equal(dense(**{"cache.dir": "cache"})(x=X)["y"], X @ W.T)
    assert {path: path.read_bytes() for path in entries} == entries
