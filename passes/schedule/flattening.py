"""Turns an entry's statements into the stages of one ordinary entry. A GPU runs only those.

    copy(h, h0)                                   h_2 = f(h0, xs[0])
    with loop(trip, count=2):            ->       h_3 = f(h_2, xs[1])
        row(x, xs); run(f, [h, x], [new])
        copy(h, new)

Every count, condition and size must follow from constants and the numbers of the trips.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.affine import Affine, Check, Const, Entry, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.calls import specialised
from ocannlc.formats.ir.control import statements as control
from ocannlc.formats.ir.control.statements import Statement
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes, flatten, unflatten
from ocannlc.formats.ir.indexing.symbolic import Count, value_at
from ocannlc.formats.ir.origins import Origins, places_of
from ocannlc.formats.ir.program import Shape, fault, leaf_types, without_blocks
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.tensors.weights import Array, values_of
from ocannlc.passes.common.stages import Stages, renamed
from ocannlc.passes.schedule.sorting import sorted_positions

MOST_TRIPS = 1024
_MOST_STAGES = 200_000
_JOIN_FAN_IN = 8

Evaluate = Callable[[Stage, Mapping[Ref, Array]], Array]
"""Computes a stage. A pass cannot run code, so its caller supplies this."""


class _Flattener:
    """A variable is a list of tensors, whose cells lie end to end."""

    def __init__(self, program: Affine, entry: Entry, origins: Origins, evaluate: Evaluate) -> None:
        self.entry, self.origins, self.evaluate = entry, origins, evaluate
        self.blocks = {block.name: block for block in program.entries}
        types = leaf_types(program.weights, entry.inputs)
        # Only the first copy of a block's stage has its name, which the model's tensor has too.
        self.unclaimed = {stage.name for block in program.entries if not block.control for stage in block.stages}
        self.unclaimed.difference_update(types)
        self.stages = Stages(types, Namer([*types, *self.unclaimed]))
        self.variables = {port.tensor: [port.tensor] for port in entry.inputs}
        self.sizes: dict[str, int] = {}
        self.checks: dict[Ref, Check] = {}
        # Each stage by its content, so that what is the same in every trip is made once, and by its name.
        self.by_content: dict[object, Ref] = {}
        self.by_name: dict[Ref, Stage] = {}
        state = {update.weight for other in program.entries for update in other.updates}
        # A weight with a name may be assigned later.
        self.constants = {w.tensor: w for w in program.weights if not w.name and w.tensor not in state}
        self.values: dict[Ref, Array] = {}

    def refusal(self, tensor: Ref, problem: str) -> UnsupportedError:
        place = next(iter(places_of([tensor], self.origins)), tensor)
        return UnsupportedError(f"{place}: on a GPU, {problem}; use --backend cpu")

    def add(self, stage: Stage, *, shared: bool = True, of_block: bool = False) -> Ref:
        # By its text, because 0.0 equals -0.0.
        key = stage.shape, tuple(repr(step) if isinstance(step, Const) else step for step in stage.body)
        if shared and key in self.by_content:
            return self.by_content[key]
        if not (of_block and stage.name in self.unclaimed):
            stage = replace(stage, name=self.stages.fresh(stage.name))
        self.unclaimed.discard(stage.name)
        self.stages.made.append(stage)
        self.stages.types[stage.name], self.by_name[stage.name] = stage.type, stage
        if shared:
            self.by_content[key] = stage.name
        return stage.name

    def filled(self, name: Ref, dtype: DType, shape: Shape, value: int) -> Ref:
        return self.add(Stage(name, shape, (Const(dtype, dtype.convert(value)),)))

    def view(self, tensor: Ref, shape: Shape, start: int = 0) -> Ref:
        """Some of its cells, from `start` on, in another shape."""
        body, kind = BodyBuilder(), self.stages.types[tensor]
        if kind.shape == shape:
            return tensor
        if not prod(shape):
            return self.filled(tensor, kind.dtype, shape, 0)
        cell = self.stages.load(body, tensor, unflatten(flatten(axes(RESULT, shape), shape) + start, kind.shape))
        return self.add(Stage(Ref(f"{tensor}_view"), shape, body.finish(cell)))

    def joined(self, name: Ref, parts: Sequence[Ref]) -> Ref:
        """Along their first axis. It is a tree, because every cell of a stage tests each of its operands."""
        if len(parts) > _JOIN_FAN_IN:
            size = -(-len(parts) // _JOIN_FAN_IN)
            parts = [self.joined(name, parts[start : start + size]) for start in range(0, len(parts), size)]
        shapes, body = [self.stages.types[part].shape for part in parts], BodyBuilder()
        *starts, length = accumulate((shape[0] for shape in shapes), initial=0)
        first, *rest = axes(RESULT, (length, *shapes[0][1:]))
        cell, *others = (self.stages.load(body, x, (first - at, *rest)) for x, at in zip(parts, starts, strict=True))
        for other, start, shape in zip(others, starts[1:], shapes[1:], strict=True):
            cell = body.guarded([(first - start, shape[0])], other, cell)
        return self.add(Stage(Ref(f"{name}_joined"), (length, *shapes[0][1:]), body.finish(cell)))

    def whole(self, variable: Ref, dtype: DType) -> Ref:
        """One tensor with all its cells."""
        types = self.stages.types
        parts = [part for part in self.variables[variable] if types[part].cells]
        if len(parts) > 1:
            is_stack = len({types[part].shape for part in parts}) == 1
            rows = [self.view(x, (1, *types[x].shape) if is_stack else (types[x].cells,)) for x in parts]
            parts = self.variables[variable] = [self.joined(variable, rows)]
        return parts[0] if parts else self.filled(variable, dtype, (0,), 0)

    def read(self, variable: Ref, dtype: DType, shape: Shape) -> Ref:
        if (cells := self.stages.types[tensor := self.whole(variable, dtype)].cells) != prod(shape):
            raise fault("a tensor has {} cells, which its shape does not fit", cells)
        return self.view(tensor, shape)

    def number(self, value: Count | Ref, what: str, dtype: DType = DType.I64, blamed: Ref | None = None) -> Any:
        if not isinstance(value, Ref):
            return value_at(value, self.sizes)
        pending = [tensor := self.read(value, dtype, ())]
        while pending:
            if (name := pending.pop()) in self.values:
                continue
            if name in self.constants:
                self.values[name] = values_of(self.constants[name])
            elif name not in self.by_name:
                raise self.refusal(blamed or value, f"{what} cannot depend on the data")
            elif missing := [load.tensor for load in self.by_name[name].loads if load.tensor not in self.values]:
                pending += [name, *missing]
            else:
                with np.errstate(all="ignore"):
                    self.values[name] = self.evaluate(self.by_name[name], self.values)
        return self.values[tensor].item()

    def run(self, run: control.Run) -> Entry:
        """The block, with the new names of its outputs and updates."""
        block, is_last = self.blocks[run.block], run is self.entry.control[-1]
        block = specialised(block, self.sizes) if block.sizes else block
        names = {p.tensor: self.read(x, p.dtype, p.shape) for x, p in zip(run.inputs, block.inputs, strict=True)}
        own = set(block.results if is_last else ())
        for stage in block.stages:
            if not prod(stage.shape):
                stage = Stage(stage.name, stage.shape, (Const(stage.dtype, stage.dtype.convert(0)),))
            elif stage.reduce and not prod(stage.reduce.extents):
                raise self.refusal(stage.name, "a loop cannot reduce an axis that has become empty")
            names[stage.name] = self.add(renamed(stage, names), shared=stage.name not in own, of_block=True)
        if len(self.stages.made) > _MOST_STAGES:
            raise self.refusal(self.stages.made[-1].name, f"loops are unrolled, into at most {_MOST_STAGES} stages")
        self.checks |= {names[check.tensor]: replace(check, tensor=names[check.tensor]) for check in block.checks}
        outputs = tuple(replace(port, tensor=names[port.tensor]) for port in block.outputs)
        self.variables.update((variable, [port.tensor]) for variable, port in zip(run.outputs, outputs, strict=True))
        return replace(block, outputs=outputs, updates=tuple(replace(u, tensor=names[u.tensor]) for u in block.updates))

    def bind(self, bind: control.Bind) -> None:
        values = [self.number(value, "a size") for value in bind.values]
        for symbol, number in control.definitions(bind):
            self.sizes[symbol.name] = values[number]
            if not symbol.least <= values[number] <= symbol.most:
                raise fault(control.range_fault(symbol, bind.origin), values[number])
        for size, value in zip(bind.sizes, values, strict=True):
            if value_at(size, self.sizes) != value:
                raise fault(control.size_fault(size, bind.origin), value)
        for need in bind.requirements:
            if (gap := value_at(need.right - need.left, self.sizes)) < 0 or (gap and need.is_equation):
                raise fault(control.requirement_fault(need), abs(gap))

    def row(self, row: control.Row, trip: int) -> None:
        if trip >= (rows := value_at(row.rows, self.sizes)):
            raise fault(control.row_fault(row.origin), rows)
        self.variables[row.target] = []
        if value_at(row.bytes, self.sizes):
            kind = self.stages.types[source := self.whole(row.source, DType.U8)]
            shape = kind.shape[1:] if kind.shape[:1] == (rows,) else (kind.cells // rows,)
            start = (rows - 1 - trip if row.reverse else trip) * prod(shape)
            self.variables[row.target] = [self.view(source, shape, start)]

    def sort(self, sort: control.Sort) -> None:
        lines, length, count = (value_at(size, self.sizes) for size in (sort.lines, sort.length, sort.count))
        self.variables[sort.target] = []
        if lines * count:
            keys = self.read(sort.source, sort.dtype, (lines, length))
            self.variables[sort.target] = [sorted_positions(self.stages, self.add, keys, count, sort)]

    def loop(self, loop: control.While) -> None:
        most = None if loop.count is None else self.number(loop.count, "a loop's count", blamed=loop.trip)
        too_long = self.refusal(loop.trip, f"a loop is unrolled, so it can make at most {MOST_TRIPS} trips")
        if not loop.condition and (most or 0) > MOST_TRIPS:
            raise too_long
        for trip in range(MOST_TRIPS + 1):
            self.variables[loop.trip] = [self.filled(loop.trip, DType.I64, (), trip)]
            if most is not None and trip >= most:
                return
            if loop.condition and not self.number(loop.condition, "a loop's condition", DType.BOOL, loop.trip):
                return
            self.statements(loop.body, trip)
        raise too_long

    def statements(self, statements: Sequence[Statement], trip: int = 0) -> None:
        for statement in statements:
            match statement:
                case control.Run():
                    self.run(statement)
                case control.Bind():
                    self.bind(statement)
                case control.Copy(target, source):
                    self.variables[target] = list(self.variables[source]) if source else []
                case control.Append(target, source):
                    self.variables[target] += self.variables[source]
                case control.Row():
                    self.row(statement, trip)
                case control.Sort():
                    self.sort(statement)
                case control.While():
                    self.loop(statement)
                case control.If(condition, then, otherwise):
                    result = next((each.target for each in reversed(then) if isinstance(each, control.Copy)), None)
                    holds = self.number(condition, "a branch's condition", DType.BOOL, result)
                    self.statements(then if holds else otherwise)

    def flat(self) -> Entry:
        *first, last = self.entry.control
        assert isinstance(last, control.Run)
        self.statements(first)
        block, checks = self.run(last), tuple(self.checks.values())
        stages = tuple(self.stages.made)
        return replace(
            self.entry, stages=stages, outputs=block.outputs, updates=block.updates, checks=checks, control=()
        )


def flattened(program: Affine, origins: Origins, evaluate: Evaluate) -> Affine:
    """The program with no statements and no blocks. Its inputs must have fixed sizes."""
    entries = without_blocks(program.entries)
    flat = (_Flattener(program, entry, origins, evaluate).flat() if entry.control else entry for entry in entries)
    return replace(program, entries=tuple(flat))
