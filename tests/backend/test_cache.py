import os

import pytest

from bibun.codegen import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BIBUN_CACHE_DIR", str(tmp_path))
    return tmp_path / "code"


def test_code_is_made_once_for_each_key(folder):
    assert cache.fetch("a", lambda: b"first") == b"first"
    assert cache.fetch("a", lambda: b"second") == b"first"
    assert cache.fetch("b", lambda: b"second") == b"second"
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.fetch("a", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("a", lambda: b"second") == b"second"
    assert cache.fetch("a", lambda: b"third") == b"second"


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    cache.fetch("a", lambda: b"first")
    folder.chmod(0o777)
    assert cache.fetch("a", lambda: b"second") == b"second"


def test_a_folder_that_cannot_be_made_does_no_harm(folder):
    folder.write_text("a file")
    assert cache.fetch("a", lambda: b"first") == b"first"
    assert folder.read_text() == "a file"


def test_the_entries_used_longest_ago_go_first_and_other_files_stay(folder, monkeypatch):
    for key in "abc":
        cache.fetch(key, lambda: b"x" * 1000)
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    (folder / "notes.txt").write_text("x" * 5000)
    cache.fetch("b", lambda: b"")
    monkeypatch.setattr(cache, "LIMIT", 1500)
    cache.trim(folder)
    assert len(list(folder.iterdir())) == 2
    assert cache.fetch("b", lambda: b"") == b"x" * 1000
