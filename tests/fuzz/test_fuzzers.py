"""A few seeds of each fuzzer, and proof that the guards catch what they are there for."""

import ctypes
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.check.isolation import Died, isolated
from ocannlc.formats.tensors.memory import address_of
from tests.fuzz import control, differential, parsers
from tests.fuzz.guards import GuardedGpuProgram, GuardedProgram
from tests.support import stages
from tests.support.gpu.dialects import scheduled_for


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        *(("programs", seed) for seed in (1, 2, 3, 8, 14, 15, 30)),
        *(("convolutions", seed) for seed in (0, 910019)),
        *(("attention", seed) for seed in (2, 930001)),
        ("networks", 5001),
    ],
)
def test_programs_stay_inside_their_buffers_and_are_right(family, seed):
    differential.check(differential.draw(family, seed))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_loops_and_branches_stay_inside_their_variables_and_are_right(seed):
    control.check(seed)


def test_a_gradient_that_is_wrong_in_the_reference_too_is_caught(monkeypatch):
    case = differential.Case("convolutions", 1, "cpu", "gradient", "source", "searched")
    mean = nn.mean
    monkeypatch.setattr(nn, "mean", lambda x: mean(x + (x - oc.detach(x)) / 1000))
    with pytest.raises(AssertionError, match=r"grad\."):
        differential.check(case)


@pytest.mark.parametrize(("name", "seeds"), [("specs", 120), ("text", 40), ("records", 30), ("fixtures", 200)])
def test_a_parser_accepts_or_refuses(name, seeds):
    assert set(map(getattr(parsers, name), range(seeds))) == {"accepted", "refused"}


def _read(address):
    import faulthandler
    import resource

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return ctypes.string_at(address, 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("at_end", [False, True])
def test_a_stray_access_is_caught(at_end):
    model = oc.param("w", output=16) @ oc.exp(oc.input("x", "16|16"))
    units, settings = stages(model, schedule_search="none", threads=1)
    guarded = GuardedProgram(units[-1], settings, at_end=at_end)
    made, inputs = guarded.program.unit, {"x": np.ones((16, 16), np.float32)}
    stored = next(kept for kept in made.program.plans[0].kept if kept.space == "arena")
    output = guarded(**inputs)["out"]
    for start in (
        address_of(guarded.program._arena) + stored.place.offset,
        address_of(made.weights) + made.program.placements[0].offset,
        output.ctypes.data,
    ):
        inside, outside = (start + 1023, start + 1024) if at_end else (start, start - 1)
        assert len(_read_apart(inside)) == 1
        with pytest.raises(Died, match="signal"):
            _read_apart(outside)
    guarded.program._arena[stored.place.offset + (-1 if at_end else 1024)] = 0
    with pytest.raises(AssertionError, match="a write beside a tensor"):
        guarded(**inputs)


def _read_apart(address):
    return isolated(partial(_read, address))


@pytest.mark.parametrize("backend", ["opencl", "cuda"])
def test_a_gpu_kernel_that_writes_past_its_output_is_caught(backend, monkeypatch):
    codegen = driver.codegen

    def sign(size):
        return oc.where(oc.input("x", str(size)) > 0, 1.0, -1.0)

    def lengthened(*arguments):
        """With the kernel of a tensor twice as long."""
        short, long = codegen(*arguments), codegen(*scheduled_for(backend, sign(32))[1:])
        return replace(short, program=replace(short.program, code=long.program.code, plans=long.program.plans))

    _, scheduled, settings = scheduled_for(backend, sign(16))
    monkeypatch.setattr(driver, "codegen", lengthened)
    with pytest.raises(AssertionError, match="a write beside a tensor"):
        GuardedGpuProgram(scheduled, settings, at_end=False)(x=np.ones(16, np.float32))
