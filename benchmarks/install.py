"""Times `opbuild pip install` against `pip install --no-build-isolation`, in wall time.

python benchmarks/install.py [--only ROW...] [--keep FOLDER] [--beside COMMIT]

It needs a CUDA build of torch with the `cuda` extra, and an index. Each install goes from newly unpacked folders into
a new environment, which holds hard links to this one's packages. pip gets whatever it needs to succeed.

A row that ends in -again installs with an empty cache, and the first install's cache in OPBUILD_PATH. Rows share the
installs that they need. With --keep, so do later runs: remove the folder after a change to opbuild.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import common
import replay

from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda import toolkit

SETUP = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
setup(name="made-up", ext_modules=[CppExtension("op", ["op.cpp"])], cmdclass={"build_ext": BuildExtension})
"""
ON_TORCH = """#include <torch/extension.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", [](at::Tensor x) { return x * 2; }); }
"""


ONE_LINE = "namespace at { int get_num_threads(); }\nint f() { return at::get_num_threads(); }"
# pip's compiler. Two of the packages ask for C++17, which new versions of torch refuse.
RAISES_THE_STANDARD = """#!/bin/sh
for word; do shift; [ "$word" != -std=c++17 ] || word=-std=c++{standard}; set -- "$@" "$word"; done
exec {compiler} "$@"
"""


class Package(NamedTuple):
    name: str
    version: str = ""  # of a package on the index
    source: str = ""  # or the text of a made-up one's only source
    together: str = "(?!)"  # matches the sources of its one extension that has several, if ninja builds that


class Work(NamedTuple):
    packages: tuple[Package, ...]
    options: tuple[str, ...] = ()
    beside: str = ""  # the commit of opbuild that takes the place of pip


FIVE = (
    Package("torch-spline-conv", "1.2.2"),
    Package("chamferdist", "1.0.3", together="."),
    Package("torchsort", "0.1.10"),
    Package("torch-discounted-cumsum", "1.1.0", together="cuda"),
    Package("spatial-correlation-sampler", "0.5.0", together="."),
)
WORKS = {
    "five": Work(FIVE),
    "causal-conv1d": Work((Package("causal-conv1d", "1.7.0", together="."),), ("--cuda-arch", "9.0"), "3be108d"),
    "torch-scatter": Work((Package("torch-scatter", "2.1.2"),)),
    "one-source": Work((Package("one-source", source=ON_TORCH),)),
    "one-line": Work((Package("one-line", source=ONE_LINE),)),
}
# Commands that have nothing to do with torch. The first finds its package installed.
WITHOUT_TORCH = {"nothing to do": ["pip"], "requests": ["requests"], "numpy": ["numpy"], "scipy": ["scipy", "pyarrow"]}
ENOUGH = 30  # for a row -again, pip is stopped when it has taken this many times as long
HEADER = ["Install, in s", "opbuild", "Cores busy", "Against", "Its time", "Speed-up"]


class Timing(NamedTuple):
    seconds: float
    is_whole: bool  # False if the install was stopped
    busy: float  # the share of this process's CPUs' time in which they were not idle
    libraries: list[str]


def fetch(package: Package, folder: Path) -> Path:
    """Return the package's source folder."""
    if package.source:
        (folder / "made-up").mkdir(parents=True, exist_ok=True)
        (folder / "made-up/setup.py").write_text(SETUP)
        (folder / "made-up/op.cpp").write_text(package.source)
    elif not any(folder.glob("*/setup.py")):
        # pip prepares a source's metadata even to download it.
        words = ["download", "--no-deps", "--no-binary", ":all:", "--no-build-isolation", "-d", folder]
        command = [sys.executable, "-m", "opbuild", "run", "--", sys.executable, "-m", "pip", *words]
        variables = common.environment(PIP_USE_PEP517=1, OPBUILD_CACHE_DIR=folder / "cache")
        subprocess.run([*command, f"{package.name}=={package.version}"], check=True, capture_output=True, env=variables)
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    return next(folder.glob("*/setup.py")).parent


def what_pip_needs(folder: Path) -> dict[str, object]:
    home = next(Path(each.nvcc).parent.parent for each in toolkit.candidates() if each.origin == "pip")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "libcudart.so").symlink_to(*home.glob("lib/libcudart.so.*"))
    standard = torch_build.probe().oldest_accepted_standard
    for name in ("c++", "g++"):
        (folder / name).write_text(RAISES_THE_STANDARD.format(standard=standard, compiler=shutil.which(name)))
        (folder / name).chmod(0o755)
    path = os.pathsep.join([str(folder), common.environment()["PATH"], f"{home}/bin"])
    variables = {"CUDA_HOME": home, "LIBRARY_PATH": folder, "PATH": path, "TORCH_NO_COMPILER_WRAPPER": 1}
    return variables | {"CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}


def _cpu_ticks() -> tuple[int, int]:
    """Return the idle ticks and all ticks of this process's CPUs."""
    lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    ours = [list(map(int, line[1:9])) for line in lines if line[0] in {f"cpu{n}" for n in os.sched_getaffinity(0)}]
    return sum(ticks[3] + ticks[4] for ticks in ours), sum(map(sum, ours))


def timed(words: list[str], sources: list[Path], limit: float = math.inf, **variables: object) -> Timing:
    """Install new copies of the sources into a new environment, in one command."""
    with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:  # where hard links can be made
        venv.create(f"{folder}/env", symlinks=True)
        packages = next(Path(folder).glob("env/lib/*/site-packages"))
        subprocess.run(["cp", "-al", f"{sysconfig.get_path('platlib')}/.", packages], check=True)
        if "opbuild" not in words:
            subprocess.run([f"{folder}/env/bin/python", "-m", "pip", "install", "--quiet", "wheel"], check=True)
        # opbuild treats these folders as it does those into which pip unpacks a source from an index.
        copies = [shutil.copytree(source, f"{folder}/pip-install-0/{source.name}") for source in sources]
        stopper = ["timeout", str(limit)] if limit < math.inf else []  # which also ends the compilers
        command = [*stopper, f"{folder}/env/bin/python", "-m", *words, "--no-deps", *copies]
        variables = common.environment(**{"TORCH_CUDA_ARCH_LIST": "8.0"} | variables)
        at_the_start, (idle, ticks), started = set(packages.iterdir()), _cpu_ticks(), time.perf_counter()
        done = subprocess.run(command, env=variables, capture_output=True, text=True, cwd=folder)
        seconds, (idle_now, ticks_now) = time.perf_counter() - started, _cpu_ticks()
        if done.returncode not in (0, 124):
            sys.exit(done.stdout[-2000:] + done.stderr[-4000:])
        new = (path for top in set(packages.iterdir()) - at_the_start for path in (top, *top.rglob("*")))
        libraries = sorted(path.name for path in new if path.suffix == ".so")
    print(" ".join(words) + f": {seconds:.1f} s", *done.stderr.splitlines()[-len(sources) :], sep="\n  ", flush=True)
    return Timing(seconds, not done.returncode, 1 - (idle_now - idle) / (ticks_now - ticks), libraries)


class Installs:
    """The installs of one work. Each runs at most once, and leaves its timing and its cache in `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._work, self._folder = name, WORKS[name], folder / name
        self._words = ["opbuild", "pip", "install", *self._work.options]
        self._folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            self._sources = list(pool.map(lambda each: fetch(each, self._folder / each.name), self._work.packages))

    def _once(self, name: str, install: Callable[[], Timing], at_least: float = 0) -> Timing:
        note = self._folder / f"{name}.json"
        kept = Timing(*json.loads(note.read_text())) if note.exists() else None
        if not (kept and (kept.is_whole or kept.seconds >= at_least)):
            shutil.rmtree(self._folder / name, ignore_errors=True)
            note.write_text(json.dumps(kept := install()))
        return kept

    def _ours(self, name: str, **variables: object) -> Timing:
        variables |= {"OPBUILD_CACHE_DIR": self._folder / name}
        return self._once(name, lambda: timed(self._words, self._sources, **variables))

    def _pip(self, limit: float = math.inf) -> Timing:
        words, needs = ["pip", "install", "--no-build-isolation"], what_pip_needs(self._folder / "for-pip")
        return self._once("pip", lambda: timed(words, self._sources, limit, **needs), at_least=limit)

    def _row(self, label: str, ours: Timing, who: str, theirs: Timing) -> list[str]:
        if theirs.is_whole and ours.libraries != theirs.libraries:
            sys.exit(f"{who} has built {theirs.libraries}, and opbuild {ours.libraries}")
        over = "" if theirs.is_whole else "over "
        figures = (f"{over}{theirs.seconds:.1f}", f"{over}{theirs.seconds / ours.seconds:.2f}x")
        return [label, f"{ours.seconds:.1f}", f"{ours.busy:.0%}", who, *figures]

    def first(self, beside: str) -> list[str]:
        label, ours = " ".join((self._name, *self._work.options)), self._ours("first")
        if not (commit := beside or self._work.beside):
            return self._row(label, ours, "pip", self._pip())
        code = common.checked_out(commit, str(self._folder / f"code-{commit}"))
        return self._row(label, ours, commit, self._ours(commit, PYTHONPATH=code))

    def again(self) -> list[str]:
        self._ours("first")
        ours = self._ours("again", OPBUILD_PATH=self._folder / "first", OPBUILD_NO_COMPILE=1)
        return self._row(f"{self._name}, from a teammate's store", ours, "pip", self._pip(ENOUGH * ours.seconds))

    def durations(self) -> list[replay.Package]:
        """Return the first install's durations, and write them to durations.json for replay.py."""
        self._ours("first")
        found: dict[str, replay.Package] = {}
        for package in self._work.packages:
            paths = self._folder.glob(f"first/*/costs/{'made-up' if package.source else package.name}-*.json")
            notes = [json.loads(path.read_text()) for path in paths]
            together = [note for note in notes if re.search(package.together, note["source"])]
            groups = filter(None, [together, *([note] for note in notes if note not in together)])
            found[package.name] = [[note["seconds"] for note in group] for group in groups]
        (self._folder / "durations.json").write_text(json.dumps(found))
        return list(found.values())


def row_without_torch(name: str, folder: Path) -> list[str]:
    """Time both on wheels that are on the disk, in an environment that has nothing but torch, opbuild and pip."""
    wanted, variables = WITHOUT_TORCH[name], common.environment()
    subprocess.run([sys.executable, "-m", "pip", "download", "-qq", "-d", folder / "wheels", *wanted], check=True)
    venv.create(folder / "env", symlinks=True)
    packages, python = next(folder.glob("env/lib/*/site-packages")), folder / "env/bin/python"
    for pattern in ("torch", "torch-*-info", "pip", "pip-*-info"):
        for path in Path(sysconfig.get_path("platlib")).glob(pattern):
            (packages / path.name).symlink_to(path)
    at_the_start = set(packages.iterdir())

    def install(*program: str) -> None:
        words = [*program, "install", "--no-index", "--no-warn-conflicts", "-f", folder / "wheels", *wanted]
        subprocess.run([python, "-m", *words], env=variables, check=True, capture_output=True, cwd=folder)

    samples: common.Samples = {"opbuild pip": [], "pip": []}
    for program in [*samples] * (31 if name == "nothing to do" else 7):
        started = time.perf_counter()
        install(*program.split())
        samples[program].append(time.perf_counter() - started)
        for path in set(packages.iterdir()) - at_the_start:
            shutil.rmtree(path)
    ours, plain = map(statistics.median, samples.values())
    return [name if wanted == ["pip"] else " ".join(wanted), f"{ours:.3f}", f"{plain:.3f}", f"{ours / plain - 1:+.1%}"]


def main() -> None:
    names = [*(name + end for name in WORKS for end in ("", "-again", "-replayed")), *WITHOUT_TORCH]
    usual = ["five", "five-replayed", "five-again", "causal-conv1d", "causal-conv1d-again"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=usual)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep sources, caches and timings there")
    parser.add_argument("--beside", metavar="COMMIT", help="time first installs against opbuild as it was then")
    arguments, rows, replayed, other_rows = parser.parse_args(), [], [], []
    with contextlib.ExitStack() as stack:
        folder = (arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        for name in arguments.only:
            if name in WITHOUT_TORCH:
                other_rows.append(row_without_torch(name, Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            elif name.endswith("-replayed"):
                replayed += replay.rows(Installs(name.removesuffix("-replayed"), folder).durations(), [16, 64])
            elif name.endswith("-again"):
                rows.append(Installs(name.removesuffix("-again"), folder).again())
            else:
                rows.append(Installs(name, folder).first(arguments.beside))
    print(common.machine())
    tables = {
        (*HEADER,): rows,
        (*replay.HEADER,): replayed,
        ("Without torch, in s", "opbuild", "pip", "Difference"): other_rows,
    }
    for header, table in tables.items():
        if table:
            common.print_table(header, table)


if __name__ == "__main__":
    main()
