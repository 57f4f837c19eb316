"""A very short call may leave the workers out, if timing says that it is quicker so."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.runtime import pacing


def shares_alone(seconds, calls=5 * pacing.PAUSE):
    """For each fifth of the calls, the share that runs alone. `seconds` takes a call's number and its way."""
    pace, ways = pacing.Pace(), []
    for call in range(calls):
        ways.append(pace.is_alone)
        if pace.pause:
            pace.pause -= 1
        else:
            pace.record(seconds(call, pace.is_alone))
    return np.reshape(ways, (5, -1)).mean(axis=1)


@pytest.mark.parametrize(
    ("shared", "alone", "least", "most"),
    [(40e-6, 25e-6, 0.94, 1), (20e-6, 25e-6, 0.01, 0.02), (50e-6, 3e-3, 0, 0.001), (1e-3, 1e-4, 0, 0)],
)
def test_the_quicker_way_takes_nearly_all_short_calls(shared, alone, least, most):
    assert least <= shares_alone(lambda call, is_alone: alone if is_alone else shared).mean() <= most


def test_it_goes_back_to_the_threads_when_they_come_nearer():
    shares = shares_alone(lambda call, is_alone: 25e-6 if is_alone else 40e-6 if call < 2 * pacing.PAUSE else 20e-6)
    assert shares[1] > 0.95
    assert shares[-1] < 0.05


@pytest.mark.parametrize("threads", [2, 11])
def test_a_step_gives_the_same_bits_whichever_way_each_call_takes(threads, monkeypatch):
    def losses():
        hidden = oc.relu(nn.linear(oc.input("x", "256|96"), "layer", 96))
        loss = oc.einsum("b|c => 0", hidden * hidden)
        program = oc.compile(loss, optimizer="sgd", set={"threads": threads, "train.lr": 1e-6})
        x = np.random.default_rng(0).standard_normal((256, 96), "f4")
        return [program(x=x)["out"].item() for _ in range(pacing.FIRST_PAUSE + 200)]

    def always_switch(pace, seconds):
        pace.is_alone = not pace.is_alone
        switches.append(pace.is_alone)

    switches = []
    monkeypatch.setattr(pacing.Pace, "record", lambda pace, seconds: None)
    shared = losses()
    monkeypatch.setattr(pacing.Pace, "record", always_switch)
    assert losses() == shared
    assert len(switches) == 200
