"""A cache with many versions of an op, and one that has outgrown its limit."""

import os
import time

import pytest

from opbuild import cpp_extension
from opbuild.cache.store import manifest
from opbuild.errors import OpBuildError
from opbuild.jit.loading import loader, search
from tests import support


@pytest.fixture
def version(tmp_path, cache, monkeypatch):
    """Loads the op with this number in its header, as a new process would."""
    (tmp_path / "k.cpp").write_text('#include "v.h"\nextern "C" int number() { return V; }')

    def loaded(number):
        monkeypatch.setattr(loader, "_versions", {})
        (tmp_path / "v.h").write_text(f"#define V {number}")
        return cpp_extension.load("k", [tmp_path / "k.cpp"], is_python_module=False)

    return loaded


def make_old(folder, days):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_a_load_tries_the_newest_versions_first_and_builds_again_what_is_beyond_them(version, monkeypatch, capfd):
    libraries = [version(number) for number in range(4)]
    read, real_read = [], manifest.read
    monkeypatch.setattr(manifest, "read", lambda folder: read.append(folder) or real_read(folder))
    monkeypatch.setattr(search, "MOST_TRIED", 3)
    capfd.readouterr()
    assert (version(3), len(read)) == (libraries[3], 1)
    assert (version(1), len(read)) == (libraries[1], 4)
    assert "building" not in capfd.readouterr().err
    assert [version(0), version(0)] == [libraries[0]] * 2
    assert capfd.readouterr().err.count("building") == 1
    monkeypatch.setenv("OPBUILD_NO_COMPILE", "1")
    assert [version(number) for number in range(4)] == libraries


def test_clearing_leaves_no_bucket(version, cache):
    version(1), version(2)
    support.cli("cache", "clear")
    assert not [*cache.glob("*/ops/k/*/*"), *cache.glob("*/objects/k/*")]


def test_the_list_tells_versions_apart_and_gives_the_size_that_du_gives(version, cache):
    version(1), version(2)
    listing = support.cli_json("cache", "list")
    assert sorted(entry["differs_in"] for entry in listing["entries"]) == ["", "v.h"]
    sizes = listing["sizes"][str(cache)]
    assert sum(sizes.values()) == pytest.approx(int(support.run("du", "-sB1", cache).stdout.split()[0]), rel=0.05)
    assert min(sizes["entries"], sizes["objects"], sizes["logs"]) > 0


def test_a_build_trims_objects_but_no_entry_however_long_unread(version, cache, monkeypatch, caplog):
    support.cli("prebuild", support.TINY, "--output", cache)
    entries = {*map(str, support.libraries(cache)), version(1)}
    make_old(cache, 30)  # as a load through a read-only mount leaves them
    monkeypatch.setenv("OPBUILD_CACHE_MAX_SIZE", "1k")
    entries |= {version(2), version(3)}
    assert (set(map(str, support.libraries(cache))), len(entries)) == (entries, 4)
    assert not list(cache.rglob("unit.o"))
    assert sum("stays larger than OPBUILD_CACHE_MAX_SIZE" in message for message in caplog.messages) == 1


def test_no_limit_keeps_all_and_a_bad_one_is_refused_before_the_build(version, cache, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_MAX_SIZE", "lots")
    with pytest.raises(OpBuildError, match="OPBUILD_CACHE_MAX_SIZE is not valid"):
        version(1)
    assert not support.libraries(cache)
    monkeypatch.setenv("OPBUILD_CACHE_MAX_SIZE", "0")
    version(1)
    assert list(cache.rglob("unit.o"))
