"""What an entry's statements need in a call: how often each block runs, and how large each variable becomes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.control import statements as control
from ocannlc.formats.ir.control.statements import Statement, all_of, nested_in
from ocannlc.formats.ir.indexing.symbolic import Count, typical
from ocannlc.formats.ir.program import AnyEntry, TensorType
from ocannlc.formats.ir.refs import Ref

if TYPE_CHECKING:
    from ocannlc.formats.ir.scheduled import Entry, Scheduled

_USUAL_TRIPS = 16

Value = Callable[[Count], int]
"""Gives a size its value in some call."""


def usual_trips(loop: control.While) -> Count:
    """Its count or the rows that it scans, or a guess if only data says how many trips it makes."""
    if not (loop.condition or loop.count is None or isinstance(loop.count, Ref)):
        return loop.count
    return next((statement.rows for statement in loop.body if isinstance(statement, control.Row)), _USUAL_TRIPS)


def usual_runs(statements: Iterable[Statement]) -> Counter[str]:
    """How often each block runs at typical sizes, if both sides of every branch do."""
    runs: Counter[str] = Counter()
    for statement in statements:
        if isinstance(statement, control.Run):
            runs[statement.block] += 1
        times = typical(usual_trips(statement)) if isinstance(statement, control.While) else 1
        for block, inner in usual_runs(nested_in(statement)).items():
            runs[block] += max(times, 0) * inner
    return runs


def sorting_bytes(sort: control.Sort) -> Count:
    """Each thread's scratch. A cell has an item of a key and a position, and a spare one to move that to."""
    return sort.length * 2 * 2 * max(sort.dtype.size, 4)


def variable_bytes(
    statements: Sequence[Statement], entry: AnyEntry, entries: Iterable[AnyEntry]
) -> dict[Ref, list[Count]]:
    """For each variable with memory of its own, sizes of which it needs the largest. Decided ones may need more."""
    blocks = {block.name: block for block in entries}
    sizes = {port.tensor: [TensorType(port.dtype, port.shape).bytes] for port in entry.inputs}
    borrowed = set(sizes)

    def hold(variable: Ref, more: Iterable[Count]) -> None:
        sizes[variable] = list(dict.fromkeys([*sizes.get(variable, ()), *more]))

    def visit(body: Sequence[Statement], trips: Count) -> None:
        for statement in body:
            match statement:
                case control.Run(block, inputs, outputs):
                    for name, port in zip(inputs, blocks[block].inputs, strict=True):
                        hold(name, [TensorType(port.dtype, port.shape).bytes])
                    for name, port in zip(outputs, blocks[block].outputs, strict=True):
                        size = TensorType(port.dtype, port.shape).bytes
                        is_callers = statement is statements[-1] and not decided_in(port.shape)
                        hold(name, [] if is_callers else [size])
                case control.Copy(target, source):
                    hold(target, sizes[source] if source else [])
                case control.Append(target, source):
                    hold(target, [trips * size for size in sizes[source]])
                case control.Row(target, bytes=size):
                    hold(target, [size])
                    borrowed.add(target)
                case control.Sort(target, lines=lines, count=count):
                    hold(target, [8 * lines * count])
                case control.While(trip):
                    hold(trip, [8])
            visit(nested_in(statement), usual_trips(statement) if isinstance(statement, control.While) else trips)

    visit(statements, 1)
    # Variables that swap their memory must each have enough for the others.
    swaps = [(s.target, s.source) for s in all_of(statements) if isinstance(s, control.Copy) and s.take and s.source]
    while unequal := [(one, other) for one, other in swaps if set(sizes[one]) != set(sizes[other])]:
        for one, other in unequal:
            hold(one, sizes[other])
            hold(other, sizes[one])
    return {name: found for name, found in sizes.items() if name not in borrowed}


def held_bytes(statements: Sequence[Statement], entry: AnyEntry, entries: Iterable[AnyEntry], value: Value) -> int:
    """The memory of all the variables."""
    return sum(max(map(value, sizes), default=0) for sizes in variable_bytes(statements, entry, entries).values())


def transient_bytes(program: "Scheduled", entry: "Entry", value: Value) -> int:
    """An entry's own transient memory, or with control that of its variables and of its largest block or sort."""
    runs, threads = usual_runs(entry.control), program.threads
    steps = [value(each.transient_bytes(threads)) for each in program.entries if each is entry or each.name in runs]
    sorts = (each for each in all_of(entry.control) if isinstance(each, control.Sort))
    steps += (min(value(sort.lines), threads) * value(sorting_bytes(sort)) for sort in sorts)
    return held_bytes(entry.control, entry, program.entries, value) + max(steps)
