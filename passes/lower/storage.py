"""Narrow storage: chooses each weight's type, and has the entries rewritten to match."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from math import prod

from ocannlc.formats.config.keys import weight_rules
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError, suggestion
from ocannlc.formats.ir.data import Filled
from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Shaped, namer_for
from ocannlc.passes.lower.integer_weights import INTEGERS, groupings, with_integer_weights
from ocannlc.passes.lower.loss_scaling import with_loss_scaling
from ocannlc.passes.lower.roles import Roles, must_stay_exact, overwritten_by
from ocannlc.passes.lower.rounding import Plan, with_roundings

# `lower` reads the values of weights up to this size: biases, scales and the like.
_MOST_CELLS_READ = 1 << 16


def _requests(weights: Sequence[Weight], rules: str) -> dict[Ref, str]:
    """The types asked for by name. The setting overrides the model, and a later glob an earlier one."""
    asked = {weight.tensor: str(weight.storage) for weight in weights if weight.storage}
    named = {weight.name: weight.tensor for weight in weights if weight.name and weight.dtype.widened is DType.F32}
    for glob, dtype in weight_rules(rules):
        if not (found := [tensor for name, tensor in named.items() if name == glob or fnmatchcase(name, glob)]):
            raise ConfigError(
                f"precision.weights: {glob} matches no weight of f32 or narrower{suggestion(glob, named)}"
            )
        asked |= dict.fromkeys(found, dtype)
    return asked


def _unscaled(dtype: DType) -> DType:
    """Eight bits are too few without a scale, and only fixed values have one."""
    return DType.BF16 if dtype.size == 1 else dtype


def _would_underflow(weight: Weight, dtype: DType) -> bool:
    """Trained models have biases of 1e-9, which f16 cannot hold. A large weight like that is refused when stored."""
    if dtype is not DType.F16 or weight.data is None or prod(weight.shape) > _MOST_CELLS_READ:
        return False
    from ocannlc.formats.tensors.narrowing import is_too_small_for

    return is_too_small_for(weight, dtype)


def _by_role(weight: Weight, storage: DType, entries: Sequence[Roles]) -> DType:
    tensor = weight.tensor
    if prod(weight.shape) < 2 or must_stay_exact(tensor, entries):
        return weight.dtype
    if not any(tensor in roles.multiplied for roles in entries):
        is_table = any(tensor in roles.tables for roles in entries)
        if not (weight.name or is_table):
            return weight.dtype
        storage = storage if is_table else _unscaled(storage)
    return storage if storage.size < weight.dtype.size and not _would_underflow(weight, storage) else weight.dtype


def _state(program: Shaped, entries: Sequence[Roles]) -> tuple[set[Ref], set[Ref]]:
    """The weights that calls change, and among them those that do more than have rows replaced, as a cache has."""
    state, accumulating = set(), set()
    for entry, roles in zip(program.entries, entries, strict=True):
        for update in entry.updates:
            state.add(update.weight)
            if update.tensor not in roles.nodes or overwritten_by(roles.nodes[update.tensor]) != update.weight:
                accumulating.add(update.weight)
    return state, accumulating


def with_storage(program: Shaped, settings: Settings) -> Shaped:
    """The same program with every change of type written out."""
    setting = settings.text("precision.storage")
    requests, storage = _requests(program.weights, settings.text("precision.weights")), BY_NAME.get(setting)
    asked = {tensor: BY_NAME[name] for tensor, name in requests.items() if name not in INTEGERS}
    if not INTEGERS.keys().isdisjoint((setting, *requests.values())):
        entries = [Roles(program.weights, entry) for entry in program.entries]
        state, accumulating = _state(program, entries)
        if setting in INTEGERS:
            caches = (w.tensor for w in program.weights if w.tensor in state - accumulating and w.dtype is DType.F32)
            asked = dict.fromkeys(caches, DType.BF16) | asked
        program = with_integer_weights(program, entries, groupings(program.weights, entries, setting, requests, state))
    if not (storage or asked or any(weight.dtype.is_narrow for weight in program.weights)):
        return program
    if storage is DType.F16:
        program = with_loss_scaling(program)
    entries = [Roles(program.weights, entry) for entry in program.entries]
    (state, accumulating), namer = _state(program, entries), namer_for(program)
    weights, scales = [], []
    for weight in program.weights:
        dtype = asked.get(weight.tensor, weight.dtype)
        if storage and weight.tensor not in asked and weight.dtype.widened is DType.F32:
            dtype = _by_role(weight, storage, entries)
        # Rounding would eat an accumulator's small changes. A master weight is rounded where it is multiplied.
        if dtype is not weight.dtype and weight.tensor not in accumulating:
            weight = weight.retyped(_unscaled(dtype) if weight.tensor in state else dtype)
            if weight.dtype.size == 1:
                scales.append(Weight(None, namer(f"{weight.tensor}_scale"), DType.F32, (), "|->", Filled(1.0), False))
                weight = replace(weight, scale=scales[-1].tensor)
        weights.append(weight)
    operands = {tensor: _unscaled(dtype) for tensor, dtype in asked.items()}
    plan = Plan((*weights, *scales), frozenset(state), storage and _unscaled(storage), operands)
    rewritten = (with_roundings(*pair, plan, namer.copy()) for pair in zip(program.entries, entries, strict=True))
    return Shaped(plan.weights, tuple(rewritten))
