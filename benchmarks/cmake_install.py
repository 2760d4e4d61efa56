"""Times a CMake package's second install into a new environment against its first under plain pip, in wall time.

python benchmarks/cmake_install.py [--only NAME...]

It needs CMake and an index, and with a CUDA build of torch also the `cuda` extra. Plain pip builds without isolation.
It gets the toolkit that opbuild has put together, because torch's CMake files do not accept NVIDIA's wheels.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import install

# Each has its version, and the build requirements that plain pip must be given.
PACKAGES = {
    "metatensor-torch": ("0.10.9", ["cmake", "metatensor-core>=0.2.7,<0.3"]),
    "vesin-torch": ("0.7.0", ["cmake"]),
}


def what_pip_needs(source: Path, cache: Path) -> dict[str, object]:
    """Return the variables that name opbuild's toolkit for this environment, if the package uses a toolkit."""
    # Each timed install's toolkit links into an environment that has been removed, so build once from this one.
    earlier = set(cache.glob("*/tools/*/bin/nvcc"))
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(source, f"{folder}/pip-install-0/{source.name}")
        command = [sys.executable, "-m", "opbuild", "pip", "wheel", "--no-deps", "--no-check", "-w", folder, copy]
        variables = common.environment(OPBUILD_CACHE_DIR=cache, TORCH_CUDA_ARCH_LIST="8.0")
        subprocess.run(command, env=variables, check=True, capture_output=True)
    if not (nvcc := min(set(cache.glob("*/tools/*/bin/nvcc")) - earlier, default=None)):
        return {}
    homes = dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CMAKE_PREFIX_PATH"), nvcc.parents[1])
    return homes | {"CUDACXX": nvcc, "PATH": os.pathsep.join([str(nvcc.parent), common.environment()["PATH"]])}


def rows_for(name: str, folder: Path) -> list[list[str]]:
    (version, needs), cache = PACKAGES[name], folder / "cache"
    sources = [install.fetch(install.Package(name, version), folder / "package")]
    first = install.timed(["opbuild", "pip", "install"], sources, OPBUILD_CACHE_DIR=cache)
    second = install.timed(["opbuild", "pip", "install"], sources, OPBUILD_CACHE_DIR=cache)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", folder / "needs", *needs], check=True)
    variables = what_pip_needs(sources[0], cache) | {"PYTHONPATH": folder / "needs"}
    variables["PATH"] = f"{folder}/needs/bin:{variables.get('PATH', common.environment()['PATH'])}"
    plain = install.timed(["pip", "install", "--no-build-isolation"], sources, **variables)
    if not first.libraries == second.libraries == plain.libraries != []:
        sys.exit(f"the installs have different libraries: {first.libraries}, {second.libraries}, {plain.libraries}")
    return [
        [label, f"{ours.seconds:.1f}", f"{plain.seconds:.1f}", f"{plain.seconds / ours.seconds:.1f}x"]
        for label, ours in {name: first, "- again": second}.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PACKAGES, default=list(PACKAGES))
    rows = []
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            rows += rows_for(name, Path(folder))
    print(common.machine())
    common.print_table(["Install, in s", "opbuild", "pip's first", "Speed-up"], rows)


if __name__ == "__main__":
    main()
