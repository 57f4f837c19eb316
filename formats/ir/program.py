"""What every stage after `shapes` says about a program's inputs, outputs and weights."""

from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum
from math import prod
from typing import Protocol, TypeVar

from ocannlc.formats.errors import FormatError, InputError, UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.data import Data
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.symbolic import Count, is_free, surely
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.words import Grouping, terms_per_word

MAX_RANK = 24
MAX_CELLS = 1 << 40

Shape = tuple[Count, ...]

TRAINING_PREFIX = "train."
"""Starts the names of what only training needs: the optimizer's state, counters, and a step's own outputs."""
STEP, TOTAL_STEPS, RATE, GRADIENT_NORM = (TRAINING_PREFIX + name for name in ("step", "total_steps", "lr", "grad_norm"))
LOSS_SCALE, GRADIENT_SUMS = TRAINING_PREFIX + "loss_scale", TRAINING_PREFIX + "sum."
CALLS, GRADIENTS, RANK = TRAINING_PREFIX + "calls", TRAINING_PREFIX + "gradient.", TRAINING_PREFIX + "rank"
LOSS_WEIGHT = TRAINING_PREFIX + "loss_weight"
"""In a step of several calls or ranks whose loss is a weighted mean, the output that tells how much a call counts."""


class Role(StrEnum):
    """What an entry is for."""

    # What a user calls: one for each variant.
    CALL = "call"
    # Gives a training step's outputs on held-out data, and changes nothing.
    EVALUATION = "evaluation"
    # In a step for several ranks, it takes no inputs, and updates from the gradients that the calls have left.
    UPDATE = "update"
    # From `lower` on, a straight run of an entry that has control. Only that entry's statements call it.
    BLOCK = "block"


@frozen
class Port:
    """An input or an output. An output's tensor has the same cells, perhaps in another shape."""

    name: str
    tensor: Ref
    dtype: DType
    shape: Shape
    rows: str


@frozen
class Weight:
    """A tensor that is stored with the program. One with no name is a constant.

    An object holds the values, so there `data` is None, or the random start that the weight was compiled with.

    `storage` is the type that the model asks `lower` to keep it in. Once a pass has changed its type, `given_as` is
    that of `data`. With a `scale`, a scalar f32 among the weights, its values are its cells times that. With a
    `grouping` too, its cells are words of codes, and `scale` has a bf16 for each group. One that is `kept` stays even
    if nothing reads it.
    """

    name: str | None
    tensor: Ref
    dtype: DType
    shape: Shape
    rows: str
    data: Data | None
    trainable: bool
    storage: DType | None = None
    given_as: DType | None = None
    scale: Ref | None = None
    grouping: Grouping | None = None
    kept: bool = False

    @property
    def values_shape(self) -> Shape:
        """The shape of its values, which with a grouping is not that of its cells."""
        if not (grouping := self.grouping):
            return self.shape
        terms = terms_per_word(grouping.part)
        return tuple(size * terms if axis == grouping.axis else size for axis, size in enumerate(self.shape))

    def retyped(self, dtype: DType) -> "Weight":
        return replace(self, dtype=dtype, given_as=self.given_as or self.dtype)


@frozen
class Update:
    """State: once a call has succeeded, the weight holds the tensor. The call itself reads the old value."""

    weight: Ref
    tensor: Ref


@frozen
class Requirement:
    """What an entry's free sizes must satisfy: `left <= right`, or for an equation `left == right`."""

    left: Count
    right: Count
    is_equation: bool
    # The part of the model that needs it.
    origin: str


class AnyEntry(Protocol):
    """An entry point of any stage."""

    @property
    def name(self) -> str: ...
    @property
    def role(self) -> Role: ...
    @property
    def inputs(self) -> tuple[Port, ...]: ...
    @property
    def outputs(self) -> tuple[Port, ...]: ...
    @property
    def updates(self) -> tuple[Update, ...]: ...
    @property
    def requirements(self) -> tuple[Requirement, ...]: ...
    @property
    def has_control(self) -> bool: ...


E = TypeVar("E", bound=AnyEntry)


def without_blocks(entries: Iterable[E]) -> list[E]:
    """The entries that can be called. They come first, so they keep their numbers."""
    return [entry for entry in entries if entry.role is not Role.BLOCK]


def is_replica(entries: Iterable[AnyEntry]) -> bool:
    """Whether it is a step for several ranks, so that no one entry is a whole step."""
    return any(entry.role is Role.UPDATE for entry in entries)


def is_training_state(name: str) -> bool:
    """Whether an array is what only training keeps, ours or PyTorch's. A program with no such weight passes over it."""
    return name.startswith(TRAINING_PREFIX) or name.rpartition(".")[2] == "num_batches_tracked"


def is_per_rank(name: str) -> bool:
    """State that each rank has for itself, and that no later step needs."""
    return name == RANK or name.startswith(GRADIENTS)


@frozen
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def cells(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.cells * self.dtype.size

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape)) or '()'}]"


Types = dict[Ref, TensorType]


def signature(entry: AnyEntry) -> str:
    return ", ".join(f"{port.name}: {TensorType(port.dtype, port.shape)}" for port in entry.inputs) or "no inputs"


def fault(message: str, value: int) -> InputError:
    """The error of a failed check. The first `{}` of its message stands for the offending value."""
    return InputError(message.replace("{}", str(value), 1))


def declare(types: Types, name: Ref, dtype: DType, shape: Shape) -> None:
    if name in types:
        raise FormatError(f"{name} is defined twice")
    if any(surely(size, -1) for size in shape):
        raise FormatError(f"{name} has a negative size")
    if len(shape) > MAX_RANK or prod(size or 1 for size in shape if not is_free(size)) > MAX_CELLS:
        raise UnsupportedError(f"{name} has the shape {list(shape)}; the limits are {MAX_RANK} axes and 2^40 cells")
    types[name] = TensorType(dtype, shape)


def leaf_types(weights: Iterable[Weight], inputs: Iterable[Port]) -> Types:
    types: Types = {}
    leaves: list[Weight | Port] = [*weights, *inputs]
    for leaf in leaves:
        declare(types, leaf.tensor, leaf.dtype, leaf.shape)
    return types
