"""Times a CMake package's second install into a new environment against its first under plain pip, in wall time.

python benchmarks/cmake_install.py [--package NAME VERSION]

It needs CMake and an index, and with a CUDA build of torch also the `cuda` extra. Plain pip builds without isolation.
It gets the toolkit that opbuild has put together, because torch's CMake files do not accept NVIDIA's wheels.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import common
import install


def what_pip_needs(cache: Path) -> dict[str, object]:
    """Return the variables that name the toolkit in the cache, if the install has used one."""
    if not (nvcc := next(cache.glob("*/tools/*/bin/nvcc"), None)):
        return {}
    homes = dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CMAKE_PREFIX_PATH"), nvcc.parents[1])
    return homes | {"CUDACXX": nvcc, "PATH": os.pathsep.join([str(nvcc.parent), common.environment()["PATH"]])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", nargs=2, metavar=("NAME", "VERSION"), default=("vesin-torch", "0.7.0"))
    package = install.Package(*parser.parse_args().package)
    with tempfile.TemporaryDirectory() as folder:
        sources, cache = [install.fetch(package, Path(folder, "package"))], Path(folder, "cache")
        first = install.timed(["opbuild", "pip", "install"], sources, OPBUILD_CACHE_DIR=cache)
        second = install.timed(["opbuild", "pip", "install"], sources, OPBUILD_CACHE_DIR=cache)
        plain = install.timed(["pip", "install", "--no-build-isolation"], sources, **what_pip_needs(cache))
    if not first.libraries == second.libraries == plain.libraries != []:
        sys.exit(f"the installs have different libraries: {first.libraries}, {second.libraries}, {plain.libraries}")
    rows = [
        [name, f"{ours.seconds:.1f}", f"{plain.seconds:.1f}", f"{plain.seconds / ours.seconds:.1f}x"]
        for name, ours in {package.name: first, "- again": second}.items()
    ]
    print(common.machine())
    common.print_table(["Install, in s", "opbuild", "pip's first", "Speed-up"], rows)


if __name__ == "__main__":
    main()
