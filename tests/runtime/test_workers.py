"""A program's threads, where the system takes them away."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtime.test_native import W, X, dense


def test_a_call_does_not_wait_for_workers_that_get_no_core(monkeypatch):
    program, given_a_core, run = dense(threads=3), threading.Event(), threading.Thread.run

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
