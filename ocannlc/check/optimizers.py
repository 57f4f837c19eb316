"""The optimizers' formulas in NumPy, as PyTorch defines them. They share no code with `grad`, which they check."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction

import numpy as np

from ocannlc.formats.config.settings import Settings
from ocannlc.formats.ir import program
from ocannlc.formats.ir.program import CALLS, GRADIENT_SUMS, LOSS_WEIGHT, STEP, TOTAL_STEPS
from ocannlc.formats.tensors.weights import Array

Arrays = dict[str, Array]

MOMENTUM, MEAN, SQUARE = (f"{program.TRAINING_PREFIX}{kind}." for kind in ("momentum", "mean", "square"))


def _total_steps(settings: Settings, state: Arrays) -> int:
    if settings.is_auto("train.total_steps"):
        return int(state.get(TOTAL_STEPS, 0))
    return settings.whole("train.total_steps")


def _decay_start(settings: Settings, total: int) -> int:
    if settings.text("train.schedule") == "wsd":
        return math.floor((1 - Fraction(settings.number("train.decay_frac")).limit_denominator()) * total)
    return settings.whole("train.warmup")


def _learning_rate(settings: Settings, step: int, total: int) -> float:
    base, warmup, start = settings.number("train.lr"), settings.whole("train.warmup"), _decay_start(settings, total)
    if step < warmup:
        return base * (step + 1) / warmup
    progress = min(max((step - start) / max(total - start, 1), 0), 1)
    left = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "wsd": 1 - math.sqrt(progress),
    }[settings.text("train.schedule")]
    final = base * settings.number("train.final_frac")
    return final + left * (base - final)


def _descend(settings: Settings, state: Arrays, name: str, gradient: Array, rate: float) -> Arrays:
    """The new values of one parameter, and of what the optimizer remembers of it."""
    optimizer, weight = settings.text("train.optimizer"), state[name]
    usual_decay = 0.01 if optimizer == "adamw" else 0
    decay = usual_decay if settings.is_auto("train.weight_decay") else settings.number("train.weight_decay")
    if optimizer == "adamw":
        weight = weight * (1 - rate * decay)
    elif decay:
        gradient = gradient + decay * weight
    if optimizer == "sgd":
        if not (momentum := settings.number("train.momentum")):
            return {name: weight - rate * gradient}
        velocity = momentum * state[MOMENTUM + name] + gradient
        direction = gradient + momentum * velocity if settings.switch("train.nesterov") else velocity
        return {name: weight - rate * direction, MOMENTUM + name: velocity}
    beta1, beta2, count = settings.number("train.beta1"), settings.number("train.beta2"), int(state[STEP]) + 1
    mean = beta1 * state[MEAN + name] + (1 - beta1) * gradient
    square = beta2 * state[SQUARE + name] + (1 - beta2) * gradient**2
    direction = mean / (1 - beta1**count) / (np.sqrt(square / (1 - beta2**count)) + settings.number("train.eps"))
    return {name: weight - rate * direction, MEAN + name: mean, SQUARE + name: square}


def after_a_call(settings: Settings, state: Arrays, gradients: Mapping[str, Array], divisor: Array | None) -> Arrays:
    """The weights that a call with these gradients changes, and the optimizer's outputs, by name.

    If the loss is a weighted mean, accumulated calls count by its `divisor`.
    """
    rate = _learning_rate(settings, int(state[STEP]), _total_steps(settings, state))
    new: Arrays = {program.RATE: np.asarray(rate)}
    if (count := settings.whole("train.accumulate")) > 1:
        terms = dict(gradients)
        if divisor is not None:
            terms = {name: gradient * divisor for name, gradient in gradients.items()} | {LOSS_WEIGHT: divisor}
        sums = {name: state[GRADIENT_SUMS + name] + term for name, term in terms.items()}
        new[CALLS] = (state[CALLS] + 1) % count
        if new[CALLS]:
            return new | {GRADIENT_SUMS + name: total for name, total in sums.items()}
        new |= {GRADIENT_SUMS + name: np.zeros_like(total) for name, total in sums.items()}
        gradients = {name: sums[name] / (sums.get(LOSS_WEIGHT, count) or 1) for name in gradients}
    if most := settings.number("train.clip_norm"):
        norm = new[program.GRADIENT_NORM] = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
        gradients = {name: gradient * np.minimum(most / (norm + 1e-6), 1) for name, gradient in gradients.items()}
    for name, gradient in gradients.items():
        new |= _descend(settings, state, name, gradient, rate)
    return new | {STEP: state[STEP] + 1}


def states_of_a_run(settings: Settings, first: Arrays, gradients: Mapping[str, Array]) -> Iterator[Arrays]:
    """The first state, and then made-up later ones: in each phase of the schedule, with a history in every buffer."""
    warmup, draw = settings.whole("train.warmup"), np.random.default_rng(0)
    total = _total_steps(settings, first) or warmup + 10
    yield (state := first | {TOTAL_STEPS: np.asarray(total)})
    state = state | {GRADIENT_SUMS + LOSS_WEIGHT: np.asarray(3.0)}
    for name, gradient in gradients.items():
        state = state | {kind + name: gradient * draw.uniform(-2, 2) for kind in (MOMENTUM, MEAN, GRADIENT_SUMS)}
        state[SQUARE + name] = gradient**2 * draw.uniform(1, 2)
    start, steps = _decay_start(settings, total), {1, max(warmup - 1, 1), max(warmup, 1)}
    if settings.text("train.schedule") != "constant":
        steps |= {start + 1, (2 * start + total) // 3, total - 1, total + 1}
    for step in sorted(steps):
        yield state | {STEP: np.asarray(step), CALLS: np.asarray(settings.whole("train.accumulate") - 1)}
