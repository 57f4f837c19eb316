"""The loops of a call with a spec, and the cheapest order for a product of operands."""

from collections.abc import Callable, Container, Sequence
from itertools import combinations
from math import prod

from ocannlc.formats.ir.indexing.axes import LOOKUP, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, axis, extents_of
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.rows import in_memory_order
from ocannlc.formats.ir.shaped import Access, Contract
from ocannlc.formats.ir.spec import Entry, Fixed, Label, Parts, Slot, Strided, live_parts

_ASSUMED_BATCH = 32


class SpecLoops:
    """Gives labels their loops in the order in which slots mention them, so the result's should be first.

    Loops belong to this nest alone: equal sizes never make two labels one loop.
    """

    def __init__(self, sizes: dict[str, list[int]], slots: list[Slot], along: str = "") -> None:
        self.sizes, self.slots = sizes, slots
        self.extents: list[int] = []
        self.loops = {along: [axis(LOOKUP.axis(0), sizes[along][0])]} if along else {}
        self._names: dict[str, set[AxisName]] = {}

    def of(self, name: str) -> list[Index]:
        if name not in self.loops:
            first = len(self.extents)
            self.extents += self.sizes[name]
            self.loops[name] = [axis(RESULT.axis(n), size) for n, size in enumerate(self.sizes[name], first)]
            self._names[name] = {RESULT.axis(n) for n in range(first, len(self.extents))}
        return self.loops[name]

    def position(self, entry: Entry) -> Index:
        match entry:
            case Label(name):
                return self.of(name)[0]
            case Fixed(position):
                return ZERO + position
            case Strided(label, stride, offset, kernel, dilation, padded):
                start = self.of(label)[0] * stride + offset
                if kernel is None:
                    return start
                centre = dilation * (self.sizes[kernel][0] - 1) // 2 if padded else 0
                return start + self.of(kernel)[0] * dilation - centre
            case Parts(parts):
                (live,) = live_parts(entry, self.slots)
                before = parts[: parts.index(live)]
                return self.of(live)[0] + sum(p if isinstance(p, int) else self.sizes[p][0] for p in before)

    def index(self, slot: Slot) -> tuple[Index, ...]:
        found: list[Index] = []
        for row in in_memory_order([row] for row in slot.rows):
            found += map(self.position, row.before)
            found += self.of(row.variable) if row.variable else ()
            found += map(self.position, row.after)
        return tuple(found)

    def used_by(self, slot: Slot) -> set[AxisName]:
        """The names of a slot's loops. Its index does not show those of size 1."""
        return {loop for name in slot.labels | slot.variables for loop in self._names.get(name, ())}


def _nest(extents: dict[AxisName, int], result: Sequence[Index], operands: Sequence[Access]) -> Contract:
    """A contraction over just these loops, renumbered."""
    loops = tuple(extents.values())
    renamed = dict(zip(extents, axes(RESULT, loops), strict=True))

    def moved(index: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(part.substitute(renamed) for part in index)

    return Contract(loops, moved(result), tuple(Access(o.tensor, moved(o.index)) for o in operands))


def in_cheapest_order(
    contract: Contract, uses: Sequence[set[AxisName]], store: Callable[[Shape, Contract], Ref]
) -> Contract:
    """A product of two or three operands in steps. `store` adds the earlier ones, and the last is returned.

    `uses` are the loops of each operand and then of the result, even those of size 1. The steps are the same for
    any size of the result's first axis, so that a row's bits do not depend on the batch that it is in.
    """
    extents = extents_of(RESULT, contract.loops)
    operands, (*used, in_result) = list(contract.operands), uses

    def summed(group: Sequence[Access], loops: dict[AxisName, int], later: Container[AxisName]) -> Access:
        kept = {name: extent for name, extent in loops.items() if name in later}
        index = tuple(axis(name, extent) for name, extent in kept.items())
        return Access(store(tuple(kept.values()), _nest(kept | loops, index, group)), index)

    # A loop that one operand has to itself is summed before any product.
    for n, (operand, own) in enumerate(zip(contract.operands, uses, strict=False)):
        shared = in_result.union(*used[:n], *used[n + 1 :])
        if any(extents[name] > 1 for name in own - shared):
            operands[n] = summed([operand], {name: extent for name, extent in extents.items() if name in own}, shared)
            extents = {name: extent for name, extent in extents.items() if name not in own - shared}
    if len(operands) == 2:
        return contract if len(extents) == len(contract.loops) else _nest(extents, contract.result, operands)

    def split(pair: tuple[int, ...]) -> tuple[dict[AxisName, int], dict[AxisName, int], Access]:
        """The loops of the first contraction, those of the second, and the operand left for it."""
        (third,) = set(range(3)).difference(pair)
        first, later = used[pair[0]] | used[pair[1]], used[third] | in_result
        return (
            {name: extent for name, extent in extents.items() if name in first},
            {name: extent for name, extent in extents.items() if name in later or name not in first},
            operands[third],
        )

    def cost(pair: tuple[int, ...]) -> int:
        assumed = extents | dict.fromkeys(in_result & {RESULT.axis(0)}, _ASSUMED_BATCH)
        return sum(prod(assumed[name] for name in loops) for loops in split(pair)[:2])

    pair = min(combinations(range(3), 2), key=cost)
    first, second, third = split(pair)
    return _nest(second, contract.result, [summed([operands[n] for n in pair], first, second), third])
