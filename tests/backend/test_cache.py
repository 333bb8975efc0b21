import os

import platformdirs
import pytest
from systems import open_to_everyone

from bibun.codegen import cache
from bibun.system import is_private


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BIBUN_CACHE_DIR", str(tmp_path))
    return tmp_path / "code"


def test_code_is_made_once_for_each_key(folder):
    assert cache.fetch("a", lambda: b"first") == b"first"
    assert cache.fetch("a", lambda: b"second") == b"first"
    assert cache.fetch("b", lambda: b"second") == b"second"
    assert is_private(folder)


def test_it_lies_in_the_systems_place_for_caches(monkeypatch):
    monkeypatch.delenv("BIBUN_CACHE_DIR")
    assert cache.folder().is_relative_to(platformdirs.user_cache_path() / "bibun")


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.fetch("a", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("a", lambda: b"second") == b"second"
    assert cache.fetch("a", lambda: b"third") == b"second"


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    cache.fetch("a", lambda: b"first")
    open_to_everyone(folder)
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
