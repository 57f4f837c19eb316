"""The processes of one job, as MPI joins them. A process that was started alone is a job of one, and loads no MPI."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from ocannlc.formats.errors import Error, UnsupportedError, require_extra
from ocannlc.formats.targets.host import usable_cores
from ocannlc.formats.tensors.weights import Array

T = TypeVar("T")

# As the launchers of MPICH and its relatives, and of Open MPI, tell a process.
_COUNT_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_PLACE_ON_HOST_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID", "PMI_RANK")
# Before MPI 4, a count is a 32-bit integer.
_MOST_BYTES = 1 << 30


class Ranks:
    """Every rank must call the methods that exchange something, and in the same order."""

    def __init__(self, mpi: Any = None) -> None:
        self._mpi, self._world = mpi, mpi and mpi.COMM_WORLD
        self.number: int = self._world.rank if mpi else 0
        self.count: int = self._world.size if mpi else 1
        self.leads = self.number == 0
        self.any_thread_may_call = bool(mpi and mpi.Query_thread() >= mpi.THREAD_SERIALIZED)
        self.on_host, self.cores = self._survey_host() if mpi else (1, usable_cores())
        # Whether every rank knows of an error, and so is on its way out.
        self.all_failed = False

    def gathered(self, value: T) -> list[T]:
        return list(self._world.allgather(value)) if self.count > 1 else [value]

    def add_up(self, cells: Array) -> None:
        """Replaces the cells with their sums over the ranks."""
        if self.count > 1:
            self._world.Allreduce(self._mpi.IN_PLACE, cells)

    def highest(self, value: int) -> int:
        if self.count == 1:
            return value
        self._world.Allreduce(self._mpi.IN_PLACE, cell := np.array([value], np.int64), self._mpi.MAX)
        return int(cell[0])

    def copy_from_leader(self, cells: Array) -> None:
        raw = cells.view(np.uint8)
        for start in range(0, len(raw) if self.count > 1 else 0, _MOST_BYTES):
            self._world.Bcast(raw[start : start + _MOST_BYTES])

    def _survey_host(self) -> tuple[int, int]:
        """The ranks on this host, and this one's cores. Those that may run on the same cores share them out."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        host = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        everyones = host.allgather(cores)
        host.Free()
        return len(everyones), share_of(cores, everyones, usable_cores())

    def fail(self, error: Error | None) -> None:
        """Raises, on every rank, the error of the first one that has any."""
        errors = self.gathered(error and (type(error), str(error)))
        number, (kind, message) = next((number, found) for number, found in enumerate(errors) if found)
        self.all_failed = True
        raise kind(f"rank {number}: {message}" if number else message)

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in the block, on any rank, is raised on all. The block itself must exchange nothing."""
        error = None
        try:
            yield
        except Error as caught:
            if self.count == 1:
                raise
            error = caught
        if self.highest(error is not None):
            self.fail(error)


def share_of(cores: set[int], everyones: list[set[int]], usable: int) -> int:
    """`usable` is below the number of cores where a container has a quota, which all its ranks draw on."""
    users = Counter(core for each in everyones for core in each)
    share = len(cores) // max(users[core] for core in cores)
    return max(min(share, usable // len(everyones)) if usable < len(cores) else share, 1)


def _from_launcher(names: tuple[str, ...], default: int) -> int:
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), default)


def _started_mpi(count: int) -> Any:
    require_extra("mpi", "training on several ranks")
    import mpi4py

    mpi4py.rc.thread_level = "serialized"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise UnsupportedError(f"mpi4py found no MPI library ({cause}); `pip install mpich` brings one") from None
    if MPI.COMM_WORLD.size != count:
        library = MPI.get_vendor()[0]
        raise UnsupportedError(f"{count} ranks were launched, and cannot find each other: use {library}'s own mpiexec")
    return MPI


@contextmanager
def joined() -> Iterator[Ranks]:
    """Only rank 0 lets out an error that all have. Any other failure ends the whole job, so that no rank waits."""
    # Slurm's tasks are ranks only if it has joined them.
    slurm = ("SLURM_STEP_NUM_TASKS",) if "PMIX_RANK" in os.environ else ()
    if (count := _from_launcher(_COUNT_VARIABLES + slurm, 1)) <= 1:
        yield Ranks()
        return
    try:
        ranks = Ranks(_started_mpi(count))
    except Error:
        # One rank on each host reports it. If the others failed first, their launcher might not wait for that.
        if _from_launcher(_PLACE_ON_HOST_VARIABLES, 0):
            raise SystemExit(0) from None
        raise
    try:
        yield ranks
    except BaseException as error:
        if not (isinstance(error, Error) and ranks.all_failed):
            from mpi4py.run import set_abort_status

            set_abort_status(_status_of(error))
        elif not ranks.leads:
            raise SystemExit(error.exit_status) from None
        raise


def _status_of(error: BaseException) -> int:
    if isinstance(error, Error):
        return error.exit_status
    return 130 if isinstance(error, KeyboardInterrupt) else 3 if isinstance(error, MemoryError) else 70
