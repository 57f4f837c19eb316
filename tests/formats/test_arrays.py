import gzip
import io
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ocannlc as oc
from ocannlc.formats.files import decode_text, writing
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.arrays import conform, read_arrays, write_arrays
from tests.support import write

ARRAYS = {
    "file": np.arange(6, dtype=np.int8),
    "a/b é": np.eye(3),
    "flag": np.array(True),
    "none": np.ones((0, 2), "f4"),
}


def test_our_files_and_the_libraries_read_each_other():
    write_arrays(ARRAYS, "ours.safetensors")
    write_arrays(ARRAYS, "ours.npz")
    safetensors.numpy.save_file(ARRAYS, "theirs.bin", metadata={"note": "misnamed"})
    for found in (safetensors.numpy.load_file("ours.safetensors"), np.load("ours.npz"), read_arrays("theirs.bin")):
        np.testing.assert_equal(dict(found), ARRAYS)


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_a_damaged_file_gives_an_error_that_names_it(suffix):
    write_arrays(ARRAYS, path := Path(f"arrays.{suffix}"))
    data = path.read_bytes()
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(oc.FormatError, match=path.name):
            read_arrays(path)


def test_a_pickled_entry_is_an_error_only_if_it_is_used():
    np.savez("objects.npz", x=[1, 2], notes=np.array([{}], object))
    found = read_arrays("objects.npz")
    assert found["x"].tolist() == [1, 2]
    with pytest.raises(oc.InputError, match="notes holds pickled objects"):
        conform(found["notes"], DType.F32, (1,), "notes")


def test_any_name_reads_back_and_none_is_a_path_out_of_the_archive():
    names = ["x", "x.npy", "../up", "..%2Fup/../", "/root", "a/../../b", "..\\up", "C:/c", "nul\0l", "plain/name"]
    write_arrays(arrays := {name: np.array(number) for number, name in enumerate(names)}, "out.npz")
    assert read_arrays("out.npz") == arrays
    assert [np.load("out.npz")[name] for name in ("x", "x.npy", "plain/name")] == [0, 1, 9]
    assert [name for name in zipfile.ZipFile("out.npz").namelist() if {"/", "\\"} & set(name)] == ["plain/name.npy"]
    np.savez("theirs.npz", **{"x": 1, "x.npy": 2})
    assert read_arrays("theirs.npz") == {"x": 1, "x.npy": 2}


def test_a_safetensors_header_may_start_with_a_space_and_its_arrays_may_not_overlap():
    def saved(start):
        entries = {n: {"dtype": "U8", "shape": [2], "data_offsets": [at, at + 2]} for n, at in (("a", 0), ("b", start))}
        header = f" {json.dumps(entries)}".encode()
        Path("file").write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(start + 2)))
        return "file"

    assert read_arrays(saved(2))["b"].tolist() == [2, 3]
    with pytest.raises(oc.FormatError, match="not valid safetensors"):
        read_arrays(saved(1))


def test_arrays_come_through_a_pipe():
    write_arrays(ARRAYS, "arrays.safetensors")
    reader, writer = os.pipe()
    os.write(writer, Path("arrays.safetensors").read_bytes())
    os.close(writer)
    np.testing.assert_equal(read_arrays(f"/dev/fd/{reader}"), ARRAYS)
    os.close(reader)


def test_files_of_torch_save():
    import torch

    state = torch.nn.BatchNorm1d(3).state_dict() | {"half": torch.arange(6.0).reshape(2, 3).T.bfloat16()}
    torch.save(state, "zip.pt")
    torch.save({"epoch": 3, "model": state}, "old.pth", _use_new_zipfile_serialization=False)
    for path in ("zip.pt", "old.pth"):
        found = read_arrays(path)
        assert found["half"].dtype.name == "bfloat16"
        assert {name: a.tolist() for name, a in found.items()} == {name: t.tolist() for name, t in state.items()}
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    with pytest.raises(oc.FormatError, match="pickled objects"):
        read_arrays("module.pt")
    ones = np.ones(3, "f4").tobytes()
    Path("zip.pt").write_bytes(Path("zip.pt").read_bytes().replace(ones, bytes(12)))
    with pytest.raises(oc.FormatError, match="damaged: the CRC"):
        read_arrays("zip.pt")


def test_a_file_of_torch_save_without_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    Path("model.pt").write_bytes(zipped("model/data.pkl"))
    with pytest.raises(oc.UnsupportedError, match=r"pickled by torch\.save, and only PyTorch"):
        read_arrays("model.pt")


@pytest.mark.parametrize("kind", [">f4", "f8", "f2", "i4", ">u8"])
def test_arrays_are_taken_in_any_type_and_order(kind):
    values = np.arange(6).reshape(2, 3)
    for dtype in (DType.F32, DType.I64):
        result = conform(np.asfortranarray(values.astype(kind)), dtype, (2, 3), "x")
        assert result.flags.c_contiguous and result.tobytes() == values.astype(dtype.numpy).tobytes()


def test_cells_are_aligned_for_the_code_that_reads_them():
    assert conform(np.frombuffer(bytes(13), "f4", offset=1), DType.F32, None, "x").flags.aligned


@pytest.mark.parametrize("value", [1j, "1", np.datetime64(1, "s")])
def test_only_real_numbers_are_converted(value):
    with pytest.raises(oc.InputError, match="must hold f32"):
        conform(value, DType.F32, None, "x")


def zipped(name, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr(name, bytes(range(200)))
    return file.getvalue()


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ("git lfs pull", b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n"),
        ("gzip", gzip.compress(b"")),
        ("pickled", pickle.dumps(ARRAYS)),
        ("notes.txt in it is not an array", zipped("notes.txt")),
        ("damaged", (lzma := zipped("x.npy", zipfile.ZIP_LZMA))[:44] + b"\xff" * 9 + lzma[53:]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_given_in_place_of_arrays_is_named(message, data):
    Path("arrays.npz").write_bytes(data)
    with pytest.raises(oc.FormatError, match=message):
        read_arrays("arrays.npz")


def test_a_saved_parameter_reads_only_its_own_array():
    np.savez("w.npz", w=np.arange(3, dtype=">f8"), unreadable=np.array([{}], object))
    np.testing.assert_array_equal(oc.compile(oc.param("a", oc.saved("w.npz", "w")), reference=True)()["out"], [0, 1, 2])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "i64"),
        (np.nan, "i64"),
        (2**31, "i32"),
        (-1, "u64"),
        (2**63, "i64"),
        (2**24 + 1, "f32"),
        (2, "bool"),
        (1e300, "f32"),
    ],
)
def test_a_conversion_that_changes_the_value_is_refused(value, dtype):
    with pytest.raises(oc.InputError, match=f"not a value of {dtype}"):
        conform(np.array([value]), DType(dtype), None, "x")


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    Path("kept").write_text("old")
    with pytest.raises(KeyboardInterrupt), writing("kept") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("kept", "old")]


def test_a_file_that_is_replaced_keeps_its_permissions_and_links():
    Path(write("private", "old")).chmod(0o600)
    Path("link").symlink_to("private")
    with writing("link") as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
        file.write(b"new")
    assert (Path("private").read_text(), Path("private").stat().st_mode & 0o777) == ("new", 0o600)


def test_writers_at_once_each_write_a_whole_file():
    with writing("shared") as first:
        first.write(b"first")
        with writing("shared") as second:
            second.write(b"the second")
    assert Path("shared").read_text() == "first"


def test_a_descriptor_that_the_shell_appends_to_loses_nothing():
    with open(write("log", "kept, "), "ab") as log, writing(f"/dev/fd/{log.fileno()}") as file:
        file.write(b"added")
    assert Path("log").read_text() == "kept, added"


def test_every_line_end_is_one_newline():
    assert decode_text(b"a\r\nb\rc\n", "text") == "a\nb\nc\n"
