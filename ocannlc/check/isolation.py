"""Runs a function in a process of its own, where no crash, exit or imported module can reach the caller."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

R = TypeVar("R")

# Forking saves a start of Python, but only Linux's libraries can be trusted with it.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class Died(Exception):
    """The process ended with no answer."""


def _end_with(parent: Any) -> None:
    """A caller that is killed, as at a CI job's timeout, cannot end this process."""
    parent.join()
    os._exit(1)


def _answer(work: Callable[[], object], pipe: Any) -> None:
    # The caller takes Ctrl-C, and ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    pipe.send(work())


def isolated(work: Callable[[], R]) -> R:
    context: Any = multiprocessing.get_context(START_METHOD)
    ours, theirs = context.Pipe(duplex=False)
    (process := context.Process(target=_answer, args=(work, theirs))).start()
    theirs.close()
    try:
        with ours, suppress(EOFError):
            answer: R = ours.recv()
            return answer
        process.join()
    finally:
        process.kill()
        process.join()
    if process.exitcode < 0:
        raise Died(f"its process was ended by a signal: {signal.strsignal(-process.exitcode)}")
    raise Died(f"its process exited with status {process.exitcode} before anything was compared")
