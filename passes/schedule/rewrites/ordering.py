"""Puts stages in the order in which they run: an update waits for every check and every other reader of its weight.

A reduction that is the last to read a larger tensor runs as soon as it can.

An update that would read cells which it has already overwritten is computed in the arena first.

    w_new = w[i1, i0]    ->    w_new_staged = w[i1, i0]
                               w_new = w_new_staged[i0, i1]
"""

from collections.abc import Mapping
from dataclasses import replace
from heapq import heapify, heappop, heappush
from itertools import pairwise

from ocannlc.formats.ir.affine import Stage, reads_other_cells
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import renamed
from ocannlc.passes.schedule.dataflow import Flow, copy_of


def _staged(flow: Flow, names: set[Ref]) -> Flow:
    """Compute these updates in the arena, and only copy them into their weights."""
    stages, moved = [], dict[Ref, Ref]()
    for stage in flow.stages:
        stage = renamed(stage, moved)
        if stage.name in names:
            moved[stage.name] = flow.name_for_copy(stage.name, f"{stage.name}_staged")
            stages.append(replace(stage, name=moved[stage.name]))
            stage = copy_of(moved[stage.name], stage.type, stage.name)
        stages.append(stage)
    return flow.with_stages(stages)


def _freeing(flow: Flow, readers: Mapping[Ref, list[Ref]], numbers: Mapping[Ref, int]) -> set[Ref]:
    """The reductions that alone keep a larger tensor waiting, as when a backward pass finds where each maximum was."""
    constants, types, found, placed = flow.constants(), flow.types(), set[Ref](), flow.results().union(flow.bands)
    for stage in (stage for stage in flow.stages if stage.reduce and not stage.dot and stage.name not in placed):
        operands = {load.tensor for load in stage.loads if load.tensor in numbers}
        varying = operands - constants
        ready = max((numbers[name] for name in varying), default=0)
        for name in varying - placed:
            is_last = all(numbers[reader] <= ready for reader in readers[name] if reader != stage.name)
            if is_last and len(readers[name]) > 1 and typical(types[name].bytes) > typical(stage.type.bytes):
                found |= {stage.name, *(operands & constants)}
    return found


def _sorted(flow: Flow) -> list[Stage]:
    """The stages, as near their present order as possible. The list stops short if updates wait for each other."""
    readers, numbers = flow.readers(), {stage.name: number for number, stage in enumerate(flow.stages)}
    waits = {s.name: {load.tensor for load in s.loads if load.tensor in numbers} for s in flow.stages}
    # An update's own place is as early as it may run, so that what it reads is soon freed.
    keys = numbers | dict.fromkeys(_freeing(flow, readers, numbers), -1)
    # So the numbers that updates wait for, such as a learning rate, come first.
    for stage in flow.stages:
        if stage.type.cells == 1 and not stage.reduce and all(keys[name] < 0 for name in waits[stage.name]):
            keys[stage.name] = -2
    # One made-up stage stands for all the checks, or else each update would wait for each of them.
    checked = Ref("")
    waits[checked], keys[checked], numbers[checked] = set(flow.checks), -3, -1
    for update in flow.updates:
        waits[update.tensor] |= {*readers[update.weight], checked} - {update.tensor}
        keys[update.tensor] = -1
    # No update comes between the stages of a band, which must share a kernel.
    for earlier, later in pairwise(stage.name for stage in flow.stages):
        if earlier in flow.bands and later in flow.bands and flow.bands[earlier].first == flow.bands[later].first:
            waits[later].add(earlier)
            keys[later] = -4
    followers: dict[Ref, list[Ref]] = {name: [] for name in numbers}
    for name, awaited in waits.items():
        for other in awaited:
            followers[other].append(name)
    heapify(ready := [(keys[name], numbers[name], name) for name, awaited in waits.items() if not awaited])
    ordered = []
    while ready:
        _, number, done = heappop(ready)
        if done != checked:
            ordered.append(flow.stages[number])
        for name in followers[done]:
            waits[name].remove(done)
            if not waits[name]:
                heappush(ready, (keys[name], numbers[name], name))
    return ordered


def in_running_order(flow: Flow) -> Flow:
    if not flow.updates:
        return flow
    weights = {update.tensor: update.weight for update in flow.updates}
    flow = _staged(flow, {s.name for s in flow.stages if s.name in weights and reads_other_cells(s, weights[s.name])})
    if len(ordered := _sorted(flow)) < len(flow.stages):
        flow = _staged(flow, set(weights) - {stage.name for stage in ordered})
        ordered = _sorted(flow)
    return flow.with_stages(ordered)
