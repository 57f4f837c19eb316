"""Plans the arena, the scratch and the constants from the stages' lifetimes."""

from bisect import insort
from dataclasses import replace
from heapq import heappop, heappush

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.scheduled import Entry, Nest, aligned, lifetimes

Block = tuple[int, int, int, Ref]
"""Its first and last nest, its size and its name."""

# Placing the largest first takes quadratic time.
_MOST_BY_SIZE = 2000


def _by_size(blocks: list[Block]) -> dict[Ref, int]:
    """From the largest and longest-lived down, each takes the lowest place that is free all its life."""
    placed: list[tuple[int, int, int, int]] = []
    offsets = {}
    for first, last, size, name in sorted(blocks, key=lambda block: (-block[2], block[0] - block[1])):
        offset = 0
        for start, end, born, dies in placed:
            if born <= last and first <= dies:
                if start - offset >= size:
                    break
                offset = max(offset, end)
        offsets[name] = offset
        insort(placed, (offset, offset + size, first, last))
    return offsets


def _by_time(blocks: list[Block]) -> dict[Ref, int]:
    """In running order, each takes the smallest gap that holds it."""
    offsets: dict[Ref, int] = {}
    live: list[tuple[int, int]] = []
    ending: list[tuple[int, tuple[int, int]]] = []
    for first, last, size, name in sorted(blocks, key=lambda block: (block[0], -block[2])):
        while ending and ending[0][0] < first:
            live.remove(heappop(ending)[1])
        ends = [0, *(end for _, end in live)]
        gaps = [(start - end, end) for (start, _), end in zip(live, ends, strict=False) if start - end >= size]
        offsets[name] = min(gaps)[1] if gaps else ends[-1]
        if size:
            insort(live, span := (offsets[name], offsets[name] + size))
            heappush(ending, (last, span))
    return offsets


def plan_memory(entry: Entry) -> Entry:
    spans, offsets = lifetimes(entry), dict[Ref, int]()
    for space in ("arena", "scratch", "constant"):
        blocks = [
            (*spans[nest.stage.name], aligned(kernel.stored_bytes(nest)), nest.stage.name)
            for kernel, nest in entry.nests()
            if nest.storage.space == space
        ]
        plans = [_by_time(blocks), *([_by_size(blocks)] if len(blocks) <= _MOST_BY_SIZE else ())]
        ends = [max((plan[name] + size for _, _, size, name in blocks), default=0) for plan in plans]
        offsets.update(plans[ends.index(min(ends))])

    def placed(nest: Nest) -> Nest:
        return replace(nest, storage=replace(nest.storage, offset=offsets.get(nest.stage.name, 0)))

    return replace(entry, kernels=tuple(replace(k, nests=tuple(map(placed, k.nests))) for k in entry.kernels))
