"""Copies and pickles of programs."""

import copy
import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import ocannlc as oc

BACKENDS = {"native": {}, "reference": {"reference": True}, "opencl": {"set": {"backend": "opencl"}}}


def counter(backend):
    """After one call, and with a weight that was assigned."""
    if backend == "opencl":
        pytest.importorskip("pyopencl")
    calls = oc.param("calls", 0.0, output=(), trainable=False)
    model = oc.with_updates(oc.param("w", 1.0, output=3) * calls, {calls: calls + 1})
    program = oc.compile(model, **BACKENDS[backend])
    program()
    program.weights["w"] = [1, 2, 3]
    return program


def call(program):
    return program()["out"].tolist(), program


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_copy_has_its_own_state_and_outlives_the_original(backend):
    program = counter(backend)
    copies = [copy.copy(program), copy.deepcopy(program), pickle.loads(pickle.dumps(program))]
    program.weights["w"] = np.zeros(3)
    program()
    del program
    gc.collect()
    for each in copies:
        assert [call(each)[0], call(each)[0]] == [[1, 2, 3], [2, 4, 6]]


def test_calls_of_the_reference_evaluator_take_turns_too():
    state = oc.param("state", 0.0, output=1 << 17, trainable=False)
    program = oc.compile(oc.with_updates(state.max(), {state: state + 1}), reference=True)
    with ThreadPoolExecutor(4) as callers:
        assert sorted(callers.map(lambda _: program()["out"], range(40))) == list(range(40))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_programs_pass_to_worker_processes_and_back(method):
    programs = {backend: counter(backend) for backend in BACKENDS}
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        if method == "fork":
            with pytest.raises(oc.UnsupportedError, match="spawn"):
                pool.submit(call, programs.pop("opencl")).result()
        for program in programs.values():
            result, returned = pool.submit(call, program).result()
            assert [result, call(returned)[0], call(program)[0]] == [[1, 2, 3], [2, 4, 6], [1, 2, 3]]
