import json
import os
import random
import shutil
import types

import pytest

from opbuild.base.system import digest
from opbuild.base.targets import gpu
from opbuild.cache.doubts import Difference, Doubt
from opbuild.cache.store import layout, manifest, places, prune, publish
from opbuild.cache.store.layout import Origin, Store
from opbuild.jit.loading import selection
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.search import Search
from opbuild.toolchain import torch_build
from tests import support, tiny
from tests.support import BEST, LOAD, load, python


def _flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def _pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "wrong size": lambda library, record: os.truncate(library, 4096),
    "library does not match": lambda library, record: _flip(library, 9000),
    "library cannot be read": lambda library, record: library.unlink(),
    "not a JSON object": lambda library, record: os.truncate(record, 100),
    "manifest does not match": lambda library, record: record.write_text(record.read_text().replace("gcc", "icc")),
    "at most 16777216 bytes": lambda library, record: os.truncate(record, 1 << 36),
    "not a file": lambda library, record: _pipe(record),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_damage_is_noticed_before_opening(fill, cache, reason):
    [library] = fill(BEST)
    DAMAGE[reason](library, library.with_name("manifest.json"))
    search = Search(tiny.spec())
    assert not search.open_best(Situation.CAN_BUILD)
    assert not search.unopenable
    assert reason in search.reasons(Situation.CAN_BUILD)[0]


def test_a_damaged_entry_is_replaced(fill, cache):
    [library] = fill(BEST)
    _flip(library, 9000)
    assert [load(), load()] == [(BEST, "built"), (BEST, "cache")]
    assert support.libraries(cache) == [library]


def test_an_entry_of_an_unknown_format_is_left_alone_and_passed_over(fill):
    [library] = fill(BEST)
    library.with_name("manifest.json").write_text('{"format": 2}')
    before = support.tree(library.parent)
    assert [load(), load()] == [(BEST, "built"), (BEST, "cache")]
    support.cli("cache", "clear")
    assert support.tree(library.parent) == before


def test_a_manifest_reads_the_same_with_a_later_releases_field_in_each_record(cache, tmp_path):
    (tmp_path / "v.h").write_text("#define V 1")
    (tmp_path / "k.cpp").write_text('#include "v.h"' + support.c_module("k", "V"))
    python("from opbuild.cpp_extension import load; load('k', ['k.cpp'])", cwd=tmp_path)
    data = support.libraries(cache)[0].with_name("manifest.json").read_bytes()
    fields = json.loads(data)
    del fields["checksum"]
    fields["later"] = fields["library_facts"]["later"] = 1
    holdings = [holding for record in fields["looked_for"] for holding in record[-1]]
    assert holdings
    for row in (*holdings, *fields["looked_for"], *fields["ties"], fields["ties"], fields["provenance"]):
        row.append("later")
    later = json.dumps(fields | {"checksum": digest.for_value(fields)}).encode()
    assert manifest.loads(later) == manifest.loads(data)


def test_many_racing_builds_whose_bytes_differ_make_one_entry(fill, cache, tmp_path):
    [library] = fill(BEST)
    store, first = Store(cache, Origin.CACHE), layout.read_entry(library.parent, Origin.CACHE)
    for number in range(20):
        (other := tmp_path / "other.so").write_bytes(library.read_bytes() + bytes(number + 1))
        sizes = {"library_sha256": digest.for_file(other), "library_size": other.stat().st_size}
        with publish.staged(store, other, first.manifest._replace(**sizes)) as staged:
            assert publish.publish(store, staged) == first
    assert support.libraries(cache) == [library]


def test_an_entry_too_large_for_the_limit_does_not_take_older_ones_with_it():
    items = [prune.Item(None, None, "entry", size, age) for age, size in enumerate((2_000_000, 50_000, 50_000, 50_000))]
    assert prune.to_prune(items, None, 1_000_000) == items[:1]


# Stores outlive releases, so this text must always be read.
FORMAT_1 = {
    "abi": "",
    "built_with": {},
    "cpu_features": [],
    "cpu_target": "x86-64",
    "cuda_archs": "8.0 9.0+PTX",
    "cuda_version": [12, 6],
    "format": 1,
    "glibc": [2, 34],
    "key": "k",
    "library_sha256": "s",
    "library_size": 5,
    "machine": "x86_64",
    "op": "fused_adam",
    "source_digest": "d",
}
CHECKSUM = "b11d5aa017e70f91a1102677fb2b5979a09ffe1a82652dd349145e6c0232c91f"
RECORD = manifest.loads(json.dumps(FORMAT_1 | {"checksum": CHECKSUM}).encode())


def test_format_1_is_read_and_written():
    assert (RECORD.target, RECORD.glibc) == ("sm_80,sm_90+PTX", (2, 34))
    assert json.loads(manifest.dumps(RECORD)) == FORMAT_1 | {"checksum": CHECKSUM}


def test_a_mangled_manifest_is_refused_or_unchanged():
    chance, text = random.Random(0), manifest.dumps(RECORD).encode()
    cases = [b"[" * 100_000, b"null", b"\xff\xfe", b'{"format": ' + b"9" * 9000 + b"}"]
    for _ in range(2000):
        at = chance.randrange(len(text))
        cases.append(text[:at] + chance.randbytes(chance.randint(0, 2)) + text[at + chance.randint(0, 9) :])
    for data in cases:
        try:
            record = manifest.loads(data)
        except manifest.Unreadable:
            continue
        assert record == RECORD


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, ""),
        ({"machine": "aarch64"}, "it is for aarch64"),
        ({"cpu_features": frozenset({"avx"})}, "lacks avx"),
        ({"glibc": (2, 38)}, "needs glibc 2.38"),
        ({"source_digest": "e"}, "other sources"),
        ({"abi": "torch 2.7, cpython-311"}, "it is for torch 2.7"),
        ({"cuda_version": (13, 0)}, "needs a newer driver"),
        ({"cuda_archs": gpu.parse_list("9.0", "")}, "does not run on sm_86"),
    ],
)
def test_a_variant_that_does_not_fit_is_passed_over_with_the_reason(change, reason):
    cpu = selection.Cpu("x86_64", frozenset(), (2, 36))
    other_sources = [Difference(Doubt.OTHER_SOURCES, "other sources")]
    sources = types.SimpleNamespace(
        differences=lambda record: [] if record.source_digest == "d" else other_sources, serves_any_toolchain=False
    )
    required = selection.LoadRequirements(
        "fused_adam", cpu, (), {"x86-64": sources}, torch_build.probe(), gpu.Gpus((("RTX 3090", (8, 6)),), (12, 2))
    )
    found = selection.rejection(RECORD._replace(**change), required, Situation.SHIPPED)
    assert reason in str(found)
    assert bool(found) == bool(reason)


@pytest.fixture
def private(tmp_path):
    (tmp_path / "tmp").mkdir()
    return {"OPBUILD_CACHE_DIR": None, "HOME": tmp_path / "home", "TMPDIR": tmp_path / "tmp"}


def test_an_unwritable_home_means_a_private_folder_and_a_message(private):
    private["HOME"] = "/proc/nowhere"
    folder = private["TMPDIR"] / f"opbuild-{os.geteuid()}"
    assert f"building in {folder}, because /proc/nowhere" in python(LOAD, **private).stderr
    assert folder.stat().st_mode & 0o777 == 0o700
    assert load(**private) == (BEST, "cache")


def test_a_read_only_cache_serves_hits_and_a_miss_builds_elsewhere(fill, cache, private):
    fill(BEST)
    shell = 'mount --bind -o ro "$1" "$1" && "$0" -c "$2" && OPBUILD_CPU_TARGET=generic "$0" -c "$2"'
    done = support.with_own_mounts(shell, cache, LOAD, TMPDIR=private["TMPDIR"])
    assert done.stdout.split() == [BEST, "cache", "generic", "built"]
    assert "it is read-only" in done.stderr


def test_no_code_is_loaded_from_a_default_folder_that_others_can_write(fill, cache, private):
    fill(BEST)
    default, fallback = private["HOME"] / ".cache/opbuild", private["TMPDIR"] / f"opbuild-{os.geteuid()}"
    for folder in (default, fallback):
        shutil.copytree(cache, folder)
    assert load(**private) == (BEST, "cache")
    for folder in (default.parent, fallback):
        folder.chmod(0o777)
    assert python(LOAD, ok=False, OPBUILD_NO_COMPILE=1, **private).stderr.count("other users can write") == 2
    assert load(**private) == (BEST, "built")


def test_a_folder_of_another_user_is_unsafe_even_in_a_sticky_parent(tmp_path, monkeypatch):
    (shared := tmp_path / "tmp").mkdir()
    shared.chmod(0o1777)
    (own := shared / "opbuild").mkdir(mode=0o700)
    assert not places.why_unsafe(shared, own)
    if os.geteuid() == 0:
        os.chown(own, 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert "belongs to another user" in places.why_unsafe(shared, own)


def test_the_cache_follows_torch_extensions_dir(monkeypatch, tmp_path):
    monkeypatch.delenv("OPBUILD_CACHE_DIR")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    assert places.writable().root == tmp_path / "opbuild"
