from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ocannlc as oc
from ocannlc.formats.arrays import conform, read_arrays, write_arrays
from ocannlc.formats.dtypes import DType
from ocannlc.formats.files import writing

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


def test_pickles_are_never_loaded():
    np.savez("objects.npz", x=np.array([{}], object))
    with pytest.raises(oc.FormatError, match="pickled"):
        read_arrays("objects.npz")


@pytest.mark.parametrize("kind", [">f4", "f8", "f2", "i4", ">u8"])
def test_arrays_are_taken_in_any_type_and_order(kind):
    values = np.arange(6).reshape(2, 3)
    for dtype in (DType.F32, DType.I64):
        result = conform(np.asfortranarray(values.astype(kind)), dtype, (2, 3), "x")
        assert result.tobytes() == values.astype(dtype.numpy).tobytes()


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
