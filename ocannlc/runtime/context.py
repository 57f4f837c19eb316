"""Loads an object's code into this process, and keeps the frame and the threads that run it."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int64, c_uint, c_void_p
from functools import partial
from typing import Any

from llvmlite import binding as llvm

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.objects import WORDS_PER_LINE, Frame, Object, Seat, Team
from ocannlc.formats.targets.host import WORKER_NAME, require_runnable
from ocannlc.formats.tensors.memory import address_of, allocate

Step = Callable[[int, int, int], int]

# Python's own locks serve as the pool's semaphores: they need no GIL, and exist on every system.
_python = ctypes.PyDLL(None) if sys.platform != "win32" else ctypes.pythonapi
_python.PyThread_allocate_lock.restype = c_void_p


def _function_address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def _yield_address() -> int:
    if sys.platform == "win32":
        return _function_address(ctypes.windll.kernel32.SwitchToThread)
    return _function_address(_python.sched_yield)


def _link(code: Sequence[bytes], symbols: Sequence[str]) -> Any:
    """Links object files into this process. The result maps each symbol to its address, and owns the code.

    Code reaches its constants by 32-bit offsets. JITLink gives each file one block of memory, so they always reach,
    whereas LLVM's older linker maps each section by itself, and aborts if two land over 2 GB apart.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    library = llvm.JITLibraryBuilder().add_current_process()
    for object_file in code:
        library.add_object_img(object_file)
    for symbol in symbols:
        library.export_symbol(symbol)
    try:
        return library.link(llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32"), "program")
    except RuntimeError as error:
        raise UnsupportedError(f"the object's code cannot be loaded: {error}") from None


class _Semaphore:
    """What a worker sleeps on. It starts out taken."""

    def __init__(self) -> None:
        self.address = c_void_p(_python.PyThread_allocate_lock())
        _python.PyThread_acquire_lock(self.address, 1)
        # A daemon thread may still be in a call when Python exits.
        weakref.finalize(self, _python.PyThread_free_lock, self.address).atexit = False


class OpenMp:
    """The threads of an OpenMP runtime that the process already has. Two pools would spin against each other."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._parallel = CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)(("GOMP_parallel", library))
        self._thread_number = _function_address(library.omp_get_thread_num)

    def step(self, member: int, step: int, threads: int, frame: int, first: int, last: int) -> int:
        """`member` and `step` are the addresses of the object's functions."""
        team = (c_int64 * len(Team))()
        team[Team.FRAME], team[Team.STEP], team[Team.FIRST], team[Team.LAST] = frame, step, first, last
        team[Team.THREAD_NUMBER] = self._thread_number
        self._parallel(member, team, threads, 0)
        return int(team[Team.STATUS])


class Context:
    """The code, the frame and the semaphores live as long as it does, and every worker holds on to it."""

    def __init__(self, program: Object, threads: int, open_mp: OpenMp | None = None) -> None:
        """With `open_mp`, it starts no workers. Stored objects may be too old for that."""
        require_runnable(program.cpu)
        if program.system != sys.platform:
            raise UnsupportedError(f"the code is for {program.system}, and this machine runs {sys.platform}")
        steps = [f"step_{n}" for n in range(len(program.plans))]
        self._library = _link(program.code, [*steps, "work", "dismiss", *(["in_team"] if open_mp else [])])
        self.steps: list[Step] = [self._function(step, c_int64, 2) for step in steps]
        if open_mp and threads > 1:
            self.steps = [partial(open_mp.step, self._library["in_team"], self._library[s], threads) for s in steps]
        self._own_workers = 0 if open_mp else threads - 1
        self._work, self._dismiss = self._function("work", None, 1), self._function("dismiss", None, 1)

        self.threads = threads
        block = allocate(8 * (Frame.SEATS + threads * WORDS_PER_LINE), "the frame")
        self.words, self.frame = block.cast("Q"), address_of(block)
        self.words[Frame.THREADS] = threads
        self.words[Frame.WAIT] = _function_address(_python.PyThread_acquire_lock)
        self.words[Frame.WAKE] = _function_address(_python.PyThread_release_lock)
        self.words[Frame.YIELD] = _yield_address()
        self._semaphores: list[_Semaphore] = []
        self._workers: list[threading.Thread] = []

    def _function(self, name: str, result: Any, numbers: int) -> Any:
        return CFUNCTYPE(result, c_void_p, *[c_int64] * numbers)(self._library[name])

    def _serve(self, seat: int) -> None:
        self._work(self.frame, seat)

    def start(self) -> None:
        """Starts new workers, which inherit this thread's float mode. After a fork, the old ones are gone."""
        self.stop()
        for word in range(Frame.STOP, len(self.words)):
            self.words[word] = 0
        self._semaphores = [_Semaphore() for _ in range(self._own_workers)]
        for seat, semaphore in enumerate(self._semaphores, 1):
            self.words[Frame.SEATS + seat * WORDS_PER_LINE + Seat.LOCK] = semaphore.address.value or 0
            self._workers.append(threading.Thread(target=self._serve, args=(seat,), name=WORKER_NAME, daemon=True))
            try:
                self._workers[-1].start()
            except RuntimeError:
                self.stop()
                problem = f"this process may start only {seat} of {self.threads} threads; set threads lower"
                raise UnsupportedError(problem) from None

    def stop(self) -> None:
        """Ends the workers. A call can still be made, and its own thread then runs every task."""
        self.words[Frame.IN_CALL] = 0
        workers, self._workers = self._workers, []
        for seat, worker in enumerate(workers, 1):
            if worker.is_alive():
                self._dismiss(self.frame, seat)
        for worker in workers:
            # The garbage collector may call this on any thread.
            if worker.is_alive() and worker is not threading.current_thread():
                worker.join()
