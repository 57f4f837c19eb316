"""Control after `lower`: statements that run *blocks*, which are entries with no control of their own.

Tensors pass between blocks in *variables*. A variable holds row-major cells, and its memory grows as needed. It has no
shape: whoever reads it states one, and the call fails unless that has as many bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.symbolic import Count, Symbol, symbols_of
from ocannlc.formats.ir.program import Requirement
from ocannlc.formats.ir.refs import Ref


@frozen
class Run:
    """One call of a block, with a variable for each of its ports."""

    block: str
    inputs: tuple[Ref, ...]
    outputs: tuple[Ref, ...]


@frozen
class Bind:
    """Gives values to sizes. Each of `defines` takes that of the first size which has it, and the rest are checked.

    A value is a formula, or a variable that holds one i64. All are read before any size changes.
    """

    sizes: tuple[Count, ...]
    values: tuple[Count | Ref, ...]
    defines: tuple[str, ...]
    origin: str
    requirements: tuple[Requirement, ...] = ()


@frozen
class Copy:
    """With no source, the target becomes empty. With `take`, the source is not read again, so its memory may move."""

    target: Ref
    source: Ref | None = None
    take: bool = False


@frozen
class Append:
    target: Ref
    source: Ref


@frozen
class Row:
    """Until the trip ends, the target is the trip's row of the source, which has so many rows of so many bytes."""

    target: Ref
    source: Ref
    rows: Count
    bytes: Count
    origin: str
    reverse: bool = False


@frozen
class Sort:
    """For each line of `length` cells, the i64 positions of its `count` first ones, as `shaped.Sort` orders them."""

    target: Ref
    source: Ref
    dtype: DType
    lines: Count
    length: Count
    count: Count
    descending: bool = False


@frozen
class While:
    """The variable `trip` holds the number of trips so far. They go on up to `count`, while `condition` holds."""

    trip: Ref
    body: tuple[Statement, ...]
    count: Count | Ref | None = None
    condition: Ref | None = None


@frozen
class If:
    condition: Ref
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...]


Statement = Run | Bind | Copy | Append | Row | Sort | While | If


def nested_in(statement: Statement) -> tuple[Statement, ...]:
    if isinstance(statement, If):
        return *statement.then, *statement.otherwise
    return statement.body if isinstance(statement, While) else ()


def all_of(statements: Iterable[Statement]) -> Iterator[Statement]:
    """The statements, each before those within it."""
    for statement in statements:
        yield statement
        yield from all_of(nested_in(statement))


def written_by(statement: Statement) -> tuple[Ref, ...]:
    """The variables whose memory the statement itself may change or move."""
    match statement:
        case Run():
            return statement.outputs
        case Copy(target, Ref() as source, take=True):
            return target, source
        case Copy(target) | Append(target) | Row(target) | Sort(target) | While(target):
            return (target,)
    return ()


def definitions(bind: Bind) -> Iterator[tuple[Symbol, int]]:
    """Each size that is defined, with the position of its value."""
    pending = set(bind.defines)
    for number, size in enumerate(bind.sizes):
        for symbol in symbols_of(size):
            if symbol.name in pending:
                pending.remove(symbol.name)
                yield symbol, number


def range_fault(symbol: Symbol, origin: str) -> str:
    return f"{origin} gives the size {{}}, which must lie in the range {symbol.least}..{symbol.most}"


def size_fault(size: Count, origin: str) -> str:
    return f"{origin} gives the size {{}}, where the model needs {size}"


def requirement_fault(need: Requirement) -> str:
    relation = "equal" if need.is_equation else "be at most"
    return f"{need.origin} needs {need.left} to {relation} {need.right}, and the data makes them differ by {{}}"


def row_fault(origin: str) -> str:
    return f"{origin} takes more trips than the {{}} rows that it scans"
