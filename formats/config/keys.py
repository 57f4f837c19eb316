"""The schema of the settings: it gives the checks, `ocannlc config` and the manual's table."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ocannlc.formats.errors import suggestion
from ocannlc.formats.frozen import frozen
from ocannlc.formats.targets.host import usable_cores

Value = bool | int | float | str
MAX_THREADS = 1024
MAX_STEPS = 1 << 50
AUTO, NONE = "auto", "none"
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NARROW = ("bf16", "f16", "e4m3", "e5m2")


@frozen
class Key:
    """`parse` raises ValueError with what it expected. Once `used_by` has run, the value is fixed."""

    # The default, or a function that finds it on this machine.
    usual: Value | Callable[[], Value]
    parse: Callable[[str], Value]
    used_by: str
    meaning: str
    # Whether a command that runs the program may still choose another value.
    at_run_time: bool = False

    def default(self) -> Value:
        return self.usual() if callable(self.usual) else self.usual


def _choice(*choices: str) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        if text not in choices:
            hint = suggestion(text.lower(), choices)
            raise ValueError(f"one of {', '.join(choices)}{hint if hint.endswith('?') else ''}")
        return text

    return parse


def _whole(least: int, most: int) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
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
        upper = "" if most == math.inf else f" to below {most:g}" if below else f" to {most:g}"
        raise ValueError(f"a number from {least:g}{upper}")

    return parse


def _or_auto(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    return lambda text: text if text == AUTO else parse(text)


def _switch(text: str) -> Value:
    if (found := (SWITCHES | {"1": True, "0": False}).get(text.lower())) is None:
        raise ValueError("true or false")
    return found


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
    "backend": Key("cpu", _choice("cpu", "opencl", "cuda", "hip", "metal"), "schedule", "Where the code runs."),
    "threads": Key(
        usable_cores,
        _whole(1, MAX_THREADS),
        "schedule",
        "Threads that a call uses. `run`, `bench` and `oc.load` may change it.",
        at_run_time=True,
    ),
    "cpu.target": Key(
        "host",
        _text,
        "schedule",
        "`host`, `x86-64-v2`, `x86-64-v3`, `x86-64-v4`, `aarch64`, or LLVM's name of a processor.",
    ),
    "cpu.machine": Key(
        NONE, _text, "schedule", "A YAML file that describes the machine, as `ocannlc machine` prints one."
    ),
    "gpu.arch": Key(
        AUTO, _text, "schedule", "`auto` is the device's. Otherwise `sm_80`, `gfx1100` or another described GPU."
    ),
    "schedule.search": Key(
        "model", _choice("model", "none", "measure", "exhaustive"), "schedule", "How the schedule is chosen."
    ),
    "schedule.budget": Key(60.0, _seconds, "schedule", "Seconds that `measure` may spend."),
    "memory.budget": Key(
        NONE, _memory, "schedule", "The most transient memory for a call, in bytes with `K`, `M` or `G`."
    ),
    "numerics.reorder": Key(True, _switch, "schedule", "Whether a schedule may reorder sums."),
    "numerics.winograd": Key(True, _switch, "schedule", "Whether reordering may go as far as Winograd's convolution."),
    "precision.storage": Key("source", _choice("source", *_NARROW), "lower", "The type of weights and intermediates."),
    "precision.weights": Key("none", _weight_rules, "lower", "The types of single weights: `GLOB=TYPE,...`."),
    "precision.compute": Key(
        "f32", _choice("f32", "native", "tf32"), "schedule", "The arithmetic used on 16-bit data."
    ),
    "seed": Key(0, _whole(0, (1 << 63) - 1), "shapes", "Seeds initialisers, dropout and shuffling."),
    "train.loss": Key(
        AUTO, _text, "grad", "The output to differentiate, as `--of` sets it. `auto` is `loss`, or the only one."
    ),
    "train.optimizer": Key("none", _choice("none", "sgd", "adam", "adamw"), "grad", "As `--optimizer` sets it."),
    "train.lr": Key(1e-3, number_in(0), "grad", "The base learning rate."),
    "train.schedule": Key(
        "constant", _choice("constant", "linear", "cosine", "wsd"), "grad", "How the learning rate decays."
    ),
    "train.warmup": Key(0, _whole(0, MAX_STEPS), "grad", "Steps over which the learning rate rises."),
    "train.total_steps": Key(
        AUTO, _or_auto(_whole(1, MAX_STEPS)), "grad", "The step at which the decay ends. `auto` is `train --steps`."
    ),
    "train.final_frac": Key(0.0, number_in(0, 1), "grad", "The share of the base rate that a decay ends at."),
    "train.decay_frac": Key(0.2, number_in(0, 1), "grad", "The share of the steps over which `wsd` decays."),
    "train.momentum": Key(0.0, number_in(0, 1), "grad", "SGD's momentum."),
    "train.nesterov": Key(False, _switch, "grad", "Whether that momentum is Nesterov's."),
    "train.beta1": Key(0.9, number_in(0, 1, below=True), "grad", "Adam's decay of the mean gradient."),
    "train.beta2": Key(0.999, number_in(0, 1, below=True), "grad", "Adam's decay of the mean squared gradient."),
    "train.eps": Key(1e-8, number_in(0), "grad", "What Adam adds to its denominator."),
    "train.weight_decay": Key(AUTO, _or_auto(number_in(0)), "grad", "`auto` is 0.01 for `adamw`, and otherwise 0."),
    "train.clip_norm": Key(0.0, number_in(0), "grad", "The most that the gradients' joint norm may be. 0 is off."),
    "train.accumulate": Key(1, _whole(1, 1 << 20), "grad", "Calls whose mean gradient makes one step."),
    "train.scalars": Key(
        "f64", _choice("f64", "f32"), "grad", "The type of the learning rate, bias corrections and norm."
    ),
    "train.replicas": Key(1, _whole(1, 1 << 20), "grad", "The MPI ranks that take each step together."),
    "train.reduce": Key("mean", _choice("mean", "sum"), "grad", "How the ranks' losses make that of the global batch."),
    "train.bucket": Key(2 << 20, _bucket, "train", "The bytes of gradients that the ranks sum at a time."),
    "train.overlap": Key(
        AUTO, _or_auto(_switch), "train", "Whether they sum during the backward pass. `auto` times both ways."
    ),
    "train.shuffle": Key(True, _switch, "train", "Whether each pass over the data has an order of its own."),
    "train.checkpoint_every": Key(
        AUTO, _or_auto(_whole(1, MAX_STEPS)), "train", "Steps between checkpoints. `auto` is once a minute."
    ),
    "train.eval_every": Key(
        AUTO, _or_auto(_whole(1, MAX_STEPS)), "train", "Steps between evaluations. `auto` is ten in a run."
    ),
    "gpu.device": Key(AUTO, _text, "", "A number or a part of a name from `ocannlc devices`. It is not stored in IR."),
    "cache.dir": Key(_cache_folder, _text, "", "Where compiled kernels are kept. It is not stored in IR."),
}


def variable_of(key: str) -> str:
    return "OCANNLC_" + key.upper().replace(".", "_")
