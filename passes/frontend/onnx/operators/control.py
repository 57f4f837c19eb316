"""Control flow. A condition that is known when compiling keeps one branch, and a loop of few trips is unrolled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce

from ocannlc.formats.errors import FormatError, ShapeError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import calc
from ocannlc.passes.frontend.onnx.bodies import LoopBuilder, Side, chooser, row_of
from ocannlc.passes.frontend.onnx.builder import AnyValue, Builder, TensorSequence, UnknownValuesError, Value
from ocannlc.passes.frontend.onnx.operators.movement import cut
from ocannlc.passes.frontend.onnx.registry import operator

Body = Callable[..., list[AnyValue]]
"""Converts a subgraph for these inputs. It reads outer names through `entered`, and `on_trial` it notes no refusal."""

# Unrolled, the steps fuse and their sizes stay fixed. A body that needs its trip's number to compile gets more.
FEW_TRIPS, MOST_UNROLLED = 16, 1024


def _tensors(results: Sequence[AnyValue]) -> list[Value]:
    tensors = [result for result in results if isinstance(result, Value)]
    if len(tensors) < len(results):
        raise FormatError("its body gives a sequence where it must give a tensor")
    return tensors


def _known(value: Value | None) -> int | None:
    """A scalar's value, if that depends on neither data nor named sizes."""
    cell = value.reshape(()).cells if value else None
    return number if cell is not None and isinstance(number := cell.item(), int) else None


def _each_tensor(value: AnyValue, change: Callable[[Value], Value]) -> AnyValue:
    return change(value) if isinstance(value, Value) else TensorSequence(value.dtype, tuple(map(change, value.items)))


def _only(body: Body, holds: Value, problem: str) -> list[AnyValue]:
    return [_each_tensor(result, lambda x: x.requiring(holds, problem)) for result in body()]


def _either(chosen: Callable[[Value, Value], Value], first: AnyValue, second: AnyValue) -> AnyValue:
    if isinstance(first, Value) and isinstance(second, Value):
        return chosen(first, second)
    if isinstance(first, Value) or isinstance(second, Value):
        raise FormatError("one branch gives a tensor where the other gives a sequence")
    if len(first.items) != len(second.items):
        raise UnsupportedError("its branches give sequences of different lengths")
    return TensorSequence(first.dtype, tuple(map(chosen, first.items, second.items)))


@operator("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body, builder: Builder) -> list[AnyValue]:
    if (known := _known(condition := condition.reshape(()))) is not None:
        return then_branch() if known else else_branch()
    sides, results = (Side(builder), Side(builder)), []
    others = (else_branch, condition.apply("not")), (then_branch, condition)
    for side, body, other in zip(sides, (then_branch, else_branch), others, strict=True):
        try:
            with side.inside():
                results.append(body(entered=lambda value, side=side: _each_tensor(value, side.entered)))
        except ShapeError as error:
            return _only(*other, f"the call takes a branch that its sizes do not fit: {error}")
    if len(results[0]) != len(results[1]):
        raise FormatError("its branches have different numbers of outputs")
    if any(isinstance(a, Value) and isinstance(b, Value) and a.rank != b.rank for a, b in zip(*results, strict=True)):
        if condition.cells is None:
            raise UnknownValuesError("data would decide the rank of its result", condition.inputs)
        # PyTorch writes `squeeze(axis)` so, and the axis has size 1 wherever a model means it to go.
        place = builder.site.origin.place
        return _only(then_branch, condition, f"{place} would give another rank at these sizes; fix them with --dim")
    chosen = chooser(condition, *sides)
    return [_either(chosen, first, second) for first, second in zip(*results, strict=True)]


Step = Callable[[Value, Sequence[AnyValue], bool], tuple[Value | None, Sequence[AnyValue], Sequence[Value]]]
"""Takes a trip's number, the state and `on_trial`. Gives whether to go on, the next state, and the rows to stack."""


def _unrolled(
    builder: Builder, step: Step, count: int | None, state: Sequence[AnyValue], on_trial: bool
) -> list[AnyValue]:
    steps: list[Sequence[Value]] = []
    while count is None or len(steps) < count:
        if len(steps) == MOST_UNROLLED:
            raise UnsupportedError(f"it must be unrolled, and so may take at most {MOST_UNROLLED} trips")
        going, state, rows = step(builder.scalar(len(steps), DType.I64), state, on_trial)
        steps.append(rows)
        if going and not going.integer("its condition"):
            break
    return [*state, *map(builder.stack, zip(*steps, strict=True))]


def _repeated(
    loop: LoopBuilder, step: Step, count: Value | None, going: Value | None, initial: Sequence[AnyValue], on_trial: bool
) -> list[AnyValue]:
    if not all(isinstance(value, Value) for value in initial):
        raise UnsupportedError("it carries a sequence, so its trips must be known when compiling")
    changing: list[set[int]] = [set() for _ in initial]
    # The body is converted for the sizes that the state starts with, and again if it turns out to change them.
    while True:
        state = list(map(loop.carried, _tensors(initial), changing))
        with loop.inside():
            again, following, rows = step(loop.trip, state, on_trial)
        pairs = list(zip(state, _tensors(following), strict=True))
        if any(old.rank != new.rank for old, new in pairs):
            raise UnsupportedError("the rank of its state changes, so its trips must be known when compiling")
        changed = [
            {n for n, size in enumerate(old.shape) if isinstance(size, int) and size != new.shape[n]}
            for old, new in pairs
        ]
        if not any(changed):
            break
        changing = [axes | more for axes, more in zip(changing, changed, strict=True)]
        loop = LoopBuilder(loop.builder)
    condition = None
    if going and again and not (count and _known(going) and _known(again)):
        pairs.append((condition := loop.carried(going), again))
    loop.repeat(dict(pairs), count, condition)
    return [*map(loop.final, state), *map(loop.stacked, rows)]


def _run(
    builder: Builder, step: Step, count: Value | None, going: Value | None, state: Sequence[AnyValue]
) -> list[AnyValue]:
    """The last state and the stacked rows. With no `going`, what the step says of going on is ignored."""
    most = _known(count)
    can_unroll = (not count or (most is not None and most > 0)) and (not going or bool(_known(going)))
    if can_unroll and most is not None and most <= FEW_TRIPS:
        with suppress(UnsupportedError):
            return _unrolled(builder, step, most, state, on_trial=True)
    try:
        return _repeated(LoopBuilder(builder), step, count, going, state, on_trial=can_unroll)
    except UnsupportedError:
        if not can_unroll:
            raise
    return _unrolled(builder, step, most, state, on_trial=False)


@operator("Loop")
def loop(
    most: Value | None = None, condition: Value | None = None, *initial: AnyValue, body: Body, builder: Builder
) -> list[AnyValue]:
    if not (most or condition):
        raise UnsupportedError("with neither a number of trips nor a condition, it never ends")

    def step(
        trip: Value, state: Sequence[AnyValue], on_trial: bool
    ) -> tuple[Value | None, list[AnyValue], list[Value]]:
        again, *results = body(trip, builder.scalar(True, DType.BOOL), *state, on_trial=on_trial)
        going, *rows = _tensors([again, *results[len(state) :]])
        return condition and going.reshape(()), results[: len(state)], rows

    return _run(builder, step, most and most.reshape(()), condition and condition.reshape(()), initial)


@operator("Scan")
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    builder: Builder,
) -> list[Value]:
    def each(given: Sequence[int], count: int) -> Sequence[int]:
        if given and len(given) != count:
            raise FormatError(f"it has {len(given)} axes or directions for {count} tensors")
        return given or [0] * count

    def oriented(x: Value, backwards: int) -> Value:
        return cut(x, {0: (x.shape[0] - 1, x.shape[0], -1)}) if backwards else x

    if not 0 < num_scan_inputs <= len(inputs):
        raise FormatError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    states = len(inputs) - num_scan_inputs
    axes, backwards = each(scan_input_axes, num_scan_inputs), each(scan_input_directions, num_scan_inputs)
    scanned = [x.moved(x.axis(axis), 0) for x, axis in zip(inputs[states:], axes, strict=True)]

    def step(trip: Value, state: Sequence[AnyValue], on_trial: bool) -> tuple[None, list[Value], list[Value]]:
        rows = (row_of(x, trip, bool(back)) for x, back in zip(scanned, backwards, strict=True))
        results = _tensors(body(*state, *rows, on_trial=on_trial))
        return None, results[:states], results[states:]

    count = builder.scalar(reduce(lambda a, b: calc("same", a, b), (x.shape[0] for x in scanned)), DType.I64)
    results = _tensors(_run(builder, step, count, None, inputs[:states]))
    axes, backwards = each(scan_output_axes, len(results) - states), each(scan_output_directions, len(results) - states)
    stacks = (
        oriented(x, back).moved(0, x.axis(axis))
        for x, back, axis in zip(results[states:], backwards, axes, strict=True)
    )
    return [*results[:states], *stacks]
