"""A program's threads, where the system takes them away."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ocannlc as oc
from tests.runtime.test_native import W, X, dense


@pytest.mark.parametrize("threads", [8, 9, 64, 65, 130])
def test_every_task_runs_once_however_the_threads_are_grouped(threads):
    """Each kernel adds one to its cells in place. Some have fewer tasks than there are threads, and some more."""
    counters = [oc.param(f"n{rows}", np.zeros((rows, 16384))) for rows in (3, 20, 200)]
    model = oc.with_updates(oc.input("x", "1") + 1, {each: each + 1 for each in counters})
    oc.compile(model, set={"threads": 64}).save("counting.ocir")
    program = oc.load("counting.ocir", set={"threads": threads})
    for _ in range(20):
        program(x=[0])
    assert {float(count) for cells in program.weights.values() for count in (cells.min(), cells.max())} == {20}


@pytest.mark.parametrize("threads", [3, 70])
def test_a_call_does_not_wait_for_workers_that_get_no_core(monkeypatch, threads):
    program, given_a_core, run = dense(threads=threads), threading.Event(), threading.Thread.run

    def starved(thread):
        if thread.name == "ocannlc":
            given_a_core.wait()
        run(thread)

    monkeypatch.setattr(threading.Thread, "run", starved)
    with ThreadPoolExecutor(1) as caller:
        try:
            np.testing.assert_array_equal(caller.submit(program, x=X).result(30)["y"], X @ W.T)
            assert [thread.name for thread in threading.enumerate()].count("ocannlc") >= 2
        finally:
            given_a_core.set()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_starts_workers_of_its_own():
    program = dense(threads=3)
    program(x=X)

    def child():
        program(x=X)
        assert threading.active_count() == 3

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0
