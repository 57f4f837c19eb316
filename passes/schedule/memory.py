"""Plans the arena, the scratch and the constants from the stages' lifetimes."""

from bisect import insort
from dataclasses import replace
from heapq import heappop, heappush

from ocannlc.formats.records import Ref
from ocannlc.formats.scheduled import Entry, Nest, aligned, lifetimes


def _offsets(blocks: list[tuple[int, int, int, Ref]]) -> dict[Ref, int]:
    """Each `(first, last, size, name)` takes the smallest gap that holds it, larger blocks first."""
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
    spans, offsets = lifetimes(entry), {}
    for space in ("arena", "scratch", "constant"):
        blocks = [
            (*spans[nest.stage.name], aligned(kernel.stored_bytes(nest)), nest.stage.name)
            for kernel, nest in entry.nests()
            if nest.storage.space == space
        ]
        offsets.update(_offsets(blocks))

    def placed(nest: Nest) -> Nest:
        return replace(nest, storage=replace(nest.storage, offset=offsets.get(nest.stage.name, 0)))

    return replace(entry, kernels=tuple(replace(k, nests=tuple(map(placed, k.nests))) for k in entry.kernels))
