"""The settings' keys, and parsers of their values. docs/reference/settings.md says what each key means.

A parser raises ValueError with what it expected.
"""

import math
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ocannlc.formats.errors import suggestion
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.indexing.symbolic import LARGEST_SIZE
from ocannlc.formats.targets.host import usable_cores

Value = bool | int | float | str
YAML_VERSION = 1
MAX_THREADS = 1024
MAX_STEPS = 1 << 50
AUTO, NONE = "auto", "none"
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NARROW = ("bf16", "f16", "e4m3", "e5m2", "int8", "int4")


@frozen
class Key:
    # The default, or a function that finds it on this machine.
    usual: Value | Callable[[], Value]
    parse: Callable[[str], Value]
    # The pass after which the value is fixed. With none, it is not stored in IR.
    used_by: str

    def default(self) -> Value:
        return self.usual() if callable(self.usual) else self.usual


def _choice(*choices: str) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        if text not in choices:
            hint = suggestion(text.lower(), choices)
            raise ValueError(f"one of {', '.join(choices)}{hint if hint.endswith('?') else ''}")
        return text

    return parse


def whole_in(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text[:30]) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def _seconds(text: str) -> Value:
    with suppress(ValueError):
        if 0 < (value := float(text.removesuffix("s"))) < math.inf:
            return value
    raise ValueError("a number of seconds above 0")


def number_in(least: float, most: float = math.inf, *, below: bool = False) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        with suppress(ValueError):
            if least <= (value := float(text)) <= most and value != (most if below else math.inf):
                return value
        if most == math.inf:
            raise ValueError(f"a finite number from {least:g}")
        raise ValueError(f"a number from {least:g} to {'below ' if below else ''}{most:g}")

    return parse


def _or_auto(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    return lambda text: text if text == AUTO else parse(text)


def parse_switch(text: str) -> bool:
    if (found := _SWITCHES.get(text.lower())) is None:
        raise ValueError("true or false")
    return found


def parse_sizes(text: str) -> list[int | range]:
    """The variants of a named size: each a number, or a range such as `1..512` or `1..` within which it is free."""
    sizes: list[int | range] = []
    for part in text.split(","):
        if not (found := re.fullmatch(r"\s*(\d{1,18})\s*(\.\.\s*(\d{0,18})\s*)?", part, re.ASCII)):
            raise ValueError("a whole number, a range such as 1..512, or several with commas")
        least, most = int(found[1]), int(found[3] or LARGEST_SIZE)
        if found[2] and not least <= most <= LARGEST_SIZE:
            raise ValueError(f"a range that rises, to at most {LARGEST_SIZE}")
        sizes.append(range(least, most + 1) if found[2] else least)
    return sizes


def show_sizes(sizes: Iterable[int | range]) -> str:
    return ",".join(f"{each[0]}..{each[-1]}" if isinstance(each, range) else str(each) for each in sizes)


def _memory(text: str) -> Value:
    if found := re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) ?(?:([KMG])(?:i?B)?|B)?", text, re.ASCII | re.IGNORECASE):
        whole, _, part = found[1].partition(".")
        size: int = (int(whole + part) << 10 * " KMG".index((found[2] or " ").upper())) // 10 ** len(part)
        if size < 1 << 62 and (found[2] or not part):
            return size
    if text in (NONE, "minimize"):
        return text
    raise ValueError("none, minimize, or bytes with K, M or G, such as 64M")


def _bucket(text: str) -> Value:
    with suppress(ValueError):
        if isinstance(size := _memory(text), int) and 1 << 10 <= size <= 1 << 30:
            return size
    raise ValueError("bytes from 1K to 1G, such as 4M")


def _text(text: str) -> Value:
    if not text:
        raise ValueError("a value")
    return text


def weight_rules(text: str) -> list[tuple[str, str]]:
    """Each glob of `precision.weights`, and its type."""
    parts = [] if text == "none" else [part.rpartition("=") for part in text.split(",")]
    return [(glob.strip(), dtype.strip()) for glob, _, dtype in parts]


def _weight_rules(text: str) -> Value:
    if not all(glob and dtype in ("f32", *_NARROW) for glob, dtype in weight_rules(text)):
        raise ValueError(f"none, or GLOB=TYPE with commas between them, and each type one of f32, {', '.join(_NARROW)}")
    return text


def _cache_folder() -> Value:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ocannlc")


KEYS = {
    "backend": Key("cpu", _choice("cpu", "opencl", "cuda", "hip", "metal"), "schedule"),
    "threads": Key(usable_cores, whole_in(1, MAX_THREADS), "schedule"),
    "cpu.target": Key("host", _text, "schedule"),
    "cpu.machine": Key(NONE, _text, "schedule"),
    "gpu.arch": Key(AUTO, _text, "schedule"),
    "schedule.search": Key("model", _choice("model", "none", "measure", "exhaustive"), "schedule"),
    "schedule.budget": Key(60.0, _seconds, "schedule"),
    "memory.budget": Key(NONE, _memory, "schedule"),
    "numerics.reorder": Key(True, parse_switch, "schedule"),
    "numerics.winograd": Key(True, parse_switch, "schedule"),
    "precision.storage": Key("source", _choice("source", *_NARROW), "lower"),
    "precision.weights": Key("none", _weight_rules, "lower"),
    "precision.compute": Key("f32", _choice("f32", "native", "tf32"), "schedule"),
    "seed": Key(0, whole_in(0, (1 << 63) - 1), "shapes"),
    "train.loss": Key(AUTO, _text, "grad"),
    "train.optimizer": Key("none", _choice("none", "sgd", "adam", "adamw"), "grad"),
    "train.lr": Key(1e-3, number_in(0), "grad"),
    "train.schedule": Key("constant", _choice("constant", "linear", "cosine", "wsd"), "grad"),
    "train.warmup": Key(0, whole_in(0, MAX_STEPS), "grad"),
    "train.total_steps": Key(AUTO, _or_auto(whole_in(1, MAX_STEPS)), "grad"),
    "train.final_frac": Key(0.0, number_in(0, 1), "grad"),
    "train.decay_frac": Key(0.2, number_in(0, 1), "grad"),
    "train.momentum": Key(0.0, number_in(0, 1), "grad"),
    "train.nesterov": Key(False, parse_switch, "grad"),
    "train.beta1": Key(0.9, number_in(0, 1, below=True), "grad"),
    "train.beta2": Key(0.999, number_in(0, 1, below=True), "grad"),
    "train.eps": Key(1e-8, number_in(0), "grad"),
    "train.weight_decay": Key(AUTO, _or_auto(number_in(0)), "grad"),
    "train.clip_norm": Key(0.0, number_in(0), "grad"),
    "train.accumulate": Key(1, whole_in(1, 1 << 20), "grad"),
    "train.scalars": Key("f64", _choice("f64", "f32"), "grad"),
    "train.replicas": Key(1, whole_in(1, 1 << 20), "grad"),
    "train.reduce": Key("mean", _choice("mean", "sum"), "grad"),
    "train.bucket": Key(2 << 20, _bucket, "train"),
    "train.overlap": Key(AUTO, _or_auto(parse_switch), "train"),
    "train.shuffle": Key(True, parse_switch, "train"),
    "train.checkpoint_every": Key(AUTO, _or_auto(whole_in(1, MAX_STEPS)), "train"),
    "train.eval_every": Key(AUTO, _or_auto(whole_in(1, MAX_STEPS)), "train"),
    "gpu.device": Key(AUTO, _text, ""),
    "cache.dir": Key(_cache_folder, _text, ""),
}


def variable_of(key: str) -> str:
    return "OCANNLC_" + key.upper().replace(".", "_")
