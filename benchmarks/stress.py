"""Stresses the cache with real processes, kills, damage, pruning, trimming and useless locks. Exits 1 on any fault.

python benchmarks/stress.py [--loaders 32] [--rounds 200] [--seed 0]
"""

from __future__ import annotations

import argparse
import collections
import fcntl
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

import opbuild
from opbuild.cache.store import layout
from opbuild.optim.kernels import known_values, loading
from opbuild.optim.kernels.c_interface import AdamLibrary

TIMEOUT = 120  # seconds before a process counts as hung
DAMAGE = ("none", "truncate", "alter", "delete", "empty cache", "unused for long")


def _load_and_step(locks: str) -> None:
    """With no torch, so that starts are quick."""
    if locks == "useless":
        fcntl.flock = lambda *_: None  # as on NFS with nolock, seen from another node
    op = loading.loaded("cpu_adam")
    if known_values.check(AdamLibrary(op.handle, "cpu_adam")):
        sys.exit(f"wrong library: {op.info}")


def _build_and_trim() -> None:
    """Any load that builds does that, here to a limit that nothing fits."""
    os.environ["OPBUILD_CACHE_MAX_SIZE"] = "1"
    source = f'extern "C" int pid() {{ return {os.getpid()}; }}'
    (path := Path(os.environ["TMPDIR"], f"{os.getpid()}.cpp")).write_text(source)
    builder = type("Builder", (opbuild.OpBuilder,), {"sources": lambda _: [path]})
    if builder("other").load().pid() != os.getpid():
        sys.exit("wrong library")


class Cache:
    """One cache, the processes that use it, and a count of their links."""

    def __init__(self, folder: Path) -> None:
        self.root, self.links = folder / "cache", folder / "links"
        wrapper = folder / "c++"
        count = f'case " $* " in *" -shared "*) echo >> {shlex.quote(str(self.links))};; esac'
        wrapper.write_text(f'#!/bin/sh\n{count}\nexec g++ "$@"\n')
        wrapper.chmod(0o755)
        self.environment = common.environment(OPBUILD_CACHE_DIR=self.root, CXX=wrapper, TMPDIR=folder)

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([sys.executable, *arguments], env=self.environment, text=True, **pipes)

    def loader(self, locks: str = "real") -> subprocess.Popen[str]:
        return self.start(__file__, "--child", locks)


def faults_of(processes: list[subprocess.Popen[str]], allowed: tuple[int, ...] = (0,)) -> list[str]:
    faults = []
    for process in processes:
        try:
            output = process.communicate(timeout=TIMEOUT)[0]
            faults += [] if process.returncode in allowed else [f"exit {process.returncode}: {output[-800:]}"]
        except subprocess.TimeoutExpired:
            process.kill()
            faults.append(f"hung: {process.communicate()[0][-800:]}")
    return faults


def damage(cache: Cache, kind: str, chance: random.Random) -> None:
    if kind == "empty cache":
        shutil.rmtree(cache.root / layout.HOME / "ops", ignore_errors=True)
    if chance.random() < 0.5:  # or every later build would only link
        shutil.rmtree(cache.root / layout.HOME / "objects", ignore_errors=True)
    for folder in layout.Store(cache.root, layout.Origin.CACHE).folders():
        file = chance.choice(layout.children(folder))
        data = bytearray(file.read_bytes())
        if kind == "truncate":
            file.write_bytes(data[: chance.randrange(len(data))])
        elif kind == "alter":
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            file.write_bytes(data)
        elif kind == "delete":
            file.unlink()
        elif kind == "unused for long":
            for path in (*layout.children(folder), folder):
                os.utime(path, (0, 0))


def one_round(cache: Cache, chance: random.Random, tally: collections.Counter[str]) -> list[str]:
    kind, locks = chance.choice(DAMAGE), chance.choice(("real", "real", "useless"))
    damage(cache, kind, chance)
    victim, survivors = cache.loader(locks), [cache.loader(locks) for _ in range(chance.randint(1, 2))]
    events = [(chance.uniform(0, 3), event) for event in ("kill", "clear", "prune", "trim") if chance.random() < 0.7]
    began, pruners = time.monotonic(), []
    for moment, event in sorted(events):
        while time.monotonic() - began < moment and victim.poll() is None:
            time.sleep(0.005)
        if event == "kill":
            tally["kills of a running loader"] += victim.poll() is None
            victim.send_signal(chance.choice((signal.SIGKILL, signal.SIGKILL, signal.SIGTERM)))
        elif event == "trim":
            tally["builds that trim the cache"] += 1
            pruners.append(cache.start(__file__, "--trim"))
        else:
            tally["prunes"] += 1
            pruners.append(cache.start("-m", "opbuild", "cache", event))
    tally[f"damage: {kind}"] += 1
    tally[f"{locks} locks"] += 1
    return faults_of([victim], (0, -signal.SIGKILL, -signal.SIGTERM)) + faults_of(survivors + pruners)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loaders", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cache, tally = Cache(Path(folder)), collections.Counter[str]()
        faults = faults_of([cache.loader() for _ in range(arguments.loaders)])
        compiles = os.path.getsize(cache.links) if cache.links.exists() else 0
        print(f"{arguments.loaders} cold loaders: {compiles} compile(s)", flush=True)
        faults += [] if compiles == 1 else [f"{compiles} compiles"]
        for number in range(arguments.rounds):
            found = one_round(cache, random.Random(f"{arguments.seed}/{number}"), tally)
            faults += [f"round {number}: {fault}" for fault in found]
            if number % 20 == 19:
                print(f"{number + 1} rounds, {len(faults)} faults", flush=True)
    print(dict(sorted(tally.items())), *faults, f"{arguments.rounds} rounds, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    role = {"--child": _load_and_step, "--trim": _build_and_trim}.get("".join(sys.argv[1:2]))
    role(*sys.argv[2:]) if role else main()
