"""The learning rate, computed from the step counter."""

import math
from collections.abc import Callable

from ocannlc.formats.config.settings import Settings
from ocannlc.passes.common.values import Value

# schedule: the share of the way from the final rate to the base one, given the progress through the decay
_DECAYS: dict[str, Callable[[Value], Value]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: ((progress * math.pi).apply("cos") + 1) * 0.5,
    "wsd": lambda progress: 1 - progress.apply("sqrt"),
}


def learning_rate(step: Value, total: Value | None, settings: Settings) -> Value:
    """`step` counts from 0, and `total` is None for a constant rate. Past the total, the rate stays at its end."""
    base, warmup, schedule = (
        settings.number("train.lr"),
        settings.whole("train.warmup"),
        settings.text("train.schedule"),
    )
    rate = step.builder.constant(base, step.dtype)
    if total is not None:
        start = step.builder.constant(warmup, step.dtype)
        if schedule == "wsd":
            start = (total * (1 - settings.number("train.decay_frac"))).apply("floor")
        progress = ((step - start) / (total - start).apply("max", 1)).apply("max", 0).apply("min", 1)
        final = base * settings.number("train.final_frac")
        rate = _DECAYS[schedule](progress) * (base - final) + final
    return (step < warmup).where((step + 1) * base / warmup, rate) if warmup else rate
