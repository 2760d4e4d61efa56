"""The recording as a file: many writers, kills, damage, and paths that stay right elsewhere."""

import functools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest

from opbuild.errors import OpBuildError
from opbuild.jit.recording import file, places
from tests import support

WRITER = """
    import itertools, os, pathlib
    from opbuild.jit.recording import file
    for number in itertools.islice(itertools.count(), int(os.environ["OPS"])):
        for name in (f"shared_{number}", f"rank{os.environ['RANK']}_{number}"):
            file.note(pathlib.Path(os.environ["FILE"]), {"name": name, "kind": "load", "sources": ["/a.cpp"]})
            print(name, flush=True)
"""
# As this release writes it. Every later one must read it.
FORMAT_1 = {
    "opbuild_recording": 1,
    "ops": [
        {"name": "cpu_adam", "kind": "opbuild"},
        {"name": "m", "kind": "load", "sources": ["${here}/m.cpp"], "cxx_flags": ["-DV=7"]},
        {"name": "n", "kind": "load_inline", "is_library": True, "texts": {"main.cpp": ['extern "C" void f() {}']}},
    ],
}


def names_in(path):
    return [op["name"] for op in file.read(path)]


def test_ranks_that_write_at_once_lose_nothing_and_give_the_same_bytes_in_any_order(tmp_path):
    at_once, in_turn = tmp_path / "a.json", tmp_path / "b.json"
    ranks = [support.start(WRITER, FILE=at_once, RANK=rank, OPS=10) for rank in range(6)]
    noted = {name for rank in ranks for name in rank.communicate()[0].split()}
    assert names_in(at_once) == sorted(noted)
    assert len(noted) == 70
    for rank in reversed(range(6)):
        support.python(WRITER, FILE=in_turn, RANK=rank, OPS=10)
    assert at_once.read_bytes() == in_turn.read_bytes()
    before = support.tree(tmp_path)
    support.python(WRITER, FILE=at_once, RANK=0, OPS=10)
    assert support.tree(tmp_path) == before
    assert len(before) == 2


def test_a_kill_at_any_moment_loses_nothing_that_was_noted(tmp_path):
    path, chance, noted = tmp_path / "ops.json", random.Random(0), set()
    for first in range(0, 10, 2):
        ranks = [support.start(WRITER, FILE=path, RANK=rank, OPS=10**6) for rank in (first, first + 1)]
        noted |= {rank.stdout.readline().strip() for rank in ranks}
        for rank in ranks:
            time.sleep(chance.uniform(0, 0.03))
            rank.send_signal(signal.SIGKILL)
        noted |= {line.strip() for rank in ranks for line in rank.stdout if line.endswith("\n")}
        assert [rank.wait() for rank in ranks] == [-signal.SIGKILL] * 2
        assert noted <= set(names_in(path))


def test_format_1_is_read(cache, tmp_path):
    (tmp_path / "m.cpp").write_text(support.c_module("m", "V"))
    (tmp_path / "ops.json").write_text(json.dumps(FORMAT_1))
    plans = support.cli_json("prebuild", "--from", tmp_path / "ops.json", "--dry-run")["ops"]
    assert [plan["op"] for plan in plans] == ["cpu_adam", "m", "n"]
    assert {"-DV=7", str(tmp_path / "m.cpp")} <= set(plans[1]["commands"][0])
    assert not support.libraries(cache)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no op"),
        ("<<<<<<< HEAD", "it is not JSON"),
        ("[]", "it has no opbuild_recording"),
        ('{"opbuild_recording": 2, "ops": []}', "upgrade opbuild"),
        ('{"opbuild_recording": 1, "ops": {}}', "no list of ops"),
        ('{"opbuild_recording": 1, "ops": [{"name": "../x", "kind": "load"}]}', "no valid name"),
        ('{"opbuild_recording": 1, "ops": [{"name": "x", "kind": "load", "sources": "a"}]}', "invalid field, sources"),
        ('{"opbuild_recording": 1, "ops": [{"name": "x", "kind": "load", "cflags": []}]}', "invalid field, cflags"),
    ],
)
def test_a_damaged_file_gets_one_error_and_is_not_written_over(tmp_path, text, message):
    (path := tmp_path / "ops.json").write_text(text)
    with pytest.raises(OpBuildError, match=message):
        file.read(path)
    if text:
        with pytest.raises(OpBuildError, match=message):
            file.note(path, {"name": "cpu_adam", "kind": "opbuild"})
        assert path.read_text() == text


def test_any_cut_or_changed_byte_gives_ops_or_our_error(tmp_path):
    path, whole, chance, refused = tmp_path / "ops.json", json.dumps(FORMAT_1).encode(), random.Random(0), 0
    for _ in range(400):
        at = chance.randrange(len(whole))
        path.write_bytes(whole[:at] + chance.choice([b"", bytes([chance.randrange(256)]) + whole[at + 1 :]]))
        try:
            assert len([file.with_real_paths(op, path) for op in file.read(path)]) == 3
        except OpBuildError:
            refused += 1
    assert 200 < refused < 400


def test_any_text_comes_back_as_it_was_and_paths_follow_the_recording(tmp_path):
    here, there, chance = tmp_path / "a $b", tmp_path / "elsewhere", random.Random(0)
    write = functools.partial(places.SymbolWriter(here), keeps_spelling=True)
    pieces = [
        str(here),
        f"{here}x",
        sys.prefix,
        "-I",
        "-Wl,",
        "=",
        ",",
        "$",
        "${here}",
        "$$",
        "/",
        "x",
        " ",
        "}",
        "/..",
        "@",
    ]
    for _ in range(500):
        text = "".join(chance.choices(pieces, k=chance.randint(1, 5)))
        assert places.read(write(text), here) == text
    for flag in ("{}", "-I{}/include", "-Wl,-rpath,{}/lib", '-DDATA="{}/x"'):
        assert places.read(write(flag.format(here)), there) == flag.format(there)
    assert write(pytest.__file__) == "${package:pytest}/__init__.py"


def test_a_device_is_not_replaced_and_an_endless_file_is_not_read_whole(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OpBuildError, match="not a regular file"):
        file.note(pipe, {"name": "cpu_adam", "kind": "opbuild"})
    assert pipe.is_fifo()
    with pytest.raises(OpBuildError, match="larger than 64 MiB"):
        file.read(Path("/dev/zero"))
