"""What differs between Linux, macOS and Windows."""

import ctypes
import io
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from systems import on_posix, on_windows, open_to_everyone

import bibun as bb
from bibun import system
from bibun.data.replacing import replacing

USER = "S-1-5-21-1-2-3-1001"


@pytest.mark.parametrize(
    ("descriptor", "is_private"),
    [
        (f"O:{USER}D:P(A;OICI;FA;;;{USER})(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)", True),
        (f"O:BAD:AI(A;OICIID;FA;;;SY)(A;OICIID;FA;;;{USER})", True),
        (f"O:{USER}D:PAI(D;;FA;;;BG)(A;OICI;FA;;;OW)", True),
        (f"O:{USER}D:AI(A;ID;FA;;;{USER})(A;OICIIOID;SDGXGWGR;;;AU)", False),
        (f"O:{USER}0D:P(A;OICI;FA;;;OW)", False),
        (f"O:{USER}D:(XA;;FA;;;WD;(Member_of {{SID(BU)}}))", False),
        (f"O:{USER}D:NO_ACCESS_CONTROL", False),
        (f"O:{USER}", False),
        ("", False),
    ],
)
def test_which_windows_folders_are_private(descriptor, is_private):
    assert system.admits_only(descriptor, USER) == is_private


@pytest.mark.parametrize(("performance_cores", "expected"), [(6, 6), (None, 10)], ids=["Apple silicon", "older Intel"])
def test_a_mac_uses_its_performance_cores(performance_cores, expected, monkeypatch):
    pointers = ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_size_t)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *pointers, ctypes.c_void_p, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new, new_size):
        if not performance_cores or (name, size[0], new) != (b"hw.perflevel0.logicalcpu", 4, None):
            return -1
        value[0] = performance_cores
        return 0

    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(system, "os", SimpleNamespace(cpu_count=lambda: 10))
    monkeypatch.setattr(ctypes.pythonapi, "sysctlbyname", sysctlbyname, raising=False)
    assert system.usable_cores() == expected


@pytest.mark.parametrize("prepare", [open_to_everyone, system.make_private, lambda folder: None])
def test_a_saved_file_has_the_permissions_of_any_new_file_there(prepare, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    prepare(folder)
    (folder / "plain").touch()
    bb.save({"x": np.ones(3)}, folder / "saved")
    assert system.permissions(folder / "saved") == system.permissions(folder / "plain")


def test_a_private_file_stays_private_and_so_is_its_draft(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    open_to_everyone(folder)
    (path := folder / "secret").touch()
    system.make_private(path)
    with replacing(path) as draft:
        assert system.is_private(draft.parent)
        draft.write_bytes(b"new")
    assert system.is_private(path) and path.read_bytes() == b"new"


@on_posix
def test_a_replaced_file_keeps_its_group(tmp_path):
    groups = {1} if os.geteuid() == 0 else set(os.getgroups()) - {tmp_path.stat().st_gid}
    if not groups:
        pytest.skip("this user is in one group only")
    bb.save({}, path := tmp_path / "shared")
    os.chown(path, -1, min(groups))
    bb.save([1], path)
    assert path.stat().st_gid == min(groups)


@on_windows
def test_a_file_that_is_held_open_is_kept_with_a_clear_error(tmp_path):
    bb.save([1], path := tmp_path / "held")
    with path.open("rb"), pytest.raises(PermissionError, match=r"held: it is open in another program.*unchanged"):
        bb.save([2], path)
    assert bb.load(path) == [1] and list(tmp_path.iterdir()) == [path]


def test_a_file_that_is_held_for_a_moment_is_replaced(tmp_path):
    bb.save([1], path := tmp_path / "scanned")
    (timer := threading.Timer(0.1, path.open("rb").close)).start()
    bb.save([2], path)
    timer.join()
    assert bb.load(path) == [2]


def peak():
    x = np.linspace(0, 10, 200)
    return x, 5 * np.exp(-((x - 4) ** 2)) + np.random.default_rng(0).normal(0, 0.05, 200)


@pytest.mark.parametrize(("encoding", "sign"), [("cp1252", "±"), ("cp932", "±"), ("cp874", "+/-"), ("ascii", "+/-")])
def test_results_print_in_any_code_page(encoding, sign, monkeypatch):
    x, y = peak()
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), encoding))
    print(bb.fit(lambda x, 高さ, centre: 高さ * np.exp(-((x - centre) ** 2)), x, y, [4, 4]))
    print(bb.profile(bb.compile(lambda a: a @ a), np.ones((20, 20))))
    output.seek(0)
    printed = output.read()
    assert "centre" in printed and f" {sign} 0.0" in printed and "in all" in printed


def test_a_command_takes_paths_with_spaces_and_japanese_and_a_pipe_that_is_not_utf8(tmp_path):
    (folder := tmp_path / "測定 データ").mkdir()
    np.savetxt(folder / "試料 1.txt", np.column_stack(peak()))
    arguments = ["peaks", folder / "試料 1.txt", "--plot", folder / "図 1.png"]
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    printed = subprocess.check_output([sys.executable, "-m", "bibun.cli", *arguments], env=environment)
    assert "±" in printed.decode("cp1252") and (folder / "図 1.png").read_bytes().startswith(b"\x89PNG")
    bb.save({"重み": np.arange(3)}, folder / "モデル 1.safetensors")
    assert bb.load(folder / "モデル 1.safetensors")["重み"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("error:Glyph")
def test_a_figure_finds_a_font_for_letters_that_its_own_lacks(tmp_path):
    letter = "\N{HIRAGANA LETTER NO}"  # Of all Japanese, matplotlib's mathematical fonts have just this.
    figure = bb.fit_peaks(*peak()).plot(tmp_path / "figure.png", title=f"A {letter} B", xlabel=letter, ylabel=letter)
    assert len(figure.axes[0].yaxis.label.get_fontfamily()) == 2
