"""Control flow. A condition that is known when compiling keeps one branch, and a loop of few trips is unrolled."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import reduce

from ocannlc.formats.errors import FormatError, ShapeError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import calc
from ocannlc.passes.frontend.building.bodies import LoopBuilder, Side, chooser, row_of
from ocannlc.passes.frontend.building.builder import Builder, UnknownValuesError, Value
from ocannlc.passes.frontend.compositions.movement import cut
from ocannlc.passes.frontend.onnx.containers import (
    AnySequence,
    AnyValue,
    OptionalValue,
    TensorSequence,
    each_tensor,
    form_of,
    tensors_of,
    with_tensors,
)
from ocannlc.passes.frontend.onnx.operators.packing import chained, of_each_trip, widened
from ocannlc.passes.frontend.onnx.operators.sequences import element_of
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.subgraphs import Subgraph, only_appends, only_tensors

Body = Callable[..., list[AnyValue]]

# Unrolled, the steps fuse and their sizes stay fixed. A body that needs its trip's number to compile gets more.
FEW_TRIPS, MOST_UNROLLED = 16, 1024


def _known(value: Value | None) -> int | None:
    return value.reshape(()).number() if value else None


def _all_tensors(values: Sequence[AnyValue]) -> list[Value]:
    return [tensor for value in values for tensor in tensors_of(value)]


def _only(body: Body, holds: Value, problem: str) -> list[AnyValue]:
    return [each_tensor(result, lambda x: x.requiring(holds, problem)) for result in body()]


@operator("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body, builder: Builder) -> list[AnyValue]:
    if (known := _known(condition := condition.reshape(()))) is not None:
        return then_branch() if known else else_branch()
    sides, results = (Side(builder), Side(builder)), []
    others = (else_branch, condition.apply("not")), (then_branch, condition)
    for side, body, other in zip(sides, (then_branch, else_branch), others, strict=True):
        try:
            with side.inside():
                results.append(body(entered=lambda value, side=side: each_tensor(value, side.entered)))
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
    first, second = (
        [widened(builder, own, other) for own, other in zip(*pair, strict=True)] for pair in (results, results[::-1])
    )
    chosen = chooser(condition, *sides)
    return with_tensors(first, list(map(chosen, _all_tensors(first), _all_tensors(second))))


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
    builder: Builder,
    step: Step,
    count: Value | None,
    going: Value | None,
    given: Sequence[AnyValue],
    appended: Collection[int],
    on_trial: bool,
) -> list[AnyValue]:
    inputs = frozenset[str]().union(*(value.inputs for value in (count, going) if value))
    # What is only appended to is not carried. Each trip starts it empty, and so gives its own items alone.
    heads = {n: value for n, value in enumerate(given) if n in appended and isinstance(value, AnySequence)}
    initial = [TensorSequence(heads[n].dtype) if n in heads else value for n, value in enumerate(given)]
    changing: defaultdict[int, set[int]] = defaultdict(set)
    # The body is converted for the forms and sizes that the state starts with, and again if it changes them.
    while True:
        loop = LoopBuilder(builder, inputs)
        carried = [loop.carried(tensor, changing[n]) for n, tensor in enumerate(_all_tensors(initial))]
        with loop.inside():
            again, results, rows = step(loop.trip, with_tensors(initial, carried), on_trial)
        if len(results) != len(initial):
            raise FormatError(f"its body gives {len(results)} parts of a state that has {len(initial)}")
        following = [initial[n] if n in heads else result for n, result in enumerate(results)]
        wider = [widened(builder, old, new) for old, new in zip(initial, following, strict=True)]
        if list(map(form_of, wider)) != list(map(form_of, initial)):
            initial, changing = wider, defaultdict(set)
            continue
        following = [widened(builder, new, old) for old, new in zip(initial, following, strict=True)]
        pairs = list(zip(carried, _all_tensors(following), strict=True))
        if any(old.rank != new.rank for old, new in pairs):
            raise UnknownValuesError("the rank of its state changes, so its trips must be known when compiling", inputs)
        changed = [
            (n, axis)
            for n, (old, new) in enumerate(pairs)
            for axis, size in enumerate(old.shape)
            if isinstance(size, int) and size != new.shape[axis]
        ]
        if not changed:
            break
        for n, axis in changed:
            changing[n].add(axis)
    condition = None
    if going and again and not (count and _known(going) and _known(again)):
        pairs.append((condition := loop.carried(going), again))
    loop.repeat(dict(pairs), count, condition)
    finals = with_tensors(initial, list(map(loop.final, carried)))
    for n, result in enumerate(results):
        if n in heads and isinstance(result, AnySequence):
            finals[n] = chained(builder, heads[n], of_each_trip(loop, result))
        elif not isinstance(result, OptionalValue):
            finals[n] = element_of(finals[n])
    return [*finals, *map(loop.stacked, rows)]


def _run(
    builder: Builder,
    step: Step,
    count: Value | None,
    going: Value | None,
    state: Sequence[AnyValue],
    appended: Collection[int] = (),
) -> list[AnyValue]:
    """The last state and the stacked rows. With no `going`, what the step says of going on is ignored."""
    most = _known(count)
    can_unroll = (not count or (most is not None and most > 0)) and (not going or bool(_known(going)))
    if can_unroll and most is not None and most <= FEW_TRIPS:
        with suppress(UnsupportedError):
            return _unrolled(builder, step, most, state, on_trial=True)
    try:
        return _repeated(builder, step, count, going, state, appended, on_trial=can_unroll)
    except UnsupportedError:
        if not can_unroll:
            raise
    return _unrolled(builder, step, most, state, on_trial=False)


@operator("Loop")
def loop(
    most: Value | None = None, condition: Value | None = None, *initial: AnyValue, body: Subgraph, builder: Builder
) -> list[AnyValue]:
    if not (most or condition):
        raise UnsupportedError("with neither a number of trips nor a condition, it never ends")

    def step(
        trip: Value, state: Sequence[AnyValue], on_trial: bool
    ) -> tuple[Value | None, list[AnyValue], list[Value]]:
        again, *results = body(trip, builder.scalar(True, DType.BOOL), *state, on_trial=on_trial)
        going, *rows = only_tensors([again, *results[len(state) :]])
        return condition and going.reshape(()), results[: len(state)], rows

    appended = [n for n, value in enumerate(initial) if isinstance(value, AnySequence) and only_appends(body.graph, n)]
    return _run(builder, step, most and most.reshape(()), condition and condition.reshape(()), initial, appended)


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
        results = only_tensors(body(*state, *rows, on_trial=on_trial))
        return None, results[:states], results[states:]

    count = builder.scalar(reduce(lambda a, b: calc("same", a, b), (x.shape[0] for x in scanned)), DType.I64)
    results = only_tensors(_run(builder, step, count, None, inputs[:states]))
    axes, backwards = each(scan_output_axes, len(results) - states), each(scan_output_directions, len(results) - states)
    stacks = (
        oriented(x, back).moved(0, x.axis(axis))
        for x, back, axis in zip(results[states:], backwards, axes, strict=True)
    )
    return [*results[:states], *stacks]
