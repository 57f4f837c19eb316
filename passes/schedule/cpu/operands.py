"""Packing: a product's operand is laid out in panels, so that its micro-kernel reads memory in order."""

from collections.abc import Collection
from dataclasses import replace

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.affine import Dot, Load, Stage
from ocannlc.formats.ir.axes import RESULT
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.index import axes, axis
from ocannlc.formats.ir.layout import Layout, row_major
from ocannlc.passes.common.stages import with_replaced
from ocannlc.passes.schedule.dataflow import unwidened
from ocannlc.passes.schedule.search.accesses import Run
from ocannlc.passes.schedule.search.branch_and_bound import Refuted


def panel_layout(load: Load, across: Run, width: int) -> Layout:
    """Sorts a tensor's dimensions by the axes that index them."""
    names = [sorted(index.names()) for index in load.index]
    columns = [n for n, used in enumerate(names) if used and set(used) <= set(across)]
    terms = [n for n, used in enumerate(names) if n not in columns and any(name.is_reduced for name in used)]
    columns.sort(key=lambda n: across.index(names[n][0]))
    terms.sort(key=lambda n: names[n][-1])
    outer = tuple(n for n in range(len(names)) if n not in columns + terms)
    return Layout(outer, tuple(terms), tuple(columns), width) if columns else row_major(len(names))


def lanes_innermost(load: Load, across: Run) -> Layout:
    """A layout with the dimensions that these axes index last, in their order."""
    ranks = [max((across.index(name) for name in index.names() & {*across}), default=-1) for index in load.index]
    return Layout(tuple(sorted(range(len(ranks)), key=ranks.__getitem__)))


def with_pack(stage: Stage, operand: int, run: Run, name: Ref, constants: Collection[Ref]) -> tuple[Stage, Load, Stage]:
    """The stage that copies an operand with a run of axes last, the load of that, and the product that loads it.

    A narrow constant stays narrow, for it comes from memory. Anything else is widened once, as it is packed.
    """
    source = stage.body[narrow := unwidened(stage, operand)]
    root = narrow if isinstance(source, Load) and source.tensor in constants else operand
    extents, used = stage.extents, stage.varies[operand]
    order = [*(each for each in extents if each in used and each not in run), *run]
    shape, builder = tuple(extents[each] for each in order), BodyBuilder()
    value = builder.copy(stage.body, dict(zip(order, axes(RESULT, shape), strict=True)), root=root)
    pack = Stage(name, shape, builder.finish(value))
    load = Load(pack.dtype, name, tuple(axis(each, extents[each]) for each in order))
    assert stage.dot
    packed = [each == operand for each in stage.dot.operands]

    def reading_pack(body: BodyBuilder, dot: Dot) -> int:
        loaded = body.cast(body.add(load), stage.body[operand].dtype)
        left, right = (loaded if is_packed else own for is_packed, own in zip(packed, dot.operands, strict=True))
        return body.add(replace(dot, operands=(left, right)))

    return pack, load, with_replaced(stage, Dot, reading_pack)


def operand_along(stage: Stage, run: Run) -> int | None:
    """The operand of a product that varies with every one of these axes of the result, if the other does with none."""
    if not (stage.dot and run and all(name.is_result for name in run)):
        return None
    varies, operands = stage.varies, stage.dot.operands
    pairs = (operands, operands[::-1])
    return next((n for n, other in pairs if varies[n].issuperset(run) and varies[other].isdisjoint(run)), None)


def panelled_operand(stage: Stage, run: Run) -> int:
    if (operand := operand_along(stage, run)) is None:
        raise Refuted(f"it has no operand that alone varies along [{' '.join(run)}], so none can lie in panels")
    return operand
