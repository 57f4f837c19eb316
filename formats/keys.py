"""The schema of the settings: it gives the checks, `ocannlc config` and the manual's table."""

import math
import os
from collections.abc import Callable
from pathlib import Path

from ocannlc.formats.errors import suggestion
from ocannlc.formats.frozen import frozen
from ocannlc.formats.host import usable_cores

Value = bool | int | float | str
MAX_THREADS = 1024


@frozen
class Key:
    """`parse` raises ValueError with what it expected. Once `used_by` has run, the value is fixed."""

    default: Callable[[], Value]
    parse: Callable[[str], Value]
    used_by: str
    meaning: str
    # Whether a command that runs the program may still choose another value.
    at_run_time: bool = False


def _choice(*choices: str) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        if text not in choices:
            hint = suggestion(text.lower(), choices)
            raise ValueError(f"one of {', '.join(choices)}{hint if 'mean' in hint else ''}")
        return text

    return parse


def _whole(least: int, most: int) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        if not (text.isascii() and text.isdigit() and least <= int(text[:30]) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def _seconds(text: str) -> Value:
    try:
        if 0 < (value := float(text.removesuffix("s"))) < math.inf:
            return value
    except ValueError:
        pass
    raise ValueError("a number of seconds above 0")


def _switch(text: str) -> Value:
    if text.lower() in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        return text.lower() in ("true", "yes", "on", "1")
    raise ValueError("true or false")


def _text(text: str) -> Value:
    if not text:
        raise ValueError("a value")
    return text


def _cache_folder() -> Value:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ocannlc")


KEYS = {
    "backend": Key(lambda: "cpu", _choice("cpu", "opencl", "cuda", "hip", "metal"), "schedule", "Where the code runs."),
    "threads": Key(
        usable_cores,
        _whole(1, MAX_THREADS),
        "schedule",
        "Threads that a call uses. `run`, `bench` and `oc.load` may change it.",
        at_run_time=True,
    ),
    "cpu.target": Key(
        lambda: "host",
        _text,
        "schedule",
        "`host`, `x86-64-v2`, `x86-64-v3`, `x86-64-v4`, `aarch64`, or LLVM's name of a processor.",
    ),
    "schedule.search": Key(
        lambda: "model", _choice("model", "none", "measure", "exhaustive"), "schedule", "How the schedule is chosen."
    ),
    "schedule.budget": Key(lambda: 60.0, _seconds, "schedule", "Seconds that `measure` may spend."),
    "numerics.reorder": Key(lambda: True, _switch, "schedule", "Whether a schedule may reorder sums."),
    "precision.storage": Key(
        lambda: "source",
        _choice("source", "bf16", "f16", "e4m3", "e5m2"),
        "lower",
        "The type of weights and intermediates.",
    ),
    "precision.compute": Key(
        lambda: "f32", _choice("f32", "native", "tf32"), "schedule", "The arithmetic used on 16-bit data."
    ),
    "seed": Key(lambda: 0, _whole(0, (1 << 63) - 1), "shapes", "Seeds initialisers and dropout."),
    "cache.dir": Key(_cache_folder, _text, "", "Where compiled kernels are kept. It is not stored in IR."),
}


def variable_of(key: str) -> str:
    return "OCANNLC_" + key.upper().replace(".", "_")
