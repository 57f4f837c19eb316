"""The learning rate, computed from the step counter."""

import math
from collections.abc import Callable
from fractions import Fraction

from ocannlc.formats.config.settings import Settings
from ocannlc.passes.common.values import Value

# schedule: the share of the way from the final rate to the base one, given the progress through the decay
_DECAYS: dict[str, Callable[[Value], Value]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: ((progress * math.pi).apply("cos") + 1) * 0.5,
    "wsd": lambda progress: 1 - progress.apply("sqrt"),
}


def _decay_start(total: Value, decay_frac: float) -> Value:
    """floor((1 - decay_frac) * total), in integers: in floats (1 - 0.8) * 10 is just under 2."""
    steady = 1 - Fraction(decay_frac).limit_denominator(10**9)
    # In two parts, so that no product overflows.
    whole, rest = total / steady.denominator, total.apply("rem", steady.denominator)
    return whole * steady.numerator + rest * steady.numerator / steady.denominator


def learning_rate(step: Value, total: Value | None, settings: Settings) -> Value:
    """The rate at `step`, which counts from 0. It decays until the step `total`, or is constant if that is None."""
    base, warmup = settings.number("train.lr"), settings.whole("train.warmup")
    schedule = settings.text("train.schedule")
    rate = step.builder.constant(base, step.dtype)
    if total is not None:
        start = step.builder.constant(warmup, step.dtype)
        if schedule == "wsd":
            start = _decay_start(total, settings.number("train.decay_frac")).cast(step.dtype)
        progress = ((step - start) / (total.cast(step.dtype) - start).apply("max", 1)).apply("max", 0).apply("min", 1)
        final = base * settings.number("train.final_frac")
        rate = _DECAYS[schedule](progress) * (base - final) + final
    return (step < warmup).where((step + 1) * base / warmup, rate) if warmup else rate
