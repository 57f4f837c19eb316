"""Control flow. It is decided when compiling: one branch is kept, and a loop is unrolled."""

from collections.abc import Callable, Sequence
from functools import reduce

from ocannlc.formats.errors import FormatError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size, calc
from ocannlc.passes.frontend.onnx.builder import AnyValue, Builder, Value
from ocannlc.passes.frontend.onnx.registry import operator

Body = Callable[..., list[AnyValue]]

MOST_STEPS = 1024


def unrolled(count: Size) -> range:
    if not isinstance(count, int):
        raise UnsupportedError("it is unrolled, so its number of steps cannot be a named size")
    if not 0 < count <= MOST_STEPS:
        raise UnsupportedError(f"it is unrolled, so it must take 1 to {MOST_STEPS} steps")
    return range(count)


def _tensors(results: Sequence[AnyValue]) -> list[Value]:
    tensors = [result for result in results if isinstance(result, Value)]
    if len(tensors) < len(results):
        raise FormatError("its body gives a sequence where it must give a tensor")
    return tensors


@operator("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> list[AnyValue]:
    return then_branch() if condition.integer("its condition") else else_branch()


@operator("Loop")
def loop(
    most: Value | None = None,
    condition: Value | None = None,
    *initial: AnyValue,
    body: Body,
    outputs: int,
    builder: Builder,
) -> list[AnyValue]:
    count = MOST_STEPS + 1 if most is None else most.integer("its number of steps")
    state, steps = list(initial), list[list[Value]]()
    going = builder.scalar(True, DType.BOOL) if condition is None else condition
    while len(steps) < count and (condition is None or going.integer("its condition")):
        unrolled(len(steps) + 1)
        again, *results = body(builder.scalar(len(steps), DType.I64), going, *state)
        state = results[: len(state)]
        going, *stacked = _tensors([again, *results[len(state) :]])
        steps.append(stacked)
    if outputs > len(state):
        # Only a step shows the shape of what is stacked.
        unrolled(len(steps))
    return [*state, *map(builder.stack, zip(*steps, strict=True))]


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

    if not 0 < num_scan_inputs <= len(inputs):
        raise FormatError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    state, steps = list(inputs[:-num_scan_inputs]), []
    axes, backwards = each(scan_input_axes, num_scan_inputs), each(scan_input_directions, num_scan_inputs)
    scanned = [x.moved(x.axis(axis), 0) for x, axis in zip(inputs[len(state) :], axes, strict=True)]
    times = unrolled(reduce(lambda a, b: calc("same", a, b), (x.shape[0] for x in scanned)))
    for time in times:
        rows = [x.row(len(times) - 1 - time if back else time) for x, back in zip(scanned, backwards, strict=True)]
        results = _tensors(body(*state, *rows))
        state = results[: len(state)]
        steps.append(results[len(state) :])
    axes, backwards = each(scan_output_axes, len(steps[0])), each(scan_output_directions, len(steps[0]))
    stacks = [builder.stack([step[n] for step in steps][:: -1 if back else 1]) for n, back in enumerate(backwards)]
    return [*state, *(stack.moved(0, stack.axis(axis)) for stack, axis in zip(stacks, axes, strict=True))]
