"""A random model with some of its sizes freed. It is compiled once, and called between guard pages at several sizes."""

import random
from contextlib import suppress
from math import prod

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.calls import sizes_from, specialised, symbols_for
from ocannlc.formats.ir.indexing.symbolic import Undecided, value_at
from ocannlc.runtime.reference.program import ReferenceProgram
from tests.fuzz import differential
from tests.fuzz.families import FAMILIES
from tests.fuzz.guards import GuardedProgram
from tests.fuzz.networks import networks

SIZES = (0, 1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 33, 48, 70, 129, 257, 600)
CALLS, MOST_CELLS = 6, 150_000
# The families that each takes in turn.
FUZZERS = {
    "sizes": ("programs", "programs", "layers", "programs", "convolutions", "programs", "attention"),
    "batches": ("networks",),
    "images": ("images",),
}


def draw(fuzzer, seed, backend=None):
    families = FUZZERS[fuzzer]
    return differential.draw(families[seed % len(families)], seed, "cpu")


def _layers(choose):
    """A model in the tensor language, and the sizes of its input."""
    width = choose.choice((3, 8, 17, 32))
    if choose.random() < 0.5:
        x = nn.layer_norm(oc.input("x", f"batch,length|{width}"), "norm")
        heads, depth = choose.randint(1, 3), choose.choice((2, 8, 18))
        y = nn.multi_head_attention(x, "attention", heads, depth, causal=choose.random() < 0.7, rotary=depth > 2)
        return {"out": y}, {"x": ("batch", "length", width)}
    y = oc.input("x", f"batch|height,width,{width}")
    for layer in range(choose.randint(1, 2)):
        window, padded = choose.choice((3, 3, 5)), choose.random() < 0.7
        y = oc.tanh(nn.conv2d(y, f"conv{layer}", choose.choice((1, 5, 16, 33)), window, padded=padded))
    return {"out": y}, {"x": ("batch", "height", "width", width)}


def _with_declared_sizes(model):
    """The model with its outputs' shapes left open, and its inputs' sizes."""
    for port in model.graph.output:
        port.type.tensor_type.ClearField("shape")
    shapes = {port.name: port.type.tensor_type.shape.dim for port in model.graph.input}
    return model, {name: [size.dim_param or size.dim_value for size in shape] for name, shape in shapes.items()}


def _images(seed, choose):
    """A network whose sides are free, or all but one. Half have a free batch too."""
    model = networks(seed, of_any_size=True)[0]
    batch, _, *sides = model.graph.input[0].type.tensor_type.shape.dim
    free = [*choose.choice((sides, sides, sides[:1], sides[-1:])), *choose.choice(([], [batch]))]
    for number, size in enumerate(free):
        size.dim_param = f"size{number}"
    return _with_declared_sizes(model)


def freed(family, seed):
    """A model, and its inputs' sizes. Axes of one length get one name, or sometimes each a name of its own."""
    choose = random.Random(seed)
    if family == "images":
        return _images(seed, choose)
    if family == "layers" or isinstance(model := FAMILIES[family](seed)[0], dict):
        return _layers(choose)
    axes = [size for port in model.graph.input for size in port.type.tensor_type.shape.dim]
    lengths = sorted({size.dim_value for size in axes} - {1})
    chosen, apart = choose.sample(lengths, min(len(lengths), choose.randint(2, 4))), choose.random() < 0.2
    # A network gets only a free batch, as most published ones have.
    chosen = [] if family == "networks" else chosen
    for number, size in enumerate(axes):
        if size.dim_value in chosen or (number == 0 and not chosen):
            size.dim_param = f"size{size.dim_value}" + (f"_{number}" if apart else "")
    return _with_declared_sizes(model)


def _shapes(entry, sizes):
    tensors = (*entry.inputs, *(nest.stage for _, nest in entry.nests()))
    return specialised(tuple({tensor.shape for tensor in tensors}), sizes)


def drawn_calls(entry, choose):
    """Sizes that the entry takes, and at which no tensor is large."""
    calls, symbols = [], symbols_for(entry)
    for _ in range(200):
        values = {s.name: min(max(choose.choice(SIZES), s.least), s.most) for s in symbols}
        with suppress(oc.InputError):
            sizes = sizes_from(entry, {p.name: tuple(value_at(n, values) for n in p.shape) for p in entry.inputs})
            if sizes not in calls and max(map(prod, _shapes(entry, sizes))) < MOST_CELLS:
                calls.append(sizes)
        if len(calls) == CALLS:
            break
    return calls


def drawn_inputs(entry, sizes, numbers):
    def values(port):
        shape = [value_at(size, sizes) for size in port.shape]
        if port.dtype.is_integer:
            return numbers.integers(-(reach := numbers.choice((1, 1, 3))), reach, shape)
        return numbers.standard_normal(shape) if port.dtype.is_float else numbers.random(shape) < 0.9

    return {port.name: np.asarray(values(port), port.dtype.numpy) for port in entry.inputs}


def _prepared(case, model, choose):
    """The settings, and a function that gives the shaped unit for some fixed sizes."""
    keys, wrt = differential.drawn_keys(case, choose), []
    if case.job != "inference":
        outputs = model if isinstance(model, dict) else oc.from_onnx(model)
        model = {"loss": sum(nn.mean(y**2) for y in outputs.values())}
        plain = oc.compile(model, reference=True)
        wrt = [name for name in plain.trainable_params if plain.weights[name].ndim]
        if case.job == "step" and wrt:
            keys |= choose.choice(differential.OPTIMIZERS) | {"train.lr": 0.01, "train.scalars": "f32"}
        else:
            case.job = "gradient"
            wrt += [port.name for port in plain.entries[0].inputs if port.dtype.is_float]
    settings = resolve(Request(keys))
    graph = driver.frontend(model, settings, {}, None)

    def shaped(dims):
        unit = driver.shapes(graph, settings, dims)
        return driver.grad(unit, settings, wrt) if wrt else unit

    return settings, shaped


def check(case):
    choose, numbers = random.Random(case.seed), np.random.default_rng(case.seed)
    model, declared = freed(case.family, case.seed)
    try:
        settings, shaped = _prepared(case, model, choose)
        free = shaped({})
    except Undecided as refusal:
        # The manual says that an equation such as `a*b = 136` needs a fixed size.
        assert " to equal " in str(refusal), refusal
        return "unsolved"
    unit = differential.scheduled(case, free, settings)
    # The guards are for one entry, and a model with many weights gets two.
    entry = unit.program.entries[0]
    if not (calls := drawn_calls(entry, choose)):
        return "uncalled"
    guarded, accepted = GuardedProgram(unit, settings, at_end=case.seed % 3 > 0, calls=calls), []
    for sizes in calls:
        inputs = drawn_inputs(entry, sizes, numbers)
        try:
            accepted.append((inputs, unrounded := ReferenceProgram(free)(**inputs)))
        except oc.InputError:
            with pytest.raises(oc.InputError, match="index"):
                guarded(**inputs)
            continue
        # The reference evaluator trusts the formulas, so they are checked against a compile for these very sizes.
        pairs = (pair for name, array in inputs.items() for pair in zip(declared[name], array.shape, strict=True))
        try:
            fixed = ReferenceProgram(shaped({name: [size] for name, size in pairs if isinstance(name, str)}))
        except oc.ShapeError:
            assert any(0 in shape for shape in _shapes(entry, sizes)), "only an empty axis may need to be free"
            continue
        for name, values in fixed(**inputs).items():
            np.testing.assert_allclose(unrounded[name], values, 1e-6, 1e-9, err_msg=f"{name} at {sizes}", strict=True)
    for call in accepted:
        try:
            differential.check_calls(guarded, settings, [call])
        except oc.InputError as error:
            # An object refuses a wrong index even if it selects an empty row, which the reference never looks up.
            assert "index" in str(error) and any(0 in shape for shape in _shapes(entry, guarded.sizes)), error
        except AssertionError as error:
            error.add_note(f"at the sizes {guarded.sizes}")
            raise
    return "right" if symbols_for(entry) else "fixed"
