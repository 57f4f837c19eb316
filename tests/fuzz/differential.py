"""A random model, under random settings and schedules and between guard pages, against the reference evaluator."""

import random
from dataclasses import dataclass

import numpy as np

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.check.comparison import check_outputs
from ocannlc.check.tolerances import default_tolerance, loosest, output_tolerances
from ocannlc.check.updates import state_of, update_problem
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.runtime.reference.program import ReferenceProgram
from tests.fuzz.families import FAMILIES
from tests.fuzz.guards import GuardedGpuProgram, GuardedProgram
from tests.support import TARGETS
from tests.support.gpu.blockings import reblocked
from tests.support.schedules import drawn_schedule, edited
from tests.support.torch_twin import gradients_of, torch_values

BACKENDS = ("cpu",) * 14 + ("opencl",) * 3 + ("cuda", "hip", "metal")
ARCHS = {"opencl": ["generic"], "cuda": ["sm_80", "sm_89", "sm_90"], "hip": ["gfx90a", "gfx1100"], "metal": ["apple7"]}
# As a share of a tensor's largest value.
WIDE_TOLERANCE = 3e-5
OPTIMIZERS = (
    {"train.optimizer": "sgd"},
    {"train.optimizer": "sgd", "train.momentum": 0.9, "train.nesterov": True, "train.weight_decay": 0.1},
    {"train.optimizer": "sgd", "train.clip_norm": 0.1, "train.accumulate": 2},
    {"train.optimizer": "adamw", "train.eps": 1e-4},
)


@dataclass
class Case:
    family: str
    seed: int
    backend: str
    job: str
    storage: str
    schedule: str
    # Whether the back end's own device runs it, which has no guard pages.
    on_card: bool = False

    def __str__(self):
        return f"{self.backend} {self.job} {self.storage} {self.schedule}"


def draw(family, seed, backend=None):
    choose = random.Random(f"{family} {seed}")
    drawn = choose.choice(BACKENDS)
    job = choose.choice(("inference",) * 3 + ("gradient",) * 3 + ("step",))
    storage = choose.choice(("source",) * 8 + ("bf16", "f16", "e4m3", "e5m2")[: 4 if job == "inference" else 2])
    if family == "bands":
        return Case(
            family, seed, backend or "cuda", job, choose.choice(("bf16", "f16")) if seed % 3 else "source", "searched"
        )
    if family == "products":
        return Case(family, seed, backend or choose.choice(("cuda", "opencl")), job, storage, "searched")
    return Case(family, seed, backend or drawn, job, storage, choose.choice(("searched", "drawn", "retiled")))


def _with_loss(model, inputs, seed):
    """The distance from random targets: it does not cancel, and gives each cell a gradient of its own."""
    plain, numbers = oc.compile(model, reference=True), np.random.default_rng(seed)
    outputs, loss = model if isinstance(model, dict) else oc.from_onnx(model), 0
    for name, port in plain.outputs.items():
        inputs[f"target_{name}"] = numbers.standard_normal(port.shape).astype(np.float32)
        loss += nn.mean((outputs[name] - oc.input(f"target_{name}", port.rows)) ** 2)
    return {"loss": loss}


def drawn_keys(case, choose):
    keys = {
        "threads": choose.choice((1, 2, 5)),
        "cpu.target": choose.choice(TARGETS),
        "schedule.search": choose.choice(("model", "model", "model", "none")),
        "numerics.reorder": choose.random() < 0.8,
        "precision.storage": case.storage,
    }
    rare = random.Random(-case.seed - 1)
    if case.backend != "cpu":
        # Only the latest takes f32 on its tensor cores.
        is_large_f32 = case.family in ("bands", "products") and case.storage == "source"
        arch = rare.choice(ARCHS[case.backend][-1 if is_large_f32 else 0 :])
        keys |= {"backend": case.backend, "gpu.arch": "auto" if case.on_card else arch}
        keys |= {"precision.compute": "native"} if is_large_f32 else {}
    if case.schedule == "searched" and rare.random() < 0.3:
        keys["memory.budget"] = "minimize"
    if case.storage in ("bf16", "f16") and case.backend == "cpu" and rare.random() < 0.3:
        keys["precision.compute"] = "native"
    return keys


def prepared(case):
    """The model as it was drawn, the shaped unit, the settings and the inputs."""
    choose = random.Random(case.seed)
    drawn, inputs = FAMILIES[case.family](case.seed)
    model, keys = drawn, drawn_keys(case, choose)
    wrt, varied = [], [name for name, array in inputs.items() if array.dtype.kind == "f"]
    if case.job != "inference":
        model = _with_loss(model, inputs, case.seed)
        plain = oc.compile(model, reference=True)
        trained = [name for name in plain.trainable_params if plain.weights[name].ndim]
        if case.job == "step" and trained:
            keys |= choose.choice(OPTIMIZERS) | {"train.lr": 0.01, "train.scalars": "f32"}
            wrt = trained
        else:
            names = [name for name in varied if name in plain.inputs] + trained
            case.job, wrt = "gradient", choose.choice((names, names, choose.sample(names, (len(names) + 1) // 2)))
    settings = resolve(Request(keys))
    shaped = driver.shapes(driver.frontend(model, settings, {}, None), settings, {})
    return drawn, driver.grad(shaped, settings, wrt) if wrt else shaped, settings, inputs


def scheduled(case, shaped, settings):
    affine = driver.lower(shaped, settings)
    if case.schedule == "searched":
        return driver.schedule(affine, settings)
    unit = drawn_schedule(affine, settings, case.seed)
    retiled = edited if case.backend == "cpu" else reblocked
    return retiled(unit, random.Random(case.seed)) if case.schedule == "retiled" else unit


def _largest(values):
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def _cancels(got, wanted):
    """Terms of about 1 whose sum is zero leave only f64's rounding in the reference, and f32's in the program."""
    return _largest(wanted) < 1e-14 and np.abs(got).max(initial=0) < 1e-6


def _compare(got, wanted, limits, unrounded):
    """A gradient may cancel to nothing, as that of the keys' bias does. It still carries the rounding of the others."""
    others = max((_largest(values) for name, values in wanted.items() if name.startswith("grad.")), default=0) / 10
    for name, values in wanted.items():
        if name.startswith("grad.") and others < 1e-14 and _cancels(got[name], values):
            continue
        floor, rms = others * name.startswith("grad."), limits[name].rms
        if rms and not (floor and _largest(unrounded[name]) < WIDE_TOLERANCE * floor):
            check_outputs(got, {name: values}, limits)
        else:
            assert got[name].shape == values.shape, name
            bound = (rms or WIDE_TOLERANCE) * max(_largest(values), floor)
            np.testing.assert_allclose(got[name], values, rtol=0, atol=bound, err_msg=name)


def _by_pytorch(model, inputs, outputs):
    """The reference evaluator starts after the importer, `shapes` and `grad`, so it cannot check those."""
    varied = [name.removeprefix("grad.") for name in outputs if name.startswith("grad.")]
    values = torch_values(model, inputs, varied)
    if "loss" not in outputs:
        return {name: values[name].numpy() for name in outputs}
    loss = sum(((values[port.name] - values[f"target_{port.name}"]) ** 2).mean() for port in model.graph.output)
    gradients = gradients_of(loss, values, varied)
    return {"loss": loss.detach().numpy()} | {f"grad.{name}": gradients[name] for name in varied}


def check_calls(guarded, settings, calls):
    """Each call is its inputs, and the outputs that they give before any rounding to a storage type."""
    reference, noise = driver.runnable(guarded.program.unit, settings, reference=True), set()
    limits = output_tolerances(reference, reference.entries[0], settings, None, None)
    for inputs, unrounded in calls:
        before = state_of(guarded.program, reference.entries)
        reference.write_weights(list(before.items()))
        _compare(guarded(**inputs), reference(**inputs), limits, unrounded)
        after = [state_of(program, reference.entries) for program in (guarded.program, reference)]
        # An optimizer's mean of such a gradient holds nothing but rounding, in the next call too.
        noise |= {weight for weight, got in after[0].items() if got.any() and _cancels(got, after[1][weight])}
        states = ({weight: state[weight] for weight in state if weight not in noise} for state in (before, *after))
        assert not (problem := update_problem(*states, loosest(limits.values()))), problem


class _Unguarded:
    def __init__(self, scheduled, settings, *, at_end):
        self.program = driver.runnable(driver.codegen(scheduled, settings), settings)

    def __call__(self, **inputs):
        return self.program(**inputs)


def check(case):
    model, shaped, settings, given = prepared(case)
    inputs = {port.name: given[port.name] for port in shaped.program.entries[0].inputs}
    unrounded = ReferenceProgram(shaped)(**inputs)
    if not isinstance(model, dict):
        _compare(
            unrounded, _by_pytorch(model, given, unrounded), dict.fromkeys(unrounded, default_tolerance(())), unrounded
        )
    unit = scheduled(case, shaped, settings)
    # A GPU's source takes too long to compile twice.
    guard, ends = (GuardedProgram, (True, False)) if case.backend == "cpu" else (GuardedGpuProgram, [case.seed % 3 > 0])
    guard = _Unguarded if case.on_card else guard
    for at_end in ends:
        check_calls(guard(unit, settings, at_end=at_end), settings, [(inputs, unrounded)] * (1 + (case.job == "step")))
    return "right"
