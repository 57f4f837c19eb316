import json
import os
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ocannlc as oc

NAME = "run é.safetensors"
ARRAYS = {"w": np.arange(12.0).reshape(3, 4), "train.step": np.array(7), "flags": np.array([True, False, True])}


def test_others_read_ours_and_we_read_theirs():
    oc.save_checkpoint(NAME, ARRAYS | {"w": np.asfortranarray(ARRAYS["w"]).astype(">f8")}, {"note": "ours"})
    np.testing.assert_equal(safetensors.numpy.load_file(NAME), ARRAYS)
    safetensors.numpy.save_file(ARRAYS, NAME, {"note": "theirs"})
    np.testing.assert_equal(dict(found := oc.open_checkpoint(NAME)), ARRAYS)
    assert found.metadata == {"note": "theirs"}


def test_opening_a_gigabyte_copies_nothing():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1 << 14, 1 << 14], "data_offsets": [0, 1 << 30]}}).encode()
    Path(NAME).write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(NAME, 8 + len(header) + (1 << 30))
    open_checkpoint = oc.open_checkpoint
    tracemalloc.start()
    weight = open_checkpoint(NAME)["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20 and is_mapped(NAME) and not weight.flags.owndata and weight[-1, -1] == 0


def is_mapped(path):
    return any(line.endswith(f" {os.path.realpath(path)}") for line in Path("/proc/self/maps").read_text().splitlines())


@pytest.fixture(params=["posix", "windows"])
def rules(request, monkeypatch):
    """Windows refuses to replace or delete a file that is mapped."""
    refusals = []

    def guarded(function, position):
        def call(*paths):
            if is_mapped(paths[position]):
                refusals.append(function.__name__)
                raise PermissionError(13, "the file is mapped")
            return function(*paths)

        return call

    if request.param == "windows":
        for name, position in (("replace", 1), ("rename", 1), ("unlink", 0)):
            monkeypatch.setattr(os, name, guarded(getattr(os, name), position))
    yield
    assert ("replace" in refusals) == (request.param == "windows")


def test_saving_over_the_file_that_is_mapped(rules):
    oc.save_checkpoint(NAME, ARRAYS, {"note": "kept"})
    before, checkpoint = Path(NAME).read_bytes(), oc.open_checkpoint(NAME)
    checkpoint["w"] += 100
    assert Path(NAME).read_bytes() == before
    oc.save_checkpoint(NAME, checkpoint)
    again = oc.open_checkpoint(NAME)
    oc.save_checkpoint(NAME, again)
    for found in (checkpoint, again, oc.open_checkpoint(NAME)):
        np.testing.assert_equal(dict(found), ARRAYS | {"w": ARRAYS["w"] + 100})
        assert found.metadata == {"note": "kept"}
    del checkpoint, again, found
    oc.save_checkpoint(NAME, ARRAYS)
    assert os.listdir() == [NAME]


def test_a_save_that_is_stopped_at_any_rename_leaves_a_whole_checkpoint(rules, monkeypatch):
    replace, seen = os.replace, set()
    for allowed in range(5):
        oc.save_checkpoint(NAME, {"w": np.zeros(3)})
        mapped, turns = oc.open_checkpoint(NAME), iter(range(allowed))

        def stopping(source, target, turns=turns):
            if next(turns, None) is None:
                raise KeyboardInterrupt
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", stopping)
            try:
                oc.save_checkpoint(NAME, {"w": mapped["w"] + 1})
            except KeyboardInterrupt:
                seen.add("stopped")
        seen.add(tuple(oc.open_checkpoint(NAME)["w"]))
    assert seen == {"stopped", (0, 0, 0), (1, 1, 1)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a safetensors file"),
        (lambda data: data[:20], "is not valid safetensors"),
        (lambda data: data[:-50] + bytes(8) + data[-42:], "w does not match its checksum"),
        (lambda data: data[:-9], "is not valid safetensors"),
        (lambda data: data.replace(b'checkpoint": "1"', b'checkpoint": "2"'), "version 2, not 1; upgrade"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(damage, message):
    oc.save_checkpoint(NAME, ARRAYS)
    Path(NAME).write_bytes(damage(Path(NAME).read_bytes()))
    with pytest.raises(oc.FormatError, match=message):
        oc.open_checkpoint(NAME)
