"""Whatever a parser is given, it accepts it or raises one of our errors. What it accepts, the passes can take."""

import io
import random
import re
from functools import cache, wraps
from pathlib import Path

import msgpack

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.config.fixtures import read_fixture
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.text.document import show_text
from tests.support import FIXTURES, inputs_for

# spec: the shapes of its operands
SPECS = {
    "ij; jk => ik": ("4,4", "4,4"),
    "b|i->o; b|i => b|o": ("3|4->5", "3|4"),
    "...|..r.., c; c => ...|..r..": ("2|3,4", "4"),
    "2*o<+k, c; k => o, c": ("9,4", "3"),
    "o=+2*k, c; k => o": ("9,4", "3"),
    "0j => j": ("4,4",),
    "i, j => 3*i<+j": ("3,3",),
    "ii => i": ("4,4",),
    "bs|hd; bt|hd => bs|t->h": ("2,3|2,2", "2,3|2,2"),
}
NUMBERS = (-1, 0, 1, 2, 3, 64, 1 << 31, 1 << 62, -(1 << 63))


def _outcome(attempt):
    @wraps(attempt)
    def fuzzer(seed):
        try:
            attempt(random.Random(seed))
        except oc.Error:
            return "refused"
        return "accepted"

    return fuzzer


def _edited(text, choose):
    # A path is one token, so that a seed means the same in any folder.
    tokens = re.findall(r'(?<=stored\()"[^"]*"|\w+|\W', text)
    for _ in range(choose.choice((1, 1, 2, 4))):
        at, other = choose.randrange(len(tokens)), choose.choice(tokens)
        odd = choose.choice([*map(str, NUMBERS), *"\0\t\n\\\"'[]{}():,*&!|-.é²", "1e999", "9" * 5000])
        tokens[at] = choose.choice(("", other, other, odd, tokens[at] + other, tokens[at] + odd))
    return "".join(tokens)


def _step():
    tokens, wanted = (oc.input(name, "2,3|", "i64") for name in ("tokens", "wanted"))
    hidden = nn.dropout(nn.embedding(tokens, oc.param("table", input=8, output=5)), "drop", 0.1, training=True)
    return {"loss": nn.cross_entropy(nn.linear(hidden, "head", 5), wanted)}


def _image():
    return nn.max_pool2d(nn.conv2d(oc.input("x", "2|8,8,16"), "conv", 16))


def _any_image():
    small = nn.max_pool2d(nn.conv2d(oc.input("x", "n|h,w,3"), "conv", 4, padded=False))
    return {"small": small, "mean": nn.mean(small)}


# What each sample is made from, and its settings
SAMPLES = (
    (lambda: FIXTURES / "onnx_block/model.onnx", {}),
    (lambda: FIXTURES / "attention/model.py", {}),
    (lambda: FIXTURES / "attention/model.py", {"backend": "opencl", "gpu.arch": "generic"}),
    (_step, {"train.optimizer": "sgd"}),
    (_image, {"precision.storage": "e4m3"}),
    (_image, {"backend": "cuda", "gpu.arch": "sm_80", "precision.storage": "bf16"}),
    (_any_image, {}),
)


def _dims(graph):
    return {"batch": [2]} if "Named(name='batch')" in repr(graph.program) else {}


@cache
def sample_units(number):
    """From the graph to the schedule, and their settings."""
    model, keys = SAMPLES[number]
    settings = resolve(Request(keys | {"threads": 2, "cpu.target": "x86-64-v3"}))
    graph = driver.frontend(model(), settings, {}, None)
    shaped = driver.grad_if_asked(driver.shapes(graph, settings, _dims(graph)), settings, ())
    affine = driver.lower(shaped, settings)
    return [graph, shaped, affine, driver.schedule(affine, settings)], settings


def _some_unit(choose):
    units, settings = sample_units(choose.randrange(len(SAMPLES)))
    return choose.choice(units), settings


def _next_pass(data, settings):
    unit = read_unit(io.BytesIO(data), "file")
    show_text(unit)
    if unit.stage == "graph":
        driver.shapes(unit, settings, _dims(unit))
    else:
        {"shaped": driver.lower, "affine": driver.schedule, "scheduled": driver.codegen}[unit.stage](unit, settings)


@_outcome
def specs(choose):
    texts = [spec := choose.choice(list(SPECS)), *SPECS[spec]]
    at = choose.choice((0, 0, 0, -1))
    texts[at] = _edited(texts[at], choose)
    spec, *shapes = texts
    model = oc.einsum(spec, *(oc.input(f"x{n}", shape) for n, shape in enumerate(shapes)))
    program = oc.compile(model, reference=True)
    if all(sum(port.shape) < 1000 for port in (*program.inputs.values(), *program.outputs.values())):
        program(**inputs_for(program))


@_outcome
def text(choose):
    unit, settings = _some_unit(choose)
    _next_pass(_edited(show_text(unit), choose).encode(), settings)


@_outcome
def records(choose):
    """Binary IR with a right checksum, as another program might write it."""
    unit, settings = _some_unit(choose)
    envelope = msgpack.unpackb(binary.header(unit))
    lists = [tree := msgpack.unpackb(envelope["program"])]
    for items in lists:
        lists += [item for item in items if isinstance(item, list) and item]
    places = [(items, at) for items in lists for at in range(len(items))]
    items, at = choose.choice(places)
    alike = [other[n] for other, n in places if type(other[n]) is type(items[at])]
    # Through msgpack, so that no list comes to hold itself.
    replacement = msgpack.unpackb(
        msgpack.packb(choose.choice([*choose.choices(alike, k=12), *NUMBERS, None, "", [], 0.5]))
    )
    items[at : at + 1] = [replacement] * choose.choice((1, 1, 1, 1, 0, 2))
    envelope["program"] = msgpack.packb(tree)
    _next_pass(msgpack.packb(envelope | {"checksum": binary._checksum(envelope)}), settings)


@_outcome
def fixtures(choose):
    sample = choose.choice(sorted(FIXTURES.glob("*/fixture.yaml")))
    (path := Path("fixture.yaml")).write_text(_edited(sample.read_text(), choose), "utf-8")
    read_fixture(path)
