"""Scouts spare the search work, and change nothing else, whatever becomes of them."""

import os
import signal
from multiprocessing import active_children
from multiprocessing.connection import Connection

import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.codec.binary import packed
from ocannlc.passes.schedule.search import scouts
from ocannlc.passes.schedule.search.forms import FormSearch
from ocannlc.passes.schedule.search.planning import Planner
from tests.support import stages

# A worker of pytest's has a thread of its own, which holds no lock that a scout needs.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


@pytest.fixture
def search(monkeypatch, capfd):
    """Gives the schedule with its counts and its explanation, and how many rankings this process worked out."""
    x = oc.input("x", "40|24")
    for layer in range(7):
        x = nn.softmax(nn.linear(x, f"layer{layer}", 24 + 8 * layer))
    (*_, affine, _), settings = stages(x, threads=2)
    ranked, problems = FormSearch._ranked, []
    monkeypatch.setattr(FormSearch, "_ranked", lambda *arguments: problems.append(1) or ranked(*arguments))
    monkeypatch.setattr(scouts, "_LEAST_SHARE", 1)
    # The search waits for every report, so that no test depends on a race.
    monkeypatch.setattr(Connection, "poll", lambda inbox: True)

    def on_cores(cores):
        monkeypatch.setattr(scouts, "cores_to_fork_for", lambda: cores)
        problems.clear()
        program = driver.schedule(affine, settings, driver.ScheduleOptions(explain=True)).program
        return (packed(program), capfd.readouterr()), len(problems)

    yield on_cores
    assert not active_children()


@pytest.mark.parametrize("cores", [2, 4])
def test_scouts_take_work_and_change_no_byte(search, cores):
    (alone, work), (helped, left) = search(1), search(cores)
    assert helped == alone and left < 0.7 * work


def die_within_a_report(search, part, reports, outbox):
    os.write(outbox.fileno(), b"\0\0\1\0half")
    os.kill(os.getpid(), signal.SIGKILL)


def refuse_to_fork():
    raise BlockingIOError("Resource temporarily unavailable")


@pytest.mark.parametrize("mishap", [(scouts, "_scout", die_within_a_report), (os, "fork", refuse_to_fork)])
def test_the_search_does_what_scouts_leave(search, monkeypatch, mishap):
    alone = search(1)
    monkeypatch.setattr(*mishap)
    assert search(3) == alone


def test_an_interrupted_search_leaves_no_scout(search, monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(
        Planner, "searched", lambda _: signal.raise_signal(signal.SIGINT) if os.getpid() == parent else signal.pause()
    )
    with pytest.raises(KeyboardInterrupt):
        search(3)
