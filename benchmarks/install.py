"""Times `opbuild pip install` against `pip install --no-build-isolation`, in wall time.

python benchmarks/install.py [--only NAME...] [--enough RATIO] [--beside COMMIT]

It needs a CUDA build of torch with the `cuda` extra, ccache, and an index. Each install goes from a newly unpacked
folder into a new environment, which holds hard links to this one's packages. pip gets whatever it needs to succeed.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path
from typing import NamedTuple

import common

from opbuild.toolchain.cuda import toolkit

SETUP = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
setup(name="made-up", ext_modules=[CppExtension("op", ["op.cpp"])], cmdclass={"build_ext": BuildExtension})
"""
ON_TORCH = """#include <torch/extension.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", [](at::Tensor x) { return x * 2; }); }
"""


class Work(NamedTuple):
    version: str = ""  # of a package on the index
    source: str = ""  # or the text of a made-up one's only source
    options: tuple[str, ...] = ()
    again: bool = False


WORKS = {
    "torch-spline-conv": Work("1.2.2", again=True),
    "torch-scatter": Work("2.1.2", again=True),
    "one-source": Work(source=ON_TORCH),
    "one-line": Work(source="namespace at { int get_num_threads(); }\nint f() { return at::get_num_threads(); }"),
    "causal-conv1d": Work("1.7.0", options=("--cuda-arch", "9.0")),
}
# Commands that have nothing to do with torch. The first finds its package installed.
WITHOUT_TORCH = {"nothing to do": ["pip"], "requests": ["requests"], "numpy": ["numpy"], "scipy": ["scipy", "pyarrow"]}
LONGEST_SECOND_TRY = 3  # times ours


def fetch(name: str, work: Work, folder: Path) -> Path:
    """Return the package's source folder."""
    folder.mkdir()
    if work.source:
        (folder / "setup.py").write_text(SETUP)
        (folder / "op.cpp").write_text(work.source)
        return folder
    # pip prepares a source's metadata even to download it.
    words = [
        "download",
        "--no-deps",
        "--no-binary",
        ":all:",
        "--no-build-isolation",
        "-d",
        folder,
        f"{name}=={work.version}",
    ]
    command = [sys.executable, "-m", "opbuild", "run", "--", sys.executable, "-m", "pip", *words]
    subprocess.run(command, check=True, capture_output=True, env=common.environment(PIP_USE_PEP517=1))
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    return next(folder.glob("*/setup.py")).parent


def what_pip_needs(folder: Path) -> dict[str, object]:
    home = next(Path(each.nvcc).parent.parent for each in toolkit.candidates() if each.origin == "pip")
    (folder / "libcudart.so").symlink_to(*home.glob("lib/libcudart.so.*"))
    return {"CUDA_HOME": home, "LIBRARY_PATH": folder, "CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}


def seconds_for(words: list[str], source: Path, timeout: float | None = None, **variables: object) -> float:
    """Install a new copy of the source into a new environment. Return infinity if that takes too long."""
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        venv.create(f"{folder}/env", symlinks=True)
        packages = next(Path(folder).glob("env/lib/*/site-packages"))
        subprocess.run(["cp", "-al", f"{sysconfig.get_path('platlib')}/.", packages], check=True)
        if "opbuild" not in words:
            subprocess.run([f"{folder}/env/bin/python", "-m", "pip", "install", "--quiet", "wheel"], check=True)
        command = [f"{folder}/env/bin/python", "-m", *words, "--no-deps", shutil.copytree(source, f"{folder}/source")]
        started = time.perf_counter()
        limit = ["timeout", str(timeout)] if timeout else []  # which also ends the compilers
        done = subprocess.run(
            [*limit, *command], env=common.environment(**variables), capture_output=True, text=True, cwd=folder
        )
        if done.returncode not in (0, 124):
            sys.exit(done.stdout[-2000:] + done.stderr[-4000:])
        seconds = float("inf") if done.returncode else time.perf_counter() - started
        print(source.name, *words, f"{seconds:.1f} s", *done.stderr.splitlines()[-1:], flush=True)
        return seconds


def rows_for(name: str, work: Work, folder: Path, enough: float | None) -> list[list[str]]:
    source = fetch(name, work, folder / "package")
    ours, theirs = ["opbuild", "pip", "install", *work.options], ["pip", "install", "--no-build-isolation"]
    cache = {"OPBUILD_CACHE_DIR": folder / "cache"}
    for_pip = what_pip_needs(folder) | {"CCACHE_DIR": folder / "ccache"}
    for_pip |= {} if work.again else {"TORCH_NO_COMPILER_WRAPPER": 1}
    first = seconds_for(ours, source, **cache)
    plain = seconds_for(theirs, source, enough and enough * first, **for_pip)
    label = " ".join((name, *work.options))
    if enough and plain == float("inf"):
        return [[label, f"{first:.1f}", f"over {enough * first:.0f}", f"over {enough:g}x", ""]]
    rows = [[label, f"{first:.1f}", f"{plain:.1f}", f"{plain / first:.2f}x", ""]]
    if work.again:
        second = seconds_for(ours, source, **cache)
        with_ccache = seconds_for(theirs, source, limit := round(LONGEST_SECOND_TRY * second), **for_pip)
        ccache = f"{with_ccache:.1f}" if with_ccache < limit else f"over {limit}"
        rows.append(["- again", f"{second:.1f}", f"{plain:.1f}", f"{plain / second:.1f}x", ccache])
    return rows


def rows_beside(name: str, work: Work, folder: Path, commit: str) -> list[list[str]]:
    """Time an earlier opbuild in the place of pip."""
    source, words = fetch(name, work, folder / "package"), ["opbuild", "pip", "install", *work.options]
    codes, rows = {"now": common.ROOT, "then": common.checked_out(commit, str(folder / "code"))}, []
    for label in [" ".join((name, *work.options)), *["- again"] * work.again]:
        now, then = (
            seconds_for(words, source, OPBUILD_CACHE_DIR=folder / each, PYTHONPATH=code) for each, code in codes.items()
        )
        rows.append([label, f"{now:.1f}", f"{then:.1f}", f"{now - then:+.1f}"])
    return rows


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKS, *WITHOUT_TORCH], default=[*WORKS, *WITHOUT_TORCH])
    parser.add_argument("--enough", type=float, metavar="RATIO", help="stop pip once it is this many times slower")
    parser.add_argument("--beside", metavar="COMMIT", help="time the builds against opbuild as it was then, not pip")
    arguments, rows, other_rows = parser.parse_args(), [], []
    if not shutil.which("ccache"):
        sys.exit("ccache is not installed")
    for name in arguments.only:
        with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:  # where hard links can be made
            if name in WITHOUT_TORCH:
                other_rows.append(row_without_torch(name, Path(folder)))
            elif arguments.beside:
                rows += rows_beside(name, WORKS[name], Path(folder), arguments.beside)
            else:
                rows += rows_for(name, WORKS[name], Path(folder), arguments.enough)
    print(common.machine())
    others = [arguments.beside, "Difference"] if arguments.beside else ["pip", "Speed-up", "pip again, with ccache"]
    common.print_table(["Install, in s", "opbuild", *others], rows)
    common.print_table(["Without torch, in s", "opbuild", "pip", "Difference"], other_rows)


if __name__ == "__main__":
    main()
