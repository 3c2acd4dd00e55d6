"""What is written is what is read, by us and by the safetensors library."""

import json
import tracemalloc

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

import embedrock as er
from embedrock import checkpoint, dtypes

STORABLE = sorted(dtypes.BOOL | dtypes.REAL, key=str)


def save(path, arrays):
    with checkpoint.writing(path) as writer:
        writer.add_arrays(arrays)


def piece_of(array, start, stop):
    return checkpoint.Stream(array.dtype, array.shape, lambda first, last: array[first:last], range(start, stop))


def test_every_dtype_and_shape_keeps_its_bits_and_opens_in_safetensors(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        f"{dtype}/{shape}": rng.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
        .view(dtype)
        .reshape(shape)
        for dtype in STORABLE
        for shape in [(), (0,), (3,), (0, 2), (2, 0), (5, 3), (2, 1, 3)]
    }
    save(tmp_path, arrays)

    (file,) = tmp_path.glob("*.safetensors")
    theirs = dict(safetensors.deserialize(file.read_bytes()))
    with checkpoint.reading(tmp_path) as reader:
        reader.verify()
        assert list(reader.arrays) == list(arrays)
        for name, array in arrays.items():
            ours = reader.read(name)
            assert (ours.dtype, ours.shape, ours.tobytes()) == (array.dtype, array.shape, array.tobytes())
            assert (tuple(theirs[name]["shape"]), bytes(theirs[name]["data"])) == (array.shape, array.tobytes())


def test_every_tensor_is_aligned_for_mapping(tmp_path):
    save(tmp_path, {dtype.name: np.ones(3, dtype) for dtype in STORABLE})
    data = next(tmp_path.glob("*.safetensors")).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    assert start % 64 == 0
    for name, entry in json.loads(data[8:start]).items():
        assert entry["data_offsets"][0] % np.dtype(name).itemsize == 0


def test_strided_arrays_and_odd_names_are_stored(tmp_path):
    matrix = np.arange(24.0).reshape(4, 6)
    arrays = {"../up": matrix.T, "": matrix[::-1, ::2], "名前 \n": np.broadcast_to(1, (3, 2)), "scalar": np.int64(7)}
    save(tmp_path / "new" / "folder", arrays)
    with checkpoint.reading(str(tmp_path / "new" / "folder")) as reader:
        np.testing.assert_equal({name: reader.read(name) for name in reader.arrays}, arrays)


@given(cuts=st.lists(st.integers(0, 9), max_size=5), ends=st.tuples(st.integers(0, 9), st.integers(0, 9)))
def test_any_rows_are_read_from_any_pieces(tmp_path, cuts, ends):
    array = np.arange(27, dtype=np.float32).reshape(9, 3)
    bounds, (start, stop) = [0, *sorted(cuts), 9], sorted(ends)
    with checkpoint.writing(tmp_path) as writer:
        for index in reversed(range(len(bounds) - 1)):
            writer.add_arrays({"table": piece_of(array, *bounds[index : index + 2])})
    with checkpoint.reading(tmp_path) as reader:
        np.testing.assert_array_equal(reader.read("table", start, stop), array[start:stop])


def test_a_stream_is_saved_and_read_without_being_held(tmp_path):
    def rows(start, stop):
        return np.arange(start * 7, stop * 7, dtype=np.int64).reshape(-1, 7)

    tracemalloc.start()
    try:
        save(tmp_path, {"large": checkpoint.Stream(dtypes.int64, (1_500_000, 7), rows)})
        with checkpoint.reading(tmp_path) as reader:
            array = reader.array("large")
            for start, stop in checkpoint.chunks(array.rows, array.row_bytes):
                assert np.array_equal(reader.read("large", start, stop), rows(start, stop))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert stop == 1_500_000
    assert peak < array.nbytes / 4


def test_sections_are_copied_when_added(tmp_path):
    content = {"z": [1, 2.5, None], "a": {"é": 2**70, 10: True, 9: 1e-300}}
    with checkpoint.writing(tmp_path) as writer:
        writer.add_section("mine", content)
        content["z"].clear()
    with checkpoint.reading(tmp_path) as reader:
        assert reader.section("mine") == {"z": [1, 2.5, None], "a": {"é": 2**70, "10": True, "9": 1e-300}}
        assert list(reader.section("mine")) == ["z", "a"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda writer: writer.add_section("s", 2), "already has a section 's'"),
        (lambda writer: writer.add_section("t", float("nan")), "'t' cannot be stored as JSON"),
        (lambda writer: writer.add_section("t", {1}), "'t' cannot be stored as JSON"),
        (lambda writer: writer.add_arrays({"a": np.ones(4)}), "already has an array 'a'"),
        (lambda writer: writer.add_arrays({"b": np.array(["x"])}), "'b' has dtype <U1"),
        (lambda writer: writer.add_arrays({"__metadata__": np.ones(1)}), "cannot be named"),
        (lambda writer: writer.add_arrays({"a": piece_of(np.ones(4), 2, 4)}), "overlaps"),
        (lambda writer: writer.add_arrays({"b": piece_of(np.ones(4), 0, 3)}), "none holds row 3"),
        (
            lambda writer: writer.add_arrays({"b": checkpoint.Stream(dtypes.float32, (2,), lambda *_: np.ones(2))}),
            r"came as float64\[2\]",
        ),
    ],
)
def test_a_misused_writer_commits_nothing(tmp_path, misuse, message):
    def attempt():
        with checkpoint.writing(tmp_path) as writer:
            writer.add_section("s", 1)
            writer.add_arrays({"a": np.ones(4)})
            misuse(writer)

    with pytest.raises(er.InvalidArgumentError, match=message):
        attempt()
    assert not list(tmp_path.iterdir())
    assert not checkpoint.exists(tmp_path)


def test_what_is_not_there_is_refused_by_name(tmp_path):
    save(tmp_path, {"a": np.ones(4)})
    with checkpoint.reading(tmp_path) as reader:
        with pytest.raises(er.InvalidArgumentError, match="no array 'b'"):
            reader.read("b")
        with pytest.raises(er.InvalidArgumentError, match="no section 'trainer'"):
            reader.section("trainer")
        with pytest.raises(er.InvalidArgumentError, match=r"no rows \[2, 5\)"):
            reader.read("a", 2, 5)


@pytest.mark.parametrize("path", ["", None, 3, b"bytes", "nul\0", "gs://bucket/run"])
def test_a_path_that_names_no_local_folder_is_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(er.InvalidArgumentError, match="path must"):
        save(path, {})
    assert not list(tmp_path.iterdir())
