import io
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bibun as bb

HERE = Path(__file__).parent
STATE = {
    "model": {"0.weight": np.arange(6, dtype=np.float32).reshape(2, 3), "count": np.array(7)},
    "optimizer": {"state": {0: {"step": 3.0}}, "param_groups": [{"betas": (0.9, 0.999), "name": None}]},
    "best": np.float32(0.25),
    "notes": ["微分", True, 2**80, float("inf"), {}, ()],
}


def assert_identical(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_identical(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize(
    "state",
    [
        STATE,
        {},
        np.ones(3, np.float16),
        {"a.b": np.ones(1), "a": {"b": np.zeros(2)}, 1: np.ones(3), "1": np.ones(4), "__metadata__": np.ones(5)},
        {"array": "text", "tuple": [1], "dict": {"scalar": float("nan")}},
        [np.arange(12).reshape(3, 4).T, np.arange(9)[::-2], np.broadcast_to(True, (2, 2)), np.zeros((0, 3), np.uint64)],
    ],
)
def test_round_trip(state, path):
    bb.save(state, path)
    assert_identical(bb.load(path), state)


def test_version_1_still_loads():
    assert_identical(bb.load(HERE / "version-1.safetensors"), STATE)


def test_variables_and_other_byte_orders_come_back_as_arrays(path):
    bb.save([bb.Parameter([1.0, 2.0]), np.array([1, 256], ">i4")], path)
    assert_identical(bb.load(path), [np.array([1.0, 2.0]), np.array([1, 256], np.int32)])


def test_what_is_loaded_is_writable_and_free_of_the_file(path):
    bb.save({"x": np.ones(5000)}, path)
    x = bb.load(path)["x"]
    path.write_bytes(b"")
    x += 1
    assert x.sum() == 10000


def test_a_flat_state_is_ordinary_safetensors_both_ways(path):
    bb.save(STATE["model"], path)
    np.testing.assert_equal(safetensors.numpy.load_file(path), STATE["model"])
    safetensors.numpy.save_file(STATE["model"], path, {"format": "pt"})
    np.testing.assert_equal(bb.load(path), STATE["model"])


def write_raw(path, kind, shape, payload):
    header = json.dumps({"x": {"dtype": kind, "shape": shape, "data_offsets": [0, len(payload)]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + payload)


def test_half_precisions(path):
    write_raw(path, "BF16", [3], struct.pack("<3H", 0x3FC0, 0xC2F7, 0x7F80))
    assert_identical(bb.load(path), {"x": np.array([1.5, -123.5, np.inf], np.float32)})
    write_raw(path, "BF16", [], struct.pack("<H", 0x3FC0))
    assert_identical(bb.load(path), {"x": np.array(1.5, np.float32)})
    write_raw(path, "F16", [1], struct.pack("<e", 0.375))
    assert_identical(bb.load(path), {"x": np.array([0.375], np.float16)})


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(write, tmp_path):
    write(tmp_path / "a.npz", **STATE["model"])
    assert_identical(bb.load(tmp_path / "a.npz"), STATE["model"])


def write_like_torch(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: pickle.dump(STATE, file), "is a pickle"),
        (lambda file: pickle.dump(STATE, file, 0), "pickle"),
        (write_like_torch, "PyTorch pickle"),
        (lambda file: np.savez(file, x=np.array([{}])), "'x' in .* is an object array"),
        (lambda file: np.save(file, np.array([{}])), "object array"),
        (lambda file: None, "empty"),
    ],
)
def test_nothing_is_unpickled(write, message, path, monkeypatch):
    with path.open("wb") as file:
        write(file)
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("it unpickled"))
    with pytest.raises(ValueError, match=message):
        bb.load(path)


@pytest.mark.parametrize("npz", [False, True])
def test_every_truncation_and_flipped_byte_is_caught(npz, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **STATE["model"])
    if not npz:
        bb.save(STATE["model"], path)
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(whole[:position])
        with pytest.raises(ValueError, match=path.name):
            bb.load(path)
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        try:
            loaded = bb.load(path)
        except ValueError:
            continue
        assert npz  # A zip archive has bytes that mean nothing, such as dates.
        assert_identical(loaded, STATE["model"])


def test_a_later_version_and_an_unknown_dtype_are_named(path):
    safetensors.numpy.save_file({}, path, {"bibun.version": "3"})
    with pytest.raises(ValueError, match="version 3"):
        bb.load(path)
    write_raw(path, "F8_E4M3", [1], b"\0")
    with pytest.raises(ValueError, match="F8_E4M3"):
        bb.load(path)


@pytest.mark.parametrize("bad", [object(), np.array([None]), np.array(["a"]), np.ma.array([1]), {(1, 2): 3}, {1}])
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(bad, path):
    bb.save(STATE, path)
    with pytest.raises((TypeError, ValueError), match=r"state\['a'\]\[1\]"):
        bb.save({"a": [np.ones(2), bad]}, path)
    assert_identical(bb.load(path), STATE)


def test_a_failed_write_leaves_only_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    bb.save(STATE, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        bb.save({}, path)
    assert_identical(bb.load(path), STATE)
    assert list(path.parent.iterdir()) == [path]


def test_a_killed_save_leaves_the_old_file(path):
    bb.save(STATE, path)
    code = "import os, sys, bibun; os.fsync = lambda _: os._exit(9); bibun.save({}, sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
    assert_identical(bb.load(path), STATE)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and permissions")
def test_links_and_permissions_survive(path):
    bb.save({}, path)
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    bb.save([1], link)
    assert link.is_symlink() and bb.load(path) == [1] and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_killed_run_resumes_bit_for_bit(mode, tmp_path):
    def run(name, kill_at):
        return subprocess.run([sys.executable, HERE / "resumable_run.py", tmp_path / name, mode, str(kill_at)])

    assert run("unbroken", -1).returncode == 0
    assert run("broken", 7).returncode == 9
    assert run("broken", -1).returncode == 0
    expected = bb.load(tmp_path / "unbroken")
    assert expected["schedule"]["last_epoch"] == 15
    assert_identical(bb.load(tmp_path / "broken"), expected)


def npy(shape, payload=b""):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return stream.getvalue() + payload


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("members", "method", "cause"),
    [
        ([b"not an array"], zipfile.ZIP_STORED, "corrupt"),
        ([npy((1,), b"ab")], zipfile.ZIP_DEFLATED, "longer than its header"),
        ([npy((2**60,))], zipfile.ZIP_DEFLATED, "larger than the memory"),
        ([npy((1,), b"a"), npy((1,), b"b")], zipfile.ZIP_STORED, "one name"),
        ([npy((1,), b"a")], zipfile.ZIP_BZIP2, "NumPy does not write"),
    ],
)
def test_archives_that_numpy_did_not_write(members, method, cause, path):
    with zipfile.ZipFile(path, "w", method) as archive:
        for member in members:
            archive.writestr("a.npy", member)
    with pytest.raises(ValueError, match=cause):
        bb.load(path)
