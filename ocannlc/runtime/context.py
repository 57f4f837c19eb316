"""Loads an object's code into this process, and keeps the frame and the threads that run it."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int64, c_void_p
from typing import Any

from llvmlite import binding as llvm

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.objects import WORDS_PER_LINE, Frame, Object, Seat
from ocannlc.formats.targets.host import require_runnable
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


class Context:
    def __init__(self, program: Object, threads: int) -> None:
        require_runnable(program.cpu)
        if program.system != sys.platform:
            raise UnsupportedError(f"the code is for {program.system}, and this machine runs {sys.platform}")
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        for code in program.code:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.steps: list[Step] = [self._function(f"step_{n}", c_int64, 2) for n in range(len(program.plans))]
        self._work, self._dismiss = self._function("work", None, 1), self._function("dismiss", None, 1)

        self.threads = threads
        block = allocate(8 * (Frame.SEATS + threads * WORDS_PER_LINE), "the frame")
        self.words, self.frame = block.cast("Q"), address_of(block)
        self.words[Frame.THREADS] = threads
        self.words[Frame.WAIT] = _function_address(_python.PyThread_acquire_lock)
        self.words[Frame.WAKE] = _function_address(_python.PyThread_release_lock)
        self.words[Frame.YIELD] = _yield_address()
        self._workers: list[tuple[threading.Thread, c_void_p]] = []
        self.process = 0

    def _function(self, name: str, result: Any, numbers: int) -> Any:
        return CFUNCTYPE(result, c_void_p, *[c_int64] * numbers)(self._engine.get_function_address(name))

    def start(self) -> None:
        """Start the workers of this process. After a fork, the frame still describes the parent's."""
        self.process, self._workers = os.getpid(), []
        for word in range(Frame.STOP, len(self.words)):
            self.words[word] = 0
        for number in range(1, self.threads):
            lock = c_void_p(_python.PyThread_allocate_lock())
            _python.PyThread_acquire_lock(lock, 1)
            self.words[Frame.SEATS + number * WORDS_PER_LINE + Seat.LOCK] = lock.value or 0
            worker = threading.Thread(target=self._work, args=(self.frame, number), name="ocannlc", daemon=True)
            try:
                worker.start()
            except RuntimeError:
                _python.PyThread_free_lock(lock)
                self.close()
                problem = f"this process may start only {number} of {self.threads} threads; set threads lower"
                raise UnsupportedError(problem) from None
            self._workers.append((worker, lock))

    def close(self) -> None:
        """The workers must have left the code before it is freed."""
        if self.process == os.getpid():
            self.words[Frame.IN_CALL] = 0
            for number in range(1, len(self._workers) + 1):
                self._dismiss(self.frame, number)
            for worker, lock in self._workers:
                worker.join()
                _python.PyThread_free_lock(lock)
        self.process, self._workers = 0, []
