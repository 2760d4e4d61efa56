"""A cache with many versions of an op, and one that has outgrown its limit."""

import os
import shutil
import time

import pytest

from opbuild import cpp_extension
from opbuild.errors import OpBuildError
from opbuild.loader import load
from opbuild.store import lookup, manifest, size_limit
from tests import support


@pytest.fixture
def version(tmp_path, cache, monkeypatch):
    """Loads the op with this number in its header, as a new process would."""
    (tmp_path / "k.cpp").write_text('#include "v.h"\nextern "C" int number() { return V; }')

    def loaded(number):
        monkeypatch.setattr(load, "_versions", {})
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
    monkeypatch.setattr(lookup, "MOST_TRIED", 3)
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


@pytest.mark.slow
def test_a_build_trims_objects_first_then_unused_entries_and_never_what_was_prebuilt(
    version, cache, monkeypatch, caplog
):
    support.cli("prebuild", support.TINY)
    [prebuilt] = support.libraries(cache)
    oldest, old, read_lately = version(1), version(2), version(3)
    make_old(cache, 20)
    make_old(cache / os.path.dirname(oldest), 30)
    assert version(3) == read_lately
    if not size_limit._records_reads(size_limit.Store(cache, None)):
        support.lacking("this file system does not record reads")

    def left():
        return {str(library) for library in support.libraries(cache)}

    monkeypatch.setenv(
        "OPBUILD_CACHE_MAX_SIZE", str(sum(support.cli_json("cache", "list")["sizes"][str(cache)].values()))
    )
    newer = version(4)
    assert left() == {str(prebuilt), oldest, old, read_lately, newer}
    assert len(list(cache.rglob("unit.o"))) < 5

    monkeypatch.setenv("OPBUILD_CACHE_MAX_SIZE", "1k")
    before = support.tree(cache)
    assert version(4) == newer
    assert support.tree(cache) == before
    newest = version(5), version(6)
    assert left() == {str(prebuilt), read_lately, newer, *newest}
    assert not list(cache.rglob("unit.o"))
    assert sum("stays larger than OPBUILD_CACHE_MAX_SIZE" in message for message in caplog.messages) == 1


def test_an_entry_of_an_earlier_release_is_never_trimmed(version, cache, monkeypatch):
    folder = cache / os.path.dirname(version(1))
    earlier = shutil.copytree(folder, folder.with_name("0" * 16))
    (earlier / manifest.FILE_NAME).write_text(manifest.dumps(manifest.read(folder)._replace(looked_for=None)))
    make_old(cache, 30)
    monkeypatch.setenv("OPBUILD_CACHE_MAX_SIZE", "1")
    version(2)
    assert (earlier.exists(), folder.exists()) == (True, False)


def test_on_a_noatime_mount_no_entry_is_trimmed(tmp_path):
    shell = """mount -t tmpfs -o noatime none "$1" && export OPBUILD_CACHE_DIR="$1" OPBUILD_CACHE_MAX_SIZE=1 &&
        OPBUILD_CPU_TARGET=generic "$0" -c "$2" && find "$1" -exec touch -d 2020-01-01 {} + && "$0" -c "$2" &&
        find "$1" -name tiny.so -o -name unit.o"""
    found = support.with_own_mounts(shell, tmp_path, support.LOAD).stdout
    assert (found.count("tiny.so"), found.count("unit.o")) == (2, 0)


def test_no_limit_keeps_all_and_a_bad_one_is_refused_before_the_build(version, cache, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_MAX_SIZE", "lots")
    with pytest.raises(OpBuildError, match="OPBUILD_CACHE_MAX_SIZE is not valid"):
        version(1)
    assert not support.libraries(cache)
    monkeypatch.setenv("OPBUILD_CACHE_MAX_SIZE", "0")
    version(1)
    assert list(cache.rglob("unit.o"))
