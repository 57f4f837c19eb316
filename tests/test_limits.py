"""Each stated limit: what is within it works, and what is past it is refused by name."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.config.yaml_files import read_keys
from ocannlc.formats.results.lock_files import read_lock
from ocannlc.formats.targets import host
from ocannlc.formats.tensors import memory
from tests.support import inputs_for, write

AFFINE = "ocannlc(format_version=1, stage='affine', passes=[])\nwith entry('main'):\n    "


def axes(count):
    oc.compile(oc.input("x", ",".join("1" * count)) + 1)


def axes_in_text(count):
    lines = [f"x: f32{[1] * count} = input('x', '|->')", "y[i0]: f32[1] = neg(1.0)", "output('y', y, f32[1], '|->1')"]
    open_unit(write("axes.txt", AFFINE + "\n    ".join(lines)))


def variants(count):
    oc.compile(oc.input("x", "n") + 1, dims={"n": range(1, count + 1)}, reference=True)


def spec(characters):
    oc.compile(oc.einsum("i" + "=>i".rjust(characters - 1), oc.input("x", "3")), reference=True)


def steps(count):
    lines = ["x: f32[3] = input('x', '|->3')", "v1 = x[i0]", *(f"v{n + 1} = neg(v{n})" for n in range(1, count - 1))]
    lines += [f"y[i0]: f32[3] = neg(v{count - 1})", "output('y', y, f32[3], '|->3')"]
    open_unit(write("affine.txt", AFFINE + "\n    ".join(lines)))


def threads(count):
    resolve(Request({"threads": count}))


def yaml_bytes(count):
    resolve(Request(config=write("padded.yaml", "seed: 1 #".ljust(count))))


def yaml_keys(count):
    list(read_keys(write("many.yaml", "".join(f"k{n}: 1\n" for n in range(count)))))


def cells(count):
    driver.shapes(
        driver.frontend(oc.input("x", "n,2"), settings := resolve(Request()), {}, None),
        settings,
        {"n": [(count + 1) // 2]},
    )


def onnx_nesting(count):
    domains = 'opset_import: ["" : 20, "own" : 1]'
    calls = [*(f"own.f{n}" for n in range(count)), "Neg"]
    text = f"<ir_version: 9, {domains}> g (float[3] x) => (float[3] y) {{ y = {calls[0]}(x) }}"
    text += "".join(f'<domain: "own", {domains}> f{n} (x) => (y) {{ y = {calls[n + 1]}(x) }}' for n in range(count))
    oc.compile(onnx.parser.parse_model(text), reference=True)


@pytest.mark.parametrize(
    ("attempt", "limit", "message"),
    [
        (axes, 24, "24 axes"),
        (axes_in_text, 24, "24 axes"),
        (variants, 64, "64"),
        (spec, 2000, "2,?000"),
        (steps, 200, "200 steps"),
        (threads, 1024, "1 to 1024"),
        (yaml_bytes, 1 << 20, "1 MiB"),
        (yaml_keys, 1000, "1000 keys"),
        (cells, 1 << 40, r"2\^40 cells"),
        (onnx_nesting, 32, "32 deep"),
    ],
)
def test_a_limit_is_where_the_manual_says(attempt, limit, message):
    attempt(limit)
    with pytest.raises(oc.Error, match=message):
        attempt(limit + 1)


def test_a_lock_file_has_a_limit_of_its_own():
    with pytest.raises(oc.ConfigError, match="larger than 16 MiB"):
        read_lock(write("large.lock", "#" * ((16 << 20) + 1)))


def test_deep_nesting_is_refused():
    with pytest.raises(oc.ConfigError, match="nested too deeply"):
        resolve(Request(config=write("deep.yaml", "seed:\n" + "- " * 5000)))
    with pytest.raises(oc.FormatError, match="nested too deeply"):
        open_unit(write("deep.txt", f"ocannlc(format_version=1, stage='graph', passes=[])\nx = {'-' * 10**5}1"))


def outer_product(size):
    return oc.einsum("i; j => ij", x := oc.input("x", str(size)), x)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("model", [lambda: outer_product(1 << 20), lambda: oc.param("w", output=1 << 40) + 1])
def test_a_program_too_large_for_memory_says_so_and_allocates_nothing(model, reference):
    with pytest.raises(oc.UnsupportedError, match=r"needs \d+\.\d GiB of memory, and this machine has"):
        program = oc.compile(model(), reference=reference)
        program(**{name: np.zeros(port.shape, np.float32) for name, port in program.inputs.items()})


def test_the_reference_evaluator_asks_before_it_makes_any_tensor():
    with pytest.raises(oc.UnsupportedError, match="the reference evaluator needs"):
        oc.compile(oc.arange(1 << 40), reference=True)()


def test_random_inputs_and_single_blocks_are_refused_before_they_are_made(monkeypatch):
    program = oc.compile(oc.input("x", str(1 << 20)), reference=True)
    monkeypatch.setattr(host, "memory_bytes", lambda: 1 << 20)
    for make in (lambda: inputs_for(program), lambda: memory.allocate(2 << 20, "a block")):
        with pytest.raises(oc.UnsupportedError, match="of memory, and this machine has"):
            make()


def test_parts_that_each_fit_in_memory_are_added_up(monkeypatch):
    oc.compile(oc.param("w", output=1 << 20) + 1).save("model.ocir")
    monkeypatch.setattr(host, "memory_bytes", lambda: 6 << 20)
    memory.allocate(4 << 20, "one part")
    with pytest.raises(oc.UnsupportedError, match="a call of the program needs"):
        oc.load("model.ocir")
