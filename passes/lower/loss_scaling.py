"""Dynamic loss scaling, which keeps a training step's gradients within the range of f16.

The scale is halved by a call whose gradients overflow, and that call's step changes no parameter. After a long run of
calls that do not, it is doubled.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir import program, shaped
from ocannlc.formats.ir.data import Filled
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import LOSS_SCALE, Update, Weight, leaf_types
from ocannlc.formats.ir.refs import Namer, Ref, rename_refs
from ocannlc.formats.ir.shaped import Shaped, namer_for
from ocannlc.passes.common.dependence import function_of, sources_of
from ocannlc.passes.common.values import Builder, Value

_FIRST, _LEAST, _MOST = 2.0**16, 2.0**-8, 2.0**32
_CALLS_BEFORE_GROWTH = 2000
_STREAK = f"{LOSS_SCALE}_streak"


def _is_optimized(weight: Weight) -> bool:
    """Whether it is a parameter or a moment, which a skipped step keeps. Counters and sums of gradients go on."""
    name = weight.name or ""
    is_moment = name.startswith(program.TRAINING_PREFIX) and not name.startswith(program.GRADIENT_SUMS)
    return weight.dtype.is_float and (weight.trainable or is_moment)


def _scaled(entry: shaped.Entry, weights: Sequence[Weight], namer: Namer) -> shaped.Entry:
    """The last two weights are the scale, and the number of calls since it changed."""
    ends = [node for node in entry.nodes if function_of(node) == "scale_down"]
    if not any(function_of(node) in ("scale_up", "scale_down") for node in entry.nodes):
        return entry
    builder = Builder(leaf_types(weights, entry.inputs), (), namer)
    scale, streak = (builder.whole(weight.tensor) for weight in weights[-2:])
    builder.stem, renamed = "optimizer_loss_scale", dict[Ref, Ref]()

    def current(name: Ref) -> Ref:
        return renamed.get(name, name)

    # `grad` has written every gradient before the optimizer takes the first.
    first = entry.nodes.index(ends[0]) if ends else len(entry.nodes)
    for node in entry.nodes[:first]:
        value = builder.keep(rename_refs(node, current))
        if function_of(node) == "scale_up":
            renamed[node.name] = (value * scale.cast(node.dtype)).tensor
    if not ends:
        # A replica's gradients stay scaled until its update, so that all ranks judge the same sum.
        return replace(entry, nodes=tuple(builder.nodes.values()))
    gradients = {node.name: builder.whole(current(sources_of(node)[0])) for node in ends}
    scalars = next((port.dtype for port in entry.outputs if port.name == program.RATE), DType.F64)
    total = reduce(Value.__add__, (builder.reduce([g], (), ()).cast(scalars) for g in gradients.values()))
    # At the least scale the fault is not the scale's, and hiding it would stall the run in silence.
    fine = (total - total).apply("eq", 0).apply("or", scale.apply("le", _LEAST))
    for node in entry.nodes[first:]:
        if gradient := gradients.get(node.name):
            builder.stem = f"{node.name}_unscaled"
            renamed[node.name] = fine.where(gradient * (1 / scale).cast(node.dtype), 0).tensor
        else:
            builder.keep(rename_refs(node, current))
    counter = next((weight.tensor for weight in weights if weight.name == program.CALLS), None)
    step_is_fine, ends_step = fine, None
    if counter and entry.role is not program.Role.UPDATE:
        # With accumulation, the streak must reach back to the step's first call, so only its last may restart it.
        step_is_fine = fine.apply("and", builder.whole(counter) <= streak)
        ends_step = builder.whole(next(u.tensor for u in entry.updates if u.weight == counter)).apply("eq", 0)
    guarded, updates = {weight.tensor for weight in weights if _is_optimized(weight)}, []
    for update in entry.updates:
        builder.stem, new = f"{update.tensor}_guarded", builder.whole(update.tensor)
        new = step_is_fine.where(new, builder.whole(update.weight)) if update.weight in guarded else new
        updates.append(Update(update.weight, new.tensor))
    builder.stem = "optimizer_loss_scale"
    run = fine.where(streak + 1, 0)
    grows = run > _CALLS_BEFORE_GROWTH - 1
    grows = grows.apply("and", ends_step) if ends_step else grows
    next_scale = fine.where(grows.where((scale * 2).apply("min", _MOST), scale), scale * 0.5)
    updates += [Update(scale.tensor, next_scale.tensor), Update(streak.tensor, grows.where(0, run).tensor)]
    return replace(entry, nodes=tuple(builder.nodes.values()), updates=tuple(updates))


def with_loss_scaling(model: Shaped) -> Shaped:
    if not any(function_of(node) == "scale_down" for entry in model.entries for node in entry.nodes):
        return model
    if taken := {LOSS_SCALE, _STREAK}.intersection(weight.name for weight in model.weights):
        raise InputError(f"training in f16 needs the name {min(taken)}, and the model has a parameter of that name")
    namer = namer_for(model)
    state = ((LOSS_SCALE, DType.F32, _FIRST), (_STREAK, DType.I64, 0.0))
    added = (Weight(name, namer(name), dtype, (), "|->", Filled(start), False) for name, dtype, start in state)
    weights = (*model.weights, *added)
    return Shaped(weights, tuple(_scaled(entry, weights, namer.copy()) for entry in model.entries))
