"""Copies large arrays on several threads, because one core moves a fifth of what the bus to a GPU can."""

from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from threading import Thread

from ocannlc.formats.targets.host import usable_cores
from ocannlc.formats.tensors.weights import Array

_PART_BYTES = 2 << 20
# Waking the threads costs about as much as copying a few parts.
_FEWEST_PARTS = 4
_MOST_THREADS = 6


@cache
def _jobs() -> SimpleQueue[tuple[Array, Array, Future[None]]]:
    """The threads are daemons. An executor would refuse the calls that a server makes after its main thread ends."""
    jobs = SimpleQueue[tuple[Array, Array, Future[None]]]()

    def copy(to: Array, source: Array, done: Future[None]) -> None:
        try:
            to[...] = source
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def work() -> None:
        while True:
            copy(*jobs.get())

    for _ in range(min(usable_cores(), _MOST_THREADS)):
        Thread(target=work, name="ocannlc-copies", daemon=True).start()
    return jobs


def copy_in_parts(to: Array, source: Array) -> Iterator[int]:
    """Fills a contiguous array of the same type. If it is large, this yields the bytes so far as each part ends."""
    if to.nbytes < _FEWEST_PARTS * _PART_BYTES or not source.flags.c_contiguous:
        to[...] = source
        return
    to, source, step, parts = to.reshape(-1), source.reshape(-1), _PART_BYTES // to.itemsize, list[Future[None]]()
    try:
        for start in range(0, to.size, step):
            _jobs().put((to[start : start + step], source[start : start + step], done := Future[None]()))
            parts.append(done)
        for number, done in enumerate(parts, 1):
            done.result()
            yield min(number * _PART_BYTES, to.nbytes)
    finally:
        # After an interrupt, no thread may go on writing where the next call does.
        wait(parts)
