"""Builds others' ops with and without OPBUILD_FAST_BUILD, and fails if any function or kernel differs.

python benchmarks/same_program.py [--optimisation=-O0] NAME...

A name is that of an op of DeepSpeed's, or of a package in tests/test_packages.py.
"""

from __future__ import annotations

import argparse
import collections
import re
import shutil
import sys
import tempfile
from pathlib import Path

import common

from opbuild.objects.fast.trimming import UMBRELLAS
from tests import same_program, support, test_packages

_UMBRELLA = re.compile("|".join(f'/{name}"' for name in UMBRELLAS))


def _build(name: str, folder: Path, **variables: object) -> str:
    variables |= {"TORCH_CUDA_ARCH_LIST": "8.0", "timeout": 36000}
    packages = {test_packages.QUANTO: test_packages.use_quanto(folder / "site"), **test_packages.CUDA_PACKAGES}
    for requirement, code in packages.items():
        if requirement.startswith(f"{name}=="):
            variables |= test_packages.VARIABLES
            return test_packages.under_run(requirement, folder / "site", code, **variables).stderr
    return support.cli("prebuild", name, DS_ACCELERATOR="cpu", **variables).stderr


def _on_umbrellas(cache: Path) -> dict[tuple[str, ...], Path]:
    """The other objects are compiled by the same command both ways."""
    objects = same_program.objects_in(cache).items()
    return {source: path for source, path in objects if _UMBRELLA.search(path.with_name("read.json").read_text())}


def _compared(name: str, optimisation: str) -> tuple[collections.Counter[str], list[str]]:
    counts, differences = collections.Counter[str](), []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # Both builds use one cache, since the path of an inline source ends up in the code.
        cache = folder / "cache"
        variables = {"CXX": same_program.compiler_in(folder, optimisation=optimisation), "OPBUILD_CACHE_DIR": cache}
        said = _build(name, folder, OPBUILD_FAST_BUILD=1, **variables)
        fell_back = [line for line in said.splitlines() if "gets all of torch's headers" in line]
        print(*fell_back, sep="\n", end="\n" * bool(fell_back))
        log = "".join(path.read_text() for path in cache.glob("*/logs/*"))
        counts["fell back"] = len(fell_back)
        counts["trimmed"] = len(re.findall(r"-isystem \S*trimmed .* -c ", log))
        quick = {}
        for number, (source, path) in enumerate(_on_umbrellas(cache).items()):
            quick[source] = path.rename(folder / f"{number}.o")
            shutil.rmtree(path.parent)
        shutil.rmtree(next(cache.glob("*/ops")))
        _build(name, folder, **variables)
        for source, ordinary in _on_umbrellas(cache).items():
            functions, kernels, different = same_program.compare(ordinary, quick[source])
            counts.update({"sources": 1, "functions": functions, "kernels": kernels, "different": len(different)})
            differences += [f"{source[1]}: {each}" for each in different]
    return counts, differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--optimisation", default="-O0", help="of the host code")
    arguments = parser.parse_args()
    columns, rows = ["sources", "trimmed", "fell back", "functions", "kernels", "different"], []
    for name in arguments.names:
        counts, differences = _compared(name, arguments.optimisation)
        rows.append([name, *(counts[column] for column in columns)])
        print(rows[-1], *differences[:20], sep="\n", flush=True)
    common.print_table(["Op", *map(str.capitalize, columns)], rows)
    sys.exit(any(row[-1] for row in rows))


if __name__ == "__main__":
    main()
