"""Folds a constant scale for each channel into a product's weights, as with a batch norm after a convolution."""

from dataclasses import replace

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.affine import (
    MAX_STEPS,
    Apply,
    Dot,
    Load,
    Reducing,
    Stage,
    Step,
    dependencies,
    inputs,
    reachable,
)
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.passes.schedule.search.model import unwidened


def _is_constant(stage: Stage, number: int, constants: frozenset[Ref]) -> bool:
    steps = (stage.body[n] for n in reachable(stage.body, [number]))
    return all(step.tensor in constants if isinstance(step, Load) else not isinstance(step, Reducing) for step in steps)


def _scaling(stage: Stage, total: int, constants: frozenset[Ref]) -> list[tuple[int, Apply]]:
    """The steps from the total to its first product with a constant, if those between only shift it by constants."""
    chain = []
    while True:
        match [(n, step) for n, step in enumerate(stage.body) if total in inputs(step)]:
            case [(user, Apply(_, "add" | "sub" | "mul" as function, (first, second)) as step)] if (
                first == total and _is_constant(stage, second, constants)
            ):
                chain.append((total := user, step))
                if function == "mul":
                    return chain
            case _:
                return []


def _folded(stage: Stage, constants: frozenset[Ref]) -> Stage:
    reduce = stage.reduce
    if not isinstance(reduce, Dot) or not reduce.dtype.is_float or reduce.pairs or stage.name in constants:
        return stage
    if not (chain := _scaling(stage, stage.body.index(reduce), constants)):
        return stage
    (product, scaling), varies, builder = chain[-1], dependencies(stage.body), BodyBuilder()
    channels = varies[scaling.operands[1]]
    weights = [n for n in reduce.operands if channels and channels <= varies[n] and _is_constant(stage, n, constants)]
    # A scaled copy of narrow weights would be wide.
    if not weights or unwidened(stage, weights[0]) != weights[0]:
        return stage
    scale = builder.copy(stage.body, {}, root=scaling.operands[1])
    shift = builder.const(reduce.dtype, 0)
    for _, step in chain[:-1]:
        shift = builder.apply(step.function, shift, builder.copy(stage.body, {}, root=step.operands[1]))
    scaled: list[int] = []

    def rewrite(position: int, step: Step) -> int | None:
        if isinstance(step, Dot):
            pairs = zip(reduce.operands, step.operands, strict=True)
            left, right = (builder.apply("mul", new, scale) if old == weights[0] else new for old, new in pairs)
            scaled.append(builder.add(replace(step, operands=(left, right))))
            return scaled[0]
        if position == product:
            return builder.apply("add", scaled[0], builder.apply("mul", shift, scale)) if chain[1:] else scaled[0]
        return None

    return replace(stage, body=builder.finish(builder.copy(stage.body, {}, rewrite)))


def with_scale_folded(stage: Stage, constants: frozenset[Ref]) -> Stage:
    """The scaled weights are an operand like any other, so they are packed once, by a setup kernel."""
    folded = _folded(stage, constants)
    return folded if len(folded.body) <= MAX_STEPS else stage
