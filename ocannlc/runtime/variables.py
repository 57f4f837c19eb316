"""The memory of a program's variables, which its code asks for as it runs. `Variable` has the protocol."""

import ctypes
from collections.abc import Generator

import numpy as np

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.objects import WORKING, Variable
from ocannlc.formats.targets.host import memory_bytes
from ocannlc.formats.tensors.memory import address_of, allocate

_SMALL_PART, _PATIENCE = 4, 64
# Less than this is not worth a look after each call.
_WORTH_FREEING = 1 << 24


class _Blocks:
    """The blocks by their addresses, since variables swap them. `lasting` is the program's other memory."""

    def __init__(self, count: int, lasting: int) -> None:
        self.table, self.lasting = np.zeros((count, len(Variable)), np.uint64), lasting
        self.held: dict[int, memoryview] = {}
        self.bytes = 0
        self.error: BaseException | None = None

    def grow(self) -> None:
        number, kept, _, wanted = self.table[0].tolist()
        if not number:
            return
        room = (memory_bytes() or 1 << 48) - self.lasting - self.bytes
        old = self.held.get(int(self.table[number, Variable.MEMORY]), memoryview(b""))
        if wanted > room + (0 if kept else len(old)):
            needed = f"{wanted / 2**30:.1f} GiB more" if wanted < 1 << 63 else "over 2^63 bytes"
            raise InputError(
                f"the sizes that this call's data decides need {needed} of memory, and there is not so much"
            )
        # Untouched pages cost nothing. What is appended to doubles, so that copying it stays linear.
        block = allocate(max(min(wanted + (wanted if kept else wanted // 4), room), wanted), "the call")
        block[:kept] = old[:kept]
        self.held.pop(int(self.table[number, Variable.MEMORY]), None)
        self.held[address_of(block)] = block
        self.bytes += len(block) - len(old)
        self.table[number, Variable.MEMORY :] = address_of(block), len(block)

    def answers(self) -> Generator[int, object, None]:
        """A generator resumes within its `try`. A function would meet a pending Ctrl-C before it, and lose that."""
        granted = 0
        while True:
            try:
                while True:
                    yield granted
                    self.grow()
                    granted = 1
            except GeneratorExit:
                raise
            except BaseException as error:
                self.error, granted = error, 0


class Variables:
    def __init__(self, count: int, lasting: int) -> None:
        self._blocks, self._small_calls = _Blocks(count, lasting), 0
        next(answers := self._blocks.answers())
        self._grow = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(answers.send)
        self.table_address = int(self._blocks.table.ctypes.data)
        self.grow_address = ctypes.cast(self._grow, ctypes.c_void_p).value or 0

    def content(self, number: int) -> bytes:
        address, size = self._blocks.table[number, : Variable.MEMORY].tolist()
        return ctypes.string_at(address, size) if size else b""

    def working(self) -> memoryview:
        """The arena of the block that is running."""
        return self._blocks.held.get(int(self._blocks.table[WORKING, Variable.MEMORY]), memoryview(b""))

    def refusal(self) -> BaseException:
        """Why the last request was not granted. What the call had taken is given back."""
        error, self._blocks.error = self._blocks.error, None
        assert error
        self._free()
        return error

    def after_call(self) -> None:
        """Frees everything when many calls in a row have needed only a small part of it."""
        if (blocks := self._blocks).bytes > _WORTH_FREEING:
            is_small = _SMALL_PART * int(blocks.table[1:, Variable.BYTES].sum()) < blocks.bytes
            self._small_calls = self._small_calls + 1 if is_small else 0
            if self._small_calls > _PATIENCE:
                self._free()

    def _free(self) -> None:
        self._blocks.table[:] = self._blocks.bytes = self._small_calls = 0
        self._blocks.held.clear()
