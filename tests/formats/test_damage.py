"""Whatever is done to an IR file, reading it gives a valid program or a clear error."""

import io
import random
import re

import msgpack
import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.ir.text.document import show_text
from tests.support import CLASSIFIER, inputs_for, stages, write


@pytest.fixture
def units():
    found, settings = stages(write("model.py", CLASSIFIER), threads=2)
    return [*found, driver.codegen(found[-1], settings)], settings


def packed(unit):
    binary.write(unit, file := io.BytesIO())
    return file.getvalue()


def read(data):
    return read_unit(io.BytesIO(data), "file")


def test_any_flipped_bit_is_noticed(units):
    choose = random.Random(0)
    for data in map(packed, units[0]):
        for position in [*range(120), *choose.sample(range(len(data)), 150), len(data) - 1]:
            damaged = bytearray(data)
            damaged[position] ^= 1 << choose.randrange(8)
            with pytest.raises(oc.FormatError):
                read(damaged)


def test_a_cut_or_lengthened_file_is_noticed(units):
    for data in map(packed, units[0]):
        for damaged in (data[:1], data[: len(data) // 2], data[:-1], data + b"\0", data + data):
            with pytest.raises(oc.FormatError, match="damaged"):
                read(damaged)


def test_a_newer_file_asks_for_an_upgrade(units):
    unit = units[0][1]
    newer = msgpack.packb(msgpack.unpackb(packed(unit)) | {"format_version": 99})
    for data in (newer, show_text(unit).replace("format_version=2", "format_version=99").encode() + b"new syntax!"):
        with pytest.raises(oc.FormatError, match=r"format version 99.*upgrade ocannlc"):
            read(data)


def test_records_of_the_wrong_kind_are_refused_despite_a_valid_checksum(units):
    envelope = msgpack.unpackb(packed(units[0][2]))
    envelope["program"] = msgpack.packb(["Affine", [["Weight", 3]], []])
    envelope["checksum"] = binary._checksum(envelope)
    with pytest.raises(oc.FormatError, match="expected str"):
        read(msgpack.packb(envelope))


def test_text_as_editors_save_it(units):
    for unit in units[0][:-1]:
        saved = ("# a note\n" + show_text(unit)).replace("    ", "\t").replace("\n", " \r\n")
        assert packed(read(saved.encode("utf-8-sig"))) == packed(unit)
        with pytest.raises(oc.FormatError, match="save it as UTF-8"):
            read(saved.encode("utf-16"))


@pytest.mark.parametrize("stage", range(4))
def test_edited_text_is_refused_or_runs(units, stage):
    (found, settings), choose = units, random.Random(stage)
    tokens = re.findall(r"\w+|\W", show_text(found[stage]).partition("with source")[0])
    words = [n for n, token in enumerate(tokens) if token.isalnum()]
    passes = [lambda u, s: driver.shapes(u, s, {}), driver.lower, driver.schedule, driver.codegen]
    outcomes = set()
    for _ in range(120):
        edited, at = list(tokens), choose.choice(words)
        alike = [tokens[n] for n in words if tokens[n].isdigit() == tokens[at].isdigit()]
        edited[at] = choose.choice([*choose.sample(alike, 6), "-1", "0", ""])
        try:
            unit = read("".join(edited).encode())
            for apply in passes[stage:]:
                unit = apply(unit, settings)
            program = driver.runnable(unit, settings)
            program(**inputs_for(program))
            outcomes.add("ran")
        except oc.Error:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


AFFINE = """ocannlc(format_version=1, stage="affine", passes=[])
with entry("main"):
    x: f32[40] = input("x", "|->40")
    y[i0]: f32[40] = x[i0 - 3] + x[1000000*i0 + 39]
    output("y", y, f32[40], "|->40")
"""


def test_a_load_outside_its_tensor_is_zero(units):
    settings, x = units[1], np.arange(1, 41, dtype=np.float32)
    compiled = driver.codegen(driver.schedule(read(AFFINE.encode()), settings), settings)
    for unit in (read(AFFINE.encode()), compiled):
        np.testing.assert_array_equal(driver.runnable(unit, settings)(x=x)["y"], [40, 0, 0, *x[:-3]])


SCHEDULED = """ocannlc(format_version=1, stage="scheduled", passes=[])
target(cpu("aarch64", ["neon"], "generic", 16, 32, True, 65536, 1048576), 2, search("model", 0, 0, 0, 0, 0, 0, 0))
with entry("main"):
    x: f32[8, 16] = input("x", "|->8,16")
    with kernel("first", [[8, 4]]):
        a[i0, i1]: f32[8, 16] = exp(x[i0, i1])
        nest([0], tiling(across=["i1"]), storage("scratch", layout([0, 1])))
        b[i0, i1]: f32[8, 16] = a[i0, 15 - i1]
        nest([0], tiling(across=["i1"], vectors=2), storage("arena", layout([1, 0])))
    with kernel("second", []):
        c[i0, i1]: f32[8, 16] = b[7 - i0, i1]
        nest([], tiling(), storage("arena", layout([0, 1]), offset=512))
        y[i0, i1]: f32[8, 16] = b[i0, i1] + c[i0, i1]
        nest([], tiling(), storage("output", layout([0, 1])))
    output("y", y, f32[8, 16], "|->8,16")
"""


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("a[i0, 15 - i1]", "a[7 - i0, i1]", "b: it reads a outside the tile of its task"),
        ("b[7 - i0, i1]", "a[i0, i1]", "another kernel's scratch"),
        ("offset=512", "offset=448", "overlaps"),
        ("offset=512", "offset=520", "multiple of 64"),
        ("[[8, 4]]", "[[9, 4]]", "does not match the grid"),
        ("layout([1, 0])", "layout([1, 1])", "layout does not fit"),
        ('"output", layout([0, 1])', '"output", layout([1, 0])', "must be row-major"),
        ("vectors=2", "vectors=200", "at most 64 vectors"),
        ('across=["i1"]', 'across=["i5"]', "does not exist"),
        ("exp(x[i0, i1])", "exp(x[i0])", "has 2 axes, but 1 subscripts"),
        ("exp(x[i0, i1])", "1 + exp(x[i0, i1])", "operands of one type"),
        ("exp(x[i0, i1])", "x[i0 * i1, 0]", "line 6: `i0 \\* i1` is not an affine index"),
        ("exp(x[i0, i1])", "__import__('os').abort()", "line 6: expected one of"),
    ],
)
def test_an_illegal_schedule_is_refused_with_its_reason(old, new, reason):
    read(SCHEDULED.encode())
    with pytest.raises(oc.FormatError, match=reason):
        read(SCHEDULED.replace(old, new, 1).encode())
