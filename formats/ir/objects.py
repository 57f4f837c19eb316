"""The object stage: machine code, what it computes, and how to call it.

The code exports `step_N(frame, first, last)` for entry N. It runs that range of the entry's kernels
and returns 0, or one more than the number of the check that failed. `work(frame, thread)` is a
worker's whole life. A frame is an array of 64-bit words, laid out by `Frame`.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Literal

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Launch
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.indexing.symbolic import Count, is_plural, typical
from ocannlc.formats.ir.program import AnyEntry, Shape, without_blocks
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import KernelInfo, Search, Target
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.formats.ir.verifiers.verifying import require
from ocannlc.formats.targets.machine import Cpu

WORDS_PER_LINE = 16
"""Words that different threads write lie this far apart: two cache lines, which are fetched in pairs."""


class Frame(IntEnum):
    """The words of a frame."""

    WEIGHTS = 0
    CONSTANTS = 1
    ARENA = 2
    SCRATCH = 3
    SCRATCH_STRIDE = 4
    # The address of an array of addresses: the inputs, then the outputs.
    PORTS = 5
    THREADS = 6
    # The host's functions: wait(lock, 1) and wake(lock) on a binary semaphore, and yield().
    WAIT = 7
    WAKE = 8
    YIELD = 9
    STOP = 10
    # Null, or a table with a line for each boundary between a kernel's nests, and within that for each thread.
    # Every task adds the cycle counter's reading at that boundary to the line's first word.
    NEST_TICKS = 11
    # The address of an array with the value of each free size, in the order of their names.
    SIZES = 12
    # The code's own table of what it works out from those, such as offsets in the arena.
    DERIVED = 13
    # For an entry with control: its table of variables, and the host's function grow(frame). See `Variable`.
    VARIABLES = 14
    GROW = 15
    TASK_FUNCTION = WORDS_PER_LINE
    TASK_COUNT = WORDS_PER_LINE + 1
    IN_CALL = 2 * WORDS_PER_LINE
    # One line for each thread follows, laid out by `Seat`.
    SEATS = 3 * WORDS_PER_LINE


class Team(IntEnum):
    """The words that tell a team of OpenMP threads which call to make: step(frame, first, last), for its status."""

    FRAME = 0
    STEP = 1
    FIRST = 2
    LAST = 3
    STATUS = 4
    # The host's function omp_get_thread_num().
    THREAD_NUMBER = 5
    FINISHED = 6


class Variable(IntEnum):
    """The words of one variable in their table. The host zeroes it at first, keeps it between calls, and frees MEMORY.

    Variable 0 is a request to `grow`: give the variable number ADDRESS a CAPACITY of at least so many bytes, aligned
    for vectors, and keep its first BYTES. The number 0 only asks whether to go on. It answers 1, or 0 to fail the call.

    The entry's arena starts with a failed check's value, and then the extents of each output that has a decided size.
    The host gives such an output no memory, and finds its address among the ports after the call.
    """

    ADDRESS = 0
    BYTES = 1
    MEMORY = 2
    CAPACITY = 3


WORKING = 1
"""The variable that holds a block's arena and its threads' scratch."""
NOT_GRANTED = 1
"""The status of a call that `grow` has failed."""


class Seat(IntEnum):
    # The thread's unclaimed tasks: the first in the low half, and the end in the high half.
    TASKS = 0
    ASLEEP = 1
    LOCK = 2
    # Threads form groups, and those form groups in turn. A group's words are in the seat of its first thread.
    # The level of a group whose tasks are yet to be dealt among its members, or 0.
    UNDEALT = 3
    # How many of a group's tasks are unfinished. The word of each higher level follows.
    UNFINISHED = 4


@frozen
class Placement:
    offset: Count
    layout: Layout


@frozen
class Kept:
    """A stage that can be read just after its kernel has run, which is any that is whole and not in scratch.

    In the spaces `output` and `weight`, `target` is the output's name or the weight's tensor. An entry with control
    keeps the variables of its outermost statements, as bytes, with their numbers for offsets. The arena of an outermost
    block is in the space `working`.
    """

    name: Ref
    kernel: int
    dtype: DType
    shape: Shape
    space: Literal["arena", "constant", "output", "weight", "variable", "working"]
    place: Placement
    target: str = ""


@frozen
class Plan:
    """What an entry needs. Each check is an offset in the arena and a message."""

    kernels: tuple[KernelInfo, ...]
    arena_bytes: Count
    scratch_bytes: Count
    constant_bytes: int
    checks: tuple[tuple[Count, str], ...]
    # In running order.
    kept: tuple[Kept, ...] = ()
    # On a GPU, one for each kernel.
    launches: tuple[Launch, ...] = ()
    # The length of its table of variables, if it has control.
    variables: int = 0
    # Each variable needs the largest of its sizes, as far as those are known before a call. `WORKING` needs the largest
    # of `block_scratch` for each thread too. A host need not know these, because the code asks for all its memory.
    variable_bytes: tuple[tuple[Count, ...], ...] = ()
    block_scratch: tuple[Count, ...] = ()
    # What its variables and its largest block need at typical sizes.
    usual_bytes: int = 0
    # The word of its arena in which each size is, during a call.
    size_words: tuple[tuple[str, int], ...] = ()

    def transient_bytes(self, threads: int) -> int:
        """The arena, and the scratch of each thread that has work. A GPU's scratch is its shared memory."""
        busy = threads if any(is_plural(kernel.tasks) for kernel in self.kernels) else 1
        if self.variables:
            return self.usual_bytes
        return self.arena_bytes if self.launches else self.arena_bytes + busy * self.scratch_bytes


@frozen
class Object:
    """`plans` has one item for each of the source's entries but blocks, and `placements` for each of its weights."""

    # Affine only if the object was made from text that had no shaped source.
    source: Shaped | Affine
    plans: tuple[Plan, ...]
    placements: tuple[Placement, ...]
    weight_bytes: int
    # For a CPU, relocatable object files that refer to each other's symbols.
    # For a GPU, one source file in its language, which is compiled for the device when it is loaded.
    code: tuple[bytes, ...]
    # `sys.platform` of the machine that made them.
    system: str
    target: Target
    threads: int
    search: Search
    # As `Scheduled.compute`.
    compute: str = "f32"

    @property
    def cpu(self) -> Cpu:
        """The target, for code that can only serve a CPU."""
        if not isinstance(self.target, Cpu):
            raise UnsupportedError(f"this needs a CPU object, and was given one for {self.target.backend}")
        return self.target


def _lies_within(place: Placement, dtype: DType, shape: Shape, space_bytes: int) -> bool:
    if not place.layout.fits(shape):
        return False
    return 0 <= typical(place.offset) <= typical(space_bytes - place.layout.cells(shape) * dtype.size)


def _verify_kept(plan: Plan, entry: AnyEntry) -> None:
    spaces = {"arena": plan.arena_bytes, "constant": plan.constant_bytes}
    targets = {("output", port.name) for port in entry.outputs} | {("weight", u.weight) for u in entry.updates}
    require(all(0 <= 8 * word < typical(plan.arena_bytes) for _, word in plan.size_words), "a size lies outside")
    for kept in plan.kept:
        if kept.space in spaces:
            placed = _lies_within(kept.place, kept.dtype, kept.shape, spaces[kept.space])
        elif kept.space == "working":
            placed = plan.variables > WORKING and kept.place.layout.fits(kept.shape)
        elif kept.space == "variable":
            placed = 0 < typical(kept.place.offset) < plan.variables
        else:
            placed = (kept.space, kept.target) in targets
        require(placed and 0 <= kept.kernel < len(plan.kernels), f"{kept.name} is kept in a place that does not exist")


def verify(program: Object) -> None:
    """Its source must have been verified."""
    entries: Sequence[AnyEntry] = program.source.entries
    require(len(program.plans) == len(without_blocks(entries)), "each entry needs a plan")
    require(all(len(p.variable_bytes) in (0, p.variables) for p in program.plans), "each variable needs its sizes")
    require(len(program.placements) == len(program.source.weights), "each weight needs a place")
    for weight, place in zip(program.source.weights, program.placements, strict=True):
        placed = not place.layout.is_padded and _lies_within(place, weight.dtype, weight.shape, program.weight_bytes)
        require(placed, f"the layout of {weight.tensor} does not fit its shape, or lies outside the object's weights")
    for number, plan in enumerate(program.plans):
        _verify_kept(plan, program.source.entries[number])
